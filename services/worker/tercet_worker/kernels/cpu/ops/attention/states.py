"""The state of one query's softmax over some keys: its weighted sum of their values, its top score and its total."""

import math

from tercet_worker.kernels.cpu.simd.intrinsics import Floats, kernel
from tercet_worker.kernels.cpu.simd.reductions import row_max
from tercet_worker.kernels.cpu.simd.target import ATTENTION_WIDTH, LANES
from tercet_worker.kernels.cpu.simd.vectors import (
    SUM_LANES,
    accumulate,
    exp,
    exp2_of_product,
    fma,
    lane_max,
    lane_sum,
    load,
    load_first,
    splat,
    store,
    store_first,
    zero_sums,
)

TOP, TOTAL, SUMS = 0, 1, 16
"""Where each is. The sums start on a cache line, and have room for whole tiles."""
_LOG2_E = math.log2(math.e)


def state_floats(head_size: int) -> int:
    return SUMS + math.ceil(head_size / ATTENTION_WIDTH) * ATTENTION_WIDTH


@kernel
def weigh_scores(state: Floats, scores: Floats, count: int, scale: float) -> None:
    """Turn scores into weights, with zeros to the end of the last vector, and set the state's top and total."""
    state[TOP] = row_max(scores, count)
    total, top, factor = zero_sums(), splat(state[TOP]), splat(scale * _LOG2_E)
    whole = count // SUM_LANES * SUM_LANES
    for start in range(0, whole, SUM_LANES):
        for i in range(0, SUM_LANES, LANES):  # unrolled, so the sums stay in their registers
            weights = exp2_of_product(load(scores + start + i) - top, factor)
            store(scores + start + i, weights)
            total = accumulate(total, weights)
    for i in range(whole, count, LANES):
        weights = exp2_of_product(load_first(scores + i, count - i, -math.inf) - top, factor)
        store(scores + i, weights)
        total = accumulate(total, weights)
    state[TOTAL] = lane_sum(total)


@kernel
def copy_state(state: Floats, source: Floats, size: int) -> None:
    state[TOP], state[TOTAL] = source[TOP], source[TOTAL]
    for i in range(SUMS, SUMS + size, LANES):
        store(state + i, load(source + i))


@kernel
def merge_state(state: Floats, added: Floats, size: int, scale: float) -> None:
    """Whichever has the lower top score is scaled down to the other's."""
    rise = added[TOP] - state[TOP]
    shrunk = exp2_of_product(splat(-abs(rise)), splat(scale * _LOG2_E))
    lower, higher = (state, added) if rise > 0 else (added, state)
    state[TOP], state[TOTAL] = higher[TOP], lane_max(fma(splat(lower[TOTAL]), shrunk, splat(higher[TOTAL])))
    for i in range(SUMS, SUMS + size, LANES):
        store(state + i, fma(load(lower + i), shrunk, load(higher + i)))


@kernel
def finish_state(out: Floats, state: Floats, size: int, scale: float, value_scale: float, sink: Floats) -> None:
    total = state[TOTAL]
    if sink:  # where exp saturates, the sink has left the values next to no weight
        total += lane_max(exp(splat(sink[0] - state[TOP] * scale)))
    for i in range(0, size, LANES):
        store_first(out + i, size - i, load(state + SUMS + i) / splat(total / value_scale))
