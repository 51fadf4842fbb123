"""The config.json that a GGUF file's metadata stands for."""

import math
from array import array
from collections.abc import Callable
from typing import Any, TypeVar

from tercet.model.gguf import tensors
from tercet.model.gguf.file import GgufFile

_Config = dict[str, Any]
_Number = TypeVar("_Number", int, float)
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("expert_count", "expert_used_count", "expert_group_count", "expert_group_used_count"), 0),
    **dict.fromkeys(("pooling_type", "final_logit_softcapping", "attn_logit_softcapping", "attention.scale"), 0),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "nextn_predict_layers"), 0),
    "attention.sliding_window": 0,
    "rope.scaling.yarn_log_multiplier": 0,
    "rope.scaling.yarn_ext_factor": 1,
    "attention.causal": True,
}
"""An architecture's keys that Tercet cannot apply, each with the value that changes nothing."""
_WITHOUT_EFFECT = ("vision.", "mm.", "rope.scaling.finetuned", "attention.layer_norm_epsilon")
_ROTATED_WEIGHTS = "prism.hadamard."
_YARN_KEYS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "attention_factor": "yarn_attn_factor"}
_GEMMA3_27B_LAYERS, _MAX_HEAD_SIZE = 62, 1 << 16


class _Keys:
    """Those under the architecture's name."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self.prefix = file, f"{architecture}."

    def positive(self, key: str, kind: type[_Number], default: _Number | None = None) -> _Number:
        if (value := self.file.get(self.prefix + key, kind, default)) <= 0:
            raise self.file.error(f"needs a positive {self.prefix}{key}; convert the model again")
        return value

    def expect(self, key: str, expected: int) -> None:
        if self.file.get(self.prefix + key, int, expected) != expected:
            raise self.file.unsupported(self.prefix + key, f"its other sizes make it {expected}")

    def optional(self, key: str, kind: type[_Number]) -> _Number | None:
        """Zero counts as absent."""
        return self.positive(key, kind) if self.file.get(self.prefix + key, kind, kind()) else None

    def window(self) -> int | None:
        return self.optional("attention.sliding_window", int)

    def biases(self, module: str) -> bool:
        return f"blk.0.{module}.bias" in self.file.tensors


def _llama(keys: _Keys, config: _Config) -> _Config:
    if window := keys.window():
        return {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": window}
    biases = {"attention_bias": keys.biases("attn_q"), "mlp_bias": keys.biases("ffn_up")}
    return {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **biases}


def _qwen2(keys: _Keys, config: _Config) -> _Config:
    return {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}


def _qwen3(keys: _Keys, config: _Config) -> _Config:
    return {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "attention_bias": keys.biases("attn_q")}


def _phi3(keys: _Keys, config: _Config) -> _Config:
    original = config["rope_parameters"].get("original_max_position_embeddings", config["max_position_embeddings"])
    own = {"sliding_window": keys.window(), "original_max_position_embeddings": original}
    return {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"], **own}


def _gemma3(keys: _Keys, config: _Config) -> _Config:
    layers, window, key = config["num_hidden_layers"], keys.window(), "attention.sliding_window_pattern"
    if isinstance(keys.file.metadata.get(keys.prefix + key), array):
        slides = keys.file.get(keys.prefix + key, array).tolist()
        if len(slides) != layers:
            raise keys.file.unsupported(keys.prefix + key, "it must have an entry for each layer")
    else:
        period = keys.positive(key, int, 6)
        slides = [(index + 1) % period for index in range(layers)]
    local = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", float, 10000.0)}
    # No key holds the scale. As in llama.cpp, the one model where it is not the head's size is known by its depth.
    is_27b, width = layers == _GEMMA3_27B_LAYERS, config["hidden_size"] // config["num_attention_heads"]
    return {
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
        "sliding_window": window,
        "layer_types": ["sliding_attention" if window and slide else "full_attention" for slide in slides],
        "query_pre_attn_scalar": width if is_27b else config["head_dim"],
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
    }


_FAMILIES: dict[str, Callable[[_Keys, _Config], _Config]] = {
    "gemma3": _gemma3,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}


def derive(file: GgufFile) -> _Config:
    """It refuses whatever Tercet would not compute as it is meant."""
    if file.get("general.type", str, "model") != "model":
        raise file.unsupported("general.type", "give the language model's own file")
    if (architecture := file.get("general.architecture", str)) not in _FAMILIES:
        advice = f"Tercet reads {', '.join(_FAMILIES)} from GGUF, so serve the model's safetensors checkpoint"
        raise file.unsupported("general.architecture", advice)
    keys = _Keys(file, architecture)
    config = _sizes(keys)
    config["rope_parameters"] = _rope(keys, config, partial=architecture == "phi3")
    config |= _FAMILIES[architecture](keys, config)
    for key in [*file.unread_keys(keys.prefix), *file.unread_keys(_ROTATED_WEIGHTS)]:
        name = key.removeprefix(keys.prefix)
        if not name.startswith(_WITHOUT_EFFECT) and file.metadata[key] != _NEUTRAL.get(name):
            raise file.unsupported(key)
    return config


def _sizes(keys: _Keys) -> _Config:
    file, size, heads = keys.file, keys.positive("embedding_length", int), keys.positive("attention.head_count", int)
    if not file.tensors:
        raise file.error("has no tensors; if it is a vocabulary, give it as --tokenizer")
    if (layers := keys.positive("block_count", int)) > len(file.tensors):
        raise file.unsupported(f"{keys.prefix}block_count", f"it has only {len(file.tensors)} tensors")
    if heads % (kv_heads := keys.positive("attention.head_count_kv", int, heads)):
        raise file.unsupported(f"{keys.prefix}attention.head_count_kv", f"it must divide the {heads} heads")
    if (head_size := keys.positive("attention.key_length", int, size // heads)) > _MAX_HEAD_SIZE:
        raise file.error(f"claims heads of size {head_size}, so it is damaged; download it again")
    keys.expect("attention.value_length", head_size)
    stated = file.get(f"{keys.prefix}vocab_size", int, 0)
    return {
        "vocab_size": len(file.get("tokenizer.ggml.tokens", list, [])) or stated,
        "hidden_size": size,
        "intermediate_size": keys.positive("feed_forward_length", int),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": keys.positive("context_length", int),
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": tensors.HEAD not in file.tensors,
    }


def _rope(keys: _Keys, config: _Config, *, partial: bool) -> _Config:
    file, scaling, context = keys.file, f"{keys.prefix}rope.scaling.", config["max_position_embeddings"]
    rope: _Config = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", float, 10000.0)}
    head_size = config["head_dim"]
    width = keys.positive("rope.dimension_count", int, head_size) if partial else head_size
    keys.expect("rope.dimension_count", min(width, head_size))
    if width % 2:
        raise file.error(f"turns {width} dimensions of each head, an odd number; convert the model again")
    if width < head_size:  # rounded up, since the width is their product rounded down
        rope["partial_rotary_factor"] = math.ceil(width / head_size * 1e6) / 1e6
    if (kind := file.get(f"{scaling}type", str, "linear")) not in ("none", "linear", "yarn", "longrope"):
        raise file.unsupported(f"{scaling}type")
    newer, older = keys.optional("rope.scaling.factor", float), keys.optional("rope.scale_linear", float)
    factor = 1.0 if kind == "none" else newer or older or 1.0
    original = keys.optional("rope.scaling.original_context_length", int) or context
    amplitude = keys.positive("rope.scaling.attn_factor", float, 1.0)
    factors = _rope_factors(file, width // 2)
    if kind == "longrope" and tensors.LONG_FACTORS not in factors:
        raise file.error(f"sets {scaling}type to longrope, but lacks {tensors.LONG_FACTORS}; convert the model again")

    if kind == "yarn":
        if factors:
            raise file.unsupported(f"{scaling}type", f"it cannot go with {min(factors)}")
        rope |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
        stated = {name: keys.optional(f"rope.scaling.{key}", float) for name, key in _YARN_KEYS.items()}
        rope |= {name: value for name, value in stated.items() if value}
        if rope.get("attention_factor", 1) < 1:  # it was `attn_factor`, which llama.cpp and transformers both ignore
            del rope["attention_factor"]
        rope["attention_factor"] = amplitude * rope.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        return rope | {"truncate": file.get(f"{scaling}yarn_truncate", bool, True)}
    if not factors and amplitude == 1:
        return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}
    # Llama 3's factors hold at every length, which is longrope with one list for both.
    always = factors.get(tensors.ROPE_FREQS, [1.0] * (width // 2))
    return rope | {
        "rope_type": "longrope",
        "long_factor": [factor * each for each in factors.get(tensors.LONG_FACTORS, always)],
        "short_factor": [factor * each for each in factors.get(tensors.SHORT_FACTORS, always)],
        "original_max_position_embeddings": original if tensors.LONG_FACTORS in factors else context,
        "attention_factor": amplitude,
    }


def _rope_factors(file: GgufFile, count: int) -> dict[str, list[float]]:
    """What each frequency is divided by. Where only the header is at hand, no weights run, and ones stand in."""
    names = [name for name in (tensors.ROPE_FREQS, tensors.LONG_FACTORS, tensors.SHORT_FACTORS) if name in file.tensors]
    if names not in ([], [tensors.ROPE_FREQS], [tensors.LONG_FACTORS, tensors.SHORT_FACTORS]):
        raise file.error(f"has the rotary factors {' and '.join(names)}, which make no set; convert the model again")
    factors = {}
    for name in names:
        if (tensor := file.tensors[name]).type != "F32" or tensor.shape != (count,):
            raise file.error(f"has {name} as {tensor.type} {list(tensor.shape)}, and it must be F32 [{count}]")
        values = tensor.map().cast("f").tolist() if file.has_data else [1.0] * count
        if not all(0 < value < math.inf for value in values):
            raise file.error(f"has a value in {name} that is no positive number; download it again")
        factors[name] = values
    return factors
