"""Choosing a token without sorting, one program for each row.

The weights that could matter are moved to the front of a scratch row. Top-k and top-p then each come down to a
threshold on those few, found by bisection over its bits, since positive floats are ordered as their bits are.
"""

import triton
import triton.language as tl

from tercet_worker.kernels import base

_NO_TOKEN = tl.constexpr(base.NO_TOKEN)
_METADATA_SIZE = tl.constexpr(len(base.SamplingMetadata._fields))
_LEAST = tl.constexpr(2.0**-126)
_LEAST_BITS, _ONE_BITS = tl.constexpr(0x00800000), tl.constexpr(0x3F800000)


@triton.jit
def _total_above(
    weights: tl.tensor, count: tl.tensor, threshold: tl.tensor, COUNTING: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The number, or else the sum, of the weights that reach `threshold`."""
    lanes, sums = tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
    for start in range(0, count, BLOCK):
        weight = tl.load(weights + start + lanes, start + lanes < count, 0.0)
        sums += tl.where(weight >= threshold, 1.0 if COUNTING else weight, 0.0)
    return tl.sum(sums)


@triton.jit
def _find_threshold(
    weights: tl.tensor, count: tl.tensor, needed: tl.tensor, COUNTING: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """A threshold that keeps the fewest weights whose number or sum reaches `needed`."""
    low, high = tl.full([], _LEAST_BITS, tl.int32), tl.full([], _ONE_BITS + 1, tl.int32)
    while high - low > 1:
        middle = low + (high - low) // 2
        kept = _total_above(weights, count, middle.to(tl.float32, bitcast=True), COUNTING, BLOCK)
        low, high = tl.where(kept < needed, low, middle), tl.where(kept < needed, middle, high)
        if COUNTING:
            high = tl.where(kept == needed, low, high)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def sample(
    out: tl.tensor, logits: tl.tensor, metadata: tl.tensor, weights: tl.tensor, tokens: tl.tensor,
    WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits, weights, tokens = logits + row * WIDTH, weights + row * PADDED_WIDTH, tokens + row * PADDED_WIDTH
    params = metadata + row * _METADATA_SIZE
    temperature, min_p, top_k, top_p = tl.load(params), tl.load(params + 1), tl.load(params + 2), tl.load(params + 3)

    tops, best = tl.full([BLOCK], -float("inf"), tl.float32), lanes
    for start in range(0, WIDTH, BLOCK):
        logit = tl.load(logits + start + lanes, start + lanes < WIDTH, -float("inf"))
        logit = tl.where(logit == logit, logit, float("inf"))  # a NaN must not go unnoticed
        tops, best = tl.maximum(tops, logit), tl.where(logit > tops, start + lanes, best)
    top = tl.max(tops)
    if tl.abs(top) == float("inf"):
        tl.store(out + row, _NO_TOKEN)
        return
    if temperature == 0:
        tl.store(out + row, tl.min(tl.where(tops == top, best, WIDTH)))
        return

    rate, least = 1.0 / temperature, tl.maximum(min_p, _LEAST)  # the likeliest token weighs exactly 1
    limited = (top_k > 0) & (top_k < WIDTH)
    if limited:  # the k-th of the lanes' own tops is no higher than the k-th of all
        tl.store(weights + lanes, tl.exp((tops - top) * rate))
        tl.debug_barrier()
        threshold = tl.maximum(least, _find_threshold(weights, tl.full([], BLOCK, tl.int32), top_k, True, BLOCK))
        tl.debug_barrier()
    else:  # all the weights below this, together, are less than top-p leaves out
        threshold = tl.maximum(least, (1.0 - top_p) / (2 * WIDTH))

    count, sums = tl.zeros([], tl.int32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        weight = tl.exp((tl.load(logits + start + lanes, start + lanes < WIDTH, -float("inf")) - top) * rate)
        sums += tl.where(weight >= least, weight, 0.0)
        keep = weight >= threshold
        indices = count + tl.cumsum(keep.to(tl.int32)) - 1
        tl.store(weights + indices, weight, keep)
        tl.store(tokens + indices, start + lanes, keep)
        count += tl.sum(keep.to(tl.int32))
    tl.debug_barrier()

    mass = tl.sum(sums)
    if limited:
        threshold = tl.maximum(threshold, _find_threshold(weights, count, top_k, True, BLOCK))
        mass = _total_above(weights, count, threshold, False, BLOCK)
    if top_p < 1:
        threshold = tl.maximum(
            threshold, _find_threshold(weights, count, tl.maximum(top_p * mass, _LEAST), False, BLOCK)
        )
        mass = _total_above(weights, count, threshold, False, BLOCK)

    # The last kept weight that begins at or before the target. Rounding can then never choose one that was not kept.
    target, before, chosen = tl.load(params + 4) * mass, tl.zeros([], tl.float32), tl.full([], -1, tl.int32)
    first = count
    for start in range(0, count, BLOCK):
        weight = tl.load(weights + start + lanes, start + lanes < count, 0.0)
        weight = tl.where(weight >= threshold, weight, 0.0)
        begins = before + (tl.cumsum(weight) - weight)
        chosen = tl.maximum(chosen, tl.max(tl.where((weight > 0) & (begins <= target), start + lanes, -1)))
        first = tl.minimum(first, tl.min(tl.where(weight > 0, start + lanes, count)))
        before += tl.sum(weight)
    tl.store(out + row, tl.load(tokens + tl.maximum(chosen, first)))
