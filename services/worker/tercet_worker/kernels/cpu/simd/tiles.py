"""Small matrix products whose sums stay in registers: the inner loops of linear layers and attention.

Each output is one chain of fused multiply-adds from the first term to the last, however many rows the tile has. That is
why a row's result does not depend on the rows beside it.
"""

import functools
from collections.abc import Callable, Iterable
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
    PANEL,
    PANEL_VECTORS,
    STREAMING,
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
_CACHE_LINE = 64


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
        function.attributes.add("optsize")  # unrolling spills them too
        inner = ir.IRBuilder(function.append_basic_block())
        emit(inner, *function.args)
        inner.ret_void()
        builder.call(function, arguments)

    return emit_call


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
            with cgutils.for_range(builder, depth) as loop:
                emit_prefetch(builder, _step(builder, ahead, loop.index, prefetch_step), keep=not (STREAMING and alone))
                weights = load_row(builder, _step(builder, panel, loop.index, I64(PANEL)))
                tile.add_products(builder.gep(x, [loop.index]), x_stride, weights)
            tile.store(out, I64(PANEL))


@for_both_caches(VOID, FLOATS, INT, FLOATS, INT, INT, CACHED, INTS, INT)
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
) -> None:
    """`scores[rows, ATTENTION_WIDTH] = queries[rows, head_size] @ keys`

    Vector `v` of the keys' dimension `d` is at `offsets[v] + d * block_size`. The next tile's offsets follow this one's
    and are prefetched, since the hardware cannot guess where a sequence's next block lies.
    """
    starts = [
        builder.gep(keys, [builder.load(builder.gep(offsets, [I64(index)]))]) for index in range(2 * ATTENTION_VECTORS)
    ]
    for count in emit_cases(builder, rows, range(1, ATTENTION_ROWS + 1)):
        tile = _Tile(builder, count, ATTENTION_VECTORS)
        with cgutils.for_range(builder, head_size) as loop:
            places = [_step(builder, start, loop.index, block_size) for start in starts]
            for place in places[ATTENTION_VECTORS :: _CACHE_LINE // (2 * LANES)]:
                emit_prefetch(builder, place)
            vectors = (emit_load_cached(builder, place) for place in places[:ATTENTION_VECTORS])
            tile.add_products(builder.gep(queries, [loop.index]), head_size, vectors)
        tile.store(scores, scores_stride)


@for_both_caches(VOID, FLOATS, FLOATS, INT, INT, INT, INT, CACHED, INT, INTS, INT, INT)
@_outlined
def value_tile(
    builder: Builder,
    out: Value,
    weights: Value,
    weights_stride: Value,
    rows: Value,
    skipped: Value,
    length: Value,
    values: Value,
    head_size: Value,
    block_ids: Value,
    block_stride: Value,
    block_size: Value,
) -> None:
    """`out[rows, ATTENTION_WIDTH] = weights[rows, skipped:length] @ values[skipped:length]`

    The values are in blocks, and `skipped` is less than one of them.
    """
    load_row = _plain_row(emit_load_cached, ATTENTION_VECTORS)
    last = builder.sdiv(builder.sub(length, I64(1)), block_size)

    def smaller(a: Value, b: Value) -> Value:
        return builder.select(builder.icmp_signed("<", a, b), a, b)

    def block_at(index: Value) -> Value:
        return _step(builder, values, builder.load(builder.gep(block_ids, [index])), block_stride)

    for count in emit_cases(builder, rows, range(1, ATTENTION_ROWS + 1)):
        tile = _Tile(builder, count, ATTENTION_VECTORS)
        with cgutils.for_range(builder, builder.add(last, I64(1))) as blocks:
            block, following = block_at(blocks.index), block_at(smaller(builder.add(blocks.index, I64(1)), last))
            start = builder.mul(blocks.index, block_size)
            first = builder.select(builder.icmp_signed("==", blocks.index, I64(0)), skipped, I64(0))
            with cgutils.for_range(builder, smaller(block_size, builder.sub(length, start)), first) as tokens:
                ahead = _step(builder, following, tokens.index, head_size)
                for offset in range(0, ATTENTION_WIDTH, _CACHE_LINE // item_bytes(values)):
                    emit_prefetch(builder, builder.gep(ahead, [I64(offset)]))
                vectors = load_row(builder, _step(builder, block, tokens.index, head_size))
                tile.add_products(builder.gep(weights, [builder.add(start, tokens.index)]), weights_stride, vectors)
        tile.store(out, I64(ATTENTION_WIDTH))
