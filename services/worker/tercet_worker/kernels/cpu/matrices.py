"""Packs a linear layer's weights, fusing those of its parts that are alike."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tercet_worker.kernels.base import DenseMatrix, Gate, Matrix
from tercet_worker.kernels.cpu.machine_code import host
from tercet_worker.kernels.cpu.memory import Arena
from tercet_worker.kernels.cpu.ops import linear
from tercet_worker.kernels.cpu.ops.quantized import Panels
from tercet_worker.kernels.cpu.quantized import packing, routines, tiles
from tercet_worker.kernels.cpu.quantized.layout import Layout
from tercet_worker.kernels.cpu.quantized.packing import Part
from tercet_worker.kernels.cpu.simd.target import PANEL, QUANTIZED_PANEL
from tercet_worker.kernels.quantized_weight import QuantizedWeight, Weight, widen

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QuantizedMatrix(Matrix):
    layout: Layout
    panels: Panels
    row_scales: Tensor | None  # None if all are one
    bias: Tensor | None


@dataclass(frozen=True)
class StackedMatrix(Matrix):
    """Parts that differ in format. They have no gate of their own: it is applied once all their results are known."""

    parts: tuple[Matrix, ...]


def parts_of(matrix: Matrix) -> Iterator[tuple[int, Matrix]]:
    """Each with the index of its first row."""
    first = 0
    for part in matrix.parts if isinstance(matrix, StackedMatrix) else (matrix,):
        yield first, part
        first += part.out_features


def padded_rows(matrix: Matrix) -> int:
    """How far the sums reach that its tiles work out."""
    ends = []
    for first, part in parts_of(matrix):
        panel = QUANTIZED_PANEL if isinstance(part, QuantizedMatrix) else PANEL
        ends.append(first + -(-part.out_features * (2 if part.gate else 1) // panel) * panel)
    return max(ends)


def fuse(weights: Sequence[Weight], dtype: torch.dtype) -> list[Tensor | list[Part]]:
    """Runs of rows that can be packed together."""
    runs: list[list[Any]] = []
    for weight in weights:
        part = weight.detach().to(dtype) if isinstance(weight, Tensor) else packing.describe(weight) or _widened(weight)
        if not runs or not _alike(runs[-1][0], part):
            runs.append([])
        runs[-1].append(part)
    return [run if isinstance(run[0], Part) else widen(run, run[0].dtype) for run in runs]


def _widened(weight: QuantizedWeight) -> Tensor:
    """To float32, which loses nothing."""
    _warn_once(f"{weight.bits}-bit {weight.code_type} weights in groups of {weight.scales[0].size}")
    return widen(weight, torch.float32)


@functools.cache
def _warn_once(kind: str) -> None:
    _log.warning("The cpu kernels cannot pack these %s, and hold them in float32", kind)


def _alike(one: Tensor | Part, other: Tensor | Part) -> bool:
    if isinstance(one, Tensor):
        return isinstance(other, Tensor) and one.dtype == other.dtype
    return isinstance(other, Part) and one.matches(other)


def arranger(gate: Gate | None, panel: int) -> Callable[[Tensor], Tensor]:
    """Puts rows in the order of the panels, and fills the last one with zeros."""
    return lambda rows: linear.pad_rows(linear.pair_gate_and_up(rows) if gate else rows, panel)


def pack_dense(arena: Arena, weight: Tensor, bias: Tensor | None, gate: Gate | None) -> DenseMatrix:
    (rows, depth), arranged = weight.shape, arranger(gate, PANEL)
    padded = arranged(weight)
    packed = arena.allocate((len(padded) // PANEL, depth, PANEL), weight.dtype)
    linear.pack(padded, packed)
    return DenseMatrix(depth, rows // 2 if gate else rows, gate, packed, None if bias is None else arranged(bias))


def pack_quantized(
    arena: Arena, parts: Sequence[Part], in_features: int, bias: Tensor | None, gate: Gate | None
) -> QuantizedMatrix:
    layout, inputs, columns = parts[0].layout, parts[0].column_inputs, parts[0].codes.shape[1]
    rows, arranged, processor = (
        sum(len(part.codes) for part in parts),
        arranger(gate, QUANTIZED_PANEL),
        host(),
    )
    order, code = arranged(torch.arange(rows)), routines.load(processor, layout)  # row 0 serves as padding
    packed = arena.allocate((len(order) // QUANTIZED_PANEL, columns // layout.block, layout.block_bytes), torch.uint8)
    packing.pack(parts, order, packed, code.function("pack_codes", 3))
    panels = Panels(
        packed,
        None if inputs is None else inputs.to(torch.int64, copy=True).contiguous(),
        columns,
        packed.stride(0),
        layout.slab,
        layout.group,
        layout.activation_bytes,
        tile_rows=tiles.unpacked_rows(processor, layout),
        **{name: code.address(name) for name in Panels._fields if name in routines.EMITTERS},
    )
    row_scales, bias = torch.cat([part.row_scales for part in parts])[order], None if bias is None else arranged(bias)
    scales = row_scales if (row_scales != 1).any() else None
    return QuantizedMatrix(in_features, rows // 2 if gate else rows, gate, layout, panels, scales, bias)
