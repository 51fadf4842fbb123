"""Attention over latents, and what comes before and after it. A block holds `[block_size, width]`.

All heads read the same keys, so a panel of heads lies along the lanes while scores are worked out. A row's keys are
dealt to `PARTS` parts in turn, a chunk at a time. Chunks are folded into their part in order, and then the parts into
one. A step of a few rows has a task for each part, and a larger one a task for them all: the arithmetic is the same.
"""

import math
from typing import NamedTuple

from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, num_row_tasks, operation, row_at, task_rows
from tercet_worker.kernels.cpu.simd.cached import read_half, read_scale, write_cached
from tercet_worker.kernels.cpu.simd.intrinsics import (
    Address,
    Cached,
    Floats,
    Halves,
    address_of,
    ceil_div,
    halves_at,
    kernel,
)
from tercet_worker.kernels.cpu.simd.reductions import rms_normalize
from tercet_worker.kernels.cpu.simd.target import ATTENTION_ROWS, ATTENTION_WIDTH, LANES, LINEAR_ROWS, PANEL, STRIP
from tercet_worker.kernels.cpu.simd.tiles import FLOAT32, value_tile, weight_tile
from tercet_worker.kernels.cpu.simd.vectors import (
    exp,
    fma,
    from_half,
    load,
    load_first,
    maximum,
    splat,
    store,
    store_first,
)

PARTS, FEW_ROWS = 16, 8
_CHUNK = 128
SCRATCH_INTS = _CHUNK // STRIP
_BAND_ROWS = 4 * LINEAR_ROWS


class Blocks(NamedTuple):
    data: Cached
    stride: int
    block_size: int
    width: int
    group: int
    scale: float


class Turning(NamedTuple):
    table: Rows = Rows()
    interleaved: bool = False


@kernel
def rotate(out: Floats, x: Floats, turning: Turning, step: Step, row: int) -> None:
    """`out` may be `x`."""
    half, angles = turning.table.width // 2, row_at(turning.table, (step.rotary_rows or step.positions)[row])
    spacing, distance = (2, 1) if turning.interleaved else (1, half)
    for i in range(half):
        low, high, cos, sin = x[i * spacing], x[i * spacing + distance], angles[i], angles[half + i]
        out[i * spacing], out[i * spacing + distance] = low * cos - high * sin, high * cos + low * sin


@kernel
def first_block(step: Step, group: int, row: int) -> int:
    """Where the block table of the row's sequence starts in `block_ids`."""
    sequence = 0
    while step.row_starts[sequence + 1] <= row:
        sequence += 1
    return step.block_starts[group * (step.num_sequences + 1) + sequence]  # type: ignore[no-any-return]


@operation
class CacheLatents(NamedTuple):
    out: Rows  # the queries
    x: Rows
    query_weight: Floats  # null if there are none
    latent_weight: Floats
    eps: float
    turning: Turning
    cache: Blocks

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        cache, vector, size = self.cache, scratch.floats, self.cache.width - self.turning.table.width
        for row in task_rows(step, task):
            latent = row_at(self.x, row) + (self.x.width - cache.width)
            if self.query_weight:
                rms_normalize(row_at(self.out, row), row_at(self.x, row), self.query_weight, self.out.width, self.eps)
            rms_normalize(vector, latent, self.latent_weight, size, self.eps)
            rotate(vector + size, latent + size, self.turning, step, row)
            slot = step.slots[cache.group * step.num_rows + row]
            target = cache.data + (slot // cache.block_size * cache.stride + slot % cache.block_size * cache.width)
            for i in range(cache.width):
                write_cached(target + i, vector[i], cache.scale)


@operation
class MultiplyHeads(NamedTuple):
    """Whatever follows a head's inputs is rotated, and follows its outputs."""

    out: Rows
    x: Rows
    weight: Address  # [heads, panels, inputs, PANEL]
    format: int
    heads: int
    turning: Turning

    def num_tasks(self, step: Step) -> int:
        return ceil_div(step.num_rows, _BAND_ROWS) * self.heads

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        head, first, sums = task % self.heads, task // self.heads * _BAND_ROWS, scratch.floats
        end, rotary = min(first + _BAND_ROWS, step.num_rows), self.turning.table.width
        inputs, outputs = self.x.width // self.heads - rotary, self.out.width // self.heads - rotary
        x_column, out_column = head * (inputs + rotary), head * (outputs + rotary)
        row_bytes, panels = PANEL * (4 if self.format == FLOAT32 else 2), ceil_div(outputs, PANEL)
        for panel in range(panels):
            weights, left = self.weight + (head * panels + panel) * inputs * row_bytes, outputs - panel * PANEL
            for row in range(first, end, LINEAR_ROWS):
                x, rows = row_at(self.x, row) + x_column, min(LINEAR_ROWS, end - row)
                weight_tile(sums, x, self.x.stride, rows, inputs, weights, self.format, weights + 4096, row_bytes)
                for index in range(rows):
                    out = row_at(self.out, row + index) + (out_column + panel * PANEL)
                    for i in range(0, min(PANEL, left), LANES):
                        store_first(out + i, left - i, load(sums + index * PANEL + i))
        for row in range(first, end if rotary else first):
            out, x = row_at(self.out, row) + out_column, row_at(self.x, row) + x_column
            rotate(out + outputs, x + inputs, self.turning, step, row)


def state_floats(size: int) -> int:
    """A softmax's state, for a panel of heads: their top scores, their totals, and then each one's sums."""
    return PANEL * (2 + -(-size // ATTENTION_WIDTH) * ATTENTION_WIDTH)


def scratch_floats(width: int, size: int) -> int:
    """What `Attend` and `_attend_part` lay out."""
    tiles = (PANEL + LINEAR_ROWS) * width + 2 * _CHUNK * PANEL
    return 3 * state_floats(size) + tiles + _CHUNK * (width + ATTENTION_WIDTH) // 2


class Context(NamedTuple):
    """What a row attends to, and where a step of `FEW_ROWS` keeps its parts."""

    cache: Blocks
    chosen: Rows  # null if it sees every key
    heads: int
    size: int
    scale: float
    state_floats: int
    parts: Floats  # [FEW_ROWS, panels, PARTS, state_floats]


@operation
class Attend(NamedTuple):
    out: Rows
    queries: Rows
    context: Context

    def num_tasks(self, step: Step) -> int:
        return step.num_rows * ceil_div(self.context.heads, PANEL) * (PARTS if step.num_rows <= FEW_ROWS else 1)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        context, panels, width = self.context, ceil_div(self.context.heads, PANEL), self.context.cache.width
        shared = step.num_rows <= FEW_ROWS
        # A thread starts on adjacent tasks, so those are one part of every row: later parts may be empty.
        first, unit = divmod(task, step.num_rows * panels)
        row, head = unit // panels, unit % panels * PANEL
        count, used = min(PANEL, context.heads - head), _used_parts(context, step, row)
        if first >= used:
            return
        whole, part = scratch.floats, scratch.floats + context.state_floats
        panel, queries = part + context.state_floats, row_at(self.queries, row) + head * width
        for i in range(width):
            for lane in range(PANEL):
                panel[i * PANEL + lane] = queries[min(lane, count - 1) * width + i]
        for index in range(first, first + 1 if shared else used):
            state = context.parts + (unit * PARTS + index) * context.state_floats if shared else part
            _attend_part(context, step, row, count, index, state, panel, scratch)
            if not shared:
                _fold(context, whole, part, count, index == 0)
        if not shared:
            _average(context, row_at(self.out, row) + head * context.size, whole, count)


@operation
class MergeParts(NamedTuple):
    out: Rows
    context: Context

    def num_tasks(self, step: Step) -> int:
        return step.num_rows * ceil_div(self.context.heads, PANEL) if step.num_rows <= FEW_ROWS else 0

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        context, panels, whole = self.context, ceil_div(self.context.heads, PANEL), scratch.floats
        row, head = task // panels, task % panels * PANEL
        count = min(PANEL, context.heads - head)
        for index in range(_used_parts(context, step, row)):
            _fold(context, whole, context.parts + (task * PARTS + index) * context.state_floats, count, index == 0)
        _average(context, row_at(self.out, row) + head * context.size, whole, count)


@kernel
def _num_keys(context: Context, step: Step, row: int) -> int:
    length: int = step.positions[row] + 1
    return min(length, context.chosen.width) if context.chosen.data else length


@kernel
def _score_scale(context: Context) -> float:
    return context.scale * read_scale(context.cache.data, context.cache.scale)  # type: ignore[no-any-return]


@kernel
def _used_parts(context: Context, step: Step, row: int) -> int:
    return min(ceil_div(_num_keys(context, step, row), _CHUNK), PARTS)


@kernel
def _attend_part(
    context: Context, step: Step, row: int, heads: int, part: int, state: Floats, panel: Floats, scratch: Scratch
) -> None:
    """`panel` is `[width, PANEL]`, the queries of so many `heads`. The memory after it is free."""
    cache, width, length = context.cache, context.cache.width, _num_keys(context, step, row)
    table, padded = step.block_ids + first_block(step, cache.group, row), context.state_floats // PANEL - 2
    chunk = panel + width * PANEL
    scores = chunk + context.state_floats
    weights = scores + _CHUNK * PANEL
    keys = weights + _CHUNK * PANEL
    values, strips = halves_at(address_of(keys + LINEAR_ROWS * width)), scratch.ints
    for index in range(SCRATCH_INTS):
        strips[index] = index * STRIP * width
    for start in range(part * _CHUNK, length, PARTS * _CHUNK):
        count = min(_CHUNK, length - start)
        for first in range(0, count, LINEAR_ROWS):
            rows = min(LINEAR_ROWS, count - first)
            for index in range(rows):
                place = start + first + index
                place = int(row_at(context.chosen, row)[place]) if context.chosen.data else place
                offset = table[place // cache.block_size] * cache.stride + place % cache.block_size * width
                _copy(values + (first + index) * width, keys + index * width, cache.data + offset, width)
            address = address_of(panel)
            weight_tile(scores + first * PANEL, keys, width, rows, width, address, FLOAT32, address, 0)
        _exponentiate(chunk, scores, count, _score_scale(context))
        for head in range(heads):
            for index in range(count):
                weights[head * _CHUNK + index] = scores[index * PANEL + head]
        for column in range(0, padded, ATTENTION_WIDTH):
            for head in range(0, heads, ATTENTION_ROWS):
                rows, own = min(ATTENTION_ROWS, heads - head), weights + head * _CHUNK
                out = chunk + (2 * PANEL + head * padded + column)
                value_tile(
                    out, padded, own, _CHUNK, rows, 0, count, values + column, strips, width, values, strips, 0, 1, 0
                )
        _fold(context, state, chunk, heads, start == part * _CHUNK)


@kernel
def _copy(halves: Halves, floats: Floats, source: Cached, width: int) -> None:
    for i in range(width):
        half = read_half(source + i)
        halves[i], floats[i] = half, from_half(half)


@kernel
def _exponentiate(state: Floats, scores: Floats, count: int, scale: float) -> None:
    """In place, with a head in each lane. The top scores and the totals go to `state`."""
    for lane in range(0, PANEL, LANES):
        top, total = splat(-math.inf), splat(0.0)
        for i in range(lane, count * PANEL, PANEL):
            top = maximum(load(scores + i), top)
        for i in range(lane, count * PANEL, PANEL):
            weights = exp((load(scores + i) - top) * splat(scale))
            store(scores + i, weights)
            total = total + weights
        store(state + lane, top)
        store(state + PANEL + lane, total)


@kernel
def _fold(context: Context, state: Floats, added: Floats, heads: int, first: bool) -> None:
    """`added` is spoilt. The `first` one is only copied."""
    padded = context.state_floats // PANEL - 2
    if first:
        for i in range(0, 2 * PANEL + heads * padded, LANES):
            store(state + i, load(added + i))
        return
    for lane in range(0, PANEL, LANES):
        top, scale = maximum(load(added + lane), load(state + lane)), splat(_score_scale(context))
        old, new = exp((load(state + lane) - top) * scale), exp((load(added + lane) - top) * scale)
        store(state + lane, top)
        store(state + PANEL + lane, fma(load(state + PANEL + lane), old, load(added + PANEL + lane) * new))
        store(added + lane, old)
        store(added + PANEL + lane, new)
    for head in range(heads):
        old, new, start = splat(added[head]), splat(added[PANEL + head]), 2 * PANEL + head * padded
        for i in range(start, start + context.size, LANES):
            store(state + i, fma(load(state + i), old, load(added + i) * new))


@kernel
def _average(context: Context, out: Floats, state: Floats, heads: int) -> None:
    size, padded = context.size, context.state_floats // PANEL - 2
    scale = read_scale(context.cache.data, context.cache.scale)
    for head in range(heads):
        sums, total = state + (2 * PANEL + head * padded), splat(state[PANEL + head] / scale)
        for i in range(0, size, LANES):
            store_first(out + head * size + i, size - i, load_first(sums + i, size - i, 0.0) / total)
