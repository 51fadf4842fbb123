"""Multiplies a few rounded rows by a panel, and adds the result to float32 sums `[rows, PANEL]`.

The registers hold one group's integer sums. The float32 sums stay in memory, and are touched once for each group.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from numba.core import cgutils

from tercet_worker.kernels.cpu.machine_code import Processor
from tercet_worker.kernels.cpu.quantized.emit import BYTE_LANES, F32, at, filled, load, load_constant, repeat, store
from tercet_worker.kernels.cpu.quantized.instructions import Dot, choose_dot, pinned
from tercet_worker.kernels.cpu.quantized.layout import PANEL, Layout
from tercet_worker.kernels.cpu.quantized.panel import VECTORS, Unit, each_unit
from tercet_worker.kernels.cpu.quantized.rounding import CORRECTION, SCALE, SUM
from tercet_worker.kernels.cpu.simd.intrinsics import I8, I32, I64, Builder, Value, emit_cases, emit_prefetch
from tercet_worker.kernels.cpu.simd.target import LANES, PACKED_ROWS, STATISTICS_BYTES, STREAMING
from tercet_worker.kernels.cpu.simd.vectors import FLOAT_LANES, emit_fma, emit_splat

_CACHE_LINE = 64
_PREFETCH_BYTES = 4096


class Operands(NamedTuple):
    """A tile's arguments. `codes` and `statistics` are those of its first row and first group."""

    sums: Value
    codes: Value
    statistics: Value
    pitch: Value
    rows: Value
    weights: Value
    columns: Value
    prefetch: Value  # an unpacked tile fetches from here on...
    prefetch_bytes: Value  # ...so many bytes, which are at most half of what its columns take when packed


def unpacked_rows(processor: Processor, layout: Layout) -> int:
    """The height of a tile on unpacked weights."""
    return min(6, choose_dot(processor, layout).registers // 2)


def emit_multiply_packed(builder: Builder, processor: Processor, layout: Layout, *arguments: Value) -> None:
    """Bound by memory, so it prefetches just ahead of itself."""
    operands, dot = Operands(*arguments), choose_dot(processor, layout)
    share = layout.block_bytes * layout.unit // layout.block  # a unit's bytes, with its part of the block's header
    for rows in emit_cases(builder, operands.rows, range(1, PACKED_ROWS + 1)):
        tile = _Tile(operands, dot, rows)
        passes = layout.block // layout.chunk * tile.slices
        count = -(-layout.block_bytes // (passes * _CACHE_LINE))
        prefetcher = _Prefetcher(builder, count, I64(-(-layout.block_bytes // (passes * count))), keep=not STREAMING)
        for unit in each_unit(builder, processor, layout, operands.weights, operands.columns):
            prefetcher.move_to(at(builder, operands.weights, (unit.number, share), _PREFETCH_BYTES))
            tile.add_unit(unit, prefetcher)


def emit_multiply_unpacked(builder: Builder, processor: Processor, layout: Layout, *arguments: Value) -> None:
    """The tiles that share some unpacked weights also share the fetching of the next packed ones."""
    operands, dot = Operands(*arguments), choose_dot(processor, layout)
    chunks = builder.udiv(operands.columns, I64(layout.chunk))
    for rows in emit_cases(builder, operands.rows, range(1, unpacked_rows(processor, layout) + 1)):
        tile = _Tile(operands, dot, rows)
        count = -(-layout.block_bytes // (2 * layout.block // layout.chunk * tile.slices * _CACHE_LINE))
        spacing = builder.udiv(operands.prefetch_bytes, builder.mul(chunks, I64(tile.slices * count)))
        prefetcher = _Prefetcher(builder, count, at(builder, spacing, 1), keep=True)
        prefetcher.move_to(operands.prefetch)
        for unit in each_unit(builder, processor, layout.unpacked(), operands.weights, operands.columns):
            tile.add_unit(unit, prefetcher)


def emit_add_group(
    builder: Builder, total: Value, whole: Value, statistics: Value, scale: Value | None, offset: Value | None
) -> Value:
    """Add one group's corrected integer sums to the float32 ones. Every integer tile does so here."""
    term = builder.sitofp(whole, FLOAT_LANES)
    term = builder.fmul(term, scale) if scale else term
    total = emit_fma(builder, term, emit_splat(builder, load_constant(builder, statistics, F32, SCALE)), total)
    if offset:
        total = emit_fma(
            builder, builder.fneg(offset), emit_splat(builder, load_constant(builder, statistics, F32, SUM)), total
        )
    return total


class _Prefetcher:
    """Spreads `count` prefetches, `spacing` bytes apart, over each pass through a chunk."""

    def __init__(self, builder: Builder, count: int, spacing: Value, *, keep: bool) -> None:
        self._builder, self._count, self._spacing, self._keep = builder, count, spacing, keep
        self._next = cgutils.alloca_once(builder, I64)

    def move_to(self, address: Value) -> None:
        self._builder.store(address, self._next)

    def emit_share(self, step: int, steps: int) -> None:
        builder = self._builder
        for _ in range(self._count * step // steps, self._count * (step + 1) // steps):
            address = builder.load(self._next)
            emit_prefetch(builder, builder.inttoptr(address, I8.as_pointer()), keep=self._keep)
            self.move_to(builder.add(address, self._spacing))


class _Tile:
    """Emits code for some rows. A panel that is too wide for the registers is taken in slices."""

    def __init__(self, operands: Operands, dot: Dot, rows: int) -> None:
        self._operands, self._dot, self._rows = operands, dot, rows
        self.slices = next(slices for slices in (1, 2, 4) if rows * VECTORS // slices <= dot.registers)
        self._vectors = VECTORS // self.slices

    def _cells(self) -> Iterator[tuple[int, int]]:
        return ((row, vector) for row in range(self._rows) for vector in range(self._vectors))

    def add_unit(self, unit: Unit, prefetcher: _Prefetcher) -> None:
        builder, groups = unit.builder, unit.layout.unit // unit.layout.group
        for piece in repeat(builder, self.slices):
            sliced = unit._replace(first=builder.mul(piece, I64(self._vectors)))
            for group in range(groups):
                index = builder.mul(at(builder, I64(group), (unit.number, groups)), self._operands.pitch)
                self._add_group(sliced, group, index, prefetcher)

    def _add_group(self, unit: Unit, group: int, index: Value, prefetcher: _Prefetcher) -> None:
        builder, layout, operands, dot = unit.builder, unit.layout, self._operands, self._dot
        codes = at(builder, operands.codes, (index, layout.activation_bytes))
        statistics = at(builder, operands.statistics, (index, STATISTICS_BYTES))

        def correction(row: int) -> Value:
            return emit_splat(builder, load(builder, statistics, I32, row * STATISTICS_BYTES + CORRECTION))

        # Starting from the correction saves an addition, but beside narrow sums it would take up registers.
        corrected = layout.zero != dot.bias
        starts = [correction(row) if corrected and not dot.narrow else filled(dot.kind, 0) for row in range(self._rows)]
        totals = {cell: cgutils.alloca_once(builder, dot.kind) for cell in self._cells()}
        for (row, _), total in totals.items():
            builder.store(starts[row], total)
        steps = min(layout.group, layout.chunk) // layout.step
        for chunk in repeat(builder, max(1, layout.group // layout.chunk)):
            x, weights = at(builder, codes, (chunk, 4 * steps)), unit.chunk_address(chunk)
            remaining = iter(range(group * steps, (group + 1) * steps))
            while run := list(islice(remaining, dot.run)):
                partial = {cell: dot.start(builder.load(total)) for cell, total in totals.items()}
                for step in run:
                    prefetcher.emit_share(step, layout.chunk // layout.step)
                    self._add_step(unit, partial, weights, step, x, 4 * (step % steps))
                for cell, total in totals.items():
                    builder.store(dot.finish(builder, builder.load(total), partial[cell]), total)

        sums = at(builder, operands.sums, (unit.first, 4 * LANES))
        for vector in range(self._vectors):
            scale, offset = unit.factors(group, vector)
            for row in range(self._rows):
                place, whole = 4 * (row * PANEL + vector * LANES), builder.load(totals[row, vector])
                total = load(builder, sums, FLOAT_LANES, place)
                if not layout.integer:
                    total = emit_fma(builder, whole, scale, total) if scale else builder.fadd(total, whole)
                else:
                    whole = builder.add(whole, correction(row)) if corrected and dot.narrow else whole
                    record = at(builder, statistics, row * STATISTICS_BYTES)
                    total = emit_add_group(builder, total, whole, record, scale, offset)
                store(builder, sums, total, place)

    def _add_step(
        self, unit: Unit, partial: dict[tuple[int, int], Value], weights: Value, step: int, x: Value, offset: int
    ) -> None:
        builder, layout, dot = unit.builder, unit.layout, self._dot
        vectors = [dot.prepare(builder, unit.levels(weights, step, vector)) for vector in range(self._vectors)]
        for row in range(self._rows):
            word = load(builder, x, I32 if layout.integer else F32, row * layout.activation_bytes + offset)
            values = builder.bitcast(emit_splat(builder, word), BYTE_LANES if layout.integer else FLOAT_LANES)
            for index, vector in enumerate(vectors):
                added = dot.add(builder, partial[row, index], vector, values)
                partial[row, index] = pinned(builder, unit.processor, added)
