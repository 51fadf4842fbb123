"""What a Gemma 4 configuration means. Its full layers' heads are stated once in published files, and for each layer in
those that transformers saves."""

from collections.abc import Mapping
from typing import Any

from tercet.runtime.errors import StartupError
from tercet_worker.layers.rotary import FULL, SLIDING

DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "vocab_size": 262144,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
    **dict.fromkeys(("attention_bias", "attention_k_eq_v", "enable_moe_block", "use_double_wide_mlp"), False),
}
ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def complete(config: dict[str, Any]) -> dict[str, Any]:
    """With every layer's type, of which the last is always full, and the sizes of the full layers' heads."""
    count = config["num_hidden_layers"]
    kinds = config.get("layer_types") or [SLIDING if (index + 1) % 6 else FULL for index in range(count)]
    if len(kinds) != count:
        raise StartupError(f"layer_types has {len(kinds)} layers, but num_hidden_layers is {count}; mend one of them.")
    head_size = config["global_head_dim"]
    kv_heads = config["attention_k_eq_v"] and config.get("num_global_key_value_heads")
    if "per_layer_config" in config:
        last = _per_layer(config).get(count - 1, {})
        head_size, kv_heads = last.get("head_dim", config["head_dim"]), last.get("num_key_value_heads")
    return config | {
        "layer_types": [*kinds[:-1], FULL],
        "global_head_dim": head_size,
        "num_global_key_value_heads": kv_heads or config["num_key_value_heads"],
    }


def is_regular(config: Mapping[str, Any]) -> bool:
    """Text is read causally, every token has its per-layer inputs, and layers differ only by their type."""
    stated = _per_layer(config)
    full = stated.get(config["num_hidden_layers"] - 1, {})
    return (
        config.get("use_bidirectional_attention") in (None, "vision")
        and (not config["hidden_size_per_layer_input"] or config["vocab_size_per_layer_input"] >= config["vocab_size"])
        and full.keys() <= {"head_dim", "num_key_value_heads"}
        and all(stated.get(i, {}) == (full if kind == FULL else {}) for i, kind in enumerate(config["layer_types"]))
    )


def cache_sources(config: Mapping[str, Any]) -> list[int]:
    """For each layer, its own index or that of the last layer of its type that has a cache."""
    kinds, shared = config["layer_types"], config["num_kv_shared_layers"] or 0
    own = range(len(kinds) - shared)
    if shared < 0 or (latest := {kinds[index]: index for index in own}).keys() != set(kinds):
        raise StartupError(f"With num_kv_shared_layers at {shared}, some layers have no cache to share; mend it.")
    return [index if index in own else latest[kind] for index, kind in enumerate(kinds)]


def _per_layer(config: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    return {int(index): settings for index, settings in (config.get("per_layer_config") or {}).items()}
