"""`ElementwiseOperations` on the `cpu` back end."""

from collections.abc import Sequence

from torch import Tensor

from tercet_worker.kernels.base import Batch
from tercet_worker.kernels.cpu.operation import Rows, checked
from tercet_worker.kernels.cpu.operations.base import CpuOperations
from tercet_worker.kernels.cpu.ops.elementwise import (
    SIGMOID,
    AddAndScale,
    MultiplyActivated,
    NormalizeRuns,
    RotateHeads,
)
from tercet_worker.kernels.cpu.simd.activations import ACTIVATIONS
from tercet_worker.kernels.operations.elementwise import Columns, ElementwiseOperations, Factor, Normalized, columns_of


class CpuElementwiseOperations(CpuOperations, ElementwiseOperations):
    def add(self, x: Tensor, other: Tensor | None = None, scale: float = 1.0) -> Tensor:
        added = Rows() if other is None else Rows.of(checked(other, *x.shape))
        return self.kernels.submit(AddAndScale(self.kernels.output(*x.shape), Rows.of(x), added, scale))

    def multiply(self, x: Tensor | Columns, other: Tensor | Columns, activation: Factor) -> Tensor:
        values, factors = _rows(x), _rows(other)
        if factors.width not in (1, values.width):
            raise ValueError(f"{factors.width} factors for {values.width} columns")
        code = SIGMOID if activation == "sigmoid" else ACTIVATIONS.index(activation)
        return self.kernels.submit(MultiplyActivated(self.kernels.output(*values.data.shape), values, factors, code))

    def join(self, parts: Sequence[Columns | Normalized]) -> Tensor:
        sources = [_rows(columns_of(part)) for part in parts]
        out, first = self.kernels.output(len(sources[0].data), sum(source.width for source in sources)), 0
        for part, source in zip(parts, sources, strict=True):
            own, first = out.columns(first, source.width), first + source.width
            if isinstance(part, Normalized):
                self.kernels.submit(NormalizeRuns(own, source, checked(part.weight), len(part.weight), part.eps))
            else:
                self.kernels.submit(AddAndScale(own, source))
        return out.data  # type: ignore[no-any-return]

    def scale_by_position(self, x: Tensor, factors: Tensor, batch: Batch) -> Tensor:
        out = self.kernels.output(*x.shape)
        return self.kernels.submit(AddAndScale(out, Rows.of(x), position_scales=checked(factors)), batch)

    def rotate(self, x: Tensor, rotary: Tensor, batch: Batch) -> Tensor:
        if rotary.shape[1] % 2 or x.shape[1] % rotary.shape[1]:
            raise ValueError(f"a rotary table of width {rotary.shape[1]} does not fit {x.shape[1]} columns")
        return self.kernels.submit(RotateHeads(self.kernels.output(*x.shape), Rows.of(x), Rows.of(rotary)), batch)


def _rows(x: Tensor | Columns) -> Rows:
    return Rows.of(columns_of(x).values)
