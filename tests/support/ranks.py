"""Ranks as threads of one process."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Barrier

import torch

from tercet_worker.distributed.group import ParallelGroup


@dataclass(frozen=True, kw_only=True)
class ThreadGroup(ParallelGroup):
    parts: list
    barrier: Barrier

    def gather(self, x):
        self.parts[self.rank] = x
        self.barrier.wait()
        parts = list(self.parts)
        self.barrier.wait()
        return parts

    def all_reduce(self, x):
        return sum(self.gather(x))

    def all_gather(self, x):
        return torch.cat(self.gather(x), dim=-1)


def thread_groups(size):
    parts, barrier = [None] * size, Barrier(size, timeout=60)
    return [ThreadGroup(rank, size, parts=parts, barrier=barrier) for rank in range(size)]


def on_ranks(size, build, use):
    """`use(build(group))` of each rank."""
    built = [build(group) for group in thread_groups(size)]
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(use, built))
