"""The indexer: a score for each of a row's keys, and the positions of the best. Scores are kept as ordered integers."""

import triton
import triton.language as tl

from tercet_worker.kernels.triton import kv_cache
from tercet_worker.kernels.triton.numerics import dot
from tercet_worker.kernels.triton.operations.latent.attention import sequence_of
from tercet_worker.kernels.triton.operations.latent.projections import load_rotated, partners, rotate
from tercet_worker.kernels.triton.overlap import wait_for_inputs

_LOWEST = tl.constexpr(-(2**31))
"""Below every score."""


@triton.jit(do_not_specialize=["rotary_rows", "slots"])
def cache_index_keys(
    keys: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: float,
    rotary: tl.tensor, rotary_rows: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SIZE)
    source, inside, turns = x + row * (SIZE + HEADS), dims < SIZE, dims < ROTARY
    others = partners(dims, ROTARY, INTERLEAVED)
    key, partner = tl.load(source + dims, inside, 0.0).to(tl.float32), tl.load(source + others, turns, 0.0)
    mean = tl.sum(key) / SIZE
    key, partner = tl.where(inside, key - mean, 0.0), partner.to(tl.float32) - mean
    scale = tl.rsqrt(tl.sum(key * key) / SIZE + eps)
    key = key * scale * tl.load(weight + dims, inside, 0.0) + tl.load(bias + dims, inside, 0.0)
    partner = partner * scale * tl.load(weight + others, turns, 0.0) + tl.load(bias + others, turns, 0.0)
    key = rotate(key, partner, dims, rotary + tl.load(rotary_rows + row) * ROTARY, ROTARY, INTERLEAVED)
    slot = tl.load(slots + row)
    kv_cache.write(keys + slot // PAGE * PAGE_STRIDE + slot % PAGE * SIZE + dims, key, inside, 1.0)


@triton.jit(
    do_not_specialize=[
        *("rotary_rows", "positions", "row_starts", "block_starts", "block_ids"),
        *("num_decodes", "num_sequences", "first"),
    ]
)
def score_keys(
    scores: tl.tensor, queries: tl.tensor, x: tl.tensor, keys: tl.tensor, rotary: tl.tensor, rotary_rows: tl.tensor,
    positions: tl.tensor, row_starts: tl.tensor, block_starts: tl.tensor, block_ids: tl.tensor,
    num_decodes: int, num_sequences: int, first: int, context: int,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, TOP_K: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_KEYS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Some tiles of one row's keys. No score depends on another, so any number of programs may share a row."""
    wait_for_inputs(OVERLAP)
    row = first + tl.program_id(0)
    length = tl.load(positions + row).to(tl.int32) + 1
    if (length <= TOP_K) | (tl.program_id(1) * BLOCK_KEYS >= length):
        return
    table = block_ids + tl.load(block_starts + sequence_of(row, row_starts, num_decodes, num_sequences))
    row, heads, dims = row.to(tl.int64), tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    angles, live = rotary + tl.load(rotary_rows + row) * ROTARY, (heads < HEADS) & (dims < SIZE)
    query = tl.trans(load_rotated(queries + (row * HEADS + heads) * SIZE, dims, live, angles, ROTARY, INTERLEAVED))
    columns = tl.arange(0, BLOCK_HEADS)[None, :]
    weights = tl.load(x + row * (SIZE + HEADS) + SIZE + columns, columns < HEADS, 0.0).to(tl.float32)
    for start in range(tl.program_id(1) * BLOCK_KEYS, length, tl.num_programs(1) * BLOCK_KEYS):
        places = start + tl.arange(0, BLOCK_KEYS)
        offsets = tl.load(table + places // PAGE, places < length, 0) * PAGE_STRIDE + places % PAGE * SIZE
        key = kv_cache.read(keys + offsets[:, None] + dims, (places < length)[:, None] & (dims < SIZE), query.dtype)
        products = dot(key, query, tl.zeros([BLOCK_KEYS, BLOCK_HEADS], tl.float32))
        bits = tl.sum(tl.maximum(products, 0.0) * weights, 1).to(tl.int32, bitcast=True)
        ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # the two zeros tie
        tl.store(scores + tl.program_id(0).to(tl.int64) * context + places, ordered, places < length)


@triton.jit(do_not_specialize=["positions", "first"])
def select_keys(
    chosen: tl.tensor, scores: tl.tensor, positions: tl.tensor, first: int, context: int,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One row. It finds the lowest score to keep, two bits in each pass, and then lists the keys that reach it."""
    wait_for_inputs(OVERLAP)
    row, lanes = (first + tl.program_id(0)).to(tl.int64), tl.arange(0, BLOCK)
    length, scores = tl.load(positions + row).to(tl.int32) + 1, scores + tl.program_id(0).to(tl.int64) * context
    if length <= TOP_K:
        for start in range(0, length, BLOCK):
            tl.store(chosen + row * TOP_K + start + lanes, start + lanes, start + lanes < length)
        return

    # `reaching` scores are at least `floor`, and `above` of them, always fewer than TOP_K, at least `floor + 4 * step`.
    floor, step, reaching, above = tl.full([], _LOWEST, tl.int64), tl.full([], 1 << 30, tl.int64), length, length * 0
    while (step > 0) & (reaching > TOP_K):
        low, middle, high = (
            (floor + step).to(tl.int32),
            (floor + 2 * step).to(tl.int32),
            (floor + 3 * step).to(tl.int32),
        )
        counts = tl.zeros([BLOCK], tl.int32)  # three of ten bits each
        for start in range(0, length, BLOCK):
            own = tl.load(scores + start + lanes, start + lanes < length, _LOWEST)
            counts += tl.where(own >= high, 1 << 20, tl.where(own >= middle, 1 << 10, (own >= low).to(tl.int32)))
        at_high = tl.sum(counts >> 20)
        at_middle = at_high + tl.sum(counts >> 10 & 1023)
        at_low = at_middle + tl.sum(counts & 1023)
        if at_high >= TOP_K:
            floor, reaching = floor + 3 * step, at_high
        elif at_middle >= TOP_K:
            floor, reaching, above = floor + 2 * step, at_middle, at_high
        elif at_low >= TOP_K:
            floor, reaching, above = floor + step, at_low, at_middle
        else:
            above = at_low
        step = step >> 2

    # Either all that reach the floor are kept, or it is exact and the earliest of those that tie there.
    least, ties_left, listed = floor.to(tl.int32), TOP_K - above, length * 0
    for start in range(0, length, BLOCK):
        inside = start + lanes < length
        own = tl.load(scores + start + lanes, inside, _LOWEST)
        ties = (inside & (own == least)).to(tl.int32)
        kept = (own > least) | ((ties > 0) & (tl.cumsum(ties, 0) <= ties_left))
        tl.store(chosen + row * TOP_K + listed + tl.cumsum(kept.to(tl.int32), 0) - 1, start + lanes, kept)
        ties_left, listed = ties_left - tl.sum(ties), listed + tl.sum(kept.to(tl.int32))
