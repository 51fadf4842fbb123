"""Keeps the folders that are derived from GGUF files, since transformers and llguidance read files.

    CACHE/v2/NAME-DIGEST/   config.json, generation_config.json, the tokenizer's files, and `checkpoint.GGUF_SOURCE`

The digest covers the file's path and stamp, and this package's code, so a folder is never out of date.
"""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from tercet.model import checkpoint
from tercet.model.gguf import file_names, source
from tercet.runtime.errors import StartupError
from tercet.runtime.resources import cache_folder


class GgufPaths(NamedTuple):
    """All the parts of one model, in order."""

    paths: list[Path]
    has_data: bool = True  # if not, some hold little more than a header

    @classmethod
    def of(cls, path: Path) -> Self:
        """From any one part."""
        paths = [path.absolute().with_name(name) for name in file_names.parts_of(path.name)]
        for number, part in enumerate(paths, 1):
            if not os.path.exists(part):
                raise StartupError(f"Part {number} of {len(paths)} is missing; download {part.name} to {part.parent}.")
        return cls(paths)


def derived_folder(gguf: GgufPaths, parts: Collection[checkpoint.Part], download_dir: Path | None) -> Path:
    stamps = {path: source.stamp(path) for path in gguf.paths}
    code = [_checksum(path.read_bytes()) for path in sorted(Path(__file__).parent.rglob("*.py"))]
    digest = _checksum(repr((stamps, gguf.has_data, sorted(parts), code)).encode())[:24]
    name = f"v{source.VERSION}/{re.sub(r'[^A-Za-z0-9_.-]', '_', gguf.paths[0].stem)[:64]}-{digest}"
    files, failures = dict[str, bytes](), []
    for cache in _caches(download_dir):
        if _is_whole(folder := cache / name):
            return folder
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder.parent).close()  # before the work, since a later cache may have it
            files = files or _derive(gguf, parts, stamps)
            for file, content in files.items():
                checkpoint.write_atomically(folder / file, content)
        except OSError as error:
            failures.append(f"{cache} ({error.strerror})")
        else:
            return folder
    raise StartupError(f"Cannot write what {gguf.paths[0]} describes to {' or '.join(failures)}; set XDG_CACHE_HOME.")


def _derive(gguf: GgufPaths, parts: Collection[checkpoint.Part], stamps: dict[Path, list[int]]) -> dict[str, bytes]:
    """The record comes last, so a folder that has it has had all the rest."""
    from tercet.model.gguf.derive import derive
    from tercet.model.gguf.file import GgufFile

    files, tensors = derive(GgufFile(*gguf), parts)
    checksums = {name: _checksum(content) for name, content in files.items()}
    return files | {checkpoint.GGUF_SOURCE: source.encode(stamps, tensors, checksums)}


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _is_whole(folder: Path) -> bool:
    try:
        checksums = checkpoint.read_json(folder / checkpoint.GGUF_SOURCE)["checksums"]
        return all(_checksum((folder / name).read_bytes()) == checksum for name, checksum in checksums.items())
    except (OSError, StartupError, KeyError):
        return False


def _caches(download_dir: Path | None) -> Iterator[Path]:
    if download_dir:
        yield download_dir.expanduser().absolute() / ".tercet-gguf"
    if (cache := cache_folder()).is_absolute():
        yield cache / "gguf"
    with contextlib.suppress(OSError):
        (private := Path(tempfile.gettempdir(), f"tercet-gguf-{os.getuid()}")).mkdir(0o700, exist_ok=True)
        # Anyone may have taken that name.
        yield private if private.lstat().st_uid == os.getuid() else Path(tempfile.mkdtemp(prefix="tercet-gguf-"))
