"""The cache's memory, laid out by the back end from a model's specs."""

from collections import Counter
from collections.abc import Sequence

import torch

from tercet_worker.kernels.base import Cache, CacheShape, Kernels, LatentCache, StateCache
from tercet_worker.kv_cache.spec import KVCacheSpec, LatentSpec, StateSpec


def bytes_per_block(kernels: Kernels, specs: Sequence[KVCacheSpec], block_size: int) -> int:
    """What one block id stands for, over all layers."""
    values = sum(spec.values_per_block(block_size) for spec in specs if not isinstance(spec, StateSpec))
    return max(1024, values * kernels.cache_dtype.itemsize)


def allocate_kv_cache(
    kernels: Kernels, specs: Sequence[KVCacheSpec], block_size: int, num_blocks: int, num_states: int = 0
) -> list[Cache]:
    """One cache for each layer, in the order of `specs`. The layers of a group share one allocation."""
    groups = {
        spec: iter(_allocate_group(kernels, spec, num_layers, block_size, count))
        for spec, num_layers in Counter(specs).items()
        for count in [num_states if num_states and isinstance(spec, StateSpec) else num_blocks]
    }
    return [next(groups[spec]) for spec in specs]


def _allocate_group(
    kernels: Kernels, spec: KVCacheSpec, num_layers: int, block_size: int, num_blocks: int
) -> Sequence[Cache]:
    def empty(*shape: int, dtype: torch.dtype = kernels.cache_dtype) -> torch.Tensor:
        return torch.empty(num_blocks, *shape, dtype=dtype, device=kernels.device)

    if isinstance(spec, StateSpec):
        return [
            StateCache(tuple(empty(*shape, dtype=torch.float32) for shape in spec.shapes), group=1)
            for _ in range(num_layers)
        ]
    if isinstance(spec, LatentSpec):
        return [
            LatentCache(empty(block_size, spec.width), empty(block_size, spec.index_size) if spec.index_size else None)
            for _ in range(num_layers)
        ]
    return kernels.new_cache(CacheShape(num_layers, spec.num_kv_heads, spec.head_size, block_size), num_blocks)
