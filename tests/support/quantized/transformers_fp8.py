"""FP8 by the operations with which transformers quantizes and dequantizes, since its whole quantizer needs a GPU."""

import shutil
from types import SimpleNamespace

import torch

from tests.support.quantized.files import editing

FORMATS = {
    "fp8-block": {"weight_block_size": (128, 128)},
    "fp8-ue8m0": {"weight_block_size": (128, 128), "scale_fmt": "ue8m0"},
    "fp8-tensor": {"weight_block_size": None},
}


def write(source, folder, settings):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer, decoded = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings)), {}
    with editing(shutil.copytree(source, folder)) as (tensors, config):
        config |= quantizer.quantization_config.to_dict()
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors |= Fp8Quantize(quantizer).convert({name: tensors[name]})
            scales = tensors[f"{name}_scale_inv"]
            decoded[name] = Fp8Dequantize(quantizer)._dequantize_one(tensors[name], scales, torch.float32)
    return decoded
