"""A list of operations in memory: Python writes it, and the task loop calls what it points to.

An operation takes a 64-bit word for the address of each of its two methods, one for its length in words, and one for
each argument.
"""

import functools
import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, UntypedStorage

from tercet_worker.kernels.cpu import compiler
from tercet_worker.kernels.cpu.machine_code import Routines
from tercet_worker.kernels.cpu.operation import Operation, Scratch, Step
from tercet_worker.kernels.cpu.simd.intrinsics import numba_type, word_format


class _Compiled(NamedTuple):
    code: Routines
    layout: struct.Struct
    header: tuple[int, int, int]


@functools.cache
def prepare(kind: type[Operation]) -> _Compiled:
    """Compile or load an operation. Its first use does so, so call this only for one that warming up may not reach."""
    entries: compiler.Entries = {
        "num_tasks": (kind.num_tasks, (kind, Step)),
        "run": (kind.run, (kind, Step, int, Scratch)),
    }
    code = compiler.load(kind.__name__, kind.__module__, entries)
    layout = struct.Struct("qqq" + word_format(numba_type(kind)))
    return _Compiled(code, layout, (code.address("num_tasks"), code.address("run"), layout.size // 8))


class _Words(array):  # type: ignore[type-arg]
    """Keeps alive the memory that it points to."""

    def __new__(cls) -> Self:
        return cast(Self, super().__new__(cls, "q"))

    def __init__(self) -> None:
        # Not the tensors themselves: holding an activation would stop its buffer's reuse.
        self._storages: list[UntypedStorage] = []

    def add(self, layout: struct.Struct, values: Any, header: tuple[int, ...] = ()) -> None:
        self.frombytes(layout.pack(*header, *self._flatten(values)))

    def _flatten(self, values: Any) -> Iterator[float]:
        for value in values:
            if isinstance(value, tuple):
                yield from self._flatten(value)
            elif isinstance(value, Tensor):
                self._storages.append(value.untyped_storage())
                yield value.data_ptr()
            else:
                yield 0 if value is None else value


class Program:
    """Operations to run in order."""

    def __init__(self, *operations: Operation) -> None:
        self.length = 0
        self.words = _Words()
        for operation in operations:
            self.append(operation)

    def append(self, operation: Operation) -> None:
        _, layout, header = prepare(type(operation))
        self.words.add(layout, operation, header)
        self.length += 1


def table(records: Sequence[tuple[Any, ...]]) -> Tensor:
    """The words of some `NamedTuple`s of one class, for a kernel to take with `tuple_reader`."""
    words = _Words()
    words.add(struct.Struct(word_format(numba_type(type(records[0]))) * len(records)), records)
    return torch.frombuffer(words, dtype=torch.int64)
