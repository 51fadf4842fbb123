"""Architectures in which most layers have a recurrent mixer. Where one has no key heads, it has no attention."""

from tercet.model.gguf.architectures.keys import FULL, INNER, KV_HEADS, LINEAR, Config, Keys
from tercet.model.gguf.architectures.modules import (
    Description,
    Wanted,
    attention,
    dense_mlp,
    expert_counts,
    experts,
    grouped_sigmoid_routing,
    linear,
    mlp,
    model,
    norm,
    norms,
    qk_norms,
    router,
)
from tercet.model.gguf.architectures.recurrent import RecurrentSizes, delta_net, mamba
from tercet.model.gguf.architectures.rope import read_rope

_UNGATED = "up", "down"
_DELTA_NET = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
_NEMOTRON_MAMBA = "n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim", "conv_kernel"


def qwen3_5(keys: Keys) -> Description:
    """Qwen3-Next too, since in a file its projections are apart, which is all that tells the two families apart."""
    routed, sizes, bias = keys.architecture != "qwen35", RecurrentSizes.of(keys), keys.has_query_bias()
    inner = keys.positive("expert_feed_forward_length" if routed else INNER, int)
    keys.ignore(INNER)
    config, period = keys.sizes(inner=inner), keys.positive("full_attention_interval", int, 4)
    recurs = keys.for_each_layer("attention.recurrent_layers", ((index + 1) % period for index in keys.layers))
    config |= {"rope_parameters": read_rope(keys, config, partial=True), "partial_rotary_factor": 1.0}
    config |= {f"linear_{name}": value for name, value in zip(_DELTA_NET, sizes, strict=True)}
    config |= {"layer_types": [LINEAR if each else FULL for each in recurs], "attention_bias": bias}
    size, feed_forward = config["hidden_size"], dense_mlp(config)
    if routed:
        shared = keys.positive("expert_shared_feed_forward_length", int)
        config |= expert_counts(keys, "num_experts")
        config |= {"moe_intermediate_size": inner, "shared_expert_intermediate_size": shared}
        feed_forward = [*router(keys), *experts(keys, size, inner)]
        feed_forward += mlp(size, shared, "mlp.shared_expert", suffix="_shexp")
        feed_forward += linear("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (1, size))
    mixers = {
        FULL: attention(config, bias=bias, gated=True) + qk_norms(config, added=1),
        LINEAR: delta_net(keys, size, sizes),
    }
    layers = [norms(config, "post_attention_norm", 1) + mixers[kind] + feed_forward for kind in config["layer_types"]]
    names = ("qwen3_5_moe_text", "Qwen3_5Moe") if routed else ("qwen3_5_text", "Qwen3_5")
    return model(*names, config, layers, added=1)


def lfm2(keys: Keys) -> Description:
    kv_heads, width = keys.for_each_layer(KV_HEADS), keys.positive("shortconv.l_cache", int)
    config = keys.sizes(kv_heads=keys.common(KV_HEADS, kv_heads))
    config |= {"rope_parameters": read_rope(keys, config), "layer_types": [FULL if n else "conv" for n in kv_heads]}
    config |= {"norm_eps": config.pop("rms_norm_eps"), "conv_L_cache": width, "block_auto_adjust_ff_dim": False}
    size, inner = config["hidden_size"], config["intermediate_size"]
    attending = attention(config, output="out_proj") + qk_norms(config, name="layernorm")
    convolving = [
        *linear("shortconv.in_proj", "conv.in_proj", (3 * size, size)),
        *linear("shortconv.conv", "conv.conv", (size, 1, width)),
        *linear("shortconv.out_proj", "conv.out_proj", (size, size)),
    ]
    rest = [
        norm("attn_norm", "operator_norm", size),
        norm("ffn_norm", "ffn_norm", size),
        *linear("ffn_gate", "feed_forward.w1", (inner, size)),
        *linear("ffn_up", "feed_forward.w3", (inner, size)),
        *linear("ffn_down", "feed_forward.w2", (size, inner)),
    ]
    layers = [(attending if count else convolving) + rest for count in kv_heads]
    return model("lfm2", "Lfm2", config, layers, final_norm=("token_embd_norm", "embedding_norm"))


def nemotron_h(keys: Keys) -> Description:
    """A layer with neither key heads nor a feed-forward's size is Mamba-2. Attention has no rotation."""
    kv_heads, inners, sizes = keys.for_each_layer(KV_HEADS), keys.for_each_layer(INNER), RecurrentSizes.of(keys)
    config = keys.sizes(kv_heads=keys.common(KV_HEADS, kv_heads), inner=keys.common(INNER, inners))
    keys.ignore("rope.")
    bias, convolution_bias = keys.has_tensor("ssm_in.bias"), keys.has_tensor("ssm_conv1d.bias")
    config |= zip(_NEMOTRON_MAMBA, sizes, strict=True)
    config |= {"layer_norm_epsilon": config.pop("rms_norm_eps"), "use_bias": bias, "use_conv_bias": convolution_bias}
    size, config["mlp_bias"] = config["hidden_size"], keys.has_tensor("ffn_up.bias", "ffn_up_shexp.bias")
    if keys.architecture == "nemotron_h_moe":
        own, feed_forward = _nemotron_experts(keys, size, config["mlp_bias"])
        config, kind = config | own, "moe"
    else:
        kind, feed_forward = "mlp", mlp(size, max(inners), "mixer", bias=config["mlp_bias"], parts=_UNGATED)
    mixers = {
        FULL: attention(config, permuted=True, module="mixer"),
        LINEAR: mamba(size, sizes, "mixer", bias=bias, convolution_bias=convolution_bias),
        kind: feed_forward,
    }
    config["layer_types"] = [
        kind if inner else FULL if n else LINEAR for n, inner in zip(kv_heads, inners, strict=True)
    ]
    layers = [[norm("attn_norm", "norm", size), *mixers[each]] for each in config["layer_types"]]
    return model(
        "nemotron_h", "NemotronH", config, layers, embedding="embeddings", final_norm=("output_norm", "norm_f")
    )


def _nemotron_experts(keys: Keys, size: int, bias: bool) -> tuple[Config, list[Wanted]]:
    keys.expect("expert_shared_count", 1)
    shared, latent = keys.positive("expert_shared_feed_forward_length", int), keys.optional("moe_latent_size", int)
    own = grouped_sigmoid_routing(keys)
    own |= {"moe_shared_expert_intermediate_size": shared, "moe_latent_size": latent}
    tensors = router(keys, "mixer.gate", choice_bias="mixer.gate")
    tensors += experts(keys, latent or size, own["moe_intermediate_size"], "mixer.experts", parts=_UNGATED)
    tensors += mlp(size, shared, "mixer.shared_experts", suffix="_shexp", bias=bias, parts=_UNGATED)
    if latent:
        tensors += linear("ffn_latent_down", "mixer.fc1_latent_proj", (latent, size), bias)
        tensors += linear("ffn_latent_up", "mixer.fc2_latent_proj", (size, latent), bias)
    return own, tensors
