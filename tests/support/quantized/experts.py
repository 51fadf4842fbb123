"""Checkpoints with quantized experts."""

import re
import shutil

import torch

from tests.support.folders import edit_config
from tests.support.quantized.files import editing, load_source


def write_mxfp4(source, folder):
    """Random experts for a gpt-oss. Returns them as transformers decodes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    decoded = {}
    with editing(shutil.copytree(source, folder)) as (tensors, config):
        config["quant_method"] = "mxfp4"
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, columns, rows = tensors.pop(name).shape
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16)).byte()
            scales = tensors[f"{name}_scales"] = torch.randint(119, 123, blocks.shape[:-1]).byte()
            decoded[name] = convert_moe_packed_tensors(blocks, scales)
    return decoded


def with_weights(source, weights):
    """transformers' model in float32, after `weights` have replaced some of those in `source`."""
    with editing(source) as (tensors, _):
        tensors |= weights
    return load_source(source, torch.float32)


def mlps_as_experts(made, name, root):
    """The folder and transformers' model of a Qwen3 whose two experts are a quantized Llama's two MLPs.

    So they are modules as their maker's library wrote them, which is how it writes experts.
    """
    folder, plain = shutil.copytree(made.folder(name), root / name), shutil.copytree(made.source, root / "plain")
    for path, replaced in ((folder, {}), (plain, made.decoded(name))):
        torch.manual_seed(0)
        with editing(path) as (tensors, _):
            tensors |= replaced
            mlps = {key: tensors.pop(key) for key in list(tensors) if ".mlp." in key}
            for layer in ("model.layers.0", "model.layers.1"):
                for key, tensor in mlps.items():
                    tensors[re.sub(r"model\.layers\.(\d)\.mlp", rf"{layer}.mlp.experts.\1", key)] = tensor.clone()
                tensors[f"{layer}.mlp.gate.weight"] = (0.1 * torch.randn(2, 256)).bfloat16()
                tensors |= {f"{layer}.self_attn.{side}_norm.weight": torch.ones(64).bfloat16() for side in "qk"}
        edit_config(path, model_type="qwen3_moe", num_experts=2, num_experts_per_tok=2, moe_intermediate_size=384)
    return folder, load_source(plain, torch.float32)
