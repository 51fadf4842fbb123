"""Choosing a token without sorting: top-k and top-p each come down to a threshold on the weights, found by bisection.

Bisection takes some thirty passes, so a cheap bound first leaves out the tokens that cannot reach the threshold.
"""

import math
from typing import NamedTuple

import numpy as np

from tercet_worker.kernels.base import NO_TOKEN, SamplingMetadata
from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, operation, row_at
from tercet_worker.kernels.cpu.simd.intrinsics import Floats, Ints, ceil_div, kernel, tuple_reader
from tercet_worker.kernels.cpu.simd.reductions import exponentiate, row_max
from tercet_worker.kernels.cpu.simd.target import LANES
from tercet_worker.kernels.cpu.simd.vectors import (
    SUM_LANES,
    accumulate,
    any_not_below,
    float_from_bits,
    lane_max,
    lane_sum,
    load,
    load_first,
    maximum,
    splat,
    store,
    to_single,
    where_at_least,
    zero_sums,
)

PADDING = 2 * SUM_LANES
"""Weights are followed by this many zeros, so that loops over them need no tail."""
METADATA = np.dtype(list(SamplingMetadata.__annotations__.items()))
_METADATA_WORDS, _metadata_at = len(SamplingMetadata._fields), tuple_reader(SamplingMetadata)
# Positive floats are ordered as their bits are. These are the bits of the smallest normal number and of 1.
_LEAST_BITS, _ONE_BITS = 0x00800000, 0x3F800000
_VANISHING = math.exp(-61)
"""`exp` gives zero for a weight this small."""
_RUN = 32 * SUM_LANES


@operation
class Sample(NamedTuple):
    token_ids: Ints  # the result
    logits: Rows
    metadata: Ints  # an array of `METADATA`

    def num_tasks(self, step: Step) -> int:
        return step.num_rows

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        logits, params = row_at(self.logits, task), _metadata_at(self.metadata + task * _METADATA_WORDS)
        self.token_ids[task] = _choose(logits, self.logits.width, params, scratch.floats, scratch.ints)


@kernel
def _choose(logits: Floats, count: int, params: SamplingMetadata, weights: Floats, tokens: Ints) -> int:
    top, greedy, has_top_k = row_max(logits, count), params.temperature == 0, 0 < params.top_k < count
    # While no token has been left out, a weight's index is its token.
    indexed = greedy or has_top_k or params.min_p > 0
    if indexed:
        least = top if greedy else top + params.temperature * math.log(0.99 * max(params.min_p, _VANISHING))
        if has_top_k and not greedy:
            least = max(least, _top_k_bound(logits, count, params.top_k))
        count, logits = _compact(weights, tokens, logits, count, to_single(least), not indexed), weights
    total = exponentiate(weights, logits, count, top, 1.0 if greedy else 1.0 / params.temperature)
    if not math.isfinite(total):
        return NO_TOKEN
    if greedy:
        return tokens[0]  # type: ignore[no-any-return]

    _pad(weights, count)
    threshold = max(params.min_p, float_from_bits(_LEAST_BITS))  # the likeliest token weighs exactly 1
    if 0 < params.top_k < count:
        threshold = max(threshold, _find_threshold(weights, count, params.top_k, True))
    if params.top_p < 1:
        mass = _total_above(weights, count, to_single(threshold), False)
        # All the weights below this come to less than half of what top-p drops.
        threshold = max(threshold, 0.5 * (1 - params.top_p) * mass / count)
        count, indexed = _compact(weights, tokens, weights, count, to_single(threshold), indexed), True
        _pad(weights, count)
        threshold = _find_threshold(weights, count, params.top_p * mass, False)
    index = _inverse_cdf(weights, count, to_single(threshold), params.uniform)
    return tokens[index] if indexed else index


@kernel
def _top_k_bound(logits: Floats, count: int, top_k: int) -> float:
    """A value that at least `top_k` logits reach, and seldom many times more: the least of so many groups' maxima.

    The groups are interleaved, since likely tokens crowd at the start of a vocabulary.
    """
    groups, negated = ceil_div(top_k, SUM_LANES) * SUM_LANES, splat(-math.inf)
    for first in range(0, groups, LANES):
        best = splat(-math.inf)
        for i in range(first, count // SUM_LANES * SUM_LANES, groups):
            best = maximum(load(logits + i), best)
        negated = maximum(splat(0.0) - best, negated)
    return -lane_max(negated)  # type: ignore[no-any-return]


@kernel
def _inverse_cdf(weights: Floats, count: int, threshold: float, uniform: float) -> int:
    """The index where the running sum of the weights that reach `threshold` passes `uniform` of their total."""
    total = 0.0
    for start in range(0, count, _RUN):
        total += _total_above(weights + start, min(_RUN, count - start), threshold, False)
    # Should rounding leave the target out of reach, the last run and the last index that have any weight are taken.
    target, mass, before, chosen = uniform * total, 0.0, 0.0, 0
    for start in range(0, count, _RUN):
        run = _total_above(weights + start, min(_RUN, count - start), threshold, False)
        if run > 0:
            before, mass, chosen = mass, mass + run, start
            if mass > target:
                break
    for index in range(chosen, min(chosen + _RUN, count)):
        if weights[index] >= threshold:
            before, chosen = before + weights[index], index
            if before > target:
                break
    return chosen


@kernel
def _pad(weights: Floats, count: int) -> None:
    for i in range(0, PADDING, LANES):
        store(weights + count + i, splat(0.0))


@kernel
def _total_above(weights: Floats, count: int, threshold: float, counting: bool) -> float:
    """The number, or else the sum, of the weights that reach `threshold`."""
    even, odd, thresholds, one = zero_sums(), zero_sums(), splat(threshold), splat(1.0)
    for start in range(0, count, 2 * SUM_LANES):
        for i in range(0, SUM_LANES, LANES):
            first, second = load(weights + start + i), load(weights + start + SUM_LANES + i)
            even = accumulate(even, where_at_least(first, thresholds, one if counting else first))
            odd = accumulate(odd, where_at_least(second, thresholds, one if counting else second))
    return lane_sum(even + odd)  # type: ignore[no-any-return]


@kernel
def _find_threshold(weights: Floats, count: int, needed: float, counting: bool) -> float:
    """A threshold that keeps the fewest weights whose number or sum reaches `needed`."""
    low, high = _LEAST_BITS, _ONE_BITS + 1
    while high - low > 1:
        middle = (low + high) // 2
        kept = _total_above(weights, count, float_from_bits(middle), counting)
        if kept < needed:
            high = middle
        else:
            low = middle
            if counting and kept == needed:
                break
    return float_from_bits(low)  # type: ignore[no-any-return]


@kernel
def _compact(out: Floats, tokens: Ints, values: Floats, count: int, threshold: float, indexed: bool) -> int:
    """Copy the values that are not below `threshold` to `out`, list their tokens, and return how many there are.

    It can work in place. If the values' tokens are not `indexed` already, they are their indices.
    """
    kept, thresholds = 0, splat(threshold)
    for start in range(0, count, LANES):
        if any_not_below(load_first(values + start, count - start, -math.inf), thresholds):
            for index in range(start, min(start + LANES, count)):  # without a branch, which could not be predicted
                value = values[index]
                out[kept], tokens[kept] = value, tokens[index] if indexed else index
                kept += not value < threshold
    return kept
