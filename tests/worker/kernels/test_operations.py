"""Every back end against the same mathematics, written out here in float64."""

import math

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tercet_worker.kernels.base import (
    NO_ADAPTER,
    NO_TOKEN,
    AttentionParams,
    CacheShape,
    LayerNorm,
    QKNorm,
    SamplingMetadata,
)
from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight
from tercet_worker.kernels.reference import ReferenceKernels
from tests.support.batches import make_batch, shuffled_tables


def close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual.cpu().double(), expected.double(), atol=tolerance, rtol=tolerance)


def check(kernels, actual, expected, roundings=2, least=2e-5):
    """An activation, which may have been rounded a few times on its way."""
    assert actual.dtype == kernels.activation_dtype
    close(actual, expected, max(least, roundings * torch.finfo(kernels.activation_dtype).eps))


def weights(kernels, rows, columns):
    return (torch.randn(rows, columns) / math.sqrt(columns)).to(kernels.dtype)


def activations(kernels, rows, columns, scale=1):
    return (scale * torch.randn(rows, columns)).to(kernels.activation_dtype)


def int8_activations(kernels, rows, columns):
    """Rounding these to 8 bits changes nothing, whatever the groups."""
    values = torch.randint(-127, 128, (rows, columns))
    values[:, ::4] = 127 * (2 * torch.randint(2, values[:, ::4].shape) - 1)
    return (values / 128).to(kernels.activation_dtype)


def int8_weight(values, scales):
    return QuantizedWeight((values.int() + 128).byte(), 8, (Groups(scales[:, None], values.shape[1]),), zero_point=128)


def int8_weights(rows, columns):
    """A weight, and what it stands for."""
    values = torch.randint(-127, 128, (rows, columns), dtype=torch.int8)
    scales = 2.0 ** -torch.randint(6, 9, (rows,)).add(round(math.log2(columns) / 2))
    return int8_weight(values, scales), values * scales.double()[:, None]


def normalized(x, weight, eps):
    return weight * x.double() / (x.double().square().mean(-1, keepdim=True) + eps).sqrt()


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (1, 576, 960), (7, 33, 17), (13, 64, 95), (300, 1536, 70)]
)
def test_linear(kernels, rows, inputs, outputs):
    weight, bias = weights(kernels, outputs, inputs), torch.randn(outputs).to(kernels.dtype)
    x = activations(kernels, rows, inputs)
    product = x.double() @ weight.double().T
    check(kernels, kernels.linear(x.to(kernels.device), kernels.matrix(weight)), product)
    check(kernels, kernels.linear(x.to(kernels.device), kernels.matrix(weight, bias)), product + bias)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (2, 576, 130), (5, 33, 17), (17, 64, 95), (513, 300, 40)]
)
def test_int8_linear(kernels, rows, inputs, outputs):
    (stored, weight), bias = int8_weights(outputs, inputs), torch.randn(outputs).to(kernels.dtype)
    x = int8_activations(kernels, rows, inputs)
    product = x.double() @ weight.T
    check(kernels, kernels.linear(x.to(kernels.device), kernels.matrix(stored)), product)
    check(kernels, kernels.linear(x.to(kernels.device), kernels.matrix(stored, bias)), product + bias)


@pytest.mark.parametrize("heights", [(16, 17), (*range(1, 16), *range(18, 26))], ids=["16-and-17", "the-rest"])
@pytest.mark.parametrize("int8", [False, True])
def test_linear_in_tiles_of_every_height(kernels, int8, heights):
    values, x = torch.randint(-127, 128, (70, 3), dtype=torch.int8), int8_activations(kernels, 25, 3)
    matrix = kernels.matrix(int8_weight(values, torch.full((70,), 2.0**-7)) if int8 else values * 2.0**-7)
    for rows in heights:
        check(kernels, kernels.linear(x[:rows].to(kernels.device), matrix), x[:rows].double() @ values.double().T / 128)


@pytest.mark.parametrize("rows", [1, 25])
def test_int8_gated_linear_and_embed(kernels, rows):
    (stored, weight), bias = int8_weights(202, 40), torch.randn(202).to(kernels.dtype)
    x, token_ids = int8_activations(kernels, rows, 40), list(range(201, 0, -8))[:rows]
    gate, up = (x.double() @ weight.T + bias).chunk(2, dim=1)
    out = kernels.linear(x.to(kernels.device), kernels.matrix(stored, bias, "silu"))
    check(kernels, out, gate * gate.sigmoid() * up, roundings=4)
    batch = make_batch([([0, 1], 0, rows)], device=kernels.device, token_ids=token_ids)
    out = kernels.embed(kernels.matrix(stored), batch)
    assert torch.equal(out.cpu(), weight[token_ids].float().to(kernels.activation_dtype))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 64), (25, 40, 101)])
def test_gated_linear(kernels, rows, inputs, outputs, activation):
    weight, bias = weights(kernels, 2 * outputs, inputs), torch.randn(2 * outputs).to(kernels.dtype)
    bias[:2] = torch.tensor([200, -200])  # past where exp overflows
    bias[outputs] = 8  # a factor near zero would leave 200 times its rounding error
    x = activations(kernels, rows, inputs)
    gate, up = (x.double() @ weight.double().T + bias).chunk(2, dim=1)
    if activation == "silu":
        factor = gate.sigmoid()
    else:
        factor = (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) / 2
    out = kernels.linear(x.to(kernels.device), kernels.matrix(weight, bias, gate=activation))
    check(kernels, out, gate * factor * up, roundings=4)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"])
def test_linear_with_an_activation(kernels, activation):
    weight, x = weights(kernels, 101, 40), activations(kernels, 9, 40)
    bias = torch.cat([torch.tensor([200, -200]), torch.linspace(-7, 7, 99)]).to(kernels.dtype)
    y = x.double() @ weight.double().T + bias
    factor = {
        "gelu": (1 + (y / math.sqrt(2)).erf()) / 2,
        "gelu_tanh": (1 + (math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)).tanh()) / 2,
        "quick_gelu": (1.702 * y).sigmoid(),
        "relu": y > 0,
        "silu": y.sigmoid(),
    }[activation]
    check(kernels, kernels.linear(x.to(kernels.device), kernels.matrix(weight, bias), activation), y * factor, 4)


@pytest.mark.parametrize(("gate", "int8"), [(None, False), ("silu", False), (None, True), ("silu", True)])
def test_lora_linear(kernels, gate, int8):
    slots = [2, NO_ADAPTER, 0, *[1] * 27, NO_ADAPTER, NO_ADAPTER, 0]
    weight, x = weights(kernels, 1098, 37), int8_activations(kernels, len(slots), 37)
    stored, weight = int8_weights(1098, 37) if int8 else (weight, weight)
    matrix = kernels.matrix(stored, gate=gate)
    lora = kernels.new_lora(matrix, 48, 3)
    pairs = [(weights(kernels, 48, 37).float(), weights(kernels, 1098, 48).float()) for _ in range(3)]
    for slot, (lora_a, lora_b) in enumerate(pairs):
        kernels.load_lora(lora, slot, lora_a, lora_b)
    merged = [weight.double() + lora_b.double() @ lora_a.double() for lora_a, lora_b in pairs] + [weight.double()]
    y = torch.stack([merged[slot] @ row for slot, row in zip(slots, x.double(), strict=True)])
    x, batch = x.to(kernels.device), make_batch([([0, 1, 2], 0, len(slots))], device=kernels.device)
    mixed = batch._replace(adapter_slots=torch.tensor(slots, device=kernels.device))
    out = kernels.lora_linear(x, matrix, lora, mixed)
    check(kernels, out, y[:, :549] * y[:, :549].sigmoid() * y[:, 549:] if gate else y, roundings=8)
    plain = kernels.linear(x, matrix)
    assert torch.equal(out[[1, 30, 31]], plain[[1, 30, 31]])
    assert torch.equal(kernels.lora_linear(x, matrix, lora, batch), plain)


@pytest.mark.parametrize("width", [3, 64, 577])
def test_layer_norm(kernels, width):
    x, residual = (activations(kernels, 19, width) + 3 for _ in range(2))
    weight, bias = torch.randn(2, width)
    norm = LayerNorm(weight.to(kernels.device), bias.to(kernels.device), 1e-5)

    def expected(x):
        return normalized(x.double() - x.double().mean(1, keepdim=True), weight, 1e-5) + bias

    check(kernels, kernels.layer_norm(x.to(kernels.device), norm)[0], expected(x))
    out, total = kernels.layer_norm(x.to(kernels.device), norm, residual.to(kernels.device))
    check(kernels, total, x.double() + residual.double(), roundings=1)
    check(kernels, out, expected(total.cpu()))


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(3, 3, 32), (2, 1, 72)])
def test_attention_that_looks_ahead(kernels, heads, kv_heads, size):
    lengths = [1, 1, 150, 2, 64, 17]
    tables, num_blocks = shuffled_tables(lengths, 16)
    [cache] = kernels.new_cache(CacheShape(1, kv_heads, size, 16), num_blocks)
    cache.keys.fill_(math.nan)
    cache.values.fill_(math.nan)
    batch = make_batch([(table, 0, length) for table, length in zip(tables, lengths, strict=True)], 16, kernels.device)
    qkv, expected = activations(kernels, sum(lengths), (heads + 2 * kv_heads) * size), []
    for own in qkv.split(lengths):
        q, k, v = own.view(len(own), -1, size).split([heads, kv_heads, kv_heads], dim=1)
        k, v = (part.to(kernels.cache_dtype).double().repeat_interleave(heads // kv_heads, dim=1) for part in (k, v))
        probs = (0.2 * torch.einsum("qhd,khd->hqk", q.double(), k)).softmax(2)
        expected.append(torch.einsum("hqk,khd->qhd", probs, v).flatten(1))
    queries = kernels.rope_and_cache(qkv.to(kernels.device), torch.empty(150, 0, device=kernels.device), cache, batch)
    out = kernels.attention(queries, cache, batch, AttentionParams(0.2, causal=False))
    check(kernels, out, torch.cat(expected), 4, max(1e-3, torch.finfo(kernels.cache_dtype).eps))


def test_embed(kernels):
    table, token_ids = weights(kernels, 101, 37), list(reversed(range(101)))
    matrix, dtype = kernels.matrix(table), kernels.activation_dtype
    batch = make_batch([(list(range(7)), 0, 101)], device=kernels.device, token_ids=token_ids)
    assert torch.equal(kernels.embed(matrix, batch).cpu(), table[token_ids].to(dtype))
    embeds = activations(kernels, 2, 37).float()
    batch = make_batch([([0], 0, 3)], device=kernels.device, token_ids=[-2, 5, -1])
    out = kernels.embed(matrix, batch._replace(embeds=embeds.to(kernels.device)))
    assert torch.equal(out.cpu(), torch.stack([embeds[1], table[5].float(), embeds[0]]).to(dtype))


def test_input_embeds(kernels):
    embeds = activations(kernels, 9, 37)
    batch = make_batch([([0], 0, 9)], device=kernels.device)._replace(embeds=embeds.float().to(kernels.device))
    assert torch.equal(kernels.input_embeds(batch, 37).cpu(), embeds)


@pytest.mark.parametrize("width", [3, 64, 577])
def test_rms_norm(kernels, width):
    x, weight = activations(kernels, 19, width, torch.logspace(-4, 4, 19)[:, None]), torch.randn(width)
    out, total = kernels.rms_norm(x.to(kernels.device), weight.to(kernels.device), 1e-5)
    assert torch.equal(total.cpu(), x)
    check(kernels, out, normalized(x, weight, 1e-5))


@pytest.mark.parametrize("width", [3, 64, 577])
def test_add_rms_norm(kernels, width):
    x, residual = (activations(kernels, 19, width, torch.logspace(-4, 3, 19)[:, None]) for _ in range(2))
    weight, expected = torch.randn(width), x.double() + residual.double()
    *operands, added = (part.to(kernels.device, copy=True) for part in (x, weight, residual))
    out, total = kernels.rms_norm(*operands, 1e-5, added)
    check(kernels, total, expected, roundings=1)
    check(kernels, out, normalized(expected, weight, 1e-5), roundings=3)


def test_log_softmax(kernels):
    logits = 30 * torch.randn(5, 1001)
    logits[0, :500] = -math.inf
    close(kernels.log_softmax(logits.to(kernels.device)), logits.double().log_softmax(1))


def angles(length, width):
    return torch.arange(length)[:, None] * 1e4 ** -(torch.arange(0, width, 2).double() / width)


def rotated(x, width):
    """`[tokens, heads, size]`. A rotation is a multiplication of complex numbers."""
    turned = (
        torch.complex(x[..., : width // 2], x[..., width // 2 : width]) * (1j * angles(len(x), width)[:, None]).exp()
    )
    return torch.cat([turned.real, turned.imag, x[..., width:]], dim=2)


def attend(qkv, heads, kv_heads, size, cache_dtype, width, norms, window, sinks):
    """The queries and the output of one whole sequence."""
    q, k, v = qkv.double().view(len(qkv), -1, size).split([heads, kv_heads, kv_heads], dim=1)
    if norms:
        q, k = normalized(q, norms.query_weight.cpu(), norms.eps), normalized(k, norms.key_weight.cpu(), norms.eps)
    q, k = rotated(q, width), rotated(k, width)
    k, v = (part.to(cache_dtype).double().repeat_interleave(heads // kv_heads, dim=1) for part in (k, v))
    hidden = torch.full((len(qkv),) * 2, -math.inf)
    mask = hidden.triu(1) + hidden.tril(-(window or len(qkv)))
    probs = (torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(size) + mask).exp()
    totals = probs.sum(2, keepdim=True) + (0 if sinks is None else sinks.cpu().double().exp()[:, None, None])
    return q.flatten(1), torch.einsum("hqk,khd->qhd", probs / totals, v).flatten(1)


def check_attention(kernels, heads, kv_heads, size, block_size, width=None, norms=None, window=0, sinks=None):
    """Two steps: the starts of some prompts, then their ends beside single tokens."""
    lengths, cuts, width = [1, 140, 150, 64, 65, 17], [0, 139, 70, 63, 1, 16], size if width is None else width
    tables, num_blocks = shuffled_tables(lengths, block_size)
    cache = kernels.new_cache(CacheShape(2, kv_heads, size, block_size), num_blocks)[1]
    cache.keys.fill_(math.nan)  # whatever a block held before must not matter
    cache.values.fill_(math.nan)
    turns = angles(max(lengths), width)
    rotary = torch.cat([turns.cos(), turns.sin()], dim=1).float().to(kernels.device)
    inputs = [activations(kernels, length, (heads + 2 * kv_heads) * size) for length in lengths]
    expected = [attend(qkv, heads, kv_heads, size, kernels.cache_dtype, width, norms, window, sinks) for qkv in inputs]

    for starts, ends in (([0] * len(cuts), cuts), (cuts, lengths)):
        spans = [(n, start, end) for n, (start, end) in enumerate(zip(starts, ends, strict=True)) if start < end]
        batch = make_batch([(tables[n], start, end) for n, start, end in spans], block_size, kernels.device)
        for n, start, _ in spans if window else ():  # another group may have been given what has left the window
            gone = tables[n][: max(0, start + 1 - window) // block_size]
            cache.keys[gone] = cache.values[gone] = math.nan
        qkv = torch.cat([inputs[n][start:end] for n, start, end in spans]).to(kernels.device)
        queries = kernels.rope_and_cache(qkv, rotary, cache, batch, norms)
        check(kernels, queries, torch.cat([expected[n][0][start:end] for n, start, end in spans]))
        out = kernels.attention(queries, cache, batch, AttentionParams(size**-0.5, window, sinks))
        least = max(1e-3, torch.finfo(kernels.cache_dtype).eps)
        check(kernels, out, torch.cat([expected[n][1][start:end] for n, start, end in spans]), 4, least)


def qk_norm(kernels, size):
    return QKNorm(*((0.5 + torch.rand(size)).to(kernels.device) for _ in range(2)), eps=0.1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size"),
    [(9, 3, 64, 32), (2, 2, 128, 16), (8, 1, 96, 48), (7, 1, 12, 16), (4, 2, 256, 128)],
)
def test_paged_attention_on_ragged_batches(kernels, heads, kv_heads, size, block_size):
    check_attention(kernels, heads, kv_heads, size, block_size)


@pytest.mark.parametrize(("size", "width"), [(64, 0), (64, 16), (96, 38), (128, 96)])
def test_partial_rotation(kernels, size, width):
    check_attention(kernels, 2, 1, size, 16, width=width)


@pytest.mark.parametrize(("size", "width"), [(64, 0), (96, 24), (128, 128)])
def test_qk_norm(kernels, size, width):
    check_attention(kernels, 4, 2, size, 16, width=width, norms=qk_norm(kernels, size))


@pytest.mark.parametrize(("window", "block_size"), [(1, 16), (5, 32), (16, 16), (37, 16), (70, 48), (1000, 16)])
def test_sliding_window(kernels, window, block_size):
    check_attention(kernels, 2, 1, 64, block_size, window=window)


@pytest.mark.parametrize(("size", "window"), [(64, 0), (256, 21)])
def test_sinks(kernels, size, window):
    sinks = torch.tensor([-200, -1, 0.5, 2, 4, 200], device=kernels.device)  # the ends are past where exp overflows
    check_attention(kernels, 6, 2, size, 16, window=window, sinks=sinks)


@pytest.mark.parametrize("count", [20, 2000])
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
def test_sampling_follows_the_distribution_of_transformers(kernels, temperature, min_p, top_k, top_p, count):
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

    # Evenly spaced numbers give each token its due to within one sample.
    metadata = [SamplingMetadata(temperature, min_p, top_k, top_p, n / count) for n in range(count)] + [
        SamplingMetadata(temperature, min_p, top_k, top_p, 1 - 2**-53)
    ]
    tokens = kernels.sample(logits.repeat(count + 1, 1).to(kernels.device), metadata).cpu()
    assert tokens.dtype == torch.int64
    assert expected[tokens].min() > 0
    assert (tokens[:-1].bincount(minlength=1003) - count * expected).abs().max() <= 1.01


@pytest.mark.parametrize("part", ["some", "the-rest"])
@pytest.mark.parametrize("width", [1, 7, 300, 5003])
def test_sampling_from_awkward_rows(kernels, width, part):
    """Rows that defeat a shortcut: flat, tied, sorted either way, and nearly all forbidden."""
    rising, few = torch.linspace(-40, 3, width), torch.full((width,), -math.inf)
    few[-3:] = torch.randn(min(3, width))
    rows = [torch.zeros(width), (3 * torch.randn(width)).round(), rising, rising.flip(0), few, 1e4 + 4 * rising]
    filters = [
        (0, 0, 0, 1),
        (1, 0, 0, 1),
        (0.7, 0, 5, 1),
        (2, 0, 299, 0.9),
        (1, 0, 0, 0.5),
        (3, 1, 0, 1),
        (1, 0.3, 9, 1),
    ]
    cases = [(row, SamplingMetadata(*chosen, torch.rand(()).item())) for row in rows for chosen in filters]
    cases = [case for index, case in enumerate(cases) if (index % 11 == width % 11) == (part == "some")]
    logits, metadata = torch.stack([row for row, _ in cases]), [params for _, params in cases]
    expected = ReferenceKernels(torch.device("cpu"), torch.float32).sample(logits, metadata)
    assert kernels.sample(logits.to(kernels.device), metadata).tolist() == expected.tolist()
    # The reference is thereby compared with itself, so its tokens must also pass each filter.
    for (row, params), token in zip(cases, expected, strict=True):
        likelier = row > row[token]
        if params.temperature == 0:
            assert not likelier.any()
            continue
        probs = (row.double() / params.temperature).softmax(0)
        assert probs[token] > 0
        assert probs[token] >= params.min_p * probs.max()
        assert likelier.sum() < (params.top_k or width)
        assert probs[likelier].sum() <= params.top_p


def test_greedy_takes_the_first_of_equals_and_broken_rows_give_no_token(kernels):
    logits = torch.zeros(4, 50)
    logits[0, [20, 49]], logits[1, 33], logits[2, 7], logits[3] = 1, math.nan, math.inf, -math.inf
    assert kernels.sample(logits.to(kernels.device), [SamplingMetadata(0, 0, 0, 1, 0.9)] * 4).tolist() == [
        20,
        *[NO_TOKEN] * 3,
    ]
    assert kernels.sample(logits.to(kernels.device), [SamplingMetadata(1, 0, 1, 0.5, 0.9)] * 4).tolist() == [
        49,
        *[NO_TOKEN] * 3,
    ]
    for params in (
        SamplingMetadata(1, 0, 0, 1, 0.9),
        SamplingMetadata(1, 0.5, 0, 1, 0.9),
        SamplingMetadata(1, 0, 0, 0.5, 0.9),
    ):
        assert kernels.sample(logits[1:].to(kernels.device), [params] * 3).tolist() == [NO_TOKEN] * 3


@pytest.mark.parametrize("width", [5, 16, 1003])
def test_apply_token_bitmask(kernels, width):
    logits, allowed = torch.randn(4, width), torch.rand(2, width) < 0.5
    expected = logits.clone()
    expected[[3, 1]] = expected[[3, 1]].masked_fill(~allowed, -math.inf)
    logits = logits.to(kernels.device)
    kernels.apply_token_bitmask(logits, [3, 1], bytearray(np.packbits(allowed.numpy(), axis=1, bitorder="little")))
    assert torch.equal(logits.cpu(), expected)
