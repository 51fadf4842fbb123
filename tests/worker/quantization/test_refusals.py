"""Formats that are not served are refused by name, before any weight is read."""

import pytest
import torch
from safetensors.torch import save_file

from tercet.runtime.errors import StartupError
from tercet_worker.loading.weights import SafetensorsWeights
from tests.support.models import save_tiny_llama


def compressed(strategy, **changes):
    scheme = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True} | changes
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": scheme}}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"quant_method": name}, f"the {name} format") for name in ("bitsandbytes", "hqq", "quark", "torchao")),
        ({"load_in_8bit": True}, "unnamed"),
        ("fp8", "JSON object"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "FP8 blocks"),
        ({"quant_method": "fp8", "store_dtype": "mxfp4"}, "store_dtype of mxfp4"),
        (compressed("group", num_bits=6, group_size=32), "float6 by group"),
        (compressed("block", type="codebook", num_bits=3, block_structure=[8, 64]), "codebook3"),
        (compressed("channel", symmetric=False), "asymmetric float8"),
        (compressed("group"), "group_size of None"),
        (compressed("tensor") | {"format": "marlin-24"}, "marlin-24"),
        (compressed("tensor") | {"format": "dense"}, "dense format"),
        (compressed("tensor") | {"transform_config": {"config_groups": {}}}, "rotated"),
        (compressed("tensor") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        (compressed("tensor") | {"config_groups": ["W4A16"]}, "a value of the wrong kind"),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4_AWQ"}}, "ModelOpt's NVFP4_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        ({"quant_algo": "MIXED_PRECISION"}, "lacks 'quantized_layers'"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMV"}, "AWQ's gemv layout"),
        ({"quant_method": "awq", "bits": 8, "group_size": 128}, "AWQ whose bits are 8"),
        ({"quant_method": "gptq", "bits": "4"}, "GPTQ whose bits are '4'"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "group_size of 0"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "GPTQ's marlin format"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:(": {}}}, "a value of the wrong kind"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:llm_compressor"}, "llm_compressor packing"),
        ({"quant_method": "auto-round", "rotation_config": {"block_size": 32}}, "with a rotation_config"),
    ],
)
def test_other_quantizations_are_refused(tmp_path, settings, message):
    with pytest.raises(StartupError, match=message):
        SafetensorsWeights(tmp_path, {"quantization_config": settings})


BYTES = torch.zeros(1, 4, 2, 16, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("method", "tensors", "message"),
    [
        (None, {"a.weight": torch.zeros(4, 4).to(torch.float8_e4m3fn)}, "bare F8_E4M3"),
        (None, {"a.qweight": torch.zeros(4, dtype=torch.int32)}, "bare I32"),
        (None, {"a_blocks": BYTES}, "bare U8"),
        ("mxfp4", {"a_blocks": BYTES}, "lacks a_scales"),
        ("mxfp4", {"a_blocks": BYTES[0]}, r"a_blocks is \[4, 2, 16\]"),
        ("mxfp4", {"a_blocks": BYTES, "a_scales": torch.zeros(1, 4, 2)}, "a_scales is F32"),
        ("mxfp4", {"a_blocks": BYTES, "a_scales": torch.zeros(1, 4, 3, dtype=torch.uint8)}, r"make it \[1, 4, 2\]"),
    ],
)
def test_tensors_that_do_not_fit_the_format_are_refused(tmp_path, method, tensors, message):
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=message):
        SafetensorsWeights(tmp_path, {"quantization_config": method and {"quant_method": method}})


def test_old_buffers_are_neither_quantization_nor_left_over(tmp_path):
    buffers = {"attn.bias": torch.ones(9, 9, dtype=torch.uint8), "mask": torch.ones(9).bool(), "ids": torch.arange(9)}
    save_file(buffers | {"a.weight": torch.ones(2).half()}, tmp_path / "model.safetensors")
    weights = SafetensorsWeights(tmp_path, {})
    assert (weights.dtype, weights.num_values) == (torch.float16, 2)
    weights.take("a.weight", 2)
    weights.finish()


def test_a_missing_shard_is_named(tmp_path):
    save_tiny_llama(tmp_path, shard="100KB")
    (shard := max(tmp_path.glob("*.safetensors"))).unlink()
    with pytest.raises(StartupError, match=f"{shard.name} is missing"):
        SafetensorsWeights(tmp_path, {})
