"""The hybrid families' entries in `families.FAMILIES`."""

from functools import partial

from tests.support.tiny import GRANITE, rope, save, text_config, text_model

_LINEAR, _FULL = "linear_attention", "full_attention"
MROPE = rope("default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True)
DELTA_NET = {
    "hidden_size": 128,
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS = DELTA_NET | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}
_GRANITE = GRANITE | {
    "hidden_size": 128,
    "intermediate_size": 32,
    "shared_intermediate_size": 64,
    "num_hidden_layers": 3,
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
}
_NEMOTRON = _EXPERTS | {
    "hidden_size": 128,
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 32,
    "chunk_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
    "layer_norm_epsilon": 1e-3,
}


def _remembering(family, folder, **settings):
    """transformers' own rates leave next to nothing of a state after one token, which would hide its loss."""
    model = family(folder, **settings)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-5, 0)
        elif name.endswith(("conv1d.weight", "conv.conv.weight")):
            parameter.normal_(std=0.5)
    model.save_pretrained(folder)
    return model


def _qwen_with_vision(model_type, folder, **settings):
    from transformers import AutoConfig

    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
    vision |= {"patch_size": 2, "num_position_embeddings": 4}
    text = text_config(f"{model_type}_text", **settings)
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    return save(config, folder, "AutoModelForImageTextToText")


def _family(model_type, make=text_model, **settings):
    return partial(_remembering, partial(make, model_type), **settings)


FAMILIES = {
    "qwen3_5_text": _family("qwen3_5_text", **DELTA_NET, rope_parameters=MROPE, attention_bias=True),
    "qwen3_5_moe_text": _family("qwen3_5_moe_text", **_QWEN_EXPERTS, rope_parameters=MROPE),
    "qwen3_5_moe": _family("qwen3_5_moe", _qwen_with_vision, **_QWEN_EXPERTS, rope_parameters=MROPE),
    "qwen3_next": _family("qwen3_next", **_QWEN_EXPERTS, mlp_only_layers=[1], norm_topk_prob=False),
    "lfm2": _family(
        "lfm2", hidden_size=128, num_hidden_layers=3, full_attn_idxs=[1], conv_bias=True, block_multiple_of=32
    ),
    "granitemoehybrid": _family("granitemoehybrid", **_GRANITE, num_local_experts=4, mamba_proj_bias=True),
    "granitemoehybrid_dense": _family(
        "granitemoehybrid", **_GRANITE, num_local_experts=0, position_embedding_type="rope", time_step_limit=(1.0, 1.5)
    ),
    "nemotron_h": _family("nemotron_h", **_NEMOTRON, hybrid_override_pattern="ME*-M", n_groups=4, n_group=2),
    "nemotron_h_latent": _family(
        "nemotron_h", **_NEMOTRON, hybrid_override_pattern="M*E", n_groups=2, moe_latent_size=64, mlp_bias=True
    ),
}
