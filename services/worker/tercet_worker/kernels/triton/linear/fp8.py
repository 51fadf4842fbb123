"""Rounds activations for FP8 arithmetic, on sm_89 and later. They are padded like the weights, to whole steps."""

import triton
import triton.language as tl

from tercet_worker.kernels.triton.linear.dequantize import STEP
from tercet_worker.kernels.triton.numerics import rounded
from tercet_worker.kernels.triton.overlap import wait_for_inputs

_LARGEST = tl.constexpr(448.0)
_LEAST_TOP = tl.constexpr(1e-20)  # keeps a row of zeros from being divided by zero


@triton.jit(do_not_specialize=["rows"])
def round_to_fp8(
    out: tl.tensor, scales: tl.tensor, x: tl.tensor, rows: int,
    COLUMNS: tl.constexpr, STEPS: tl.constexpr, BY_STEP: tl.constexpr, BLOCK_STEPS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Some steps of one row, or all if they share a scale. `scales` is `[steps or 1, padded rows]`."""
    wait_for_inputs(OVERLAP)
    row, steps = tl.program_id(0).to(tl.int64), (tl.program_id(1) * BLOCK_STEPS + tl.arange(0, BLOCK_STEPS))[:, None]
    columns = steps * STEP + tl.arange(0, STEP)[None, :]
    values = tl.load(x + row * COLUMNS + columns, (row < rows) & (columns < COLUMNS), 0.0).to(tl.float32)
    if BY_STEP:
        top = tl.maximum(tl.max(tl.abs(values), 1), _LEAST_TOP)[:, None]
        tl.store(scales + steps * tl.num_programs(0) + row, top / _LARGEST, steps < STEPS)
    else:
        top = tl.maximum(tl.max(tl.abs(values)), _LEAST_TOP)
        tl.store(scales + row, top / _LARGEST)
    codes = rounded(values * tl.div_rn(_LARGEST, top), tl.float8e4nv)
    tl.store(out + row * (STEPS * STEP) + columns, codes, steps < STEPS)
