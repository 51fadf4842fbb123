"""Small operations on each row alone."""

from typing import NamedTuple

from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, num_row_tasks, operation, row_at, task_rows
from tercet_worker.kernels.cpu.simd.activations import activate
from tercet_worker.kernels.cpu.simd.intrinsics import Floats
from tercet_worker.kernels.cpu.simd.reductions import rms_normalize
from tercet_worker.kernels.cpu.simd.target import LANES
from tercet_worker.kernels.cpu.simd.vectors import exp, load_first, splat, store_first

SIGMOID = -1
"""Beside the indices of `ACTIVATIONS`."""


@operation
class AddAndScale(NamedTuple):
    out: Rows
    x: Rows
    other: Rows = Rows()
    scale: float = 1.0
    position_scales: Floats = None  # in place of `scale`

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        for row in task_rows(step, task):
            out, x, scale = row_at(self.out, row), row_at(self.x, row), splat(self.scale)
            if self.position_scales:
                scale = splat(self.position_scales[step.positions[row]])
            for i in range(0, self.out.width, LANES):
                count = self.out.width - i
                values = load_first(x + i, count, 0.0)
                if self.other.data:
                    values = values + load_first(row_at(self.other, row) + i, count, 0.0)
                store_first(out + i, count, values * scale)


@operation
class MultiplyActivated(NamedTuple):
    out: Rows
    x: Rows
    other: Rows  # as wide, or one column
    activation: int

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        for row in task_rows(step, task):
            out, x, other = row_at(self.out, row), row_at(self.x, row), row_at(self.other, row)
            for i in range(0, self.out.width, LANES):
                count = self.out.width - i
                factors = splat(other[0]) if self.other.width == 1 else load_first(other + i, count, 0.0)
                if self.activation == SIGMOID:
                    factors = splat(1.0) / (splat(1.0) + exp(splat(0.0) - factors))
                else:
                    factors = activate(factors, self.activation)
                store_first(out + i, count, load_first(x + i, count, 0.0) * factors)


@operation
class NormalizeRuns(NamedTuple):
    out: Rows
    x: Rows
    weight: Floats
    size: int  # of a run
    eps: float

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        for row in task_rows(step, task):
            for i in range(0, self.out.width, self.size):
                rms_normalize(row_at(self.out, row) + i, row_at(self.x, row) + i, self.weight, self.size, self.eps)


@operation
class RotateHeads(NamedTuple):
    out: Rows
    x: Rows
    rotary: Rows

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        half = self.rotary.width // 2
        for row in task_rows(step, task):
            angles = row_at(self.rotary, (step.rotary_rows or step.positions)[row])
            for head in range(0, self.out.width, 2 * half):
                for i in range(0, half, LANES):
                    out, x, count = row_at(self.out, row) + head + i, row_at(self.x, row) + head + i, half - i
                    first, second = load_first(x, count, 0.0), load_first(x + half, count, 0.0)
                    cos, sin = load_first(angles + i, count, 0.0), load_first(angles + half + i, count, 0.0)
                    store_first(out, count, first * cos - second * sin)
                    store_first(out + half, count, second * cos + first * sin)
