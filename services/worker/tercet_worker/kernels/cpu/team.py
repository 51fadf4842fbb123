"""The Python side of a team of threads: compiles the interpreter, owns its working memory, and runs programs."""

import functools
import operator
import os
import threading
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from numba import njit

from tercet_worker.kernels.base import Batch
from tercet_worker.kernels.cpu import interpreter, target
from tercet_worker.kernels.cpu.instruction import BATCH_ARRAYS, INSTRUCTION, Instruction
from tercet_worker.kernels.cpu.native import INT, OPTIONS, VOID
from tercet_worker.kernels.cpu.numba_cache import load_or_compile

_NO_BATCH = (0,) * (1 + len(BATCH_ARRAYS))
_arrays_of = operator.attrgetter(*BATCH_ARRAYS)


@functools.cache
def _compile() -> Callable[[int, int, int], None]:
    package = Path(__file__).parent
    sources = [*package.glob("*.py"), package.parent / "base.py"]
    return load_or_compile(njit(**OPTIONS)(interpreter.take_part), VOID(INT, INT, INT), sources, target.NAME)


class Program:
    """Instructions to run in order. Whoever made it keeps the memory that they point to alive."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._records = np.array(instructions, INSTRUCTION)
        self.address: int = self._records.ctypes.data
        self.length = len(instructions)


class Team:
    """The calling thread and `threads - 1` helpers, which stay in native code and never take the GIL."""

    def __init__(self, threads: int) -> None:
        self._take_part = _compile()
        self._threads = threads
        self._wake_reader, self._wake_writer = os.pipe()
        self._state = torch.zeros(interpreter.STATE_INTS, dtype=torch.int64)
        self._state[interpreter.THREADS] = threads
        self._state[interpreter.WAKE_READER] = self._wake_reader
        self._state[interpreter.WAKE_WRITER] = self._wake_writer
        self._counters = torch.empty(0, dtype=torch.int64)
        self._scratch = torch.empty((threads, 0), dtype=torch.uint8)
        self._float_bytes = self._int_bytes = 0
        self._last_job: object = None
        self._helpers = [threading.Thread(target=self._help, args=(n,), daemon=True) for n in range(1, threads)]
        for helper in self._helpers:
            helper.start()

    def _help(self, thread: int) -> None:
        self._take_part(self._state.data_ptr(), thread, 0)

    def reserve(self, floats: int, ints: int = 0) -> None:
        """Give each thread at least this much scratch memory, from now on."""
        if 4 * floats > self._float_bytes or 8 * ints > self._int_bytes:
            self._float_bytes = max(self._float_bytes, -(-floats // 16) * 64)
            self._int_bytes = max(self._int_bytes, -(-ints // 8) * 64)
            self._scratch = torch.empty((self._threads, self._float_bytes + self._int_bytes), dtype=torch.uint8)

    def run(self, program: Program, rows: int, batch: Batch | None = None) -> None:
        if (needed := program.length * (self._threads + 1) * interpreter.LINE) > self._counters.numel():
            self._counters = torch.empty(needed, dtype=torch.int64)
        memory = (self._counters.data_ptr(), self._scratch.data_ptr(), self._scratch.stride(0), self._float_bytes)
        arrays = (
            (batch.row_starts.numel() - 1, *(0 if part is None else part.data_ptr() for part in _arrays_of(batch)))
            if batch
            else _NO_BATCH
        )
        job = array("q", (program.address, program.length, *memory, rows, *arrays))
        self._take_part(self._state.data_ptr(), 0, job.buffer_info()[0])
        # A helper that found no task may read these until the next launch has waited for it.
        self._last_job = (program, self._counters)

    def close(self) -> None:
        os.close(self._wake_writer)
        for helper in self._helpers:
            helper.join()
        os.close(self._wake_reader)
