"""What keeps web pages away from a port that trusts its callers for being on this machine.

Any page can have the browser call loopback, and can read the reply once its own name resolves there. The request then
names that page's site in `Host` or `Origin`.
"""

import functools
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from tercet.runtime.errors import quoted
from tercet.runtime.settings import HttpSettings


def refusal(headers: Headers, settings: HttpSettings) -> HTTPException | None:
    if (host := headers.get("host")) and not is_local(f"//{host}", settings.host):
        advice = "give the server --api-key, or --allow-unauthenticated"
        return HTTPException(403, f"With no key, only localhost is served, not the host {quoted(host)}; {advice}.")
    origin = headers.get("origin", "")
    is_site = origin.startswith(("http:", "https:"))  # desktop programs and extensions have schemes of their own
    if is_site and not is_local(origin, settings.host) and {origin, "*"}.isdisjoint(settings.allowed_origins):
        advice = "name it in --allowed-origins"
        return HTTPException(403, f"With no key, pages of {quoted(origin)} may not call this server; {advice}.")
    return None


@functools.lru_cache(maxsize=16)
def is_local(url: str, own_host: str) -> bool:
    try:
        name = (urlsplit(url).hostname or "").removesuffix(".")
        if name in ("localhost", own_host.lower()) or name.endswith(".localhost"):
            return True
        address = ipaddress.ip_address(name)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified  # a connection to 0.0.0.0 goes to loopback
