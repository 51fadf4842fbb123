"""Every back end against the same mathematics, written out here in float64."""

import math

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tercet_worker.kernels.base import NO_TOKEN, CacheShape, Draw
from tercet_worker.models.rotary import rotary_table
from tests.support.batches import make_batch, shuffled_tables


def close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual.cpu().double(), expected.double(), atol=tolerance, rtol=tolerance)


def weights(kernels, rows, columns):
    return (torch.randn(rows, columns) / math.sqrt(columns)).to(kernels.dtype)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (1, 576, 960), (7, 33, 17), (13, 64, 95), (300, 1536, 70)]
)
def test_linear(kernels, rows, inputs, outputs):
    weight, bias, x, residual = (
        weights(kernels, outputs, inputs),
        torch.randn(outputs),
        torch.randn(rows, inputs),
        torch.randn(rows, outputs),
    )
    product, device = x.double() @ weight.double().T, kernels.device
    close(kernels.linear(x.to(device), kernels.matrix(weight)), product)
    close(kernels.linear(x.to(device), kernels.matrix(weight, bias), residual.to(device)), product + bias + residual)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 64), (25, 40, 101)])
def test_gated_linear(kernels, rows, inputs, outputs):
    weight, bias, x = weights(kernels, 2 * outputs, inputs), torch.randn(2 * outputs), torch.randn(rows, inputs)
    bias[:2] = torch.tensor([200, -200])  # past where exp overflows
    gate, up = (x.double() @ weight.double().T + bias).chunk(2, dim=1)
    close(
        kernels.gated_linear(x.to(kernels.device), kernels.gated_matrix(weight, bias)), gate * gate.sigmoid() * up, 1e-4
    )


def test_embed(kernels):
    table, token_ids = weights(kernels, 101, 37), list(reversed(range(101)))
    batch = make_batch([(list(range(7)), 0, 101)], device=kernels.device, token_ids=token_ids)
    assert torch.equal(kernels.embed(kernels.matrix(table), batch).cpu(), table[token_ids].float())
    given = torch.randn(2, 37)
    batch = make_batch([([0], 0, 3)], device=kernels.device, token_ids=[-2, 5, -1])._replace(
        embeds=given.to(kernels.device)
    )
    assert torch.equal(
        kernels.embed(kernels.matrix(table), batch).cpu(), torch.stack([given[1], table[5].float(), given[0]])
    )


@pytest.mark.parametrize("width", [3, 64, 577])
def test_norm(kernels, width):
    x, weight = torch.randn(19, width) * torch.logspace(-4, 4, 19)[:, None], torch.randn(width)
    expected = weight * x.double() / (x.double().square().mean(1, keepdim=True) + 1e-5).sqrt()
    close(kernels.norm(x.to(kernels.device), weight.to(kernels.device), 1e-5), expected)


def test_log_softmax(kernels):
    logits = 30 * torch.randn(5, 1001)
    logits[0, :500] = -math.inf
    close(kernels.log_softmax(logits.to(kernels.device)), logits.double().log_softmax(1))


def attend(qkv, heads, kv_heads, size, cache_dtype):
    """One whole sequence. A rotation is a multiplication of complex numbers."""
    q, k, v = qkv.double().view(len(qkv), -1, size).split([heads, kv_heads, kv_heads], dim=1)
    angles = torch.arange(len(qkv))[:, None, None] * 1e4 ** -(torch.arange(0, size, 2).double() / size)
    q, k = (torch.complex(*part.chunk(2, dim=2)) * torch.exp(1j * angles) for part in (q, k))
    q, k = (torch.cat([part.real, part.imag], dim=2) for part in (q, k))
    k, v = (part.to(cache_dtype).double().repeat_interleave(heads // kv_heads, dim=1) for part in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(size) + torch.full((len(qkv),) * 2, -math.inf).triu(1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), v).flatten(1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size"),
    [(9, 3, 64, 32), (2, 2, 128, 16), (8, 1, 96, 48), (7, 1, 12, 16), (4, 2, 256, 128)],
)
def test_paged_attention_on_ragged_batches(kernels, heads, kv_heads, size, block_size):
    lengths, cuts = [1, 150, 64, 65, 17], [0, 70, 63, 1, 16]
    tables, num_blocks = shuffled_tables(lengths, block_size)
    cache = kernels.new_cache(CacheShape(2, kv_heads, size, block_size), num_blocks)[1]
    cache.keys.fill_(math.nan)  # whatever a block held before must not matter
    cache.values.fill_(math.nan)
    rotary = rotary_table({}, size, max(lengths)).to(kernels.device)
    inputs = [torch.randn(length, (heads + 2 * kv_heads) * size) for length in lengths]
    expected = [attend(qkv, heads, kv_heads, size, kernels.cache_dtype) for qkv in inputs]

    for starts, ends in (([0] * 5, cuts), (cuts, lengths)):
        spans = [(n, start, end) for n, (start, end) in enumerate(zip(starts, ends, strict=True)) if start < end]
        batch = make_batch([(tables[n], start, end) for n, start, end in spans], block_size, kernels.device)
        qkv = torch.cat([inputs[n][start:end] for n, start, end in spans]).to(kernels.device)
        out = kernels.attention(kernels.rotate_and_cache(qkv, rotary, cache, batch), cache, batch, size**-0.5)
        close(out, torch.cat([expected[n][start:end] for n, start, end in spans]), 1e-3)


@pytest.mark.parametrize(
    ("temperature", "min_p", "top_k", "top_p"),
    [
        (1, 0, 0, 1),
        (0.5, 0, 40, 1),
        (2, 0, 0, 0.7),
        (1, 0.05, 0, 1),
        (1.3, 0.01, 25, 0.9),
        (1, 0, 1, 1),
        (1, 0, 0, 1e-9),
        (0.01, 0, 5000, 1),
    ],
)
def test_sampling_follows_the_distribution_of_transformers(kernels, temperature, min_p, top_k, top_p):
    logits = 2 * torch.randn(1, 1003)
    logits[0, ::7] = -math.inf
    scores = logits.double()
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        MinPLogitsWarper(min_p),
        TopKLogitsWarper(top_k or 1003),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    expected = scores.softmax(1)[0]

    count = 2000  # evenly spaced numbers give each token its share to within one draw
    draws = [Draw(temperature, min_p, top_k, top_p, n / count) for n in range(count)] + [
        Draw(temperature, min_p, top_k, top_p, 1 - 2**-53)
    ]
    tokens = torch.tensor(kernels.sample(logits.repeat(count + 1, 1).to(kernels.device), draws))
    assert expected[tokens].min() > 0
    assert (tokens[:-1].bincount(minlength=1003) - count * expected).abs().max() <= 1.01


def test_greedy_takes_the_first_of_equals_and_broken_rows_give_no_token(kernels):
    logits = torch.zeros(4, 50)
    logits[0, [20, 49]], logits[1, 33], logits[2, 7], logits[3] = 1, math.nan, math.inf, -math.inf
    assert kernels.sample(logits.to(kernels.device), [Draw(0, 0, 0, 1, 0.9)] * 4) == [20, *[NO_TOKEN] * 3]
    assert kernels.sample(logits.to(kernels.device), [Draw(1, 0, 1, 0.5, 0.9)] * 4) == [49, *[NO_TOKEN] * 3]


@pytest.mark.parametrize("width", [5, 16, 1003])
def test_restrict(kernels, width):
    logits, allowed = torch.randn(4, width), torch.rand(2, width) < 0.5
    expected = logits.clone()
    expected[[3, 1]] = expected[[3, 1]].masked_fill(~allowed, -math.inf)
    logits = logits.to(kernels.device)
    kernels.restrict(logits, [3, 1], bytearray(np.packbits(allowed.numpy(), axis=1, bitorder="little")))
    assert torch.equal(logits.cpu(), expected)
