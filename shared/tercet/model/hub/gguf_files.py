"""Which of a repository's GGUF files are needed. Without the weights, their headers are enough."""

from collections.abc import Collection
from pathlib import Path

from tercet.model import checkpoint
from tercet.model.gguf import file_names
from tercet.model.gguf.folder import GgufPaths
from tercet.model.hub.snapshot import LISTING, MissingFile, Snapshot


def gather(
    snapshot: Snapshot, *, name: str, quantization: str, weights: bool, parts: Collection[checkpoint.Part]
) -> GgufPaths:
    """The file of this `name`, or else the one with this `quantization`."""
    if not name:
        if not (listed := snapshot.known or file_names.in_folder(snapshot.folder)):
            raise MissingFile(LISTING)
        name = file_names.choose(snapshot.name, listed, quantization)
    if not checkpoint.stays_inside(name):
        raise MissingFile(name)
    names = file_names.parts_of(name)
    if not all(map(snapshot.has, names)):
        if weights and not snapshot.can_download:
            snapshot.require(names)
        headers = GgufPaths([snapshot.start_of(each, _holds_header) for each in names], has_data=False)
        if not weights:
            return headers
        _refuse_early(headers, parts)
        snapshot.require(names)
    return GgufPaths([snapshot.folder / each for each in names])


def _holds_header(path: Path) -> bool:
    from tercet.model.gguf import header

    try:
        header.read(path)
    except header.CutOff:
        return False
    return True


def _refuse_early(headers: GgufPaths, parts: Collection[checkpoint.Part]) -> None:
    """Before a download of gigabytes."""
    from tercet.model.gguf.derive import derive
    from tercet.model.gguf.file import GgufFile

    derive(GgufFile(*headers), parts)
