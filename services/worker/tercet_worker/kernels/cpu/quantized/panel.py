"""Reads a packed panel in vectors of `LANES` outputs: for the tiles, to unpack it, and to take one row out of it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from llvmlite import ir

from tercet_worker.kernels.cpu.machine_code import Processor
from tercet_worker.kernels.cpu.quantized.emit import BYTE_LANES, at, filled, load, repeat, store
from tercet_worker.kernels.cpu.quantized.instructions import look_up
from tercet_worker.kernels.cpu.quantized.layout import PANEL, FieldName, Layout
from tercet_worker.kernels.cpu.simd.intrinsics import I8, I16, I64, Builder, Value
from tercet_worker.kernels.cpu.simd.target import LANES
from tercet_worker.kernels.cpu.simd.vectors import FLOAT_LANES, HALF_LANES, WORD_LANES

VECTORS = PANEL // LANES
E4M3_GAIN = 256.0
"""An E4M3 number's bits, moved into a float16, stand for a value that is this many times too small."""
_BYTES, _SHORTS = ir.VectorType(I8, LANES), ir.VectorType(I16, LANES)


class Unit(NamedTuple):
    """Emits loads from one unit. `first` and a method's `vector` add up to the index of a vector in the panel."""

    builder: Builder
    processor: Processor
    layout: Layout
    block_address: Value
    address: Value
    number: Value  # in the panel
    first: Value = I64(0)

    def chunk_address(self, chunk: Value) -> Value:
        layout = self.layout
        vector_bytes = LANES * (4 if layout.integer else layout.bits // 8)
        return at(self.builder, self.address, (chunk, layout.chunk_bytes), (self.first, vector_bytes))

    def levels(self, chunk_address: Value, step: int, vector: int) -> Value:
        """Four unsigned bytes for each output; or for FP8 a float, which is short of any `E4M3_GAIN`."""
        builder, layout = self.builder, self.layout
        if layout.code_type == "float32":
            return load(builder, chunk_address, FLOAT_LANES, 4 * (step * PANEL + vector * LANES))
        if not layout.integer:
            codes = load(builder, chunk_address, _BYTES, step * PANEL + vector * LANES)
            return _widen_fp8(builder, codes, e4m3=layout.code_type == "fp8_e4m3")
        words = filled(WORD_LANES, 0)
        for shift, width, start in layout.planes:
            line, source = divmod(step * width, 8)
            bits = load(builder, chunk_address, WORD_LANES, start + 4 * (line * PANEL + vector * LANES))
            bits = (builder.lshr if source > shift else builder.shl)(bits, filled(WORD_LANES, abs(source - shift)))
            words = builder.or_(words, builder.and_(bits, filled(WORD_LANES, byte_mask(width) << shift)))
        codes = builder.bitcast(words, BYTE_LANES)
        return look_up(builder, self.processor, layout.table, codes) if layout.table else codes

    def factors(self, group: int, vector: int) -> tuple[Value | None, Value | None]:
        """The group's scale, and all that is subtracted from a scaled level. None where the format has none."""
        builder, values = self.builder, {}
        for name, dtype in self.layout.fine:
            stored = self._field(self.address, name, dtype, group * PANEL + vector * LANES)
            if name == "scale_and_offset":
                values["scale"] = _to_floats(builder, builder.and_(stored, filled(_BYTES, 15)), dtype)
                values["offset"] = _to_floats(builder, builder.lshr(stored, filled(_BYTES, 4)), dtype)
            else:
                values[name] = _to_floats(builder, stored, dtype)
        for name, dtype in self.layout.coarse:
            stored = self._field(self.block_address, name, dtype, vector * LANES, coarse=True)
            values[name] = builder.fmul(values[name], _to_floats(builder, stored, dtype))
        scale, offset, zero = values.get("scale"), values.get("offset"), values.get("zero_point")
        if zero:
            zero = builder.fmul(zero, scale) if scale else zero
            offset = builder.fadd(offset, zero) if offset else zero
        return scale, offset

    def _field(self, base: Value, name: FieldName, dtype: torch.dtype, index: int, *, coarse: bool = False) -> Value:
        start = at(self.builder, base, (self.first, LANES * dtype.itemsize))
        kind = ir.VectorType(ir.IntType(8 * dtype.itemsize), LANES)
        return load(self.builder, start, kind, self.layout.field_start(name, coarse=coarse) + index * dtype.itemsize)


def byte_mask(width: int) -> int:
    """The low bits of each byte of a word."""
    return ((1 << width) - 1) * 0x01010101


def _widen_fp8(builder: Builder, codes: Value, *, e4m3: bool) -> Value:
    bits = builder.shl(builder.sext(codes, _SHORTS), filled(_SHORTS, 7 if e4m3 else 8))
    if e4m3:  # the sign has spread into the exponent's first bit
        bits = builder.and_(bits, filled(_SHORTS, ~0x4000))
    return builder.fpext(builder.bitcast(bits, HALF_LANES), FLOAT_LANES)


def _to_floats(builder: Builder, bits: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float16:
        return builder.fpext(builder.bitcast(bits, HALF_LANES), FLOAT_LANES)
    if dtype == torch.float8_e4m3fn:
        return builder.fmul(_widen_fp8(builder, bits, e4m3=True), filled(FLOAT_LANES, E4M3_GAIN))
    words = (builder.sext if dtype == torch.int8 else builder.zext)(bits, WORD_LANES)
    if not dtype.is_floating_point:
        return builder.sitofp(words, FLOAT_LANES)
    shift = {torch.float32: 0, torch.bfloat16: 16, torch.float8_e8m0fnu: 23}[dtype]
    return builder.bitcast(builder.shl(words, filled(WORD_LANES, shift)), FLOAT_LANES)


def each_unit(builder: Builder, processor: Processor, layout: Layout, panel: Value, columns: Value) -> Iterator[Unit]:
    units = layout.block // layout.unit
    for block in repeat(builder, builder.udiv(columns, I64(layout.block))):
        start = at(builder, panel, (block, layout.block_bytes))
        for unit in repeat(builder, units):
            address = at(builder, start, layout.header_bytes, (unit, layout.unit_bytes))
            yield Unit(builder, processor, layout, start, address, at(builder, unit, (block, units)))


def emit_unpack(
    builder: Builder, processor: Processor, layout: Layout, out: Value, panel: Value, columns: Value
) -> None:
    """Write some of a panel's blocks in `layout.unpacked()`."""
    plain = layout.unpacked()
    for unit in each_unit(builder, processor, layout, panel, columns):
        place = at(builder, out, (unit.number, plain.unit_bytes))
        for chunk in repeat(builder, layout.unit // layout.chunk):
            source, lines = unit.chunk_address(chunk), at(builder, place, (chunk, plain.chunk_bytes))
            for vector in range(VECTORS):
                # All the loads come first, since LLVM would repeat any that follows a store.
                steps = [unit.levels(source, step, vector) for step in range(layout.chunk // layout.step)]
                for step, levels in enumerate(steps):
                    store(builder, lines, levels, 4 * (step * PANEL + vector * LANES))
        for group in range(layout.unit // layout.group):
            for vector in range(VECTORS):
                for (name, _), value in zip(plain.fine, filter(None, unit.factors(group, vector)), strict=True):
                    store(builder, place, value, plain.field_start(name) + 4 * (group * PANEL + vector * LANES))


def emit_read_row(
    builder: Builder, processor: Processor, layout: Layout, out: Value, panel: Value, columns: Value, output: Value
) -> None:
    """Write one of a panel's outputs as float32 weights."""
    lane = builder.urem(output, I64(LANES))
    for whole in each_unit(builder, processor, layout, panel, columns):
        unit = whole._replace(first=builder.udiv(output, I64(LANES)))
        factors = [unit.factors(group, 0) for group in range(layout.unit // layout.group)]
        for chunk in repeat(builder, layout.unit // layout.chunk):
            source = unit.chunk_address(chunk)
            place = at(builder, out, (unit.number, 4 * layout.unit), (chunk, 4 * layout.chunk))
            for column in range(layout.chunk):
                values = unit.levels(source, column // layout.step, 0)
                if layout.integer:
                    words = builder.lshr(builder.bitcast(values, WORD_LANES), filled(WORD_LANES, column % 4 * 8))
                    words = builder.sub(builder.and_(words, filled(WORD_LANES, 255)), filled(WORD_LANES, layout.zero))
                    values = builder.sitofp(words, FLOAT_LANES)
                scale, offset = factors[column // layout.group]
                values = builder.fmul(values, scale) if scale else values
                values = builder.fsub(values, offset) if offset else values
                store(builder, place, builder.extract_element(values, lane), 4 * column)
