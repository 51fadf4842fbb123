"""Paged attention. A block is `[slots, kv_heads, head_size]`, and scores are kept in units of log 2.

A program takes one key and value head for a tile of queries: a few tokens of one sequence, times the query heads that
share that head. A token gets the same bits from any tile, in prefill or decode:

- Keys come in tiles that start at multiples of their size. One that a query cannot see leaves its sums as they were.
- Every sum is a tensor core's, whose order does not depend on how the warps share a tile.
- Tiles form segments at fixed positions. Each segment is summed from zero, and they are merged in order. A decode step
  with too few sequences to fill the card spreads its segments over programs, and `merge_segments` merges them.
"""

import triton
import triton.language as tl

from tercet_worker.kernels.triton import kv_cache
from tercet_worker.kernels.triton.numerics import dot
from tercet_worker.kernels.triton.overlap import wait_for_inputs

NO_WINDOW = 2**30
_LOG2_E = tl.constexpr(1.4426950408889634)
_INITIAL_MAX = tl.constexpr(-1e30)
"""The top score before any has been seen. It is finite, so that the difference of two is never NaN."""
_SHORTEST = tl.constexpr(7)
"""The first sixteen segments have `2 ** _SHORTEST` keys. From there on, each doubling of the length adds eight."""


def window_shift(window: int) -> int:
    """With a window, all segments have `2 ** shift` keys. 0 stands for no window."""
    return max(int(_SHORTEST.value), (window - 1).bit_length() - 4) if window < NO_WINDOW else 0


def max_segments(length: int, window: int) -> int:
    """That one query can see."""
    return 17 if window < NO_WINDOW else 16 + 8 * max(0, length.bit_length() - 4 - int(_SHORTEST.value))


@triton.jit
def _segment(position: tl.tensor, WINDOW_SHIFT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Its number and its size."""
    position = tl.cast(position, tl.int32)
    if WINDOW_SHIFT > 0:
        level = position * 0
        shift = level + WINDOW_SHIFT
    else:
        log2 = ((position >> _SHORTEST).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        level = tl.maximum(log2 - 3, 0)
        shift = level + _SHORTEST
    return 8 * level + (position >> shift), tl.full([], 1, tl.int32) << shift


@triton.jit
def _next_edge(position: tl.tensor, WINDOW_SHIFT: tl.constexpr) -> tl.tensor:
    _, size = _segment(position, WINDOW_SHIFT)
    return (position + size - 1) & -size


@triton.jit
def _no_keys(sinks: tl.tensor, heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The top score and the total weight to merge the first segment into."""
    top, total = tl.full(heads.shape, _INITIAL_MAX, tl.float32), tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        top, total = tl.maximum(tl.load(sinks + heads) * _LOG2_E, top), total + 1.0
    return top, total


@triton.jit
def _merge(merged: tl.tuple, top: tl.tensor, total: tl.tensor, acc: tl.tensor) -> tl.tuple:
    new_top = tl.maximum(merged[0], top)
    old, new = tl.exp2(merged[0] - new_top), tl.exp2(top - new_top)
    return new_top, tl.fma(total, new, merged[1] * old), tl.fma(acc, new[:, None], merged[2] * old[:, None])


@triton.jit
def _normalized(merged: tl.tuple, cache_scales: tl.tensor, kv_head: tl.tensor, KV_HEADS: tl.constexpr) -> tl.tensor:
    factor = 1.0 / tl.where(merged[1] > 0, merged[1], 1.0)
    if cache_scales is not None:
        factor *= tl.load(cache_scales + KV_HEADS + kv_head)
    return merged[2] * factor[:, None]


@triton.jit
def _oldest(position: tl.tensor, window: int, FIRST_KEY: tl.constexpr) -> tl.tensor:
    return tl.maximum(position + 1 - window, tl.where(position >= FIRST_KEY, FIRST_KEY, 0))


@triton.jit(
    do_not_specialize=[
        *("positions", "horizons", "row_starts", "block_starts", "block_ids"),
        *("first_sequence", "window", "segments"),
    ]
)
def paged_attention(
    out: tl.tensor, masses: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, sinks: tl.tensor,
    positions: tl.tensor, horizons: tl.tensor, row_starts: tl.tensor, block_starts: tl.tensor, block_ids: tl.tensor,
    cache_scales: tl.tensor, scale: float, first_sequence: int, window: int, block_stride: int, segments: int,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, CAUSAL: tl.constexpr,
    WINDOW_SHIFT: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    FIRST_KEY: tl.constexpr, SEGMENTED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """With `masses`, nothing is merged: `out` is `[rows, heads, segments, size]`, and `masses` has two for each.

    If it is not `SEGMENTED`, it keeps one set of sums, which saves registers and gives other bits."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TOKENS: tl.constexpr = BLOCK_QUERIES // GROUP
    wait_for_inputs(OVERLAP)
    kv_head, sequence = tl.program_id(0) % KV_HEADS, first_sequence + tl.program_id(0) // KV_HEADS
    table = block_ids + tl.load(block_starts + sequence)
    if masses is None:  # a prompt's last tiles have the most keys, so they start first
        first_row = tl.load(row_starts + sequence) + (tl.num_programs(1) - 1 - tl.program_id(1)) * TOKENS
        end_row = tl.load(row_starts + sequence + 1)
        if first_row >= end_row:
            return
    else:  # decodes come first
        first_row = sequence.to(tl.int64)
        end_row = first_row + 1

    lanes, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_SIZE)
    tokens, heads = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    count = tl.minimum(end_row - first_row, TOKENS).to(tl.int32)
    out_rows, in_head = (first_row + tokens) * HEADS + heads, (dims < SIZE)[None, :]
    live = (tokens < count)[:, None] & in_head
    query = tl.load(queries + out_rows[:, None] * SIZE + dims[None, :], live, 0.0)

    first_position = tl.load(positions + first_row).to(tl.int32)
    own, length = (first_position + tokens)[:, None], first_position + count
    if not CAUSAL:  # every query sees what the last one does
        length = tl.load(positions + end_row - 1).to(tl.int32) + 1
        own = length - 1
    if horizons is not None:
        last_seen = tl.load(horizons + first_row + tokens, tokens < count, 0).to(tl.int32)[:, None]
        length = tl.load(horizons + first_row + count - 1).to(tl.int32) + 1
    lowest = _oldest(first_position, window, FIRST_KEY)
    begin, end = lowest // BLOCK_KEYS * BLOCK_KEYS, length
    first_segment, _ = _segment(lowest, WINDOW_SHIFT)
    if masses is not None:  # the segments that start in this program's share of the keys
        share = tl.cdiv(length - begin, tl.num_programs(1))
        mine = begin + tl.program_id(1) * share
        end = tl.minimum(_next_edge(mine + share, WINDOW_SHIFT), length)
        begin = tl.where(tl.program_id(1) == 0, begin, _next_edge(mine, WINDOW_SHIFT))

    top, totals = tl.full([BLOCK_QUERIES], _INITIAL_MAX, tl.float32), tl.zeros([BLOCK_QUERIES, 16], tl.float32)
    acc, ones = tl.zeros([BLOCK_QUERIES, BLOCK_SIZE], tl.float32), tl.full([BLOCK_KEYS, 16], 1.0, tl.float32)
    merged_top, merged_total = _no_keys(sinks, heads)
    merged_acc, scale = acc, scale * _LOG2_E
    if cache_scales is not None:
        scale = tl.load(cache_scales + kv_head) * scale
    for start in range(begin, end, BLOCK_KEYS):
        key_positions = start + tl.arange(0, BLOCK_KEYS)
        written = (key_positions >= lowest) & (key_positions < length)
        blocks = tl.load(table + key_positions // PAGE, written, 0)
        offsets = (blocks * block_stride + (key_positions % PAGE * KV_HEADS + kv_head) * SIZE)[:, None] + dims[None, :]
        key = kv_cache.read(keys + offsets, written[:, None] & in_head, query.dtype)
        value = kv_cache.read(values + offsets, written[:, None] & in_head, query.dtype)
        scores = dot(query, tl.trans(key), tl.zeros([BLOCK_QUERIES, BLOCK_KEYS], tl.float32))
        if horizons is not None:
            seen = (key_positions[None, :] <= last_seen) & (key_positions[None, :] > own - window)
            scores = tl.where(seen, scores, -float("inf"))
        elif FIRST_KEY > 0:
            seen = (key_positions[None, :] <= own) & (key_positions[None, :] >= _oldest(own, window, FIRST_KEY))
            scores = tl.where(seen, scores, -float("inf"))
        elif (start + BLOCK_KEYS > first_position + 1) | (start < length - window):  # else every query sees every key
            distance = (own - key_positions[None, :]).to(tl.uint32)  # a later key wraps around to a huge distance
            scores = tl.where(distance < tl.cast(window, tl.uint32), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -new_top[:, None])).to(value.dtype)
        top, rescale = new_top, tl.exp2(top - new_top)[:, None]
        totals = dot(weights, ones.to(value.dtype), totals * rescale)
        acc = dot(weights, value, acc * rescale)

        segment, size = _segment(start, WINDOW_SHIFT)
        if SEGMENTED and (((start + BLOCK_KEYS) & (size - 1)) == 0) | (start + BLOCK_KEYS >= end):
            total = tl.max(totals, 1)  # its columns are equal
            if masses is None:
                merged_top, merged_total, merged_acc = _merge((merged_top, merged_total, merged_acc), top, total, acc)
            else:
                places = out_rows * segments + (segment - first_segment)
                tl.store(out + places[:, None] * SIZE + dims[None, :], acc, live)
                tl.store(masses + 2 * places, top, tokens < count)
                tl.store(masses + 2 * places + 1, total, tokens < count)
            top, totals, acc = tl.full(top.shape, _INITIAL_MAX, tl.float32), tl.zeros_like(totals), tl.zeros_like(acc)

    if not SEGMENTED:
        merged_top, merged_total, merged_acc = _merge(
            (merged_top, merged_total, merged_acc), top, tl.max(totals, 1), acc
        )
    if masses is None:
        result = _normalized((merged_top, merged_total, merged_acc), cache_scales, kv_head, KV_HEADS)
        tl.store(out + out_rows[:, None] * SIZE + dims[None, :], result, live)


@triton.jit(do_not_specialize=["positions", "window", "segments"])
def merge_segments(
    out: tl.tensor, parts: tl.tensor, masses: tl.tensor, sinks: tl.tensor, positions: tl.tensor,
    cache_scales: tl.tensor, window: int, segments: int,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, WINDOW_SHIFT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, FIRST_KEY: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one row."""
    wait_for_inputs(OVERLAP)
    head, dims = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.arange(0, BLOCK_SIZE)[None, :]
    position = tl.load(positions + tl.program_id(0) // HEADS).to(tl.int32)
    first, _ = _segment(_oldest(position, window, FIRST_KEY), WINDOW_SHIFT)
    last, _ = _segment(position, WINDOW_SHIFT)
    merged_top, merged_total = _no_keys(sinks, head % HEADS)
    merged_acc = tl.zeros([1, BLOCK_SIZE], tl.float32)
    for start in range(0, last - first + 1, 8):
        for offset in tl.static_range(8):  # so that no load waits for another
            place, used = head * segments + start + offset, start + offset <= last - first
            top, total = tl.load(masses + 2 * place, used, _INITIAL_MAX), tl.load(masses + 2 * place + 1, used, 0.0)
            acc = tl.load(parts + place[:, None] * SIZE + dims, used & (dims < SIZE), 0.0)
            merged_top, merged_total, merged_acc = _merge((merged_top, merged_total, merged_acc), top, total, acc)
    kv_head = tl.program_id(0) % HEADS // (HEADS // KV_HEADS)
    result = _normalized((merged_top, merged_total, merged_acc), cache_scales, kv_head, KV_HEADS)
    tl.store(out + head[:, None] * SIZE + dims, result, dims < SIZE)
