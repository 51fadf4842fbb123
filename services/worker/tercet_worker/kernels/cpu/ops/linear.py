"""Linear layers over packed weights.

A matrix is stored as `[panels, in_features, PANEL]`, so that a tile reads one unbroken stream of memory.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, num_row_tasks, operation, row_at, task_rows
from tercet_worker.kernels.cpu.simd.activations import activate
from tercet_worker.kernels.cpu.simd.intrinsics import Address, Floats, Ints, address_of, ceil_div, kernel
from tercet_worker.kernels.cpu.simd.target import LANES, LINEAR_ROWS, PANEL
from tercet_worker.kernels.cpu.simd.tiles import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    WIDE_TILE_SIZE,
    weight_tile,
    wide_weight_tile,
)
from tercet_worker.kernels.cpu.simd.vectors import load, load_first, store, store_first

_FORMATS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}
SCRATCH_FLOATS = LINEAR_ROWS * PANEL
_BAND_FLOATS = 96 * 1024
"""Inputs are taken in bands of rows about this large, which stay in the L2 cache while the weights pass by."""
_PREFETCH_BYTES = 4096
_STREAM_SPEEDS = {4: 1.45, 3: 1.4, 2: 1.3, 1: 1.0}
"""How fast a core reads so many streams of memory at once, as measured on a Zen 3."""
_LORA_ROWS, _LORA_PANELS = 2 * LINEAR_ROWS, 16


class PackedMatrix(NamedTuple):
    weight: Address
    format: int

    @classmethod
    def of(cls, weight: Tensor) -> "PackedMatrix":
        return cls(weight, _FORMATS[weight.dtype])


class Epilogue(NamedTuple):
    """What becomes of a finished sum, in this order."""

    scales: Floats
    lora_output: Rows  # added to the rows that have an adapter
    bias: Floats
    activation: int
    gated: bool


def pad_rows(weight: Tensor, multiple: int) -> Tensor:
    missing = -len(weight) % multiple
    return torch.cat([weight, weight.new_zeros(missing, *weight.shape[1:])]) if missing else weight


def pair_gate_and_up(weight: Tensor) -> Tensor:
    """Alternate vectors of gate and up rows, so that one tile holds both factors of its outputs."""
    return torch.stack([pad_rows(half, LANES).unflatten(0, (-1, LANES)) for half in weight.chunk(2)], 1).flatten(0, 2)


def pack(weight: Tensor, out: Tensor) -> None:
    """Copy whole panels of `[out_features, in_features]` weights into `out`, in the order that `weight_tile` reads."""
    if out.dtype == torch.bfloat16:
        pairs, places = weight.unflatten(0, (len(out), -1, 2, LANES)), out.unflatten(2, (-1, LANES, 2))
        for half in range(2):  # in one copy, torch's inner loop would be two values long
            places[..., half].copy_(pairs[:, :, half].permute(0, 3, 1, 2))
    else:
        out.copy_(weight.unflatten(0, (len(out), -1)).transpose(1, 2))


def choose_streams(panels: int, threads: int) -> int:
    """How many panels a task should read at once, given that larger tasks divide less evenly among the threads."""
    return min(_STREAM_SPEEDS, key=lambda count: count * math.ceil(panels / count / threads) / _STREAM_SPEEDS[count])


@operation
class Linear(NamedTuple):
    out: Rows
    x: Rows
    matrix: PackedMatrix
    epilogue: Epilogue
    max_streams: int

    def num_tasks(self, step: Step) -> int:
        bands = ceil_div(step.num_rows, _band_rows(self.x.width, step.num_rows))
        return bands * ceil_div(_panels(self), _streams(self, step))

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        """One panel of columns for one band of rows, or a few panels for a few rows."""
        panels, band_rows = _panels(self), _band_rows(self.x.width, step.num_rows)
        spacing = ceil_div(panels, _streams(self, step))  # so that a thread's next task goes on with the same streams
        if task + spacing < panels:
            _multiply_panels(self, step, scratch.floats, task, ceil_div(panels - task, spacing), spacing)
            return
        panel, row = task % panels, task // panels * band_rows
        end = min(row + band_rows, step.num_rows)
        multiply_band(self.out, self.x, self.matrix, self.epilogue, step.adapter_slots, scratch.floats, panel, row, end)


@operation
class ApplyGate(NamedTuple):
    """For a gate and an up projection that could not share a tile."""

    out: Rows
    x: Rows
    activation: int

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        width = self.out.width
        for row in task_rows(step, task):
            x, out = row_at(self.x, row), row_at(self.out, row)
            for i in range(0, width, LANES):
                gate = activate(load_first(x + i, width - i, 0.0), self.activation)
                store_first(out + i, width - i, gate * load_first(x + width + i, width - i, 0.0))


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
                        store_first(out + i, width - first - i, load(sums + index * PANEL + i))
            row += rows


@kernel
def _panels(op: Linear) -> int:
    return ceil_div(2 * op.out.width if op.epilogue.gated else op.out.width, PANEL)


@kernel
def _streams(op: Linear, step: Step) -> int:
    return max(1, min(op.max_streams, WIDE_TILE_SIZE // step.num_rows))


@kernel
def _multiply_panels(op: Linear, step: Step, sums: Floats, first: int, count: int, spacing: int) -> None:
    x, rows, weight_format = op.x, step.num_rows, op.matrix.format
    size = x.width * PANEL * (4 if weight_format == FLOAT32 else 2)
    weights = op.matrix.weight + first * size
    wide_weight_tile(sums, x.data, x.stride, rows, x.width, weights, weight_format, count, spacing * size)
    for row in range(rows):
        for index in range(count):
            own, column = sums + (row * count + index) * PANEL, (first + index * spacing) * PANEL
            finish_sums(op.out, op.epilogue, step.adapter_slots, own, row, 1, column, PANEL)


@kernel
def _band_rows(depth: int, rows: int) -> int:
    """Bands of equal height, so that none is left with too few rows to pay for reading the weights."""
    bands = ceil_div(rows, max(_BAND_FLOATS // depth, 4 * LINEAR_ROWS))
    return ceil_div(rows, bands * LINEAR_ROWS) * LINEAR_ROWS


@kernel
def multiply_band(
    out: Rows,
    x: Rows,
    matrix: PackedMatrix,
    epilogue: Epilogue,
    adapter_slots: Ints,
    sums: Floats,
    panel: int,
    row: int,
    end: int,
) -> None:
    """One panel's outputs for the rows from `row` to `end`."""
    depth, row_bytes = x.width, PANEL * (4 if matrix.format == FLOAT32 else 2)
    weights, tiles = matrix.weight + panel * depth * row_bytes, ceil_div(end - row, LINEAR_ROWS)
    # One tile is bound by memory, and prefetches just ahead of itself. Several share the next panel's fetching.
    prefetch_step = ceil_div(row_bytes, tiles)
    prefetch = weights + (_PREFETCH_BYTES if tiles == 1 else depth * row_bytes)
    for tile in range(tiles):
        rows = ceil_div(end - row, tiles - tile)
        _multiply(sums, x, row, rows, weights, matrix.format, prefetch, prefetch_step)
        finish_sums(out, epilogue, adapter_slots, sums, row, rows, panel * PANEL, PANEL)
        prefetch += depth * prefetch_step
        row += rows


@kernel
def _multiply(
    sums: Floats, x: Rows, row: int, rows: int, weights: int, weight_format: int, prefetch: int, prefetch_step: int
) -> None:
    """The only place that emits the tiles, which are most of what there is to compile."""
    weight_tile(sums, row_at(x, row), x.stride, rows, x.width, weights, weight_format, prefetch, prefetch_step)


@kernel
def finish_sums(
    out: Rows, epilogue: Epilogue, adapter_slots: Ints, sums: Floats, row: int, rows: int, first: int, width: int
) -> None:
    """From `sums[rows, width]`, whose first column is `first`, to outputs."""
    scales, lora_output, bias, activation, gated = epilogue
    has_lora = bool(lora_output.data) and bool(adapter_slots)
    for index in range(rows if scales or bias or has_lora else 0):
        own, adds_lora = sums + index * width, has_lora and adapter_slots[row + index] >= 0
        for offset in range(0, width, LANES):
            value, column = load(own + offset), first + offset
            if scales:
                value = value * load(scales + column)
            if adds_lora:
                value = value + load(row_at(lora_output, row + index) + column)
            if bias:
                value = value + load(bias + column)
            store(own + offset, value)
    for vector in range(width // (2 * LANES) if gated else width // LANES):
        offset, column = vector * (2 * LANES if gated else LANES), (first // 2 if gated else first) + vector * LANES
        for index in range(rows):
            value = load(sums + index * width + offset)
            if activation:
                value = activate(value, activation)
            if gated:
                value = value * load(sums + index * width + offset + LANES)
            store_first(row_at(out, row + index) + column, out.width - column, value)
