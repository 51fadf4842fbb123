"""A list of operations in memory: Python writes it, and the task loop calls what it points to.

An operation takes a 64-bit word for the address of each of its two methods, one for its length in words, and one for
each argument.
"""

import functools
import struct
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from tercet_worker.kernels.cpu import compiler
from tercet_worker.kernels.cpu.machine_code import Routines
from tercet_worker.kernels.cpu.operation import Operation, Scratch, Step
from tercet_worker.kernels.cpu.simd.intrinsics import numba_type, word_format


class _Compiled(NamedTuple):
    code: Routines
    words: struct.Struct
    header: tuple[int, int, int]


@functools.cache
def prepare(kind: type[Operation]) -> _Compiled:
    """Compile or load an operation. Its first use does so, so call this only for one that warming up may not reach."""
    entries = {"num_tasks": (kind.num_tasks, (kind, Step)), "run": (kind.run, (kind, Step, int, Scratch))}
    code = compiler.load(kind.__name__, kind.__module__, entries)
    words = struct.Struct("qqq" + word_format(numba_type(kind)))
    return _Compiled(code, words, (code.address("num_tasks"), code.address("run"), words.size // 8))


class Program:
    """Operations to run in order. It keeps the memory that they point to alive."""

    def __init__(self, *operations: Operation) -> None:
        self.length = 0
        self.words = array("q")
        # Not the tensors themselves: holding an activation would stop its buffer's reuse.
        self._storages: list[UntypedStorage] = []
        for operation in operations:
            self.append(operation)

    def append(self, operation: Operation) -> None:
        _, words, header = prepare(type(operation))
        self.words.frombytes(words.pack(*header, *self._flatten(operation)))
        self.length += 1

    def _flatten(self, arguments: Any) -> Iterator[float]:
        for value in arguments:
            if isinstance(value, tuple):
                yield from self._flatten(value)
            elif isinstance(value, Tensor):
                self._storages.append(value.untyped_storage())
                yield value.data_ptr()
            else:
                yield 0 if value is None else value
