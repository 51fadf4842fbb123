"""The Python side of the thread pool: compiles the task loop, owns its working memory, and runs programs."""

import functools
import operator
import os
import threading
from array import array

import torch

from tercet_worker.kernels.base import Batch
from tercet_worker.kernels.cpu import compiler, task_loop
from tercet_worker.kernels.cpu.machine_code import Routines
from tercet_worker.kernels.cpu.operation import Step
from tercet_worker.kernels.cpu.program import Program

_BATCH_ARRAYS = [name for name in Step._fields if name in Batch._fields]
_NO_BATCH = (0,) * (1 + len(_BATCH_ARRAYS))
_arrays_of = operator.attrgetter(*_BATCH_ARRAYS)


@functools.cache
def _compile() -> Routines:
    return compiler.load("TaskLoop", task_loop.__name__, {"thread_main": (task_loop.thread_main, (int, int, int))})


class ThreadPool:
    """The calling thread and `threads - 1` helpers, which stay in native code and never take the GIL."""

    def __init__(self, threads: int) -> None:
        self._thread_main = _compile().function("thread_main", 3)
        self._threads = threads
        self._wake_reader, self._wake_writer = os.pipe()
        self._state = torch.zeros(task_loop.STATE_WORDS, dtype=torch.int64)
        self._state[task_loop.THREADS] = threads
        self._state[task_loop.WAKE_READER] = self._wake_reader
        self._state[task_loop.WAKE_WRITER] = self._wake_writer
        self._counters = torch.empty(0, dtype=torch.int64)
        self._scratch = torch.empty((threads, 0), dtype=torch.uint8)
        self._scratches = array("q", [0, 0] * threads)  # each thread's `Scratch`
        self._float_bytes = self._int_bytes = 0
        self._last_job: object = None
        self._helpers = [threading.Thread(target=self._help, args=(n,), daemon=True) for n in range(1, threads)]
        for helper in self._helpers:
            helper.start()

    def _help(self, thread: int) -> None:
        self._thread_main(self._state.data_ptr(), thread, 0)

    def reserve(self, floats: int, ints: int = 0) -> None:
        """Give each thread at least this much scratch memory, from now on."""
        if 4 * floats > self._float_bytes or 8 * ints > self._int_bytes:
            self._float_bytes = max(self._float_bytes, -(-floats // 16) * 64)
            self._int_bytes = max(self._int_bytes, -(-ints // 8) * 64)
            self._scratch = torch.empty((self._threads, self._float_bytes + self._int_bytes), dtype=torch.uint8)
            for thread, own in enumerate(self._scratch):
                self._scratches[2 * thread] = own.data_ptr()
                self._scratches[2 * thread + 1] = own.data_ptr() + self._float_bytes

    def run(self, program: Program, rows: int, batch: Batch | None = None) -> None:
        if (needed := program.length * (self._threads + 1) * task_loop.LINE) > self._counters.numel():
            self._counters = torch.empty(needed, dtype=torch.int64)
        memory = (self._counters.data_ptr(), self._scratches.buffer_info()[0])
        arrays = (
            (batch.row_starts.numel() - 1, *(0 if part is None else part.data_ptr() for part in _arrays_of(batch)))
            if batch
            else _NO_BATCH
        )
        job = array("q", (program.words.buffer_info()[0], program.length, *memory, rows, *arrays))  # a `task_loop.Job`
        self._thread_main(self._state.data_ptr(), 0, job.buffer_info()[0])
        # A helper that found no task may read these until the next launch has waited for it.
        self._last_job = (program.words, self._counters)

    def close(self) -> None:
        os.close(self._wake_writer)
        for helper in self._helpers:
            helper.join()
        os.close(self._wake_reader)
