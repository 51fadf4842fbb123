"""Architectures whose layers are attention and an MLP."""

from tercet.model.gguf.architectures.keys import FULL, SLIDING, Config, Keys
from tercet.model.gguf.architectures.modules import (
    Description,
    Wanted,
    attention,
    dense_mlp,
    linear,
    model,
    norm,
    norms,
    qk_norms,
)
from tercet.model.gguf.architectures.rope import read_rope, rotary_sizes, sliding_rope


def _biases(keys: Keys) -> Config:
    return {"attention_bias": keys.has_query_bias(), "mlp_bias": keys.has_tensor("ffn_up.bias")}


def _llama_layer(config: Config) -> list[Wanted]:
    mixer = attention(config, bias=config.get("attention_bias", False), permuted=True)
    return [*norms(config), *mixer, *dense_mlp(config, config.get("mlp_bias", False))]


def llama(keys: Keys) -> Description:
    window = keys.window()
    config = rotary_sizes(keys) | ({"sliding_window": window} if window else _biases(keys))
    name = "Mistral" if window else "Llama"
    return model(name.lower(), name, config, [_llama_layer(config)])


def ministral3(keys: Keys) -> Description:
    """Mistral Small 3 is in this architecture too, with queries that do not grow."""
    config = keys.sizes() | {"sliding_window": keys.window()}
    rope = read_rope(keys, config, mscale_all_dim=keys.optional("rope.scaling.yarn_log_multiplier", float) or 0)
    rope["llama_4_scaling_beta"] = keys.optional("attention.temperature_scale", float) or 0
    original = keys.optional("rope.scaling.original_context_length", int) or config["max_position_embeddings"]
    rope.setdefault("original_max_position_embeddings", original)
    return model("ministral3", "Ministral3", config | {"rope_parameters": rope}, [_llama_layer(config)])


def smollm3(keys: Keys) -> Description:
    turns = keys.for_each_layer("attention.rope_pattern", (int((index + 1) % 4 > 0) for index in keys.layers))
    config = rotary_sizes(keys) | _biases(keys) | {"no_rope_layers": turns}
    return model("smollm3", "SmolLM3", config, [_llama_layer(config)])


def qwen2(keys: Keys) -> Description:
    config = rotary_sizes(keys)
    layer = [*norms(config), *attention(config, bias=True, output_bias=False), *dense_mlp(config)]
    return model("qwen2", "Qwen2", config, [layer])


def qwen3(keys: Keys) -> Description:
    config = rotary_sizes(keys) | {"attention_bias": (bias := keys.has_query_bias())}
    layer = [*norms(config), *attention(config, bias=bias), *qk_norms(config), *dense_mlp(config)]
    return model("qwen3", "Qwen3", config, [layer])


def phi3(keys: Keys) -> Description:
    config = rotary_sizes(keys, partial=True)
    original = config["rope_parameters"].get("original_max_position_embeddings", config["max_position_embeddings"])
    config |= {"sliding_window": keys.window(), "original_max_position_embeddings": original}
    size, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries = config["num_attention_heads"] * head
    layer = [
        *norms(config),
        *linear("attn_qkv", "self_attn.qkv_proj", (queries + 2 * config["num_key_value_heads"] * head, size)),
        *linear("attn_output", "self_attn.o_proj", (size, queries)),
        *linear("ffn_up", "mlp.gate_up_proj", (2 * inner, size)),
        *linear("ffn_down", "mlp.down_proj", (size, inner)),
    ]
    return model("phi3", "Phi3", config, [layer])


def olmo3(keys: Keys) -> Description:
    """OLMo 2 is the same without windows."""
    config, bias = rotary_sizes(keys), keys.has_query_bias()
    config |= {"sliding_window": keys.window(), "layer_types": keys.window_types(4), "attention_bias": bias}
    rope = config["rope_parameters"]
    config["rope_parameters"] = {FULL: rope, SLIDING: sliding_rope(keys, rope["rope_theta"])}
    after = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
    layer = [*attention(config, bias=bias), *qk_norms(config, joint=True), *dense_mlp(config)]
    return model("olmo3", "Olmo3", config, [layer + [norm(*names, config["hidden_size"]) for names in after.items()]])
