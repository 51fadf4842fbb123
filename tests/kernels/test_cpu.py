"""What the cpu back end promises beyond the others: equal bits, whatever surrounds a row."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tercet_worker.kernels.base import CacheShape
from tercet_worker.kernels.cpu.backend import CpuKernels
from tercet_worker.models.rotary import rotary_table
from tests.support.batches import make_batch, shuffled_tables

LENGTH = 131


def compute(threads, chunk, block_size, captured):
    """Every operation in a row, on one sequence cut into chunks."""
    torch.manual_seed(0)
    kernels = CpuKernels(torch.bfloat16, threads)
    table, qkv, out = (kernels.matrix(torch.randn(shape) / 8) for shape in [(LENGTH, 70), (7 * 40, 70), (70, 90)])
    gated, weight, rotary = (
        kernels.gated_matrix(torch.randn(180, 5 * 40) / 8),
        torch.randn(70),
        rotary_table({}, 40, LENGTH),
    )
    [blocks], num_blocks = shuffled_tables([LENGTH], block_size)
    [cache] = kernels.new_cache(CacheShape(1, 1, 40, block_size), num_blocks)

    def forward(batch):
        x = kernels.embed(table, batch)
        queries = kernels.rotate_and_cache(kernels.linear(kernels.norm(x, weight, 1e-5), qkv), rotary, cache, batch)
        mixed = kernels.gated_linear(kernels.attention(queries, cache, batch, 0.2), gated)
        return kernels.log_softmax(kernels.linear(mixed, out, residual=x))

    step, rows = kernels.capture(forward, chunk) if captured else forward, []
    for start in range(0, LENGTH, chunk):
        end = min(start + chunk, LENGTH)
        rows.append(step(make_batch([(blocks, start, end)], block_size, token_ids=list(range(start, end)))).clone())
    kernels.close()
    return torch.cat(rows)


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize(
    ("threads", "chunk", "block_size"), [(1, 2, 16), (2, 5, 32), (3, 17, 48), (2, 64, 16), (7, LENGTH, 128)]
)
def test_a_row_has_the_same_bits_however_it_is_computed(threads, chunk, block_size, captured):
    alone = compute(1, 1, 16, captured=False)
    assert alone.isfinite().all()
    assert torch.equal(compute(threads, chunk, block_size, captured), alone)


def test_more_threads_than_cores_lose_no_task():
    kernels = CpuKernels(torch.float32, threads=8)
    weight = torch.randint(-4, 5, (500, 30)).float()  # whole numbers, so that torch's sums are exact too
    matrix = kernels.matrix(weight)
    for turn in range(2000):
        x = torch.randint(-4, 5, (1 + turn % 20, 30)).float()
        assert torch.equal(kernels.linear(x, matrix), x @ weight.T)
    kernels.close()


def test_the_cache_saturates_rather_than_overflow():
    kernels = CpuKernels(torch.float32, threads=1)
    [cache], batch = kernels.new_cache(CacheShape(1, 1, 16, 16), 1), make_batch([([0], 0, 2)])
    qkv = torch.ones(2, 48)
    qkv[1, 32:] = 1e9
    out = kernels.attention(kernels.rotate_and_cache(qkv, rotary_table({}, 16, 2), cache, batch), cache, batch, 1.0)
    kernels.close()
    assert torch.equal(out[0], torch.ones(16))
    assert out[1].isfinite().all()


if platform.machine() == "x86_64":

    def test_the_avx2_tiles_pass_these_tests_too():
        avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
        check = "import pytest, tercet_worker.kernels.cpu.target as t; assert t.NAME == 'avx2'; exit(pytest.main())"
        command = [sys.executable, "-c", check, "-q", Path(__file__).parent, "-k", "cpu and not avx2"]
        result = subprocess.run(command, env=os.environ | avx2, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
