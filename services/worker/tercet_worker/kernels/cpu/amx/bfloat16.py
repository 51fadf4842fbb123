"""Packs bfloat16 weights for the tiles, and multiplies a band of split rows by a panel. `ops/amx.py` has the layouts.

Tiles 0 to 3 hold the sums for 16 rows and a whole panel, 4 and 5 the activations, and 6 and 7 the weights. A row's two
halves are two rows of a tile, whose sums are added last. No sum depends on another row of its tile.
"""

from torch import Tensor
from torch.nn import functional

from tercet_worker.kernels.cpu.amx import instructions as amx
from tercet_worker.kernels.cpu.amx.instructions import CACHE_LINE, ROW_BYTES, TILE_ROWS
from tercet_worker.kernels.cpu.ops.amx import DEPTH, WIDTH
from tercet_worker.kernels.cpu.quantized.emit import at, load, repeat, store
from tercet_worker.kernels.cpu.simd.intrinsics import I64, Builder, Value, emit_cases
from tercet_worker.kernels.cpu.simd.target import LANES, PANEL
from tercet_worker.kernels.cpu.simd.vectors import FLOAT_LANES

_X, _WEIGHTS = 4, 6
_X_BYTES, _WEIGHT_BYTES = TILE_ROWS * ROW_BYTES, 2 * DEPTH * WIDTH  # of a tile
_SUMS_BYTES = 4 * PANEL  # of a row
_PREFETCH_BYTES = 4096
PROBE = None, None, 17, None, 2
"""Arguments that reach each of `emit_multiply`'s instructions."""


def packed_shape(rows: int, depth: int) -> tuple[int, ...]:
    return rows // PANEL, -(-depth // DEPTH), 2, DEPTH // 2, WIDTH, 2


def pack(weight: Tensor, out: Tensor) -> None:
    """Copy whole panels of `[out_features, in_features]` weights into `out`."""
    if missing := -weight.shape[1] % DEPTH:
        weight = functional.pad(weight, (0, missing))
    out.copy_(weight.unflatten(1, (-1, 2, DEPTH // 2)).unflatten(0, (-1, 2, WIDTH)).permute(0, 3, 1, 5, 2, 4))


def emit_multiply(builder: Builder, sums: Value, x: Value, rows: Value, weights: Value, steps: Value) -> None:
    """`sums[rows, PANEL] = x @ weights`"""
    halves = amx.stack_bytes(builder, 2 * TILE_ROWS * _SUMS_BYTES)
    blocks = amx.divide_up(builder, rows, I64(TILE_ROWS))
    # One block is bound by memory, and prefetches just ahead of itself. Several share the next panel's fetching.
    alone = builder.icmp_unsigned("==", blocks, I64(1))
    ahead = at(
        builder, weights, builder.select(alone, I64(_PREFETCH_BYTES), builder.mul(steps, I64(2 * _WEIGHT_BYTES)))
    )
    lines = amx.divide_up(builder, I64(2 * _WEIGHT_BYTES // CACHE_LINE), blocks)
    shapes = [(TILE_ROWS, 4 * WIDTH)] * 4 + [(TILE_ROWS, ROW_BYTES)] * 2 + [(DEPTH // 2, 4 * WIDTH)] * 2
    with amx.configured(builder, shapes):
        for block, height in amx.each_block(builder, rows):
            for count in emit_cases(builder, amx.divide_up(builder, height, I64(TILE_ROWS // 2)), (1, 2)):
                for tile in range(2 * count):
                    amx.zero_tile(builder, tile)
                for step in repeat(builder, steps):
                    number = at(builder, step, (block, steps))
                    amx.prefetch_lines(builder, ahead, number, lines)
                    own = at(builder, x, (number, 2 * _X_BYTES))
                    _add_step(builder, count, own, at(builder, weights, (step, 2 * _WEIGHT_BYTES)))
                for tile in range(2 * count):
                    place = tile // 2 * TILE_ROWS * _SUMS_BYTES + tile % 2 * 4 * WIDTH
                    amx.store_tile(builder, tile, at(builder, halves, place), _SUMS_BYTES)
            for row in repeat(builder, height):
                pair = at(builder, halves, (row, 2 * _SUMS_BYTES))
                out = at(builder, sums, (block, TILE_ROWS * _SUMS_BYTES), (row, _SUMS_BYTES))
                for place in range(0, _SUMS_BYTES, 4 * LANES):
                    high, low = (load(builder, pair, FLOAT_LANES, place + half * _SUMS_BYTES) for half in (0, 1))
                    store(builder, out, builder.fadd(high, low), place)


def _add_step(builder: Builder, count: int, x: Value, weights: Value) -> None:
    """With `count` tiles of activations. Each tile is loaded just before its first product."""
    for down in range(count):
        amx.load_tile(builder, _X + down, at(builder, x, down * _X_BYTES), ROW_BYTES)
        for across in range(2):
            if not down:
                amx.load_tile(builder, _WEIGHTS + across, at(builder, weights, across * _WEIGHT_BYTES), 4 * WIDTH)
            amx.add_product(builder, "tdpbf16ps", 2 * down + across, _X + down, _WEIGHTS + across)
