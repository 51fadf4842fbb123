"""A tiny random checkpoint of each family with experts, as in families.py."""

from functools import partial

from tests.support.tiny import GRANITE, WINDOW, rope, text_model

_EXPERTS = {"intermediate_size": 96, "num_local_experts": 6, "num_experts_per_tok": 2}
_YARN = rope("yarn", factor=4.0, truncate=False, original_max_position_embeddings=128)
_GLM = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "routed_scaling_factor": 1.7}
_GLM |= {"moe_intermediate_size": 48, "n_shared_experts": 2, "use_qk_norm": True, "attention_bias": True}
_QWEN = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "norm_topk_prob": True}

FAMILIES = {
    "granitemoe": partial(text_model, "granitemoe", **_EXPERTS, **GRANITE),
    "mixtral": partial(text_model, "mixtral", **_EXPERTS, sliding_window=WINDOW),
    "qwen3_moe": partial(text_model, "qwen3_moe", **_QWEN, head_dim=32, num_hidden_layers=3, mlp_only_layers=[1]),
    "gpt_oss": partial(
        text_model, "gpt_oss", **_EXPERTS, sliding_window=WINDOW, rope_parameters=_YARN, swiglu_limit=1.0
    ),
    "glm4_moe": partial(text_model, "glm4_moe", **_GLM),
    "minimax_m2": partial(text_model, "minimax_m2", **_EXPERTS, head_dim=32, rotary_dim=16),
}
