"""Rounds a row of activations to 8 bits, with a scale for each group. Nothing in it depends on another row.

The result lies group by group, so that a tile finds all its rows at fixed offsets from two addresses:

    codes        int8 [groups, pitch, group]; for FP8 weights, the float32 values as they came
    statistics   [groups, pitch] of a float32 scale, an int32 correction and a float32 sum

The correction turns a dot product with the levels into one with the levels less their zero.
"""

from llvmlite import ir

from tercet_worker.kernels.cpu.machine_code import Processor
from tercet_worker.kernels.cpu.quantized.emit import F32, at, filled, load, repeat, store
from tercet_worker.kernels.cpu.quantized.instructions import choose_dot
from tercet_worker.kernels.cpu.quantized.layout import Layout
from tercet_worker.kernels.cpu.simd.intrinsics import I8, I32, I64, Builder, Value, call
from tercet_worker.kernels.cpu.simd.target import STATISTICS_BYTES

SCALE, CORRECTION, SUM = range(0, STATISTICS_BYTES, 4)
_SMALLEST = 0x0D800000  # the bits of 2^-100, by which 127 can still be divided
_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, and leaves that in the low bits


def emit_round_row(
    builder: Builder,
    processor: Processor,
    layout: Layout,
    codes: Value,
    statistics: Value,
    pitch: Value,
    x: Value,
    columns: Value,
) -> None:
    """A group that holds a NaN or an infinity gets one as its scale, so all the row's results are NaN."""
    size = layout.group
    floats, words = ir.VectorType(F32, size), ir.VectorType(I32, size)
    for group in repeat(builder, builder.udiv(columns, I64(size))):
        values, index = load(builder, at(builder, x, (group, 4 * size)), floats), builder.mul(group, pitch)
        place = at(builder, codes, (index, layout.activation_bytes))
        if not layout.integer:
            store(builder, place, values)
            continue
        sizes = builder.and_(builder.bitcast(values, words), filled(words, 0x7FFFFFFF))
        bits = call(builder, f"llvm.vector.reduce.umax.v{size}i32", I32, sizes)
        largest = builder.bitcast(call(builder, "llvm.umax.i32", I32, bits, I32(_SMALLEST)), F32)
        inverse = builder.insert_element(floats(None), builder.fdiv(F32(127), largest), I32(0))
        scaled = builder.fmul(values, builder.shuffle_vector(inverse, inverse, filled(words, 0)))
        rounder = filled(floats, _ROUNDER)
        whole = builder.sub(builder.bitcast(builder.fadd(scaled, rounder), words), builder.bitcast(rounder, words))
        store(builder, place, builder.trunc(whole, ir.VectorType(I8, size)))

        total = call(builder, f"llvm.vector.reduce.add.v{size}i32", I32, whole)
        scale, record = builder.fdiv(largest, F32(127)), at(builder, statistics, (index, STATISTICS_BYTES))
        store(builder, record, scale, SCALE)
        store(builder, record, builder.mul(total, I32(choose_dot(processor, layout).bias - layout.zero)), CORRECTION)
        store(builder, record, builder.fmul(builder.sitofp(total, F32), scale), SUM)
