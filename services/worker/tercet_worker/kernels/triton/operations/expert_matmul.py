"""The products of a layer's experts, whose weights are stacked by rows. A tile has pairs of one expert."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tercet_worker.kernels.triton.linear.matmul import halves, prefetch_weights, product, weight_rows
from tercet_worker.kernels.triton.numerics import rounded
from tercet_worker.kernels.triton.overlap import wait_for_inputs
from tercet_worker.kernels.triton.rowwise import gated


@triton.jit
def _activate(gate: tl.tensor, up: tl.tensor, alpha: float, limit: float, KIND: tl.constexpr) -> tl.tensor:
    """Of rounded sums. It keeps a NaN, which `tl.minimum` would not."""
    if KIND == "relu2":
        wide = tl.where(gate.to(tl.float32) < 0, 0.0, gate.to(tl.float32))
        result = rounded(wide * wide, gate.dtype)
    elif KIND == "clamped_swiglu":
        wide, other = gate.to(tl.float32), up.to(tl.float32)
        wide = tl.where(wide > limit, limit, wide)
        other = tl.where(other > limit, limit, tl.where(other < -limit, -limit, other))
        result = rounded(wide * tl.sigmoid(alpha * wide) * (other + 1), gate.dtype)
    else:
        result = gated(gate, up, KIND)
    return result


@triton.jit(do_not_specialize=["scale_stride", "first_expert", "count"])
def expert_linear(
    out: tl.tensor, x: tl.tensor, x_scales: tl.tensor, weight: tl.tuple, bias: tl.tensor, order: tl.tensor,
    tiles: tl.tensor, outputs: int, inputs: int, out_stride: int, scale_stride: int, first_expert: int, count: int,
    alpha: float, limit: float, PAIRS_PER_ROW: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    LAYOUT: tl.constexpr, RAGGED: tl.constexpr, PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`out` has a row for each pair. Without an `order` each pair is a tile, and `tiles` has just their experts."""
    WIDTH: tl.constexpr = BLOCK_OUTPUTS // 2 if GATED else BLOCK_OUTPUTS
    output_tiles, height = tl.cdiv(outputs, WIDTH), 2 * outputs if GATED else outputs
    number, tile, lanes = tl.program_id(0) // output_tiles, tl.program_id(0) % output_tiles, tl.arange(0, BLOCK_ROWS)
    if OVERLAP:
        if order is None and PREFETCH > 0:  # the routes are older than the last kernel, and a wrong guess does no harm
            guess = tl.load(tiles + number, volatile=True) - first_expert
            if (guess >= 0) & (guess < count):
                prefetch_weights(weight[0], guess * height, tile, outputs, inputs, 0, GATED, BLOCK_OUTPUTS, PREFETCH)
        gdc_wait()
        gdc_launch_dependents()  # only now, so that the next product's guess is right
    if order is None:
        expert, left, pairs = tl.load(tiles + number, volatile=True) - first_expert, 1, number + 0 * lanes
    else:
        expert, left = tl.load(tiles + 3 * number) - first_expert, tl.load(tiles + 3 * number + 2)
        pairs = tl.load(order + tl.load(tiles + 3 * number + 1) + lanes, lanes < left, 0)
    if (expert < 0) | (expert >= count) | (left <= 0):
        return

    columns = expert * height + weight_rows(tile, tl.arange(0, BLOCK_OUTPUTS), outputs, GATED, BLOCK_OUTPUTS)
    total = product(
        x, x_scales, scale_stride, pairs // PAIRS_PER_ROW, lanes < left, weight, columns, inputs,
        0, tl.cdiv(inputs, BLOCK_INPUTS), LAYOUT, RAGGED, BLOCK_INPUTS, STAGES,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + columns).to(tl.float32)[:, None]
    result = rounded(total, out.dtype.element_ty)
    if GATED:
        gate, up = halves(result)
        result = _activate(gate, up, alpha, limit, ACTIVATION)
    elif ACTIVATION is not None:
        result = _activate(result, result, alpha, limit, ACTIVATION)
    own = (tile * WIDTH + tl.arange(0, WIDTH))[:, None]
    tl.store(out + pairs.to(tl.int64)[None, :] * out_stride + own, result, (lanes < left)[None, :] & (own < outputs))


@triton.jit
def activate(
    out: tl.tensor, x: tl.tensor, alpha: float, limit: float,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """For experts whose first product came in parts."""
    wait_for_inputs(OVERLAP)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x += row * (2 * WIDTH if GATED else WIDTH) + columns
    gate, up = tl.load(x, columns < WIDTH, 0.0), tl.load(x + (WIDTH if GATED else 0), columns < WIDTH, 0.0)
    tl.store(out + row * WIDTH + columns, _activate(gate, up, alpha, limit, ACTIVATION), columns < WIDTH)
