"""Runs a plan's work items, each for one key and value head, and merges the states of the rows that were split."""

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
from tercet_worker.kernels.cpu.ops.attention.segment import (
    OFFSETS_INTS,
    SCORES_FLOATS,
    WIDENED_FLOATS,
    Place,
    Tile,
    attend_tile,
    open_segment,
)
from tercet_worker.kernels.cpu.ops.attention.states import copy_state, finish_state, merge_state
from tercet_worker.kernels.cpu.simd.cached import read_scale
from tercet_worker.kernels.cpu.simd.intrinsics import Floats, address_of, ceil_div, halves_at, kernel
from tercet_worker.kernels.cpu.simd.target import ATTENTION_ROWS, LANES
from tercet_worker.kernels.cpu.simd.vectors import load_first, store_first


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
    """What `Attention` lays out."""
    queries, state, size = ITEM_ROWS * context.heads, context.state_floats, context.cache.head_size
    floats = SCORES_FLOATS + WIDENED_FLOATS * size + (ATTENTION_ROWS + queries) * state + queries * size
    return floats, OFFSETS_INTS + 2 * queries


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
        count, bounds = item.num_rows * context.heads, scratch.ints + OFFSETS_INTS
        scores, widened = scratch.floats, scratch.floats + SCORES_FLOATS
        added = widened + WIDENED_FLOATS * size
        states = added + ATTENTION_ROWS * stride
        queries = states + count * stride
        for query in range(count):
            row = rows[query // context.heads]
            source = row_at(self.queries, row) + (head * context.heads + query % context.heads) * size
            for i in range(0, size, LANES):
                store_first(queries + query * size + i, size - i, load_first(source + i, size - i, 0.0))
            bounds[2 * query], bounds[2 * query + 1], _ = row_plan(plan, row)

        scale, tiles = _score_scale(context, head), ceil_div(count, ATTENTION_ROWS)
        for number in segments(item.start, item.end):
            place, following = _place(context, step, task, number), _next_place(context, step, task, number)
            segment = open_segment(context.cache, place, following, scratch.ints, halves_at(address_of(widened)))
            first = 0
            for turn in range(tiles):
                height = ceil_div(count - first, tiles - turn)
                tile = Tile(queries + first * size, bounds + 2 * first, height, turn, tiles)
                attend_tile(added, stride, context.cache, segment, tile, scale, scores)
                for query in range(first, first + height):
                    state, own = states + query * stride, added + (query - first) * stride
                    if max(bounds[2 * query], item.start) >= segment.origin:
                        copy_state(state, own, size)
                    elif bounds[2 * query + 1] > segment.origin:
                        merge_state(state, own, size, scale)
                first += height

        for query in range(count):
            row, column = rows[query // context.heads], head * context.heads + query % context.heads
            (start, end, first_state), state = row_plan(plan, row), states + query * stride
            if first_state == NOT_SPLIT:
                _finish(context, row, column, state)
            elif start < item.end and item.start < end:
                copy_state(
                    _stored(context, first_state + item.start // SEGMENT - start // SEGMENT, column), state, size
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
    out = row_at(context.out, row) + query_head * cache.head_size
    sink = context.sinks + query_head if context.sinks else context.sinks
    value_scale = read_scale(cache.values, head_scales(cache, head)[1])
    finish_state(out, state, cache.head_size, _score_scale(context, head), value_scale, sink)


@kernel
def _place(context: Context, step: Step, task: int, segment: int) -> Place:
    index, head = divmod(task, context.cache.num_kv_heads)
    item = work_item(context.plan, index)
    start, end = max(item.start, segment * SEGMENT), min(item.end, (segment + 1) * SEGMENT)
    return Place(step.block_ids + item.table, head, start, end)


@kernel
def _next_place(context: Context, step: Step, task: int, segment: int) -> Place:
    """What this thread most likely reads next."""
    plan, heads = context.plan, context.cache.num_kv_heads
    if (segment + 1) * SEGMENT < work_item(plan, task // heads).end:
        segment += 1
    elif task + 1 < plan.counts[NUM_ITEMS] * heads:
        task += 1
        segment = work_item(plan, task // heads).start // SEGMENT
    return _place(context, step, task, segment)
