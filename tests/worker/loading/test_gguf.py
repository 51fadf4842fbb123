"""Models from GGUF files, against transformers on the weights that the `gguf` package reads from them."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import cache

import gguf
import numpy as np
import pytest
import torch

from tercet.model.fetch import fetch_folder
from tercet.model.gguf.file import QUANTIZED_TYPES
from tercet.runtime.engine_args import SpeculativeConfig
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.loading.loader import load
from tercet_worker.lora.base_weights import BaseWeights
from tercet_worker.lora.errors import BadAdapter
from tercet_worker.lora.peft_format import BaseModelInfo
from tercet_worker.quantization.gguf import read_blocks
from tests.support.adapters import read, save_adapter
from tests.support.families import FAMILIES
from tests.support.gguf_files import describe, load_dequantized, quantize, write
from tests.support.models import build_model, engine_config, open_engine, run, worst_error
from tests.support.ranks import thread_groups
from tests.worker.models.test_families import PROMPT, logits_of

SCORED = SamplingParams(max_tokens=4, temperature=0, logprobs=5, prompt_logprobs=5)
EXACT = {"kernels": "reference", "dtype": "float32"}
CHANGES = {
    **{name: {} for name in ("llama", "llama_yarn", "mistral", "phi3")},
    **{name: {"use_sliding_window": False} for name in ("qwen2", "qwen3")},
    "gemma3_text": {"query_pre_attn_scalar": 64},
}
"""Each family, without what GGUF has no key for."""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A family's file, and transformers' model."""

    @cache
    def save(name):
        model = FAMILIES[name](folder := tmp_path_factory.mktemp(name), **CHANGES[name])
        return write(folder / "model.gguf", *describe(model)), model

    return save


def folder_of(path):
    return fetch_folder(str(path), download_dir=path.parent)


def room_of(folder):
    config = engine_config(folder, kernels="reference", enable_lora=True, num_gpu_blocks_override=16)
    return BaseModelInfo(load(config).adaptable, 16, BaseWeights.of(config.model))


def dequantized(model, path):
    types = load_dequantized(copy := deepcopy(model), path)
    return copy, types


def answer_of(path, adapter=None, **options):
    with open_engine(folder_of(path), enable_lora=bool(adapter), **options) as engine:
        [answer] = run(engine, Request(0, PROMPT, SCORED, adapter=adapter))
    return answer


@pytest.mark.parametrize("name", QUANTIZED_TYPES)
def test_any_blocks_have_the_values_that_the_package_gives(name):
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(255, size=(8 * 1001, size), dtype=np.uint8)  # MXFP4's 255 is NaN
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, kind).reshape(1001, 8 * values)
    weight = read_blocks(name, blocks, 1001)
    assert weight.codes.max() == 2**weight.bits - 1
    assert np.isfinite(expected).mean() > 0.9
    np.testing.assert_array_equal(weight.dequantize(), expected)


@pytest.mark.parametrize("name", CHANGES)
def test_a_family_matches_transformers(saved, name):
    path, model = saved(name)
    assert worst_error(model, PROMPT, answer_of(path, **EXACT)) < 1e-4


@pytest.mark.parametrize("kind", ["F16", "BF16", "MXFP4"])
def test_a_split_file_matches_transformers(saved, tmp_path, kind):
    _, model = saved("llama_yarn")
    reference, _ = dequantized(model, write(tmp_path / "whole.gguf", *describe(model), kind))
    first = write(tmp_path / "split.gguf", *describe(model), kind, split_max_tensors=9, small_first_shard=True)
    assert worst_error(reference, PROMPT, answer_of(first, **EXACT)) < 1e-4


@pytest.mark.parametrize(
    ("name", "kind", "types"),
    [
        ("llama", "Q4_K_M", {"Q4_K", "Q6_K", "Q5_0"}),
        ("mistral", "Q2_K", {"Q2_K", "Q3_K"}),
        ("qwen2", "Q5_K_S", {"Q5_K", "Q5_1"}),
        ("phi3", "IQ4_XS", {"IQ4_XS", "IQ4_NL"}),
        ("qwen3", "Q4_1", {"Q4_1"}),
        ("gemma3_text", "Q4_0", {"Q4_0", "Q8_0"}),
    ],
)
def test_what_llama_cpp_quantizes_matches_transformers(saved, name, kind, types):
    path, model = saved(name)
    reference, found = dequantized(model, path := quantize(path, kind))
    assert types <= found
    exact, on_cpu = answer_of(path, **EXACT), answer_of(path)
    assert worst_error(reference, PROMPT, exact) < 1e-4
    assert worst_error(reference, PROMPT, on_cpu) < 0.1 < worst_error(model, PROMPT, on_cpu)


def test_an_adapter_on_queries_and_keys_matches_peft(saved, tmp_path):
    path, model = saved("llama")
    reference, _ = dequantized(model, path := quantize(path, "Q4_0"))
    adapted = save_adapter(reference, tmp_path, 0, target_modules=["q_proj", "k_proj"])
    answer = answer_of(path, read(tmp_path, room_of(folder_of(path))), **EXACT)
    assert worst_error(adapted, PROMPT, answer) < 1e-3
    assert worst_error(reference, PROMPT, answer) > 0.1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "copies"), [("llama_yarn", {"bias": "all"}), ("gemma3_text", {"modules_to_save": ["input_layernorm"]})]
)
def test_an_adapters_copies_are_compared_with_what_the_converter_changed(saved, tmp_path, name, copies):
    path, model = saved(name)
    room, adapted = room_of(folder_of(path)), save_adapter(deepcopy(model), tmp_path, 0, **copies)
    assert read(tmp_path, room).modules
    for parameter_name, parameter in adapted.named_parameters():
        parameter += 0.01 * ("bias" in parameter_name or "norm" in parameter_name)
    adapted.save_pretrained(tmp_path)
    with pytest.raises(BadAdapter, match="changes the model's own"):
        read(tmp_path, room)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapters_copy_of_a_quantized_table_is_refused(saved, tmp_path):
    path, model = saved("mistral")
    save_adapter(deepcopy(model), tmp_path, 0, modules_to_save=["lm_head"])
    with pytest.raises(BadAdapter, match=r"lm_head\.weight, which cannot be compared"):
        read(tmp_path, room_of(folder_of(quantize(path, "Q8_0"))))


def test_two_ranks_match_transformers(saved):
    path, model = saved("llama")
    reference, _ = dequantized(model, path := quantize(path, "Q4_K_M"))
    ranks = [build_model(folder_of(path), group=group) for group in thread_groups(2)]
    with ThreadPoolExecutor(2) as threads:
        for logits in threads.map(logits_of, ranks):
            torch.testing.assert_close(logits, reference(torch.tensor([PROMPT])).logits[0], atol=1e-4, rtol=0)


def test_a_quantized_draft_guesses_well_and_changes_no_bit(saved, monkeypatch):
    monkeypatch.setattr("tercet_worker.engine.speculation.planner._SAFETY_FACTOR", 0.01)
    path, _ = saved("llama")
    target, draft = folder_of(quantize(path, "Q8_0")), folder_of(quantize(path, "Q6_K"))
    request = Request(0, PROMPT, SamplingParams(max_tokens=24, temperature=0, logprobs=2))
    with open_engine(target, speculation=SpeculativeConfig("none")) as engine:
        plain = run(engine, request)
    with open_engine(target, speculation=SpeculativeConfig("draft_model", 4), draft_folder=draft) as engine:
        assert run(engine, request) == plain
        assert engine.scheduler.stats.accepted_tokens > 8
