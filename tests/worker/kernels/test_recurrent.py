"""Recurrent operations against float64 mathematics, which takes a sequence whole and keeps no state between steps."""

import math
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

from tercet_worker.kernels.base import NO_STATE, Batch, StateCache
from tercet_worker.kernels.operations.recurrent import TAPS, Convolution, GatedNorm, Recurrence, RecurrentOperations
from tercet_worker.kernels.reference import ReferenceKernels

NUM_SLOTS = 6


def convolution_of(x, convolution):
    weight, bias = (part.cpu().double() for part in convolution)
    return functional.conv1d(functional.pad(x.T, (TAPS - 1, 0)), weight.T[:, None], bias, groups=len(bias)).T


class PlainConvolution:
    def __init__(self, device, channels):
        self.convolution = Convolution(torch.randn(TAPS, channels).to(device) / 2, torch.randn(channels).to(device))
        self.state_shape, self.widths = self.convolution.state_shape, [3 * channels]

    def run(self, operations, x, cache, batch):
        return operations.convolve(x, x.shape[1] // 3, self.convolution, cache, batch)

    def expected(self, x):
        return functional.silu(convolution_of(x.chunk(3, 1)[1], self.convolution))


class GatedConvolution(PlainConvolution):
    def run(self, operations, x, cache, batch):
        return operations.gated_convolve(x, self.convolution, cache, batch)

    def expected(self, x):
        before, after, inputs = x.chunk(3, 1)
        return after * convolution_of(before * inputs, self.convolution)


class DeltaRule:
    limits = 0.0, math.inf

    def __init__(self, device, key_heads, heads, key_size, value_size):
        self.rates, self.step_bias, self.skip = -torch.rand(heads) - 0.05, torch.randn(heads) - 2, torch.randn(heads)
        parameters = self.rates.to(device), self.step_bias.to(device), self.limits
        self.recurrence = Recurrence(key_heads, heads, key_size, value_size, *parameters)
        self.state_shape = self.recurrence.state_shape
        self.widths = [2 * key_heads * key_size + heads * value_size, 3 + 2 * heads]

    def run(self, operations, qkv, x, cache, batch):
        return operations.delta_rule(qkv, x, self.recurrence, cache, batch)

    def by_head(self, queries, keys, values, x):
        """`[heads, tokens, any]`, and then the steps, and how much of token j's update is left at token i."""
        key_heads, heads = self.recurrence[:2]
        queries, keys = (
            part.unflatten(1, (key_heads, -1)).repeat_interleave(heads // key_heads, 1).transpose(0, 1)
            for part in (queries, keys)
        )
        steps = functional.softplus(x[:, -heads:] + self.step_bias).clamp(*self.limits).T
        logs = (steps * self.rates[:, None]).cumsum(1)
        left = (logs[:, :, None] - logs[:, None, :]).tril().exp().tril()
        return queries, keys, values.unflatten(1, (heads, -1)).transpose(0, 1), steps[..., None], left

    def expected(self, qkv, x):
        """The updates solve a triangular system, and the result is attention over them."""
        width, heads = self.recurrence.key_width, self.recurrence.num_heads
        queries, keys, values, _, left = self.by_head(*qkv.tensor_split([width, 2 * width], 1), x)
        queries, keys = (part / (part.square().sum(2, keepdim=True) + 1e-6).sqrt() for part in (queries, keys))
        betas = x[:, -2 * heads : -heads].sigmoid().T[..., None]
        updates = torch.linalg.solve(torch.eye(len(x)) + (betas * (keys @ keys.mT) * left).tril(-1), betas * values)
        return ((queries @ keys.mT * left) @ updates / keys.shape[2] ** 0.5).transpose(0, 1).flatten(1)


class MambaScan(DeltaRule):
    limits = 0.02, 0.5

    def run(self, operations, xbc, x, cache, batch):
        return operations.mamba_scan(xbc, x, self.recurrence, self.skip.to(x.device), cache, batch)

    def expected(self, xbc, x):
        width = self.recurrence.key_width
        queries, keys, values, steps, left = self.by_head(*xbc.tensor_split([-2 * width, -width], 1)[::-1], x)
        out = (queries @ keys.mT * left) @ (steps * values) + self.skip[:, None, None] * values
        return out.transpose(0, 1).flatten(1)


# The interpreter runs the tiny ones. The others have the sizes of a head in the published models.
CASES = {
    "tiny convolution": (PlainConvolution, 21),
    "tiny gated convolution": (GatedConvolution, 21),
    "tiny delta rule": (DeltaRule, 1, 2, 6, 5),
    "tiny scan": (MambaScan, 1, 1, 6, 11),
    "convolution": (PlainConvolution, 1280),
    "gated convolution": (GatedConvolution, 1024),
    "odd delta rule": (DeltaRule, 2, 6, 37, 43),
    "Qwen3-Next": (DeltaRule, 2, 4, 128, 128),
    "Granite 4": (MambaScan, 1, 3, 128, 64),
    "Nemotron Nano 2": (MambaScan, 2, 4, 128, 80),
    "Nemotron-H 56B": (MambaScan, 2, 2, 256, 64),
}


class Chunk(NamedTuple):
    """Rows `first` to `end` of a sequence. `kept` gives a slot for the state after so many of its tokens."""

    sequence: int
    first: int
    end: int
    start: int = NO_STATE
    kept: dict | None = None
    drafts: int = 0  # the last so many rows are draft tokens


def state_batch(chunks, device):
    """The states are the second of two cache groups. The first has tables that would run wild if they were read."""
    counts, tables, slots = [], [], []
    for _, first, end, start, kept, drafts in chunks:
        counts += [end - first - drafts, *[1] * drafts]
        tables += [start, end - first, *[NO_STATE, 0] * drafts]
        slots += [(kept or {}).get(position + 1, NO_STATE) for position in range(first, end)]
    zeros, edges = [0] * len(slots), len(counts) + 1
    row_starts = [sum(counts[:index]) for index in range(edges)]
    block_starts = [0] * edges + [3 + 2 * index for index in range(edges)]
    parts = zeros, zeros, zeros + slots, row_starts, block_starts, [0, 1, 0, *tables]
    num_decodes = next((index for index, count in enumerate(counts) if count > 1), len(counts))
    return Batch(*(torch.tensor(part, device=device) for part in parts), None, num_decodes, max(counts))


class Runner:
    """Random sequences, and a cache that is full of NaN, with gaps between its slots."""

    def __init__(self, kernels, name, lengths):
        kind, *sizes = CASES[name]
        self.kernels, self.case = kernels, kind(kernels.device, *sizes)
        self.inputs = [
            [torch.randn(length, width).to(kernels.activation_dtype) for width in self.case.widths]
            for length in lengths
        ]
        self.size = size = math.prod(self.case.state_shape)
        self.pool = torch.full((NUM_SLOTS, size + -size % 16 + 32), math.nan, device=kernels.device)
        self.cache = StateCache((self.pool[:, 16 : 16 + size].unflatten(1, self.case.state_shape),), group=1)

    def step(self, *chunks):
        """Each chunk's result. Only the slots that are named may change."""
        parts = [[part[chunk.first : chunk.end] for part in self.inputs[chunk.sequence]] for chunk in chunks]
        inputs = [torch.cat(rows).to(self.kernels.device) for rows in zip(*parts, strict=True)]
        before, batch = self.pool.clone(), state_batch(chunks, self.kernels.device)
        out = self.case.run(self.kernels.operations(RecurrentOperations), *inputs, self.cache, batch)
        named = [slot for chunk in chunks for slot in (chunk.kept or {}).values()]
        before[named, 16 : 16 + self.size] = self.pool[named, 16 : 16 + self.size]
        assert torch.equal(before.view(torch.int32), self.pool.view(torch.int32))
        return out.cpu().split([chunk.end - chunk.first for chunk in chunks])

    def check(self, *chunks):
        for chunk, out in zip(chunks, self.step(*chunks), strict=True):
            expected = self.case.expected(*(part.double() for part in self.inputs[chunk.sequence]))
            assert_close(out, expected[chunk.first : chunk.end])


def assert_close(out, expected):
    """A 16-bit result is rounded once."""
    rounding = max(torch.finfo(out.dtype).eps, 1e-5)
    torch.testing.assert_close(out.double(), expected, rtol=rounding, atol=5e-5 * expected.abs().max().item())


@pytest.fixture
def each(kernels, request):
    """The `kernels`, unless they are interpreted and the case is not tiny."""
    if kernels.name == "triton" and kernels.device.type == "cpu" and "tiny" not in request.node.name:
        pytest.skip("needs a GPU: too slow under Triton's interpreter")
    return kernels


@pytest.mark.parametrize("name", CASES)
def test_sequences_go_on_from_the_states_that_were_kept(each, name):
    runner = Runner(each, name, [22, 8, 1])
    padding = Chunk(2, 0, 1)
    runner.check(Chunk(1, 0, 1, kept={1: 5}), Chunk(0, 0, 19, kept={2: 0, 17: 1, 19: 2}), padding)
    # In place; and from a snapshot, which must stay as it is.
    runner.check(Chunk(1, 1, 2, 5, {2: 5}), Chunk(0, 17, 19, 1, {19: 3}), Chunk(0, 2, 4, 0), padding)
    # The first row overwrites the slot that its draft tokens come from.
    runner.check(Chunk(1, 2, 6, 5, {3: 5, 4: 4, 6: 0}, drafts=3), Chunk(0, 19, 21, 2, {21: 2}, drafts=1))
    runner.check(Chunk(1, 3, 4, 5), Chunk(1, 4, 5, 4), Chunk(1, 6, 7, 0), Chunk(0, 21, 22, 2), Chunk(0, 19, 20, 3))
    runner.check(Chunk(0, 17, 18, 1))


@pytest.mark.parametrize("name", [name for name in CASES if "tiny" not in name])
def test_bits_do_not_depend_on_chunks_or_company(each, name):
    runner = Runner(each, name, [90, 90])
    [whole] = runner.step(Chunk(0, 0, 90))
    assert_close(whole, runner.case.expected(*(part.double() for part in runner.inputs[0])))
    parts, start = [], NO_STATE
    for first, end, drafts in [(0, 1, 0), (1, 3, 0), (3, 40, 0), (40, 41, 0), (41, 62, 20), (62, 90, 9)]:
        parts.append(runner.step(Chunk(0, first, end, start, {end: 1}, drafts), Chunk(1, 0, 90 - first))[0])
        start = 1
    tolerance = 1e-4 * whole.abs().max().item() if each.name == "reference" else 0
    torch.testing.assert_close(torch.cat(parts), whole, rtol=0, atol=tolerance)


def test_a_tiny_step_keeps_its_precision(each):
    """With one value in the state, and ones for inputs, the result is the step itself."""
    inputs = torch.tensor([[-30.0, -17.0, -10.0, -5.5, -5.0, 0.0, 30.0]], device=each.device)
    zeros, ones = torch.zeros_like(inputs[0]), inputs.new_ones(1, 9, dtype=each.activation_dtype)
    recurrence = Recurrence(1, 7, 1, 1, zeros, zeros)
    cache = StateCache((zeros.new_zeros(1, *recurrence.state_shape),), group=1)
    batch = state_batch([Chunk(0, 0, 1)], each.device)
    out = each.operations(RecurrentOperations).mamba_scan(ones, inputs.to(ones.dtype), recurrence, zeros, cache, batch)
    torch.testing.assert_close(out.double(), inputs.double().exp().log1p(), rtol=3e-5, atol=0)


@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize(("groups", "size"), [pytest.param(3, 21, id="tiny"), (12, 128), (8, 1280), (1, 8192)])
def test_gated_norm(each, groups, size, gate_first):
    width, weight = groups * size, torch.randn(groups * size)
    x, gates = 1e5 * torch.randn(5, width), torch.randn(5, 2 * width + 3).to(each.activation_dtype)
    norm = GatedNorm(weight.to(each.device), size, 1e9, gate_first)
    out = each.operations(RecurrentOperations).gated_norm(x.to(each.device), gates.to(each.device), width, norm)
    gate = functional.silu(gates[:, width:-3].double())
    inner = (x * gate if gate_first else x.double()).view(5, groups, size)
    expected = functional.rms_norm(inner, [size], eps=1e9).flatten(1) * weight
    assert out.dtype == each.activation_dtype
    assert_close(out.cpu(), expected if gate_first else expected * gate)


def test_the_start_up_samples_agree_with_the_reference(each):
    expected = RecurrentOperations(ReferenceKernels(each.device, each.activation_dtype)).sample_results()
    for name, result in each.operations(RecurrentOperations).sample_results().items():
        assert (result - expected[name]).float().norm() < 0.01 * expected[name].float().norm(), name
