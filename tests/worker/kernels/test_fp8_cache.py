"""An FP8 cache on every back end: its codes against torch's, and attention over them against float64 mathematics."""

import math

import pytest
import torch

from tercet_worker.kernels import self_check
from tercet_worker.kernels.base import FP8, AttentionParams, CacheShape
from tercet_worker.kernels.operations.latent import LatentNorms, LatentOperations
from tercet_worker.kernels.triton.backend import TritonKernels
from tercet_worker.kernels.triton.linear.tiles import Card
from tests.support.batches import make_batch, shuffled_tables
from tests.support.models import DEVICE
from tests.worker.kernels.test_latent import SHAPES, Sequences, random, rows_of

LEVELS = torch.arange(0x7F, dtype=torch.uint8).view(FP8).float()
NAN_CODE = 0xFF


@pytest.fixture
def fp8(kernels):
    yield kernels.with_fp8_cache()
    kernels.with_fp8_cache(False)


def rounded(x, scales):
    return (x.float() / scales).clamp(-448, 448).to(FP8)


def write(kernels, values):
    """One token, with these for its key and for its value."""
    [cache] = kernels.new_cache(CacheShape(1, 1, len(values), 16), 1)
    batch = make_batch([([0], 0, 1)], device=kernels.device)
    qkv = torch.cat([torch.zeros_like(values), values, values])[None].to(kernels.device)
    return cache, batch, kernels.rope_and_cache(qkv, torch.empty(1, 0, device=kernels.device), cache, batch)


def test_numbers_are_rounded_as_torch_does_but_never_to_nan(fp8):
    ties, dtype = (LEVELS[1:] + LEVELS[:-1]) / 2, fp8.activation_dtype
    near = [ties * (1 + sign * torch.finfo(dtype).eps) for sign in (-1, 1)]
    sizes = torch.cat([LEVELS, ties, *near, torch.tensor([1e-7, 449, 464, 480, 6e4, math.inf])])
    values = torch.cat([sizes, -sizes, torch.tensor([math.nan])]).to(dtype)
    keys, own_values = fp8.neutral_views(write(fp8, values)[0])
    expected = rounded(values.nan_to_num(), 1).view(torch.uint8)
    assert keys.dtype == own_values.dtype == FP8
    assert torch.equal(keys[0, 0, :, 0].cpu().view(torch.uint8), expected)
    assert torch.equal(own_values[0, 0, 0].cpu().view(torch.uint8), expected)


def check_every_code(kernels):
    values = torch.cat([LEVELS, -LEVELS]).to(kernels.activation_dtype)
    cache, batch, queries = write(kernels, values)
    assert torch.equal(kernels.attention(queries, cache, batch, AttentionParams(1.0))[0].cpu(), values)


def test_every_code_is_read_exactly(fp8):
    check_every_code(fp8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_triton_reads_codes_by_bits_and_by_the_cards_own_type(capability, dtype):
    if DEVICE.type == "cuda":
        capability = min(capability, torch.cuda.get_device_capability())
    check_every_code(TritonKernels(DEVICE, dtype, card=Card(capability, 8)).with_fp8_cache())


@pytest.mark.parametrize(("size", "window"), [(72, 0), (16, 37)])
def test_attention_with_a_scale_for_each_head(fp8, size, window):
    """Two steps, in a cache of NaN. The second head's values saturate."""
    lengths, cuts, heads, kv_heads = [140, 50], [139, 20], 6, 2
    tables, num_blocks = shuffled_tables(lengths, 16)
    cache = fp8.new_cache(CacheShape(2, kv_heads, size, 16), num_blocks)[1]
    for part in (cache.keys, cache.values):
        part.view(torch.uint8).fill_(NAN_CODE)
    scales, sinks = torch.tensor([[0.011, 3.3], [21.0, 0.003]]), torch.randn(heads)
    params = AttentionParams(size**-0.5, window, sinks.to(fp8.device), cache_scales=scales.to(fp8.device))
    inputs, expected = [torch.randn(n, (heads + 2 * kv_heads) * size).to(fp8.activation_dtype) for n in lengths], []
    for qkv in inputs:
        q, *kv = qkv.view(len(qkv), -1, size).split([heads, kv_heads, kv_heads], dim=1)
        k, v = (rounded(x, own).double() * own for x, own in zip(kv, scales[:, :, None], strict=True))
        k, v = (part.repeat_interleave(heads // kv_heads, dim=1) for part in (k, v))
        hidden = torch.full((len(qkv),) * 2, -math.inf)
        mask = hidden.triu(1) + hidden.tril(-(window or len(qkv)))
        weights = (torch.einsum("qhd,khd->hqk", q.double(), k) * params.scale + mask).exp()
        probs = weights / (weights.sum(2, keepdim=True) + sinks.exp()[:, None, None])
        expected.append(torch.einsum("hqk,khd->qhd", probs, v).flatten(1))

    no_rotary, tolerance = torch.empty(140, 0, device=fp8.device), max(2e-5, 2 * torch.finfo(fp8.activation_dtype).eps)
    for starts, ends in (([0, 0], cuts), (cuts, lengths)):
        batch = make_batch(list(zip(tables, starts, ends, strict=True)), 16, fp8.device)
        qkv, wanted = (torch.cat([rows[n][starts[n] : ends[n]] for n in range(2)]) for rows in (inputs, expected))
        queries = fp8.rope_and_cache(qkv.to(fp8.device), no_rotary, cache, batch, None, params.cache_scales)
        out = fp8.attention(queries, cache, batch, params)
        torch.testing.assert_close(out.cpu().double(), wanted, atol=tolerance, rtol=tolerance)


def test_a_plain_cache_is_not_quantized(fp8):
    [cache] = fp8.new_cache(CacheShape(1, 1, 8, 16), 1, plain=True)
    assert cache.keys.dtype == cache.values.dtype == fp8.plain_cache_dtype != fp8.cache_dtype


def test_latent_attention_and_its_indexer(fp8):
    """Against the reference, which is held to transformers. Two steps, in a cache of NaN."""
    results = []
    for kernels in (fp8, self_check.reference_for(fp8)):
        torch.manual_seed(0)
        sequences = Sequences(kernels.operations(LatentOperations), SHAPES["odd"], [300, 9])
        operations, cache, rotation = sequences.operations, sequences.cache, sequences.rotation
        norms, spans = LatentNorms(*map(sequences.on_device, sequences.weights[:2]), 1e-2), [(0, 299, 300), (1, 0, 9)]
        for own in ([(0, 0, 299)], spans):
            writer = LatentOperations(kernels) if kernels.name == "triton" and own is not spans else operations
            batch, x = sequences.batch(own), sequences.activations(rows_of(sequences.compressed, own))
            writer.cache_latents(x, norms, rotation, cache, batch, 0.013)
            sequences.operations = writer
            chosen = sequences.choose(random(len(x), 110), own, 8).long()
        queries = sequences.activations(random(10, 3 * 46))
        attended = operations.attend(queries, cache, batch, 0.1, 40, None, 0.013)
        results.append({"attend": attended, "choose_keys": chosen[[0, -1]]})
    actual, expected = ({name: part.cpu() for name, part in result.items()} for result in results)
    assert torch.equal(actual["choose_keys"], expected["choose_keys"])
    tolerance = max(1e-3, 2 * torch.finfo(fp8.activation_dtype).eps)
    torch.testing.assert_close(actual["attend"].float(), expected["attend"], atol=tolerance, rtol=tolerance)


def test_latent_attention_passes_the_check_at_start_up(fp8):
    if fp8.name == "triton" and fp8.device.type == "cpu":
        pytest.skip("needs a GPU: too slow under Triton's interpreter")
    reference = LatentOperations(self_check.reference_for(fp8))
    assert self_check.operations_mismatch(fp8.operations(LatentOperations), reference) is None
