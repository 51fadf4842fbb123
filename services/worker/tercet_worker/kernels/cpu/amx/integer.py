"""Multiplies a band of rounded rows by a slab of unpacked weights, in place of `tiles.emit_multiply_unpacked`.

Tiles 0 to 3 hold one group's integer sums for 16 rows and a whole panel, 4 and 5 the activations, and 6 and 7 the
weights. The sums are exact, and `emit_add_group` adds them to the float32 ones, so the bits are the vector kernels'.
A last block of fewer rows is multiplied whole, and the sums of whatever lies past its end are never read.
"""

from tercet_worker.kernels.cpu.amx import instructions as amx
from tercet_worker.kernels.cpu.amx.instructions import CACHE_LINE, ROW_BYTES, TILE_ROWS
from tercet_worker.kernels.cpu.machine_code import Processor
from tercet_worker.kernels.cpu.quantized.emit import at, load, repeat, store
from tercet_worker.kernels.cpu.quantized.instructions import choose_dot
from tercet_worker.kernels.cpu.quantized.layout import Layout
from tercet_worker.kernels.cpu.quantized.panel import VECTORS, Unit, each_unit
from tercet_worker.kernels.cpu.quantized.rounding import CORRECTION
from tercet_worker.kernels.cpu.quantized.tiles import Operands, emit_add_group
from tercet_worker.kernels.cpu.simd.intrinsics import I32, I64, Builder, Value
from tercet_worker.kernels.cpu.simd.target import LANES, QUANTIZED_PANEL, STATISTICS_BYTES
from tercet_worker.kernels.cpu.simd.vectors import FLOAT_LANES, WORD_LANES, emit_splat

_VECTOR_BYTES, _PANEL_BYTES = 4 * LANES, 4 * QUANTIZED_PANEL  # of a word for each output
_X, _WEIGHTS = 4, 6
PROBE = Operands(None, None, None, pitch=17, rows=17, weights=None, columns=256, prefetch=None, prefetch_bytes=64)
"""Arguments that reach each of `emit_multiply`'s instructions."""


def suits(processor: Processor, layout: Layout) -> bool:
    """The activations' corrections must be those for unsigned levels, as they are wherever there is VNNI."""
    return layout.integer and not choose_dot(processor, layout).bias


def emit_multiply(processor: Processor, layout: Layout, builder: Builder, *arguments: Value) -> None:
    operands, plain = Operands(*arguments), layout.unpacked()
    depth, per_unit = min(layout.group, ROW_BYTES), layout.unit // layout.group
    wholes = amx.stack_bytes(builder, TILE_ROWS * _PANEL_BYTES)
    groups = builder.udiv(operands.columns, I64(layout.group))
    shares = builder.mul(amx.divide_up(builder, operands.rows, I64(TILE_ROWS)), groups)
    lines = amx.divide_up(builder, operands.prefetch_bytes, builder.mul(shares, I64(CACHE_LINE)))
    shapes = [(TILE_ROWS, _VECTOR_BYTES)] * 4 + [(TILE_ROWS, depth)] * 2 + [(depth // 4, _VECTOR_BYTES)] * 2
    with amx.configured(builder, shapes):
        for block, height in amx.each_block(builder, operands.rows):
            own = operands._replace(
                sums=at(builder, operands.sums, (block, TILE_ROWS * _PANEL_BYTES)),
                codes=at(builder, operands.codes, (block, TILE_ROWS * layout.group)),
                statistics=at(builder, operands.statistics, (block, TILE_ROWS * STATISTICS_BYTES)),
                rows=height,
            )
            _multiply_group(builder, plain, own, I64(0))
            for unit in each_unit(builder, processor, plain, operands.weights, operands.columns):
                for group in range(per_unit):
                    number = at(builder, I64(group), (unit.number, per_unit))
                    for vector in range(VECTORS):
                        amx.store_tile(builder, vector, at(builder, wholes, vector * _VECTOR_BYTES), _PANEL_BYTES)
                    # The tiles work on the next group while the vector units scale this one.
                    following = at(builder, number, 1)
                    with builder.if_then(builder.icmp_unsigned("<", following, groups)):
                        _multiply_group(builder, plain, own, following)
                    amx.prefetch_lines(builder, operands.prefetch, at(builder, number, (block, groups)), lines)
                    _add_group(unit, own, wholes, group, number)


def _multiply_group(builder: Builder, plain: Layout, operands: Operands, number: Value) -> None:
    size, per_unit = plain.group, I64(plain.unit // plain.group)
    x = at(builder, operands.codes, (builder.mul(number, operands.pitch), size))
    unit, group = builder.udiv(number, per_unit), builder.urem(number, per_unit)
    weights = at(builder, operands.weights, (unit, plain.unit_bytes), (group, size * QUANTIZED_PANEL))
    for step, column in enumerate(range(0, size, ROW_BYTES)):
        amx.load_tile(builder, _X + step % 2, at(builder, x, column), size)
        for vector in range(VECTORS):
            if not step:
                amx.zero_tile(builder, vector)
            levels = at(builder, weights, column * QUANTIZED_PANEL + vector * _VECTOR_BYTES)
            amx.load_tile(builder, _WEIGHTS + vector % 2, levels, _PANEL_BYTES)
            amx.add_product(builder, "tdpbsud", vector, _X + step % 2, _WEIGHTS + vector % 2)


def _add_group(unit: Unit, operands: Operands, wholes: Value, group: int, number: Value) -> None:
    """`group` counts within the unit, and `number` within the slab."""
    builder, factors = unit.builder, [unit.factors(group, vector) for vector in range(VECTORS)]
    statistics = at(builder, operands.statistics, (builder.mul(number, operands.pitch), STATISTICS_BYTES))
    for row in repeat(builder, operands.rows):
        record = at(builder, statistics, (row, STATISTICS_BYTES))
        products, sums = (at(builder, start, (row, _PANEL_BYTES)) for start in (wholes, operands.sums))
        correction = emit_splat(builder, load(builder, record, I32, CORRECTION)) if unit.layout.zero else None
        for place, (scale, offset) in zip(range(0, _PANEL_BYTES, _VECTOR_BYTES), factors, strict=True):
            whole, total = load(builder, products, WORD_LANES, place), load(builder, sums, FLOAT_LANES, place)
            whole = builder.add(whole, correction) if correction else whole
            store(builder, sums, emit_add_group(builder, total, whole, record, scale, offset), place)
