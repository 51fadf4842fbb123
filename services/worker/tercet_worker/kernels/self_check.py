"""A quick comparison of a back end with the reference, on the device and head shape that a worker is about to use.

The model's matrices and kinds of `Operations` are not known yet, so the `triton` back end checks each as it meets it.
"""

import torch
from torch import Tensor

from tercet_worker.kernels.base import AttentionParams, Batch, CacheShape, Kernels, Operations, QKNorm, SamplingMetadata
from tercet_worker.kernels.reference import ReferenceKernels, to_cache

_LENGTH, _LONG = 150, 700
_CROWD = 320
"""So many decodes that attention does not split their keys."""
_SAMPLING = (0, 0, 0, 1, 0), (1, 0, 20, 0.9, 0.6), (0.5, 0.01, 0, 0.8, 0.3)


def run_operations(kernels: Kernels, heads: int, shape: CacheShape) -> dict[str, Tensor]:
    """Every operation's result on fixed random inputs."""
    generator, size, width = torch.Generator().manual_seed(0), shape.head_size, 256

    def random(*sizes: int, dtype: torch.dtype = kernels.activation_dtype) -> Tensor:
        return torch.randn(sizes, generator=generator).bfloat16().to(kernels.device, dtype)

    x, weight, logits = random(5, width), random(width, dtype=torch.float32), 3 * random(3, 5000, dtype=torch.float32)
    results = {
        "rms_norm": kernels.rms_norm(x, weight, 1e-5)[0],
        "add_rms_norm": torch.cat(kernels.rms_norm(x, weight, 1e-5, random(5, width))),
        "gated_linear": kernels.linear(x, kernels.matrix(random(2 * width, width) / 16, gate="silu")),
        "log_softmax": kernels.log_softmax(logits),
        "sample": kernels.sample(logits, [SamplingMetadata(*values) for values in _SAMPLING]),
    }
    kernels.apply_token_bitmask(logits, [1], bytearray(range(125)) * 5)
    results["apply_token_bitmask"] = logits.isfinite()
    results["gelu"] = kernels.linear(x, kernels.matrix(random(2 * width, width) / 16, gate="gelu_tanh"))

    num_sequences = 16 if kernels.device.type == "cpu" else _CROWD
    steps = {
        "prefill": [(0, 0, _LENGTH - 1)],
        "decode": [(0, _LENGTH - 1, _LENGTH), (1, 0, 1), (2, 0, 70)],
        "crowded decode": [(0, _LENGTH - 1, _LENGTH), *((number, 0, 1) for number in range(1, num_sequences))],
    }
    per_sequence = -(-_LENGTH // shape.block_size)
    [cache] = kernels.new_cache(shape, per_sequence * num_sequences)
    rotary, sinks = random(_LENGTH, size, dtype=torch.float32).tanh(), random(heads, dtype=torch.float32)
    norms = QKNorm(random(size, dtype=torch.float32), random(size, dtype=torch.float32), 1e-6)
    plain = AttentionParams(size**-0.5)
    scales = None
    if kernels.has_fp8_cache:  # the smaller ones make some values saturate
        scales = torch.linspace(0.05, 0.006, 2 * shape.num_kv_heads, device=kernels.device).view(2, -1)
    for extras, params in ((False, plain), (True, plain._replace(window=100, sinks=sinks, cache_scales=scales))):
        for name, spans in steps.items():
            batch = _batch(spans, per_sequence, shape.block_size, kernels.device)
            qkv = random(len(batch.positions), (heads + 2 * shape.num_kv_heads) * size)
            queries = kernels.rope_and_cache(qkv, rotary, cache, batch, norms if extras else None, params.cache_scales)
            label = name + " with head norms, a window and sinks" * extras
            results[label] = kernels.attention(queries, cache, batch, params)

    batch = _batch([(0, 0, 20)], per_sequence, shape.block_size, kernels.device)
    batch = batch._replace(rotary_rows=batch.positions + 100, adapter_slots=batch.positions % 3 - 1)
    queries = kernels.rope_and_cache(random(20, (heads + 2 * shape.num_kv_heads) * size), rotary, cache, batch)
    results["rotation by given rows"] = queries
    results["attention that looks ahead"] = kernels.attention(queries, cache, batch, plain._replace(causal=False))
    image = batch._replace(horizons=torch.where((batch.positions > 2) & (batch.positions < 15), 15, batch.positions))
    ahead = plain._replace(window=8, sees_ahead=True)
    results["attention within an image"] = kernels.attention(queries, cache, image, ahead)
    for name, spans in (("prefill", [(0, 120, 140)]), ("decode", [(0, _LENGTH - 1, _LENGTH)])):
        tokens = _batch(spans, per_sequence, shape.block_size, kernels.device)
        own = queries[: len(tokens.positions)]
        results[f"cross-attention in {name}"] = kernels.attention(own, cache, tokens, plain._replace(num_keys=100))
        results[f"self-attention in {name}"] = kernels.attention(own, cache, tokens, plain._replace(first_key=100))
    matrix = kernels.matrix(random(width, width) / 16)
    lora = kernels.new_lora(matrix, 16, 2)
    for slot in range(2):
        lora_a, lora_b = (random(*sizes, dtype=torch.float32) / 8 for sizes in ((16, width), (width, 16)))
        kernels.load_lora(lora, slot, lora_a, lora_b)
    results["lora_linear"] = kernels.lora_linear(random(20, width), matrix, lora, batch)
    return results


def mismatch(kernels: Kernels, heads: int, shape: CacheShape) -> str | None:
    """The first operation that gives wrong results, if any does."""
    return _first_wrong(*(run_operations(one, heads, shape) for one in (kernels, reference_for(kernels))))


def reference_for(kernels: Kernels) -> Kernels:
    return ReferenceKernels(kernels.device, torch.float32).with_fp8_cache(kernels.has_fp8_cache)


def attention_varies(kernels: Kernels, heads: int, shape: CacheShape) -> bool:
    """Whether a token's bits differ between prefill, a lone decode and a crowded one."""
    prefill, *decodes = attention_samples(kernels, heads, shape)
    return not all(torch.equal(decode, prefill[:, -decode.shape[1] :]) for decode in decodes)


def attention_samples(kernels: Kernels, heads: int, shape: CacheShape, *, plain: bool = False) -> list[Tensor]:
    """One sequence's last tokens as a prompt, as a crowd of decodes and as a few: `[no window or one, rows, width]`."""
    generator, per_sequence = torch.Generator().manual_seed(0), -(-_LONG // shape.block_size)
    [cache] = kernels.new_cache(shape, per_sequence, plain=plain)
    for part in (cache.keys, cache.values):
        part.copy_(to_cache(torch.randn(part.shape, generator=generator), part.dtype))
    queries = torch.randn(_CROWD, heads * shape.head_size, generator=generator)
    queries = queries.to(kernels.device, kernels.plain_cache_dtype)

    def attend(spans: list[tuple[int, int, int]], window: int) -> Tensor:
        batch = _batch(spans, per_sequence, shape.block_size, kernels.device)
        batch = batch._replace(block_ids=batch.block_ids % per_sequence)
        params = AttentionParams(shape.head_size**-0.5, window)
        return kernels.attention(queries[-len(batch.positions) :].clone(), cache, batch, params)

    decodes = [(0, position, position + 1) for position in range(_LONG - _CROWD, _LONG)]
    steps = [(0, _LONG - _CROWD, _LONG)], decodes, decodes[-3:]
    return [torch.stack([attend(spans, window) for window in (0, 200)]) for spans in steps]


def operations_mismatch(operations: Operations, reference: Operations) -> str | None:
    return _first_wrong(operations.sample_results(), reference.sample_results())


def _first_wrong(results: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    for name, actual in results.items():
        error = (actual.float() - expected[name].float()).norm()
        if not error <= (0.03 if actual.is_floating_point() else 0) * expected[name].float().norm():
            return name
    return None


def _batch(spans: list[tuple[int, int, int]], per_sequence: int, block_size: int, device: torch.device) -> Batch:
    """Sequence `n` has the blocks from `n * per_sequence` on."""
    positions = torch.cat([torch.arange(start, end) for _, start, end in spans])
    slots = torch.cat([number * per_sequence * block_size + torch.arange(start, end) for number, start, end in spans])
    counts = [end - start for _, start, end in spans]
    row_starts, block_starts = torch.tensor([0, *counts]).cumsum(0), per_sequence * torch.arange(len(spans) + 1)
    parts = (positions, positions, slots, row_starts, block_starts, torch.arange(per_sequence * len(spans)))
    token_ids, positions, slots, row_starts, block_starts, block_ids = (part.to(device) for part in parts)
    return Batch(token_ids, positions, slots, row_starts, block_starts, block_ids, None, counts.count(1), max(counts))
