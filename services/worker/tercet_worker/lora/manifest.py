"""The durable record of the adapters that were loaded at run time, in the folder that a model's workers share.

    .tercet/manifest.json   {"version": 1, "models": {MODEL: {NAME: {"path": ..., "digest": ...}}}}
    .tercet/DIGEST/         a copy of the adapter's files, so that what was loaded outlives changes to its source

Writers hold a lock. Readers need none, since every file appears whole, by a rename, and a copy before its entry.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from tercet.model.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tercet_worker.lora.peft_format import Files


class UnreadableManifest(Exception):
    pass


class Entry(BaseModel, frozen=True):
    path: str
    digest: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class _Content(BaseModel):
    version: Literal[1]
    models: dict[str, dict[str, Entry]]


class Manifest:
    def __init__(self, root: Path, model: str) -> None:
        self._folder, self._model = root / ".tercet", model
        self._path = self._folder / "manifest.json"

    def entries(self) -> dict[str, Entry]:
        return self._read().models.get(self._model, {})

    def folder_of(self, entry: Entry) -> Path:
        return self._folder / entry.digest

    @contextlib.contextmanager
    def edit(self) -> Iterator[dict[str, Entry]]:
        """This model's entries, which are saved unless the block raises."""
        self._folder.mkdir(exist_ok=True)
        with (self._folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            content = self._read()
            yield content.models.setdefault(self._model, {})
            _write(self._path, content.model_dump_json(indent=2).encode())
            used = {entry.digest for entries in content.models.values() for entry in entries.values()}
            for copy in self._folder.glob("[0-9a-f]" * 64):
                if copy.name not in used:
                    shutil.rmtree(copy, ignore_errors=True)

    def save_copy(self, entry: Entry, files: Files) -> None:
        """Only within `edit`."""
        self.folder_of(entry).mkdir(exist_ok=True)
        _write(self.folder_of(entry) / ADAPTER_CONFIG, files.config)
        _write(self.folder_of(entry) / ADAPTER_WEIGHTS, files.weights)

    def _read(self) -> _Content:
        try:
            return _Content.model_validate_json(self._path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
        except FileNotFoundError:
            return _Content(version=1, models={})
        except OSError as error:
            raise UnreadableManifest(f"{self._path} cannot be read ({error.strerror})") from None
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise UnreadableManifest(f"{self._path} is not a manifest of version 1 ({field}: {first['msg']})") from None


def _write(path: Path, content: bytes) -> None:
    with (temporary := path.with_suffix(".draft")).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
