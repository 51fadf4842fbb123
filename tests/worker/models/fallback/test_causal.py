"""Decoders that run on transformers' modules, against transformers itself."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.masking_utils import create_causal_mask

from tercet.model.fetch import fetch_folder
from tercet.runtime.errors import StartupError
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.kernels.base import Batch
from tercet_worker.kernels.reference import ReferenceKernels
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.loading.weights import SafetensorsWeights
from tercet_worker.models.fallback.causal import TransformersForCausalLM
from tests.support.models import engine_config, forward_logits, open_engine, prose, run, worst_error
from tests.support.other_decoders import FAMILIES, save_tiny

SCORED = SamplingParams(6, logprobs=3, prompt_logprobs=3)


def load_model(folder, overrides=None, dtype=torch.float32, context_len=512, **options):
    config = replace(engine_config(folder, overrides, **options).model, max_model_len=context_len)
    weights = SafetensorsWeights(folder, config.hf_config)
    model = TransformersForCausalLM(config, WeightLoader(weights, ReferenceKernels(torch.device("cpu"), dtype)))
    weights.finish()
    return model


def logits_of(model, token_ids, embeds=None):
    places, bounds = torch.arange(len(token_ids)), torch.tensor([0, len(token_ids)])
    batch = Batch(torch.tensor(token_ids), places, places, bounds, torch.tensor([0, 1]), torch.tensor([0]), embeds)
    return forward_logits(model, batch, block_size=64, num_blocks=1)


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_real_gpt2(kernels):
    folder = fetch_folder("openai-community/gpt2", weights=True)
    prompt = AutoTokenizer.from_pretrained(folder).encode(prose(5))
    with open_engine(folder, kernels=kernels, max_num_batched_tokens=40, num_gpu_blocks_override=32) as engine:
        [answer] = run(engine, Request(0, prompt, SCORED))
    assert worst_error(AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), prompt, answer) < 0.05


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
def test_sequences_share_steps_and_prefixes(tmp_path, family, kernels):
    reference, rng = save_tiny(tmp_path, family), random.Random(0)
    prompts = [rng.choices(range(301), k=length) for length in (100, 1, 37, 70)]
    with open_engine(tmp_path, kernels=kernels, max_num_batched_tokens=48) as engine:
        answers = run(engine, *(Request(n, prompt, SCORED) for n, prompt in enumerate(prompts)))
        [again] = run(engine, Request(9, prompts[0], SamplingParams(6, logprobs=3)))
    assert max(worst_error(reference, *pair) for pair in zip(prompts, answers, strict=True)) < 0.02
    assert again.cached_tokens == 96
    again.prompt_logprobs = answers[0].prompt_logprobs  # asking for these would bypass the cache
    assert worst_error(reference, prompts[0], again) < 0.02


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_with_some_rows_given_as_embeddings(tmp_path, family):
    reference, token_ids = save_tiny(tmp_path, family), list(range(5, 65))
    embeds = reference.get_input_embeddings()(torch.tensor([6, 5]))
    logits = logits_of(load_model(tmp_path), [-2, -1, *token_ids[2:]], embeds)
    assert logits.is_contiguous()
    torch.testing.assert_close(logits, reference(torch.tensor([token_ids])).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_activations(tmp_path, dtype):
    expected = save_tiny(tmp_path, "gpt_oss")(torch.arange(40)[None]).logits[0]
    logits = logits_of(load_model(tmp_path, dtype=dtype), list(range(40)))
    assert logits.dtype == torch.float32
    assert (logits - expected).abs().median() < 0.03


def test_overrides_reach_the_modules(tmp_path):
    save_tiny(tmp_path, "granite")
    plain, halved = (logits_of(load_model(tmp_path, {"logits_scaling": n}), [4, 5]) for n in (1.0, 2.0))
    torch.testing.assert_close(plain, 2 * halved)


OWN_CODE = """
from transformers import GraniteConfig, GraniteForCausalLM

class OwnConfig(GraniteConfig):
    model_type = "own"

class OwnModel(GraniteForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        if config.recurrent:
            self.model.norm.register_forward_hook(lambda module, inputs, output: output + 1e-6 * output.cumsum(1))
"""


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    expected = save_tiny(tmp_path, "granite")(torch.tensor([[4, 5]])).logits[0]
    (tmp_path / "own.py").write_text(OWN_CODE)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    with pytest.raises(StartupError, match="--trust-remote-code"):
        load_model(tmp_path, own)
    model = load_model(tmp_path, own | {"recurrent": False}, trust_remote_code=True)
    torch.testing.assert_close(logits_of(model, [4, 5]), expected)
    with pytest.raises(StartupError, match="recurrent layers"):
        load_model(tmp_path, own | {"recurrent": True}, trust_remote_code=True)


def test_a_mask_that_no_setting_shows_is_followed_or_refused(tmp_path, monkeypatch):
    def mask_with(overlay):
        masked = partial(create_causal_mask, and_mask_function=overlay)
        monkeypatch.setattr("transformers.models.granite.modeling_granite.create_causal_mask", masked)

    reference = save_tiny(tmp_path, "granite")
    mask_with(lambda batch, head, query, key: query - key < 20)
    model = load_model(tmp_path)
    assert {spec.window for spec in model.cache_specs} == {20}
    torch.testing.assert_close(logits_of(model, list(range(60))), reference(torch.arange(60)[None]).logits[0])
    mask_with(lambda batch, head, query, key: query // 100 == key // 100)
    with pytest.raises(StartupError, match="neither causal nor a sliding window"):
        load_model(tmp_path)


def test_queries_that_are_scaled_by_their_place_in_a_step_are_refused(tmp_path):
    settings = {"attention_chunk_size": None, "no_rope_layers": [0, 0], "floor_scale": 64, "moe_layers": []}
    save_tiny(tmp_path, "llama4_text", **settings, intermediate_size_mlp=32, head_dim=16)
    with pytest.raises(StartupError, match="set --max-model-len to 63"):
        load_model(tmp_path)


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64, "factor": 8.0}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 2}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("granite", {"model_type": "unheard_of"}, "does not know it"),
        ("granite", {"model_type": "t5"}, "not a causal language model"),
        ("granite", {"model_type": "bloom"}, "attention interface"),
        ("granite", {"model_type": "mamba"}, "linear_attention layers|attention interface"),
        ("granite", {"model_type": "qwen3_next"}, "linear_attention layers"),
        ("granite", {"model_type": "llama4_text"}, "chunked_attention layers"),
        ("granite", {"model_type": "falcon", "alibi": True}, "ALiBi"),
        ("granite", {"rope_parameters": LONGROPE}, "set --max-model-len to 64"),
        ("granite", {"hidden_size": "wide"}, "cannot read the model's configuration"),
        ("granite", {"intermediate_size": 7}, r"down_proj.weight is \[64, 96\], but config.json makes it \[64, 7\]"),
        ("granite", {"num_hidden_layers": 1}, "no use for model.layers.1"),
        ("granite", {"num_hidden_layers": 3}, "lacks model.layers.2"),
        ("gemma2", {"attn_logit_softcapping": 50.0}, "soft-caps"),
        ("bert", {}, "not causal"),
        ("roberta", {"is_decoder": True}, "does not count positions from zero"),
        ("doge", {}, "biases or masks attention scores itself"),
        *(("granite", {"model_type": hybrid}, "it has .* layers") for hybrid in ("bamba", "falcon_h1", "jamba")),
        ("deepseek_v3", {}, "different head sizes"),
    ],
)
def test_what_cannot_be_right_is_refused_in_one_sentence(tmp_path, family, overrides, message):
    save_tiny(tmp_path, family, **LATENT if family == "deepseek_v3" else {})
    with pytest.raises(StartupError, match=message) as refusal:
        load_model(tmp_path, overrides)
    assert ". " not in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_longrope_is_served_within_its_fixed_range(tmp_path):
    expected = save_tiny(tmp_path, "granite", rope_parameters=dict(LONGROPE))(torch.arange(64)[None]).logits[0]
    torch.testing.assert_close(logits_of(load_model(tmp_path, context_len=64), list(range(64))), expected)


@pytest.mark.parametrize("part", ["gate_proj", "down_proj"])
def test_a_missing_expert_is_refused(tmp_path, part):
    save_tiny(tmp_path, "qwen3_moe")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    del tensors[f"model.layers.1.mlp.experts.2.{part}.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"config\.json"):
        load_model(tmp_path)
