"""What a config.json means once --hf-overrides apply, as one flat mapping.

A model with several parts, a wrapper, keeps the settings of its language model in a nested `text_config`.
"""

from collections.abc import Mapping
from typing import Any

from tercet.runtime.errors import StartupError

AS_SAVED = "wrapper_config"
"""The key under which a wrapper's nested form is kept, for transformers."""

_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen2_audio": "qwen2",
    "kimi_k25": "deepseek_v3",
    "lfm2_vl": "lfm2",
    "mistral3": "mistral",
    **dict.fromkeys(("llava", "llava_next", "vipllava"), "llama"),
    "idefics3": "llama",
    "smolvlm": "llama",
}
_OLD_TEXT_TYPES = {"kimi_k2": "deepseek_v3"}
_TIED_BY_DEFAULT = ("gemma3", "gemma4", "kimi_k25", "lfm2_vl", "mistral3")
_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"intermediate_size": 14336, "max_position_embeddings": 131072},
    "qwen2": _LLAMA | {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768},
    "gemma3_text": {"vocab_size": 262208, "max_position_embeddings": 131072},
}
"""By the language model's type: what published files leave out."""
_WRAPPER_KEYS = {
    *("model_type", "architectures", "auto_map", "text_config", "tie_word_embeddings"),
    *("vision_config", "audio_config"),
    *("dtype", "torch_dtype", "transformers_weights", "quantization_config", "compression_config"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "num_labels", "problem_type"),
    *("image_token_id", "scale_factor"),
}
_TEXT_KEYS = {
    *("num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "sliding_window", "layer_types"),
    *("rope_parameters", "rope_scaling", "rope_theta", "attention_bias", "mlp_bias", "query_pre_attn_scalar"),
}
"""transformers takes these from `text_config` or from its defaults, whatever stands beside it."""
_ROTARY_BASICS = {"rope_theta": 10000, "partial_rotary_factor": 1}
"""With their defaults. All other rotary settings are about scaling."""


def text_type(config: Mapping[str, Any]) -> str | None:
    """None for a model that is no wrapper."""
    stated = (config.get("text_config") or {}).get("model_type")
    return _OLD_TEXT_TYPES.get(stated, stated) if stated else _TEXT_TYPES.get(config.get("model_type", ""))


def resolve(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(config.get("text_config"), dict):
        return _override(config, overrides)
    if not isinstance(inner := overrides.get("text_config", {}), dict):
        raise StartupError("text_config in --hf-overrides must be a JSON object.")
    flat = {key: value for key, value in overrides.items() if key not in _WRAPPER_KEYS}
    text = _override(config["text_config"], inner | flat)
    nested = {**config, **overrides, "text_config": text}
    stated = {key: value for key, value in nested.items() if value is not None and key not in _TEXT_KEYS}
    own = {key: value for key, value in stated.items() if key in _WRAPPER_KEYS}
    kind = nested.get("model_type")
    if kind in ("llava", "llava_next", "vipllava", "qwen2_audio") and text.get("tie_word_embeddings"):
        own["tie_word_embeddings"] = True
    own.setdefault("tie_word_embeddings", kind in _TIED_BY_DEFAULT or text.get("tie_word_embeddings", False))
    return stated | _DEFAULTS.get(text_type(nested) or "", {}) | text | own | {AS_SAVED: nested}


def _override(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Rotary settings have an older and a newer spelling, and an override in one wins over a file in the other."""
    merged, stated = {**config, **overrides}, config.get("rope_parameters")
    if "rope_scaling" not in overrides:
        if "rope_parameters" in overrides:
            merged.pop("rope_scaling", None)
        else:
            _check_spellings(config)
    if isinstance(stated, dict) and isinstance(override := overrides.get("rope_parameters"), dict):
        # The basics outlast it, as they do in a file of the older spelling.
        merged["rope_parameters"] = {key: overrides.get(key, stated[key]) for key in _ROTARY_BASICS if key in stated}
        merged["rope_parameters"] |= override
    if isinstance(stated, dict) and "rope_parameters" not in overrides:
        if isinstance(stated.get("full_attention"), dict):
            merged["rope_parameters"] = stated | {
                "full_attention": _override_rotary(stated["full_attention"], overrides)
            }
        else:
            merged["rope_parameters"] = _override_rotary(stated, overrides)
        if "rope_scaling" in overrides:
            del merged["rope_scaling"]
    return merged


def _override_rotary(stated: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    if "rope_scaling" in overrides:
        if not isinstance(scaling := overrides["rope_scaling"] or {}, dict):
            raise StartupError("rope_scaling in --hf-overrides must be a JSON object, or null.")
        kind = scaling.get("type", stated.get("rope_type", "default") if scaling else "default")
        stated = {key: stated[key] for key in _ROTARY_BASICS if key in stated} | {"rope_type": kind} | scaling
    return stated | {key: overrides[key] for key in _ROTARY_BASICS if key in overrides}


def _check_spellings(config: Mapping[str, Any]) -> None:
    """transformers reads `rope_scaling` in place of `rope_parameters`, and so may lose the model's rotary base."""
    stated, scaling = config.get("rope_parameters"), config.get("rope_scaling")
    if isinstance(stated, dict) and isinstance(scaling, dict) and scaling and "full_attention" not in stated:
        kept = {key: config.get(key, default) for key, default in _ROTARY_BASICS.items()}
        for key in sorted(stated.keys() - scaling.keys() - {"rope_type", "type"}):
            if stated[key] != kept.get(key):
                raise StartupError(
                    f"config.json has both rope_parameters and rope_scaling, so transformers would drop the {key} of "
                    "the first; keep rope_parameters alone, with all the settings."
                )
