"""The record in a derived folder of the GGUF file that it stands for, from which the tensors can be read."""

import json
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tercet.model.checkpoint import GGUF_SOURCE, locate_errors, read_json
from tercet.runtime.errors import StartupError

VERSION = 1


class TensorInfo(NamedTuple):
    path: Path
    name: str
    type: str  # such as Q4_K
    shape: tuple[int, ...]  # in torch's order, the reverse of the file's
    offset: int  # from the file's start
    nbytes: int
    block_values: int

    def map(self) -> memoryview:
        """Its bytes. Each tensor has a mapping of its own, whose pages count as the process's only while it is held."""
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        with locate_errors(self.path), self.path.open("rb") as file:
            if self.path.stat().st_size < self.offset + self.nbytes:
                raise StartupError(f"{self.path} is cut off in {self.name}; download it again.")
            pages = mmap.mmap(
                file.fileno(), skipped + self.nbytes, offset=self.offset - skipped, access=mmap.ACCESS_COPY
            )
        pages.madvise(mmap.MADV_WILLNEED)
        return memoryview(pages)[skipped:]


class ModelTensor(NamedTuple):
    """With what llama.cpp's converter did to it."""

    stored: TensorInfo
    interleaved_heads: int
    """If not 0, the rows are this many heads, in each of which the two halves that turn together alternate."""
    added: float  # to every value


def stamp(path: Path) -> list[int]:
    """It changes when the file is replaced or written to."""
    with locate_errors(path):
        status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def encode(
    stamps: Mapping[Path, Sequence[int]], tensors: Mapping[str, ModelTensor], checksums: Mapping[str, str]
) -> bytes:
    """`checksums` are of the folder's other files."""
    record = {"files": list(stamps), "stamps": list(stamps.values()), "tensors": tensors, "checksums": checksums}
    return json.dumps({"version": VERSION, **record}, default=str).encode()


def read_tensors(folder: Path) -> dict[str, ModelTensor]:
    """By transformers' names."""
    record = read_json(folder / GGUF_SOURCE)
    for path, recorded in zip(record["files"], record["stamps"], strict=True):
        if stamp(Path(path)) != recorded:
            raise StartupError(f"{path} changed while Tercet started; start it again.")
    return {
        hf_name: ModelTensor(TensorInfo(Path(path), name, kind, tuple(shape), *sizes), *changes)
        for hf_name, ((path, name, kind, shape, *sizes), *changes) in record["tensors"].items()
    }
