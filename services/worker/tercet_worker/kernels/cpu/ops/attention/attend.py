"""Runs a plan's work items, each for one key and value head, and merges the states of the rows that were split."""

import math
from typing import NamedTuple

from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, operation, row_at
from tercet_worker.kernels.cpu.ops.attention.paged_cache import PagedCache, head_scales
from tercet_worker.kernels.cpu.ops.attention.plan import (
    ITEM_ROWS,
    NOT_SPLIT,
    NUM_ITEMS,
    NUM_SPLIT_ROWS,
    SEGMENT,
    Plan,
    item_rows,
    row_plan,
    segments,
    work_item,
)
from tercet_worker.kernels.cpu.ops.attention.states import SUMS, copy_state, finish_state, merge_state, weigh_scores
from tercet_worker.kernels.cpu.simd.cached import read_scale
from tercet_worker.kernels.cpu.simd.intrinsics import Floats, Ints, ceil_div, kernel
from tercet_worker.kernels.cpu.simd.target import ATTENTION_ROWS, ATTENTION_WIDTH, LANES, STRIP
from tercet_worker.kernels.cpu.simd.tiles import KEY_SPAN, key_tile, value_tile
from tercet_worker.kernels.cpu.simd.vectors import load_first, splat, store, store_first

_SCORES_STRIDE = SEGMENT + ATTENTION_WIDTH + STRIP  # a tile may start at any strip. The last avoids cache aliasing
_STRIPS = (SEGMENT + ATTENTION_WIDTH) // STRIP
# A thread's ints: where the segment's strips of keys are, those of its values, and those of the segment that is next.
_KEYS, _VALUES, _AHEAD, _BOUNDS = (index * _STRIPS for index in range(4))


class Context(NamedTuple):
    out: Rows
    cache: PagedCache
    heads: int  # query heads for each of the cache's
    scale: float
    sinks: Floats
    plan: Plan
    states: Floats  # of the rows that are split: [segments, query heads, state_floats]
    state_floats: int


def scratch_sizes(context: Context) -> tuple[int, int]:
    """Floats: a tile's scores and states, and an item's states and queries. Ints: as above, and each query's keys."""
    queries, state = ITEM_ROWS * context.heads, context.state_floats
    return ATTENTION_ROWS * (_SCORES_STRIDE + state) + queries * (
        state + context.cache.head_size
    ), _BOUNDS + 2 * queries


@operation
class Attention(NamedTuple):
    context: Context
    queries: Rows

    def num_tasks(self, step: Step) -> int:
        return self.context.plan.counts[NUM_ITEMS] * self.context.cache.num_kv_heads  # type: ignore[no-any-return]

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        """Query `q` of an item is head `q % heads` of its row `q // heads`."""
        context, plan, size = self.context, self.context.plan, self.context.cache.head_size
        index, head = divmod(task, context.cache.num_kv_heads)
        item, rows, stride = work_item(plan, index), item_rows(plan, index), context.state_floats
        count, bounds = item.num_rows * context.heads, scratch.ints + _BOUNDS
        added = scratch.floats + ATTENTION_ROWS * _SCORES_STRIDE
        states = added + ATTENTION_ROWS * stride
        queries = states + count * stride
        for query in range(count):
            row = rows[query // context.heads]
            source = row_at(self.queries, row) + (head * context.heads + query % context.heads) * size
            for i in range(0, size, LANES):
                store_first(queries + query * size + i, size - i, load_first(source + i, size - i, 0.0))
            bounds[2 * query], bounds[2 * query + 1], _ = row_plan(plan, row)

        scale, tiles = _score_scale(context, head), ceil_div(count, ATTENTION_ROWS)
        for segment in segments(item.start, item.end):
            _locate(context, step, task, segment, scratch.ints)
            first, origin = 0, segment * SEGMENT
            for tile in range(tiles):
                height, own = ceil_div(count - first, tiles - tile), bounds + 2 * first
                _attend_tile(context, queries + first * size, own, height, origin, scale, tile, tiles, added, scratch)
                for query in range(first, first + height):
                    start, state = max(bounds[2 * query], item.start), states + query * stride
                    if start < origin < bounds[2 * query + 1]:
                        merge_state(state, added + (query - first) * stride, size, scale)
                    elif origin <= start:
                        copy_state(state, added + (query - first) * stride, size)
                first += height

        segment = item.start // SEGMENT
        for query in range(count):
            row, column = rows[query // context.heads], head * context.heads + query % context.heads
            start, end, first_state = row_plan(plan, row)
            if first_state == NOT_SPLIT:
                _finish(context, row, column, states + query * stride)
            elif start < item.end and item.start < end:
                copy_state(
                    _stored(context, first_state + segment - start // SEGMENT, column), states + query * stride, size
                )


@operation
class MergeSegments(NamedTuple):
    context: Context

    def num_tasks(self, step: Step) -> int:
        return self.context.plan.counts[NUM_SPLIT_ROWS] * self.context.cache.num_kv_heads  # type: ignore[no-any-return]

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        context, size, stride = self.context, self.context.cache.head_size, self.context.state_floats
        index, head = divmod(task, context.cache.num_kv_heads)
        row, scale, column = context.plan.split_rows[index], _score_scale(context, head), head * context.heads
        start, end, first = row_plan(context.plan, row)
        states = _stored(context, first, column)
        for segment in range(1, ceil_div(end, SEGMENT) - start // SEGMENT):
            added = _stored(context, first + segment, column)
            for i in range(0, context.heads * stride, stride):
                merge_state(states + i, added + i, size, scale)
        for i in range(context.heads):
            _finish(context, row, column + i, states + i * stride)


@kernel
def _score_scale(context: Context, head: int) -> float:
    scale = read_scale(context.cache.keys, head_scales(context.cache, head)[0])
    return context.scale * scale  # type: ignore[no-any-return]


@kernel
def _stored(context: Context, index: int, query_head: int) -> Floats:
    return context.states + (index * context.cache.num_kv_heads * context.heads + query_head) * context.state_floats


@kernel
def _finish(context: Context, row: int, query_head: int, state: Floats) -> None:
    cache, head = context.cache, query_head // context.heads
    out, sink = (
        row_at(context.out, row) + query_head * cache.head_size,
        context.sinks + query_head * bool(context.sinks),
    )
    value_scale = read_scale(cache.values, head_scales(cache, head)[1])
    finish_state(out, state, cache.head_size, _score_scale(context, head), value_scale, sink)


@kernel
def _locate(context: Context, step: Step, task: int, segment: int, offsets: Ints) -> None:
    """This segment's strips, and those that the thread most likely reads next, to be prefetched meanwhile.

    The hardware cannot guess where a sequence's next block lies.
    """
    plan, heads = context.plan, context.cache.num_kv_heads
    _locate_strips(context, step, task, segment, offsets + _KEYS, offsets + _VALUES)
    if (segment + 1) * SEGMENT < work_item(plan, task // heads).end:
        segment += 1
    elif task + 1 < plan.counts[NUM_ITEMS] * heads:
        task += 1
        segment = work_item(plan, task // heads).start // SEGMENT
    _locate_strips(context, step, task, segment, offsets + _AHEAD, offsets + _AHEAD)


@kernel
def _locate_strips(context: Context, step: Step, task: int, segment: int, keys: Ints, values: Ints) -> None:
    """Strips that the item does not see may have no block, so they stand for the nearest that it does."""
    cache, origin = context.cache, segment * SEGMENT
    index, head = divmod(task, cache.num_kv_heads)
    item = work_item(context.plan, index)
    first, last = max(item.start - origin, 0) // STRIP, (min(item.end - origin, SEGMENT) - 1) // STRIP
    block, offset = divmod(origin + first * STRIP, cache.block_size)
    for strip in range(_STRIPS):
        start = step.block_ids[item.table + block] * cache.block_stride + head * cache.head_size * cache.block_size
        keys[strip] = start + offset
        values[strip] = start + offset * cache.head_size
        if first <= strip < last:
            block, offset = (block + 1, 0) if offset + STRIP == cache.block_size else (block, offset + STRIP)


@kernel
def _attend_tile(
    context: Context,
    queries: Floats,
    bounds: Ints,
    count: int,
    origin: int,
    scale: float,
    tile: int,
    tiles: int,
    states: Floats,
    scratch: Scratch,
) -> None:
    """The `states` of `count` queries over the segment at `origin`. Those that see none of it get no sound state."""
    cache, size, scores, stride = context.cache, context.cache.head_size, scratch.floats, context.state_floats
    start, end = SEGMENT, 0
    for query in range(count):
        low, high = max(bounds[2 * query] - origin, 0), min(bounds[2 * query + 1] - origin, SEGMENT)
        if low < high:
            start, end = min(start, low), max(end, high)
    if not end:
        return
    # The first few tiles each prefetch a share of the next segment, so that memory is read at an even pace.
    shares = 4 if tiles >= 4 else 2 if tiles >= 2 else 1
    share, prefetches = tile & (shares - 1), tile < shares

    aligned = start // STRIP * STRIP  # so that a token's lane is the same in every tile
    ahead, pace = cache.keys + share * (KEY_SPAN * size // shares), KEY_SPAN // shares * prefetches
    for key in range(aligned, end, ATTENTION_WIDTH):
        out, strips = scores + key, scratch.ints + key // STRIP
        own, following = strips + _KEYS, strips + _AHEAD
        key_tile(out, _SCORES_STRIDE, queries, count, size, cache.keys, own, cache.block_size, ahead, following, pace)

    for query in range(count):
        weights, state = scores + query * _SCORES_STRIDE + aligned, states + query * stride
        visible = max(min(bounds[2 * query + 1] - origin, end) - aligned, 0)
        # Tokens before the window and after this one weigh exactly nothing, which leaves the sums as decode finds them.
        for i in range(min(bounds[2 * query] - origin - aligned, visible)):
            weights[i] = -math.inf
        weigh_scores(state, weights, visible, scale)
        for i in range(ceil_div(visible, LANES) * LANES, end - aligned, LANES):
            store(weights + i, splat(0.0))

    passes, own, following = ceil_div(size, ATTENTION_WIDTH), scratch.ints + _VALUES, scratch.ints + _AHEAD
    pieces = shares * passes
    pace = ceil_div(size, pieces) * prefetches
    for index in range(passes):
        out, values = states + SUMS + index * ATTENTION_WIDTH, cache.values + index * ATTENTION_WIDTH
        piece = (share * passes + index) * ceil_div(end, STRIP)
        value_tile(
            out,
            stride,
            scores,
            _SCORES_STRIDE,
            count,
            start,
            end,
            values,
            own,
            size,
            cache.values,
            following,
            piece,
            pieces,
            pace,
        )
