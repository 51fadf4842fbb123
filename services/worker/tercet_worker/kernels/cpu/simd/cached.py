"""The numbers in a cache, which are float16 or FP8. Each intrinsic goes by the type of its `Cached` pointer.

An FP8 code's bits, moved into place, are a float16 of 1/256 its value, even if it is subnormal. So both kinds are read
as float16, and `read_scale` makes up the rest. No code is read as a NaN.
"""

import itertools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from tercet_worker.kernels.base import FP8_MAX
from tercet_worker.kernels.cpu.simd.intrinsics import (
    BYTES,
    FLOAT,
    HALVES,
    I8,
    I16,
    I32,
    VOID,
    Builder,
    Value,
    call,
    intrinsic,
)
from tercet_worker.kernels.cpu.simd.target import LANES, STRIP
from tercet_worker.kernels.cpu.simd.vectors import FLOAT_LANES, HALF_LANES, emit_load, emit_load_halves, emit_store

CACHED = object()
"""Stands for either pointer among the parameters of `for_both_caches`."""
_F32 = ir.FloatType()
_HALF_MAX = 65504.0


def for_both_caches(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    """As `intrinsic`."""

    def register(emit: Callable[..., Value]) -> Callable[..., Any]:
        first, *others = itertools.product(*((HALVES, BYTES) if one is CACHED else (one,) for one in parameters))
        handle = intrinsic(result, *first)(emit)
        for kinds in others:
            intrinsic(result, *kinds, implements=handle)(emit)
        return handle

    return register


def item_bytes(pointer: Value) -> int:
    return int(pointer.type.pointee.width) // 8


def _emit_half_bits(builder: Builder, codes: Value, kind: Any) -> Value:
    """`kind` is an int16 or a vector of them. Widening copies the sign, and the mask clears the exponent's copy."""
    return builder.and_(builder.shl(builder.sext(codes, kind), kind(7)), kind(~0x4000))


def emit_load_cached(builder: Builder, pointer: Value) -> Value:
    if item_bytes(pointer) == 2:
        return emit_load_halves(builder, pointer)
    bits = _emit_half_bits(builder, emit_load(builder, pointer, ir.VectorType(I8, LANES)), ir.VectorType(I16, LANES))
    return builder.fpext(builder.bitcast(bits, HALF_LANES), FLOAT_LANES)


@for_both_caches(types.uint16, CACHED)
def read_half(builder: Builder, pointer: Value) -> Value:
    bits = builder.load(pointer)
    return bits if item_bytes(pointer) == 2 else _emit_half_bits(builder, bits, I16)


@for_both_caches(HALVES, CACHED)
def as_halves(builder: Builder, pointer: Value) -> Value:
    """Null for FP8."""
    return pointer if item_bytes(pointer) == 2 else I16.as_pointer()(None)


@for_both_caches(VOID, HALVES, CACHED)
def copy_as_halves(builder: Builder, out: Value, pointer: Value) -> None:
    """`STRIP` numbers."""
    bits = emit_load(builder, pointer, ir.VectorType(pointer.type.pointee, STRIP))
    emit_store(
        builder, out, bits if item_bytes(pointer) == 2 else _emit_half_bits(builder, bits, ir.VectorType(I16, STRIP))
    )


@for_both_caches(FLOAT, CACHED, FLOAT)
def read_scale(builder: Builder, pointer: Value, scale: Value) -> Value:
    """What to multiply the numbers by that are read there, if they were written with this `scale`."""
    return _F32(1.0) if item_bytes(pointer) == 2 else builder.fmul(scale, _F32(256.0))


@for_both_caches(VOID, CACHED, FLOAT, FLOAT)
def write_cached(builder: Builder, pointer: Value, value: Value, scale: Value) -> None:
    """It saturates: attention multiplies masked values by zero, so they have to be finite. float16 has no scale."""
    if item_bytes(pointer) == 2:
        builder.store(_emit_half(builder, value), pointer)
    else:
        builder.store(_emit_fp8(builder, builder.fdiv(value, scale)), pointer)


def _emit_half(builder: Builder, value: Value) -> Value:
    for comparison, limit in ((">", _F32(-_HALF_MAX)), ("<", _F32(_HALF_MAX))):
        value = builder.select(builder.fcmp_ordered(comparison, value, limit), value, limit)
    return builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)


def _emit_fp8(builder: Builder, value: Value) -> Value:
    value = builder.select(builder.fcmp_ordered("ord", value, value), value, _F32(0.0))
    size = call(builder, "llvm.fabs.f32", _F32, value)
    size = builder.select(builder.fcmp_ordered("<", size, _F32(FP8_MAX)), size, _F32(FP8_MAX))
    # A normal number changes its exponent's bias from 127 to 7 and loses 20 bits, with a tie going to the even code.
    bits = builder.bitcast(size, I32)
    odd = builder.and_(builder.lshr(bits, I32(20)), I32(1))
    normal = builder.lshr(builder.add(builder.add(bits, odd), I32(0x7FFFF - (120 << 23))), I32(20))
    # The last bit of 2^14 is worth the smallest subnormal one, so the sum's low byte is its code.
    subnormal = builder.bitcast(builder.fadd(size, _F32(2.0**14)), I32)
    code = builder.select(builder.fcmp_ordered("<", size, _F32(2.0**-6)), subnormal, normal)
    sign = builder.and_(builder.lshr(builder.bitcast(value, I32), I32(24)), I32(0x80))
    return builder.trunc(builder.or_(code, sign), I8)
