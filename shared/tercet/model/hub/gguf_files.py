"""Which of a repository's GGUF files are needed. Without the weights, their headers are enough."""

from functools import partial
from pathlib import Path

from tercet.model.gguf import config, file_names, header
from tercet.model.gguf.file import GgufFile
from tercet.model.hub.snapshot import LISTING, MissingFile, Snapshot


def gather(snapshot: Snapshot, *, repository: str, name: str, quantization: str, weights: bool) -> GgufFile:
    """The file of this `name`, or else the one with this `quantization`."""
    if not name:
        if not (names := snapshot.known or file_names.in_folder(snapshot.folder)):
            raise MissingFile(LISTING)
        name = file_names.choose(repository, names, quantization)
    parts = file_names.parts_of(name)
    if not all(map(snapshot.has, parts)):
        file = GgufFile([_read_header(snapshot, part) for part in parts])
        if not weights:
            return file
        config.derive(file)  # what it refuses is refused before a long download
        snapshot.require(parts)
    return GgufFile.open(snapshot.folder / name)


def _read_header(snapshot: Snapshot, name: str) -> header.Header:
    path = snapshot.folder / name
    return header.read(path) if snapshot.has(name) else header.parse(snapshot.start_of(name, partial(_holds, path)), path)


def _holds(path: Path, start: bytes) -> bool:
    try:
        header.parse(start, path)
    except header.CutOff:
        return False
    return True
