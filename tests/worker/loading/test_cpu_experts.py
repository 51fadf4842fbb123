"""`--cpu-experts`, with both back ends on one CPU."""

import logging
import re

import pytest

from tercet.runtime import resources
from tercet.runtime.errors import StartupError
from tercet_worker.kernels.operations.experts import ExpertOperations
from tercet_worker.loading.loader import load
from tests.support.families import FAMILIES
from tests.support.models import engine_config
from tests.support.other_decoders import save_tiny
from tests.support.quantized import checks

BESIDE = {"cpu_experts": True, "like_a_gpu": True}
EXPERT_BYTES = 2 * 6 * 3 * 256 * 1024 * 4


@pytest.fixture(scope="module")
def mostly_experts(tmp_path_factory):
    FAMILIES["granitemoe"](folder := tmp_path_factory.mktemp("experts"), intermediate_size=1024)
    return folder


def start(folder, **options):
    return load(engine_config(folder, **{"kernels": "reference", "num_threads": 1} | options))


@pytest.mark.parametrize("name", ["glm4_moe", "gpt_oss", "granitemoe"])
def test_the_two_back_ends_together_match_transformers(tmp_path, name):
    reference = FAMILIES[name](tmp_path)
    assert checks.logprob_error(tmp_path, reference, kernels="reference", **BESIDE) < 1e-4


def test_answers_have_the_same_bits_whatever_surrounds_them(tmp_path):
    FAMILIES["glm4_moe"](tmp_path)
    checks.assert_same_bits(tmp_path, quantization="int4", **BESIDE)


def test_a_model_that_is_larger_than_the_device_serves(mostly_experts, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    memory_bytes = 20 * EXPERT_BYTES
    monkeypatch.setattr(resources, "memory_bytes", lambda: memory_bytes)
    small = {"gpu_memory_utilization": 0.5 * EXPERT_BYTES / memory_bytes}
    with pytest.raises(StartupError, match="more than a device has free"):
        start(mostly_experts, **small)
    engine = start(mostly_experts, **small, **BESIDE).engine
    assert engine.scheduler.config.context_len == 512
    assert engine.model.kernels.operations(ExpertOperations).host.name == "cpu"
    assert f"Holding {EXPERT_BYTES / 1e6:.0f} MB of experts in host memory" in caplog.text
    assert re.search(r"Loaded [23] MB", caplog.text)


def test_experts_that_are_larger_than_the_host_are_refused(mostly_experts, monkeypatch):
    monkeypatch.setattr(resources, "memory_bytes", lambda: EXPERT_BYTES - 1)
    with pytest.raises(StartupError, match="The experts need more than this machine's"):
        start(mostly_experts, **BESIDE)


def test_only_the_numerics_fingerprint_changes(mostly_experts):
    together, beside = (start(mostly_experts, num_gpu_blocks_override=32, **options) for options in ({}, BESIDE))
    assert together.weights_fingerprint == beside.weights_fingerprint
    assert together.numerics_fingerprint != beside.numerics_fingerprint


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_dense_model_is_refused(tmp_path, load_format):
    FAMILIES["llama"](tmp_path)
    with pytest.raises(StartupError, match="needs a mixture of experts"):
        start(tmp_path, load_format=load_format, **BESIDE)


def test_a_model_that_runs_through_transformers_is_refused(tmp_path):
    save_tiny(tmp_path, "qwen2_moe")
    with pytest.raises(StartupError, match="--cpu-experts needs one of the native architectures"):
        start(tmp_path, **BESIDE)


def test_without_a_gpu_it_is_refused(mostly_experts):
    with pytest.raises(StartupError, match="on an NVIDIA GPU, and --kernels cpu uses none; drop it"):
        start(mostly_experts, kernels="cpu", cpu_experts=True)
