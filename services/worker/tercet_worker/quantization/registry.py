"""Tells a checkpoint's quantized format from its config.json, and refuses any other by name."""

from collections.abc import Mapping
from typing import Any

from tercet.runtime.errors import StartupError
from tercet_worker.quantization.base import QuantizedFormat, unsupported
from tercet_worker.quantization.fp8 import Fp8
from tercet_worker.quantization.mxfp4 import Mxfp4


def format_of(config: Mapping[str, Any]) -> QuantizedFormat | None:
    if not (settings := config.get("quantization_config") or config.get("compression_config")):
        return None
    if not isinstance(settings, Mapping):
        raise StartupError("The model's quantization_config must be a JSON object; mend config.json.")
    match settings.get("quant_method"):
        case "mxfp4":
            return Mxfp4()
        case "fp8" | "fbgemm_fp8":
            return Fp8(settings.get("weight_block_size"))
        case "compressed-tensors":
            return _compressed_tensors(settings)
        case method:
            raise unsupported(f"the {method} format" if method else "an unnamed quantized format")


def _compressed_tensors(settings: Mapping[str, Any]) -> QuantizedFormat:
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise unsupported("rotated or sparse compressed-tensors")
    block = None
    for group in (settings.get("config_groups") or {}).values():
        if not (scheme := group.get("weights")):  # only activations are quantized
            continue
        number, strategy = f"{scheme.get('type')}{scheme.get('num_bits')}", scheme.get("strategy")
        if number != "float8" or strategy not in ("tensor", "channel", "block") or not scheme.get("symmetric", True):
            raise unsupported(f"compressed-tensors {number} by {strategy}")
        block = scheme.get("block_structure") or block
    return Fp8(block)
