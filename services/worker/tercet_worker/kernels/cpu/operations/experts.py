"""A mixture of experts. A step sorts its tokens by expert, so that it reads each chosen expert once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tercet_worker.kernels.base import DenseMatrix, Matrix
from tercet_worker.kernels.cpu import program
from tercet_worker.kernels.cpu.matrices import QuantizedMatrix, parts_of
from tercet_worker.kernels.cpu.operation import Rows, checked
from tercet_worker.kernels.cpu.operations.base import CpuOperations
from tercet_worker.kernels.cpu.ops import quantized
from tercet_worker.kernels.cpu.ops.experts import (
    ACTIVATIONS,
    Activation,
    DenseExperts,
    GatherPairs,
    Part,
    QuantizedExperts,
)
from tercet_worker.kernels.cpu.ops.linear import PackedMatrix
from tercet_worker.kernels.cpu.ops.routing import GroupByExpert, Plan, Route, SumExperts, route_scratch_floats
from tercet_worker.kernels.cpu.simd.target import PANEL, QUANTIZED_PANEL
from tercet_worker.kernels.operations.experts import (
    Expert,
    ExpertActivation,
    ExpertMatrices,
    ExpertOperations,
    Routes,
    Routing,
)


class _Table(NamedTuple):
    """At most one part of each expert. All are quantized, or none is."""

    parts: Tensor
    multiply: type[DenseExperts | QuantizedExperts]
    panels: int
    gathered_width: int
    spare_rows: int  # that a tile may read past the last


@dataclass(frozen=True)
class _Projection(Matrix):
    matrices: tuple[Matrix, ...]
    tables: tuple[_Table, ...]


@dataclass(frozen=True)
class _PackedExperts(ExpertMatrices):
    up: _Projection
    down: _Projection


class CpuExpertOperations(CpuOperations, ExpertOperations):
    """Routes hold their expert ids as float32, like any other activation."""

    def router(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        dtype = weight.dtype if weight.dtype.itemsize == 2 else torch.float32
        return self.kernels.plain_matrix(weight, bias, dtype)

    def route(self, x: Tensor, router: Matrix, routing: Routing) -> Routes:
        kernels, count, groups = self.kernels, router.out_features, routing.num_groups
        if not 0 < routing.top_k <= count or (routing.top_groups < groups and (count % groups or count < 2 * groups)):
            raise ValueError(f"cannot choose {routing.top_k} of {count} experts in {groups} groups")
        kernels.reserve(route_scratch_floats(count))
        logits = Rows.of(kernels.linear(x, router))
        weights, expert_ids = kernels.output(len(x), routing.top_k), kernels.output(len(x), routing.top_k)
        scoring = routing.scoring == "softmax", routing.renormalize
        factors = checked(routing.scales, count), checked(routing.choice_bias, count)
        kernels.submit(Route(weights, expert_ids, logits, *scoring, *factors, groups, routing.top_groups))
        return Routes(expert_ids.data, weights.data)

    def pack(
        self, experts: Iterable[Expert], count: int, activation: ExpertActivation, first: int = 0
    ) -> ExpertMatrices:
        matrix, dtype = self.kernels.plain_matrix, self.kernels.dtype
        pairs = [(matrix(one.up, one.up_bias, dtype), matrix(one.down, one.down_bias, dtype)) for one in experts]
        if len(pairs) != count:
            raise ValueError(f"expected {count} experts, not {len(pairs)}")
        up, down = (self._projection(matrices) for matrices in zip(*pairs, strict=True))
        if up.out_features != down.in_features * (2 if activation.gated else 1):
            raise ValueError(f"{up.out_features} outputs of an up projection do not fit {down.in_features} inputs")
        self.kernels.reserve(0, count)
        return _PackedExperts(up.in_features, down.out_features, None, first, count, activation, up, down)

    def _projection(self, matrices: Sequence[Matrix]) -> _Projection:
        shapes = {(matrix.out_features, matrix.in_features) for matrix in matrices}
        if len(shapes) > 1:
            raise ValueError(f"experts of one layer have the shapes {sorted(shapes)}")
        [(width, depth)] = shapes
        alike: defaultdict[tuple[int, type], list[Part]] = defaultdict(lambda: [Part()] * len(matrices))
        for expert, matrix in enumerate(matrices):
            for index, (first, part) in enumerate(parts_of(matrix)):
                alike[index, type(part)][expert] = _describe(first, part)
        self.kernels.reserve(depth + max(part.panels.columns for parts in alike.values() for part in parts))
        return _Projection(depth, width, None, tuple(matrices), tuple(_table(parts, depth) for parts in alike.values()))

    def experts(self, x: Tensor, matrices: ExpertMatrices, routes: Routes, added: Tensor | None = None) -> Tensor:
        assert isinstance(matrices, _PackedExperts)
        kernels, rows, top_k = self.kernels, len(x), routes.weights.shape[1]
        expert_ids, weights = (Rows.of(checked(part.float(), rows, top_k)) for part in routes)
        addend = Rows() if added is None else Rows.of(checked(added, rows, matrices.out_features))
        memory = kernels.output(4, 2 * max(1, 3 * rows * top_k))  # a row of int64 for each of the plan's arrays
        num_bands, bands, sources, places = memory.data
        plan = Plan(num_bands, bands, sources, places, top_k, matrices.count, quantized.BAND_ROWS)
        kernels.submit(GroupByExpert(memory, expert_ids, matrices.first, plan), rows=rows)
        kind, alpha, limit = matrices.activation
        inner = self._project(Rows.of(x, matrices.in_features), Activation(), matrices.up, plan, rows)
        results = self._project(inner, Activation(ACTIVATIONS.index(kind), alpha, limit), matrices.down, plan, rows)
        return kernels.submit(SumExperts(kernels.output(rows, results.width), results, weights, addend, plan))

    def _project(self, x: Rows, activation: Activation, projection: _Projection, plan: Plan, rows: int) -> Rows:
        """A row for each pair, by place."""
        kernels, depth, pairs = self.kernels, projection.in_features, rows * plan.top_k
        out, bands = kernels.output(pairs, projection.out_features), plan.num_experts + pairs // plan.band_rows
        for table in projection.tables:
            gathered = kernels.output(pairs + min(pairs, bands) + table.spare_rows, table.gathered_width)
            kernels.submit(GatherPairs(gathered, x, depth, activation, table.parts, plan), rows=rows)
            kernels.submit(table.multiply(out, gathered, table.parts, table.panels, plan), rows=rows)
        return out


def _describe(first: int, matrix: Matrix) -> Part:
    part = Part(first, matrix.out_features)
    if isinstance(matrix, QuantizedMatrix):
        epilogue = part.epilogue._replace(scales=matrix.row_scales, bias=matrix.bias)
        return part._replace(epilogue=epilogue, panels=matrix.panels)
    assert isinstance(matrix, DenseMatrix)
    return part._replace(epilogue=part.epilogue._replace(bias=matrix.bias), dense=PackedMatrix.of(matrix.weight))


def _table(parts: list[Part], depth: int) -> _Table:
    words, width = program.table(parts), max(part.width for part in parts)
    if shapes := [quantized.rounded_shape(part.panels, 0) for part in parts if part.panels.columns]:
        spare_rows, gathered_width = map(max, zip(*shapes, strict=True))
        return _Table(words, QuantizedExperts, -(-width // QUANTIZED_PANEL), gathered_width, spare_rows)
    return _Table(words, DenseExperts, -(-width // PANEL), depth, 0)
