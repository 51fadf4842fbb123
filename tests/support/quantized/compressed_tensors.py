"""compressed-tensors, with scales from each group's range as llm-compressor's plainest observer finds them."""

import torch

from tests.support.quantized.files import editing, load_source

FORMATS = {  # presets, and their targets
    "w4a16": {"W4A16": ["Linear"]},
    "w4a16-asymmetric": {"W4A16_ASYM": ["Linear"]},
    "w4a16-act-order": {"W4A16": ["Linear"], "act_order": True},
    "w8a16": {"W8A16": ["Linear"]},
    "w8a8": {"W8A8": ["Linear"]},
    "ct-fp8-tensor": {"FP8": ["Linear"], "kv_cache": "tensor"},
    "ct-fp8-channel": {"FP8_DYNAMIC": ["Linear"], "kv_cache": "attn_head"},
    "ct-fp8-block": {"FP8_BLOCK": ["Linear"]},
    "ct-nvfp4": {"NVFP4": ["Linear"]},
    "ct-mxfp4": {"MXFP4A16": ["Linear"]},
    "ct-mixed": {
        "W4A16_ASYM": ["Linear"],
        "W8A16": ["Embedding", "model.layers.1.self_attn.k_proj"],
        "FP8_DYNAMIC": ["re:.*[kv]_proj$"],
        "W3A16": ["re:.*gate_proj$"],
        "ignore": ["model.layers.0.self_attn.q_proj", "re:.*1.mlp.up_proj"],
    },
}


def _calibrate(module):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, scales = module.weight.float(), module.weight_scale
    rows, columns = scales.shape if scales.dim() == 2 else (1, 1)
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    found, zeros = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), module.quantization_scheme.weights, overall
    )
    scales.copy_(found.view(scales.shape))
    module.weight_zero_point.copy_(zeros.view(scales.shape))
    for name, parameter in module.named_parameters():
        if name.startswith("input") and name.endswith("scale"):
            parameter.fill_(0.3)


def write(source, folder, settings):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    groups, model = dict(settings), load_source(source, torch.bfloat16)
    act_order, ignore = groups.pop("act_order", False), groups.pop("ignore", ["lm_head"])
    cache = {"type": "float", "num_bits": 8, "strategy": groups.pop("kv_cache")} if "kv_cache" in groups else None
    config = QuantizationConfig(config_groups=groups, ignore=ignore, kv_cache_scheme=cache)
    apply_quantization_config(model, config, show_progress=False)
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    with torch.no_grad():
        for module in modules.values():
            _calibrate(module)
        for name, parameter in model.named_parameters():
            if name.endswith(("k_scale", "v_scale")):
                parameter.uniform_(0.01, 0.03, generator=torch.manual_seed(sum(name.encode())))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    if act_order:
        orders = _scatter_columns(folder, modules)
    decoded = {}
    for name, module in modules.items():
        if module.weight_scale.dtype == torch.bfloat16:  # or the library would round its products
            module.weight_scale.data = module.weight_scale.float()
        decompress_module(module)
        decoded[f"{name}.weight"] = module.weight.data[:, orders[name]] if act_order else module.weight.data
    return decoded


def _scatter_columns(folder, modules):
    """Published checkpoints have act-order by groups, which the library's present release does not write."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    orders = {}
    with editing(folder) as (tensors, config):
        for group in config["config_groups"].values():
            group["weights"]["actorder"] = "group"
        for name in modules:
            values = unpack_from_int32(tensors[f"{name}.weight_packed"], 4, tensors[f"{name}.weight_shape"])
            order = orders[name] = torch.randperm(values.shape[1], generator=torch.manual_seed(len(orders)))
            tensors[f"{name}.weight_packed"] = pack_to_int32(values[:, order], 4)
            tensors[f"{name}.weight_g_idx"] = (order // 128).int()
    return orders
