"""Maxima and sums along a row. Value `i` always falls in lane `i % SUM_LANES`, which fixes every sum's order."""

import math

from tercet_worker.kernels.cpu.simd.intrinsics import Floats, kernel
from tercet_worker.kernels.cpu.simd.target import LANES
from tercet_worker.kernels.cpu.simd.vectors import (
    SUM_LANES,
    accumulate,
    accumulate_squares,
    exp,
    lane_max,
    lane_sum,
    load,
    load_first,
    maximum,
    splat,
    store,
    store_first,
    zero_sums,
)


@kernel
def row_max(x: Floats, count: int) -> float:
    """A NaN is passed over. A maximum is exact in any order, so four run side by side."""
    a = b = c = d = splat(-math.inf)
    whole = count // (4 * LANES) * (4 * LANES)
    for i in range(0, whole, 4 * LANES):
        a, b = maximum(load(x + i), a), maximum(load(x + i + LANES), b)
        c, d = maximum(load(x + i + 2 * LANES), c), maximum(load(x + i + 3 * LANES), d)
    for i in range(whole, count, LANES):
        a = maximum(load_first(x + i, count - i, -math.inf), a)
    return lane_max(maximum(maximum(a, b), maximum(c, d)))  # type: ignore[no-any-return]


@kernel
def exponentiate(out: Floats, x: Floats, count: int, shift: float, scale: float) -> float:
    """`out = exp((x - shift) * scale)`, then zeros to the end of the last vector. Returns the sum."""
    total, shifts, scales = zero_sums(), splat(shift), splat(scale)
    whole = count // SUM_LANES * SUM_LANES
    for start in range(0, whole, SUM_LANES):
        for i in range(0, SUM_LANES, LANES):  # unrolled, so the sums stay in their registers
            weights = exp((load(x + start + i) - shifts) * scales)
            store(out + start + i, weights)
            total = accumulate(total, weights)
    for i in range(whole, count, LANES):
        weights = exp((load_first(x + i, count - i, -math.inf) - shifts) * scales)
        store(out + i, weights)
        total = accumulate(total, weights)
    return lane_sum(total)  # type: ignore[no-any-return]


@kernel
def rms_normalize(out: Floats, x: Floats, weight: Floats, width: int, eps: float) -> None:
    squares = zero_sums()
    for i in range(0, width, LANES):
        squares = accumulate_squares(squares, load_first(x + i, width - i, 0.0))
    scale = splat(1.0 / math.sqrt(lane_sum(squares) / width + eps))
    for i in range(0, width, LANES):
        count = width - i
        store_first(out + i, count, load_first(x + i, count, 0.0) * scale * load_first(weight + i, count, 0.0))


@kernel
def row_sum(x: Floats, width: int) -> float:
    total = zero_sums()
    for i in range(0, width, LANES):
        total = accumulate(total, load_first(x + i, width - i, 0.0))
    return lane_sum(total)  # type: ignore[no-any-return]
