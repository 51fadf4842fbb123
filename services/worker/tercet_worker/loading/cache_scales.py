"""The scales that a checkpoint has for a quantized cache. Each maker has its own names for them."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from tercet.runtime.errors import StartupError
from tercet_worker.layers.cache_scales import DROP_FLAG, SCALE_NAMES
from tercet_worker.quantization.base import FileTensor, FileTensors

_SCALE = re.compile(r"(.*?\.)(?:(?:k|v|qkv)_proj\.|(?:mla_attn\.)+|(?<=self_attn\.)attn\.)?(k|v|kv)_scale")
_OUTPUT_SCALE = re.compile(r"(.*\.)(k|v)_proj\.output_scale")  # as llm-compressor first saved them


def claim_cache_scales(hf_config: Mapping[str, Any], files: FileTensors) -> dict[str, FileTensor]:
    """By `SCALE_NAMES`. Only an FP8 cache reads them, so any that were made for another kind are refused only then."""
    settings = hf_config.get("quantization_config") or hf_config.get("compression_config") or {}
    settings = settings.get("quantization") or settings
    scheme = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    has_offsets = any(name.endswith(("k_proj.k_bias", "v_proj.v_bias")) for name in files)
    other = "FP8 with an offset" if has_offsets else _other_kind(scheme)
    scales = {}
    for name in list(files):
        if found := name.endswith("_scale") and (_SCALE.fullmatch(name) or (scheme and _OUTPUT_SCALE.fullmatch(name))):
            tensor = files.pop(name)
            own = tensor._replace(read=partial(_refuse, name, other)) if other else tensor
            scales[f"{found[1]}{found[2][0]}_scale"] = own
    return scales


def is_cache_scale(name: str) -> bool:
    return name.rpartition(".")[2] in SCALE_NAMES


def _other_kind(scheme: object) -> str | None:
    """None for plain FP8. The `fp8` format says no more than `static`."""
    if isinstance(scheme, Mapping):
        kind = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}"
        kind = kind if scheme.get("symmetric", True) else f"asymmetric {kind}"
        return None if kind == "float8" else kind
    return None if not scheme or str(scheme).lower() in ("fp8", "static") else str(scheme)


def _refuse(name: str, kind: str) -> NoReturn:
    raise StartupError(f"{name} is the scale of a cache in {kind}, which Tercet does not have; {DROP_FLAG}.")
