"""The cache's memory, laid out by the back end from a model's specs."""

from collections import Counter
from collections.abc import Sequence

from tercet_worker.kernels.base import CacheShape, Kernels, LayerCache
from tercet_worker.kv_cache.spec import KVCacheSpec


def bytes_per_block(kernels: Kernels, specs: Sequence[KVCacheSpec], block_size: int) -> int:
    """What one block id stands for, over all layers."""
    return sum(spec.values_per_block(block_size) for spec in specs) * kernels.cache_dtype.itemsize


def allocate_kv_cache(
    kernels: Kernels, specs: Sequence[KVCacheSpec], block_size: int, num_blocks: int
) -> list[LayerCache]:
    """One cache for each layer, in the order of `specs`. The layers of a group share one allocation."""
    groups = {
        spec: iter(kernels.new_cache(CacheShape(num_layers, spec.num_kv_heads, spec.head_size, block_size), num_blocks))
        for spec, num_layers in Counter(specs).items()
    }
    return [next(groups[spec]) for spec in specs]
