"""Attention over latents. Scores are kept in units of log 2.

All heads read the same keys, so a tile of queries is a run of heads: of one row, or of a prompt's adjacent rows. Both
products are taken transposed, which gives a tensor core's long side to the keys and the latent's values.

A row's keys are dealt to `PARTS` parts in turn, `SEGMENT` at a time. Each part has a softmax of its own, and the parts
are folded together in order. A program may do all of that, or several may share the parts and leave the folding to
`merge_parts`. The arithmetic is the same, and a key or a part that a query cannot see leaves its sums as they were. So
a token gets the same bits from prefill as from decode, while one long stream still fills a GPU.
"""

import triton
import triton.language as tl

from tercet_worker.kernels.triton import kv_cache
from tercet_worker.kernels.triton.numerics import dot, rounded
from tercet_worker.kernels.triton.overlap import wait_for_inputs

SEGMENT = tl.constexpr(256)
_LOG2_E = tl.constexpr(1.4426950408889634)
_INITIAL_MAX = tl.constexpr(-1e30)
"""The top score before any has been seen. It is finite, so that the difference of two is never NaN."""


@triton.jit
def sequence_of(row: tl.tensor, row_starts: tl.tensor, num_decodes: int, num_sequences: int) -> tl.tensor:
    low = tl.minimum(row, num_decodes)
    high = tl.where(row < num_decodes, low, num_sequences - 1)
    while low < high:
        middle = (low + high + 1) // 2
        begun = tl.load(row_starts + middle) <= row
        low, high = tl.where(begun, middle, low), tl.where(begun, high, middle - 1)
    return low


@triton.jit
def _first_tile(sequence: tl.tensor, row_starts: tl.tensor, HEADS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Numbers the prompts' tiles without a running sum, by giving each prompt one that it may not need."""
    return tl.load(row_starts + sequence).to(tl.int32) * HEADS // BLOCK + sequence


@triton.jit
def _fold(
    top: tl.tensor, total: tl.tensor, sums: tl.tensor, part_top: tl.tensor, part_total: tl.tensor, part_sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_top = tl.maximum(top, part_top)
    old, new = tl.exp2(top - new_top), tl.exp2(part_top - new_top)
    return new_top, tl.fma(total, old, part_total * new), tl.fma(sums, old, part_sums * new)


@triton.jit(
    do_not_specialize=["positions", "row_starts", "block_starts", "block_ids", "num_decodes", "num_sequences", "first"]
)
def latent_attention(
    out: tl.tensor, parts: tl.tensor, masses: tl.tensor, queries: tl.tensor, latents: tl.tensor, chosen: tl.tensor,
    positions: tl.tensor, row_starts: tl.tensor, block_starts: tl.tensor, block_ids: tl.tensor,
    num_decodes: int, num_sequences: int, first: int, scale: float, cache_scale: float,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, TOP_K: tl.constexpr, PARTS: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, BY_ROW: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_ROTARY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """For the rows from `first` on. Given `parts` and `masses`, it leaves each part's sums there, unfolded."""
    wait_for_inputs(OVERLAP)
    WIDTH: tl.constexpr = SIZE + ROTARY
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last tiles have the most keys, so they start first
    if BY_ROW:
        ROW_TILES: tl.constexpr = (HEADS + BLOCK_QUERIES - 1) // BLOCK_QUERIES
        row, tile = first + tile // ROW_TILES, tile % ROW_TILES
        sequence, num_queries = sequence_of(row, row_starts, num_decodes, num_sequences), HEADS
    else:
        sequence, high = first, num_sequences - 1
        tile += _first_tile(first, row_starts, HEADS, BLOCK_QUERIES)
        while sequence < high:
            middle = (sequence + high + 1) // 2
            begun = _first_tile(middle, row_starts, HEADS, BLOCK_QUERIES) <= tile
            sequence, high = tl.where(begun, middle, sequence), tl.where(begun, high, middle - 1)
        row, tile = tl.load(row_starts + sequence), tile - _first_tile(sequence, row_starts, HEADS, BLOCK_QUERIES)
        num_queries = (tl.load(row_starts + sequence + 1) - row).to(tl.int32) * HEADS
    row, position = row.to(tl.int64), tl.load(positions + row).to(tl.int32)
    length = position + tl.cdiv(tl.minimum((tile + 1) * BLOCK_QUERIES, num_queries), HEADS)
    if TOP_K > 0:
        length = tl.minimum(length, TOP_K)
    if (tile * BLOCK_QUERIES >= num_queries) | (tl.program_id(1) * SEGMENT >= length):
        return

    lanes = tile * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)[None, :]
    heads, live, newest = row * HEADS + lanes, lanes < num_queries, tl.minimum(position + lanes // HEADS, length - 1)
    dims, turned = tl.arange(0, BLOCK_SIZE), tl.arange(0, BLOCK_ROTARY)
    in_latent = (dims < SIZE)[:, None] & live
    query = tl.load(queries + heads * WIDTH + dims[:, None], in_latent, 0.0)
    query_end = tl.load(queries + heads * WIDTH + SIZE + turned[:, None], (turned < ROTARY)[:, None] & live, 0.0)
    table = block_ids + tl.load(block_starts + sequence)

    ROUND: tl.constexpr = SEGMENT * PARTS
    all_top = tl.full([1, BLOCK_QUERIES], _INITIAL_MAX, tl.float32)
    all_total, all_sums = tl.zeros([1, BLOCK_QUERIES], tl.float32), tl.zeros([BLOCK_SIZE, BLOCK_QUERIES], tl.float32)
    used = tl.minimum(tl.cdiv(length, SEGMENT), PARTS)
    for part in tl.range(tl.program_id(1), used, tl.num_programs(1), disable_licm=True):  # hoisting would spill
        top = tl.full([1, BLOCK_QUERIES], _INITIAL_MAX, tl.float32)
        total, sums = tl.zeros([1, BLOCK_QUERIES], tl.float32), tl.zeros([BLOCK_SIZE, BLOCK_QUERIES], tl.float32)
        left = length - part * SEGMENT
        count = left // ROUND * SEGMENT + tl.minimum(left % ROUND, SEGMENT)
        for start in tl.range(0, count, BLOCK_KEYS, disable_licm=True):
            skipped = (part + start // SEGMENT * (PARTS - 1)) * SEGMENT
            indices = skipped + start + tl.arange(0, BLOCK_KEYS)
            written = indices < length
            places = tl.load(chosen + row * TOP_K + indices, written, 0) if TOP_K > 0 else indices
            blocks = tl.load(table + places // PAGE, written, 0)
            keys = (latents + blocks * PAGE_STRIDE + places % PAGE * WIDTH)[:, None]
            latent = kv_cache.read(keys + dims[None, :], written[:, None] & (dims < SIZE)[None, :], query.dtype)
            in_key = written[:, None] & (turned < ROTARY)[None, :]
            key_end = kv_cache.read(keys + SIZE + turned[None, :], in_key, query.dtype)
            scores = dot(latent, query, dot(key_end, query_end, tl.zeros([BLOCK_KEYS, BLOCK_QUERIES], tl.float32)))
            scores = tl.where(indices[:, None] <= newest, scores * (scale * _LOG2_E), -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 0, keep_dims=True))
            weights, rescale = tl.exp2(scores - new_top), tl.exp2(top - new_top)
            top, total = new_top, tl.fma(total, rescale, tl.sum(weights, 0, keep_dims=True))
            sums = dot(tl.trans(latent), rounded(weights, latent.dtype), sums * rescale)
        if parts is None:
            all_top, all_total, all_sums = _fold(all_top, all_total, all_sums, top, total, sums)
        else:
            tl.store(parts + (heads * PARTS + part) * SIZE + dims[:, None], sums, in_latent)
            tl.store(masses + (heads * PARTS + part) * 2, top, live)
            tl.store(masses + (heads * PARTS + part) * 2 + 1, total, live)
    if parts is None:
        result = _average(all_sums, all_total, cache_scale, out.dtype.element_ty)
        tl.store(out + heads * SIZE + dims[:, None], result, in_latent)


@triton.jit
def _average(sums: tl.tensor, total: tl.tensor, cache_scale: float, DTYPE: tl.constexpr) -> tl.tensor:
    return rounded(sums * tl.div_rn(tl.full(total.shape, cache_scale, tl.float32), total), DTYPE)


@triton.jit(do_not_specialize=["positions"])
def merge_parts(
    out: tl.tensor, parts: tl.tensor, masses: tl.tensor, positions: tl.tensor, cache_scale: float,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TOP_K: tl.constexpr, PARTS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one row."""
    wait_for_inputs(OVERLAP)
    head, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SIZE)
    length = tl.load(positions + head // HEADS).to(tl.int32) + 1
    count = tl.minimum(tl.cdiv(tl.minimum(length, TOP_K) if TOP_K > 0 else length, SEGMENT), PARTS)
    top, total = tl.full([1], _INITIAL_MAX, tl.float32), tl.zeros([1], tl.float32)
    sums = tl.zeros([BLOCK_SIZE], tl.float32)
    for start in range(0, count, 8):
        for offset in tl.static_range(8):  # so that no load waits for another
            part, used = head * PARTS + start + offset, start + offset < count
            part_top, part_total = (
                tl.load(masses + 2 * part, used, _INITIAL_MAX),
                tl.load(masses + 2 * part + 1, used, 0),
            )
            part_sums = tl.load(parts + part * SIZE + dims, used & (dims < SIZE), 0.0)
            top, total, sums = _fold(top, total, sums, part_top, part_total, part_sums)
    tl.store(out + head * SIZE + dims, _average(sums, total, cache_scale, out.dtype.element_ty), dims < SIZE)
