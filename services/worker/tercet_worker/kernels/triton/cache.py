"""Triton's cache, with checksums. Its own trusts any file that exists, and fails a launch when it cannot write."""

import functools
import hashlib
import json
import logging
import tempfile
from pathlib import Path

from triton import knobs
from triton.runtime.cache import FileCacheManager

_log = logging.getLogger(__name__)


def install() -> None:
    """Unless the operator has chosen another with `TRITON_CACHE_MANAGER`."""
    knobs.cache.manager_class = knobs.cache.manager_class or CheckedCache


class CheckedCache(FileCacheManager):  # type: ignore[misc]
    """One kernel's files. A damaged one counts as missing, and what cannot be written goes to a temporary folder."""

    warned = False

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._handwritten = override
        try:
            super().__init__(key, override, dump)
        except (OSError, RuntimeError) as error:  # the second, for an empty TRITON_CACHE_DIR
            self._use_temporary_folder(error)

    def has_file(self, filename: str) -> bool:
        path = Path(self.cache_dir, filename)
        try:
            whole = self._handwritten or _checksum(path) == Path(f"{path}.sha256").read_bytes()
        except OSError:
            return False
        if not whole:
            self._warn(f"is damaged at {path}, so kernels are compiled again")
        return whole and path.exists()

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        try:
            return self._put_with_checksum(data, filename)
        except OSError as error:
            self._use_temporary_folder(error)
            return self._put_with_checksum(data, filename)

    def get_group(self, filename: str) -> dict[str, str] | None:
        """All of a kernel's files, or none."""
        if (listing := self.get_file(f"{filename}.group")) is None:
            return None
        group = {name: self.get_file(name) for name in json.loads(Path(listing).read_bytes())}
        return group if all(group.values()) else None

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        """By name alone, since another machine may mount the folder elsewhere."""
        return self.put(json.dumps(list(group)), f"{filename}.group")

    def _put_with_checksum(self, data: object, filename: str) -> str:
        path: str = super().put(data, filename)
        super().put(_checksum(Path(path)), f"{filename}.sha256")
        return path

    def _use_temporary_folder(self, error: Exception) -> None:
        self._warn(f"cannot be written ({error}), so every start will compile; set TRITON_CACHE_DIR")
        folder = Path(_temporary_folder().name, self.key)
        folder.mkdir(exist_ok=True)
        self.cache_dir, self.lock_path = str(folder), str(folder / "lock")

    @staticmethod
    def _warn(problem: str) -> None:
        if not CheckedCache.warned:
            CheckedCache.warned = True
            _log.warning("Triton's kernel cache %s", problem)


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tercet-triton-")
