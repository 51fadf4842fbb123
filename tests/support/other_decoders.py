"""Tiny random checkpoints for the fallback. An engine would serve some of them natively."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {"vocab_size": 301, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "initializer_range": 0.1}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
FAMILIES = {
    "gpt_oss": {"head_dim": 32, "sliding_window": 24, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": EXPERTS | {"head_dim": 32},
    # Its window is stated only in the mask.
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32, "use_sliding_window": True, "sliding_window": 24},
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.4},
    "gemma2": {"head_dim": 16, "sliding_window": 24, "attn_logit_softcapping": None, "final_logit_softcapping": 2.0},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 48},
}


def save_tiny(folder, family, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").requires_grad_(False).eval()
    for name, parameter in model.named_parameters():
        if "bias" in name or "norm" in name or "sinks" in name:  # constant or tiny at first, which would hide mistakes
            parameter += (2 if "sinks" in name else 0.2) * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    return model
