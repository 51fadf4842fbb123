"""The arena's thread touches pages ahead of the weights, but never theirs, nor many that they will not reach."""

import psutil
import torch

from tercet_worker.kernels.cpu import memory


def test_touching_ahead_spares_what_is_given_out_and_what_is_far_off(monkeypatch):
    monkeypatch.setattr(memory, "_SLAB_BYTES", 8 << 20)
    arena, before = memory.Arena(), psutil.Process().memory_info().rss
    arena.expect(1 << 30)
    blocks = [arena.allocate((size,), torch.uint8).fill_(1) for size in (5, 3 << 20, 11 << 20, 4097, 1 << 20)]
    arena._toucher.shutdown()
    assert all(block.all() for block in blocks)
    assert psutil.Process().memory_info().rss - before < 200 << 20
