"""A GGUF file's tensors under transformers' names, and what llama.cpp's converter did to their values."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tercet.model.gguf.file import FLOAT_TYPES, GgufFile
from tercet.model.gguf.source import ModelTensor
from tercet.runtime.errors import quoted

HEAD = "output.weight"
ROPE_FREQS, LONG_FACTORS, SHORT_FACTORS = (f"rope_{name}.weight" for name in ("freqs", "factors_long", "factors_short"))
_NOT_WEIGHTS = re.compile(r"(v|mm)\.|rope_(freqs|factors_long|factors_short)\.weight$")  # the first are a vision tower


class _Module(NamedTuple):
    name: str
    hf_name: str
    shape: tuple[int, ...]  # of its weight
    bias: bool = False
    interleaved_heads: int = 0


def _layer(config: Mapping[str, Any]) -> Iterator[_Module]:
    kind, size, inner, head = (config[key] for key in ("model_type", "hidden_size", "intermediate_size", "head_dim"))
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    yield _Module("attn_norm", "input_layernorm", (size,))
    if kind == "phi3":
        yield _Module("attn_qkv", "self_attn.qkv_proj", ((heads + 2 * kv_heads) * head, size))
        yield _Module("ffn_up", "mlp.gate_up_proj", (2 * inner, size))
    else:
        for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            interleaved = count if kind in ("llama", "mistral") and part != "v" else 0
            names = f"attn_{part}", f"self_attn.{part}_proj"
            yield _Module(*names, (count * head, size), bias or kind == "qwen2", interleaved)
        yield from (_Module(f"ffn_{part}", f"mlp.{part}_proj", (inner, size), mlp_bias) for part in ("gate", "up"))
    yield _Module("attn_output", "self_attn.o_proj", (size, heads * head), bias)
    yield _Module("ffn_down", "mlp.down_proj", (size, inner), mlp_bias)
    if kind in ("qwen3", "gemma3_text"):
        yield from (_Module(f"attn_{part}_norm", f"self_attn.{part}_norm", (head,)) for part in "qk")
    if kind == "gemma3_text":
        yield _Module("post_attention_norm", "post_attention_layernorm", (size,))
        yield _Module("ffn_norm", "pre_feedforward_layernorm", (size,))
        yield _Module("post_ffw_norm", "post_feedforward_layernorm", (size,))
    else:
        yield _Module("ffn_norm", "post_attention_layernorm", (size,))


def _modules(config: Mapping[str, Any]) -> Iterator[_Module]:
    table = config["vocab_size"], config["hidden_size"]
    yield _Module("token_embd", "model.embed_tokens", table)
    yield _Module("output_norm", "model.norm", table[1:])
    if not config["tie_word_embeddings"]:
        yield _Module("output", "lm_head", table)
    for index in range(config["num_hidden_layers"]):
        for module in _layer(config):
            yield module._replace(name=f"blk.{index}.{module.name}", hf_name=f"model.layers.{index}.{module.hf_name}")


def by_hf_name(file: GgufFile, config: Mapping[str, Any]) -> dict[str, ModelTensor]:
    """`config` is the file's own. A tensor that is missing, left over or of another shape stops start-up."""
    unused = {name: tensor for name, tensor in file.tensors.items() if not _NOT_WEIGHTS.match(name)}
    found: dict[str, ModelTensor] = {}
    for module in _modules(config):
        for suffix, shape in {"weight": module.shape, **({"bias": module.shape[:1]} if module.bias else {})}.items():
            if not (stored := unused.pop(name := f"{module.name}.{suffix}", None)):
                raise file.error(f"lacks the tensor {name}; convert the model again")
            if stored.shape != shape:
                raise file.error(f"has {name} as {list(stored.shape)}, but its metadata makes it {list(shape)}")
            if len(shape) == 1 and stored.type not in FLOAT_TYPES:
                raise file.error(f"has {name} as {stored.type}, and only matrices may be quantized; use another file")
            added = float(config["model_type"] == "gemma3_text" and name.endswith("norm.weight"))
            found[f"{module.hf_name}.{suffix}"] = ModelTensor(stored, module.interleaved_heads, added)
    if unused:
        raise file.error(f"has the tensor {quoted(min(unused))}, which a native {config['model_type']} has no use for")
    return found
