"""The `cpu` back end on a machine with AMX. It needs `instructions.why_unavailable()` to have returned None."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tercet_worker.kernels.base import Batch, Gate, Matrix
from tercet_worker.kernels.cpu import matrices
from tercet_worker.kernels.cpu.amx import bfloat16, integer, probe
from tercet_worker.kernels.cpu.backend import CpuKernels
from tercet_worker.kernels.cpu.machine_code import Routines, host
from tercet_worker.kernels.cpu.matrices import QuantizedMatrix
from tercet_worker.kernels.cpu.operation import Operation, Rows
from tercet_worker.kernels.cpu.ops.amx import SCRATCH_FLOATS, AmxEmbed, AmxLinear, SplitRows, split_shape
from tercet_worker.kernels.cpu.ops.linear import Epilogue
from tercet_worker.kernels.cpu.program import prepare
from tercet_worker.kernels.cpu.quantized import routines
from tercet_worker.kernels.cpu.quantized.layout import Layout
from tercet_worker.kernels.cpu.quantized.packing import Part
from tercet_worker.kernels.cpu.simd.target import PACKED_ROWS, PANEL

_log = logging.getLogger(__name__)
_TRIAL_ROWS = 96, 37, 16, PACKED_ROWS + 1
_TRIAL_OUTPUTS, _TRIAL_ROUNDS = 256, 5


@dataclass(frozen=True)
class AmxMatrix(Matrix):
    weight: Tensor
    bias: Tensor | None


class AmxKernels(CpuKernels):
    """Quantized weights go to the tiles where those are faster. With `for_bfloat16`, such weights always do."""

    def __init__(self, dtype: torch.dtype, threads: int, *, for_bfloat16: bool = False) -> None:
        self._code: list[Routines] = []
        self._bfloat16 = self._compile(bfloat16.emit_multiply, bfloat16.PROBE) if for_bfloat16 else 0
        self._integer: dict[Layout, tuple[int, int]] = {}  # a routine, and the fewest rows that it takes
        self._failed = False
        super().__init__(dtype, threads)
        if for_bfloat16:
            self.hardware += " and amx bfloat16"
            self.reserve(SCRATCH_FLOATS)
            prepare(SplitRows)
            prepare(AmxLinear)

    def _compile(self, emit: Callable[..., None], arguments: Sequence[int | None]) -> int:
        code = routines.compile_functions(host(), {probe.ROUTINE: (emit, len(arguments))})
        probe.run(code, arguments)
        self._code.append(Routines(code))
        return self._code[-1].address(probe.ROUTINE)

    def _pack(self, run: Tensor | list[Part], depth: int, bias: Tensor | None, gate: Gate | None) -> Matrix:
        if self._bfloat16 and isinstance(run, Tensor) and run.dtype == torch.bfloat16:
            arranged = matrices.arranger(gate, PANEL)
            padded = arranged(run)
            packed = self._weights.allocate(bfloat16.packed_shape(len(padded), depth), run.dtype)
            bfloat16.pack(padded, packed)
            bias = None if bias is None else arranged(bias)
            return AmxMatrix(depth, len(run) // 2 if gate else len(run), gate, packed, bias)
        matrix = super()._pack(run, depth, bias, gate)
        if not isinstance(matrix, QuantizedMatrix) or self._failed or not integer.suits(host(), matrix.layout):
            return matrix
        if matrix.layout not in self._integer:
            try:
                self._integer[matrix.layout] = self._try_tiles(matrix)
            except Exception as error:  # whatever went wrong, the vector kernels give the same answers
                _log.warning("Serving without AMX tiles: %s. Set --amx off to skip this check.", _describe(error))
                self._failed = True
                return matrix
        return _with_tiles(matrix, *self._integer[matrix.layout])

    def _try_tiles(self, matrix: QuantizedMatrix) -> tuple[int, int]:
        """Compile a layout's routine, and compare its bits and its speed with the vector kernels' on a few panels."""
        layout, least = matrix.layout, 0
        routine = self._compile(partial(integer.emit_multiply, host(), layout), integer.PROBE)
        on_vectors = replace(matrix, out_features=min(matrix.out_features, _TRIAL_OUTPUTS))
        on_tiles, x = _with_tiles(on_vectors, routine, 0), _random(max(_TRIAL_ROWS), matrix.in_features)
        what = f"{layout.bits}-bit weights in groups of {layout.group}"
        for rows in _TRIAL_ROWS:
            if not torch.equal(self.linear(x[:rows], on_vectors), self.linear(x[:rows], on_tiles)):
                raise WrongResults(f"they give wrong results for {what}")
        for rows in _TRIAL_ROWS:
            if not self._is_faster(x[:rows], on_tiles, on_vectors):
                break
            least = rows
        _log.info("AMX tiles %s for %s", f"are faster from {least} rows on" if least else "are no faster", what)
        return (routine, least) if least else (0, 0)

    def _is_faster(self, x: Tensor, one: Matrix, other: Matrix) -> bool:
        def seconds(matrix: Matrix) -> float:
            start = time.perf_counter()
            self.linear(x, matrix)
            return time.perf_counter() - start

        ones, others = zip(*((seconds(one), seconds(other)) for _ in range(_TRIAL_ROUNDS)), strict=True)
        return bool(min(ones) < min(others))

    def _embed(self, out: Rows, first_token: int, table: Matrix, stand_in: int) -> Operation:
        if isinstance(table, AmxMatrix):
            return AmxEmbed(out, stand_in, first_token, table.out_features, table.weight)
        return super()._embed(out, first_token, table, stand_in)

    def _multiply(self, out: Rows, x: Rows, matrix: Matrix, epilogue: Epilogue, batch: Batch | None) -> Tensor:
        if not isinstance(matrix, AmxMatrix):
            return super()._multiply(out, x, matrix, epilogue, batch)
        split = self.output(*split_shape(len(out.data), x.width))
        self.submit(SplitRows(split, x), rows=len(out.data))
        steps, epilogue = matrix.weight.shape[1], epilogue._replace(bias=matrix.bias)
        return self.submit(AmxLinear(out, split.data, matrix.weight, steps, self._bfloat16, epilogue), batch)


class WrongResults(Exception):
    pass


def check_bfloat16() -> str | None:
    """What is wrong with the bfloat16 tiles, if anything: they must be near the vector kernels, for any rows alike."""
    dtype = torch.bfloat16
    weight, x = _random(70 + 43, 203).split([70, 43])
    try:
        with closing(AmxKernels(dtype, 1, for_bfloat16=True)) as tiles, closing(CpuKernels(dtype, 1)) as cpu:
            matrix, expected = tiles.matrix(weight), cpu.linear(x, cpu.matrix(weight))
            together, few = tiles.linear(x, matrix), tiles.linear(x[27:30], matrix)
    except Exception as error:
        return _describe(error)
    # Without an activation's second half, the error is fifty times this bound.
    if (together - expected).norm() <= 3e-5 * expected.norm() and torch.equal(few, together[27:30]):
        return None
    return "they give wrong results for bfloat16 weights"


def _with_tiles(matrix: QuantizedMatrix, routine: int, least_rows: int) -> QuantizedMatrix:
    return replace(matrix, panels=matrix.panels._replace(multiply_band=routine, least_band_rows=least_rows))


def _random(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


def _describe(error: Exception) -> str:
    if isinstance(error, WrongResults):
        return str(error)
    return f"they do not run here ({type(error).__name__}: {str(error).strip()[-300:]})"
