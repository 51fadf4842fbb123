"""Matrix products."""

import os

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # the interpreter's product of bfloat16 is silently wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)


@triton.jit(do_not_specialize=["rows"])
def linear(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, scales: tl.tensor, bias: tl.tensor, rows: int,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, INT8: tl.constexpr, BIAS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """cuBLAS picks its tiles, and with them the order of its sums, by the number of rows. Here the caller does.

    int8 weights are widened in registers, which is exact, and their scales multiply the float32 sums.
    """
    row_ids = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    total = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        terms = start + tl.arange(0, BLOCK_INPUTS)
        a = tl.load(x + row_ids * INPUTS + terms[None, :], (row_ids < rows) & (terms[None, :] < INPUTS), 0.0)
        b = tl.load(weight + columns * INPUTS + terms[:, None], (columns < OUTPUTS) & (terms[:, None] < INPUTS), 0)
        if INT8 and not _INTERPRETED:  # there `dot` widens it
            b = b.to(a.dtype)
        total = dot(a, b, total)
    if INT8:
        total *= tl.load(scales + columns, columns < OUTPUTS, 0.0)
    if BIAS:
        total += tl.load(bias + columns, columns < OUTPUTS, 0.0).to(tl.float32)
    tl.store(out + row_ids * OUTPUTS + columns, total, (row_ids < rows) & (columns < OUTPUTS))
