"""Rotary embedding, cache writes and paged attention. Prefill and decode are the same code.

A block holds one head's float16 keys as `[head_size, block_size]` and its values as `[block_size, head_size]`. Both of
attention's products then run along the lanes, and neither needs a sum across them.
"""

import math

from tercet_worker.kernels.cpu.native import Floats, Ints, Record, ceil_div, floats_at, halves_at, ints_at, kernel
from tercet_worker.kernels.cpu.rowwise import exponentiate, highest, normalize
from tercet_worker.kernels.cpu.target import ATTENTION_ROWS, ATTENTION_VECTORS, ATTENTION_WIDTH, LANES
from tercet_worker.kernels.cpu.tiles import key_tile, value_tile
from tercet_worker.kernels.cpu.vectors import exp, lane_max, load, load_first, splat, store, store_first, to_half


def scratch_floats(head_size: int, max_length: int) -> int:
    """What `attend` needs: for each row of a tile its total, its output, its query and its scores."""
    return ATTENTION_ROWS * (LANES + ATTENTION_WIDTH + head_size + max_length + 2 * ATTENTION_WIDTH)


def scratch_ints(max_length: int) -> int:
    return max_length // LANES + 3 * ATTENTION_VECTORS


@kernel
def rotate_and_cache(op: Record, step: Record, row: int, rotated: Floats) -> None:
    size = op.head_size
    x, queries = floats_at(op.x) + row * op.x_stride, floats_at(op.out) + row * op.out_stride
    angles = floats_at(op.rotary) + ints_at(step.rotary_rows or step.positions)[row] * op.rotary_stride
    for start in range(0, op.out_width, size):
        _rotate(op, queries + start, x + start, angles, op.weight)
    slot = ints_at(step.slots)[row]
    offset = slot % op.block_size
    for head in range(op.num_kv_heads):
        block = slot // op.block_size * op.block_stride + head * size * op.block_size
        keys, values = halves_at(op.keys) + block + offset, halves_at(op.values) + block + offset * size
        _rotate(op, rotated, x + op.out_width + head * size, angles, op.key_weight)
        value = x + op.out_width + (op.num_kv_heads + head) * size
        for i in range(size):
            keys[i * op.block_size] = to_half(rotated[i])
        for i in range(size):
            values[i] = to_half(value[i])


@kernel
def _rotate(op: Record, out: Floats, x: Floats, angles: Floats, norm_weight: int) -> None:
    size, half = op.head_size, op.rotary_width // 2
    if norm_weight:
        normalize(out, x, floats_at(norm_weight), size, op.scalar)
        x = out
    else:
        for i in range(op.rotary_width, size, LANES):
            store_first(out + i, size - i, load_first(x + i, size - i, 0.0))
    for i in range(0, half, LANES):
        count = half - i
        low, high = load_first(x + i, count, 0.0), load_first(x + half + i, count, 0.0)
        cos, sin = load_first(angles + i, count, 0.0), load_first(angles + half + i, count, 0.0)
        store_first(out + i, count, low * cos - high * sin)
        store_first(out + half + i, count, high * cos + low * sin)


@kernel
def _task_rows(step: Record) -> int:
    """Neighbouring tokens of a prompt share tiles. When every sequence has one row, there is nothing to share."""
    return 1 if step.rows == step.sequences else ATTENTION_ROWS


@kernel
def count_attention_tasks(op: Record, step: Record) -> int:
    return ceil_div(step.rows, _task_rows(step)) * op.num_kv_heads  # type: ignore[no-any-return]


@kernel
def attend(op: Record, step: Record, task: int, scratch: Floats, offsets: Ints) -> None:
    """One key and value head, for a few adjacent rows."""
    task_rows = _task_rows(step)
    per_head = ceil_div(step.rows, task_rows)
    head, row = task // per_head, task % per_head * task_rows
    last = min(row + task_rows, step.rows)
    group = op.out_width // (op.head_size * op.num_kv_heads)
    positions, row_starts, sequence = ints_at(step.positions), ints_at(step.row_starts), 0
    while row < last:
        while row_starts[sequence + 1] <= row:
            sequence += 1
        end = min(last, row_starts[sequence + 1])
        block_ids = ints_at(step.block_ids) + ints_at(step.block_starts)[sequence]
        horizon = positions[row_starts[sequence + 1] - 1] if op.looks_ahead else 0  # every query sees at least this far
        _locate_keys(op, offsets, block_ids, _oldest_visible(op, positions[row]), max(positions[end - 1], horizon) + 1)
        for first in range(row * group, end * group, ATTENTION_ROWS):
            count = min(ATTENTION_ROWS, end * group - first)
            _attend_tile(op, positions, horizon, head, group, first, count, block_ids, offsets, scratch)
        row = end


@kernel
def _oldest_visible(op: Record, position: int) -> int:
    return max(position + 1 - op.window, 0) if op.window else 0


@kernel
def _locate_keys(op: Record, offsets: Ints, block_ids: Ints, oldest: int, length: int) -> None:
    """Where each vector of keys starts, from the block that holds `oldest`.

    The last is repeated for tiles, and prefetches, that run past the end.
    """
    first_block = oldest // op.block_size
    count = first_block * op.block_size // LANES
    for block in range(first_block, ceil_div(length, op.block_size)):
        for offset in range(0, op.block_size, LANES):
            if count * LANES < length:
                offsets[count] = block_ids[block] * op.block_stride + offset
                count += 1
    for extra in range(2 * ATTENTION_VECTORS):
        offsets[count + extra] = offsets[count - 1]


@kernel
def _attend_tile(
    op: Record,
    positions: Ints,
    horizon: int,
    head: int,
    group: int,
    first: int,
    count: int,
    block_ids: Ints,
    offsets: Ints,
    mixed: Floats,
) -> None:
    """`count` queries of one sequence, from number `first`. Query `q` is head `q % group` of row `q // group`."""
    size = op.head_size
    oldest = _oldest_visible(op, positions[first // group])
    # Scores are numbered from `origin`. It is a whole number of vectors, so a token's lane is the same in every tile.
    origin = oldest // LANES * LANES
    length = max(positions[(first + count - 1) // group], horizon) + 1 - origin
    stride = ceil_div(length, ATTENTION_WIDTH) * ATTENTION_WIDTH + LANES  # the extra vector avoids cache aliasing
    scores = mixed + ATTENTION_ROWS * ATTENTION_WIDTH
    totals = scores + ATTENTION_ROWS * stride
    queries = totals + ATTENTION_ROWS * LANES

    for index in range(count):
        row, column = (first + index) // group, (head * group + (first + index) % group) * size
        query = floats_at(op.x) + row * op.x_stride + column
        for i in range(0, size, LANES):
            store_first(queries + index * size + i, size - i, load_first(query + i, size - i, 0.0))

    keys = halves_at(op.keys) + head * size * op.block_size
    for start in range(0, length, ATTENTION_WIDTH):
        key_tile(scores + start, stride, queries, count, size, keys, offsets + (origin + start) // LANES, op.block_size)

    for index in range(count):
        weights, position = scores + index * stride, positions[(first + index) // group]
        visible = max(position, horizon) + 1 - origin
        # Tokens before the window and after this one weigh exactly nothing, which leaves the sums as decode finds them.
        for i in range(_oldest_visible(op, position) - origin):
            weights[i] = -math.inf
        top = highest(weights, visible)
        totals[index] = exponentiate(weights, weights, visible, top, op.scalar)
        if op.weight:  # where exp saturates, the sink has left the values no share to speak of
            sink = floats_at(op.weight)[head * group + (first + index) % group]
            totals[index] += lane_max(exp(splat(sink - top * op.scalar)))
        for i in range(ceil_div(visible, LANES) * LANES, length, LANES):
            store(weights + i, splat(0.0))

    # Value tiles number the tokens from the start of the first block that they read.
    blocks, skipped = block_ids + oldest // op.block_size, oldest % op.block_size
    lead = origin - (oldest - skipped)
    shares, end = scores + -lead, length + lead
    for start in range(0, size, ATTENTION_WIDTH):
        values = halves_at(op.values) + head * size * op.block_size + start
        value_tile(mixed, shares, stride, count, skipped, end, values, size, blocks, op.block_stride, op.block_size)
        for index in range(count):
            row, column = (first + index) // group, (head * group + (first + index) % group) * size + start
            out, total = floats_at(op.out) + row * op.out_stride + column, splat(totals[index])
            for i in range(0, min(ATTENTION_WIDTH, size - start), LANES):
                store_first(out + i, size - start - i, load(mixed + index * ATTENTION_WIDTH + i) / total)
