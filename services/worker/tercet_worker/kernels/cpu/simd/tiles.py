"""Small matrix products whose sums stay in registers: the inner loops of linear layers and attention.

Each output is one chain of fused multiply-adds from the first term to the last, however many rows the tile has. That is
why a row's result does not depend on the rows beside it.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from tercet_worker.kernels.cpu.simd.cached import CACHED, emit_load_cached, for_both_caches, item_bytes
from tercet_worker.kernels.cpu.simd.intrinsics import (
    FLOATS,
    I8,
    I16,
    I64,
    INT,
    INTS,
    VOID,
    Builder,
    Value,
    call,
    emit_cases,
    emit_prefetch,
    intrinsic,
)
from tercet_worker.kernels.cpu.simd.target import (
    ATTENTION_ROWS,
    ATTENTION_VECTORS,
    ATTENTION_WIDTH,
    LANES,
    LINEAR_ROWS,
    LINEAR_UNROLL,
    PANEL,
    PANEL_VECTORS,
    STREAMING,
    STRIP,
)
from tercet_worker.kernels.cpu.simd.vectors import (
    FLOAT_LANES,
    WORD_LANES,
    emit_fma,
    emit_load,
    emit_load_halves,
    emit_splat,
    emit_store,
)

BFLOAT16, FLOAT16, FLOAT32 = range(3)
MAX_STREAMS, WIDE_TILE_SIZE = 4, 2 * LINEAR_ROWS // 3
"""A wide tile has at most so many panels, and so many rows times panels, which leaves registers to unpack them in."""
_CACHE_LINE = 64
_STREAM_LEAD = 256
"""Bytes. Prefetching further ahead would take the place of the hardware's own, which has more room."""
KEY_SPAN = min(ATTENTION_WIDTH, _CACHE_LINE // 2)
"""A key tile prefetches from one place for so many of its keys."""


class _Tile:
    """Emits code for `rows` by `vectors` running sums."""

    def __init__(self, builder: Builder, rows: int, vectors: int) -> None:
        self._builder = builder
        zero = FLOAT_LANES([0.0] * LANES)
        self._sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(vectors)] for _ in range(rows)]

    def add_products(self, column: Value, stride: Value, vectors: Iterable[Value]) -> None:
        """`sums[row] += column[row * stride] * vectors`, where the vectors are loaded as they are asked for.

        The sums leave few registers, so those hold the tile's shorter side, and the longer one passes through one more.
        """
        builder, height, width = self._builder, len(self._sums), len(self._sums[0])
        factors = (emit_splat(builder, builder.load(_step(builder, column, I64(row), stride))) for row in range(height))
        if height < width:
            held = list(enumerate(factors))
            pairs = ((factor, vector) for vector in enumerate(vectors) for factor in held)
        else:
            held = list(enumerate(vectors))
            _emit_barrier(builder)
            pairs = ((factor, vector) for factor in enumerate(factors) for vector in held)
        for (row, factor), (index, vector) in pairs:
            total = self._sums[row][index]
            builder.store(emit_fma(builder, factor, vector, builder.load(total)), total)

    def store(self, out: Value, stride: Value) -> None:
        builder = self._builder
        for row, sums in enumerate(self._sums):
            start = _step(builder, out, I64(row), stride)
            for index, total in enumerate(sums):
                emit_store(builder, builder.gep(start, [I64(index * LANES)]), builder.load(total))


def _outlined(emit: Callable[..., None]) -> Callable[..., None]:
    """Emit the code as a function that is never inlined.

    LLVM takes a loop behind a switch to run seldom, so it would spill a tile's sums to keep its caller's constants.
    """

    @functools.wraps(emit)
    def emit_call(builder: Builder, *arguments: Value) -> None:
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        function = ir.Function(builder.module, kind, builder.module.get_unique_name(emit.__name__))
        function.linkage = "internal"
        function.attributes.add("noinline")
        function.attributes.add("optsize")  # LLVM's own unrolling spills them too
        inner = ir.IRBuilder(function.append_basic_block())
        emit(inner, *function.args)
        inner.ret_void()
        builder.call(function, arguments)

    return emit_call


def _emit_barrier(builder: Builder) -> None:
    """Stops LLVM from loading ahead for what follows, which would spill a tile's sums."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _unrolled(builder: Builder, count: Value, factor: int) -> Iterator[tuple[Value, int]]:
    """Emit the loop's body `factor` times in one loop, and once more for the rest. Yields the index and the turn.

    The sums hardly leave a core room to issue a loop's own counting.
    """
    middle = builder.and_(count, I64(-factor))
    for low, high, turns in [(I64(0), middle, factor), (middle, count, 1)][: 1 + (factor > 1)]:
        with cgutils.for_range_slice(builder, low, high, I64(turns)) as (first, _):
            for turn in range(turns):
                yield builder.add(first, I64(turn)), turn
                if turns > 1:
                    _emit_barrier(builder)


def _step(builder: Builder, pointer: Value, count: Value, stride: Value) -> Value:
    return builder.gep(pointer, [builder.mul(count, stride)])


def _bfloat16_row(builder: Builder, row: Value) -> list[Value]:
    """A word holds a lane of two vectors, so that widening them costs one shift and one mask."""
    vectors = []
    for pair in range(PANEL_VECTORS // 2):
        words = emit_load(builder, builder.gep(row, [I64(2 * pair * LANES)]), WORD_LANES)
        vectors += [builder.shl(words, WORD_LANES([16] * LANES)), builder.and_(words, WORD_LANES([-65536] * LANES))]
    return [builder.bitcast(vector, FLOAT_LANES) for vector in vectors]


_LoadRow = Callable[[Builder, Value], Iterable[Value]]


def _plain_row(load: Callable[[Builder, Value], Value], vectors: int) -> _LoadRow:
    return lambda builder, row: (load(builder, builder.gep(row, [I64(index * LANES)])) for index in range(vectors))


_WEIGHT_FORMATS: dict[int, tuple[Any, _LoadRow]] = {
    BFLOAT16: (I16, _bfloat16_row),
    FLOAT16: (I16, _plain_row(emit_load_halves, PANEL_VECTORS)),
    FLOAT32: (ir.FloatType(), _plain_row(emit_load, PANEL_VECTORS)),
}


@intrinsic(VOID, FLOATS, FLOATS, INT, INT, INT, INT, INT, INT, INT)
@_outlined
def weight_tile(
    builder: Builder,
    out: Value,
    x: Value,
    x_stride: Value,
    rows: Value,
    depth: Value,
    panel_address: Value,
    weight_format: Value,
    prefetch_address: Value,
    prefetch_step: Value,
) -> None:
    """`out[rows, PANEL] = x[rows, depth] @ panel[depth, PANEL]`, prefetching `depth * prefetch_step` bytes."""
    ahead = builder.inttoptr(prefetch_address, I8.as_pointer())
    for code in emit_cases(builder, weight_format, _WEIGHT_FORMATS):
        element, load_row = _WEIGHT_FORMATS[code]
        panel = builder.inttoptr(panel_address, element.as_pointer())
        for count in emit_cases(builder, rows, range(1, LINEAR_ROWS + 1)):
            tile = _Tile(builder, count, PANEL_VECTORS)
            alone = count < (LINEAR_ROWS + 1) // 2  # rows are dealt evenly, so tiles that share a panel are higher
            for index, turn in _unrolled(builder, depth, 1 if alone else LINEAR_UNROLL):
                if turn * PANEL * (4 if code == FLOAT32 else 2) % _CACHE_LINE == 0:
                    emit_prefetch(builder, _step(builder, ahead, index, prefetch_step), keep=not (STREAMING and alone))
                weights = load_row(builder, _step(builder, panel, index, I64(PANEL)))
                tile.add_products(builder.gep(x, [index]), x_stride, weights)
            tile.store(out, I64(PANEL))


@intrinsic(VOID, FLOATS, FLOATS, INT, INT, INT, INT, INT, INT, INT)
@_outlined
def wide_weight_tile(
    builder: Builder,
    out: Value,
    x: Value,
    x_stride: Value,
    rows: Value,
    depth: Value,
    panel_address: Value,
    weight_format: Value,
    panels: Value,
    panel_distance: Value,
) -> None:
    """As `weight_tile`, for two or more panels that lie so many bytes apart. `out` is `[rows, panels, PANEL]`.

    It is for rows too few to fill the registers, whose time goes to reading. A core reads several streams of memory
    faster than one, since the hardware keeps only so many lines of each in flight.
    """
    addresses = [builder.add(panel_address, builder.mul(panel_distance, I64(index))) for index in range(MAX_STREAMS)]
    for code in emit_cases(builder, weight_format, _WEIGHT_FORMATS):
        element, load_row = _WEIGHT_FORMATS[code]
        starts = [builder.inttoptr(address, element.as_pointer()) for address in addresses]
        for width in emit_cases(builder, panels, range(2, MAX_STREAMS + 1)):
            for count in emit_cases(builder, rows, range(1, WIDE_TILE_SIZE // width + 1)):
                tile = _Tile(builder, count, width * PANEL_VECTORS)
                with cgutils.for_range(builder, depth) as loop:
                    places = [_step(builder, start, loop.index, I64(PANEL)) for start in starts[:width]]
                    for place in places:
                        line = builder.gep(builder.bitcast(place, I8.as_pointer()), [I64(_STREAM_LEAD)])
                        emit_prefetch(builder, line, keep=not STREAMING)
                    weights = (vector for place in places for vector in load_row(builder, place))
                    tile.add_products(builder.gep(x, [loop.index]), x_stride, weights)
                tile.store(out, I64(width * PANEL))


def _strip_at(builder: Builder, base: Value, offsets: Value, strip: Value) -> Value:
    return builder.gep(base, [builder.load(builder.gep(offsets, [strip]))])


@for_both_caches(VOID, FLOATS, INT, FLOATS, INT, INT, CACHED, INTS, INT, CACHED, INTS, INT)
@_outlined
def key_tile(
    builder: Builder,
    scores: Value,
    scores_stride: Value,
    queries: Value,
    rows: Value,
    head_size: Value,
    keys: Value,
    offsets: Value,
    block_size: Value,
    ahead: Value,
    ahead_offsets: Value,
    pace: Value,
) -> None:
    """`scores[rows, ATTENTION_WIDTH] = queries[rows, head_size] @ keys`

    Dimension `d` of strip `s` is at `offsets[s] + d * block_size`. It prefetches `ahead_offsets[s] + d * pace`
    for the first strip of each `KEY_SPAN`.
    """
    strips = [I64(index) for index in range(ATTENTION_WIDTH // STRIP)]
    starts = [_strip_at(builder, keys, offsets, strip) for strip in strips]
    following = [_strip_at(builder, ahead, ahead_offsets, strip) for strip in strips[:: KEY_SPAN // STRIP]]
    load_strip = _plain_row(emit_load_cached, STRIP // LANES)
    for count in emit_cases(builder, rows, range(1, ATTENTION_ROWS + 1)):
        tile = _Tile(builder, count, ATTENTION_VECTORS)
        with cgutils.for_range(builder, head_size) as loop:
            for start in following:
                emit_prefetch(builder, _step(builder, start, loop.index, pace))
            places = [_step(builder, start, loop.index, block_size) for start in starts]
            vectors = (vector for place in places for vector in load_strip(builder, place))
            tile.add_products(builder.gep(queries, [loop.index]), head_size, vectors)
        tile.store(scores, scores_stride)


@for_both_caches(VOID, FLOATS, INT, FLOATS, INT, INT, INT, INT, CACHED, INTS, INT, CACHED, INTS, INT, INT, INT)
@_outlined
def value_tile(
    builder: Builder,
    out: Value,
    out_stride: Value,
    weights: Value,
    weights_stride: Value,
    rows: Value,
    start: Value,
    end: Value,
    values: Value,
    offsets: Value,
    head_size: Value,
    ahead: Value,
    ahead_offsets: Value,
    piece: Value,
    pieces: Value,
    pace: Value,
) -> None:
    """`out[rows, ATTENTION_WIDTH] = weights[rows, start:end] @ values[start:end]`

    Token `t` of strip `s` is at `offsets[s] + t * head_size`. Each of the strips `ahead` is cut into `pieces` of
    `STRIP * pace` numbers, and `piece + s` of all those is prefetched, so that several calls read them in order.
    """
    load_row = _plain_row(emit_load_cached, ATTENTION_VECTORS)
    first, last = (builder.udiv(token, I64(STRIP)) for token in (start, builder.add(end, I64(STRIP - 1))))
    for count in emit_cases(builder, rows, range(1, ATTENTION_ROWS + 1)):
        tile = _Tile(builder, count, ATTENTION_VECTORS)
        with cgutils.for_range(builder, last, first) as strips:
            strip = _strip_at(builder, values, offsets, strips.index)
            number = builder.add(piece, strips.index)
            following = _strip_at(builder, ahead, ahead_offsets, builder.udiv(number, pieces))
            following = _step(builder, following, builder.urem(number, pieces), builder.mul(pace, I64(STRIP)))
            origin = builder.mul(strips.index, I64(STRIP))
            low = call(builder, "llvm.smax.i64", I64, builder.sub(start, origin), I64(0))
            high = call(builder, "llvm.smin.i64", I64, builder.sub(end, origin), I64(STRIP))
            with cgutils.for_range(builder, high, low) as tokens:
                line = _step(builder, following, tokens.index, pace)
                for offset in range(0, ATTENTION_WIDTH, _CACHE_LINE // item_bytes(ahead)):
                    emit_prefetch(builder, builder.gep(line, [I64(offset)]))
                vectors = load_row(builder, _step(builder, strip, tokens.index, head_size))
                tile.add_products(builder.gep(weights, [builder.add(origin, tokens.index)]), weights_stride, vectors)
        tile.store(out, out_stride)
