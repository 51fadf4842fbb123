"""Fetches a file over HTTP from allowed hosts alone.

This uses `http.client` because it does nothing unasked: it connects to the very host that was checked, follows no
redirect, reads no proxy or credentials from the environment, and inflates nothing.
"""

import contextlib
import functools
import http.client
import re
import socket
import ssl
import string
import threading
import time
from collections.abc import Collection, Iterator
from urllib.parse import quote, urljoin, urlsplit

from tercet import __version__
from tercet_render.media.errors import BadImage

_MAX_REDIRECTS = 5
_MAX_URL_LENGTH = 8192
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/*;q=0.8", "User-Agent": f"tercet/{__version__}"}
# Parsers disagree on where the host is in a URL with one of these.
_AMBIGUOUS = re.compile(r"[\x00-\x1f\x7f\\]")

_tls = functools.cache(ssl.create_default_context)


def download(url: str, hosts: Collection[str], most_bytes: int, deadline: float) -> bytes:
    """Reads one byte past `most_bytes` at most. `hosts` are in lower case, and `deadline` is by `time.monotonic`."""
    try:
        for hop in range(_MAX_REDIRECTS + 1):
            with _get(url, hosts, deadline, "redirects to" if hop else "has") as response:
                if response.status not in _REDIRECTS or not (location := response.getheader("Location")):
                    return _body(response, most_bytes)
            url = urljoin(url, location)
    except (OSError, ValueError, http.client.HTTPException):
        raise BadImage("took too long to fetch" if time.monotonic() >= deadline else "could not be fetched") from None
    raise BadImage(f"redirects more than {_MAX_REDIRECTS} times")


def _body(response: http.client.HTTPResponse, most_bytes: int) -> bytes:
    if response.status != 200:
        raise BadImage(f"could not be fetched: its server answered {response.status}")
    if response.getheader("Content-Encoding", "identity").lower() != "identity":
        raise BadImage("came with a Content-Encoding that was not asked for")
    # Unlike `read`, this stays within its limit whatever size a chunk claims to have.
    buffer = memoryview(bytearray(1 + min(most_bytes, response.length or most_bytes)))
    return bytes(buffer[: response.readinto(buffer)])


@contextlib.contextmanager
def _get(url: str, hosts: Collection[str], deadline: float, verb: str) -> Iterator[http.client.HTTPResponse]:
    parts = urlsplit(url)
    if len(url) > _MAX_URL_LENGTH or _AMBIGUOUS.search(url) or "@" in parts.netloc:
        raise BadImage(
            f"{verb} a URL with credentials, a backslash, a control character or over {_MAX_URL_LENGTH} characters"
        )
    if parts.scheme not in ("http", "https") or not (host := parts.hostname) or host not in hosts:
        raise BadImage(f"{verb} a URL whose host is not among --allowed-media-domains")
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    connection = (
        http.client.HTTPSConnection(host, parts.port or 443, timeout=seconds, context=_tls())
        if parts.scheme == "https"
        else http.client.HTTPConnection(host, parts.port or 80, timeout=seconds)
    )
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    with contextlib.closing(connection):
        connection.connect()
        with _cut_off(connection.sock, deadline):
            connection.request("GET", quote(target, safe=string.punctuation), headers=_HEADERS)
            with connection.getresponse() as response:
                yield response


@contextlib.contextmanager
def _cut_off(connected: socket.socket, deadline: float) -> Iterator[None]:
    """A socket's timeout is for each read, so it would never end a reply that trickles."""
    with socket.fromfd(connected.fileno(), connected.family, connected.type) as twin:

        def cut() -> None:
            with contextlib.suppress(OSError):
                twin.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(deadline - time.monotonic(), cut)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            if time.monotonic() >= deadline:  # a reply that was cut off may look complete, or merely wrong
                raise TimeoutError
