"""NVIDIA ModelOpt's export for Hugging Face."""

import torch

from tests.support.quantized.files import load_source, read_tensors

FORMATS = {
    "modelopt-fp8": "FP8_DEFAULT_CFG",
    "modelopt-fp8-channel": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "modelopt-fp8-block": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "modelopt-nvfp4": "NVFP4_DEFAULT_CFG",
}


def write(source, folder, recipe):
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint

    model = load_source(source, torch.bfloat16)
    config = getattr(quantization, recipe)
    if recipe == "FP8_DEFAULT_CFG":
        config = config | {"quant_cfg": config["quant_cfg"] + quantization.FP8_KV_CFG["quant_cfg"]}
    quantization.quantize(model, config, lambda model: model(torch.arange(16)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    tensors = read_tensors(folder)
    return {name: _decode(tensors, name) for name in tensors if f"{name}_scale" in tensors}


def _decode(tensors, name):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    codes, scales = tensors[name], tensors[f"{name}_scale"]
    if codes.dtype == torch.uint8:
        packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        return packed.dequantize(scale=scales, double_scale=tensors[f"{name}_scale_2"], block_sizes={-1: 16})
    packed = FP8QTensor(codes.shape, torch.float32, codes)
    if scales.dim() < 2:
        return packed.dequantize(scale=scales.view(-1, 1))
    return packed.dequantize(scale=scales.view(len(scales), -1), block_sizes={-1: 128, -2: 128})
