"""An EAGLE-3 head's config.json: as EAGLE and SpecForge write it, or as the speculators library does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tercet.model import checkpoint
from tercet.runtime.errors import StartupError
from tercet_worker.models.decoder import Decoder

_METHODS = "dflash", "dspark", "medusa", "mlp_speculator", "peagle", "eagle3", "eagle"
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_REQUIRED = {"num_hidden_layers": 1, "hidden_act": "silu", "kv_lora_rank": None, "parallel_drafting": False}


def method_of(saved: Mapping[str, Any]) -> str | None:
    """The method that a draft's config.json is for, by vLLM's name. None if it is an ordinary model."""
    if stated := saved.get("speculators_model_type"):
        return str(stated)
    names = f"{saved.get('architectures')} {saved.get('model_type')}".lower()
    found = next((method for method in _METHODS if method in names), None)
    return "eagle3" if found in (None, "eagle") and "draft_vocab_size" in saved else found


def read(folder: Path, num_layers: int) -> dict[str, Any]:
    """Flat, and with `streams` for a model of that many layers."""
    saved = checkpoint.read_json(folder / "config.json")
    layer, extra = saved.get("transformer_layer_config") or {}, saved.get("eagle_config") or {}
    if not (isinstance(layer, dict) and isinstance(extra, dict)):
        raise StartupError(f"transformer_layer_config and eagle_config must be JSON objects in {folder}/config.json.")
    stated = checkpoint.read_config(folder, layer)
    config = {"norm_before_residual": bool(layer), "rms_norm_eps": 1e-6, "use_aux_hidden_state": True}
    for part in (stated, extra):
        config |= {key: value for key, value in part.items() if value is not None}
    for key, value in _REQUIRED.items():
        if config.get(key, value) != value:
            raise StartupError(f"An EAGLE-3 head whose {key} is {config[key]!r} is not supported; choose another.")
    streams = _streams(stated.get(_LAYER_IDS) or extra.get(_LAYER_IDS), num_layers)
    return Decoder.with_defaults(config) | {"streams": streams if config["use_aux_hidden_state"] else ()}


def _streams(stated: object, num_layers: int) -> tuple[int, ...]:
    ids = stated or [2, num_layers // 2, num_layers - 3]
    if not (isinstance(ids, list) and all(type(one) is int and 0 <= one <= num_layers for one in ids)):
        raise StartupError(
            f"The EAGLE-3 head reads layers {ids!r} ({_LAYER_IDS}), and the model has {num_layers}; "
            "choose a head that was trained for it."
        )
    return tuple(sorted(ids))
