"""AWQ and GPTQ from auto-round, which with no iterations only rounds."""

import gc
import shutil

import torch

from tests.support.quantized.files import editing, load_source, read_tensors

_MIXED = {"0.mlp.up_proj": {"bits": 8}, "k_proj": {"bits": 3, "group_size": 32}, "1.mlp.down": {"bits": 16}}
FORMATS = {
    "awq": {"format": "auto_awq", "sym": False},
    "gptq": {"format": "auto_gptq"},
    "gptq-2": {"format": "auto_gptq", "bits": 2, "group_size": 32},
    "gptq-3": {"format": "auto_gptq", "bits": 3, "group_size": 64, "sym": False},
    "gptq-8": {"format": "auto_gptq", "bits": 8, "group_size": -1},
    "gptq-act-order": {"format": "auto_gptq", "sym": False, "act_order": True},
    "gptq-dynamic": {"format": "auto_gptq", "layer_config": _MIXED},
    "gptq-v2": {"format": "auto_round:gptqmodel", "sym": False, "as_gptq": True},
    "auto-round": {"format": "auto_round", "layer_config": _MIXED},
    "auto-round-asymmetric": {"format": "auto_round", "sym": False, "bits": 2, "group_size": 32},
    "auto-round-awq": {"format": "auto_round:auto_awq", "sym": False, "group_size": 64},
}


def write(source, folder, settings):
    from auto_round import AutoRound
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    gc.freeze()  # or it spends most of its time in collections
    options, model = {"bits": 4, "group_size": 128, "sym": True} | settings, load_source(source, torch.bfloat16)
    layout, act_order, as_gptq = (options.pop(key, None) for key in ("format", "act_order", "as_gptq"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    rounder = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, enable_torch_compile=False, **options)
    _, saved = rounder.quantize_and_save(str(folder.with_suffix(".out")), format=layout)
    shutil.move(saved if isinstance(saved, str) else saved[0], folder)
    with editing(folder) as (tensors, config):
        packing = config.get("packing_format", layout)
        if act_order:  # auto-round writes the index, but never reorders it
            config["desc_act"] = True
            for seed, name in enumerate(sorted(name for name in tensors if name.endswith("g_idx"))):
                tensors[name] = tensors[name][torch.randperm(len(tensors[name]), generator=torch.manual_seed(seed))]
        if as_gptq:  # as GPTQModel labels the same tensors
            config |= {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
    tensors, shapes = read_tensors(folder), {name: part.shape for name, part in read_tensors(source).items()}
    modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    decoded = {f"{name}.weight": _decode(tensors, name, *shapes[f"{name}.weight"], packing) for name in modules}
    return {name: tensors[name] for name in shapes if name not in decoded} | decoded


def _decode(tensors, name, rows, columns, packing):
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    codes, zeros, scales = (tensors[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales"))
    bits, size = 32 * codes.numel() // (rows * columns), columns // len(scales)
    if "awq" in packing:
        return dequantize_gemm(codes, zeros, scales.float(), bits, size).T
    layer = (qlinear_torch_zp if packing.endswith("auto_gptq") else qlinear_torch).QuantLinear(
        bits, size, columns, rows, bias=False
    )
    layer.qweight, layer.qzeros, layer.scales = codes, zeros, scales.float()
    if f"{name}.g_idx" in tensors:  # the layer takes one copy of it for each square of the matrix
        layer.g_idx = tensors[f"{name}.g_idx"].repeat(-(-rows // columns))
    return layer(torch.eye(columns)).T
