"""Each family from files to logprobs, through the real renderer, beside transformers' own processor and model."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image

from tercet.model.prompts import public_token_ids
from tercet_worker.engine.engine import Engine
from tercet_worker.engine.messages import FinishReason, Request, SamplingParams
from tests.support import reference_processor
from tests.support.media_families import FAMILIES
from tests.support.media_requests import engine_request, open_renderer, render
from tests.support.models import engine_config, open_engine, run
from tests.support.pictures import noise
from tests.support.recordings import moving_square, tone, video_file
from tests.support.stages import open_pipeline

SAMPLING = SamplingParams(12, temperature=0.8, logprobs=10)
PANNING = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
VARIANTS = {"gemma3 with pan and scan": ("gemma3", PANNING), "qwen3_vl at another rate": ("qwen3_vl", {"fps": 5})}
ONE_OF_EACH_WAY = "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "gemma4_large", "mistral3", "qwen2_audio", "llava"


class Case(NamedTuple):
    folder: object
    model: object
    parts: list
    options: dict
    inputs: dict


def picture(width, height, seed):
    return noise(7, 5, seed=seed).resize((width, height), Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    clips = tmp_path_factory.mktemp("clips")
    (wide := clips / "wide.mp4").write_bytes(video_file(moving_square(26)))  # five frames, so the last is doubled
    (tall := clips / "tall.mp4").write_bytes(video_file(moving_square(12, 32, 48), fps=6))
    images = ["Compare\n", picture(90, 40, 1), "\nand", picture(23, 61, 2), picture(9, 9, 3), "with"]
    sounds = ["Hear", tone(1.37), "and", tone(0.4, 900) + tone(0.4, 150), "now."]
    saved = {}
    for name, save in FAMILIES.items():
        own = {"qwen3": [wide, *images, tall, "."], "gemma4": [*images, *sounds], "qwen2": sounds}
        parts = next((parts for start, parts in own.items() if name.startswith(start)), images)
        saved[name] = Case(folder := tmp_path_factory.mktemp(name), save(folder), parts, {}, {})
    saved |= {name: saved[base]._replace(options=options) for name, (base, options) in VARIANTS.items()}
    inputs = reference_processor.process([(case.folder, case.parts, case.options) for case in saved.values()])
    return {name: case._replace(inputs=own) for (name, case), own in zip(saved.items(), inputs, strict=True)}


@pytest.fixture(scope="module")
def rendered(cases):
    return cache(lambda name: render(open_renderer(cases[name].folder), cases[name].parts, cases[name].options))


@pytest.fixture(scope="module")
def requests(rendered):
    return cache(
        lambda name: engine_request(rendered(name).prompts[0].token_ids, rendered(name).media, SAMPLING, seed=3)
    )


@pytest.fixture(scope="module")
def alone(cases, requests):
    @cache
    def answer(name):
        with open_engine(cases[name].folder) as engine:
            [result] = run(engine, requests(name))
        assert len(result.token_ids) == SAMPLING.max_tokens, result.error
        return result

    return answer


def worst_error(case, answer):
    """The reply's tokens follow the prompt as text, whatever their ids."""
    inputs, count, length = dict(case.inputs), len(answer.token_ids), case.inputs["input_ids"].shape[1]
    for name, later in (("input_ids", answer.token_ids), ("attention_mask", [1] * count)):
        inputs[name] = torch.cat([inputs[name], torch.tensor([later])], dim=1)
    for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, count))
    expected = case.model(**inputs).logits[0, length - 1 :].log_softmax(-1)
    pairs = zip(expected, answer.logprobs, strict=False)
    return max((row[one.token_ids] - torch.tensor(one.logprobs)).abs().max().item() for row, one in pairs)


@pytest.mark.parametrize("name", [*FAMILIES, *VARIANTS])
def test_the_prompt_is_the_processors(cases, rendered, name):
    response = rendered(name)
    assert (
        public_token_ids(response.prompts[0].token_ids, response.media) == cases[name].inputs["input_ids"][0].tolist()
    )
    assert len({item.num_rows for item in response.media}) > 1 or name.startswith(("gemma3", "llava", "vip"))


@pytest.mark.parametrize(("kernels", "tolerance"), [("reference", 0.0005), ("cpu", 0.005)])
@pytest.mark.parametrize("name", [*FAMILIES, *VARIANTS])
def test_logprobs_match_transformers(cases, requests, name, kernels, tolerance):
    text_only = replace(SAMPLING, allowed_token_ids=range(20, 270))
    with open_engine(cases[name].folder, kernels=kernels, max_num_batched_tokens=50) as engine:
        [answer] = run(engine, replace(requests(name), sampling=text_only))
    assert worst_error(cases[name], answer) < tolerance


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 7, "enable_prefix_caching": False},
        {"max_num_batched_tokens": 33, "num_threads": 2, "block_size": 16, "enforce_eager": True},
        {"like_a_gpu": True, "max_num_batched_tokens": 60, "max_num_seqs": 4},
        {"enable_chunked_prefill": False, "max_model_len": 700},
    ],
    ids=lambda options: next(iter(options)) + str(len(options)),
)
@pytest.mark.parametrize("name", ONE_OF_EACH_WAY)
def test_bits_are_the_same_in_any_company_and_chunks(cases, requests, alone, name, options):
    request = requests(name)
    text = [Request(n, list(range(20 + n, 40 + 9 * n)), SamplingParams(30)) for n in (1, 2, 3)]
    shifted = replace(request, id=4, prompt_token_ids=[30, 31, 32, *request.prompt_token_ids])
    with open_engine(cases[name].folder, **options) as engine:
        expected_text = run(engine, *text)
        *texts, _, answer = run(engine, *text, shifted, request)
    assert answer == alone(name)
    assert texts == expected_text


@pytest.mark.parametrize("name", ONE_OF_EACH_WAY)
def test_bits_are_the_same_cached_and_resumed(cases, requests, alone, name):
    request, expected = requests(name), alone(name)
    with open_engine(cases[name].folder, block_size=16) as engine:
        [resumed] = run(engine, replace(request, output_token_ids=expected.token_ids[:5]))
        encoded = engine.encoder_cache.num_encoded
        [cached] = run(engine, request)
        assert engine.encoder_cache.num_encoded == encoded
    assert (resumed.token_ids, resumed.logprobs) == (expected.token_ids[5:], expected.logprobs[5:])
    assert cached == expected
    assert cached.cached_tokens > len(request.prompt_token_ids) - 100


@pytest.mark.parametrize("name", ["gemma3", "gemma4_large", "qwen3_5"])
def test_bits_are_the_same_in_the_least_cache_that_holds_one_sequence(cases, requests, alone, name):
    request = requests(name)
    with open_engine(cases[name].folder, max_model_len=len(request.prompt_token_ids) + 13, block_size=16) as roomy:
        config = roomy.scheduler.config
        least = config.cache_plan.pages_for(config.context_len)
        engine = Engine(roomy.model, replace(config, num_pages=least, max_num_batched_tokens=20))
        copies = [replace(request, id=number, cache_scope=bytes([number])) for number in range(3)]
        assert run(engine, *copies) == [alone(name)] * 3


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_pipeline_gives_the_same_bits(cases, requests, alone, name):
    layers = "2,1" if name == "qwen3_vl" else "1,2"  # DeepStack's layers must be on the first stage
    config = engine_config(cases[name].folder, kernels="cpu", num_threads=1, num_gpu_blocks_override=128)
    with open_pipeline(replace(config, pipeline_layers=layers, max_num_batched_tokens=30), 2) as loaded:
        assert run(loaded.engine, requests(name)) == [alone(name)]


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_sixteen_questions_encode_each_item_once(cases, requests, name, prefix_caching):
    request, length = requests(name), len(requests(name).prompt_token_ids)
    questions = [replace(request, id=n, prompt_token_ids=[*request.prompt_token_ids, 30 + n]) for n in range(16)]
    with open_engine(cases[name].folder, enable_prefix_caching=prefix_caching, num_gpu_blocks_override=1024) as engine:
        answers = run(engine, *questions)
        assert engine.encoder_cache.num_encoded == len({item.digest for item in request.media.items})
    assert all(answer.cached_tokens > length - 64 for answer in answers[1:]) == prefix_caching


def test_an_item_larger_than_the_cache_stays_until_it_has_been_read(cases, requests, alone, monkeypatch):
    monkeypatch.setattr("tercet_worker.engine.encoder_cache.MAX_CACHED_BYTES", 64)
    three = [replace(requests("qwen3_vl"), id=number, cache_scope=bytes([number])) for number in range(3)]
    with open_engine(cases["qwen3_vl"].folder, max_num_batched_tokens=7, num_gpu_blocks_override=256) as engine:
        assert run(engine, *three) == [alone("qwen3_vl")] * 3
        assert engine.encoder_cache.num_encoded == 3 * len(three[0].media.items)


def test_a_large_item_is_encoded_between_other_sequences_steps_and_can_be_aborted(cases, requests, alone):
    request, text = requests("qwen3_vl"), Request(1, [30, 31], SamplingParams(8))
    with open_engine(cases["qwen3_vl"].folder) as usual:
        engine = Engine(usual.model, replace(usual.scheduler.config, encoder_budget=1))
        engine.add(request)
        engine.step(), engine.step()
        engine.add(text)
        assert [output.id for _ in range(4) for output in engine.step()] == [1] * 4
        assert (engine.encoder_cache.is_busy, engine.encoder_cache.num_encoded) == (True, 0)
        engine.abort(request.id)
        engine.step()
        assert not engine.encoder_cache.is_busy
        assert run(engine, request) == [alone("qwen3_vl")]


def test_bands_of_rows_give_the_bits_of_one(cases, requests, alone, monkeypatch):
    monkeypatch.setattr("tercet_worker.layers.encoder._CPU_BAND_ROWS", 40)
    with open_engine(cases["qwen3_vl"].folder) as engine:
        assert run(engine, requests("qwen3_vl")) == [alone("qwen3_vl")]


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("qwen3_vl", {"tensors": {"pixels": np.zeros((1, 9, 8, 3), np.uint8)}}, "prepared for another model"),
        ("gemma3", {"tensors": {}}, "prepared for another model"),
        ("mistral3", {"kind": "audio"}, "no encoder for audio"),
        ("llava", {"tensors": {"pixel_values": np.zeros((1, 3, 20, 20), np.float32)}}, "the encoder failed"),
    ],
)
def test_an_item_for_another_model_ends_only_its_own_request(cases, requests, alone, name, changes, words):
    request = requests(name)
    items = [request.media.items[0]._replace(digest=b"other", **changes), *request.media.items[1:]]
    with open_engine(cases[name].folder) as engine:
        refused, answer = run(engine, replace(request, id=1, media=replace(request.media, items=items)), request)
    assert (refused.finish, answer) == (FinishReason.ERROR, alone(name))
    assert words in refused.error


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4", "llava_next"])
def test_a_kind_that_is_turned_off_has_no_encoder_and_text_is_the_same(cases, name):
    text, answers = Request(0, list(range(20, 60)), SAMPLING), []
    for limits in ({}, {"image": 0}, {"image": 0, "video": 0, "audio": 0}):
        with open_engine(cases[name].folder, limit_mm_per_prompt=limits) as engine:
            assert not limits.keys() & (engine.model.media.encoders.keys() if engine.model.media else ())
            answers += run(engine, text)
    assert answers[0] == answers[1] == answers[2]
