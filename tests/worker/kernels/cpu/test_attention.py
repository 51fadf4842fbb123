"""Attention over several segments: its results, and that no way of dealing out the work changes a bit of them."""

import math
import random

import pytest
import torch

from tercet_worker.kernels.base import AttentionParams, CacheShape
from tercet_worker.kernels.cpu.backend import CpuKernels
from tercet_worker.kernels.cpu.ops.attention import plan, workspace
from tercet_worker.kernels.cpu.ops.attention.plan import SEGMENT
from tests.support.batches import make_batch

LENGTH, SIZE = 3 * SEGMENT + 70, 40
MASKS = {
    "causal": {},
    "narrow window": {"window": 3},
    "window": {"window": 2 * SEGMENT + 21},
    "after other keys": {"first_key": SEGMENT + 9},
    "first keys": {"num_keys": 2 * SEGMENT + 5},
}


class Sequences:
    """Of `LENGTH` tokens each. Number `n` has its first `shared[n]` blocks in common with the one before it."""

    def __init__(self, threads, block_size=32, shared=(0,), heads=8, kv_heads=2):
        torch.manual_seed(0)
        self.kernels, self.block_size, self.heads = CpuKernels(torch.float32, threads), block_size, heads
        count = math.ceil(LENGTH / block_size)
        free = random.Random(0).sample(range(count * len(shared)), count * len(shared))
        [self.cache] = self.kernels.new_cache(CacheShape(1, kv_heads, SIZE, block_size), len(free))
        self.cache.keys.fill_(math.nan)
        self.cache.values.fill_(math.nan)
        self.tables, self.inputs = [], []
        for blocks in shared:
            table, qkv = [free.pop() for _ in range(count)], torch.randn(LENGTH, (heads + 2 * kv_heads) * SIZE)
            if blocks:
                table[:blocks] = self.tables[-1][:blocks]
                qkv[: blocks * block_size] = self.inputs[-1][: blocks * block_size]
            batch = make_batch([(table, 0, LENGTH)], block_size)
            self.kernels.rope_and_cache(qkv, torch.empty(LENGTH, 0), self.cache, batch)
            self.tables.append(table)
            self.inputs.append(qkv)

    def attend(self, spans, params):
        """`spans` has a sequence's number, and the start and end of its rows."""
        batch = make_batch([(self.tables[n], start, end) for n, start, end in spans], self.block_size)
        queries = torch.cat([self.inputs[n][start:end, : self.heads * SIZE] for n, start, end in spans])
        return self.kernels.attention(queries, self.cache, batch, params)

    def in_float64(self, params):
        q, kv = self.inputs[0].view(LENGTH, -1, SIZE).tensor_split([self.heads], dim=1)
        k, v = (one.half().double().repeat_interleave(self.heads // one.shape[1], dim=1) for one in kv.chunk(2, dim=1))
        query, key = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
        hidden = (key > query) | (key <= query - (params.window or LENGTH)) | (key >= (params.num_keys or LENGTH))
        hidden |= (key < params.first_key) & (query >= params.first_key)
        scores = (params.scale * torch.einsum("qhd,khd->hqk", q.double(), k)).masked_fill(hidden, -math.inf)
        weights = torch.cat([scores, params.sinks.double()[:, None, None].expand(-1, LENGTH, 1)], 2).softmax(2)
        return torch.einsum("hqk,khd->qhd", weights[..., :-1], v).flatten(1)


@pytest.fixture
def make():
    made = []
    yield lambda *args, **named: made.append(Sequences(*args, **named)) or made[-1]
    for sequences in made:
        sequences.kernels.close()


@pytest.fixture
def counts(monkeypatch):
    """Of each plan so far: its items, and its split rows."""
    found, prepare = [], workspace.Workspace.prepare

    def spy(*arguments):
        planning, context = prepare(*arguments)
        found.append(planning.plan.counts)
        return planning, context

    monkeypatch.setattr(workspace.Workspace, "prepare", spy)
    return found


@pytest.mark.parametrize("scale", [0.15, 4.0])  # at the second, most segments weigh nothing beside the best
@pytest.mark.parametrize("mask", MASKS)
def test_a_long_prompt_against_float64(make, mask, scale):
    sequences, params = make(2), AttentionParams(scale, sinks=torch.linspace(-3, 9, 8), **MASKS[mask])
    out = sequences.attend([(0, 0, LENGTH)], params)
    torch.testing.assert_close(out.double(), sequences.in_float64(params), rtol=0, atol=3e-5 * scale)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("threads", "block_size", "chunk"), [(1, 16, 1), (3, 48, 7), (2, 512, 50), (9, 128, 300)])
def test_split_or_not_a_row_has_the_same_bits(make, counts, mask, threads, block_size, chunk):
    params = AttentionParams(0.3, sinks=torch.linspace(-3, 9, 8), **MASKS[mask])
    whole, sequences = make(1).attend([(0, 0, LENGTH)], params), make(threads, block_size)
    parts = [sequences.attend([(0, start, min(start + chunk, LENGTH))], params) for start in range(0, LENGTH, chunk)]
    assert torch.equal(torch.cat(parts), whole)
    assert not counts[0][plan.NUM_SPLIT_ROWS]
    assert any(one[plan.NUM_SPLIT_ROWS] for one in counts)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (7, 1)])
def test_sequences_that_share_blocks_keep_their_bits(make, mask, heads, kv_heads):
    sequences = make(3, shared=(0, 17, 8, 25, 0, 16, 7), heads=heads, kv_heads=kv_heads)
    params, rng = AttentionParams(0.3, **MASKS[mask]), random.Random(0)
    alone = [sequences.attend([(n, 0, LENGTH)], params) for n in range(7)]
    for count in (2, 5, 12, 60):
        starts = [(rng.randrange(7), rng.randrange(LENGTH)) for _ in range(count)]
        spans = [(n, start, min(start + rng.choice([1, 1, 1, 5, 30]), LENGTH)) for n, start in starts]
        assert torch.equal(sequences.attend(spans, params), torch.cat([alone[n][a:b] for n, a, b in spans]))


def test_a_shared_segment_is_read_once(make, counts):
    sequences = make(2, shared=(0, 2 * SEGMENT // 32, 2 * SEGMENT // 32 - 1, 0))
    sequences.attend([(n, LENGTH - 1, LENGTH) for n in range(4)], AttentionParams(0.3))
    assert counts[-1].tolist() == [4 + 2 + 3 + 4, 4]
    sequences.attend([(0, end - 1, end) for end in range(LENGTH - 5, LENGTH)], AttentionParams(0.3))  # draft tokens
    assert counts[-1].tolist() == [3 + 5, 5]


def test_blocks_that_only_start_alike_are_not_shared(make):
    sequences, params = make(2, shared=(0, 0)), AttentionParams(0.3)
    sequences.tables[1][::8] = sequences.tables[0][::8]
    spans = [(n, LENGTH - 1, LENGTH) for n in range(2)]
    assert torch.equal(sequences.attend(spans, params), torch.cat([sequences.attend([one], params) for one in spans]))


def test_rows_whose_states_do_not_fit_are_not_split(make, counts, monkeypatch):
    spans, params = [(n % 3, LENGTH - 1 - n, LENGTH - n) for n in range(6)], AttentionParams(0.3)
    expected = make(2, shared=(0, 9, 20)).attend(spans, params)
    monkeypatch.setattr(workspace, "_MAX_STATES", 9)
    assert torch.equal(make(2, shared=(0, 9, 20)).attend(spans, params), expected)
    assert [int(one[plan.NUM_SPLIT_ROWS]) for one in counts] == [6, 2]


def test_recorded_layers_keep_their_own_plans(make):
    """They share the plans' memory, and there are more threads than cores, so some are late."""
    sequences, masks = make(8, shared=(0, 20)), [AttentionParams(0.3, **mask) for mask in MASKS.values()]
    kernels = sequences.kernels

    def forward(batch):
        x = kernels.input_embeds(batch, 8 * SIZE)
        for params in masks * 2:
            x = kernels.attention(x, sequences.cache, batch, params)
        return x

    step, rng = kernels.capture(forward, 2), random.Random(0)
    for _ in range(100):
        ends = [rng.randrange(1, LENGTH) for _ in range(2)]
        batch = make_batch([(table, end - 1, end) for table, end in zip(sequences.tables, ends, strict=True)], 32)
        batch = batch._replace(embeds=torch.randn(2, 8 * SIZE))
        assert torch.equal(step(batch), forward(batch))
