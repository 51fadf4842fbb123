"""One layer's keys and values, as kernels see them.

A block holds one head's keys as `[head_size, block_size]` and its values as `[block_size, head_size]`. Both of
attention's products then run along the lanes, and neither needs a sum across them.
"""

from typing import NamedTuple

from torch import Tensor

from tercet_worker.kernels.base import LayerCache
from tercet_worker.kernels.cpu.operation import Rows, checked, row_at
from tercet_worker.kernels.cpu.simd.intrinsics import Cached, kernel


class PagedCache(NamedTuple):
    keys: Cached
    values: Cached
    block_stride: int
    block_size: int
    num_kv_heads: int
    head_size: int
    group: int
    scales: Rows  # of each head's keys, and of its values. Null means 1

    @classmethod
    def of(cls, cache: LayerCache, scales: Tensor | None) -> "PagedCache":
        keys, shape = cache.keys, cache.shape
        sizes = shape.block_size, shape.num_kv_heads, shape.head_size
        own = Rows() if scales is None else Rows.of(checked(scales, 2, shape.num_kv_heads))
        return cls(keys, cache.values, keys.stride(0), *sizes, cache.group, own)


@kernel
def head_scales(cache: PagedCache, head: int) -> tuple[float, float]:
    if cache.scales.data:
        return row_at(cache.scales, 0)[head], row_at(cache.scales, 1)[head]
    return 1.0, 1.0
