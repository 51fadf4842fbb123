"""Where an image's bytes may come from."""

import base64
import os
import re
import stat
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from tercet.runtime.errors import StartupError
from tercet.runtime.settings import RenderSettings
from tercet_render.media.download import download
from tercet_render.media.errors import BadImage

_DATA_HEADER = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_HOST = re.compile(r"[a-z0-9_.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*")


def is_inline(url: str) -> bool:
    return url[:5].lower() == "data:"


class Sources:
    def __init__(self, settings: RenderSettings) -> None:
        self._most_bytes = settings.max_image_bytes
        self._hosts = {host.lower().strip("[]") for host in settings.allowed_media_domains}
        if wrong := [host for host in self._hosts if not _HOST.fullmatch(host)]:
            raise StartupError(
                f"--allowed-media-domains takes whole host names, without scheme or port, not {wrong[0]}."
            )
        folder = settings.allowed_local_media_path
        self._folder = folder.expanduser().resolve() if folder else None
        if self._folder and not self._folder.is_dir():
            raise StartupError(f"--allowed-local-media-path must be a folder, and {folder} is none.")

    def read(self, url: str, deadline: float) -> bytes:
        match url[:8].lower().partition(":")[0]:
            case "data":
                content = _unpack(url)
            case "http" | "https":
                content = download(url, self._hosts, self._most_bytes, deadline)
            case "file":
                content = self._read_file(url)
            case _:
                raise BadImage("must be given as a data:, http:, https: or file: URL")
        if len(content) > self._most_bytes:
            raise BadImage(f"has more than {self._most_bytes} bytes (--max-image-bytes)")
        return content

    def _read_file(self, url: str) -> bytes:
        if self._folder is None:
            raise BadImage("has a file: URL, which needs a server with --allowed-local-media-path")
        # One answer for every fault, so that it tells nothing of which files exist.
        refusal = BadImage("is not a readable file under --allowed-local-media-path")
        try:
            parts = urlsplit(url)
            path = Path(os.path.realpath(unquote(parts.path), strict=True))
            if parts.netloc not in ("", "localhost") or not path.is_relative_to(self._folder):
                raise refusal
            # Without O_NONBLOCK, opening a pipe would wait for a writer.
            with open(
                path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW)
            ) as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise refusal
                return file.read(self._most_bytes + 1)
        except (OSError, ValueError):
            raise refusal from None


def _unpack(url: str) -> bytes:
    """The media type is not believed: the bytes show their format."""
    if not (header := _DATA_HEADER.match(url)):
        raise BadImage("has a data: URL that is not of the form data:image/png;base64,...")
    # Encoders differ in their line breaks, padding and alphabet.
    digits = unquote_to_bytes(url[header.end() :]).translate(None, b"\r\n\t").strip().rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise BadImage("has a data: URL whose base64 is not valid") from None
