"""The stages of a pipeline on one card. They are threads, so all is run but NCCL."""

import pytest

from tercet_worker.loading.loader import load
from tests.support.families import FAMILIES
from tests.support.models import engine_config, needs_gpu
from tests.support.stages import answers, open_pipeline, profiling_each_stage


@needs_gpu
@pytest.mark.parametrize("name", ["qwen3", "granite"])
def test_triton_stages_have_the_bits_of_one_rank(tmp_path, name):
    FAMILIES[name](tmp_path)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 29, "max_model_len": 96, "num_gpu_blocks_override": 64}
    config = engine_config(tmp_path, kernels="triton", deterministic=True, **sizes)
    whole = load(config)
    with profiling_each_stage(), open_pipeline(config, 2) as split:
        split.engine.warm_up()
        assert split[1:] == whole[1:]
        assert answers(split.engine) == answers(whole.engine)
