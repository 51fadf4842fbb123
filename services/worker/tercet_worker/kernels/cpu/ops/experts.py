"""One projection of a layer's experts: each band of pairs is gathered, and then multiplied by its expert's matrix.

The matrices are packed as a linear layer's are, and a table has a `Part` for each expert. So formats may differ.
"""

from typing import NamedTuple

from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, operation, row_at
from tercet_worker.kernels.cpu.ops import linear, quantized
from tercet_worker.kernels.cpu.ops.linear import Epilogue, PackedMatrix
from tercet_worker.kernels.cpu.ops.quantized import Panels
from tercet_worker.kernels.cpu.ops.routing import Plan, band_at, most_bands
from tercet_worker.kernels.cpu.simd import activations
from tercet_worker.kernels.cpu.simd.intrinsics import Floats, Ints, kernel, numba_type, tuple_reader, word_format
from tercet_worker.kernels.cpu.simd.target import LANES, PANEL, QUANTIZED_PANEL
from tercet_worker.kernels.cpu.simd.vectors import Vector, exp, load_first, maximum, splat, store_first

ACTIVATIONS = (*activations.ACTIVATIONS, "clamped_swiglu", "relu2")
_CLAMPED_SWIGLU, _RELU2 = map(ACTIVATIONS.index, ("clamped_swiglu", "relu2"))


class Part(NamedTuple):
    """Some of an expert's outputs: all of them, unless its rows differ in format."""

    first: int = 0
    width: int = 0
    epilogue: Epilogue = Epilogue(None, Rows(), None, 0, False)
    dense: PackedMatrix = PackedMatrix(None, 0)  # one of these two is null
    panels: Panels = Panels(None, None, *[0] * (len(Panels._fields) - 2))


class Activation(NamedTuple):
    code: int = 0  # in `ACTIVATIONS`
    alpha: float = 0.0
    limit: float = 0.0


_read_part, _PART_WORDS = tuple_reader(Part), len(word_format(numba_type(Part)))


@operation
class GatherPairs(NamedTuple):
    """Writes each band's inputs together, in the form that its part multiplies. A band has one row to spare."""

    out: Rows
    x: Rows  # by row; or with an activation, the up projection's results by place
    depth: int
    activation: Activation
    parts: Ints
    plan: Plan

    def num_tasks(self, step: Step) -> int:
        return most_bands(self.plan, step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        """The scratch holds `depth` floats, and then what rounding needs."""
        for index in _share(task, most_bands(self.plan, step), self.plan.num_bands[0]):
            expert, place, height = band_at(self.plan, index)
            part, out = _part_of(self.parts, expert), row_at(self.out, place + index)
            for row in range(height if part.width else 0):
                x = row_at(self.x, place + row if self.activation.code else self.plan.sources[place + row])
                if part.dense.weight:
                    _activate_row(out + row * self.out.stride, x, self.depth, self.activation)
                    continue
                if self.activation.code:
                    _activate_row(scratch.floats, x, self.depth, self.activation)
                    x = scratch.floats
                quantized.round_row(part.panels, out, height, row, x, scratch.floats + self.depth)


@operation
class DenseExperts(NamedTuple):
    out: Rows  # by place
    gathered: Rows
    parts: Ints
    panels: int  # of the widest part
    plan: Plan

    def num_tasks(self, step: Step) -> int:
        return most_bands(self.plan, step) * self.panels

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        for unit in _share(task, most_bands(self.plan, step) * self.panels, self.plan.num_bands[0] * self.panels):
            part, out, x, height = _operands(self.out, self.gathered, self.parts, self.plan, unit // self.panels)
            panel, sums = unit % self.panels, scratch.floats
            if panel * PANEL < part.width:
                linear.multiply_band(out, x, part.dense, part.epilogue, step.adapter_slots, sums, panel, 0, height)


@operation
class QuantizedExperts(NamedTuple):
    out: Rows
    gathered: Rows
    parts: Ints
    panels: int
    plan: Plan

    def num_tasks(self, step: Step) -> int:
        return most_bands(self.plan, step) * self.panels

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        for unit in _share(task, most_bands(self.plan, step) * self.panels, self.plan.num_bands[0] * self.panels):
            part, out, x, height = _operands(self.out, self.gathered, self.parts, self.plan, unit // self.panels)
            panel, sums = unit % self.panels, scratch.floats
            first = panel * QUANTIZED_PANEL
            if first < part.width:
                quantized.multiply_panel(sums, part.panels, panel, x.data, height, 0, height)
                linear.finish_sums(out, part.epilogue, step.adapter_slots, sums, 0, height, first, QUANTIZED_PANEL)


@kernel
def _share(task: int, tasks: int, units: int) -> range:
    """A task has one unit or none. Those with none are spread out, so that each thread starts with equal work."""
    return range(units * task // tasks, units * (task + 1) // tasks)


@kernel
def _part_of(parts: Ints, expert: int) -> Part:
    return _read_part(parts + expert * _PART_WORDS)


@kernel
def _operands(out: Rows, gathered: Rows, parts: Ints, plan: Plan, band: int) -> tuple[Part, Rows, Rows, int]:
    """A band's part, its outputs and inputs, and its height."""
    expert, place, height = band_at(plan, band)
    part = _part_of(parts, expert)
    outputs = Rows(row_at(out, place) + part.first, out.stride, part.width)
    return part, outputs, Rows(row_at(gathered, place + band), gathered.stride, gathered.width), height


@kernel
def _activate_row(out: Floats, x: Floats, width: int, activation: Activation) -> None:
    """With a gate, `x` is twice as wide. With no activation, this copies it."""
    for i in range(0, width, LANES):
        value = load_first(x + i, width - i, 0.0)
        if activation.code == _RELU2:
            value = maximum(splat(0.0), value) * maximum(splat(0.0), value)
        elif activation.code:
            value = _gate(value, load_first(x + width + i, width - i, 0.0), activation)
        store_first(out + i, width - i, value)


@kernel
def _gate(gate: Vector, up: Vector, activation: Activation) -> Vector:
    if activation.code != _CLAMPED_SWIGLU:
        return activations.activate(gate, activation.code) * up
    zero, one, lowest = splat(0.0), splat(1.0), splat(-activation.limit)
    gate, up = zero - maximum(lowest, zero - gate), zero - maximum(lowest, zero - maximum(lowest, up))
    return gate / (one + exp(gate * splat(-activation.alpha))) * (up + one)
