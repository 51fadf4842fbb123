"""A random Whisper on the engine. The published one is tried in e2e/test_transcription.py."""

import shutil
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import WhisperTimeStampLogitsProcessor

from tercet.model.media_items import MediaItem, MediaRows
from tercet.runtime.engine_args import parse_speculative_config
from tercet.runtime.errors import StartupError
from tercet_worker.engine.messages import FinishReason, Request, SamplingParams, TimestampRules
from tercet_worker.engine.sampling import timestamps
from tercet_worker.kernels.cpu.backend import CpuKernels
from tests.support import fp8_cache
from tests.support.media_families import save_whisper
from tests.support.models import open_engine, run

ROWS, RULES = 50, TimestampRules(first_token_id=260, max_initial_index=5, no_timestamps_token_id=259, eos_token_id=250)
SAMPLING = SamplingParams(30, temperature=1.0, logprobs=5, timestamps=RULES, banned_first_token_ids=[260])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("whisper")), save_whisper(folder)


def window(number, tokens=(3, 4, 5)):
    features = np.random.default_rng(number).standard_normal((2 * ROWS, 16), np.float32)
    media = MediaRows.of([MediaItem("audio", {"features": features}, ROWS, 0, bytes([number]))])
    return Request(number, [*range(-1, -1 - ROWS, -1), *tokens], SAMPLING, seed=number, media=media)


@pytest.fixture(scope="module")
def alone(saved):
    with open_engine(saved[0], enforce_eager=True, enable_prefix_caching=False) as engine:
        return [run(engine, window(number))[0] for number in range(6)]


@pytest.mark.parametrize(("kernels", "tolerance"), [("reference", 2e-4), ("cpu", 0.005)])
def test_logprobs_match_transformers(saved, kernels, tolerance):
    request = window(1, range(10, 30))
    with open_engine(saved[0], kernels=kernels, max_num_batched_tokens=9) as engine:
        [answer] = run(engine, request)
    features = torch.tensor(request.media.items[0].tensors["features"]).T[None]
    tokens = torch.tensor([[*range(10, 30), *answer.token_ids]])
    expected = saved[1](features, decoder_input_ids=tokens).logits[0, 19:-1].log_softmax(-1)
    assert 260 < answer.token_ids[0] <= 265
    for row, position in zip(expected, answer.logprobs, strict=True):
        assert position.logprobs == pytest.approx(row[position.token_ids].tolist(), abs=tolerance)


def test_an_fp8_cache_has_scales_for_each_kind_of_attention(saved, tmp_path):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    scales, request = fp8_cache.add_scales(tmp_path), window(1, range(10, 30))
    with open_engine(tmp_path, kv_cache_dtype="fp8") as engine:
        [answer] = run(engine, request)
    features = torch.tensor(request.media.items[0].tensors["features"]).T[None]
    tokens, model = torch.tensor([[*range(10, 30), *answer.token_ids]]), deepcopy(saved[1])

    def error():
        expected = model(features, decoder_input_ids=tokens).logits[0, 19:-1].log_softmax(-1)
        pairs = zip(expected, answer.logprobs, strict=True)
        return torch.cat([row[one.token_ids] - torch.tensor(one.logprobs) for row, one in pairs]).abs().mean()

    unrounded = error()
    for name in filter(lambda name: ".decoder." in name, scales):  # nothing is rotated, and the encoder stays as it is
        for part, scale in zip(("k_proj", "v_proj"), scales[name], strict=True):
            module = model.get_submodule(f"{name}.{part}")
            module.register_forward_hook(lambda _, __, x, scale=scale: fp8_cache.rounded(x, scale))
    assert error() < unrounded / 5


@pytest.mark.parametrize(
    "options",
    [
        {"num_threads": 2},
        {"like_a_gpu": True, "max_num_seqs": 8},
        {"max_num_batched_tokens": 2},
        {"enable_chunked_prefill": False},
    ],
    ids=str,
)
def test_bits_are_the_same_batched_cached_and_resumed(saved, alone, options):
    with open_engine(saved[0], block_size=16, **options) as engine:
        engine.warm_up()
        assert run(engine, *map(window, range(4)), late=[window(4), window(5)]) == alone
        [cached] = run(engine, window(2))
        [resumed] = run(engine, replace(window(3), output_token_ids=alone[3].token_ids[:11], cache_scope=b"other"))
    assert (cached, cached.cached_tokens) == (alone[2], 48)
    assert resumed.logprobs == alone[3].logprobs[11:]


def test_bits_are_the_same_after_preemption(saved, alone):
    with open_engine(saved[0], block_size=16, num_gpu_blocks_override=9) as engine:
        assert run(engine, *map(window, range(6))) == alone
        assert engine.scheduler.stats.preemptions > 0


def test_timestamp_rules_are_transformers():
    config = SimpleNamespace(no_timestamps_token_id=259, eos_token_id=250, max_initial_timestamp_index=5)
    reference, generator = WhisperTimeStampLogitsProcessor(config, begin_index=1), torch.Generator().manual_seed(0)
    for _ in range(30):
        output = []
        while len(output) < 12:
            logits = 2 * torch.randn(301, generator=generator)
            expected = reference(torch.tensor([[3, *output]]), logits[None])[0]
            timestamps.apply(logits, RULES, output)
            assert torch.equal(logits, expected), output
            output.append(int(torch.multinomial(logits.softmax(0), 1, generator=generator)))


@pytest.mark.parametrize("prompt", [[3, 4], [3, *range(-1, -51, -1), 4], range(-1, -51, -1), [*range(-1, -50, -1), 3]])
def test_a_prompt_must_be_a_window_and_some_tokens(saved, prompt):
    with open_engine(saved[0]) as engine:
        [answer] = run(engine, replace(window(0), prompt_token_ids=prompt))
    assert (answer.finish, answer.error) == (FinishReason.ERROR, "the prompt is not a window of audio and some tokens")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"speculation": parse_speculative_config({"method": "ngram", "num_speculative_tokens": 2})}, "speculat"),
        ({"enable_lora": True}, "LoRA"),
    ],
)
def test_what_cannot_go_with_it_is_refused(saved, flags, words):
    with pytest.raises(StartupError, match=words), open_engine(saved[0], **flags):
        pass


def test_weights_that_sixteen_bits_hold_exactly_take_half_the_memory_and_give_the_same_bits():
    kernels, x = CpuKernels(torch.float32, 1), torch.randn(3, 64)
    for weight, share in ((torch.randn(96, 64).half().float(), 0.5), (torch.randn(96, 64), 1)):
        compact, usual = kernels.compact_matrix(weight), kernels.matrix(weight)
        assert compact.nbytes == share * usual.nbytes
        assert torch.equal(kernels.linear(x, compact), kernels.linear(x, usual))
    kernels.close()
