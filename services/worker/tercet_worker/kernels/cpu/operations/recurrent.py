"""Recurrent mixers on a CPU."""

from torch import Tensor

from tercet_worker.kernels.base import Batch, StateCache
from tercet_worker.kernels.cpu.operation import Rows, checked
from tercet_worker.kernels.cpu.operations.base import CpuOperations
from tercet_worker.kernels.cpu.ops.convolution import SCRATCH_FLOATS, Convolve, States
from tercet_worker.kernels.cpu.ops.scan import NormAndGate, Scan, scratch_floats
from tercet_worker.kernels.cpu.simd.target import LANES
from tercet_worker.kernels.operations.recurrent import (
    L2_EPS,
    TAPS,
    Convolution,
    GatedNorm,
    Recurrence,
    RecurrentOperations,
    ScanInputs,
)


class CpuRecurrentOperations(CpuOperations, RecurrentOperations):
    tile_columns = LANES

    def _convolve(
        self, x: Tensor, gates: tuple[Tensor, Tensor] | None, convolution: Convolution, cache: StateCache, batch: Batch
    ) -> Tensor:
        rows, width = x.shape
        self.kernels.reserve(SCRATCH_FLOATS)
        parameters = checked(convolution.weight.contiguous(), TAPS, width), checked(convolution.bias, width)
        states, factors = States.of(cache, 0, convolution.state_shape), map(Rows.of, gates or ())
        out = self.kernels.output(rows, width)
        return self.kernels.submit(Convolve(out, Rows.of(x), *parameters, states, *factors), batch)

    def _scan(self, inputs: ScanInputs, recurrence: Recurrence, cache: StateCache, batch: Batch) -> Tensor:
        heads, shape = recurrence.num_heads, recurrence.state_shape
        self.kernels.reserve(scratch_floats(shape))
        scan = Scan(
            self.kernels.output(*inputs.values.shape),
            Rows.of(inputs.queries),
            Rows.of(inputs.keys),
            Rows.of(inputs.values),
            Rows.of(inputs.steps, heads),
            Rows() if inputs.betas is None else Rows.of(inputs.betas, heads),
            checked(inputs.skip, heads),
            checked(recurrence.rates, heads),
            checked(recurrence.step_bias, heads),
            *recurrence.step_limits,
            L2_EPS,
            heads // recurrence.num_key_heads,
            recurrence.key_size,
            recurrence.value_size,
            shape[1],
            shape[2],
            States.of(cache, -1, shape),
        )
        return self.kernels.submit(scan, batch)

    def _gated_norm(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
        rows, width = x.shape
        if width % norm.group_size:
            raise ValueError(f"groups of {norm.group_size} do not fill {width} columns")
        out, weight = self.kernels.output(rows, width), checked(norm.weight, width)
        gate_rows, settings = Rows.of(checked(gate, rows, width)), (norm.group_size, norm.eps, norm.gate_first)
        return self.kernels.submit(NormAndGate(out, Rows.of(x), gate_rows, weight, *settings))
