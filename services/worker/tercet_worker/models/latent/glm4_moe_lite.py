"""GLM-4.7-Flash: DeepSeek V3's layers, at other sizes."""

from tercet_worker.models.latent.deepseek_v3 import DeepseekV3


class Glm4MoeLite(DeepseekV3):
    defaults = DeepseekV3.defaults | {
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }
