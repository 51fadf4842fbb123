"""Reads a file's bytes from a data: URL, an allowed host or an allowed folder.

Downloads use `http.client` because it does nothing unasked: it connects to the very host that was checked, follows no
redirect, reads no proxy or credentials from the environment, and inflates nothing.
"""

import base64
import contextlib
import functools
import http.client
import os
import re
import socket
import ssl
import stat
import string
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit

from tercet import __version__
from tercet.model.media import IMAGE
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import RenderSettings
from tercet_render.media.errors import BadMedia

_DATA_HEADER = re.compile(r"data:.{0,200}?;base64,", re.IGNORECASE)
_HOST = re.compile(r"[a-z0-9_.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*")
_MAX_REDIRECTS = 5
_MAX_URL_LENGTH = 8192
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept": "image/png, image/jpeg, image/webp, */*;q=0.8", "User-Agent": f"tercet/{__version__}"}
# Parsers disagree on where the host is in a URL with one of these.
_AMBIGUOUS = re.compile(r"[\x00-\x1f\x7f\\]")

_tls = functools.cache(ssl.create_default_context)


def is_inline(url: str) -> bool:
    return url[:5].lower() == "data:"


class MediaConnector:
    def __init__(self, settings: RenderSettings) -> None:
        self._settings = settings
        self._hosts = {host.lower().strip("[]") for host in settings.allowed_media_domains}
        if wrong := [host for host in self._hosts if not _HOST.fullmatch(host)]:
            raise StartupError(
                f"--allowed-media-domains takes whole host names, without scheme or port, not {wrong[0]}."
            )
        folder = settings.allowed_local_media_path
        self._folder = folder.expanduser().resolve() if folder else None
        if self._folder and not self._folder.is_dir():
            raise StartupError(f"--allowed-local-media-path must be a folder, and {folder} is none.")

    def max_bytes(self, kind: str) -> int:
        return self._settings.max_image_bytes if kind == IMAGE else self._settings.max_media_bytes

    def read(self, url: str, kind: str, deadline: float) -> bytes:
        max_bytes = self.max_bytes(kind)
        match url[:8].lower().partition(":")[0]:
            case "data":
                content = _unpack(url)
            case "http" | "https":
                content = _download(url, self._hosts, max_bytes, deadline)
            case "file":
                content = self._read_file(url, max_bytes)
            case _:
                raise BadMedia("must be given as a data:, http:, https: or file: URL")
        if len(content) > max_bytes:
            raise BadMedia(f"has more than {max_bytes} bytes (--max-{'image' if kind == IMAGE else 'media'}-bytes)")
        return content

    def _read_file(self, url: str, max_bytes: int) -> bytes:
        if self._folder is None:
            raise BadMedia("has a file: URL, which needs a server with --allowed-local-media-path")
        # One answer for every failure, so that it tells nothing of which files exist.
        unreadable = BadMedia("is not a readable file under --allowed-local-media-path")
        try:
            parts = urlsplit(url)
            path = Path(os.path.realpath(unquote(parts.path), strict=True))
            if parts.netloc not in ("", "localhost") or not path.is_relative_to(self._folder):
                raise unreadable
            # Without O_NONBLOCK, opening a pipe would wait for a writer.
            with open(
                path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW)
            ) as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise unreadable
                return file.read(max_bytes + 1)
        except (OSError, ValueError):
            raise unreadable from None


def _unpack(url: str) -> bytes:
    """The media type is not believed: the bytes show their format."""
    if not (header := _DATA_HEADER.match(url)):
        raise BadMedia("has a data: URL that is not of the form data:TYPE;base64,...")
    # Encoders differ in their line breaks, padding and alphabet.
    digits = unquote_to_bytes(url[header.end() :]).translate(None, b"\r\n\t").strip().rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise BadMedia("has a data: URL whose base64 is not valid") from None


def _download(url: str, hosts: Collection[str], max_bytes: int, deadline: float) -> bytes:
    """Reads one byte past `max_bytes` at most. `hosts` are in lower case, and `deadline` is by `time.monotonic`."""
    try:
        for hop in range(_MAX_REDIRECTS + 1):
            with _get(url, hosts, deadline, "redirects to" if hop else "has") as response:
                if response.status not in _REDIRECTS or not (location := response.getheader("Location")):
                    return _body(response, max_bytes)
            url = urljoin(url, location)
    except (OSError, ValueError, http.client.HTTPException):
        raise BadMedia("took too long to fetch" if time.monotonic() >= deadline else "could not be fetched") from None
    raise BadMedia(f"redirects more than {_MAX_REDIRECTS} times")


def _body(response: http.client.HTTPResponse, max_bytes: int) -> bytes:
    if response.status != 200:
        raise BadMedia(f"could not be fetched: its server answered {response.status}")
    if response.getheader("Content-Encoding", "identity").lower() != "identity":
        raise BadMedia("came with a Content-Encoding that was not asked for")
    # Unlike `read`, this stays within its limit whatever size a chunk claims to have.
    buffer = memoryview(bytearray(1 + min(max_bytes, response.length or max_bytes)))
    return bytes(buffer[: response.readinto(buffer)])


@contextlib.contextmanager
def _get(url: str, hosts: Collection[str], deadline: float, verb: str) -> Iterator[http.client.HTTPResponse]:
    parts = urlsplit(url)
    if len(url) > _MAX_URL_LENGTH or _AMBIGUOUS.search(url) or "@" in parts.netloc:
        raise BadMedia(
            f"{verb} a URL with credentials, a backslash, a control character or over {_MAX_URL_LENGTH} characters"
        )
    if parts.scheme not in ("http", "https") or not (host := parts.hostname) or host not in hosts:
        raise BadMedia(f"{verb} a URL whose host is not among --allowed-media-domains")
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
    with socket.fromfd(connected.fileno(), connected.family, connected.type) as duplicate:

        def cut() -> None:
            with contextlib.suppress(OSError):
                duplicate.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(deadline - time.monotonic(), cut)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            if time.monotonic() >= deadline:  # a reply that was cut off may look complete, or merely wrong
                raise TimeoutError
