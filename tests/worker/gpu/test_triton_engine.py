"""The whole engine on the Triton kernels: on the card if there is one, else under the interpreter."""

import logging
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tercet.runtime.errors import StartupError
from tercet_worker.distributed.group import SINGLE_RANK, ParallelGroup
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.kernels import self_check
from tercet_worker.kernels.base import CacheShape
from tercet_worker.kernels.reference import ReferenceKernels
from tercet_worker.kernels.triton.backend import TritonKernels
from tercet_worker.kv_cache.manager import KVCacheManager
from tercet_worker.loading import backends
from tests.support.families import FAMILIES
from tests.support.models import (
    DEVICE,
    needs_gpu,
    open_engine,
    run,
    save_tiny_llama,
    weightless_config,
)
from tests.support.stepwise import worst_stepwise_error

SHAPE = {
    "hidden_size": 128,
    "head_dim": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 192,
}


def requests(count, tokens):
    # Few candidates: among many, two at a filter's edge are often closer than 16 bits can tell apart.
    sampled = SamplingParams(tokens, temperature=0.2, top_k=4, top_p=0.9, repetition_penalty=1.2, logprobs=2)
    samplings = [
        SamplingParams(tokens, logprobs=2),
        sampled,
        replace(sampled, top_k=0, max_tokens=tokens - 2, logit_bias={5: 1.0}),
    ]
    return [
        Request(n, [(7 * n + i) % 301 for i in range(3 + 31 * n % 90)], samplings[n % 3], seed=n) for n in range(count)
    ]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    save_tiny_llama(folder := tmp_path_factory.mktemp("tiny"), torch.float16, **SHAPE)
    return folder


@pytest.mark.parametrize("quantization", [None, *(pytest.param(name, marks=needs_gpu) for name in ("int8", "int4"))])
def test_the_engine_gives_the_tokens_of_the_reference(tiny, quantization):
    options = {"max_num_batched_tokens": 48, "max_num_seqs": 4, "quantization": quantization}
    with open_engine(tiny, kernels="reference", dtype="float32", **options) as engine:
        expected = run(engine, *requests(3, 6))
    with open_engine(tiny, kernels="triton", like_a_gpu=True, **options) as engine:
        assert engine.model.kernels.name == "triton"
        answers = run(engine, *requests(3, 6))
    assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in expected]
    for ours, theirs in zip(answers, expected, strict=True):
        assert [p.logprobs[0] for p in ours.logprobs] == pytest.approx(
            [p.logprobs[0] for p in theirs.logprobs], abs=0.02
        )


@needs_gpu
@pytest.mark.parametrize(
    ("dtype", "quantization"), [("bfloat16", None), ("float16", None), ("bfloat16", "int8"), ("float16", "int4")]
)
def test_deterministic_answers_have_the_same_bits(tmp_path, dtype, quantization):
    save_tiny_llama(
        tmp_path, **SHAPE | {"hidden_size": 1024, "head_dim": 128, "num_attention_heads": 8, "initializer_range": 0.03}
    )
    many, options = requests(40, 150), {"kernels": "triton", "deterministic": True, "dtype": dtype, "max_num_seqs": 48}
    options["quantization"] = quantization
    with open_engine(tmp_path, **options, enforce_eager=True, enable_prefix_caching=False) as engine:
        alone = [run(engine, request)[0] for request in many[:3]]
    with open_engine(tmp_path, **options, num_gpu_blocks_override=400) as engine:
        together, cached = run(engine, *many), run(engine, *many)
    with open_engine(tmp_path, **options, max_num_batched_tokens=37, num_gpu_blocks_override=24) as engine:
        squeezed = run(engine, *many)
        assert engine.scheduler.stats.preemptions > 0
    assert any(answer.cached_tokens for answer in cached)
    assert together[:3] == alone
    assert together == cached == squeezed


def test_one_step_mixes_short_and_long_rotary_factors(tmp_path):
    reference = FAMILIES["phi3"](tmp_path, original_max_position_embeddings=20)
    prompts, sampling = (
        [list(range(3, 3 + length)) for length in (15, 20, 21)],
        SamplingParams(3, logprobs=3, prompt_logprobs=0),
    )
    with open_engine(tmp_path, kernels="triton", dtype="float16", like_a_gpu=True, max_num_seqs=4) as engine:
        assert engine.model.kernels.name == "triton"
        answers = run(engine, *(Request(n, prompt, sampling) for n, prompt in enumerate(prompts)))
    assert max(worst_stepwise_error(reference, *pair) for pair in zip(prompts, answers, strict=True)) < 0.05


@needs_gpu
def test_offsets_beyond_32_bits_and_a_cache_sized_by_profiling(tiny):
    with open_engine(tiny, kernels="triton", max_num_seqs=4) as engine:
        expected = run(engine, *requests(3, 8))
    total = torch.cuda.mem_get_info()[1]
    utilization = min(0.9, 20e9 / total)
    with open_engine(
        tiny, kernels="triton", max_num_seqs=4, num_gpu_blocks_override=None, gpu_memory_utilization=utilization
    ) as engine:
        [pool], num_pages = engine.scheduler.kv_cache_manager.pools, engine.scheduler.config.num_pages
        held = [pool.take() for _ in range(num_pages - 64)]  # so that the requests get the last blocks
        with patch.object(KVCacheManager, "usage", 0):  # `run` checks that nothing is held
            assert run(engine, *requests(3, 8)) == expected
        assert 0.85 * utilization * total < torch.cuda.memory_reserved() <= utilization * total
    if total < 22e9:
        pytest.skip("sized rightly, but a card under 22 GB has no room for offsets beyond 32 bits")
    assert len(held) * 32 * 2 * 64 > 2**31


class Wrong(TritonKernels):
    def attention(self, queries, cache, batch, params):
        return super().attention(queries, cache, batch, params._replace(window=64))


class ByPosition(ReferenceKernels):
    def rope_and_cache(self, qkv, rotary, cache, batch, *rest):
        return super().rope_and_cache(qkv, rotary, cache, batch._replace(rotary_rows=None), *rest)


class AlwaysCausal(ReferenceKernels):
    def attention(self, queries, cache, batch, params):
        return super().attention(queries, cache, batch, params._replace(causal=True))


class OneSlot(ReferenceKernels):
    def load_lora(self, lora, slot, lora_a, lora_b):
        super().load_lora(lora, 0, lora_a, lora_b)


class Broken(TritonKernels):
    def launch(self, *arguments, **constants):
        raise RuntimeError("no compiler")


def test_the_check_at_start_up_tells_right_from_wrong():
    shape = CacheShape(1, 1, 64, 32)
    assert self_check.mismatch(TritonKernels(DEVICE, torch.bfloat16), 2, shape) is None
    assert self_check.mismatch(Wrong(DEVICE, torch.float16), 2, shape) == "prefill"


@pytest.mark.parametrize(
    ("faulty", "operation"),
    [(ByPosition, "rotation by given rows"), (AlwaysCausal, "attention that looks ahead"), (OneSlot, "lora_linear")],
)
def test_the_check_covers_what_only_some_requests_use(faulty, operation):
    assert self_check.mismatch(faulty(DEVICE, torch.float32), 2, CacheShape(1, 1, 64, 32)) == operation


class Unscaled(ReferenceKernels):
    def attention(self, queries, cache, batch, params):
        return super().attention(queries, cache, batch, params._replace(cache_scales=None))


def test_the_check_covers_an_fp8_cache_if_it_is_asked_for(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(backends, "_triton", lambda options, device, dtype: Unscaled(device, dtype))
    options = weightless_config(tmp_path, {"model_type": "llama", **SHAPE, "num_key_value_heads": 1})
    assert isinstance(backends._for_gpu(options, DEVICE, torch.float16, SINGLE_RANK), Unscaled)
    options = replace(options, kv_cache_dtype="fp8")
    assert not isinstance(backends._for_gpu(options, DEVICE, torch.float16, SINGLE_RANK), Unscaled)
    assert "over an FP8 cache" in caplog.text


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_an_fp8_cache_passes_the_checks_at_start_up(dtype, size):
    shape = CacheShape(1, 2, size, 32)
    assert self_check.mismatch(TritonKernels(DEVICE, dtype).with_fp8_cache(), 8, shape) is None
    assert not self_check.attention_varies(TritonKernels(DEVICE, dtype, deterministic=True).with_fp8_cache(), 8, shape)


def test_a_card_older_than_ampere_is_named(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    monkeypatch.setattr(ParallelGroup, "all_reduce_min", lambda self, value, device: value)  # it would use the card
    options, card = weightless_config(tmp_path, {"model_type": "llama", **SHAPE}), torch.device("cuda", 0)
    assert backends._for_gpu(options, card, torch.float16, SINGLE_RANK).name == "reference"
    assert "need compute capability 8.0 or more" in caplog.text
    with pytest.raises(StartupError, match=r"the Tesla T4 has 7\.5"):
        backends._for_gpu(replace(options, deterministic=True), card, torch.float16, SINGLE_RANK)


@pytest.mark.parametrize(("faulty", "words"), [(Wrong, "wrong results in prefill"), (Broken, "no compiler")])
def test_faulty_kernels_are_replaced_loudly(monkeypatch, caplog, tmp_path, faulty, words):
    monkeypatch.setattr(backends, "_triton", lambda options, device, dtype: faulty(device, dtype))
    options = weightless_config(tmp_path, {"model_type": "llama", **SHAPE, "num_key_value_heads": 1})
    assert backends._for_gpu(options, DEVICE, torch.float16, SINGLE_RANK).name == "reference"
    assert [(record.levelno, words in record.message) for record in caplog.records] == [(logging.ERROR, True)]
    with pytest.raises(StartupError, match="--deterministic"):
        backends._for_gpu(replace(options, deterministic=True), DEVICE, torch.float16, SINGLE_RANK)
