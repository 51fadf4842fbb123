"""The ways to multiply by a weight, and which of them suit how many rows."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from tercet_worker.kernels.base import Gate
from tercet_worker.kernels.triton import rowwise, tuned
from tercet_worker.kernels.triton.linear import dequantize, fp8, matmul, tiles
from tercet_worker.kernels.triton.linear.packing import STEP, PackedWeight
from tercet_worker.kernels.triton.linear.tiles import Card, Tile

_SCRATCH_BYTES = 64 << 20
_MIN_STEPS_PER_SPLIT, _MAX_SPLITS = 4, 8
_INT4PACK_ROWS = 4
"""torch's kernel reads every row again for each eight outputs."""
_MEMORY_BOUND_ROWS = 128
"""Up to here, rounding the activations to FP8 would cost precision and save no time."""
_FUSED_ROWS = 16, 64, _MEMORY_BOUND_ROWS, 256
"""Each range has its own tile and splits. Past the last, it pays to decode a weight only once, into memory."""
_PLAIN_ROWS = 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048
_MANY_ROWS = 8192

DeviceWeight = Tensor | PackedWeight


class Method(NamedTuple):
    name: str
    multiply: Callable[[Tensor, Any, Tensor | None, Gate | None], Tensor]  # contiguous activations, a weight, a bias
    tile: Tile | None = None
    splits: int = 1
    with_tile: "Callable[[Tile], Method] | None" = None  # the same sums, if its tile can be tuned


Candidates = dict[float, list[Method]]
"""By the most rows that they are for, ascending. The likely fastest comes first, and the most general last."""


def height_of(weight: DeviceWeight) -> int:
    return len(weight) if isinstance(weight, Tensor) else weight.rows


class Products:
    """No method reads the device, and each needs more memory only for more rows, which the profile run relies on."""

    def __init__(
        self,
        launch: Callable[..., None],
        device: torch.device,
        dtype: torch.dtype,
        card: Card,
        tuned_tiles: tuned.Tuned,
        *,
        deterministic: bool,
    ) -> None:
        self._launch, self._device, self._dtype = launch, device, dtype
        self.card, self._tuned, self._deterministic = card, tuned_tiles, deterministic

    @cached_property
    def _scratch(self) -> Tensor:
        """It is made while the weights are checked, and kept, so the cache is sized around it and graphs can use it."""
        return torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device=self._device)

    def candidates(self, weight: DeviceWeight) -> Candidates:
        """If results must not depend on the batch, all should give the same bits, and all end in the same method."""
        found = self.usual_candidates(weight)
        for most, methods in found.items():
            if (usual := methods[0]).with_tile and usual.tile:
                tile = tuned.tile_for(self._tuned, problem_name(weight, usual, most), usual.tile)
                found[most] = methods if tile == usual.tile else [usual.with_tile(tile), *methods]
        return found

    def usual_candidates(self, weight: DeviceWeight) -> Candidates:
        if isinstance(weight, Tensor):
            return self._for_plain(weight)
        if not self._deterministic:
            return self._for_speed(weight)
        if self.has_fp8_arithmetic(weight):
            general = self._in_fp8(weight, 17)
            return {most: [self._in_fp8(weight, rows), general] for most, rows in _ranges((*_FUSED_ROWS, 1024))}
        splits = self._splits(weight, 1, 2)
        general = self.fused(tiles.dequantizing(self.card, 64), splits)
        found: Candidates = {
            rows: [self.fused(tiles.dequantizing(self.card, rows), splits), general] for rows in _FUSED_ROWS
        }
        tile = tiles.widened(splits)
        widened = Method("the widening kernel", partial(self._widened, tile, splits), tile, splits)
        return found | {math.inf: [widened, general] if self._has_copy_engine(weight.layout.columns) else [general]}

    def _for_plain(self, weight: Tensor) -> Candidates:
        card, (height, inputs) = self.card, weight.shape
        splits = tiles.plain_splits(card, height, inputs) if self._deterministic else 1

        def best(rows: int) -> list[Tile]:
            if rows <= tiles.MOST_NARROW_ROWS:
                narrow = tiles.narrow(card, rows, height)
                return [narrow, tiles.WARPGROUP] if self._deterministic and card.capability[0] == 9 else [narrow]
            if not self._has_copy_engine(inputs):
                return [tiles.general(card, rows, height)]
            tile = tiles.large(card, rows, height, inputs, splits)
            return [tile, tiles.widened(1)] if tile.persistent else [tile]

        def methods(chosen: list[Tile]) -> list[Method]:
            return [self.fused(tile, splits) for tile in chosen]

        if self._deterministic:
            return {most: methods([*best(rows), tiles.GENERAL]) for most, rows in _ranges(_PLAIN_ROWS)}
        cublas = Method("cuBLAS", self._cublas)
        few: Candidates = {rows: [*methods(best(rows)), cublas] for rows in (16, tiles.MOST_NARROW_ROWS)}
        return (few if card.capability[0] == 9 else {}) | {math.inf: [cublas]}

    def _for_speed(self, weight: PackedWeight) -> Candidates:
        def fused(rows: int) -> Method:
            tile = tiles.dequantizing(self.card, rows)
            return self.fused(tile, self._splits(weight, rows, 4 if tile.rows == 16 else 2))

        def in_fp8(rows: int) -> list[Method]:
            if rows <= _MEMORY_BOUND_ROWS or not self.has_fp8_arithmetic(weight):
                return []
            ours, scales = self._in_fp8(weight, rows), weight.layout.scales
            # cuBLAS has float32 scales for blocks on Hopper alone.
            serves = weight.rows % 16 == 0 and scales.encoding == "number"
            serves &= not scales.size or self.card.capability[0] == 9
            return [Method("torch's FP8 product", self._scaled_mm), ours] if serves else [ours]

        found: Candidates = {}
        if weight.int4pack_scales is not None:
            found[_INT4PACK_ROWS] = [Method("torch's int4 product", self._int4pack), fused(16)]
        found |= {rows: [*in_fp8(rows), fused(rows)] for rows in _FUSED_ROWS}
        widened = Method("widening for cuBLAS", partial(self._widened, None, 1))
        return found | {math.inf: [*in_fp8(_MANY_ROWS), widened, fused(_MANY_ROWS)]}

    def _has_copy_engine(self, inputs: int) -> bool:
        """That can load rows of this length, which it wants aligned to 16 bytes."""
        return self.card.capability[0] == 9 and inputs % 8 == 0

    def has_fp8_arithmetic(self, weight: PackedWeight) -> bool:
        layout = weight.layout
        suits = layout.card_has_fp8 and layout.levels == "fp8_e4m3" and layout.scales.size in (0, STEP)
        return suits and not (layout.outer_scales or layout.weight_only)

    def _splits(self, weight: PackedWeight, rows: int, programs_per_sm: int) -> int:
        """With few tiles, the columns are split too, so that every SM has a part of the decoding."""
        tile = tiles.dequantizing(self.card, rows)
        count = triton.cdiv(rows, tile.rows) * triton.cdiv(weight.rows, tile.outputs)
        wanted = self.card.num_sms * programs_per_sm // count
        return int(max(1, min(wanted, weight.layout.steps // _MIN_STEPS_PER_SPLIT, _MAX_SPLITS)))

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

    def act_and_mul(self, gate_up: Tensor, gate: Gate | None) -> Tensor:
        if gate is None:
            return gate_up
        rows, width = len(gate_up), gate_up.shape[1] // 2
        out, grid = gate_up.new_empty(rows, width), (rows, triton.cdiv(width, 1024))
        self._launch(rowwise.act_and_mul, grid, out, gate_up, WIDTH=width, BLOCK=1024, GATE=gate)
        return out

    def fused(self, tile: Tile, splits: int = 1, *, in_fp8: bool = False) -> Method:
        name = "the FP8 kernel" if in_fp8 else "the copy engine's kernel" if tile.copy_engine else "the general kernel"
        multiply, with_tile = (
            partial(self._fused, tile, splits, in_fp8),
            partial(self.fused, splits=splits, in_fp8=in_fp8),
        )
        return Method(name, multiply, tile, splits, with_tile)

    def _in_fp8(self, weight: PackedWeight, rows: int) -> Method:
        return self.fused(tiles.in_fp8(self.card, rows, weight.rows), in_fp8=True)

    def _fused(
        self,
        tile: Tile,
        splits: int,
        in_fp8: bool,
        x: Tensor,
        weight: DeviceWeight,
        bias: Tensor | None,
        gate: Gate | None,
    ) -> Tensor:
        rows, height, split = len(x), height_of(weight), _inputs_per_split(weight, splits)
        if (splits := triton.cdiv(x.shape[1], split)) == 1 or tile.schedule == "serial":
            out = x.new_empty(rows, height // 2 if gate else height)
            self.multiply_into(out[None], tile, x, weight, bias, gate, split=split, in_fp8=in_fp8)
            return out
        out, kept = x.new_empty(rows, height), 1 if tile.schedule == "chained" else splits
        most = _SCRATCH_BYTES // (4 * kept * height)
        for own, some in zip(out.split(most), x.split(most), strict=True):
            sums = self._scratch_for((kept, *own.shape), torch.float32)
            if tile.schedule == "chained":
                assert isinstance(weight, Tensor)
                for number in range(splits):
                    target, own_bias = (own[None], bias) if number == splits - 1 else (sums, None)
                    self._large(target, tile, some, weight, own_bias, None, split, number, sums if number else None)
                continue
            self.multiply_into(sums, tile, some, weight, split=split)
            grid, sizes = (len(own), triton.cdiv(height, 512)), (len(own), height, splits)
            self._launch(matmul.sum_splits, grid, own, sums, bias, *sizes, MAX_SPLITS=_MAX_SPLITS, BLOCK=512)
        return self.act_and_mul(out, gate)

    def multiply_into(
        self,
        out: Tensor,
        tile: Tile,
        x: Tensor,
        weight: DeviceWeight,
        bias: Tensor | None = None,
        gate: Gate | None = None,
        *,
        split: int | None = None,
        in_fp8: bool = False,
    ) -> None:
        """`out` is `[splits, rows, outputs]`, of any dtype. If it has only one, that gets the sum of all.

        `split` is the number of inputs in each."""
        split = split or _inputs_per_split(weight, 1)
        if tile.copy_engine:
            assert isinstance(weight, Tensor)
            return self._large(out, tile, x, weight, bias, gate, split)
        (splits, rows, outputs), (x, x_scales) = out.shape, self.operands(x, weight, in_fp8=in_fp8)
        count = triton.cdiv(rows, tile.rows) * triton.cdiv(height_of(weight), tile.outputs)
        return self._launch(
            *(matmul.linear, (count, splits), out, x, x_scales, arrays_of(weight), bias),
            *(rows, outputs, x.shape[1], len(x), split // tile.inputs),
            GATE=gate,
            SERIAL_SPLITS=triton.cdiv(x.shape[1], split) if splits == 1 else 1,
            **tile_constants(tile, weight, x.shape[1]),
        )

    def operands(self, x: Tensor, weight: DeviceWeight, *, in_fp8: bool) -> tuple[Tensor, Tensor | None]:
        """In FP8, they have scales in the weight's groups, and rows are padded, since cuBLAS wants those aligned."""
        if not in_fp8:
            return x, None
        assert isinstance(weight, PackedWeight)
        layout, padded_rows, by_step = weight.layout, 16 * triton.cdiv(len(x), 16), weight.layout.scales.size > 0
        out = x.new_empty(padded_rows, layout.steps * STEP, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(layout.scales.per_row, padded_rows, dtype=torch.float32)
        block = 16 if by_step else triton.next_power_of_2(layout.steps)
        shape = {"COLUMNS": layout.columns, "STEPS": layout.steps, "BY_STEP": by_step, "BLOCK_STEPS": block}
        grid, warps = (padded_rows, triton.cdiv(layout.steps, block)), min(max(block // 8, 4), 16)
        self._launch(fp8.round_to_fp8, grid, out, scales, x, len(x), **shape, num_warps=warps)
        return out, scales

    def _large(
        self,
        out: Tensor,
        tile: Tile,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gate: Gate | None,
        split: int,
        first_split: int = 0,
        earlier: Tensor | None = None,
    ) -> None:
        (splits, rows, outputs), inputs, halves = out.shape, x.shape[1], 2 if gate else 1
        count = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, width := tile.outputs // halves)
        persistent = tile.persistent and split >= inputs and outputs % 8 == 0  # the copy engine wants aligned rows
        self._launch(
            *(matmul.large_linear, (min(count, self.card.num_sms) if persistent else count, splits)),
            TensorDescriptor(out, [rows, outputs], [out.stride(1), 1], [tile.rows, width]) if persistent else out,
            TensorDescriptor(x, [rows, inputs], [inputs, 1], [tile.rows, tile.inputs]),
            TensorDescriptor(
                weight, [halves, outputs, inputs], [outputs * inputs, inputs, 1], [halves, width, tile.inputs]
            ),
            *(bias, earlier, rows, outputs, inputs, out.stride(1), first_split * split, split),
            GATE=gate,
            SERIAL=tile.schedule == "serial" and split < inputs,
            PERSISTENT=persistent,
            BLOCK_ROWS=tile.rows,
            BLOCK_OUTPUTS=tile.outputs,
            BLOCK_INPUTS=tile.inputs,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _scratch_for(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._scratch.view(dtype)[: math.prod(shape)].view(shape)

    def _widened(
        self, tile: Tile | None, splits: int, x: Tensor, weight: PackedWeight, bias: Tensor | None, gate: Gate | None
    ) -> Tensor:
        """Without a tile, for cuBLAS."""
        out, columns = x.new_empty(len(x), weight.rows), weight.layout.columns
        height = triton.next_power_of_2(_SCRATCH_BYTES // (columns * x.itemsize) + 1) // 2
        for first in range(0, weight.rows, height):
            own = out[:, first : first + height]  # cuBLAS writes to such a view directly
            widened = self._scratch_for((own.shape[1], columns), x.dtype)
            self._widen(widened, weight, None, first)
            own_bias = None if bias is None else bias[first : first + height]
            if tile:
                self._large(own[None], tile, x, widened, own_bias, None, _inputs_per_split(weight, splits))
            elif own_bias is None:
                torch.mm(x, widened.T, out=own)
            else:
                torch.addmm(own_bias, x, widened.T, out=own)
        return self.act_and_mul(out, gate)

    def _widen(self, out: Tensor, weight: PackedWeight, row_ids: Tensor | None, first: int) -> None:
        grid = triton.cdiv(len(out), 32), weight.layout.steps
        arguments = out, tuple(weight.arrays), row_ids, first, len(out), weight.rows
        self._launch(dequantize.widen, grid, *arguments, LAYOUT=weight.layout, BLOCK=32)

    def _cublas(self, x: Tensor, weight: Tensor, bias: Tensor | None, gate: Gate | None) -> Tensor:
        return self.act_and_mul(functional.linear(x, weight, bias), gate)

    def _scaled_mm(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, gate: Gate | None) -> Tensor:
        rounded, x_scales = self.operands(x, weight, in_fp8=True)
        assert x_scales is not None
        codes, scales = weight.arrays.low.view(torch.float8_e4m3fn), weight.arrays.scales.float()
        if weight.layout.scales.size:
            x_scales, scales = x_scales.T, scales.T.contiguous()
        else:
            x_scales, scales = x_scales.view(-1, 1), scales.view(1, -1)
        out = torch._scaled_mm(rounded, codes.T, x_scales, scales, out_dtype=x.dtype)[: len(x)]
        return self.act_and_mul(out if bias is None else out.add_(bias), gate)

    def _int4pack(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, gate: Gate | None) -> Tensor:
        assert weight.int4pack_scales is not None
        out = torch._weight_int4pack_mm(x, weight.arrays.low, weight.layout.scales.size, weight.int4pack_scales)
        return self.act_and_mul(out if bias is None else out.add_(bias), gate)


def problem_name(weight: DeviceWeight, usual: Method, most_rows: float) -> str:
    """In the tuned tiles. It names all that decides the sums, so that both modes share a tile where they can."""
    if isinstance(weight, Tensor):
        what = f"16-bit weights, {len(weight)}x{weight.shape[1]}"
    else:
        what = f"{weight.layout.description}, {weight.rows}x{weight.layout.columns}, {usual.name}"
    rows = f"up to {most_rows} rows" if most_rows < math.inf else "more rows"
    return what + f", {usual.splits} splits" * (usual.splits > 1) + f", {rows}"


def _inputs_per_split(weight: DeviceWeight, splits: int) -> int:
    if isinstance(weight, PackedWeight):
        return STEP * math.ceil(weight.layout.steps / splits)
    return tiles.PLAIN_SPLIT_UNIT * math.ceil(weight.shape[1] / (tiles.PLAIN_SPLIT_UNIT * splits))


def _ranges(limits: tuple[int, ...]) -> list[tuple[float, int]]:
    """The most rows of each range, and a number of rows that stands for it."""
    return [*zip(limits, limits, strict=True), (math.inf, _MANY_ROWS)]


def arrays_of(weight: DeviceWeight) -> tuple[Tensor | None, ...]:
    return (weight,) if isinstance(weight, Tensor) else tuple(weight.arrays)


def tile_constants(tile: Tile, weight: DeviceWeight, inputs: int) -> dict[str, Any]:
    """For a kernel that calls `matmul.product`."""
    layout = None if isinstance(weight, Tensor) else weight.layout
    in_rows = inputs % 16 == 0 and (layout is None or (layout.low_bits == 8 and inputs % STEP == 0))
    return {
        "LAYOUT": layout,
        "RAGGED": inputs % tile.inputs != 0,
        "PREFETCH": tile.prefetch // tile.outputs if in_rows else 0,
        "BLOCK_ROWS": tile.rows,
        "BLOCK_OUTPUTS": tile.outputs,
        "BLOCK_INPUTS": tile.inputs,
        "STAGES": tile.stages,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "maxnreg": tile.registers,
    }
