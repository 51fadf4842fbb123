"""RMS and layer normalization, each of which can first add a residual."""

from typing import NamedTuple

from tercet_worker.kernels.cpu.operation import Rows, Scratch, Step, num_row_tasks, operation, row_at, task_rows
from tercet_worker.kernels.cpu.simd.intrinsics import Floats, kernel
from tercet_worker.kernels.cpu.simd.reductions import rms_normalize, row_sum
from tercet_worker.kernels.cpu.simd.target import LANES
from tercet_worker.kernels.cpu.simd.vectors import load_first, splat, store_first


@operation
class Norm(NamedTuple):
    out: Rows
    x: Rows
    weight: Floats
    bias: Floats  # of a layer norm. Null for an RMS norm
    eps: float
    residual: Rows = Rows()  # is added to x first...
    total: Rows = Rows()  # ...and the sum is kept here

    def num_tasks(self, step: Step) -> int:
        return num_row_tasks(step)

    def run(self, step: Step, task: int, scratch: Scratch) -> None:
        for row in task_rows(step, task):
            x, out, width = row_at(self.x, row), row_at(self.out, row), self.x.width
            if self.residual.data:
                _add(row_at(self.total, row), x, row_at(self.residual, row), width)
                x = row_at(self.total, row)
            if self.bias:
                _layer_norm(out, x, self.weight, self.bias, width, self.eps)
            else:
                rms_normalize(out, x, self.weight, width, self.eps)


@kernel
def _layer_norm(out: Floats, x: Floats, weight: Floats, bias: Floats, width: int, eps: float) -> None:
    mean = splat(row_sum(x, width) / width)
    for i in range(0, width, LANES):
        store_first(out + i, width - i, load_first(x + i, width - i, 0.0) - mean)
    rms_normalize(out, out, weight, width, eps)
    _add(out, out, bias, width)


@kernel
def _add(out: Floats, a: Floats, b: Floats, width: int) -> None:
    for i in range(0, width, LANES):
        count = width - i
        store_first(out + i, count, load_first(a + i, count, 0.0) + load_first(b + i, count, 0.0))
