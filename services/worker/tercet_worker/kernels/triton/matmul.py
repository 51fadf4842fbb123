"""Matrix products."""

import triton
import triton.language as tl

from tercet_worker.kernels.triton.numerics import dot, rounded
from tercet_worker.kernels.triton.quantized import dequantize
from tercet_worker.kernels.triton.quantized.dequantize import STEP


@triton.jit(do_not_specialize=["rows"])
def linear(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, rows: int,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """cuBLAS picks its tiles, and with them the order of its sums, by the number of rows. Here the caller does."""
    row_ids = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    total = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        terms = start + tl.arange(0, BLOCK_INPUTS)
        a = tl.load(x + row_ids * INPUTS + terms[None, :], (row_ids < rows) & (terms[None, :] < INPUTS), 0.0)
        b = tl.load(weight + columns * INPUTS + terms[:, None], (columns < OUTPUTS) & (terms[:, None] < INPUTS), 0)
        total = dot(a, b, total)
    if bias is not None:
        total += tl.load(bias + columns, columns < OUTPUTS, 0.0).to(tl.float32)
    tl.store(out + row_ids * OUTPUTS + columns, total, (row_ids < rows) & (columns < OUTPUTS))


@triton.jit(do_not_specialize=["rows", "steps_per_split"])
def dequantizing_linear(
    out: tl.tensor, x: tl.tensor, weight: tl.tuple, bias: tl.tensor, rows: int, outputs: int, steps_per_split: int,
    LAYOUT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """`out` is `[splits, rows, outputs]`: each split sums some of the steps.

    The product is taken transposed, since only a tensor core's first operand can come straight from registers.
    """
    row_ids = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[None, :]
    columns = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    split, clamped = tl.program_id(2), tl.minimum(columns, outputs - 1)
    total = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    for step in range(split * steps_per_split, tl.minimum((split + 1) * steps_per_split, LAYOUT.steps)):
        terms, inside = step * STEP + tl.arange(0, STEP)[:, None], row_ids < rows
        if LAYOUT.columns < LAYOUT.steps * STEP:
            inside &= terms < LAYOUT.columns
        inputs = tl.load(x + row_ids * LAYOUT.columns + terms, inside, 0.0)
        if LAYOUT.scaled_by_row:
            values = dequantize.levels(weight, clamped, step, LAYOUT)
        else:
            values = dequantize.weights(weight, clamped, step, LAYOUT)
        total = dot(rounded(values, inputs.dtype), inputs, total)
    if LAYOUT.scaled_by_row:
        SCALES: tl.constexpr = LAYOUT.scales
        total *= dequantize.factor(weight[2], clamped, 0, SCALES)
    if bias is not None:
        total += tl.load(bias + clamped).to(tl.float32)[:, None]
    places = (split * rows + row_ids) * outputs + columns[:, None]
    tl.store(out + places, rounded(total, out.dtype.element_ty), (row_ids < rows) & (columns[:, None] < outputs))


@triton.jit(do_not_specialize=["rows", "splits"])
def sum_splits(
    out: tl.tensor, sums: tl.tensor, bias: tl.tensor, rows: int, outputs: int, splits: int,
    MAX_SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, inside = tl.zeros([BLOCK], tl.float32), columns < outputs
    for split in tl.static_range(MAX_SPLITS):  # so that no load waits for another
        total += tl.load(sums + (split * rows + row) * outputs + columns, inside & (split < splits), 0.0)
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * outputs + columns, rounded(total, out.dtype.element_ty), inside)
