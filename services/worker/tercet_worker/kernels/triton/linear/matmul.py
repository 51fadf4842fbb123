"""Matrix products whose bits do not depend on the tile.

A tensor core adds a row's terms sixteen at a time, in order, however many rows and outputs it takes at once. NVIDIA
does not promise that, so `methods` checks it on the card. Only splitting the terms changes that order. cuBLAS splits
them by the number of rows; here the caller decides.
"""

import triton
import triton.language as tl

from tercet_worker.kernels.triton.linear import dequantize
from tercet_worker.kernels.triton.numerics import awaited, dot, rounded
from tercet_worker.kernels.triton.overlap import prefetch, wait_for_inputs
from tercet_worker.kernels.triton.rowwise import gated

_ROW_TILES_TOGETHER = tl.constexpr(8)


@triton.jit
def _place(tile: tl.tensor, row_tiles: tl.tensor, output_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Tiles that run at one time lie close together, so that they find their operands in the L2 cache."""
    first = tile // (_ROW_TILES_TOGETHER * output_tiles) * _ROW_TILES_TOGETHER
    height, within = tl.minimum(row_tiles - first, _ROW_TILES_TOGETHER), tile % (_ROW_TILES_TOGETHER * output_tiles)
    return first + within % height, within // height


@triton.jit
def weight_rows(tile: tl.tensor, lanes: tl.tensor, outputs: int, GATED: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Of a tile of `BLOCK`. A thread holds the sums of lanes eight apart, so those get a gate and its partner."""
    if GATED:
        found = lanes // 8 % 2 * outputs + tl.minimum(tile * (BLOCK // 2) + lanes // 16 * 8 + lanes % 8, outputs - 1)
    else:
        found = tl.minimum(tile * BLOCK + lanes, outputs - 1)
    return found


@triton.jit
def halves(total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The gates' sums and their partners', from those of `weight_rows`."""
    pairs = tl.permute(tl.reshape(total, (total.shape[0] // 16, 2, 8, total.shape[1])), (0, 2, 3, 1))
    return tl.split(tl.reshape(pairs, (total.shape[0] // 2, total.shape[1], 2)))  # type: ignore[no-any-return]


@triton.jit
def prefetch_weights(
    codes: tl.tensor, first_row: tl.tensor, tile: tl.tensor, outputs: int, row_length: int, start: tl.tensor,
    GATED: tl.constexpr, BLOCK: tl.constexpr, BYTES: tl.constexpr,
) -> None:  # fmt: skip
    """`BYTES` of each of a tile's rows from `start` on, so that memory is busy while the kernel waits its turn."""
    PIECES: tl.constexpr = 128 // BLOCK
    ITEM: tl.constexpr = codes.dtype.element_ty.primitive_bitwidth // 8
    lanes = tl.arange(0, 128)
    rows = first_row + weight_rows(tile, lanes // PIECES, outputs, GATED, BLOCK)
    columns = start + lanes % PIECES * (BYTES // PIECES // ITEM)
    inside = columns + BYTES // PIECES // ITEM <= row_length
    prefetch(codes + rows.to(tl.int64) * row_length + columns, inside, BYTES // PIECES)


@triton.jit
def product(
    x: tl.tensor, x_scales: tl.tensor, scale_stride: int, row_ids: tl.tensor, live: tl.tensor, weight: tl.tuple,
    columns: tl.tensor, inputs: int, first_step: tl.tensor, end_step: tl.tensor,
    LAYOUT: tl.constexpr, RAGGED: tl.constexpr, BLOCK_INPUTS: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 `[columns, row_ids]`. It is transposed since only a tensor core's first operand can be in registers.

    Without a `LAYOUT` the weight is plain. With `x_scales` both sides are FP8, and each step's sum is added in float32,
    since tensor cores keep fewer bits of a sum of FP8 products.
    """
    total, within = tl.zeros([columns.shape[0], row_ids.shape[0]], tl.float32), tl.arange(0, BLOCK_INPUTS)
    x_starts = x + row_ids.to(tl.int64) * inputs
    weight_starts = weight[0].to(x.dtype) + columns.to(tl.int64) * inputs  # unless it must be decoded
    if LAYOUT is not None:
        SCALES: tl.constexpr = LAYOUT.scales
    for step in tl.range(first_step, end_step, num_stages=STAGES if x_scales is not None else None):
        terms = step * BLOCK_INPUTS + within
        inside = live[:, None] & (terms < inputs)[None, :] if RAGGED else live[:, None]
        activations = tl.trans(tl.load(x_starts[:, None] + terms[None, :], inside, 0.0))
        if x_scales is not None:
            sums = tl.dot(tl.load(weight_starts[:, None] + terms[None, :]), activations)
            if SCALES.size > 0:
                own = tl.load(x_scales + step * scale_stride + row_ids, live, 0.0)
                total = tl.fma(sums * own[None, :], dequantize.factor(weight[2], columns, step, SCALES), total)
            else:
                total = tl.fma(sums, 1.0, total)  # the compiler would make a plain sum the tensor core's
        elif LAYOUT is not None:
            values = rounded(dequantize.weights(weight, columns, step, LAYOUT), activations.dtype)
            total = awaited(dot(values, activations, total))
        elif RAGGED:
            plain = tl.load(weight_starts[:, None] + terms[None, :], (terms < inputs)[None, :], 0.0)
            total = dot(plain, activations, total)
        else:
            total = dot(tl.load(weight_starts[:, None] + terms[None, :]), activations, total)
    if x_scales is not None:  # noqa: SIM102 (Triton would look at both conditions)
        if SCALES.size == 0:
            total *= tl.load(x_scales + row_ids, live, 0.0)[None, :]
            total = tl.fma(total, dequantize.factor(weight[2], columns, 0, SCALES), 0.0)  # not to be fused with a bias
    return total


@triton.jit(do_not_specialize=["rows", "scale_stride", "steps_per_split"])
def linear(
    out: tl.tensor, x: tl.tensor, x_scales: tl.tensor, weight: tl.tuple, bias: tl.tensor,
    rows: int, outputs: int, inputs: int, scale_stride: int, steps_per_split: int,
    LAYOUT: tl.constexpr, GATE: tl.constexpr, RAGGED: tl.constexpr, PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr, STAGES: tl.constexpr,
    SERIAL_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """`out` is `[splits, rows, outputs]`: each split sums some of the steps. Or one program adds several splits."""
    GATED: tl.constexpr = GATE is not None
    WIDTH: tl.constexpr = BLOCK_OUTPUTS // 2 if GATED else BLOCK_OUTPUTS
    row_tile, tile = _place(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.cdiv(outputs, WIDTH))
    row_ids, first_step = row_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.program_id(1) * steps_per_split
    columns = weight_rows(tile, tl.arange(0, BLOCK_OUTPUTS), outputs, GATED, BLOCK_OUTPUTS)
    if OVERLAP and PREFETCH > 0:
        start = first_step * BLOCK_INPUTS
        prefetch_weights(weight[0], 0, tile, outputs, inputs, start, GATED, BLOCK_OUTPUTS, PREFETCH)
    wait_for_inputs(OVERLAP)
    end_step = tl.minimum(first_step + steps_per_split, tl.cdiv(inputs, BLOCK_INPUTS))
    total = product(
        x, x_scales, scale_stride, row_ids, row_ids < rows, weight, columns, inputs, first_step, end_step,
        LAYOUT, RAGGED, BLOCK_INPUTS, STAGES,
    )  # fmt: skip
    for split in tl.static_range(1, SERIAL_SPLITS):
        end_step = tl.minimum((split + 1) * steps_per_split, tl.cdiv(inputs, BLOCK_INPUTS))
        total += product(
            x, x_scales, scale_stride, row_ids, row_ids < rows, weight, columns, inputs, split * steps_per_split,
            end_step, LAYOUT, RAGGED, BLOCK_INPUTS, STAGES,
        )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + columns).to(tl.float32)[:, None]
    result = rounded(total, out.dtype.element_ty)
    if GATED:
        gate, up = halves(result)
        result = gated(gate, up, GATE)
    own = (tile * WIDTH + tl.arange(0, WIDTH))[:, None]
    places = (tl.program_id(1) * rows + row_ids.to(tl.int64))[None, :] * outputs + own
    tl.store(out + places, result, (row_ids < rows)[None, :] & (own < outputs))


@triton.jit(do_not_specialize=["rows", "first_input"])
def large_linear(
    out: tl.tensor, x: tl.tensor_descriptor, weight: tl.tensor_descriptor, bias: tl.tensor, earlier: tl.tensor,
    rows: int, outputs: int, inputs: int, out_stride: int, first_input: int, inputs_per_split: int,
    GATE: tl.constexpr, SERIAL: tl.constexpr, PERSISTENT: tl.constexpr, OVERLAP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """For a plain weight, `[halves, outputs, inputs]`, on cards whose copy engine loads whole tiles.

    `out` is `[splits, rows, outputs]`, with the splits from `first_input` on. If `SERIAL`, one program adds them all.
    `earlier` has the sums of those before. If `PERSISTENT`, there is one split, and `out` is a descriptor too."""
    WIDTH: tl.constexpr = BLOCK_OUTPUTS if GATE is None else BLOCK_OUTPUTS // 2
    row_tiles, output_tiles = tl.cdiv(rows, BLOCK_ROWS), tl.cdiv(outputs, WIDTH)
    begin = first_input + tl.program_id(1) * inputs_per_split
    wait_for_inputs(OVERLAP)
    for number in tl.range(tl.program_id(0), row_tiles * output_tiles, tl.num_programs(0), flatten=PERSISTENT):
        row_tile, tile = _place(tl.cast(number, tl.int32), row_tiles, output_tiles)
        first_row, first = row_tile * BLOCK_ROWS, tile * WIDTH
        if SERIAL:
            total = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
            for start in range(0, inputs, inputs_per_split):
                end = tl.minimum(start + inputs_per_split, inputs)
                total += _large_product(
                    x, weight, first_row, first, start, end, BLOCK_ROWS, BLOCK_OUTPUTS, BLOCK_INPUTS
                )
        elif PERSISTENT:
            total = _large_product(x, weight, first_row, first, 0, inputs, BLOCK_ROWS, BLOCK_OUTPUTS, BLOCK_INPUTS)
        else:
            end = tl.minimum(begin + inputs_per_split, inputs)
            total = _large_product(x, weight, first_row, first, begin, end, BLOCK_ROWS, BLOCK_OUTPUTS, BLOCK_INPUTS)
        if earlier is None:
            _finish(out, total, bias, None, first_row, first, rows, outputs, out_stride, GATE, PERSISTENT)
        else:  # there are no registers for all the earlier sums at once
            left, right = _sides(total)
            _finish(out, left, bias, earlier, first_row, first, rows, outputs, out_stride, None, False)
            _finish(out, right, bias, earlier, first_row, first + WIDTH // 2, rows, outputs, out_stride, None, False)


@triton.jit
def _sides(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    pairs = tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1))
    return tl.split(pairs)  # type: ignore[no-any-return]


@triton.jit
def _finish(
    out: tl.tensor, total: tl.tensor, bias: tl.tensor, earlier: tl.tensor, first_row: tl.tensor, first: tl.tensor,
    rows: int, outputs: int, out_stride: int, GATE: tl.constexpr, DESCRIBED: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = total.shape[1] if GATE is None else total.shape[1] // 2
    row_ids, own = (first_row + tl.arange(0, total.shape[0]))[:, None], (first + tl.arange(0, WIDTH))[None, :]
    inside = (row_ids < rows) & (own < outputs)
    if earlier is not None:
        total += tl.load(earlier + row_ids * outputs + own, inside, 0.0)
    if bias is not None:
        lanes = tl.arange(0, total.shape[1])
        columns = lanes // WIDTH * outputs + tl.minimum(first + lanes % WIDTH, outputs - 1)
        total += tl.load(bias + columns).to(tl.float32)[None, :]
    result = rounded(total, out.dtype if DESCRIBED else out.dtype.element_ty)
    if GATE is not None:
        gate, up = _sides(result)
        result = gated(gate, up, GATE)
    if DESCRIBED:
        out.store([first_row, first], result)
    else:
        tl.store(out + (tl.program_id(1) * rows + row_ids).to(tl.int64) * out_stride + own, result, inside)


@triton.jit
def _large_product(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, first_row: tl.tensor, first: tl.tensor, start: int, end: int,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for term in range(start, end, BLOCK_INPUTS):
        values = tl.reshape(weight.load([0, first, term]), (BLOCK_OUTPUTS, BLOCK_INPUTS))
        total = dot(x.load([first_row, term]), tl.trans(values), total)
    return total


@triton.jit(do_not_specialize=["rows", "splits"])
def sum_splits(
    out: tl.tensor, sums: tl.tensor, bias: tl.tensor, rows: int, outputs: int, splits: int,
    MAX_SPLITS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, inside = tl.zeros([BLOCK], tl.float32), columns < outputs
    for split in tl.static_range(MAX_SPLITS):  # so that no load waits for another
        total += tl.load(sums + (split * rows + row) * outputs + columns, inside & (split < splits), 0.0)
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * outputs + columns, rounded(total, out.dtype.element_ty), inside)
