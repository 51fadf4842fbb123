import contextlib
from itertools import pairwise

import psutil
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tercet_worker.kernels.base import AttentionParams, StateCache
from tercet_worker.kernels.cpu.backend import CpuKernels
from tercet_worker.kernels.reference import ReferenceKernels
from tercet_worker.kv_cache.plan import CachePlan, plan_cache
from tercet_worker.kv_cache.spec import FullAttentionSpec, LatentSpec, SlidingWindowSpec, StateSpec
from tercet_worker.kv_cache.tensors import allocate_kv_cache
from tests.support.batches import make_batch

SPECS = [FullAttentionSpec(1, 128), FullAttentionSpec(2, 16), FullAttentionSpec(1, 128), FullAttentionSpec(4, 16)]
BLOCK_SIZE, NUM_BLOCKS, NUM_HEADS, LENGTH = 16, 5, 4, 40
ONE_GROUP = CachePlan(BLOCK_SIZE)


@pytest.fixture(params=["reference", "cpu"])
def kernels(request):
    cpu = request.param == "cpu"
    made = CpuKernels(torch.float32, threads=1) if cpu else ReferenceKernels(torch.device("cpu"), torch.float32)
    with contextlib.closing(made):
        yield made


def test_layers_that_differ_in_shape_share_a_block_table_and_no_memory(kernels):
    torch.manual_seed(0)
    caches, batch = allocate_kv_cache(kernels, SPECS, ONE_GROUP, NUM_BLOCKS), make_batch([([4, 0, 2], 0, LENGTH)])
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


def tensors_of(cache):
    parts = cache.states if isinstance(cache, StateCache) else vars(cache).values()
    return [part for part in parts if torch.is_tensor(part)]


def test_a_dense_models_page_is_one_block_of_its_tensors(kernels):
    held = sum(
        part[0].nbytes for cache in allocate_kv_cache(kernels, SPECS, ONE_GROUP, 1) for part in tensors_of(cache)
    )
    assert ONE_GROUP.page_bytes(SPECS, kernels.cache_dtype.itemsize) == held


def test_groups_share_one_allocation_and_no_two_tensors_meet_unless_their_pages_do(kernels):
    specs = [
        *SPECS,
        SlidingWindowSpec(3, 12, 20),
        LatentSpec(40, 8),
        LatentSpec(24),
        StateSpec(((3, 50), (70, 9, 33))),
    ] * 2
    itemsize = kernels.cache_dtype.itemsize
    plan = plan_cache([specs], BLOCK_SIZE, itemsize, 1000)
    caches, page_bytes = allocate_kv_cache(kernels, specs, plan, 6), plan.page_bytes(specs, itemsize)
    parts = [(cache.group, part) for cache in caches for part in tensors_of(cache)]
    [origin] = {part.untyped_storage().data_ptr() for _, part in parts}
    assert len({group.blocks_per_page for group in plan.groups}) == 3
    for group, (_, _, per_page) in enumerate(plan.groups):
        extents = []
        for part in (part for own, part in parts if own == group):
            assert (len(part), part.stride(0) % 16, part[0].is_contiguous()) == (6 * per_page, 0, True)
            for block, values in enumerate(part):
                extents.append((start := values.data_ptr() - origin, start + values.nbytes))
                assert start // page_bytes == (start + values.nbytes - 1) // page_bytes == block // per_page
        assert all(end <= start for (_, end), (start, _) in pairwise(sorted(extents)))


def test_a_cpu_touches_only_the_pages_in_use(kernels):
    specs = [SlidingWindowSpec(8, 128, 512)] * 5 + [FullAttentionSpec(8, 128), StateSpec(((1 << 16,),))]
    plan, before = plan_cache([specs], 32, 4, 8192), psutil.Process().memory_info().rss
    for cache in allocate_kv_cache(kernels, specs, plan, 1000):
        for part in tensors_of(cache):
            part[:2] = 1
    assert psutil.Process().memory_info().rss - before < 100 * plan.page_bytes(specs, 2)
