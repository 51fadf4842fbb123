"""No request stops the engine, and no bad checkpoint gets past start-up."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from tercet.model import checkpoint
from tercet.runtime.errors import StartupError
from tercet_worker.engine.messages import FinishReason, Request, SamplingParams
from tercet_worker.loading.loader import load
from tests.support.models import engine_config, open_engine, run, save_tiny_llama

GOOD = Request(0, list(range(70)), SamplingParams(10, temperature=1.0, logprobs=1))


@pytest.fixture
def tiny(tmp_path):
    save_tiny_llama(tmp_path)
    return tmp_path


def test_a_bad_request_ends_alone(tiny):
    bad_samplings = [
        {"logit_bias": {301: 1.0}},
        {"logit_bias": {1: math.nan}},
        {"temperature": 1e-40},
        {"top_p": 0.0},
        {"bad_words": [[]]},
        {"logprob_token_ids": [999], "logprobs": 0},
    ]
    bad = [Request(0, prompt, SamplingParams(5)) for prompt in ([], [301], [-3], [2**32 - 1], [1] * 512)]
    bad += [Request(0, [1], SamplingParams(5, **changes)) for changes in bad_samplings]
    with open_engine(tiny) as engine:
        [expected] = run(engine, GOOD)
        *refused, good = run(engine, *(replace(request, id=n) for n, request in enumerate(bad, 1)), GOOD)
    assert good == expected
    assert [(answer.finish, bool(answer.error), answer.token_ids) for answer in refused] == [
        (FinishReason.ERROR, True, [])
    ] * len(bad)


@pytest.mark.parametrize("penalty", [5e-324, 1e308])
def test_an_extreme_penalty_does_not_overflow(tiny, penalty):
    with open_engine(tiny) as engine:
        [answer] = run(engine, replace(GOOD, sampling=SamplingParams(10, repetition_penalty=penalty)))
    assert answer.finish == FinishReason.LENGTH
    repeats = [token < 70 or token in answer.token_ids[:n] for n, token in enumerate(answer.token_ids)]
    assert repeats == [penalty < 1] * 10


def test_a_crash_in_the_model_ends_only_the_sequence_that_caused_it(tiny):
    with open_engine(tiny) as engine:
        [expected] = run(engine, GOOD)
    with open_engine(tiny, enforce_eager=True) as engine:

        def crash_on_poison(_, arguments):
            if 300 in arguments[0].token_ids and len(arguments[0].token_ids) > 1:
                raise MemoryError

        engine.model.register_forward_pre_hook(crash_on_poison)
        # The good request shares blocks that the poisoned one was to fill, and never does.
        poisoned, good = run(engine, replace(GOOD, id=1, prompt_token_ids=[*range(70), 300]), GOOD)
    assert (poisoned.finish, good) == (FinishReason.ERROR, expected)


def change_config(**changes):
    def apply(folder):
        (folder / "config.json").write_text(json.dumps(checkpoint.read_config(folder, changes)))

    return apply


def change_weights(edit):
    def apply(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        edit(tensors)
        save_file(tensors, folder / "model.safetensors")

    return apply


def cut_off(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (change_config(model_type="mamba"), {}, "'mamba' is not supported"),
        (change_config(quantization_config={"quant_method": "hqq"}), {}, "the hqq format are not supported"),
        (change_config(hidden_act="unheard_of"), {}, "unheard_of"),
        (change_config(rope_parameters={"rope_type": "longrope"}), {}, "lacks 'short_factor'"),
        (change_config(rope_parameters={"rope_type": "unheard_of"}), {}, "unheard_of"),
        (change_config(intermediate_size=7), {}, r"gate_proj.weight is \[100, 72\]"),
        (change_config(num_hidden_layers=1), {}, "no use for model.layers.1"),
        (change_weights(lambda tensors: tensors.pop("model.norm.weight")), {}, "lacks model.norm.weight"),
        (cut_off, {}, "cut off"),
        (lambda folder: (folder / "model.safetensors").unlink(), {}, "no model.safetensors"),
        (None, {"max_model_len": 513}, "--max-model-len is 513"),
        (None, {"max_model_len": 512, "num_gpu_blocks_override": 15}, "cache holds 480 tokens"),
        (None, {"block_size": 24}, "--block-size must be a multiple of 16"),
        (None, {"gpu_memory_utilization": 1e-9}, "--gpu-memory-utilization"),
        (None, {"num_gpu_blocks_override": 10**12}, "does not fit"),
        (None, {"enable_chunked_prefill": False, "max_num_batched_tokens": 64}, "at least 512"),
    ],
)
def test_start_up_says_what_is_wrong(tiny, damage, options, message):
    if damage:
        damage(tiny)
    with pytest.raises(StartupError, match=message), open_engine(tiny, **options):
        pass


def test_fingerprints_tell_weights_and_number_formats_apart(tmp_path):
    def fingerprints(name, seed=0, overrides=None, **options):
        save_tiny_llama(tmp_path / name, seed=seed)
        config = engine_config(tmp_path / name, overrides, kernels="reference", num_gpu_blocks_override=16, **options)
        return load(config)[1:3]

    weights, numerics = fingerprints("a")
    assert fingerprints("copy") == (weights, numerics)
    assert weights not in (fingerprints("b", seed=1)[0], fingerprints("c", overrides={"rms_norm_eps": 0.1})[0])
    assert fingerprints("d", dtype="bfloat16")[1] != numerics


def test_the_engine_runs_with_torch_alone(tiny):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["grpc", "google.protobuf", "numba", "llvmlite", "llguidance", "pydantic", "redis"]))
from pathlib import Path
from tests.support.models import open_engine, run
from tercet_worker.engine.messages import Request, SamplingParams
with open_engine(Path({str(tiny)!r}), kernels="auto") as engine:
    print(engine.model.kernels.name, len(run(engine, Request(0, [1], SamplingParams(3)))[0].token_ids))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.split() == ["reference", "3"], result.stderr
