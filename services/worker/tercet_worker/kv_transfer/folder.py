"""A folder of blocks, which any number of workers may share. Every call blocks.

A block is the file `FORMAT/AB/ABCD….GROUP`: its bytes, and then their checksum. Its time is that of its last use.
"""

import contextlib
import errno
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from tercet_worker.kv_cache.spec import BlockName
from tercet_worker.kv_transfer.block_format import CHECKSUM_BYTES, VERSION, checksum

_OWN_NAMES = (
    re.compile(r"v\d+-[0-9a-f]{32}"),
    re.compile(r"[0-9a-f]{2}"),
    re.compile(r"[0-9a-f]{64}\.\d+(\.[0-9a-f]{16})?"),  # with the last part, it is being written, or was cut short
)
_PARTS = 16
"""A worker measures the folder whenever it has written this part of the limit, and makes room for as much again."""


class BlockFolder:
    def __init__(self, root: Path, digest: str, max_bytes: int) -> None:
        self.root, self._digest, self._max_bytes = root, digest, max_bytes
        self._own, self._room = root / f"v{VERSION}-{digest}", 0

    def touch(self, name: BlockName) -> bool:
        """Whether it is there."""
        try:
            os.utime(self._path(name))
        except FileNotFoundError:
            return False
        except OSError:  # a folder that cannot be written may still be read
            return self.has(name)
        return True

    def has(self, name: BlockName) -> bool:
        return os.path.exists(self._path(name))

    def read(self, name: BlockName, data: memoryview) -> bool:
        """False if it is not there. A file that is not that block is removed, and raises `OSError`."""
        path = self._path(name)
        try:
            with open(path, "rb") as file:
                if file.readinto(data) == len(data) and file.read(CHECKSUM_BYTES + 1) == self._checksum(name, data):
                    return True
        except FileNotFoundError:
            return False
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise OSError(errno.EBADMSG, "a block does not match its checksum")

    def write(self, name: BlockName, data: memoryview) -> None:
        """By one thread at a time. It is not flushed: what a power cut leaves fails its checksum."""
        if (size := len(data) + CHECKSUM_BYTES) > self._max_bytes:
            return
        if size > self._room:
            self._room = max(size, self._max_bytes // _PARTS)
            self._trim(self._max_bytes - self._room)
        self._room -= size
        path = Path(self._path(name))
        temporary = f"{path}.{secrets.token_hex(8)}"
        try:
            self._own.mkdir(0o700, parents=True, exist_ok=True)  # blocks tell what the prompts were
            path.parent.mkdir(exist_ok=True)
            with open(temporary, "xb") as file:
                file.writelines([data, self._checksum(name, data)])
            os.replace(temporary, path)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # or the oldest blocks would stay for ever
                self._trim(None)
            raise

    def _trim(self, max_bytes: int | None) -> None:
        """The least recently used go first, whatever their format. With no number, a part of what there is."""
        files = sorted(_own_files(str(self.root)))
        total = sum(size for _, size, _ in files)
        max_bytes = total - total // _PARTS if max_bytes is None else max_bytes
        for _, size, path in files:
            if total <= max_bytes:
                return
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            total -= size

    def _checksum(self, name: BlockName, data: memoryview) -> bytes:
        return checksum(self._digest, name, data)

    def _path(self, name: BlockName) -> str:
        return f"{self._own}/{name[1][:1].hex()}/{name[1].hex()}.{name[0]}"


def _own_files(folder: str, depth: int = 0) -> Iterator[tuple[int, int, str]]:
    """Each one's time, size and path. Whatever else the folder holds is left alone."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(folder) as entries:
        for entry in filter(lambda entry: _OWN_NAMES[depth].fullmatch(entry.name), entries):
            if depth + 1 < len(_OWN_NAMES):
                yield from _own_files(entry.path, depth + 1)
                continue
            with contextlib.suppress(FileNotFoundError):  # another worker has just removed it
                yield entry.stat().st_mtime_ns, entry.stat().st_size, entry.path
