"""How images fail."""

from tercet.runtime.errors import InvalidRequest


class BadImage(Exception):
    """The message goes on from "The image ...", for the caller to read, so it holds no address or path."""


def image_error(message: str) -> InvalidRequest:
    return InvalidRequest(message, param="messages")
