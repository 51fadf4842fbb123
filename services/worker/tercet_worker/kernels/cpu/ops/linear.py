"""Linear layers over packed weights.

A matrix is stored as `[panels, in_features, PANEL]`, so that a tile reads one unbroken stream of memory. An int8
matrix has panels of `INT8_PANEL` columns, and each column's scale multiplies its finished sum.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tercet_worker.kernels.base import DenseMatrix, Matrix
from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, checked, operation, row_at
from tercet_worker.kernels.cpu.simd.activations import activate
from tercet_worker.kernels.cpu.simd.intrinsics import Address, Floats, Ints, address_of, ceil_div, kernel
from tercet_worker.kernels.cpu.simd.target import INT8_PANEL, INT8_ROWS, LANES, LINEAR_ROWS, PANEL
from tercet_worker.kernels.cpu.simd.tiles import BFLOAT16, FLOAT16, FLOAT32, INT8, weight_tile, widen_half_panel
from tercet_worker.kernels.cpu.simd.vectors import load, store, store_first

_FORMATS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32, torch.int8: INT8}
_SUMS = LINEAR_ROWS * INT8_PANEL
_BAND_FLOATS = 96 * 1024
"""Inputs are taken in bands of rows about this large, which stay in the L2 cache while the weights pass by."""
_PREFETCH_BYTES = 4096
_LORA_ROWS, _LORA_PANELS = 2 * LINEAR_ROWS, 16


class PackedMatrix(NamedTuple):
    weight: Address
    format: int
    scales: Floats
    bias: Floats

    @classmethod
    def of(cls, matrix: Matrix) -> "PackedMatrix":
        assert isinstance(matrix, DenseMatrix)
        return cls(matrix.weight, _FORMATS[matrix.weight.dtype], checked(None), checked(matrix.bias))


def scratch_floats(int8_depth: int = 0) -> int:
    """What `Linear` needs: a tile's sums, and room to widen an int8 matrix that has so many inputs."""
    return _SUMS + int8_depth * PANEL // 2


def pad_rows(weight: Tensor, multiple: int) -> Tensor:
    missing = -len(weight) % multiple
    return torch.cat([weight, weight.new_zeros(missing, *weight.shape[1:])]) if missing else weight


def pair_gate_and_up(weight: Tensor) -> Tensor:
    """Alternate vectors of gate and up rows, so that one tile holds both factors of its outputs."""
    return torch.stack([pad_rows(half, LANES).unflatten(0, (-1, LANES)) for half in weight.chunk(2)], 1).flatten(0, 2)


def pack(weight: Tensor, out: Tensor) -> None:
    """Copy whole panels of `[out_features, in_features]` weights into `out`, in the order that `weight_tile` reads."""
    if out.dtype == torch.bfloat16:
        pairs = weight.unflatten(0, (len(out), -1, 2, LANES))
        out.unflatten(2, (-1, LANES, 2)).copy_(pairs.permute(0, 4, 1, 3, 2))
    else:
        out.copy_(weight.unflatten(0, (len(out), -1)).transpose(1, 2))


@operation
class Linear(NamedTuple):
    out: Rows
    x: Rows
    matrix: PackedMatrix
    activation: int
    gated: bool
    lora_output: Rows = Rows()  # added to the rows that have an adapter, before the bias

    def num_tasks(self, step: Step) -> int:
        return ceil_div(step.num_rows, _band_rows(self.x.width, step.num_rows)) * _panels(self)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        """One panel of columns, for one band of rows."""
        depth, weight_format, sums = self.x.width, self.matrix.format, scratch.floats
        panels, band_rows = _panels(self), _band_rows(depth, step.num_rows)
        panel, first_row = task % panels, task // panels * band_rows
        end = min(first_row + band_rows, step.num_rows)
        row_bytes = PANEL * (4 if weight_format == FLOAT32 else 2)
        stored = self.matrix.weight + panel * depth * row_bytes
        weights, width, height, parts = stored, PANEL, LINEAR_ROWS, 1
        if weight_format == INT8 and end - first_row <= LINEAR_ROWS:
            width, height = INT8_PANEL, INT8_ROWS
        elif weight_format == INT8:  # widening would take a quarter of each tile's time, so do it once for them all
            weights, weight_format, parts = address_of(sums + _SUMS), BFLOAT16, 2
        tiles = ceil_div(end - first_row, height)
        # One tile is bound by memory, and prefetches just ahead of itself. Several share the next panel's fetching.
        prefetch_step = ceil_div(row_bytes, tiles * parts)
        prefetch = stored + (_PREFETCH_BYTES if tiles == 1 else depth * row_bytes)
        for part in range(parts):
            if parts > 1:
                widen_half_panel(weights, stored + part * PANEL, depth)
            row = first_row
            for tile in range(tiles):
                rows = ceil_div(end - row, tiles - tile)
                _multiply(sums, self.x, row, rows, weights, weight_format, prefetch, prefetch_step)
                _epilogue(self, step.adapter_slots, sums, row, rows, (panel * parts + part) * width, width)
                prefetch += depth * prefetch_step
                row += rows


@operation
class LoraMatmul(NamedTuple):
    """Each row times the float32 matrix in its adapter's slot. Rows with no adapter are not written."""

    out: Rows
    x: Rows
    weights: Floats
    slot_stride: int

    def num_tasks(self, step: Step) -> int:
        groups = ceil_div(self.out.width, _LORA_PANELS * PANEL)
        return ceil_div(step.num_rows, _LORA_ROWS) * groups if step.adapter_slots else 0

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        """A few panels for a few rows."""
        width, slots, sums = self.out.width, step.adapter_slots, scratch.floats
        groups = ceil_div(width, _LORA_PANELS * PANEL)
        row, start = task // groups * _LORA_ROWS, task % groups * _LORA_PANELS * PANEL
        end = min(row + _LORA_ROWS, step.num_rows)
        while row < end:
            slot, rows = slots[row], 1
            while rows < min(end - row, LINEAR_ROWS) and slots[row + rows] == slot:
                rows += 1
            for first in range(start, min(start + _LORA_PANELS * PANEL, width) if slot >= 0 else 0, PANEL):
                weights = address_of(self.weights + slot * self.slot_stride + first * self.x.width)
                _multiply(sums, self.x, row, rows, weights, FLOAT32, weights + _PREFETCH_BYTES, 4 * PANEL)
                for index in range(rows):
                    out = row_at(self.out, row + index) + first
                    for i in range(0, PANEL, LANES):
                        store_first(out + i, width - first - i, load(sums + index * INT8_PANEL + i))
            row += rows


@kernel
def _panels(op: Linear) -> int:
    columns = 2 * op.out.width if op.gated else op.out.width
    return ceil_div(columns, INT8_PANEL) if op.matrix.format == INT8 else ceil_div(columns, PANEL)


@kernel
def _band_rows(depth: int, rows: int) -> int:
    """Bands of equal height, so that none is left with too few rows to pay for reading the weights."""
    bands = ceil_div(rows, max(_BAND_FLOATS // depth, 4 * LINEAR_ROWS))
    return ceil_div(rows, bands * LINEAR_ROWS) * LINEAR_ROWS


@kernel
def _multiply(
    sums: Floats, x: Rows, row: int, rows: int, weights: int, weight_format: int, prefetch: int, prefetch_step: int
) -> None:
    """The only place that emits the tiles, which are most of what there is to compile."""
    weight_tile(sums, row_at(x, row), x.stride, rows, x.width, weights, weight_format, prefetch, prefetch_step)


@kernel
def _epilogue(op: Linear, adapter_slots: Ints, sums: Floats, row: int, rows: int, first: int, width: int) -> None:
    """From a tile's sums to its outputs."""
    scales, bias, gated = op.matrix.scales, op.matrix.bias, op.gated
    has_lora = bool(op.lora_output.data) and bool(adapter_slots)
    for index in range(rows if scales or bias or has_lora else 0):
        own, adds_lora = sums + index * INT8_PANEL, has_lora and adapter_slots[row + index] >= 0
        for offset in range(0, width, LANES):
            value, column = load(own + offset), first + offset
            if scales:
                value = value * load(scales + column)
            if adds_lora:
                value = value + load(row_at(op.lora_output, row + index) + column)
            if bias:
                value = value + load(bias + column)
            store(own + offset, value)
    for vector in range(width // (2 * LANES) if gated else width // LANES):
        offset, column = vector * (2 * LANES if gated else LANES), (first // 2 if gated else first) + vector * LANES
        for index in range(rows):
            value = load(sums + index * INT8_PANEL + offset)
            if op.activation:
                value = activate(value, op.activation)
            if gated:
                value = value * load(sums + index * INT8_PANEL + offset + LANES)
            store_first(row_at(op.out, row + index) + column, op.out.width - column, value)
