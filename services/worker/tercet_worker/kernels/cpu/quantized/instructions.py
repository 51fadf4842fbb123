"""Each instruction set's way to multiply bytes, and to look them up in a table. The sums are exact in all of them."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from tercet_worker.kernels.cpu.machine_code import Processor
from tercet_worker.kernels.cpu.quantized.emit import BYTE_LANES, filled, pick_lanes
from tercet_worker.kernels.cpu.quantized.layout import Layout
from tercet_worker.kernels.cpu.simd.intrinsics import I16, I32, Builder, Value, call
from tercet_worker.kernels.cpu.simd.target import LANES
from tercet_worker.kernels.cpu.simd.vectors import FLOAT_LANES, WORD_LANES, emit_fma

SHORT_LANES = ir.VectorType(I16, 2 * LANES)
_BITS = 32 * LANES


class Dot:
    """Adds to each lane of a running sum the product of one step's weights and activations.

    A group's steps are taken in runs: `start`, then `add` for each step, then `finish`.
    """

    kind: Any = WORD_LANES  # of a group's sum
    run = 8  # the most steps in a run
    narrow = False  # a run has a sum of its own, in 16 bits
    bias = 0  # `prepare` takes this from each level
    # How many running sums a tile keeps. More would fit in 32 registers, but the processor could then not overlap the
    # scaling of one group with the products of the next.
    registers = 10 if LANES == 8 else 16

    def prepare(self, builder: Builder, levels: Value) -> Any:
        """What `add` takes as weights, and all rows share."""
        return builder.xor(levels, filled(BYTE_LANES, -128)) if self.bias else levels

    def start(self, total: Value) -> Value:
        return filled(SHORT_LANES, 0) if self.narrow else total

    def add(self, builder: Builder, partial: Value, weights: Any, x: Value) -> Value:
        raise NotImplementedError

    def finish(self, builder: Builder, total: Value, partial: Value) -> Value:
        return builder.add(total, _add_pairs(builder, partial)) if self.narrow else partial


class _Floats(Dot):
    kind = FLOAT_LANES
    registers = 12 if LANES == 8 else 16

    def add(self, builder: Builder, partial: Value, weights: Value, x: Value) -> Value:
        return emit_fma(builder, x, weights, partial)


class _Vnni(Dot):
    registers = _Floats.registers

    def add(self, builder: Builder, partial: Value, weights: Value, x: Value) -> Value:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{_BITS}", WORD_LANES, partial, weights, x)


class _SmallPairs(Dot):
    """`vpmaddubsw` saturates at 16 bits, so a run is only as long as its worst sum fits there."""

    narrow = True

    def __init__(self, level_limit: int) -> None:
        self.run = next(run for run in (8, 4, 2, 1) if run * 2 * level_limit * 127 < 1 << 15)

    def add(self, builder: Builder, partial: Value, weights: Value, x: Value) -> Value:
        return builder.add(partial, _multiply_pairs(builder, weights, x))


class _LargePairs(Dot):
    """Two products of whole bytes can saturate, unless the weights are centred and their signs moved across."""

    bias = 128
    registers = 8 if LANES == 8 else 16

    def prepare(self, builder: Builder, levels: Value) -> tuple[Value, Value]:
        signed = super().prepare(builder, levels)
        return signed, call(builder, f"llvm.abs.v{4 * LANES}i8", BYTE_LANES, signed, ir.IntType(1)(0))

    def add(self, builder: Builder, partial: Value, weights: tuple[Value, Value], x: Value) -> Value:
        signed, size = weights
        if LANES == 8:
            x = call(builder, "llvm.x86.avx2.psign.b", BYTE_LANES, x, signed)
        else:
            x = builder.select(builder.icmp_signed("<", signed, filled(BYTE_LANES, 0)), builder.neg(x), x)
        return builder.add(partial, _add_pairs(builder, _multiply_pairs(builder, size, x)))


class _SignedDot(Dot):
    def __init__(self, level_limit: int) -> None:
        self.bias = 128 * (level_limit > 127)

    def add(self, builder: Builder, partial: Value, weights: Value, x: Value) -> Value:
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", WORD_LANES, partial, weights, x)


class _Portable(_SignedDot):
    """Widening products and pairwise sums, which every vector unit has."""

    def add(self, builder: Builder, partial: Value, weights: Value, x: Value) -> Value:
        def pairs(vector: Value) -> list[Value]:
            return [pick_lanes(builder, vector, range(first, vector.type.count, 2)) for first in (0, 1)]

        shorts = ir.VectorType(I16, 4 * LANES)
        halves = builder.add(*pairs(builder.mul(builder.sext(weights, shorts), builder.sext(x, shorts))))
        return builder.add(partial, builder.add(*(builder.sext(half, WORD_LANES) for half in pairs(halves))))


def choose_dot(processor: Processor, layout: Layout) -> Dot:
    family = processor.family
    if not layout.integer:
        return _Floats()
    if family in ("avx2", "avx512"):
        if processor.has("avx512vnni" if family == "avx512" else "avxvnni"):
            return _Vnni()
        return _SmallPairs(layout.level_limit) if layout.level_limit <= 128 else _LargePairs()
    return (_SignedDot if family and processor.has("dotprod") else _Portable)(layout.level_limit)


def _multiply_pairs(builder: Builder, unsigned: Value, signed: Value) -> Value:
    name = "llvm.x86.avx2.pmadd.ub.sw" if LANES == 8 else "llvm.x86.avx512.pmaddubs.w.512"
    return call(builder, name, SHORT_LANES, unsigned, signed)


def _add_pairs(builder: Builder, shorts: Value) -> Value:
    name = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
    return call(builder, name, WORD_LANES, shorts, filled(SHORT_LANES, 1))


def look_up(builder: Builder, processor: Processor, table: Sequence[int], codes: Value) -> Value:
    """Each byte's entry among sixteen."""
    levels = BYTE_LANES([(level + 128) % 256 - 128 for level in table] * (LANES // 4))
    names = {"avx2": "x86.avx2.pshuf.b", "avx512": "x86.avx512.pshuf.b.512", "neon": "aarch64.neon.tbl1.v16i8"}
    if processor.family:
        return call(builder, f"llvm.{names[processor.family]}", BYTE_LANES, levels, codes)
    result = filled(BYTE_LANES, 0)
    for code in range(16):
        entry = builder.shuffle_vector(levels, levels, filled(ir.VectorType(I32, 4 * LANES), code))
        result = builder.select(builder.icmp_unsigned("==", codes, filled(BYTE_LANES, code)), entry, result)
    return result


def pinned(builder: Builder, processor: Processor, vector: Value) -> Value:
    """Keeps LLVM from reordering the steps that make such values, which would spill registers."""
    if not processor.family:
        return vector
    constraint = "=w,0" if processor.family == "neon" else "=x,0" if processor.family == "avx2" else "=v,0"
    return builder.asm(ir.FunctionType(vector.type, [vector.type]), "", constraint, [vector], side_effect=True)
