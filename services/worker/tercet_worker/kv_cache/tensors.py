"""The cache's memory. Every group's tensors are views of one allocation, each with its own distance between blocks."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tercet_worker.kernels.base import Cache, CacheShape, Kernels, LatentCache, StateCache
from tercet_worker.kv_cache.plan import CachePlan, tensor_bytes
from tercet_worker.kv_cache.spec import BlockEndSpec, FullAttentionSpec, KVCacheSpec, LatentSpec


def allocate_kv_cache(kernels: Kernels, specs: Sequence[KVCacheSpec], plan: CachePlan, num_pages: int) -> list[Cache]:
    """One cache for each layer, in the order of `specs`."""
    size, itemsize, pool = plan.block_size, kernels.cache_dtype.itemsize, None
    if len(plan.groups) > 1 or not all(isinstance(spec, FullAttentionSpec) for spec in specs):
        pool = kernels.new_cache_memory(num_pages * plan.page_bytes(specs, itemsize))
    caches, used = dict[KVCacheSpec, Iterator[Cache]](), [0] * len(plan.groups)
    for spec, num_layers in Counter(specs).items():
        group, memory = plan.group_of(spec), None
        num_blocks = num_pages * plan.groups[group].blocks_per_page
        if pool is not None:
            width = num_layers * sum(tensor_bytes(spec, size, itemsize))
            memory = pool.view(num_blocks, -1).narrow(1, used[group], width)
            used[group] += width
        layers = _layers(kernels, spec, num_layers, size, num_blocks, memory)
        caches[spec] = iter([replace(cache, group=group) for cache in layers])
    return [next(caches[spec]) for spec in specs]


def _layers(
    kernels: Kernels, spec: KVCacheSpec, num_layers: int, block_size: int, num_blocks: int, memory: Tensor | None
) -> Sequence[Cache]:
    """`memory` has a row of bytes for each block. Where keys and values are all there is, the back end has its own."""
    dtype = kernels.cache_dtype
    if isinstance(spec, FullAttentionSpec):
        shape = CacheShape(num_layers, spec.num_kv_heads, spec.head_size, block_size)
        return kernels.new_cache(shape, num_blocks, None if memory is None else memory.view(dtype))
    assert memory is not None
    layers = [layer.split(tensor_bytes(spec, block_size, dtype.itemsize), 1) for layer in memory.chunk(num_layers, 1)]
    if isinstance(spec, LatentSpec):
        return [
            LatentCache(
                _view(parts[0], dtype, (block_size, spec.width)),
                _view(parts[1], dtype, (block_size, spec.index_size)) if spec.index_size else None,
            )
            for parts in layers
        ]
    shapes = ((spec.size,),) if isinstance(spec, BlockEndSpec) else spec.shapes
    return [
        StateCache(tuple(_view(part, torch.float32, shape) for part, shape in zip(parts, shapes, strict=True)))
        for parts in layers
    ]


def _view(memory: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    blocks: Tensor = memory.view(dtype)[:, : math.prod(shape)].unflatten(1, shape)
    return blocks
