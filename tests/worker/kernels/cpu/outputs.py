"""Every operation of the cpu back end on fixed inputs. Run as a module with a path, it saves the results there."""

import math
import sys
from unittest import mock

import torch

from tercet_worker.kernels.base import NO_ADAPTER, AttentionParams, CacheShape, LayerNorm, QKNorm, SamplingMetadata
from tercet_worker.kernels.cpu.backend import CpuKernels
from tercet_worker.kernels.cpu.operation import REGISTRY
from tercet_worker.kernels.cpu.program import Program
from tercet_worker.kernels.operations.experts import Expert, ExpertActivation, ExpertOperations, Routing
from tests.support.batches import make_batch, shuffled_tables
from tests.worker.kernels.cpu.formats import random_weight, with_extremes

ROWS, WIDTH = 29, 203  # no multiple of any vector or tile


def linear_layers(kernels, quantized=None):
    def weights(rows):
        weight = random_weight(quantized, rows, WIDTH) if quantized else torch.randn(rows, WIDTH) / 14
        return weight, torch.randn(rows)

    x, matrix, gated = torch.randn(ROWS, WIDTH), kernels.matrix(*weights(101)), weights(1098)
    batch = make_batch([([0, 1], 0, ROWS)], token_ids=[-2, -1, *range(100, 19, -3)])
    batch = batch._replace(embeds=torch.randn(ROWS, WIDTH), adapter_slots=torch.arange(ROWS) // 5 % 3 + NO_ADAPTER)
    yield "embed", kernels.embed(matrix, batch)
    yield "input_embeds", kernels.input_embeds(batch, WIDTH)
    for rows in (1, 2, 4, ROWS):
        for activation in (None, "silu", "gelu_tanh", "gelu", "quick_gelu", "relu"):
            yield "linear", kernels.linear(x[:rows], matrix, activation)
        yield "gated_linear", kernels.linear(x[:rows], kernels.matrix(*gated, gate="silu"))
    for base, height in ((matrix, 101), (kernels.matrix(*gated, gate="gelu_tanh"), 1098)):
        lora = kernels.new_lora(base, 48, 2)
        for slot in range(2):
            kernels.load_lora(lora, slot, torch.randn(48, WIDTH) / 14, torch.randn(height, 48) / 7)
        yield "lora_linear", kernels.lora_linear(x, base, lora, batch)


def quantized_products(kernels):
    """Between them, these formats take each way to multiply."""
    for name in ("Q4_K", "Q6_K", "IQ4_NL", "E4M3 by block"):
        weight, x = with_extremes(random_weight(name, 101, 3 * WIDTH), torch.randn(ROWS, 3 * WIDTH))
        matrix = kernels.matrix(weight)
        yield from ((name, kernels.linear(x[:rows], matrix)) for rows in (*range(1, 12), ROWS))


def unlike_formats(kernels):
    x, parts = torch.randn(ROWS, WIDTH), [random_weight("Q4_K", 37, WIDTH), torch.randn(37, WIDTH) / 14]
    yield "gated_linear", kernels.linear(x, kernels.matrix(parts, gate="silu"))
    operations = kernels.operations(ExpertOperations)
    experts = (Expert(parts, random_weight("Q4_K", WIDTH, 37), torch.randn(74)) for _ in range(5))
    routes = operations.route(x, operations.router(torch.randn(5, WIDTH) / 14), Routing(2))
    yield "experts", operations.experts(x, operations.pack(experts, 5, ExpertActivation()), routes)


def kinds(kernels):
    for kind in kernels.overrides:
        yield from kernels.operations(kind).sample_results().items()


def norms(kernels):
    for width in (3, 24, WIDTH, 576):
        (x, residual), (weight, bias) = torch.randn(2, ROWS, width) + 1, torch.randn(2, width)
        yield "rms_norm", kernels.rms_norm(x, weight, 1e-5)[0]
        yield "add_rms_norm", torch.cat(kernels.rms_norm(x, weight, 1e-5, residual))
        yield "layer_norm", kernels.layer_norm(x, LayerNorm(weight, bias, 1e-5))[0]
        yield "add_layer_norm", torch.cat(kernels.layer_norm(x, LayerNorm(weight, bias, 1e-5), residual))


def attention(kernels):
    lengths, size = [1, 530, 37], 72
    tables, num_blocks = shuffled_tables(lengths, 32)
    [cache] = kernels.new_cache(CacheShape(1, 2, size, 32), num_blocks)
    batch = make_batch([(table, 0, length) for table, length in zip(tables, lengths, strict=True)], 32)
    qkv, rotary = torch.randn(sum(lengths), 10 * size), torch.rand(530, 44)
    qk_norm = QKNorm(torch.randn(size), torch.randn(size), 1e-6)
    yield "rope_and_cache with a norm", kernels.rope_and_cache(qkv, rotary, cache, batch, qk_norm)
    yield "rope_and_cache", (queries := kernels.rope_and_cache(qkv, rotary, cache, batch))
    yield "rope_and_cache", cache.keys.clone()
    yield "attention", kernels.attention(queries, cache, batch, AttentionParams(0.1))
    yield "attention", kernels.attention(queries, cache, batch, AttentionParams(0.1, 45, torch.randn(6)))
    yield "attention", kernels.attention(queries, cache, batch, AttentionParams(0.1, causal=False))
    batch = make_batch([(tables[1], 520, 521), (tables[1], 521, 530)], 32)
    yield "attention", kernels.attention(queries[:10], cache, batch, AttentionParams(0.1))


def fp8_attention(kernels):
    [cache] = kernels.with_fp8_cache().new_cache(CacheShape(1, 2, 72, 32), 5)
    kernels.with_fp8_cache(False)
    batch, scales = make_batch([([3, 0, 4, 1, 2], 0, 150)], 32), torch.rand(2, 2) / 50
    queries = kernels.rope_and_cache(torch.randn(150, 720), torch.rand(150, 44), cache, batch, None, scales)
    yield "attention in FP8", kernels.attention(queries, cache, batch, AttentionParams(0.1, cache_scales=scales))


def logits(kernels):
    x = 2 * torch.randn(40, 5003)
    yield "log_softmax", kernels.log_softmax(x)
    kernels.apply_token_bitmask(x, [3, 1], bytearray(torch.randint(256, (2 * math.ceil(5003 / 8),)).tolist()))
    yield "apply_token_bitmask", x
    # A sum's last bit shows in a token only at the edge between two, so each row bisects its way to such an edge.
    filters = [(1, 0, 0, 1), (0.8, 0, 300, 1), (1.3, 0, 0, 0.9), (1, 0.001, 1000, 0.95)] * 10
    low, step = torch.zeros(40, dtype=torch.float64), 0.5

    def sample(uniforms):
        return kernels.sample(x, [SamplingMetadata(*f, u) for f, u in zip(filters, uniforms.tolist(), strict=True)])

    middle = sample(low + 0.5)
    for _ in range(40):
        yield "sample", (tokens := sample(low + step))
        low, step = low + step * (tokens < middle), step / 2


def all_results():
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        kernels = CpuKernels(dtype, threads=2)
        yield from linear_layers(kernels)
        if dtype == torch.float32:
            yield from linear_layers(kernels, "Q4_K")
            for results in (norms, attention, logits, quantized_products, unlike_formats, kinds, fp8_attention):
                yield from results(kernels)
        kernels.close()


def compute():
    """Each operation's results, as bytes end to end."""
    torch.manual_seed(0)
    with mock.patch.object(Program, "append", autospec=True, side_effect=Program.append) as append:
        results = list(all_results())
    left_out = set(REGISTRY) - {type(call.args[1]) for call in append.call_args_list}
    assert [kind.__name__ for kind in left_out if not kind.__module__.endswith(".amx")] == []
    outputs = {}
    for name, result in results:
        assert not result.isnan().any(), name
        outputs.setdefault(name, []).append(result.flatten().contiguous().view(torch.uint8))
    return {name: torch.cat(parts) for name, parts in outputs.items()}


if __name__ == "__main__":
    torch.save(compute(), sys.argv[1])
