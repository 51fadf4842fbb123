"""Choosing a token without sorting: top-k and top-p each come down to a floor on the weights, found by bisection."""

import math

from tercet_worker.kernels.base import NO_TOKEN
from tercet_worker.kernels.cpu.instruction import DRAW, draw_at
from tercet_worker.kernels.cpu.native import Floats, Ints, Record, bytes_at, floats_at, ints_at, kernel
from tercet_worker.kernels.cpu.rowwise import exponentiate, highest
from tercet_worker.kernels.cpu.target import LANES
from tercet_worker.kernels.cpu.vectors import (
    any_at_least,
    float_from_bits,
    lane_sum,
    load,
    load_first,
    splat,
    store,
    store_first,
    where_at_least,
    where_bits,
)

PADDING = 2 * LANES
"""Weights are followed by this many zeros, so that loops over them need no tail."""
_DRAW_BYTES = DRAW.itemsize
# Positive floats are ordered as their bits are. These are the bits of the smallest normal number and of 1.
_LEAST_BITS, _ONE_BITS = 0x00800000, 0x3F800000


@kernel
def restrict(op: Record, task: int) -> None:
    logits, mask = floats_at(op.out) + ints_at(op.weight)[task] * op.out_stride, bytes_at(op.x) + task * op.x_stride
    for first in range(0, op.out_width, LANES):
        count, bits = op.out_width - first, int(mask[first // 8]) >> first % 8
        if LANES > 8 and count > 8:
            bits |= int(mask[first // 8 + 1]) << 8
        store_first(logits + first, count, where_bits(bits, load_first(logits + first, count, 0.0), splat(-math.inf)))


@kernel
def sample(op: Record, row: int, weights: Floats, tokens: Ints) -> None:
    logits, draw = floats_at(op.x) + row * op.x_stride, draw_at(op.weight + row * _DRAW_BYTES)
    ints_at(op.out)[row] = _choose(logits, op.x_width, draw, weights, tokens)


@kernel
def _choose(logits: Floats, count: int, draw: Record, weights: Floats, tokens: Ints) -> int:
    top = highest(logits, count)
    greedy = draw.temperature == 0
    total = exponentiate(weights, logits, count, top, 1.0 if greedy else 1.0 / draw.temperature)
    if not math.isfinite(total):
        return NO_TOKEN
    if greedy:
        token = 0
        while logits[token] != top:
            token += 1
        return token

    _pad(weights, count)
    floor = max(draw.min_p, float_from_bits(_LEAST_BITS))  # the likeliest token weighs exactly 1
    if 0 < draw.top_k < count:
        floor = max(floor, _highest_floor(weights, count, draw.top_k, True))
    count = _keep(weights, tokens, count, floor)
    if draw.top_p < 1:
        floor = _highest_floor(weights, count, draw.top_p * _measure(weights, count, floor, False), False)

    mass = 0.0
    for i in range(count):
        if weights[i] >= floor:
            mass += weights[i]
    target, mass, chosen = draw.uniform * mass, 0.0, 0
    for i in range(count):
        if weights[i] >= floor:
            mass, chosen = mass + weights[i], i
            if mass > target:
                break
    return tokens[chosen]  # type: ignore[no-any-return]


@kernel
def _pad(weights: Floats, count: int) -> None:
    for i in range(0, PADDING, LANES):
        store(weights + count + i, splat(0.0))


@kernel
def _measure(weights: Floats, count: int, floor: float, counting: bool) -> float:
    """The number, or else the sum, of the weights that reach `floor`."""
    even, odd, floors, one = splat(0.0), splat(0.0), splat(floor), splat(1.0)
    for i in range(0, count, 2 * LANES):
        first, second = load(weights + i), load(weights + i + LANES)
        even = even + where_at_least(first, floors, one if counting else first)
        odd = odd + where_at_least(second, floors, one if counting else second)
    return lane_sum(even + odd)  # type: ignore[no-any-return]


@kernel
def _highest_floor(weights: Floats, count: int, needed: float, counting: bool) -> float:
    """A floor that keeps the fewest weights whose number or sum reaches `needed`."""
    low, high = _LEAST_BITS, _ONE_BITS + 1
    while high - low > 1:
        middle = (low + high) // 2
        kept = _measure(weights, count, float_from_bits(middle), counting)
        if kept < needed:
            high = middle
        else:
            low = middle
            if counting and kept == needed:
                break
    return float_from_bits(low)  # type: ignore[no-any-return]


@kernel
def _keep(weights: Floats, tokens: Ints, count: int, floor: float) -> int:
    """Move the weights that reach `floor` to the front, note their tokens, and return how many there are."""
    kept, floors = 0, splat(floor)
    for start in range(0, count, LANES):
        if any_at_least(load(weights + start), floors):
            for token in range(start, start + LANES):
                if weights[token] >= floor:
                    weights[kept], tokens[kept] = weights[token], token
                    kept += 1
    _pad(weights, kept)
    return kept
