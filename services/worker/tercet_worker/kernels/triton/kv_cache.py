"""Reads and writes the numbers in a cache. Cards before sm_89 have no type for FP8, so there it is read as bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_worker.kernels.base import FP8, FP8_MAX
from tercet_worker.kernels.triton.linear.tiles import Card
from tercet_worker.kernels.triton.numerics import rounded

_LARGEST = tl.constexpr(FP8_MAX)


def for_writing(blocks: Tensor) -> Tensor:
    """Every card rounds to FP8 by bits, which a step does only once for each number."""
    return blocks.view(torch.uint8) if blocks.dtype == FP8 else blocks


def for_reading(blocks: Tensor, card: Card) -> Tensor:
    return blocks if card.capability >= (8, 9) else for_writing(blocks)


@triton.jit
def to_fp8(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The byte of `x / scale`."""
    x = tl.div_rn(x.to(tl.float32), tl.cast(scale, tl.float32))
    x = tl.where(x == x, x, 0.0)
    size = tl.minimum(tl.abs(x), _LARGEST)
    # A normal number changes its exponent's bias from 127 to 7 and loses 20 bits, with a tie going to the even code.
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + ((bits >> 20) & 1) + (0x7FFFF - (120 << 23))) >> 20
    # The last bit of 2^14 is worth the smallest subnormal one, so the sum's low byte is its code.
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 2.0**-6, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def write(pointers: tl.tensor, x: tl.tensor, live: tl.tensor, scale: tl.tensor) -> None:
    """From float32. Only FP8 has a scale."""
    if pointers.dtype.element_ty == tl.uint8:
        tl.store(pointers, to_fp8(x, scale), live)
    else:
        tl.store(pointers, rounded(x, pointers.dtype.element_ty), live)


@triton.jit
def read(pointers: tl.tensor, live: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Zero where it is not `live`. Either 16-bit type holds every FP8 number, and the scale is left to the caller."""
    x = tl.load(pointers, live, 0.0)
    if x.dtype == tl.uint8:  # moved into place, its bits are a float16 of 1/256 its value, even if it is subnormal
        small = ((x.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001).to(tl.float16, bitcast=True)
        x = small * 256.0 if tl.float16 == DTYPE else (small.to(tl.float32) * 256.0).to(DTYPE)
    elif x.dtype.is_fp8():
        x = x.to(tl.float16) if tl.float16 == DTYPE else x.to(tl.float32).to(DTYPE)
    return x
