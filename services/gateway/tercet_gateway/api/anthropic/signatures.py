"""A thinking block's signature. It proves nothing, but clients send it back, so it carries omitted thinking."""

import base64
import hashlib

_CARRIES = "tercet1:"


def of_shown(thinking: str) -> str:
    """Some clients drop thinking that has none."""
    return hashlib.sha256(thinking.encode()).hexdigest()


def of_omitted(thinking: str) -> str:
    return _CARRIES + base64.b64encode(thinking.encode()).decode()


def thinking_in(signature: str) -> str:
    """Another server's signature holds nothing that can be read here."""
    if not signature.startswith(_CARRIES):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_CARRIES), validate=True).decode()
    except ValueError:
        raise ValueError("it has been changed since this server made it") from None
