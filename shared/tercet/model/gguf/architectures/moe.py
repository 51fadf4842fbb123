"""Architectures whose layers are attention and a mixture of experts."""

from tercet.model.gguf.architectures.keys import Config, Keys
from tercet.model.gguf.architectures.modules import (
    SIGMOID,
    Description,
    Wanted,
    attention,
    deepseek_feed_forwards,
    expert_counts,
    experts,
    model,
    norms,
    qk_norms,
    router,
)
from tercet.model.gguf.architectures.rope import rotary_sizes


def mixtral(keys: Keys) -> Description:
    config: Config = rotary_sizes(keys) | expert_counts(keys) | {"sliding_window": keys.window()}
    routed = experts(keys, config["hidden_size"], config["intermediate_size"])
    layer = [*norms(config), *attention(config, permuted=True), *router(keys), *routed]
    return model("mixtral", "Mixtral", config, [layer])


def qwen3_moe(keys: Keys) -> Description:
    """No key says whether the chosen experts' weights sum to one. They do in llama.cpp, and in Qwen's own models."""
    inner, bias = keys.positive("expert_feed_forward_length", int), keys.has_query_bias()
    config = rotary_sizes(keys) | expert_counts(keys, "num_experts")
    config |= {"moe_intermediate_size": inner, "norm_topk_prob": True, "attention_bias": bias}
    layer = [*norms(config), *attention(config, bias=bias), *qk_norms(config), *router(keys)]
    return model("qwen3_moe", "Qwen3Moe", config, [layer + experts(keys, config["hidden_size"], inner)])


def gpt_oss(keys: Keys) -> Description:
    config = rotary_sizes(keys) | expert_counts(keys)
    keys.expect("expert_feed_forward_length", config["intermediate_size"])
    config |= {"sliding_window": keys.positive("attention.sliding_window", int), "layer_types": keys.window_types(2)}
    layer = [
        *norms(config, "post_attention_norm"),
        *attention(config, bias=True),
        Wanted("attn_sinks.weight", "self_attn.sinks", (config["num_attention_heads"],)),
        *router(keys, "mlp.router", bias=True),
        *experts(keys, config["hidden_size"], config["intermediate_size"], bias=True),
    ]
    return model("gpt_oss", "GptOss", config, [layer])


def glm4_moe(keys: Keys) -> Description:
    config = rotary_sizes(keys, partial=True)
    own, feed_forwards = deepseek_feed_forwards(keys, config)
    bias, normalizes = keys.has_query_bias(), keys.has_tensor("attn_q_norm.weight")
    config |= own | {"attention_bias": bias, "use_qk_norm": normalizes, "partial_rotary_factor": 1.0}
    mixer = [*norms(config, "post_attention_norm"), *attention(config, bias=bias, output_bias=False)]
    mixer += qk_norms(config) if normalizes else []
    return model("glm4_moe", "Glm4Moe", config, [mixer + feed_forward for feed_forward in feed_forwards])


def minimax_m2(keys: Keys) -> Description:
    config = rotary_sizes(keys, partial=True) | expert_counts(keys)
    keys.expect("expert_gating_func", SIGMOID)
    keys.expect("expert_feed_forward_length", inner := config["intermediate_size"])
    layer = [*norms(config), *attention(config), *qk_norms(config, joint=True), *router(keys, choice_bias="mlp")]
    return model("minimax_m2", "MiniMaxM2", config, [layer + experts(keys, config["hidden_size"], inner)])
