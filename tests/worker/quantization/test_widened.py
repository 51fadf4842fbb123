"""Quantized weights that no kernel takes: those of models that run through transformers, and of vision towers."""

import pytest
import torch
from safetensors.torch import save_file

from tercet_worker.loading.weights import SafetensorsWeights
from tests.support.models import build_model
from tests.support.other_decoders import save_tiny
from tests.support.quantized import checks, transformers_fp8
from tests.support.quantized.experts import write_mxfp4
from tests.support.quantized.files import editing, load_source
from tests.worker.models.multimodal.test_idefics3 import saved  # noqa: F401


def assert_served_widened(folder, source, decoded, caplog):
    with editing(source) as (tensors, _):
        tensors |= {name: weight.bfloat16() for name, weight in decoded.items()}
    assert checks.logprob_error(folder, load_source(source, torch.float32), kernels="reference") < 1e-3
    assert f"Widened {len(decoded)} quantized tensors" in caplog.text


def test_fp8_experts_are_served(tmp_path, caplog):
    save_tiny(source := tmp_path / "source", "qwen2_moe", torch.bfloat16)
    decoded = transformers_fp8.write(source, tmp_path / "fp8", {"weight_block_size": (2, 4)})
    assert_served_widened(tmp_path / "fp8", source, decoded, caplog)


def test_a_vision_tower_is_widened_and_its_language_model_is_not(saved, tmp_path, caplog):  # noqa: F811
    decoded = transformers_fp8.write(saved("idefics3")[0], tmp_path / "fp8", {"weight_block_size": None})
    model = build_model(tmp_path / "fp8")
    assert f"Widened {sum('vision' in name for name in decoded)} quantized tensors" in caplog.text
    [expected] = (weight for name, weight in decoded.items() if name.endswith("0.self_attn.out_proj.weight"))
    assert torch.equal(
        model.media.encoders["image"].stack.layers[0].output[0].matrix.weight, expected.bfloat16().float()
    )
    assert model.layers[0].mixer.o_proj.matrix.nbytes < 1.1 * 64 * 64


def test_mxfp4_experts_are_served(tmp_path, caplog):
    save_tiny(source := tmp_path / "source", "gpt_oss", torch.bfloat16, attn_logit_softcapping=1.0)  # so not native
    assert_served_widened(tmp_path / "mxfp4", source, write_mxfp4(source, tmp_path / "mxfp4"), caplog)


@pytest.mark.parametrize(
    ("settings", "shape", "block"),
    [
        ({"quant_method": "fp8", "weight_block_size": [16, 32]}, (3, 2, 2), (16, 32)),
        ({"quant_method": "fp8"}, (3,), (20, 40)),
        ({"quant_method": "fbgemm_fp8"}, (3, 20, 1), (1, 40)),
    ],
)
def test_a_stack_of_fp8_experts_in_blocks_that_may_not_divide_it(tmp_path, settings, shape, block):
    values, scales = torch.randn(3, 20, 40).to(torch.float8_e4m3fn), torch.rand(shape)
    save_file({"experts.down_proj": values, "experts.down_proj_scale": scales}, tmp_path / "model.safetensors")
    weights = SafetensorsWeights(tmp_path, {"quantization_config": settings})
    factors = torch.kron(scales.view(3, -(-20 // block[0]), -1), torch.ones(1, *block))[:, :20, :40]
    assert torch.equal(weights.take("experts.down_proj", 3, 20, 40), (values.float() * factors).bfloat16())
