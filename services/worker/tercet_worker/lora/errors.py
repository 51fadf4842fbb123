class BadAdapter(Exception):
    """The message ends the sentence "The adapter cannot be used: ..."."""
