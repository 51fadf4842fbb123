"""Pipelines whose stages are threads, against one rank. tests/e2e has them as processes."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet.runtime.errors import StartupError
from tercet_worker.distributed.stage import Stage
from tercet_worker.loading.loader import load
from tests.support.families import FAMILIES
from tests.support.models import engine_config, save_tiny_llama, weightless_config
from tests.support.stages import answers, open_pipeline, profiling_each_stage

FLAGS = {"kernels": "cpu", "num_threads": 1, "block_size": 16, "max_num_batched_tokens": 29, "max_model_len": 96}


@pytest.fixture(autouse=True)
def _keep_torchs_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("gemma3_text", 3),
        ("granite", 2),
        ("gemma4", 2),
        ("gpt_oss", 2),
        ("qwen3_next", 2),
        ("nemotron_h", 4),
        ("glm_moe_dsa", 2),
    ],
)
def test_stages_have_the_bits_and_the_fingerprints_of_one_rank(tmp_path, name, count):
    FAMILIES[name](tmp_path)
    config = engine_config(tmp_path, num_gpu_blocks_override=64, **FLAGS)
    whole = load(config)
    with open_pipeline(config, count) as split:
        assert len(split.engine.model.own.layers) < len(whole.engine.model.layers)
        assert split[1:] == whole[1:]
        assert answers(split.engine) == answers(whole.engine)


def test_preemption_goes_by_the_stage_with_the_least_room(tmp_path):
    save_tiny_llama(tmp_path, num_hidden_layers=3)
    expected = answers(load(engine_config(tmp_path, num_gpu_blocks_override=64, **FLAGS)).engine)
    block_of_one_layer = 2 * 2 * 12 * 16 * 2
    with open_pipeline(engine_config(tmp_path, kv_cache_memory_bytes=15 * block_of_one_layer, **FLAGS), 2) as split:
        assert split.engine.scheduler.config.num_blocks == 7
        assert answers(split.engine) == expected
        assert split.engine.scheduler.stats.preemptions > 0


def test_a_gpus_profile_runs_and_overlapped_steps_change_no_bit(tmp_path):
    save_tiny_llama(tmp_path)
    flags = FLAGS | {"num_gpu_blocks_override": 64, "max_num_seqs": 4, "quantization": "int8"}
    expected = answers(load(engine_config(tmp_path, **flags)).engine)
    config = engine_config(tmp_path, like_a_gpu=True, enable_lora=True, **flags)
    with profiling_each_stage(), open_pipeline(config, 2) as split:
        split.engine.warm_up()
        assert answers(split.engine) == expected


def test_a_tensor_that_no_stage_uses_is_refused(tmp_path):
    save_tiny_llama(tmp_path)
    path, stray = tmp_path / "model.safetensors", "model.layers.1.mlp.gate.weight"
    save_file(load_file(path) | {stray: torch.zeros(3)}, path)
    with pytest.raises(StartupError, match=f"no use for {stray}"), open_pipeline(engine_config(tmp_path, **FLAGS), 2):
        pass


@pytest.mark.parametrize(
    ("hf_config", "flags", "complaint"),
    [
        ({"model_type": "gpt2"}, {}, "runs through transformers"),
        ({"model_type": "llama", "hidden_size": 8}, {"runner": "pooling"}, "pools"),
    ],
)
def test_what_cannot_be_a_pipeline_is_refused_by_name(tmp_path, hf_config, flags, complaint):
    config = weightless_config(tmp_path, hf_config, **flags)
    with pytest.raises(StartupError, match=f"{complaint}.*--pipeline-parallel-size"), open_pipeline(config, 2):
        pass


def test_a_gemma_with_per_layer_inputs_is_refused(tmp_path):
    FAMILIES["gemma4_text"](tmp_path)
    with pytest.raises(StartupError, match="cannot make 2 stages"), open_pipeline(engine_config(tmp_path, **FLAGS), 2):
        pass


def split(num_layers, count, sizes=(), can_start=lambda _: True):
    stages = [Stage(index, count, sizes).layers(num_layers, can_start) for index in range(count)]
    assert [layer for stage in stages for layer in stage] == list(range(num_layers))
    return list(map(len, stages))


def test_layers_are_split_evenly_or_as_asked_where_a_stage_can_start():
    assert split(61, 4) == [15, 15, 15, 16]
    assert split(3, 3) == [1, 1, 1]
    assert split(10, 2, (7, 3)) == [7, 3]
    assert split(12, 3, can_start=lambda index: index % 5 == 0) == [5, 5, 2]
    assert split(12, 3, can_start=lambda index: index < 3) == [1, 1, 10]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((2, 3), "2 layers cannot make 3 stages; set --pipeline-parallel-size to 2 or less"),
        ((8, 2, (), lambda _: False), "use what earlier ones compute; set --pipeline-parallel-size to 1"),
        ((8, 2, (4, 5)), "--pipeline-layers adds up to 9"),
        ((8, 2, (3, 5), lambda index: index % 2 == 0), "at layer 3, .* one of: 2, 4, 6"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(arguments, complaint):
    with pytest.raises(StartupError, match=complaint):
        split(*arguments)
