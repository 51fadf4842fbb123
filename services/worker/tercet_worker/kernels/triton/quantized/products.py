"""The ways to multiply by a packed weight, and which of them suit how many rows."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from tercet_worker.kernels.triton import matmul
from tercet_worker.kernels.triton.quantized import dequantize, fp8
from tercet_worker.kernels.triton.quantized.packing import STEP, PackedWeight, has_warpgroups

_SCRATCH_BYTES = 64 << 20
_MIN_STEPS_PER_SPLIT, _MAX_SPLITS = 4, 8
_INT4PACK_ROWS = 4
"""torch's kernel reads every row again for each eight outputs."""
_MEMORY_BOUND_ROWS = 128
"""Up to here, rounding the activations to FP8 would cost precision and save no time."""
_FUSED_ROWS = 16, 64, _MEMORY_BOUND_ROWS, 256
"""Each range has its own tile and splits. Past the last, it pays to decode a weight only once, into memory."""


class Method(NamedTuple):
    name: str
    multiply: Callable[[Tensor, PackedWeight, Tensor | None], Tensor]  # contiguous activations, a weight and a bias


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    registers: int | None = None  # the most for a thread. None leaves it to the assembler


class Products:
    """No method reads the device, and each needs more memory only for more rows, which the profile run relies on."""

    def __init__(
        self,
        launch: Callable[..., None],
        device: torch.device,
        dtype: torch.dtype,
        num_sms: int,
        *,
        deterministic: bool,
    ) -> None:
        self._launch, self._device, self._dtype = launch, device, dtype
        self._num_sms, self._deterministic = num_sms, deterministic
        self.capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 0)

    @cached_property
    def _scratch(self) -> Tensor:
        """It is made while the weights are checked, and kept, so the cache is sized around it and graphs can use it."""
        return torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device=self._device)

    def candidates(self, weight: PackedWeight) -> dict[float, list[Method]]:
        """By the most rows that they are for. The likely fastest comes first, and the generic kernel last."""
        if self._deterministic:
            return {math.inf: [self._fused(self._tile(64), 1)]}
        found: dict[float, list[Method]] = {}
        if weight.int4pack_scales is not None:
            found[_INT4PACK_ROWS] = [Method("torch's int4 product", _int4pack), self._fused_for(weight, 16)]
        for rows in _FUSED_ROWS:
            found[rows] = [*(self._in_fp8(weight) if rows > _MEMORY_BOUND_ROWS else ()), self._fused_for(weight, rows)]
        widened = Method("widening for cuBLAS", self._widened)
        return found | {math.inf: [*self._in_fp8(weight), widened, self._fused(self._tile(_FUSED_ROWS[-1]), 1)]}

    def with_int4pack_scales(self, weight: PackedWeight) -> PackedWeight:
        """If torch's int4 product can take the codes as they lie, and needs no scale or offset to be rounded.

        It wants a copy of the scales, each with an offset, which in groups under 128 would take too much memory."""
        layout, scales = weight.layout, weight.arrays.scales
        codes_suit = (layout.levels, layout.low_bits, layout.high_bits, layout.run) == ("int", 4, 0, 2)
        symmetric = layout.zero_point == 8 and not (layout.outer_scales or layout.offsets)
        whole = layout.scales.size in (128, 256) and layout.columns % layout.scales.size == weight.rows % 8 == 0
        if self._deterministic or not (
            codes_suit and symmetric and whole and scales.dtype == self._dtype == torch.bfloat16
        ):
            return weight
        return replace(weight, int4pack_scales=torch.stack([scales.T, torch.zeros_like(scales.T)], dim=2).contiguous())

    def rows(self, weight: PackedWeight, row_ids: Tensor) -> Tensor:
        out = row_ids.new_empty(len(row_ids), weight.layout.columns, dtype=self._dtype)
        self._widen(out, weight, row_ids.contiguous(), 0)
        return out

    def _tile(self, rows: int) -> Tile:
        if rows <= 16:
            return Tile(16, 64, 4)
        if not has_warpgroups(self.capability):  # with more rows, several warps would each decode the same weights
            return Tile(32, 128, 4)
        registers = 255 if self.capability[0] == 10 else None  # there the assembler would spill to stay under 128
        return Tile(64, 64, 4, registers) if rows <= 64 else Tile(128, 128, 8, registers)

    def _fused_for(self, weight: PackedWeight, rows: int) -> Method:
        """With few tiles, the columns are split too, so that every SM has a part of the reading."""
        tile = self._tile(rows)
        tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(weight.rows, tile.outputs)
        wanted = self._num_sms * (4 if tile.rows == 16 else 2) // tiles
        return self._fused(tile, max(1, min(wanted, weight.layout.steps // _MIN_STEPS_PER_SPLIT, _MAX_SPLITS)))

    def _fused(self, tile: Tile, splits: int) -> Method:
        return Method("the dequantizing kernel", partial(self._dequantizing, tile, splits))

    def _dequantizing(self, tile: Tile, splits: int, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        rows, outputs, steps_per_split = len(x), weight.rows, triton.cdiv(weight.layout.steps, splits)
        out, splits = x.new_empty(rows, outputs), triton.cdiv(weight.layout.steps, steps_per_split)
        sums = out if splits == 1 else self._scratch_for((splits, rows, outputs), torch.float32)
        self._launch(
            *(matmul.dequantizing_linear, (triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs), splits)),
            *(sums, x, tuple(weight.arrays), bias if splits == 1 else None, rows, outputs, steps_per_split),
            LAYOUT=weight.layout,
            BLOCK_ROWS=tile.rows,
            BLOCK_OUTPUTS=tile.outputs,
            num_warps=tile.warps,
            maxnreg=tile.registers,
            num_stages=3,
        )
        if splits > 1:
            grid = rows, triton.cdiv(outputs, 512)
            self._launch(
                matmul.sum_splits, grid, out, sums, bias, rows, outputs, splits, MAX_SPLITS=_MAX_SPLITS, BLOCK=512
            )
        return out

    def _scratch_for(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._scratch.view(dtype)[: math.prod(shape)].view(shape)

    def _widened(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        out, columns = x.new_empty(len(x), weight.rows), weight.layout.columns
        height = triton.next_power_of_2(_SCRATCH_BYTES // (columns * x.itemsize) + 1) // 2
        for first in range(0, weight.rows, height):
            own = out[:, first : first + height]  # cuBLAS writes to such a view directly
            widened = self._scratch_for((own.shape[1], columns), x.dtype)
            self._widen(widened, weight, None, first)
            if bias is None:
                torch.mm(x, widened.T, out=own)
            else:
                torch.addmm(bias[first : first + height], x, widened.T, out=own)
        return out

    def _widen(self, out: Tensor, weight: PackedWeight, row_ids: Tensor | None, first: int) -> None:
        grid = triton.cdiv(len(out), 32), weight.layout.steps
        arguments = out, tuple(weight.arrays), row_ids, first, len(out), weight.rows
        self._launch(dequantize.widen, grid, *arguments, LAYOUT=weight.layout, BLOCK=32)

    def _in_fp8(self, weight: PackedWeight) -> list[Method]:
        layout, scales = weight.layout, weight.layout.scales
        if (
            not (layout.card_has_fp8 and layout.levels == "fp8_e4m3" and scales.size in (0, STEP))
            or layout.outer_scales
            or layout.weight_only
        ):
            return []
        ours = Method("the FP8 kernel", self._fp8)
        # cuBLAS has float32 scales for blocks on Hopper alone.
        serves = weight.rows % 16 == 0 and scales.encoding == "number" and (not scales.size or self.capability[0] == 9)
        return [Method("torch's FP8 product", self._scaled_mm), ours] if serves else [ours]

    def _round_to_fp8(self, x: Tensor, weight: PackedWeight) -> tuple[Tensor, Tensor]:
        """With scales in the weight's groups. The rows are padded, since cuBLAS wants each group's scales aligned."""
        layout, padded_rows = weight.layout, 16 * triton.cdiv(len(x), 16)
        out = x.new_empty(padded_rows, layout.steps * STEP, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(layout.scales.per_row, padded_rows, dtype=torch.float32)
        shape = {"COLUMNS": layout.columns, "STEPS": layout.steps, "BY_STEP": layout.scales.size > 0, "BLOCK_STEPS": 16}
        self._launch(fp8.round_to_fp8, (padded_rows,), out, scales, x, len(x), **shape)
        return out, scales

    def _scaled_mm(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        rounded, x_scales = self._round_to_fp8(x, weight)
        codes, scales = weight.arrays.low.view(torch.float8_e4m3fn), weight.arrays.scales.float()
        if weight.layout.scales.size:
            x_scales, scales = x_scales.T, scales.T.contiguous()
        else:
            x_scales, scales = x_scales.view(-1, 1), scales.view(1, -1)
        out = torch._scaled_mm(rounded, codes.T, x_scales, scales, out_dtype=x.dtype)[: len(x)]
        return out if bias is None else out.add_(bias)

    def _fp8(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        (rounded, x_scales), out = self._round_to_fp8(x, weight), x.new_empty(len(x), weight.rows)
        width = 64 if self.capability[0] == 10 else 128  # there a thread holds part of one row, and a scale for each
        self._launch(
            *(fp8.fp8_linear, (triton.cdiv(len(x), 128), triton.cdiv(weight.rows, width))),
            *(out, rounded, x_scales, weight.arrays.low.view(torch.float8_e4m3fn), weight.arrays.scales, bias),
            *(len(x), len(rounded), weight.rows),
            STEPS=weight.layout.steps,
            SCALES=weight.layout.scales,
            BLOCK_ROWS=128,
            BLOCK_OUTPUTS=width,
            num_warps=8,
            num_stages=3,
        )
        return out


def _int4pack(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    assert weight.int4pack_scales is not None
    out = torch._weight_int4pack_mm(x, weight.arrays.low, weight.layout.scales.size, weight.int4pack_scales)
    return out if bias is None else out.add_(bias)
