"""A register of float32 lanes as a Numba type, with arithmetic that is the same in every lane.

A library's `exp` may round differently in its vector body and in its scalar tail. Here there is no scalar tail: the end
of a row is a vector with fewer live lanes.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from tercet_worker.kernels.cpu.simd.intrinsics import (
    FLOAT,
    FLOATS,
    I32,
    I64,
    INT,
    VOID,
    Builder,
    Value,
    call,
    intrinsic,
)
from tercet_worker.kernels.cpu.simd.target import LANES

Vector: TypeAlias = Any

FLOAT_LANES = ir.VectorType(ir.FloatType(), LANES)
HALF_LANES = ir.VectorType(ir.HalfType(), LANES)
WORD_LANES = ir.VectorType(I32, LANES)


SUM_LANES = 16
"""A sum along a row runs in this many lanes whatever the vector's width, so all instruction sets give the same bits."""
_SUMS = ir.VectorType(ir.FloatType(), SUM_LANES)
_EXP2_TERMS = 1.0, 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273
"""The polynomial with the least relative error for 2^r, where |r| <= 1/2."""


class _VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR, SUMS = _VectorType("tercet_vector"), _VectorType("tercet_sums")
register_model(_VectorType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _SUMS if kind == SUMS else FLOAT_LANES)
)


def _constant(value: float) -> Value:
    return FLOAT_LANES([value] * LANES)


def emit_splat(builder: Builder, value: Value) -> Value:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, I32(0))
    return builder.shuffle_vector(first, first, WORD_LANES([0] * LANES))


def emit_fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return call(builder, f"llvm.fma.v{LANES}f32", FLOAT_LANES, a, b, c)


def emit_load(builder: Builder, pointer: Value, kind: Any = FLOAT_LANES) -> Value:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def emit_load_halves(builder: Builder, pointer: Value) -> Value:
    return builder.fpext(emit_load(builder, pointer, HALF_LANES), FLOAT_LANES)


def emit_store(builder: Builder, pointer: Value, vector: Value) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def _first_lanes(builder: Builder, count: Value) -> Value:
    return builder.icmp_signed("<", WORD_LANES(list(range(LANES))), emit_splat(builder, builder.trunc(count, I32)))


def _larger(builder: Builder, a: Value, b: Value) -> Value:
    """`b`, unless `a` is larger: a NaN in `a` is dropped."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _lanes(builder: Builder, vector: Value, indices: Sequence[int], more: Value = None) -> Value:
    """Indices past the end of `vector` go on into `more`."""
    return builder.shuffle_vector(vector, more or vector, ir.VectorType(I32, len(indices))(list(indices)))


def _fold(builder: Builder, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    width = vector.type.count
    while (width := width // 2) > 0:
        vector = combine(_lanes(builder, vector, range(width)), _lanes(builder, vector, range(width, 2 * width)))
    return builder.extract_element(vector, I32(0))


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    intrinsic(VECTOR, VECTOR, VECTOR, implements=symbol)(lambda builder, a, b: getattr(builder, instruction)(a, b))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

splat = intrinsic(VECTOR, FLOAT)(emit_splat)
fma = intrinsic(VECTOR, VECTOR, VECTOR, VECTOR)(emit_fma)
maximum = intrinsic(VECTOR, VECTOR, VECTOR)(_larger)
load = intrinsic(VECTOR, FLOATS)(emit_load)
store = intrinsic(VOID, FLOATS, VECTOR)(emit_store)


@intrinsic(VECTOR, FLOATS, INT, FLOAT)
def load_first(builder: Builder, pointer: Value, count: Value, fill: Value) -> Value:
    """Read up to `count` values, and put `fill` in the lanes that are left."""
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            full, from_full = emit_load(builder, pointer), builder.block
        with part:
            arguments = pointer, I32(4), _first_lanes(builder, count), emit_splat(builder, fill)
            some, from_some = call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOAT_LANES, *arguments), builder.block
    vector = builder.phi(FLOAT_LANES)
    vector.add_incoming(full, from_full)
    vector.add_incoming(some, from_some)
    return vector


@intrinsic(VOID, FLOATS, INT, VECTOR)
def store_first(builder: Builder, pointer: Value, count: Value, vector: Value) -> None:
    """Write up to `count` lanes."""
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            emit_store(builder, pointer, vector)
        with part:
            live = _first_lanes(builder, count)
            call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), vector, pointer, I32(4), live)


@intrinsic(SUMS)
def zero_sums(builder: Builder) -> Value:
    return _SUMS([0.0] * SUM_LANES)


def _rotate_in(builder: Builder, sums: Value, update: Callable[[Value], Value]) -> Value:
    """Update the first `LANES` sums and move them to the back, so that the next vector meets the next ones.

    `lane_sum` adds lanes that lie half the width apart, so its result is the same however far they have been rotated.
    """
    updated = _lanes(builder, update(_lanes(builder, sums, range(LANES))), [lane % LANES for lane in range(SUM_LANES)])
    return _lanes(builder, sums, range(LANES, LANES + SUM_LANES), updated)


@intrinsic(SUMS, SUMS, VECTOR)
def accumulate(builder: Builder, sums: Value, vector: Value) -> Value:
    """Add the next vector of a row."""
    return _rotate_in(builder, sums, lambda first: builder.fadd(first, vector))


@intrinsic(SUMS, SUMS, VECTOR)
def accumulate_squares(builder: Builder, sums: Value, vector: Value) -> Value:
    return _rotate_in(builder, sums, lambda first: emit_fma(builder, vector, vector, first))


intrinsic(SUMS, SUMS, SUMS, implements=operator.add)(lambda builder, a, b: builder.fadd(a, b))


@intrinsic(FLOAT, SUMS)
def lane_sum(builder: Builder, sums: Value) -> Value:
    return _fold(builder, sums, builder.fadd)


@intrinsic(FLOAT, VECTOR)
def lane_max(builder: Builder, vector: Value) -> Value:
    return _fold(builder, vector, lambda a, b: _larger(builder, a, b))


@intrinsic(VECTOR, VECTOR, VECTOR, VECTOR)
def where_at_least(builder: Builder, vector: Value, floor: Value, value: Value) -> Value:
    """`value` in the lanes where `vector >= floor`, and zero in the others."""
    return builder.select(builder.fcmp_ordered(">=", vector, floor), value, _constant(0.0))


@intrinsic(VECTOR, INT, VECTOR, VECTOR)
def where_bits(builder: Builder, bits: Value, chosen: Value, other: Value) -> Value:
    """Lane `i` from `chosen` if bit `i` is set, else from `other`."""
    lanes = builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), ir.VectorType(ir.IntType(1), LANES))
    return builder.select(lanes, chosen, other)


@intrinsic(types.boolean, VECTOR, VECTOR)
def any_not_below(builder: Builder, vector: Value, floor: Value) -> Value:
    """A NaN is not below anything."""
    bits = builder.bitcast(builder.fcmp_unordered(">=", vector, floor), ir.IntType(LANES))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


@intrinsic(VECTOR, VECTOR)
def exp(builder: Builder, x: Value) -> Value:
    """e^x, as 2^n * e^r with |r| <= ln(2) / 2. A NaN stays one.

    Below -60 it is exactly zero, which keeps slow subnormal numbers out of later products. Above 80 it is e^80.
    """
    vanishes = builder.fcmp_ordered("<", x, _constant(-60.0))
    x = builder.select(builder.fcmp_ordered(">", x, _constant(80.0)), _constant(80.0), x)
    # Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits; 127 is float32's exponent bias.
    rounder = _constant(1.5 * 2**23 + 127)
    biased = emit_fma(builder, x, _constant(1 / math.log(2)), rounder)
    n = builder.fsub(biased, rounder)
    ln2_high = 355 / 512  # has so few bits that its product with n is exact
    r = emit_fma(builder, n, _constant(-ln2_high), x)
    r = emit_fma(builder, n, _constant(ln2_high - math.log(2)), r)
    series = _constant(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = emit_fma(builder, series, r, _constant(1 / math.factorial(power)))
    return builder.select(vanishes, _constant(0.0), builder.fmul(series, _power_of_two(builder, biased)))


@intrinsic(VECTOR, VECTOR, VECTOR)
def exp2_of_product(builder: Builder, x: Value, factor: Value) -> Value:
    """2^(x * factor), for a product that is not above 0. It vanishes where `exp` does, and a NaN stays one.

    It is right to 2 parts in 10^7, and has half of `exp`'s latency, which is what a loop over them waits for.
    """
    rounder = _constant(1.5 * 2**23 + 127)
    biased = emit_fma(builder, x, factor, rounder)
    minus_n = builder.fsub(rounder, biased)
    r = emit_fma(builder, x, factor, minus_n)
    square, terms = builder.fmul(r, r), [_constant(term) for term in _EXP2_TERMS]
    low, middle, high = (emit_fma(builder, r, terms[power + 1], terms[power]) for power in (0, 2, 4))
    series = emit_fma(builder, emit_fma(builder, high, square, middle), square, low)
    vanishes = builder.fcmp_ordered(">", minus_n, _constant(86.0))
    return builder.select(vanishes, _constant(0.0), builder.fmul(series, _power_of_two(builder, biased)))


def _power_of_two(builder: Builder, biased: Value) -> Value:
    return builder.bitcast(builder.shl(builder.bitcast(biased, WORD_LANES), WORD_LANES([23] * LANES)), FLOAT_LANES)


@intrinsic(FLOAT, FLOAT)
def to_single(builder: Builder, value: Value) -> Value:
    """Round to float32, so that a scalar comparison agrees with a vector's."""
    return value


@intrinsic(FLOAT, types.uint16)
def from_half(builder: Builder, bits: Value) -> Value:
    return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())


@intrinsic(FLOAT, INT)
def float_from_bits(builder: Builder, bits: Value) -> Value:
    return builder.bitcast(builder.trunc(bits, I32), ir.FloatType())
