"""Paged attention. The cache is `[slots, kv_heads, head_size]`, and scores are kept in units of log 2.

A program takes one key and value head for a tile of queries: a few tokens of one sequence, times the query heads that
share that head. A decode step has too few such tiles to fill a GPU, so it also splits the keys, for `merge_splits`.

Tiles of keys start at multiples of their size, and one that a query cannot see leaves its sums exactly as they were. So
without splits, and with one shape of tile, a token gets the same bits from prefill as from decode.
"""

import triton
import triton.language as tl

from tercet_worker.kernels.triton.numerics import dot

_LOG2_E = tl.constexpr(1.4426950408889634)
_INITIAL_MAX = tl.constexpr(-1e30)
"""The top score before any has been seen. It is finite, so that the difference of two is never NaN."""


@triton.jit(
    do_not_specialize=["positions", "row_starts", "block_starts", "block_ids", "first_sequence", "window", "splits"]
)
def paged_attention(
    out: tl.tensor, parts: tl.tensor, part_lse: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    sinks: tl.tensor, positions: tl.tensor, row_starts: tl.tensor, block_starts: tl.tensor, block_ids: tl.tensor,
    scale: float, first_sequence: int, window: int, splits: int,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, SINKS: tl.constexpr,
    SPLIT: tl.constexpr, CAUSAL: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TOKENS: tl.constexpr = BLOCK_QUERIES // GROUP
    kv_head, sequence = tl.program_id(0) % KV_HEADS, first_sequence + tl.program_id(0) // KV_HEADS
    first_row, end_row = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    if not SPLIT:  # a prompt's last tiles have the most keys, so they start first
        first_row += (tl.num_programs(1) - 1 - tl.program_id(1)) * TOKENS
    if first_row >= end_row:
        return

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
    begin, end = tl.maximum(first_position + 1 - window, 0) // BLOCK_KEYS * BLOCK_KEYS, length
    if SPLIT:
        split_len = tl.cdiv(length - begin, splits * BLOCK_KEYS) * BLOCK_KEYS
        begin += tl.program_id(1) * split_len
        end = tl.minimum(begin + split_len, length)

    top, total = tl.full([BLOCK_QUERIES], _INITIAL_MAX, tl.float32), tl.zeros([BLOCK_QUERIES], tl.float32)
    if SINKS:  # noqa: SIM102 (this condition is settled at compile time, and the next is not)
        if not SPLIT or tl.program_id(1) == 0:
            top, total = tl.maximum(tl.load(sinks + heads) * _LOG2_E, _INITIAL_MAX), total + 1.0
    acc = tl.zeros([BLOCK_QUERIES, BLOCK_SIZE], tl.float32)
    table = block_ids + tl.load(block_starts + sequence)
    for start in range(begin, end, BLOCK_KEYS):
        key_positions = start + tl.arange(0, BLOCK_KEYS)
        slots = tl.load(table + key_positions // PAGE, key_positions < length, 0) * PAGE + key_positions % PAGE
        offsets = (slots[:, None] * KV_HEADS + kv_head) * SIZE + dims[None, :]
        written = (key_positions < length)[:, None] & in_head
        key, value = tl.load(keys + offsets, written, 0.0), tl.load(values + offsets, written, 0.0)
        scores = dot(query, tl.trans(key), tl.zeros([BLOCK_QUERIES, BLOCK_KEYS], tl.float32)) * (scale * _LOG2_E)
        distance = (own - key_positions[None, :]).to(tl.uint32)  # a later key wraps around to a huge distance
        scores = tl.where(distance < tl.cast(window, tl.uint32), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * rescale + tl.sum(weights, 1)
        acc = dot(weights.to(value.dtype), value, acc * rescale[:, None])

    acc /= tl.where(total > 0, total, 1.0)[:, None]
    if SPLIT:
        out_rows = out_rows * splits + tl.program_id(1)
        tl.store(parts + out_rows[:, None] * SIZE + dims[None, :], acc, live)
        tl.store(part_lse + out_rows, top + tl.log2(tl.maximum(total, 1e-30)), tokens < count)
    else:
        tl.store(out + out_rows[:, None] * SIZE + dims[None, :], acc, live)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    out: tl.tensor, parts: tl.tensor, part_lse: tl.tensor, splits: int,
    SIZE: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one row: its splits, each weighted by its mass in the softmax."""
    head, indices, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_SIZE)
    out_rows, used = head * splits + indices, indices < splits
    lse = tl.load(part_lse + out_rows, used, -float("inf"))
    weights = tl.exp2(lse - tl.max(lse))
    acc = tl.load(parts + out_rows[:, None] * SIZE + dims[None, :], used[:, None] & (dims < SIZE)[None, :], 0.0)
    tl.store(out + head * SIZE + dims, tl.sum(acc * weights[:, None], 0) / tl.sum(weights), dims < SIZE)
