"""Hybrid models on the Triton kernels, with heads of the published sizes."""

import pytest

from tests.support.families_hybrid import FAMILIES
from tests.support.models import needs_gpu, open_engine, run
from tests.worker.gpu.test_triton_engine import requests

SETTINGS = {
    "qwen3_5_text": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "nemotron_h": {"ssm_state_size": 128, "mamba_head_dim": 80},
    "lfm2": {},
}


@needs_gpu
@pytest.mark.parametrize("name", SETTINGS)
def test_a_hybrid_has_the_same_bits_alone_batched_cached_and_preempted(tmp_path, name):
    FAMILIES[name](tmp_path, **SETTINGS[name])
    many, options = requests(12, 40), {"kernels": "triton", "deterministic": True, "max_num_seqs": 16, "block_size": 16}
    with open_engine(tmp_path, **options, enforce_eager=True, enable_prefix_caching=False) as engine:
        assert engine.model.graphable
        alone = [run(engine, request)[0] for request in many]
    with open_engine(tmp_path, **options, num_gpu_blocks_override=400) as engine:
        together, cached = run(engine, *many), run(engine, *many)
    with open_engine(tmp_path, **options, max_num_batched_tokens=37, num_gpu_blocks_override=30) as engine:
        squeezed = run(engine, *many)
        assert engine.scheduler.stats.preemptions > 0
    assert any(answer.cached_tokens for answer in cached)
    assert alone == together == cached == squeezed
