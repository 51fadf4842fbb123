"""Programmatic dependent launch, for sm_90 and later: a kernel starts while the one before it still runs.

A decode step is hundreds of kernels of a few microseconds, so the gaps between them count. A kernel that has the
constant `OVERLAP` must call `wait_for_inputs` before it touches any memory but weights, and before it returns.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """It also lets the next kernel start."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(starts: tl.tensor, wanted: tl.tensor, BYTES: tl.constexpr) -> None:
    """Have the L2 cache fetch that many bytes from each start. Both are multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r,r", [starts, tl.full(starts.shape, BYTES, tl.int32), wanted.to(tl.int32)], tl.int32, False, 1,
    )  # fmt: skip
