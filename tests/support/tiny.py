"""Tiny random checkpoints, saved by transformers. Their weights are large enough for a wrong layer to show."""

from copy import deepcopy

import torch

WINDOW = 24
VOCAB_SIZE = 301  # no number of ranks divides it
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.05,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GRANITE = {
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 0.7,
    "rms_norm_eps": 1e-2,  # large enough to show if it is not scaled with the stream
}


def save(config, folder, auto_class="AutoModelForCausalLM"):
    """Returns the model, in float32."""
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, auto_class).from_config(config, attn_implementation="eager")
    for name, tensor in model.state_dict().items():  # what starts as a constant would hide mistakes
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor += (2 if name.endswith("sinks") else 0.2) * torch.randn_like(tensor)
        elif tensor.is_floating_point() and not tensor.any():
            tensor.normal_(std=_SIZES["initializer_range"])
        if name.endswith("k_norm.weight") and config.model_type.startswith("gemma4"):
            tensor *= 0.25  # as when it is trained, since nothing else scales its scores down
    model.save_pretrained(folder)
    return model.requires_grad_(False).eval()


def text_config(model_type, **settings):
    from transformers import AutoConfig

    return AutoConfig.for_model(model_type, **deepcopy(_SIZES | settings))  # it edits the rotary settings in place


def text_model(model_type, folder, **settings):
    return save(text_config(model_type, **settings), folder)


def rope(kind, **settings):
    return {"rope_type": kind, "rope_theta": 5000.0, **settings}
