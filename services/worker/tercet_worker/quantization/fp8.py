"""FP8 weights, with a scale for each tensor, row or block."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tercet_worker.quantization.base import mismatched_scales, unsupported


class Fp8:
    values_per_byte = 1

    def __init__(self, block: object) -> None:
        """`block` is from config.json: the rows and columns that share a scale, where scales are by block."""
        match block:
            case None:
                self.block = None
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                self.block = rows, columns
            case _:
                raise unsupported(f"FP8 blocks of {block}")

    def match(self, name: str, shape: Sequence[int], dtypes: Mapping[str, str]) -> tuple[str, str] | None:
        if dtypes[name] not in ("F8_E4M3", "F8_E5M2") or len(shape) < 2:
            return None
        # Despite its name, `scale_inv` multiplies too.
        scales = f"{name}_scale_inv" if f"{name}_scale_inv" in dtypes else f"{name}_scale"
        if dtypes.get(scales) == "U8":
            raise unsupported("FP8 with U8 scales")
        return name, scales

    def dequantize(self, name: str, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """`codes` is a matrix, or a stack of them. It has one scale, one for each row, or one for each block."""
        *stack, rows, columns = codes.shape
        if (block := self.block) and scales.shape == (*stack, -(-rows // block[0]), -(-columns // block[1])):
            height, width = block
        elif scales.numel() == 1:
            scales, height, width = scales.reshape(()).expand(*stack, 1, 1), rows, columns
        elif scales.shape in ((*stack, rows), (*stack, rows, 1)):
            scales, height, width = scales.reshape(*stack, rows, 1), 1, columns
        else:
            raise mismatched_scales(name, codes, scales)
        out = torch.empty(codes.shape, dtype=dtype)
        # A matrix at a time, so that a stack of experts is never whole in float32.
        for target, matrix, grid in zip(*(x.reshape(-1, *x.shape[-2:]) for x in (out, codes, scales)), strict=True):
            by_row = grid.float().repeat_interleave(height, dim=0)[:rows]
            wide = matrix.float()
            for part, scale in zip(wide.split(width, dim=1), by_row.split(1, dim=1), strict=True):
                part *= scale
            target.copy_(wide)
        return out
