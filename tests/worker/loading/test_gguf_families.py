"""GGUF files of the families with experts, recurrent states or latents, and of the newer dense ones."""

import math
import re
from functools import cache

import gguf
import pytest
import torch

from tercet.model.fetch import fetch_folder
from tercet.runtime.errors import StartupError
from tercet_worker.loading.gguf import open_weights
from tests.support.families import FAMILIES
from tests.support.gguf_families import describe
from tests.support.gguf_files import stored_type, write
from tests.support.models import build_model
from tests.support.ranks import on_ranks
from tests.support.tiny import rope
from tests.worker.models.test_families import PROMPT, logits_of

_YARN = rope("yarn", factor=8.0, original_max_position_embeddings=64, mscale=1.3, mscale_all_dim=1.3)
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
CHANGES = {
    **{name: {} for name in ("granite", "granitemoe", "granitemoehybrid", "ministral3", "olmo3", "gemma4_text")},
    **{name: {} for name in ("glm4_moe", "minimax_m2", "qwen3_5_moe_text", "nemotron_h_latent", "glm_moe_dsa")},
    "gemma4_text/experts": _GEMMA4_EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "smollm3": {"use_sliding_window": False, "sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen3_moe": {"mlp_only_layers": []},
    "gpt_oss": {"swiglu_limit": 7.0},
    "qwen3_5_text": {"linear_value_head_dim": 16},  # half of a block
    "qwen3_next": {"mlp_only_layers": [], "norm_topk_prob": True},
    "lfm2": {"conv_bias": False},
    "granitemoehybrid_dense": {"position_embedding_type": "nope", "time_step_limit": (0.0, math.inf)},
    "nemotron_h": {"hybrid_override_pattern": "M-*-"},
    "deepseek_v3": {"rope_parameters": _YARN},
    "glm4_moe_lite": {"rope_interleave": True, "mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v32": {"rope_parameters": _YARN},
}
"""Each family, without what GGUF has no key for."""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A family's metadata and tensors, and transformers' model."""

    @cache
    def save(name):
        folder = tmp_path_factory.mktemp("family")
        model = FAMILIES[name.partition("/")[0]](folder, **CHANGES[name])
        return *describe(folder, model.config), model

    return save


def folder_of(path, metadata, tensors, kind="F32"):
    return fetch_folder(str(write(path / f"{kind}.gguf", metadata, tensors, kind)), download_dir=path)


def assert_matches(folder, model):
    expected = model(torch.tensor([PROMPT])).logits[0]
    torch.testing.assert_close(logits_of(build_model(folder)), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", CHANGES)
def test_a_family_matches_transformers(saved, tmp_path, name):
    metadata, tensors, model = saved(name)
    assert_matches(folder_of(tmp_path, metadata, tensors), model)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("gpt_oss", "MXFP4"), ("qwen3_5_text", "Q8_0"), ("qwen3_5_moe_text", "Q4_1"), ("deepseek_v3", "Q4_0")],
)
def test_quantized_tensors_stay_so_and_on_two_ranks_have_the_packages_values(saved, tmp_path, name, kind):
    metadata, tensors, _ = saved(name)
    types = {key: stored_type(key, values, kind) for key, values in tensors.items()}
    decoded = {key: gguf.dequantize(gguf.quantize(tensors[key].numpy(), own), own) for key, own in types.items()}
    expected = logits_of(build_model(folder_of(tmp_path, metadata, decoded)))
    folder = folder_of(tmp_path, metadata, tensors, kind)
    for logits in on_ranks(2, lambda group: build_model(folder, group=group), logits_of):
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
    widened = [key for key, own in types.items() if own.name == "F32" or re.search("attn_[kv]_b", key)]
    assert open_weights(folder).num_quantized == sum(tensors[key].numel() for key in tensors.keys() - widened)


@pytest.mark.parametrize(
    ("name", "fusions"),
    [
        ("granite", {"attn_qkv": ("attn_q", "attn_k", "attn_v")}),
        ("qwen3_5_text", {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}),
        ("qwen3_moe", {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}),
    ],
)
def test_tensors_may_be_fused(saved, tmp_path, name, fusions):
    metadata, tensors, model = saved(name)
    tensors = dict(tensors)
    for fused, parts in fusions.items():
        for key in [key for key in tensors if f".{parts[0]}." in key]:
            joined = [tensors.pop(key.replace(parts[0], part)) for part in parts]
            tensors[key.replace(parts[0], fused)] = torch.cat(joined, dim=int(joined[0].ndim == 3))
    assert all(any(fused in key for key in tensors) for fused in fusions)
    assert_matches(folder_of(tmp_path, metadata, tensors), model)


def test_an_older_file_has_kv_b_whole(saved, tmp_path):
    metadata, tensors, model = saved("deepseek_v3")
    metadata, tensors = dict(metadata), {key: each for key, each in tensors.items() if not re.search("_[kv]_b", key)}
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        metadata[key] = metadata.pop(f"{key}_mla")
    metadata["deepseek2.attention.head_count_kv"] = model.config.num_attention_heads
    for index, layer in enumerate(model.model.layers):
        tensors[f"blk.{index}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight
    assert_matches(folder_of(tmp_path, metadata, tensors), model)


def test_an_older_file_has_qwen3_nexts_projection_whole(saved, tmp_path):
    metadata, tensors, model = saved("qwen3_next")
    tensors = {key: each for key, each in tensors.items() if not re.search("attn_qkv|attn_gate", key)}
    for index in (0, 2):
        tensors[f"blk.{index}.ssm_in.weight"] = model.model.layers[index].linear_attn.in_proj_qkvz.weight
    assert_matches(folder_of(tmp_path, metadata, tensors), model)


def test_blocks_that_predict_further_tokens_are_not_read(saved, tmp_path):
    metadata, tensors, model = saved("glm4_moe")
    metadata = metadata | {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    assert_matches(folder_of(tmp_path, metadata, tensors | {"blk.2.nextn.enorm.weight": torch.ones(256)}), model)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("glm4_moe", "expert_gating_func", 1),
        ("glm4_moe", "nextn_predict_layers", 2),
        ("qwen3_moe", "expert_used_count", 99),
        ("qwen3_moe", "expert_weights_scale", 2.0),
        ("deepseek_v3", "attention.temperature_scale", 0.1),
        ("deepseek_v3", "attention.key_length_mla", 16),
        ("qwen3_5_text", "ssm.time_step_rank", 3),
        ("qwen3_5_text", "attention.recurrent_layers", [True]),
        ("lfm2", "attention.head_count_kv", [1, 2, 0]),
        ("lfm2", "attention.sliding_window", 8),
        ("nemotron_h_latent", "expert_used_count", [2, 2, 1]),
        ("gemma4_text", "feed_forward_length", [160, 320, 160, 320, 320]),
    ],
)
def test_a_key_that_would_change_the_answer_is_refused_by_name(saved, tmp_path, name, key, value):
    metadata, tensors, _ = saved(name)
    key = f"{metadata['general.architecture']}.{key}"
    with pytest.raises(StartupError, match=f"sets '{key}'"):
        folder_of(tmp_path, metadata | {key: value}, tensors)


@pytest.mark.parametrize(
    ("name", "tensor", "values", "said"),
    [
        ("deepseek_v3", "blk.1.exp_probs_b.bias", None, "DeepSeek V2"),
        ("mixtral", "blk.1.ffn_up_exps.weight", torch.ones(5, 96, 256), r"ffn_up_exps.weight as \[5, 96, 256\]"),
        ("qwen3_5_text", "blk.0.ssm_a", torch.ones(4), "blk.0.ssm_a has rates"),
        ("gemma4_text", "rope_freqs.weight", torch.full([32], 2.0), "factors in rope_freqs.weight"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(saved, tmp_path, name, tensor, values, said):
    metadata, tensors, _ = saved(name)
    with pytest.raises(StartupError, match=said):
        build_model(folder_of(tmp_path, metadata, tensors | {tensor: values}))
