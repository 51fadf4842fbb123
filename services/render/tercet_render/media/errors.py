class BadImage(Exception):
    """The message goes on from "The image ...", for the caller to read, so it holds no address or path."""
