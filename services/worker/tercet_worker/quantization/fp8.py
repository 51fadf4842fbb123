"""FP8 weights, with a scale for each tensor, row or block: `fp8` and `fbgemm_fp8`, and inside other formats."""

from collections.abc import Mapping
from typing import Any

import torch

from tercet_worker.kernels.quantized_weight import CodeType, QuantizedWeight
from tercet_worker.quantization.base import (
    BY_ROW,
    BY_TENSOR,
    FLOATS,
    Block,
    FileTensors,
    Grid,
    Packed,
    block_structure,
    unsupported,
)

FP8_CODES: dict[str, CodeType] = {"F8_E4M3": "fp8_e4m3", "F8_E5M2": "fp8_e5m2"}


class Fp8:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.name: str = settings["quant_method"]
        if (stored := settings.get("store_dtype")) not in (None, "fp8"):
            raise unsupported(f"FP8 with a store_dtype of {stored}")
        block = settings.get("weight_block_size")
        self._blocks = [*([] if block is None else [block_structure(block, "FP8")]), BY_TENSOR, BY_ROW]

    def find(self, name: str, files: FileTensors) -> Packed | None:
        # Despite its name, `scale_inv` multiplies too.
        scales = f"{name}_scale_inv" if f"{name}_scale_inv" in files else f"{name}_scale"
        holds_codes = files[name].dtype in FP8_CODES or (scales in files and name.endswith(".weight"))
        return find_fp8(name, scales, files, *self._blocks) if holds_codes else None


def find_fp8(name: str, scales_name: str, files: FileTensors, *blocks: Block, weight_only: bool = False) -> Packed:
    """A matrix, or a stack of them, whose scales are for one of these `blocks`."""
    codes, scales = files.claim(name, *FP8_CODES), files.claim(scales_name, *FLOATS, "F8_E8M0", "U8")
    grid = Grid.fit(scales, codes.shape if len(codes.shape) > 2 else codes.matrix_shape(), *blocks)

    def read() -> QuantizedWeight:
        values = codes.read().view(torch.uint8).flatten(0, -2)
        return QuantizedWeight(values, 8, (grid.scales(scales),), FP8_CODES[codes.dtype], weight_only=weight_only)

    return Packed(name, codes.shape, read)
