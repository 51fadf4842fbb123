"""Tells a checkpoint's quantized format from its config.json, and refuses any other by name."""

import re
from collections.abc import Mapping
from typing import Any

from tercet.runtime.errors import StartupError
from tercet_worker.quantization import int4, int8
from tercet_worker.quantization.auto_round import AutoRound
from tercet_worker.quantization.awq import Awq
from tercet_worker.quantization.base import QuantizedFormat, unsupported
from tercet_worker.quantization.compressed_tensors import CompressedTensors
from tercet_worker.quantization.fp4 import GptOssMxfp4
from tercet_worker.quantization.fp8 import Fp8
from tercet_worker.quantization.gptq import Gptq
from tercet_worker.quantization.modelopt import ModelOpt

ROUNDINGS = {"int8": int8.quantize, "int4": int4.quantize}
"""What `--quantization` can make of plain weights."""
_ROTATIONS = "rotation_config", "hadamard_config", "spinquant_config"  # of activations, which the weights expect
_OTHER_NAMES = {  # that vLLM takes for a format
    "awq": ["awq_marlin"],
    "gptq": ["gptq_marlin"],
    "modelopt_fp4": ["modelopt"],
    "modelopt_mixed": ["modelopt"],
}


def format_of(config: Mapping[str, Any]) -> QuantizedFormat | None:
    if not (settings := config.get("quantization_config") or config.get("compression_config")):
        return None
    if not isinstance(settings, Mapping):
        raise StartupError("The model's quantization_config must be a JSON object; mend config.json.")
    try:
        return _format(settings)
    except (AttributeError, KeyError, TypeError, re.error) as error:
        cause = f"lacks {error}" if isinstance(error, KeyError) else f"has a value of the wrong kind ({error})"
        raise StartupError(f"The model's quantization_config {cause}; mend config.json.") from None


def _format(settings: Mapping[str, Any]) -> QuantizedFormat:
    method = (settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else "")).lower()
    if rotation := next(filter(settings.get, _ROTATIONS), None):
        raise unsupported(f"{method} with a {rotation}")
    match method:
        case "compressed-tensors":
            return CompressedTensors(settings)
        case "fp8" | "fbgemm_fp8":
            return Fp8({**settings, "quant_method": method})
        case "modelopt" | "modelopt_fp4" | "modelopt_mixed":
            return ModelOpt(settings)
        case "mxfp4":
            return GptOssMxfp4()
        case "awq":
            return Awq(settings)
        case "gptq":
            return Gptq(settings)
        case "auto-round":
            return AutoRound(settings)
    raise unsupported(f"the {method} format" if method else "an unnamed quantized format")


def check_flag(asked: str | None, stored: str | None, *, quantized: bool) -> None:
    """`--quantization` may round a checkpoint that is not quantized, or name the format that it is `stored` in."""
    if asked in ROUNDINGS and quantized:
        raise StartupError(
            f"--quantization {asked} rounds 16-bit weights, and these are quantized already ({stored}); drop it."
        )
    if asked not in (None, stored, *ROUNDINGS, *_OTHER_NAMES.get(stored or "", ())):
        found = f"is in {stored}; drop it" if stored else "is not quantized; drop it, or choose int8 or int4"
        raise StartupError(f"--quantization is {asked}, but the checkpoint {found}.")
