"""Quantized checkpoints, made here and held to weights that are widened by other code."""

import itertools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet.model import checkpoint
from tercet.runtime.errors import StartupError
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.loading.weights import SafetensorsWeights
from tests.support.models import open_engine, run, save_tiny_llama, worst_error
from tests.support.other_decoders import save_tiny

BLOCK = (16, 32)  # neither divides the tiny models' sizes


def compressed(strategy, **changes):
    scheme = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True} | changes
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": scheme}}}


# quantization_config, what the scales are called, and the rows and columns that share one (None: all)
FP8 = {
    "tensor": ({"quant_method": "fp8"}, "_scale", (None, None)),
    "block": ({"quant_method": "fp8", "weight_block_size": BLOCK}, "_scale_inv", BLOCK),
    "compressed-tensor": (compressed("tensor"), "_scale", (None, None)),
    "compressed-channel": (compressed("channel"), "_scale", (1, None)),
    "compressed-block": (compressed("block", block_structure=BLOCK), "_scale", BLOCK),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "_scale", (1, None)),
}


def read(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def write(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def open_weights(folder):
    return SafetensorsWeights(folder, checkpoint.read_config(folder, {}))


def to_fp8(folder, scheme):
    """A quantized copy of the checkpoint, and a plain one that holds the same numbers."""
    settings, suffix, (height, width) = FP8[scheme]
    plain, packed = read(folder), read(folder)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        weight = plain[name].float()
        rows, columns = range(0, len(weight), height or 999), range(0, weight.shape[1], width or 999)
        scales, values = torch.empty(len(rows), len(columns)), torch.empty_like(weight)
        for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
            tile = slice(row, row + rows.step), slice(column, column + columns.step)
            scales[i, j] = weight[tile].abs().max() / 448
            values[tile] = (weight[tile] / scales[i, j]).to(torch.float8_e4m3fn).float()
            plain[name][tile] = values[tile] * scales[i, j]
        packed[name] = values.to(torch.float8_e4m3fn)
        packed[name + suffix] = scales.reshape(()) if scheme == "tensor" else scales
        packed[name.replace(".weight", ".input_scale")] = torch.ones(1)
    packed["model.layers.0.self_attn.k_scale"] = torch.ones(())
    config = checkpoint.read_config(folder, {})
    quantized = write(folder / "quantized", packed, config | {"quantization_config": settings})
    return quantized, write(folder / "plain", plain, config)


def to_mxfp4(folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain, packed = read(folder), read(folder)
    for name in [name for name in plain if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, columns, rows = packed.pop(name).shape
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales)
    config = checkpoint.read_config(folder, {})
    quantized = write(folder / "quantized", packed, config | {"quantization_config": {"quant_method": "mxfp4"}})
    return quantized, write(folder / "plain", plain, config)


def assert_same_weights(quantized, plain, dtype):
    weights, expected, sizes = open_weights(quantized), read(plain), []
    weights.on_read = sizes.append
    for name, tensor in expected.items():
        torch.testing.assert_close(weights.take(name, *tensor.shape), tensor, rtol=0, atol=0)
    assert weights.dtype == dtype
    assert weights.num_values == sum(sizes) == sum(tensor.numel() for tensor in expected.values())
    weights.finish()


def assert_serves(quantized, plain):
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32).requires_grad_(False)
    prompt = list(range(3, 40))
    with open_engine(quantized, kernels="reference") as engine:
        [answer] = run(engine, Request(0, prompt, SamplingParams(5, logprobs=3, prompt_logprobs=3)))
    assert worst_error(reference, prompt, answer) < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", FP8)
def test_fp8_is_widened_exactly(tmp_path, scheme, dtype):
    save_tiny_llama(tmp_path, dtype)
    assert_same_weights(*to_fp8(tmp_path, scheme), dtype)


def test_a_stack_of_fp8_experts_is_widened(tmp_path):
    values, scales = torch.randn(3, 20, 40).to(torch.float8_e4m3fn), torch.rand(3, 2, 2)
    write(tmp_path, {"experts.down_proj": values, "experts.down_proj_scale_inv": scales}, {})
    weights = SafetensorsWeights(tmp_path, {"quantization_config": FP8["block"][0]})
    expected = values.float() * torch.kron(scales, torch.ones(1, *BLOCK))[:, :20, :40]
    assert torch.equal(weights.take("experts.down_proj", 3, 20, 40), expected.bfloat16())


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_fp8_checkpoint_is_served(tmp_path, family):
    save_tiny(tmp_path, family, torch.bfloat16)
    assert_serves(*to_fp8(tmp_path, "block"))


def test_mxfp4_is_widened_as_transformers_does_and_served(tmp_path):
    save_tiny(tmp_path, "gpt_oss", torch.bfloat16)
    folders = to_mxfp4(tmp_path)
    assert_same_weights(*folders, torch.bfloat16)
    assert_serves(*folders)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"quant_method": name}, f"the {name} format") for name in ("awq", "gptq", "bitsandbytes", "modelopt")),
        ({"load_in_8bit": True}, "unnamed"),
        ("fp8", "JSON object"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "FP8 blocks"),
        (compressed("channel", type="int"), "int8 by channel"),
        (compressed("tensor_group", num_bits=4), "float4"),
        (compressed("group"), "float8 by group"),
        (compressed("tensor") | {"transform_config": {"config_groups": {}}}, "rotated"),
        (compressed("tensor") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
    ],
)
def test_other_quantizations_are_refused(tmp_path, settings, message):
    with pytest.raises(StartupError, match=message):
        SafetensorsWeights(tmp_path, {"quantization_config": settings})


EIGHT_BITS = torch.zeros(4, 4).to(torch.float8_e4m3fn)
BYTES = torch.zeros(1, 4, 2, 16, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("method", "tensors", "message"),
    [
        (None, {"a.weight": EIGHT_BITS}, "bare F8_E4M3"),
        (None, {"a.qweight": torch.zeros(4, dtype=torch.int32)}, "bare I32"),
        (None, {"a_blocks": BYTES}, "bare U8"),
        ("fp8", {"a.weight": EIGHT_BITS}, "lacks a.weight_scale"),
        ("fp8", {"a.weight": EIGHT_BITS, "a.weight_scale": torch.ones(2, 2)}, r"scales of \[2, 2\] do not fit"),
        ("fp8", {"a.weight": EIGHT_BITS, "a.weight_scale": BYTES}, "U8 scales"),
        ("mxfp4", {"a_blocks": BYTES}, "lacks a_scales"),
        ("mxfp4", {"a_blocks": BYTES, "a_scales": torch.zeros(1, 4, 2)}, "MXFP4 with F32 scales"),
        ("mxfp4", {"a_blocks": BYTES, "a_scales": torch.zeros(1, 4, 3, dtype=torch.uint8)}, "do not fit"),
    ],
)
def test_tensors_that_do_not_fit_the_format_are_refused(tmp_path, method, tensors, message):
    write(tmp_path, tensors, {"vocab_size": 1, "quantization_config": method and {"quant_method": method}})
    with pytest.raises(StartupError, match=message):
        (weights := open_weights(tmp_path)).read(weights.names[0])


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model-q4.gguf").touch()
    with pytest.raises(StartupError, match="GGUF"):
        SafetensorsWeights(tmp_path, {})


def test_old_buffers_are_neither_quantization_nor_left_over(tmp_path):
    buffers = {"attn.bias": torch.ones(9, 9, dtype=torch.uint8), "mask": torch.ones(9).bool(), "ids": torch.arange(9)}
    weights = SafetensorsWeights(write(tmp_path, buffers | {"a.weight": torch.ones(2).half()}, {}), {})
    assert (weights.dtype, weights.num_values) == (torch.float16, 2)
    weights.take("a.weight", 2)
    weights.finish()


def test_a_missing_shard_is_named(tmp_path):
    save_tiny_llama(tmp_path, shard="100KB")
    (shard := max(tmp_path.glob("*.safetensors"))).unlink()
    with pytest.raises(StartupError, match=f"{shard.name} is missing"):
        open_weights(tmp_path)
