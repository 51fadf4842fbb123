"""What only the hybrid families have. `test_families.py` has the checks that all families share."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import normalize

from tercet.runtime.errors import StartupError
from tercet_worker.distributed.group import ParallelGroup
from tercet_worker.models import registry
from tests.support.families_hybrid import FAMILIES
from tests.support.models import build_model
from tests.support.pooling_models import assert_match, open_pooler, pool, prompts
from tests.support.quantized import compressed_tensors
from tests.support.quantized.checks import PROMPT, logprob_error, rank_errors
from tests.support.quantized.files import load_source, read_tensors
from tests.worker.models.test_families import TOLERANCE, logits_of


def error(folder, reference):
    return (logits_of(build_model(folder), PROMPT) - reference(torch.tensor([PROMPT])).logits[0]).abs().max()


def edit_config(folder, without=(), **changes):
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps({key: value for key, value in config.items() if key not in without} | changes))


@pytest.mark.parametrize(
    ("name", "without", "older"),
    [
        ("qwen3_next", ["layer_types"], {"full_attention_interval": 2}),
        ("granitemoehybrid", [], {"layer_types": ["mamba", "attention", "mamba"], "mamba_d_head": "auto"}),
        ("granitemoehybrid", [], {"time_step_limit": [1.4, math.inf]}),
        ("lfm2", ["layer_types", "intermediate_size"], {"block_ff_dim": 160, "tie_embedding": True}),
        ("lfm2", [], {"intermediate_size": 128, "block_auto_adjust_ff_dim": False, "rms_norm_eps": 0.1}),
        ("nemotron_h", [], {"layers_block_type": ["mamba", "moe", "attention", "mlp", "mamba"]}),
        (
            "nemotron_h",
            ["layers_block_type", "n_groups"],
            {
                "hybrid_override_pattern": "ME*-M",
                "mamba_n_groups": 4,
                "mamba_dt_limit": [0.0, 1.0],
                "rms_norm_eps": 0.1,
            },
        ),
    ],
)
def test_the_keys_of_published_configs_mean_what_they_do_to_transformers(tmp_path, name, without, older):
    FAMILIES[name](tmp_path)
    edit_config(tmp_path, without, **older)
    assert error(tmp_path, load_source(tmp_path, torch.float32)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_5_text", {"linear_conv_kernel_dim": 2, "linear_key_head_dim": 10, "linear_value_head_dim": 7}),
        ("qwen3_next", {"num_experts": 0, "layer_types": ["linear_attention"] * 3, "use_cache": False}),
        ("granitemoehybrid", {"mamba_conv_bias": False, "mamba_n_groups": 2, "mamba_d_conv": 3}),
        ("nemotron_h", {"use_bias": True, "use_conv_bias": False, "tie_word_embeddings": True}),
    ],
)
def test_rarer_settings_match_transformers_on_the_cpu(tmp_path, name, settings):
    assert logprob_error(tmp_path, FAMILIES[name](tmp_path, **settings)) < 0.01


@pytest.mark.parametrize("embeddings", ["backbone.embeddings", "backbone.embedding", "model.embeddings"])
def test_nemotron_loads_under_each_of_its_tensor_names(tmp_path, embeddings):
    reference, body = FAMILIES["nemotron_h"](tmp_path), embeddings.split(".")[0]
    tensors = {"mtp.layers.0.norm.weight": torch.ones(3)}
    for name, tensor in read_tensors(tmp_path).items():
        tensors[f"{embeddings}.weight" if "embedding" in name else name.replace("backbone", body)] = tensor
    save_file(tensors, tmp_path / "model.safetensors")
    assert error(tmp_path, reference) < TOLERANCE


@pytest.mark.parametrize(("name", "pooling"), [("lfm2", "MEAN"), ("nemotron_h", "LAST"), ("qwen3_5_text", "MEAN")])
def test_a_body_without_a_head_embeds(tmp_path, name, pooling):
    body, inputs = FAMILIES[name](tmp_path / "whole").model, prompts(40, 1, 9)
    body.save_pretrained(tmp_path)
    states = [body(torch.tensor([ids])).last_hidden_state[0] for ids in inputs]
    expected = [normalize(rows.mean(0) if pooling == "MEAN" else rows[-1], dim=0) for rows in states]
    with open_pooler(tmp_path, convert="embed", pooler_config={"pooling_type": pooling}) as loaded:
        assert_match(pool(loaded, inputs * 2), expected * 2, tolerance=0.001)


@pytest.mark.parametrize(
    ("name", "preset", "plain"),
    [
        ("qwen3_5_text", "W4A16", "re:.*in_proj_[ab]$"),
        ("qwen3_next", "FP8_BLOCK", "re:.*in_proj_ba$"),
        ("granitemoehybrid_dense", "W8A16", "re:.*self_attn.*"),
    ],
)
def test_a_quantized_checkpoint_may_leave_some_projections_plain(tmp_path, name, preset, plain):
    whole_blocks = {"num_experts": 0, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    FAMILIES[name](source := tmp_path / "source", **whole_blocks if name == "qwen3_next" else {})
    settings = {preset: ["Linear"], "ignore": ["lm_head", "re:.*mlp.*", plain]}
    decoded = compressed_tensors.write(source, tmp_path, settings)
    assert any("in_proj" in module for module in decoded)
    reference = load_source(source, torch.bfloat16).float()
    assert not reference.load_state_dict(decoded, strict=False).unexpected_keys
    assert rank_errors(tmp_path, reference)[0] < 0.003  # transformers has rounded its rotary frequencies too
    assert logprob_error(tmp_path, reference) < 0.25  # the cpu kernels round activations to 8 bits


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"},
        {"model_type": "qwen3_next", "attn_output_gate": False},
        {"model_type": "qwen3_next", "layer_types": ["sliding_attention"]},
        {"model_type": "granitemoehybrid", "hidden_act": "gelu"},
        {"model_type": "nemotron_h", "mlp_hidden_act": "silu"},
        {"model_type": "nemotron_h", "sliding_window": 64},
        {"model_type": "nemotron_h", "hybrid_override_pattern": "MG"},
    ],
)
def test_what_the_layers_lack_is_not_native(config):
    assert registry.native_decoder({"model_type": config["model_type"]})
    assert registry.native_decoder(config) is None


@pytest.mark.parametrize(
    ("overrides", "ranks", "message"),
    [
        ({"mamba_d_conv": 5}, 1, "5 tokens wide"),
        ({"mamba_n_groups": 3}, 1, "8 heads of size 32 and 3 key heads or groups"),
        ({"mamba_d_state": "16"}, 1, "of size '16'"),
        ({"time_step_limit": [1, 0]}, 1, "time_step_limit"),
        ({"time_step_limit": 0.1}, 1, "time_step_limit"),
        ({"layer_types": ["mamba"]}, 1, "3 layers, and types for 1"),
        ({"layer_types": [0, 1, 0]}, 1, "a list of names"),
        ({}, 3, "one of: 1, 2, 4"),
    ],
)
def test_a_slip_in_the_configuration_stops_start_up(granite, overrides, ranks, message):
    with pytest.raises(StartupError, match=message):
        build_model(granite, overrides, group=ParallelGroup(0, ranks))


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    FAMILIES["granitemoehybrid"](folder := tmp_path_factory.mktemp("granite"))
    return folder
