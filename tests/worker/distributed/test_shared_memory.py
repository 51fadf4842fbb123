"""Ranks as threads here. tests/e2e has them as processes."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tercet_worker.distributed import shared_memory
from tercet_worker.distributed.group import ParallelGroup


@pytest.mark.parametrize("size", [2, 4])
def test_sums_go_in_the_order_of_the_ranks_whatever_the_shape(monkeypatch, size):
    monkeypatch.setattr(shared_memory, "_SLOT_BYTES", 256)
    memory = mmap.mmap(-1, size * (shared_memory._SEMAPHORE_BYTES + 2 * 256))
    groups = [ParallelGroup(rank, size, memory=shared_memory.SharedMemory(memory, rank, size)) for rank in range(size)]
    dtypes = torch.float32, torch.bfloat16
    rounds = [torch.randn(size, rows, 20).to(dtype)[..., :16] for rows in range(30) for dtype in dtypes]

    def run(group):
        return [(group.all_gather(x[group.rank]), group.all_reduce(x[group.rank].clone())) for x in rounds]

    with ThreadPoolExecutor(size) as threads:
        for results in threads.map(run, groups):
            for x, (gathered, summed) in zip(rounds, results, strict=True):
                assert torch.equal(gathered, torch.cat(list(x), -1))
                assert torch.equal(summed, sum(x[1:], x[0]))
