"""`ElementwiseOperations` in Triton. Each program has some columns of one row."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl
from torch import Tensor

from tercet_worker.kernels.base import Batch
from tercet_worker.kernels.operations.elementwise import Columns, ElementwiseOperations, Factor, Normalized, columns_of
from tercet_worker.kernels.reference import rotary_rows

if TYPE_CHECKING:
    from tercet_worker.kernels.triton.backend import TritonKernels

_BLOCK = 1024


@triton.jit(do_not_specialize=["positions"])
def add_and_scale(
    out: tl.tensor, x: tl.tensor, other: tl.tensor, scale: float, factors: tl.tensor, positions: tl.tensor,
    OUT_STRIDE: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    ADD: tl.constexpr, BY_POSITION: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = tl.load(x + row * STRIDE + columns, inside, 0.0).to(tl.float32)
    if ADD:
        values += tl.load(other + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    if BY_POSITION:
        values *= tl.load(factors + tl.load(positions + row))
    tl.store(out + row * OUT_STRIDE + columns, values * scale, inside)


@triton.jit
def multiply_activated(
    out: tl.tensor, x: tl.tensor, other: tl.tensor, STRIDE: tl.constexpr, OTHER_STRIDE: tl.constexpr,
    OTHER_STEP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    factors = tl.load(other + row * OTHER_STRIDE + columns * OTHER_STEP, inside, 0.0).to(tl.float32)
    if ACTIVATION == "sigmoid":
        factors = tl.sigmoid(factors)
    elif ACTIVATION == "relu":
        factors = tl.maximum(factors, 0.0)
    else:  # (1 + tanh(y)) / 2 is sigmoid(2y), and this factor is 2 * sqrt(2 / pi)
        factors *= tl.sigmoid(1.5957691216057308 * (factors + 0.044715 * factors * factors * factors))
    values = tl.load(x + row * STRIDE + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values * factors, inside)


@triton.jit
def normalize_runs(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, eps: float,
    OUT_STRIDE: tl.constexpr, STRIDE: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, first, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * SIZE, tl.arange(0, BLOCK)
    inside = places < SIZE
    values = tl.load(x + row * STRIDE + first + places, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    tl.store(out + row * OUT_STRIDE + first + places, values * tl.load(weight + places, inside, 0.0), inside)


@triton.jit(do_not_specialize=["table_rows"])
def rotate_heads(
    out: tl.tensor, x: tl.tensor, rotary: tl.tensor, table_rows: tl.tensor,
    WIDTH: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, pairs = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, offsets = pairs < WIDTH // 2, row * WIDTH + pairs // HALF * 2 * HALF + pairs % HALF
    angles = rotary + tl.load(table_rows + row) * 2 * HALF + pairs % HALF
    cos, sin = tl.load(angles, inside, 0.0), tl.load(angles + HALF, inside, 0.0)
    low = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    high = tl.load(x + offsets + HALF, inside, 0.0).to(tl.float32)
    tl.store(out + offsets, low * cos - high * sin, inside)
    tl.store(out + offsets + HALF, high * cos + low * sin, inside)


class TritonElementwiseOperations(ElementwiseOperations):
    graphable = True
    kernels: "TritonKernels"

    def add(self, x: Tensor, other: Tensor | None = None, scale: float = 1.0) -> Tensor:
        return self._add(x.new_empty(x.shape), _values(x), other, float(scale))

    def scale_by_position(self, x: Tensor, factors: Tensor, batch: Batch) -> Tensor:
        return self._add(x.new_empty(x.shape), _values(x), None, 1.0, factors, batch.positions)

    def _add(self, out: Tensor, x: Tensor, other: Tensor | None, scale: float, *by_position: Tensor) -> Tensor:
        arguments = x, x if other is None else other.contiguous(), scale, *(by_position or (x, x))
        strides = {"OUT_STRIDE": out.stride(0), "STRIDE": x.stride(0)}
        return self._launch(
            add_and_scale, out, *arguments, **strides, ADD=other is not None, BY_POSITION=bool(by_position)
        )

    def multiply(self, x: Tensor | Columns, other: Tensor | Columns, activation: Factor) -> Tensor:
        values = _values(x)
        factors = _values(other).expand_as(values)
        strides = {"STRIDE": values.stride(0), "OTHER_STRIDE": factors.stride(0), "OTHER_STEP": factors.stride(1)}
        out = values.new_empty(values.shape)
        return self._launch(multiply_activated, out, values, factors, **strides, ACTIVATION=activation)

    def join(self, parts: Sequence[Columns | Normalized]) -> Tensor:
        sources = [_values(columns_of(part)) for part in parts]
        widths = [source.shape[1] for source in sources]
        out = sources[0].new_empty(len(sources[0]), sum(widths))
        for part, source, own in zip(parts, sources, out.split(widths, dim=1), strict=True):
            if isinstance(part, Columns):
                self._add(own, source, None, 1.0)
                continue
            size, block = len(part.weight), triton.next_power_of_2(len(part.weight))
            grid, warps = (len(out), source.shape[1] // size), min(max(block // 512, 1), 16)
            shape = {"OUT_STRIDE": out.stride(0), "STRIDE": source.stride(0), "SIZE": size, "BLOCK": block}
            self.kernels.launch(normalize_runs, grid, own, source, part.weight, part.eps, **shape, num_warps=warps)
        return out

    def rotate(self, x: Tensor, rotary: Tensor, batch: Batch) -> Tensor:
        out, (rows, width) = x.new_empty(x.shape), x.shape
        grid, shape = (rows, triton.cdiv(width, _BLOCK)), {"WIDTH": width, "HALF": rotary.shape[1] // 2}
        self.kernels.launch(
            rotate_heads, grid, out, x.contiguous(), rotary, rotary_rows(batch), **shape, BLOCK=_BLOCK // 2
        )
        return out

    def _launch(self, kernel: Any, out: Tensor, *arguments: Any, **constants: Any) -> Tensor:
        rows, width = out.shape
        self.kernels.launch(
            kernel, (rows, triton.cdiv(width, _BLOCK)), out, *arguments, **constants, WIDTH=width, BLOCK=_BLOCK
        )
        return out


def _values(x: Tensor | Columns) -> Tensor:
    """With unbroken rows."""
    values = columns_of(x).values
    return values if values.stride(1) == 1 else values.contiguous()
