"""Rotary position embedding, and the writes to the cache that follow it."""

from typing import NamedTuple

from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, num_row_tasks, operation, row_at, task_rows
from tercet_worker.kernels.cpu.ops.attention.paged_cache import PagedCache, head_scales
from tercet_worker.kernels.cpu.simd.cached import write_cached
from tercet_worker.kernels.cpu.simd.intrinsics import Floats, kernel
from tercet_worker.kernels.cpu.simd.reductions import rms_normalize
from tercet_worker.kernels.cpu.simd.target import LANES
from tercet_worker.kernels.cpu.simd.vectors import load_first, store_first


@operation
class RopeAndCache(NamedTuple):
    out: Rows  # the queries
    qkv: Rows
    rotary: Rows
    cache: PagedCache
    query_norm_weight: Floats = None
    key_norm_weight: Floats = None
    norm_eps: float = 0.0

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step) * _head_parts(self, step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        cache, size, key = self.cache, self.cache.head_size, scratch.floats
        parts = _head_parts(self, step)
        part, heads, width = task % parts, cache.num_kv_heads // parts, self.out.width // parts
        for row in task_rows(step, task // parts):
            x, angles = row_at(self.qkv, row), row_at(self.rotary, (step.rotary_rows or step.positions)[row])
            for start in range(part * width, (part + 1) * width, size):
                _rotate(self, row_at(self.out, row) + start, x + start, angles, self.query_norm_weight)
            slot = step.slots[cache.group * step.num_rows + row]
            block_id, offset = slot // cache.block_size, slot % cache.block_size
            for head in range(part * heads, (part + 1) * heads):
                block = block_id * cache.block_stride + head * size * cache.block_size
                keys, values = cache.keys + block + offset, cache.values + block + offset * size
                _rotate(self, key, x + self.out.width + head * size, angles, self.key_norm_weight)
                value = x + self.out.width + (cache.num_kv_heads + head) * size
                key_scale, value_scale = head_scales(cache, head)
                for i in range(size):
                    write_cached(keys + i * cache.block_size, key[i], key_scale)
                for i in range(size):
                    write_cached(values + i, value[i], value_scale)


@kernel
def _head_parts(op: RopeAndCache, step: Step) -> int:
    """Rows too few to share out are split by head. Their time goes to waiting for the cache's memory."""
    return op.cache.num_kv_heads if num_row_tasks(step) == 1 else 1


@kernel
def _rotate(op: RopeAndCache, out: Floats, x: Floats, angles: Floats, norm_weight: Floats) -> None:
    size, half = op.cache.head_size, op.rotary.width // 2
    if norm_weight:
        rms_normalize(out, x, norm_weight, size, op.norm_eps)
        x = out
    else:
        for i in range(op.rotary.width, size, LANES):
            store_first(out + i, size - i, load_first(x + i, size - i, 0.0))
    for i in range(0, half, LANES):
        count = half - i
        low, high = load_first(x + i, count, 0.0), load_first(x + half + i, count, 0.0)
        cos, sin = load_first(angles + i, count, 0.0), load_first(angles + half + i, count, 0.0)
        store_first(out + i, count, low * cos - high * sin)
        store_first(out + half + i, count, high * cos + low * sin)
