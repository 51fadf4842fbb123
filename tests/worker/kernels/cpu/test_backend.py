"""What the cpu back end promises beyond the others: equal bits, whatever surrounds a row."""

import math
from functools import partial

import pytest
import torch

from tercet_worker.kernels.base import AttentionParams, CacheShape, QKNorm
from tercet_worker.kernels.cpu.backend import CpuKernels
from tercet_worker.kernels.operations.experts import Expert, ExpertActivation, ExpertOperations, Routing
from tests.support.batches import make_batch, shuffled_tables
from tests.worker.kernels.cpu.formats import random_weight

LENGTH = 131
VARIANTS = {
    "plain": {},
    "narrow-window": {"window": 5, "rotary_width": 0, "sinks": True},
    "wide-window": {"window": 70, "norms": True, "heads": 1},
    "quantized": {"quantized": "Q4_0"},
    "everything": {"window": 37, "rotary_width": 22, "sinks": True, "norms": True, "activation": "gelu_tanh"},
}


def compute(
    threads,
    chunk,
    block_size,
    captured,
    heads=5,
    window=0,
    rotary_width=40,
    sinks=False,
    norms=False,
    activation="silu",
    quantized=None,
):
    """Every operation in a row, on one sequence cut into chunks."""
    torch.manual_seed(0)
    kernels = CpuKernels(torch.bfloat16, threads)

    def random(*shape):
        return random_weight(quantized, *shape) if quantized else torch.randn(shape) / 8

    shapes = [(LENGTH, 70), ((heads + 2) * 40, 70), (70, 90)]
    table, qkv, out = (kernels.matrix(random(*shape)) for shape in shapes)
    gated, weight = kernels.matrix(random(180, heads * 40), gate=activation), torch.randn(70)
    rotary, sinks = torch.rand(LENGTH, rotary_width), torch.randn(heads) if sinks else None
    norms = QKNorm(torch.randn(40), torch.randn(40), 1e-6) if norms else None
    [blocks], num_blocks = shuffled_tables([LENGTH], block_size)
    [cache] = kernels.new_cache(CacheShape(1, 1, 40, block_size), num_blocks)

    def forward(batch):
        x = kernels.embed(table, batch)
        projected = kernels.linear(kernels.rms_norm(x, weight, 1e-5)[0], qkv)
        queries = kernels.rope_and_cache(projected, rotary, cache, batch, norms)
        mixed = kernels.linear(kernels.attention(queries, cache, batch, AttentionParams(0.2, window, sinks)), gated)
        normed, total = kernels.rms_norm(kernels.linear(mixed, out), weight, 1e-5, x)
        return kernels.log_softmax(kernels.rms_norm(normed, weight, 1e-5, total)[0])

    step, rows = kernels.capture(forward, chunk) if captured else forward, []
    for start in range(0, LENGTH, chunk):
        end = min(start + chunk, LENGTH)
        rows.append(step(make_batch([(blocks, start, end)], block_size, token_ids=list(range(start, end)))).clone())
    kernels.close()
    return torch.cat(rows)


@pytest.fixture
def cpu():
    kernels = CpuKernels(torch.float32, threads=1)
    yield kernels
    kernels.close()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("captured", [False, True])
def test_a_row_has_the_same_bits_however_it_is_computed(captured, variant):
    alone = compute(1, 1, 16, captured=False, **VARIANTS[variant])
    assert alone.isfinite().all()
    for plan in [(1, 2, 16), (2, 5, 32), (3, 17, 48), (2, 64, 16), (7, LENGTH, 128)]:
        assert torch.equal(compute(*plan, captured, **VARIANTS[variant]), alone), plan


@pytest.mark.parametrize("threads", [1, 8])
def test_recorded_experts_follow_each_steps_own_routes(threads):
    """The layers share their buffers, which threads that are late must not mistake for their own layer's."""
    torch.manual_seed(0)
    kernels, makers = CpuKernels(torch.bfloat16, threads), (partial(random_weight, "Q4_0"), torch.randn)
    operations = kernels.operations(ExpertOperations)

    def layer(make):
        experts = (Expert([make(64, 70), make(64, 70)], make(70, 64)) for _ in range(6))
        return operations.router(torch.randn(8, 70)), operations.pack(experts, 6, ExpertActivation(), first=1)

    layers, weight = [layer(make) for make in makers * 2], torch.ones(70)

    def forward(batch):
        x = kernels.input_embeds(batch, 70)
        for router, matrices in layers:
            mixed = operations.experts(x, matrices, operations.route(x, router, Routing(3)), x)
            x, _ = kernels.rms_norm(mixed, weight, 1e-5)
        return x

    def batch_of(embeds):
        return make_batch([(list(range(19)), 0, len(embeds))])._replace(embeds=embeds)

    x = torch.randn(300, 70)
    expected, step = forward(batch_of(x)), kernels.capture(forward, 300)
    layers.clear()  # the recorded step keeps the weights
    for count in (300, *[1, 2, 9, 40] * 20):
        rows = torch.randperm(300)[:count]
        assert torch.equal(step(batch_of(x[rows])), expected[rows])
    kernels.close()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("gate", [None, "silu"])
def test_few_rows_read_several_panels_at_once_and_keep_their_bits(dtype, gate):
    kernels, x = CpuKernels(dtype, threads=2), torch.randn(30, 37)
    for width in range(10, 600, 22):
        matrix = kernels.matrix(torch.randn(width, 37), torch.randn(width), gate)
        among_many = kernels.linear(x, matrix)
        for rows in range(1, 6):
            assert torch.equal(kernels.linear(x[:rows], matrix), among_many[:rows]), (width, rows)
    kernels.close()


def test_a_window_reads_no_block_before_it(cpu):
    [cache], table = cpu.new_cache(CacheShape(1, 1, 16, 16), 8), list(range(8))
    queries = cpu.rope_and_cache(torch.randn(128, 48), torch.empty(128, 0), cache, make_batch([(table, 0, 128)]))
    batch = make_batch([(table, 100, 128)])
    expected = cpu.attention(queries[100:], cache, batch, AttentionParams(0.25, window=21))
    cache.keys[:5] = cache.values[:5] = math.nan
    assert torch.equal(cpu.attention(queries[100:], cache, batch, AttentionParams(0.25, window=21)), expected)


def test_a_recorded_step_keeps_its_operands_alive(cpu):
    table, batch = cpu.matrix(torch.randn(4, 48)), make_batch([([0], 0, 4)], token_ids=[0, 1, 2, 3])

    def forward(batch):
        [cache], norms = cpu.new_cache(CacheShape(1, 1, 16, 16), 1), QKNorm(torch.ones(16), torch.ones(16), 1e-6)
        x, _ = cpu.rms_norm(cpu.embed(table, batch), torch.ones(48), 1e-6, torch.ones(4, 48))
        queries = cpu.rope_and_cache(x, torch.ones(4, 8), cache, batch, norms)
        return cpu.attention(queries, cache, batch, AttentionParams(0.25, sinks=torch.ones(1)))

    expected, step = forward(batch), cpu.capture(forward, 4)
    _litter = [torch.full((size,), math.nan) for size in (1, 16, 32, 48, 192) for _ in range(100)]
    assert torch.equal(step(batch), expected)


def test_rows_may_lie_anywhere(cpu):
    weight, bias = torch.nn.Parameter(torch.randn(9, 21)), torch.nn.Parameter(torch.randn(9))
    matrix, scales = cpu.matrix(weight, bias), torch.nn.Parameter(torch.randn(21))
    assert not matrix.weight.requires_grad
    x, residual = torch.randn(10, 50)[::2, 3:24], torch.randn(21).expand(5, 21)
    assert torch.equal(cpu.linear(x, matrix), cpu.linear(x.contiguous(), matrix))
    normed, total = cpu.rms_norm(x, scales, 1e-5, residual)
    assert torch.equal(total, x + residual)
    assert torch.equal(normed, cpu.rms_norm(total, scales, 1e-5)[0])
    assert cpu.linear(x[:0], matrix).shape == (0, 9)


def test_tensors_that_do_not_fit_are_refused(cpu):
    x, matrix, batch = torch.ones(2, 48), cpu.matrix(torch.ones(3, 48)), make_batch([([0], 0, 2)])
    [cache] = cpu.new_cache(CacheShape(1, 1, 16, 16), 1)
    for call in (
        lambda: cpu.linear(x[:, :47], matrix),
        lambda: cpu.linear(x[None], matrix),
        lambda: cpu.rms_norm(x, torch.ones(47), 1e-5),
        lambda: cpu.rms_norm(x, torch.ones(48), 1e-5, x[:1]),
        lambda: cpu.rope_and_cache(x, torch.ones(2, 18), cache, batch),
        lambda: cpu.rope_and_cache(x[:1], torch.ones(2, 16), cache, batch),
        lambda: cpu.attention(x[:, :20], cache, batch, AttentionParams(1.0)),
        lambda: cpu.attention(x, cache, batch, AttentionParams(1.0, sinks=torch.ones(2))),
    ):
        with pytest.raises(ValueError, match=r"shape|fit|rows"):
            call()
    for wrong in (x.double(), x.to("meta"), torch.ones(48, 2).T):
        with pytest.raises(TypeError, match="float32"):
            cpu.linear(wrong, matrix)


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
    out = kernels.attention(
        kernels.rope_and_cache(qkv, torch.empty(2, 0), cache, batch), cache, batch, AttentionParams(1.0)
    )
    kernels.close()
    assert torch.equal(out[0], torch.ones(16))
    assert out[1].isfinite().all()
