"""Whole models with quantized weights or an FP8 cache on a real card, with graphs, beside the reference kernels."""

import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.loading.weights import SafetensorsWeights
from tests.support.families import FAMILIES
from tests.support.models import needs_gpu, open_engine, run, save_tiny_llama
from tests.worker.gpu.formats import FORMATS, random_weight
from tests.worker.gpu.test_triton_models import OPTIONS, PROMPT, sampled_requests
from tests.worker.gpu.test_triton_models import no_fallback as no_fallback
from tests.worker.kv_cache.test_copier import export, go_on, opened, shared_memory

pytestmark = needs_gpu
# Every product has 256 columns, so that a format's kernels are compiled once.
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
FORCED = SamplingParams(3, logprobs=0, logprob_token_ids=range(40, 60), allowed_token_ids=[50])


def quantize(monkeypatch, name):
    """A checkpoint's projections are read as random weights in that format, the same ones each time."""
    take, quantized = SafetensorsWeights.take_weight, set()

    def take_weight(weights, key, rows, columns):
        plain = take(weights, key, rows, columns)
        if "_proj" not in key and ".experts." not in key:
            return plain
        quantized.add(key)
        torch.manual_seed(zlib.crc32(key.encode()))
        return random_weight(name, rows, columns)

    monkeypatch.setattr(SafetensorsWeights, "take_weight", take_weight)
    return quantized


def check(folder, *, deterministic, tolerance, **options):
    request, answers = Request(0, PROMPT, FORCED), []
    with open_engine(folder, **OPTIONS | {"deterministic": deterministic} | options) as engine:
        assert (engine.model.kernels.name, engine.model.graphable) == ("triton", True)
        answers += run(engine, request)
        if deterministic:
            some = sampled_requests()[:3]
            alone = [run(engine, one)[0] for one in some]
            assert run(engine, *(replace(one, cache_scope=b"anew") for one in some)) == alone
    with open_engine(folder, kernels="reference", dtype="float32", **options) as engine:
        answers += run(engine, request)
    own, expected = (np.array([position.logprobs for position in answer.logprobs]) for answer in answers)
    assert own.shape == (3, 21)
    assert np.abs(own - expected).mean() < tolerance < expected.std() / 3


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_a_model_in_every_format(tmp_path, monkeypatch, name, deterministic):
    save_tiny_llama(tmp_path, **SIZES)
    quantize(monkeypatch, name)
    check(tmp_path, deterministic=deterministic, tolerance=0.15 if name.startswith("FP8") else 0.02)


@pytest.mark.parametrize("name", ["FP8 by block", "MXFP4", "W4A16", "Q4_K"])
def test_a_mixture_of_quantized_experts(tmp_path, monkeypatch, name):
    FAMILIES["mixtral"](tmp_path, num_local_experts=4, num_experts_per_tok=4, initializer_range=0.1, **SIZES)
    quantized = quantize(monkeypatch, name)
    check(tmp_path, deterministic=True, tolerance=0.15 if name.startswith("FP8") else 0.02)
    assert any(".experts." in key for key in quantized)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_model_with_an_fp8_cache(tmp_path, deterministic):
    save_tiny_llama(tmp_path, head_dim=128)
    check(tmp_path, deterministic=deterministic, tolerance=0.05, kv_cache_dtype="fp8")


def test_fp8_blocks_leave_and_enter_a_cuda_cache(tmp_path):
    FAMILIES["llama"](tmp_path)
    options = OPTIONS | {"kv_cache_dtype": "fp8", "max_num_seqs": 2}
    with shared_memory() as memory:
        with opened(tmp_path, memory, **options) as first:
            expected, offsets = export(*first)
        with opened(tmp_path, memory, **options) as second:
            assert go_on(*second, offsets) == expected
