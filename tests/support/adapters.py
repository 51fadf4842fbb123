import copy

import torch
from peft import LoraConfig, get_peft_model

from tercet.model import checkpoint
from tercet_worker.loading.loader import load
from tercet_worker.lora import peft_format, sources
from tercet_worker.lora.base_weights import BaseWeights
from tests.support.models import engine_config


def room_of(folder):
    options = engine_config(folder, kernels="reference", enable_lora=True, num_gpu_blocks_override=16)
    return peft_format.BaseModelInfo(
        load(options).adaptable, 16, BaseWeights(checkpoint.weight_files(folder, options.model.hf_config))
    )


def read(folder, room):
    return peft_format.read(sources.from_folder(folder, room.max_bytes), room)


def save_adapter(base, folder, seed, dtype=torch.float32, strength=0.05, **config):
    """A random adapter saved by PEFT. Returns PEFT's model with it, in float32; `base` is left as it is."""
    torch.manual_seed(seed)
    shared = {id(parameter): parameter for parameter in base.parameters()}
    config = LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | config)
    model = get_peft_model(copy.deepcopy(base, shared), config).requires_grad_(False).eval()
    own = [parameter for name, parameter in model.named_parameters() if "lora_" in name]
    for parameter in own:
        parameter.data = (strength * torch.randn_like(parameter)).to(dtype)
    model.save_pretrained(folder, save_embedding_layers=False)
    for parameter in own:
        parameter.data = parameter.data.float()
    return model
