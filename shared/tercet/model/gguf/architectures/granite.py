"""Granite's three architectures. The converter chooses among them loosely, so a file's keys say which family it is."""

from tercet.model.gguf.architectures.keys import FULL, KV_HEADS, LINEAR, Config, Keys
from tercet.model.gguf.architectures.modules import (
    Description,
    Wanted,
    attention,
    dense_mlp,
    expert_counts,
    experts,
    mlp,
    model,
    norms,
    router,
)
from tercet.model.gguf.architectures.recurrent import RecurrentSizes, mamba
from tercet.model.gguf.architectures.rope import read_rope

_SHARED = "expert_shared_feed_forward_length"


def granite(keys: Keys) -> Description:
    kv_heads = keys.for_each_layer(KV_HEADS)
    config = keys.sizes(kv_heads=keys.common(KV_HEADS, kv_heads))
    config |= {
        "rope_parameters": read_rope(keys, config),
        "embedding_multiplier": keys.optional("embedding_scale", float) or 1.0,
        "residual_multiplier": keys.optional("residual_scale", float) or 1.0,
        "attention_multiplier": keys.optional("attention.scale", float) or config["head_dim"] ** -0.5,
        "logits_scaling": keys.optional("logit_scale", float) or 1.0,
        "attention_bias": (bias := keys.has_query_bias()),
    }
    mixer, routed = [*norms(config), *attention(config, bias=bias, permuted=True)], []
    if keys.optional("expert_count", int):
        config |= expert_counts(keys)
        routed = experts(keys, config["hidden_size"], config["intermediate_size"], "block_sparse_moe.experts")
        routed += router(keys, "block_sparse_moe.router")
    keys.ignore("expert_used_count")
    rotates = keys.get("rope.scaling.finetuned", bool, True)
    if keys.optional(_SHARED, int) or not (rotates and all(kv_heads)):
        config["layer_types"] = [FULL if count else LINEAR for count in kv_heads]
        return _hybrid(keys, config | {"position_embedding_type": "rope" if rotates else "nope"}, mixer, routed)
    if routed:
        return model("granitemoe", "GraniteMoe", config, [mixer + routed])
    config["mlp_bias"] = keys.has_tensor("ffn_up.bias")
    return model("granite", "Granite", config, [mixer + dense_mlp(config, config["mlp_bias"])])


def _hybrid(keys: Keys, config: Config, attending: list[Wanted], routed: list[Wanted]) -> Description:
    size, mixers = config["hidden_size"], {FULL: attending}
    config = {"num_local_experts": 0, "shared_intermediate_size": (inner := keys.positive(_SHARED, int))} | config
    if LINEAR in config["layer_types"]:
        sizes = RecurrentSizes.of(keys)
        bias, convolution_bias = keys.has_tensor("ssm_in.bias"), keys.has_tensor("ssm_conv1d.bias")
        config |= zip(
            ("mamba_n_groups", "mamba_n_heads", "mamba_d_state", "mamba_d_head", "mamba_d_conv"), sizes, strict=True
        )
        config |= {"mamba_proj_bias": bias, "mamba_conv_bias": convolution_bias}
        mixers[LINEAR] = norms(config) + mamba(size, sizes, "mamba", bias=bias, convolution_bias=convolution_bias)
    else:
        keys.ignore("ssm.")
    feed_forward = routed + mlp(size, inner, "shared_mlp", suffix="_shexp" if routed else "")
    layers = [mixers[kind] + feed_forward for kind in config["layer_types"]]
    return model("granitemoehybrid", "GraniteMoeHybrid", config, layers)
