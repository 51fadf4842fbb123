"""Hybrid and latent models on the Triton kernels, with heads of the published sizes."""

import pytest

from tests.support.families import FAMILIES
from tests.support.models import needs_gpu, open_engine, run
from tests.worker.gpu.test_triton_engine import requests

_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
# Recurrent heads are few, so that a state is as small as a few blocks, and growing sequences run out of room.
SETTINGS = {
    "qwen3_5_text": {
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_value_heads": 2,
        "head_dim": 256,
    },
    "nemotron_h": {"ssm_state_size": 128, "mamba_head_dim": 80, "mamba_num_heads": 2, "n_groups": 1, "head_dim": 128},
    "lfm2": {},
    "glm4_moe_lite": _LATENT | {"num_attention_heads": 20, "num_key_value_heads": 20},
    "glm_moe_dsa": _LATENT | {"index_head_dim": 128, "index_n_heads": 32},
}


@needs_gpu
@pytest.mark.parametrize("name", SETTINGS)
def test_a_family_has_the_same_bits_alone_batched_cached_and_preempted(tmp_path, name):
    FAMILIES[name](tmp_path, **SETTINGS[name])
    many, options = requests(12, 60), {"kernels": "triton", "deterministic": True, "max_num_seqs": 16, "block_size": 16}
    with open_engine(tmp_path, **options, enforce_eager=True, enable_prefix_caching=False) as engine:
        assert engine.model.graphable
        alone = [run(engine, request)[0] for request in many]
    with open_engine(tmp_path, **options, num_gpu_blocks_override=400) as engine:
        together, cached = run(engine, *many), run(engine, *many)
    with open_engine(tmp_path, **options, max_num_batched_tokens=37, num_gpu_blocks_override=10) as engine:
        squeezed = run(engine, *many)
        assert engine.scheduler.stats.preemptions > 0
    assert any(answer.cached_tokens for answer in cached)
    assert alone == together == cached == squeezed
