"""Decodes packed weights in registers, in float32, a step of some rows at a time. `packing` describes the layout.

Bits are moved into place rather than converted: a conversion from an integer runs at an eighth of the speed of an
addition, and cards before sm_89 have none from FP8.
"""

import triton
import triton.language as tl

from tercet_worker.kernels.triton.linear import packing
from tercet_worker.kernels.triton.numerics import rounded

STEP = tl.constexpr(packing.STEP)
_UNIT = tl.constexpr(2.0**-30)
"""Whole numbers come out in this unit, since no float32 is large enough to take a subnormal one to 1. The scale of
their group makes up for it, which is exact."""


@triton.jit
def _from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _small_float(top_aligned: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """The number whose sign, exponent and mantissa are an int32's highest bits. Subnormal ones come out right too."""
    kept: tl.constexpr = -(1 << 31) | (((1 << (EXPONENT + MANTISSA)) - 1) << (23 - MANTISSA))
    return _from_bits((top_aligned >> (8 - EXPONENT)) & kept) * (2.0 ** (128 - (1 << (EXPONENT - 1))))


@triton.jit
def factor(values: tl.tensor, rows: tl.tensor, step: int, FACTOR: tl.constexpr) -> tl.tensor:
    """float32 `[rows, FACTOR.per_step]`. Triton 3.6 takes `FACTOR` only from a name that is declared a constexpr."""
    groups = tl.arange(0, FACTOR.per_step)
    if FACTOR.size * FACTOR.per_step == STEP:
        groups += step * FACTOR.per_step
    elif FACTOR.size > 0:
        groups = (step * STEP + groups * (STEP // FACTOR.per_step)) // FACTOR.size
    loaded = tl.load(values + rows.to(tl.int64)[:, None] * FACTOR.per_row + groups[None, :])
    if FACTOR.encoding == "fp8_e4m3":
        loaded = _small_float(loaded.to(tl.int32) << 24, 4, 3)
    elif FACTOR.encoding == "e8m0":
        loaded = _from_bits(tl.maximum(loaded.to(tl.int32) << 23, 1 << 22))
    elif FACTOR.encoding == "low_nibble":
        loaded = loaded & 15
    elif FACTOR.encoding == "high_nibble":
        loaded = loaded >> 4
    return loaded.to(tl.float32)


@triton.jit
def _spread(values: tl.tensor) -> tl.tensor:
    """From a value for each of a step's groups to one for each column."""
    repeated = tl.broadcast_to(values[:, :, None], (values.shape[0], values.shape[1], STEP // values.shape[1]))
    return tl.reshape(repeated, (values.shape[0], STEP))


@triton.jit
def _product(
    inner: tl.tensor, outer: tl.tensor, rows: tl.tensor, step: int, OFFSETS: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    INNER: tl.constexpr = LAYOUT.offsets if OFFSETS else LAYOUT.scales
    OUTER: tl.constexpr = LAYOUT.outer_offsets if OFFSETS else LAYOUT.outer_scales
    values = _spread(factor(inner, rows, step, INNER))
    if OUTER is not None:
        values *= _spread(factor(outer, rows, step, OUTER))
    return values


@triton.constexpr_function
def _unit(layout: packing.Layout) -> float:
    return float(_UNIT.value) if layout.levels in ("int", "int8_table") else 1.0


@triton.constexpr_function
def _level(table: tuple[float, ...], code: int) -> float:
    return table[code] if code < len(table) else 0.0


@triton.constexpr_function
def _eight_levels(table: tuple[float, ...], first: int) -> int:
    """As one int64, each plus 128."""
    return int.from_bytes(bytes(int(level) + 128 for level in table[first : first + 8]), "little", signed=True)


@triton.jit
def _field(words: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr, FACTOR: tl.constexpr) -> tl.tensor:
    """A whole number times `FACTOR`, in `_UNIT`s. Left where it is, it is a subnormal float, in units of 2 ** -149."""
    kept = (words >> (SHIFT // 16 * 16)) & (((1 << BITS) - 1) << (SHIFT % 16))
    return _from_bits(kept) * (FACTOR * _UNIT * 2.0 ** (149 - SHIFT % 16))


@triton.jit
def _decode(words: tl.tensor, SHIFT: tl.constexpr, HIGH: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """The level of the field at `SHIFT`, or what a field of the high plane adds to it."""
    if HIGH:
        values = _field(words, SHIFT, LAYOUT.high_bits, 1 << LAYOUT.low_bits)
    elif LAYOUT.levels == "int":
        values = _field(words, SHIFT, LAYOUT.low_bits, 1)
        if LAYOUT.zero_point != 0:
            values -= LAYOUT.zero_point * _UNIT
    elif LAYOUT.levels == "int8_table":
        first = tl.full(words.shape, _eight_levels(LAYOUT.table, 0), tl.int64)
        second = tl.full(words.shape, _eight_levels(LAYOUT.table, 8), tl.int64)
        eight = tl.where((words << (28 - SHIFT)) < 0, second, first)
        values = _field((eight >> (((words >> SHIFT) & 7) * 8)).to(tl.int32), 0, 8, 1) - 128 * _UNIT
    elif LAYOUT.levels == "table":
        codes, values = (words >> SHIFT) & 15, tl.zeros(words.shape, tl.float32)
        for code in tl.static_range(16):
            values = tl.where(codes == code, _level(LAYOUT.table, code), values)
    elif LAYOUT.levels == "e2m1":
        values = _small_float(words << (28 - SHIFT), 2, 1)
    elif LAYOUT.levels == "fp8_e4m3" and LAYOUT.card_has_fp8:
        values = words.to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float32)
    elif LAYOUT.levels == "fp8_e4m3":
        values = _small_float(words << 24, 4, 3)
    else:
        values = (words << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return values


@triton.jit
def _decode_all(
    words: tl.tensor, SHIFT: tl.constexpr, STRIDE: tl.constexpr, HIGH: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Every field from `SHIFT` on, `STRIDE` bits apart, along new axes of two.

    With joins, each thread decodes just what it gives the tensor core. A range of shifts would keep the compiler from
    seeing that, and the tile would go through shared memory."""
    if STRIDE == 32:
        values = _decode(words, SHIFT, HIGH, LAYOUT)
    else:
        even = _decode_all(words, SHIFT, 2 * STRIDE, HIGH, LAYOUT)
        values = tl.join(even, _decode_all(words, SHIFT + STRIDE, 2 * STRIDE, HIGH, LAYOUT))
    return values


@triton.jit
def _plane(words: tl.tensor, rows: tl.tensor, step: int, HIGH: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = LAYOUT.high_bits if HIGH else LAYOUT.low_bits
    runs = ((rows // 8).to(tl.int64) * (LAYOUT.steps * 32) + rows % 8 * 4) * BITS
    loaded = tl.load(words + runs[:, None] + tl.arange(0, 4 * BITS)[None, :] + step * (32 * BITS))
    values = _decode_all(loaded, 0, BITS, HIGH, LAYOUT)
    values = tl.reshape(values, (rows.shape[0], 4, BITS, 2, 16 // BITS))  # [row, thread, word, half, place]
    values = tl.reshape(tl.permute(values, (0, 1, 2, 4, 3)), (rows.shape[0], 4, 32 // LAYOUT.run, LAYOUT.run))
    return tl.reshape(tl.permute(values, (0, 2, 1, 3)), (rows.shape[0], STEP))


@triton.jit
def _levels(weight: tl.tuple, rows: tl.tensor, step: int, LAYOUT: tl.constexpr) -> tl.tensor:
    """Less the zero points, in the layout's `_unit`."""
    if LAYOUT.low_bits == 8:
        starts = weight[0] + rows.to(tl.int64)[:, None] * (LAYOUT.steps * STEP)
        values = _decode(tl.load(starts + tl.arange(0, STEP)[None, :] + step * STEP).to(tl.int32), 0, False, LAYOUT)
    else:
        values = _plane(weight[0], rows, step, False, LAYOUT)
    if LAYOUT.high_bits > 0:
        values += _plane(weight[1], rows, step, True, LAYOUT)
    if LAYOUT.zero_points is not None:
        ZERO_POINTS: tl.constexpr = LAYOUT.zero_points
        values -= _spread(factor(weight[4], rows, step, ZERO_POINTS) * _UNIT)
    return values


@triton.jit
def weights(weight: tl.tuple, rows: tl.tensor, step: int, LAYOUT: tl.constexpr) -> tl.tensor:
    """float32 `[rows, STEP]`. `weight` is `packing.Arrays`, and every one of `rows` must exist."""
    values = _levels(weight, rows, step, LAYOUT)
    scales = _product(weight[2], weight[3], rows, step, False, LAYOUT) * (1 / _unit(LAYOUT))
    if LAYOUT.offsets is None:
        values *= scales
    else:  # it rounds once, in every kernel alike
        offsets = weight[2] if LAYOUT.offsets.encoding == "high_nibble" else weight[5]
        values = tl.fma(values, scales, -_product(offsets, weight[6], rows, step, True, LAYOUT))
    return values


@triton.jit(do_not_specialize=["row_ids", "first", "count", "outputs"])
def widen(
    out: tl.tensor, weight: tl.tuple, row_ids: tl.tensor, first: int, count: int, outputs: int,
    LAYOUT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`count` rows of the weights: those that `row_ids` names, or without it those from `first` on."""
    places, step = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    rows = first + places
    if row_ids is not None:
        rows = tl.load(row_ids + places, places < count, 0).to(tl.int32)
    values = rounded(weights(weight, tl.minimum(rows, outputs - 1), step, LAYOUT), out.dtype.element_ty)
    columns = step * STEP + tl.arange(0, STEP)[None, :]
    inside = (places[:, None] < count) & (columns < LAYOUT.columns)
    tl.store(out + places.to(tl.int64)[:, None] * LAYOUT.columns + columns, values, inside)
