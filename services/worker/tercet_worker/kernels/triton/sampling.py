"""Choosing a token without sorting.

`summarize` spreads over the card, and finds the top and the mass of each group of adjacent tokens. `sample` has one
program for each row, and reads only the groups that could matter. It moves their weights to the front of a scratch
row. Top-k and top-p then each come down to a threshold on those few, found by bisection over its bits, since positive
floats are ordered as their bits are.
"""

import triton
import triton.language as tl

from tercet_worker.kernels import base
from tercet_worker.kernels.triton.overlap import wait_for_inputs

GROUP = tl.constexpr(128)
GROUPS_AT_ONCE = tl.constexpr(16)
_BLOCK = tl.constexpr(GROUP.value * GROUPS_AT_ONCE.value)
_NO_TOKEN = tl.constexpr(base.NO_TOKEN)
_METADATA_SIZE = tl.constexpr(len(base.SamplingMetadata._fields))
_LEAST = tl.constexpr(2.0**-126)
_ONE_BITS = tl.constexpr(0x3F800000)


@triton.jit
def summarize(
    summaries: tl.tensor, logits: tl.tensor, metadata: tl.tensor, WIDTH: tl.constexpr, GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`summaries` is `[rows, 2, GROUPS]`. A group's mass is in units of its own top's weight."""
    wait_for_inputs(OVERLAP)
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS_AT_ONCE + tl.arange(0, GROUPS_AT_ONCE)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    logit = tl.load(logits + row * WIDTH + tokens, tokens < WIDTH, -float("inf"))
    tops = tl.max(tl.where(logit == logit, logit, float("inf")), 1)  # a NaN must not go unnoticed
    rate = 1.0 / tl.maximum(tl.load(metadata + row * _METADATA_SIZE), _LEAST)
    below = logit - tl.where(tl.abs(tops) == float("inf"), 0.0, tops)[:, None]
    tl.store(summaries + 2 * row * GROUPS + groups, tops, groups < GROUPS)
    tl.store(summaries + (2 * row + 1) * GROUPS + groups, tl.sum(tl.exp(below * rate), 1), groups < GROUPS)


@triton.jit
def _total_above(weights: tl.tensor, count: tl.tensor, threshold: tl.tensor, COUNTING: tl.constexpr) -> tl.tensor:
    """The number, or else the sum, of the weights that reach `threshold`."""
    lanes, sums = tl.arange(0, _BLOCK), tl.zeros([_BLOCK], tl.float32)
    for start in range(0, count, _BLOCK):
        weight = tl.load(weights + start + lanes, start + lanes < count, 0.0)
        sums += tl.where(weight >= threshold, 1.0 if COUNTING else weight, 0.0)
    return tl.sum(sums)


@triton.jit
def _find_threshold(
    weights: tl.tensor, count: tl.tensor, needed: tl.tensor, least: tl.tensor, COUNTING: tl.constexpr
) -> tl.tensor:
    """A threshold of at least `least` that keeps the fewest weights whose number or sum reaches `needed`."""
    low, high = least.to(tl.int32, bitcast=True), tl.full([], _ONE_BITS + 1, tl.int32)
    while high - low > 1:
        middle = low + (high - low) // 2
        kept = _total_above(weights, count, middle.to(tl.float32, bitcast=True), COUNTING)
        low, high = tl.where(kept < needed, low, middle), tl.where(kept < needed, middle, high)
        if COUNTING:
            high = tl.where(kept == needed, low, high)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _last_begun(weights: tl.tensor, places: tl.tensor, before: tl.tensor, target: tl.tensor) -> tl.tuple:
    """The place of the last positive weight that begins at or before the target, or -1; and where it begins.

    The first one counts in any case, if nothing comes before. So rounding can never choose a weight of zero."""
    begins = before + (tl.cumsum(weights) - weights)
    first = tl.where(before == 0, tl.min(tl.where(weights > 0, places, 2**30)), -1)
    place = tl.max(tl.where((weights > 0) & ((begins <= target) | (places == first)), places, -1))
    return place, tl.sum(tl.where(places == place, begins, 0.0))


@triton.jit
def sample(
    out: tl.tensor, logits: tl.tensor, metadata: tl.tensor, summaries: tl.tensor, weights: tl.tensor,
    tokens: tl.tensor, live_groups: tl.tensor, WIDTH: tl.constexpr, GROUPS: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The last three tensors are scratch memory: two of whole groups, and one with a place for each group."""
    wait_for_inputs(OVERLAP)
    row, groups, within = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_GROUPS), tl.arange(0, GROUP)
    weights, tokens = weights + row * (GROUPS * GROUP), tokens + row * (GROUPS * GROUP)
    logits, live_groups, params = logits + row * WIDTH, live_groups + row * GROUPS, metadata + row * _METADATA_SIZE
    temperature, min_p, top_k, top_p = tl.load(params), tl.load(params + 1), tl.load(params + 2), tl.load(params + 3)
    uniform = tl.load(params + 4)
    tops = tl.load(summaries + 2 * row * GROUPS + groups, groups < GROUPS, -float("inf"))
    masses = tl.load(summaries + (2 * row + 1) * GROUPS + groups, groups < GROUPS, 0.0)
    top = tl.max(tops)
    if tl.abs(top) == float("inf"):
        tl.store(out + row, _NO_TOKEN)
        return
    if temperature == 0:
        own = tl.min(tl.where(tops == top, groups, GROUPS)) * GROUP + within
        tl.store(out + row, tl.min(tl.where(tl.load(logits + own, own < WIDTH, -float("inf")) == top, own, WIDTH)))
        return

    rate = 1.0 / tl.maximum(temperature, _LEAST)
    best = tl.exp((tops - top) * rate)  # the likeliest token weighs exactly 1
    masses *= best
    limited, mass = (top_k > 0) & (top_k < WIDTH), tl.sum(masses)
    if (min_p <= 0) & (top_p >= 1) & (not limited):  # first a group, and then one of its tokens
        group, begins = _last_begun(masses, groups, tl.zeros([], tl.float32), uniform * mass)
        own = group * GROUP + within
        own_weights = tl.exp((tl.load(logits + own, own < WIDTH, -float("inf")) - top) * rate)
        token, _ = _last_begun(own_weights, own, tl.zeros([], tl.float32), uniform * mass - begins)
        tl.store(out + row, token)
        return

    threshold = tl.maximum(min_p, _LEAST)
    if limited:  # the k-th of the groups' tops is no higher than the k-th of all
        tl.store(weights + groups, best, groups < GROUPS)
        tl.debug_barrier()
        threshold = _find_threshold(weights, tl.full([], GROUPS, tl.int32), top_k, threshold, True)
    elif min_p <= 0:  # all the weights below this, together, are less than top-p leaves out
        threshold = tl.maximum(threshold, (1.0 - top_p) / (2 * WIDTH))
    is_live = (best >= threshold).to(tl.int32)
    tl.store(live_groups + tl.cumsum(is_live) - 1, groups, is_live > 0)
    tl.debug_barrier()

    count, num_live, lanes = tl.zeros([], tl.int32), tl.sum(is_live), tl.arange(0, _BLOCK)
    for start in range(0, num_live, GROUPS_AT_ONCE):
        which = start + lanes // GROUP
        some = tl.load(live_groups + which, which < num_live, GROUPS) * GROUP + lanes % GROUP
        weight = tl.exp((tl.load(logits + some, some < WIDTH, -float("inf")) - top) * rate)
        keep = weight >= threshold
        indices = count + tl.cumsum(keep.to(tl.int32)) - 1
        tl.store(weights + indices, weight, keep)
        tl.store(tokens + indices, some, keep)
        count += tl.sum(keep.to(tl.int32))
    tl.debug_barrier()

    if limited:
        threshold = _find_threshold(weights, count, top_k, threshold, True)
    if limited | (min_p > 0):
        mass = _total_above(weights, count, threshold, False)
    if top_p < 1:
        threshold = _find_threshold(weights, count, tl.maximum(top_p * mass, _LEAST), threshold, False)
        mass = _total_above(weights, count, threshold, False)

    before, chosen = tl.zeros([], tl.float32), tl.zeros([], tl.int32)
    for start in range(0, count, _BLOCK):
        kept = tl.load(weights + start + lanes, start + lanes < count, 0.0)
        kept = tl.where(kept >= threshold, kept, 0.0)
        place, _ = _last_begun(kept, start + lanes, before, uniform * mass)
        chosen, before = tl.maximum(chosen, place), before + tl.sum(kept)
    tl.store(out + row, tl.load(tokens + chosen))
