"""One commit of a repository, in the Hugging Face hub's usual cache. Reading it needs none of the hub's slow imports.

Files are asked for by name, so a listing only saves requests. The names that a commit is known to have are recorded
before they are downloaded, which is how a whole copy is told from a partial one when the hub cannot be asked:

    CACHE/models--OWNER--NAME/.tercet/COMMIT.json   {"version": 1, "files": [NAME, ...]}

Of a large file whose header is all that is needed, only the start is kept:

    CACHE/models--OWNER--NAME/.tercet/starts-v1/snapshots/COMMIT/NAME
"""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hf

from tercet.model.checkpoint import write_atomically

COMMIT = re.compile("[0-9a-f]{40}")
MAIN_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json", "tekken.json")
LISTING = "list of files"
"""In place of a name, in a `MissingFile`."""
_NAME = re.compile(r"(?!.*(--|\.\.|\.git$))(\b[\w.-]{1,96}\b/)?\b[\w.-]{1,96}\b", re.ASCII)
_THREADS = 8


def is_name(name: str) -> bool:
    """Of a repository, by the hub's rules."""
    return bool(_NAME.fullmatch(name))


class MissingFile(Exception):
    """A snapshot lacks the file of this name."""


class Repository(NamedTuple):
    name: str
    cache: Path

    @property
    def folder(self) -> Path:
        return self.cache / f"models--{self.name.replace('/', '--')}"


class Snapshot:
    """What the cache has of one commit."""

    can_download = False

    def __init__(self, repository: Repository, commit: str) -> None:
        self._repository, self.name, self.commit = repository, repository.name, commit
        self.folder = repository.folder / "snapshots" / commit
        self._record = repository.folder / ".tercet" / f"{commit}.json"
        self._starts = self._record.parent / "starts-v1" / "snapshots" / commit
        self.known: set[str] = set()  # the names that the commit is known to have
        with contextlib.suppress(OSError, ValueError, KeyError):
            if (record := json.loads(self._record.read_bytes()))["version"] == 1:
                self.known.update(record["files"])
        if (repository.folder / "trees" / f"{commit}.json").exists():  # which other programs leave
            from huggingface_hub.errors import CachedRepoTreeNotFoundError

            with contextlib.suppress(CachedRepoTreeNotFoundError):
                tree = hf.get_cached_repo_tree(repository.name, revision=commit, cache_dir=repository.cache)
                self.known.update(file.path for file in tree)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def get(self, name: str) -> bool:
        """False if the commit has no such file."""
        if name in self.known and not self.has(name):
            raise MissingFile(name)
        return self.has(name)

    def require(self, names: Iterable[str]) -> None:
        names = list(names)
        for name, found in zip(names, in_parallel(self.get, names), strict=True):
            if not found:
                raise MissingFile(name)

    def fetch_if_present(self, names: Collection[str]) -> None:
        """Small files that the commit may or may not have, and that count if it does."""
        for name in names:
            self.get(name)

    def fetch_optional(self, names: Collection[str]) -> None:
        """As `fetch_if_present`, for files that a snapshot is whole without."""

    def start_of(self, name: str, is_enough: Callable[[Path], bool]) -> Path:
        """A file that has enough of this one's first bytes, or else all of them."""
        for folder in (self.folder, self._starts):
            if (folder / name).is_file():
                return folder / name
        raise MissingFile(name)


def in_parallel(ask: Callable[[str], bool], names: Iterable[str]) -> list[bool]:
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(ask, names))


def write(path: Path, content: bytes) -> None:
    """A cache may be read-only."""
    with contextlib.suppress(OSError):
        write_atomically(path, content)
