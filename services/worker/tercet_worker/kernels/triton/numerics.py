"""The arithmetic that Triton's interpreter gets silently wrong, mended there. On a card each is one operation."""

import os

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # it multiplies the bits of bfloat16 as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)


@triton.jit
def awaited(total: tl.tensor) -> tl.tensor:
    """Of a `dot` in a loop whose first operand is in registers. It makes the product finish before the next turn.

    On Hopper it would run on meanwhile, and ptxas before 13.3 gives those registers to other values too soon."""
    if not _INTERPRETED:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    return total


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From float32, to the nearest."""
    if _INTERPRETED and (DTYPE.is_bf16() or DTYPE.is_fp8()):  # it cuts bits off, or loses a carry
        power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        shift = tl.maximum(power, 2.0 ** (1 - DTYPE.exponent_bias)) * (1.5 * 2 ** (23 - DTYPE.fp_mantissa_width))
        x = (x + shift) - shift
    return x.to(DTYPE)
