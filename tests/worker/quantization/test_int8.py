"""`--quantization int8`, held to transformers with weights that are rounded here."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from threading import Barrier

import pytest
import torch
from torch import nn

from tercet.cli import main
from tercet.runtime.errors import StartupError
from tercet_worker.config import LoraWeights
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.kv_cache.tensors import bytes_per_block
from tercet_worker.loading.loader import load
from tests.support import other_decoders, pooling_models
from tests.support.families import FAMILIES
from tests.support.models import (
    build_model,
    engine_config,
    open_engine,
    prose,
    run,
    save_tiny_llama,
    worst_error,
)
from tests.worker.models.test_families import PROMPT, ThreadGroup, logits_of

CPU = torch.device("cpu")
SCORED = SamplingParams(6, logprobs=3, prompt_logprobs=3)


def rounded(model, kinds=(nn.Linear, nn.Embedding)):
    model = deepcopy(model)
    for weight in {module.weight for module in model.modules() if isinstance(module, kinds)}:
        step = (weight.abs().amax(1, keepdim=True) * (1 / 127)).clamp(min=1e-30)
        weight.data = (weight / step).round() * step
    return model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_tiny_llama(folder, torch.bfloat16, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)


@pytest.mark.parametrize("name", ["llama", "qwen2", "phi3", "gemma3_text"])
def test_a_family_matches_transformers_on_rounded_weights(tmp_path, name):
    reference = FAMILIES[name](tmp_path)
    for kernels, tolerance in (("reference", 1e-4), ("cpu", 0.01)):
        with open_engine(tmp_path, kernels=kernels, quantization="int8", max_num_batched_tokens=29) as engine:
            [answer] = run(engine, Request(0, PROMPT, SCORED))
        assert worst_error(rounded(reference), PROMPT, answer) < tolerance < worst_error(reference, PROMPT, answer)


def test_answers_have_the_same_bits_alone_and_in_a_crowd(tiny):
    sampling = SamplingParams(12, temperature=1.0, logprobs=2, prompt_logprobs=0)
    requests = [Request(n, PROMPT[n : 2 + 4 * n], sampling, seed=n) for n in range(14)]
    with open_engine(tiny[0], quantization="int8", num_threads=1, max_num_batched_tokens=1, max_num_seqs=1) as engine:
        alone = run(engine, *requests)
    for rows in (5, 64):
        with open_engine(tiny[0], quantization="int8", num_threads=3, max_num_batched_tokens=rows) as engine:
            assert run(engine, *requests) == alone


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_an_adapter_adds_to_the_rounded_weights(tiny, kernels):
    base, modules = rounded(tiny[1]), {}
    merged = deepcopy(base)
    for name, module in merged.model.named_modules():
        if isinstance(module, nn.Linear):
            down, up = (
                (0.1 * torch.randn(size)).half().float() for size in ((4, module.in_features), (module.out_features, 4))
            )
            module.weight += up @ down
            modules[name] = down.numpy(), up.numpy()
    with open_engine(tiny[0], kernels=kernels, quantization="int8", enable_lora=True) as engine:
        adapted, plain = run(
            engine, Request(0, PROMPT, SCORED, adapter=LoraWeights("a", modules)), Request(1, PROMPT, SCORED)
        )
    assert worst_error(merged, PROMPT, adapted) < 0.01
    assert worst_error(base, PROMPT, plain) < 0.01


def test_ranks_hold_the_weights_of_one(tiny):
    folder, parts, barrier = tiny[0], [None] * 2, Barrier(2, timeout=30)
    models = [build_model(folder, group=ThreadGroup(rank, 2, parts, barrier), quantization="int8") for rank in range(2)]
    expected = rounded(tiny[1])(torch.tensor([PROMPT])).logits[0]
    with ThreadPoolExecutor(2) as threads:
        for logits in threads.map(logits_of, models):
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "kinds"), [("bert", nn.Linear), ("llama", (nn.Linear, nn.Embedding))])
def test_pooling_models_are_rounded_too(tmp_path, family, kinds):
    reference, [prompt] = rounded(pooling_models.save_tiny(tmp_path, family), kinds), pooling_models.prompts(30)
    settings = {"convert": "embed", "pooler_config": {"pooling_type": "LAST"}, "kernels": "reference"}
    with pooling_models.open_pooler(tmp_path, quantization="int8", **settings) as loaded:
        [vector] = pooling_models.pool(loaded, [prompt])
    expected = reference(torch.tensor([prompt])).last_hidden_state[0, -1]
    pooling_models.assert_match([vector / vector.norm()], [expected / expected.norm()], 1e-4)


def test_the_cache_gets_the_bytes_saved_and_the_fingerprint_changes(tmp_path, monkeypatch):
    model = save_tiny_llama(tmp_path, torch.bfloat16, vocab_size=40_000, tie_word_embeddings=True)
    values = sum(weight.numel() for weight in model.parameters())

    def start(memory, **options):
        monkeypatch.setattr("tercet.runtime.resources.memory_bytes", lambda: memory)
        loaded = load(engine_config(tmp_path, kernels="cpu", gpu_memory_utilization=1, **options))
        loaded.engine.model.kernels.close()
        block_bytes = bytes_per_block(loaded.engine.model.kernels, loaded.engine.model.cache_specs, 32)
        return (
            loaded.weights_fingerprint,
            memory - 2 * loaded.engine.scheduler.kv_cache_manager.block_pool.num_blocks * block_bytes,
        )

    threads = torch.get_num_threads()
    (stored, stored_bytes), (small, small_bytes) = start(3 * values), start(3 * values, quantization="int8")
    assert stored != small == start(3 * values // 2, quantization="int8")[0]
    assert stored_bytes == pytest.approx(2 * values, rel=0.01)
    assert values + 4 * 40_000 < small_bytes < 1.1 * values
    with pytest.raises(StartupError, match="The weights need"):
        start(3 * values // 2)
    torch.set_num_threads(threads)


def test_a_model_that_runs_through_transformers_is_refused(tmp_path):
    other_decoders.save_tiny(tmp_path, "gpt2")
    with pytest.raises(StartupError, match="--quantization needs one of the native"):
        load(engine_config(tmp_path, quantization="int8"))


def test_the_short_flag_takes_int8_alone():
    assert main.parse(["serve", "org/model", "-q", "int8"])[1].quantization == "int8"
    with pytest.raises(StartupError, match="--quantization is refused: only int8"):
        main.parse(["serve", "org/model", "-q", "fp8"])


def test_a_real_model_keeps_its_probabilities(chat_folder, hf_tokenizer):
    request, scores = Request(0, hf_tokenizer.encode(prose(12)), SamplingParams(1, prompt_logprobs=0)), []
    for quantization in (None, "int8"):
        with open_engine(chat_folder, quantization=quantization) as engine:
            scores.append(torch.tensor([place.logprobs[0] for place in run(engine, request)[0].prompt_logprobs]))
    assert 0 < (scores[1] - scores[0]).abs().mean() < 0.1
