"""The record in a derived folder of the GGUF file that it stands for, from which the tensors can be read."""

import json
import math
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from tercet.model.checkpoint import GGUF_SOURCE, locate_errors, read_json
from tercet.runtime.errors import StartupError

VERSION = 2
EACH_EXPERT = "*"
"""In the name of a stack, where each of its matrices has its number."""
KEYS_UP, VALUES_UP = "k_b_proj.weight", "v_b_proj.weight"
"""The halves of latent attention's `kv_b_proj.weight`: a matrix for each head, of which the keys' are transposed."""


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

    def rows(self, start: int, stop: int) -> Self:
        """A part of its first dimension."""
        size = self.nbytes // self.shape[0]
        shape = stop - start, *self.shape[1:]
        return self._replace(shape=shape, offset=self.offset + start * size, nbytes=shape[0] * size)


class Run(NamedTuple):
    """Indices, as a strided view has them."""

    first: int
    sizes: Sequence[int]
    strides: Sequence[int]


Order = Sequence[Run]
"""For each of transformers' rows or columns, the one that it is in the file. If it is empty, they are the same."""


def indices(order: Order) -> list[int]:
    found = []
    for first, sizes, strides in order:
        run = [first]
        for size, stride in zip(sizes, strides, strict=True):
            run = [start + step * stride for start in run for step in range(size)]
        found += run
    return found


class Changes(NamedTuple):
    """What llama.cpp's converter did to a tensor."""

    rows: Order = ()
    columns: Order = ()
    added: float = 0  # to every value
    exponentiated: bool = False  # the file has -exp of each value


class ModelTensor(NamedTuple):
    stored: TensorInfo
    changes: Changes

    @property
    def shape(self) -> tuple[int, ...]:
        """As transformers has it."""
        height = sum(math.prod(sizes) for _, sizes, _ in self.changes.rows)
        return height or self.stored.shape[0], *self.stored.shape[1:]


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
    tensors = {}
    for hf_name, ((path, name, kind, shape, *sizes), changes) in record["tensors"].items():
        stored = TensorInfo(Path(path), name, kind, tuple(shape), *sizes)
        if EACH_EXPERT not in hf_name:
            tensors[hf_name] = ModelTensor(stored, Changes(*changes))
            continue
        for index in range(shape[0]):
            own = stored.rows(index, index + 1)._replace(shape=stored.shape[1:])
            tensors[hf_name.replace(EACH_EXPERT, str(index))] = ModelTensor(own, Changes(*changes))
    return tensors
