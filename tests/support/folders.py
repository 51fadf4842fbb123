"""Very small models of several types, and edits to the folders that transformers saves them in."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

_TEXT = {
    "vocab_size": 301,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 8, "patch_size": 4}
_GEMMA3 = {"model_type": "gemma3_text", "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN_VL = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
WRAPPERS = {  # the type, and the settings of its language model and its vision tower
    "gemma3": ("gemma3", _GEMMA3, _VISION),
    "mistral3": ("mistral3", {"model_type": "mistral"}, _VISION | {"head_dim": 8}),
    "llava": ("llava", {"model_type": "llama"}, _VISION),
    "ministral": ("mistral3", {"model_type": "ministral3"}, _VISION | {"head_dim": 8}),
    "llava_qwen2": ("llava", {"model_type": "qwen2"}, _VISION),
    "qwen2_vl": ("qwen2_vl", _QWEN_VL, {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}),
}


def tiny_model(kind, tied, seed=0):
    torch.manual_seed(seed)
    common = _TEXT | {"tie_word_embeddings": tied}
    if kind in WRAPPERS:
        name, text, vision = WRAPPERS[kind]
        config = AutoConfig.for_model(
            name, text_config=common | text, vision_config=dict(vision), tie_word_embeddings=tied
        )
        config.update({"mm_tokens_per_image": 4} if name == "gemma3" else {})  # the tower has four patches
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **common))
    for name, parameter in model.requires_grad_(False).named_parameters():
        if parameter.dim() == 1 or "lm_head" in name:  # ones and zeros would hide mistakes
            parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def edit_config(folder, name="config.json", /, **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def edit_weights(folder, edit, name="model.safetensors"):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
    save_file(edit(tensors), folder / name, {"format": "pt"})
