"""FP8 arithmetic, for sm_89 and later. Activations are padded like the weights, to whole steps."""

import triton
import triton.language as tl

from tercet_worker.kernels.triton.numerics import rounded
from tercet_worker.kernels.triton.quantized import dequantize
from tercet_worker.kernels.triton.quantized.dequantize import STEP

_LARGEST = tl.constexpr(448.0)
_LEAST_TOP = tl.constexpr(1e-20)  # keeps a row of zeros from being divided by zero


@triton.jit(do_not_specialize=["rows"])
def round_to_fp8(
    out: tl.tensor, scales: tl.tensor, x: tl.tensor, rows: int,
    COLUMNS: tl.constexpr, STEPS: tl.constexpr, BY_STEP: tl.constexpr, BLOCK_STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """One row, which is zeros if it lies past `rows`. `scales` is `[steps or 1, padded rows]`."""
    row, steps, within = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_STEPS)[:, None], tl.arange(0, STEP)[None, :]
    if not BY_STEP:
        tops = tl.full([BLOCK_STEPS, STEP], _LEAST_TOP, tl.float32)
        for first in range(0, STEPS, BLOCK_STEPS):
            columns = (first + steps) * STEP + within
            values = tl.load(x + row * COLUMNS + columns, (row < rows) & (columns < COLUMNS), 0.0).to(tl.float32)
            tops = tl.maximum(tops, tl.abs(values))
        top = tl.max(tops)
        tl.store(scales + row, top / _LARGEST)
    for first in range(0, STEPS, BLOCK_STEPS):
        columns, inside = (first + steps) * STEP + within, first + steps < STEPS
        values = tl.load(x + row * COLUMNS + columns, (row < rows) & (columns < COLUMNS), 0.0).to(tl.float32)
        if BY_STEP:
            top = tl.maximum(tl.max(tl.abs(values), 1), _LEAST_TOP)[:, None]
            tl.store(scales + (first + steps) * tl.num_programs(0) + row, top / _LARGEST, inside)
        codes = rounded(values * tl.div_rn(_LARGEST, top), tl.float8e4nv)
        tl.store(out + row * (STEPS * STEP) + columns, codes, inside)


@triton.jit(do_not_specialize=["rows", "padded_rows"])
def fp8_linear(
    out: tl.tensor, x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    rows: int, padded_rows: int, outputs: int,
    STEPS: tl.constexpr, SCALES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """Each step's sum is scaled and added in float32, since tensor cores keep fewer bits of a sum of FP8 products."""
    row_ids = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    own_rows, own_columns = tl.minimum(row_ids, rows - 1), tl.minimum(columns, outputs - 1)
    total = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for step in range(STEPS):
        terms = step * STEP + tl.arange(0, STEP)
        a = tl.load(x + own_rows * (STEPS * STEP) + terms[None, :])
        b = tl.load(weight + own_columns[None, :] * (STEPS * STEP) + terms[:, None])
        a_scales = tl.load(x_scales + (step * padded_rows if SCALES.size > 0 else 0) + own_rows)
        total += tl.dot(a, b) * a_scales * tl.trans(dequantize.factor(scales, own_columns, step, SCALES))
    if bias is not None:
        total += tl.load(bias + own_columns).to(tl.float32)[None, :]
    inside = (row_ids < rows) & (columns[None, :] < outputs)
    tl.store(out + row_ids * outputs + columns[None, :], rounded(total, out.dtype.element_ty), inside)
