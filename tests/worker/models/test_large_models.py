"""One large published model of each kind, on the meta device: its parameters, and the memory of one sequence."""

import math
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tercet_worker.kv_cache.plan import plan_cache
from tests.support.meta import build_on_meta

CONTEXT, BLOCK_SIZE = 32768, 32
GEMMA_4_31B = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 262144,
}
GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "max_position_embeddings": 131072,
}
QWEN3_NEXT_80B = {
    "model_type": "qwen3_next",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5120,
    "num_hidden_layers": 48,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "max_position_embeddings": 262144,
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "moe_intermediate_size": 2048,
    "max_position_embeddings": 163840,
}


def keys_and_values(layers, heads, head_size, tokens=CONTEXT):
    return layers * 2 * heads * head_size * tokens * 2


# The published counts leave out vision towers and the layers for further tokens. A window holds one more block, and a
# sequence has two float32 states: a matrix for each value head, and the convolution's last three inputs.
MODELS = {
    "dense": (GEMMA_4_31B, 30_697_345_340, keys_and_values(10, 4, 512) + keys_and_values(50, 16, 256, 1024 + 32)),
    "experts": (GPT_OSS_120B, 116_829_156_672, keys_and_values(18, 8, 64) + keys_and_values(18, 8, 64, 128 + 32)),
    "hybrid": (QWEN3_NEXT_80B, 79_674_391_296, keys_and_values(12, 2, 256) + 2 * 36 * (32 * 128 * 128 + 3 * 8192) * 4),
    "latent": (DEEPSEEK_V3, 671_026_419_200, 61 * (512 + 64) * CONTEXT * 2),
}


@pytest.mark.parametrize(("config", "num_parameters", "cache_bytes"), MODELS.values(), ids=MODELS)
def test_it_has_its_published_size_and_a_sequence_takes_what_it_must(tmp_path, config, num_parameters, cache_bytes):
    model, shapes = build_on_meta(tmp_path, config, CONTEXT)
    with torch.device("meta"):
        reference = AutoModelForCausalLM.from_config(AutoConfig.for_model(**deepcopy(config)))
    saved = {id(tensor): tensor.numel() for tensor in reference.state_dict(keep_vars=True).values()}
    assert sum(map(math.prod, shapes.values())) == sum(saved.values()) == num_parameters

    plan = plan_cache(model.stage_specs, BLOCK_SIZE, 2, CONTEXT)
    assert cache_bytes <= plan.pages_for(CONTEXT) * plan.page_bytes(model.cache_specs, 2) < 1.08 * cache_bytes
