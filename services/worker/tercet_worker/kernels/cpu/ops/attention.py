"""Paged attention. Prefill and decode are the same code.

A block holds one head's keys as `[head_size, block_size]` and its values as `[block_size, head_size]`. Both of
attention's products then run along the lanes, and neither needs a sum across them.
"""

import math
from typing import NamedTuple

from torch import Tensor

from tercet_worker.kernels.base import LayerCache
from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, checked, operation, row_at
from tercet_worker.kernels.cpu.simd.cached import read_scale
from tercet_worker.kernels.cpu.simd.intrinsics import Cached, Floats, Ints, ceil_div, kernel
from tercet_worker.kernels.cpu.simd.reductions import exponentiate, row_max
from tercet_worker.kernels.cpu.simd.target import ATTENTION_ROWS, ATTENTION_VECTORS, ATTENTION_WIDTH, LANES
from tercet_worker.kernels.cpu.simd.tiles import key_tile, value_tile
from tercet_worker.kernels.cpu.simd.vectors import exp, lane_max, load, load_first, splat, store, store_first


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


def scratch_sizes(head_size: int, max_length: int) -> tuple[int, int]:
    """What `Attention` needs. Floats: each tile row's total, output, query and scores. Ints: where the keys are."""
    floats = ATTENTION_ROWS * (LANES + ATTENTION_WIDTH + head_size + max_length + 2 * ATTENTION_WIDTH)
    return floats, max_length // LANES + 3 * ATTENTION_VECTORS


@operation
class Attention(NamedTuple):
    out: Rows
    queries: Rows
    cache: PagedCache
    scale: float
    window: int
    sinks: Floats
    causal: bool
    sees_ahead: bool
    num_keys: int
    first_key: int

    def num_tasks(self, step: Step) -> int:
        return ceil_div(step.num_rows, _rows_per_task(step)) * self.cache.num_kv_heads

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        """One key and value head, for a few adjacent rows."""
        height = _rows_per_task(step)
        per_head = ceil_div(step.num_rows, height)
        head, row = task // per_head, task % per_head * height
        last = min(row + height, step.num_rows)
        group = self.out.width // (self.cache.head_size * self.cache.num_kv_heads)
        positions, row_starts, sequence = step.positions, step.row_starts, 0
        horizons = step.horizons if self.sees_ahead and step.horizons else positions
        while row < last:
            while row_starts[sequence + 1] <= row:
                sequence += 1
            end = min(last, row_starts[sequence + 1])
            block_ids = step.block_ids + step.block_starts[self.cache.group * (step.num_sequences + 1) + sequence]
            least = 0 if self.causal else positions[row_starts[sequence + 1] - 1]  # every query sees this far
            length = _num_visible(self, horizons[end - 1], least)
            oldest = _oldest_visible(self, positions[row])
            # Only the window's part is in the scratch memory, since a sequence may be longer than its group's blocks.
            offsets = scratch.ints + -((oldest - oldest % self.cache.block_size) // LANES)
            _locate_keys(self.cache, offsets, block_ids, oldest, length)
            for first in range(row * group, end * group, ATTENTION_ROWS):
                count = min(ATTENTION_ROWS, end * group - first)
                _attend_tile(
                    self, positions, horizons, least, head, group, first, count, block_ids, offsets, scratch.floats
                )
            row = end


@kernel
def _rows_per_task(step: Step) -> int:
    """Neighbouring tokens of a prompt share tiles. When every sequence has one row, there is nothing to share."""
    return 1 if step.num_rows == step.num_sequences else ATTENTION_ROWS


@kernel
def _oldest_visible(op: Attention, position: int) -> int:
    if op.window:
        return max(position + 1 - op.window, 0)
    return op.first_key if position >= op.first_key else 0


@kernel
def _num_visible(op: Attention, horizon: int, least: int) -> int:
    """With those that a window has left behind."""
    count = max(horizon, least) + 1
    return min(count, op.num_keys) if op.num_keys else count


@kernel
def _locate_keys(cache: PagedCache, offsets: Ints, block_ids: Ints, oldest: int, length: int) -> None:
    """Where each vector of keys starts, from the block that holds `oldest`.

    The last is repeated for tiles, and prefetches, that run past the end.
    """
    first_block = oldest // cache.block_size
    count = first_block * cache.block_size // LANES
    for block in range(first_block, ceil_div(length, cache.block_size)):
        for offset in range(0, cache.block_size, LANES):
            if count * LANES < length:
                offsets[count] = block_ids[block] * cache.block_stride + offset
                count += 1
    for extra in range(2 * ATTENTION_VECTORS):
        offsets[count + extra] = offsets[count - 1]


@kernel
def _attend_tile(
    op: Attention,
    positions: Ints,
    horizons: Ints,
    least: int,
    head: int,
    group: int,
    first: int,
    count: int,
    block_ids: Ints,
    offsets: Ints,
    sums: Floats,
) -> None:
    """`count` queries of one sequence, from number `first`. Query `q` is head `q % group` of row `q // group`."""
    cache, size, block_size = op.cache, op.cache.head_size, op.cache.block_size
    oldest = _oldest_visible(op, positions[first // group])
    # Scores are numbered from `origin`. It is a whole number of vectors, so a token's lane is the same in every tile.
    origin = oldest // LANES * LANES
    length = _num_visible(op, horizons[(first + count - 1) // group], least) - origin
    stride = ceil_div(length, ATTENTION_WIDTH) * ATTENTION_WIDTH + LANES  # the extra vector avoids cache aliasing
    scores = sums + ATTENTION_ROWS * ATTENTION_WIDTH
    totals = scores + ATTENTION_ROWS * stride
    queries = totals + ATTENTION_ROWS * LANES
    key_scale, value_scale = head_scales(cache, head)
    scale, value_scale = op.scale * read_scale(cache.keys, key_scale), read_scale(cache.values, value_scale)

    for index in range(count):
        row, column = (first + index) // group, (head * group + (first + index) % group) * size
        query = row_at(op.queries, row) + column
        for i in range(0, size, LANES):
            store_first(queries + index * size + i, size - i, load_first(query + i, size - i, 0.0))

    keys = cache.keys + head * size * block_size
    for start in range(0, length, ATTENTION_WIDTH):
        key_tile(scores + start, stride, queries, count, size, keys, offsets + (origin + start) // LANES, block_size)

    for index in range(count):
        weights, position = scores + index * stride, positions[(first + index) // group]
        visible = _num_visible(op, horizons[(first + index) // group], least) - origin
        # Tokens before the window and after this one weigh exactly nothing, which leaves the sums as decode finds them.
        for i in range(_oldest_visible(op, position) - origin):
            weights[i] = -math.inf
        top = row_max(weights, visible)
        totals[index] = exponentiate(weights, weights, visible, top, scale)
        if op.sinks:  # where exp saturates, the sink has left the values next to no weight
            sink = op.sinks[head * group + (first + index) % group]
            totals[index] += lane_max(exp(splat(sink - top * scale)))
        for i in range(ceil_div(visible, LANES) * LANES, length, LANES):
            store(weights + i, splat(0.0))

    # Value tiles number the tokens from the start of the first block that they read.
    blocks, skipped = block_ids + oldest // block_size, oldest % block_size
    lead = origin - (oldest - skipped)
    probs, end = scores + -lead, length + lead
    for start in range(0, size, ATTENTION_WIDTH):
        values = cache.values + head * size * block_size + start
        value_tile(sums, probs, stride, count, skipped, end, values, size, blocks, cache.block_stride, block_size)
        for index in range(count):
            row, column = (first + index) // group, (head * group + (first + index) % group) * size + start
            out, total = row_at(op.out, row) + column, splat(totals[index] / value_scale)
            for i in range(0, min(ATTENTION_WIDTH, size - start), LANES):
                store_first(out + i, size - start - i, load(sums + index * ATTENTION_WIDTH + i) / total)
