"""The families with latent attention, each with what is special about it turned on."""

from functools import partial

from tests.support.tiny import rope, text_model

SIZES = {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "initializer_range": 0.07,
}
YARN = rope("yarn", factor=8.0, original_max_position_embeddings=64, mscale=0.7, mscale_all_dim=1.3)
_INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 24, "first_k_dense_replace": 1}


def _family(model_type, **settings):
    return partial(text_model, model_type, **SIZES | settings)


FAMILIES = {
    "deepseek_v3": _family(
        "deepseek_v3", first_k_dense_replace=1, n_group=4, topk_group=2, rope_parameters=YARN, attention_bias=True
    ),
    "glm4_moe_lite": _family(
        "glm4_moe_lite",
        q_lora_rank=None,
        rope_interleave=False,
        attention_bias=True,
        mlp_layer_types=["sparse", "dense"],
        n_shared_experts=2,
    ),
    "deepseek_v32": _family("deepseek_v32", **_INDEXER, rope_parameters=YARN),
    "glm_moe_dsa": _family("glm_moe_dsa", **_INDEXER, num_hidden_layers=3, index_topk_pattern="FSF"),
}
