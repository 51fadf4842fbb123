import contextlib

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tercet_worker.kernels.base import AttentionParams
from tercet_worker.kernels.cpu.backend import CpuKernels
from tercet_worker.kernels.reference import ReferenceKernels
from tercet_worker.kv_cache.spec import FullAttentionSpec
from tercet_worker.kv_cache.tensors import allocate_kv_cache, bytes_per_block
from tests.support.batches import make_batch

SPECS = [FullAttentionSpec(1, 128), FullAttentionSpec(2, 16), FullAttentionSpec(1, 128), FullAttentionSpec(4, 16)]
BLOCK_SIZE, NUM_BLOCKS, NUM_HEADS, LENGTH = 16, 5, 4, 40


@pytest.fixture(params=["reference", "cpu"])
def kernels(request):
    cpu = request.param == "cpu"
    made = CpuKernels(torch.float32, threads=1) if cpu else ReferenceKernels(torch.device("cpu"), torch.float32)
    with contextlib.closing(made):
        yield made


def test_layers_that_differ_in_shape_share_a_block_table_and_no_memory(kernels):
    torch.manual_seed(0)
    caches, batch = allocate_kv_cache(kernels, SPECS, BLOCK_SIZE, NUM_BLOCKS), make_batch([([4, 0, 2], 0, LENGTH)])
    inputs = [torch.randn(LENGTH, NUM_HEADS + 2 * spec.num_kv_heads, spec.head_size) for spec in SPECS]
    queries = [
        kernels.rope_and_cache(qkv.flatten(1).clone(), torch.zeros(LENGTH, 0), cache, batch)
        for qkv, cache in zip(inputs, caches, strict=True)
    ]
    for spec, qkv, query, cache in zip(SPECS, inputs, queries, caches, strict=True):
        heads = qkv.transpose(0, 1).split([NUM_HEADS, spec.num_kv_heads, spec.num_kv_heads])
        expected = scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)
        found = kernels.attention(query, cache, batch, AttentionParams(spec.head_size**-0.5))
        torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)


def test_a_blocks_bytes_are_those_of_its_tensors(kernels):
    caches = allocate_kv_cache(kernels, SPECS, BLOCK_SIZE, NUM_BLOCKS)
    held = sum(cache.keys[0].nbytes + cache.values[0].nbytes for cache in caches)
    assert bytes_per_block(kernels, SPECS, BLOCK_SIZE) == held
