class BadMedia(Exception):
    """The message goes on from "The image ..." or the like, for the caller to read, so it holds no address or path."""
