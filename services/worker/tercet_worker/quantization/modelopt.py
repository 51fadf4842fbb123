"""NVIDIA ModelOpt's FP8 and NVFP4."""

from collections.abc import Mapping
from typing import Any

from tercet_worker.quantization.base import BY_ROW, BY_TENSOR, FileTensors, Packed, unsupported, whole_number
from tercet_worker.quantization.fp4 import NVFP4_GROUP, find_nvfp4
from tercet_worker.quantization.fp8 import FP8_CODES, find_fp8

_FP8_BLOCKS = {"FP8": BY_TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": BY_ROW, "FP8_PB_WO": (128, 128)}
_NVFP4 = "NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"


class ModelOpt:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        settings = settings.get("quantization") or settings  # hf_quant_config.json has this level more
        mixed = str(settings.get("quant_algo")).upper() == "MIXED_PRECISION"
        recipes = list(settings["quantized_layers"].values()) if mixed else [settings]
        algorithms = set()
        for recipe in filter(lambda recipe: recipe.get("quant_algo"), recipes):  # a cache alone has none
            algorithms.add(algorithm := recipe["quant_algo"].upper())
            if algorithm in _NVFP4:
                whole_number(recipe.get("group_size") or NVFP4_GROUP, "NVFP4 with a group_size of", [NVFP4_GROUP])
            elif algorithm not in _FP8_BLOCKS:
                raise unsupported(f"ModelOpt's {algorithm}")
        self._fp8_blocks = [block for algorithm, block in _FP8_BLOCKS.items() if algorithm in algorithms]
        self._weight_only = "FP8_PB_WO" in algorithms
        self._has_fp4 = not algorithms.isdisjoint(_NVFP4)
        self.name = "modelopt_mixed" if mixed else "modelopt_fp4" if self._has_fp4 else "modelopt"

    def find(self, name: str, files: FileTensors) -> Packed | None:
        """Where layers differ, each one's dtype tells which kind it is."""
        module, is_fp8 = name.removesuffix(".weight"), files[name].dtype in FP8_CODES
        if module == name or not (is_fp8 or files[name].dtype == "U8" or f"{name}_scale" in files):
            return None
        if self._has_fp4 and not (is_fp8 and self._fp8_blocks):
            return find_nvfp4(module, files.claim(name, "U8"), files, "weight_scale_2", lambda scale: scale)
        if not self._fp8_blocks:
            return None
        return find_fp8(name, f"{name}_scale", files, *self._fp8_blocks, weight_only=self._weight_only)
