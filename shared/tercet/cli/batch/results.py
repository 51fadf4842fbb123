"""The output file, which is also the only record of what has been done."""

import fcntl
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tercet.runtime.errors import StartupError


class _Entry(NamedTuple):
    offset: int
    length: int
    failed: bool


class ResultsFile:
    """Results are appended as they come, so a kill costs at most a torn last line. It is locked while it is open."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._file: BinaryIO = self.path.open("a+b")
        self._entries: dict[str, _Entry] = {}
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise StartupError(f"Another run is writing {path}; wait for it, or choose another -o.") from None

    def __contains__(self, result_id: str) -> bool:
        return result_id in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def num_failed(self) -> int:
        return sum(entry.failed for entry in self._entries.values())

    def take_over(self, result_ids: Collection[str]) -> Path | None:
        """Keeps these results of an earlier run. If the file holds anything else, returns where a copy of it went."""
        offset, has_others = 0, False
        self._file.seek(0)
        for text in self._file:
            found = _parsed(text)
            if (result_id := str(found.get("id"))) in result_ids and text.endswith(b"\n"):
                self._entries[result_id] = _Entry(offset, len(text), found.get("error") is not None)
            elif text.endswith(b"\n") or not (self._entries or b'{"id": "batch_req_'.startswith(text[:18])):
                has_others = True
            offset += len(text)
        backup = self._back_up() if has_others else None
        if offset != sum(entry.length for entry in self._entries.values()):
            self.rewrite(list(self._entries))
        return backup

    def add(self, result: dict[str, Any]) -> None:
        text = json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace")
        # Some readers of JSONL end a line at these too.
        for separator in "\x85\u2028\u2029":
            text = text.replace(separator.encode(), b"\\u%04x" % ord(separator))
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(text + b"\n")
        self._file.flush()
        self._entries[result["id"]] = _Entry(offset, len(text) + 1, result["error"] is not None)

    def rewrite(self, result_ids: Iterable[str]) -> None:
        """With just these, in this order. The file is replaced in one step, and stays locked."""
        descriptor, name = tempfile.mkstemp(dir=self.path.parent, prefix=f".{self.path.name}.")
        file, entries = os.fdopen(descriptor, "r+b"), {}
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            for result_id in result_ids:
                entry = self._entries[result_id]
                entries[result_id] = entry._replace(offset=file.tell())
                self._file.seek(entry.offset)
                file.write(self._file.read(entry.length))
            file.flush()
            os.fsync(descriptor)
            shutil.copymode(self.path, name)
            os.replace(name, self.path)
        except BaseException:
            os.unlink(name)
            raise
        self._file.close()
        self._file, self._entries = file, entries

    def close(self) -> None:
        self._file.close()

    def _back_up(self) -> Path:
        names = (self.path.with_name(f"{self.path.name}.{number}.old") for number in itertools.count(1))
        return Path(shutil.copy(self.path, next(name for name in names if not name.exists())))


def _parsed(text: bytes) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}
