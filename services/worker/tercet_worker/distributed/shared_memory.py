"""Collectives for CPU ranks on one machine. Those of gloo need TCP, and threads that compete with the kernels."""

import contextlib
import ctypes
import mmap
import os
import time
from typing import Self

import torch
from torch import Tensor, distributed

from tercet.runtime.resources import memory_file

_SLOT_BYTES = 1 << 20
"""A larger tensor passes in pieces, each of which stays in the processor's cache."""
_SEMAPHORE_BYTES = 128  # so that no two share a cache line
_SPIN_S = 60e-6  # before it sleeps, as in the kernels' threads


class SharedMemory:
    """Each rank writes to a slot of its own, waits for the others, and reads all the slots.

    Two sets of slots take turns. No rank can come back to a set before all have passed the wait that follows their
    reading of it. If a rank dies the others wait for ever, and the gRPC process ends them.
    """

    def __init__(self, memory: mmap.mmap, rank: int, size: int) -> None:
        self._libc, self._rank, self._turn = ctypes.CDLL(None), rank, 0
        whole = torch.frombuffer(memory, dtype=torch.uint8)
        self._slots = whole[size * _SEMAPHORE_BYTES :].view(2, size, _SLOT_BYTES)
        self._typed_slots: dict[torch.dtype, list[tuple[Tensor, ...]]] = {}
        self._others = [ctypes.c_void_p(whole.data_ptr() + index * _SEMAPHORE_BYTES) for index in range(size)]
        self._own = self._others.pop(rank)
        if self._libc.sem_init(self._own, 1, 0):
            raise OSError("no semaphores between processes")

    @classmethod
    def open(cls, handle: "distributed.ProcessGroup | None") -> Self | None:
        """All the group's ranks call it together. If any cannot open the memory, all get None."""
        rank, size = distributed.get_rank(handle), distributed.get_world_size(handle)
        num_bytes, opened = size * (_SEMAPHORE_BYTES + 2 * _SLOT_BYTES), None
        place = torch.zeros(2, dtype=torch.int64)  # a process and its descriptor, since a name could be left behind
        with contextlib.ExitStack() as stack:
            if rank == 0:
                with contextlib.suppress(OSError):
                    stack.callback(os.close, descriptor := memory_file("ranks"))
                    os.ftruncate(descriptor, num_bytes)
                    place = torch.tensor([os.getpid(), descriptor])
            distributed.all_reduce(place, group=handle)
            with (
                contextlib.suppress(OSError, ValueError),
                open("/proc/{}/fd/{}".format(*place.tolist()), "r+b") as file,
            ):
                opened = cls(mmap.mmap(file.fileno(), num_bytes), rank, size)
            distributed.all_reduce(all_have_it := torch.tensor(int(bool(opened))), distributed.ReduceOp.MIN, handle)
        return opened if all_have_it else None

    def all_reduce(self, x: Tensor) -> None:
        """In place, and in the order of the ranks. `x` is contiguous."""
        for piece in _pieces(x):
            first, second, *rest = self._exchange(piece)
            torch.add(first, second, out=piece)
            for part in rest:
                piece.add_(part)

    def all_gather(self, outputs: list[Tensor], x: Tensor) -> None:
        for piece, *targets in zip(*map(_pieces, (x, *outputs)), strict=True):
            for target, part in zip(targets, self._exchange(piece), strict=True):
                target.copy_(part)

    def _exchange(self, piece: Tensor) -> list[Tensor]:
        """Every rank's, until the next call."""
        if piece.dtype not in self._typed_slots:
            self._typed_slots[piece.dtype] = [one_set.unbind() for one_set in self._slots.view(piece.dtype)]
        self._turn, count = 1 - self._turn, piece.numel()
        parts = [slot[:count] for slot in self._typed_slots[piece.dtype][self._turn]]
        parts[self._rank].copy_(piece)
        for semaphore in self._others:
            self._libc.sem_post(semaphore)
        deadline = time.perf_counter() + _SPIN_S
        for _ in self._others:
            while (self._libc.sem_trywait if time.perf_counter() < deadline else self._libc.sem_wait)(self._own):
                pass  # it was not yet posted, or a signal came
        return parts


def _pieces(x: Tensor) -> tuple[Tensor, ...]:
    flat = x.view(-1)
    return (flat,) if x.nbytes <= _SLOT_BYTES else flat.split(_SLOT_BYTES // x.itemsize)
