"""Encoders, M-RoPE, attention within an image and cross-attention on the Triton kernels, beside the reference."""

from dataclasses import replace

import numpy as np
import pytest

from tercet.model.media_items import MediaItem, MediaRows
from tercet_worker.engine.messages import Request, SamplingParams
from tests.support.media_families import FAMILIES, save_whisper
from tests.support.models import needs_gpu, open_engine, run
from tests.worker.gpu.test_triton_models import OPTIONS

RANDOM = np.random.default_rng(0)


def picture(lines, columns, unit, rows=None):
    pixels = RANDOM.integers(0, 256, (1, lines * unit, columns * unit, 3), np.uint8)
    return MediaItem("image", {"pixels": pixels}, rows or lines * columns, columns, RANDOM.bytes(8))


def sound(frames, rows):
    return MediaItem("audio", {"features": RANDOM.standard_normal((frames, 16), np.float32)}, rows, 0, RANDOM.bytes(8))


ITEMS = {
    "qwen3_vl": [picture(2, 3, 8), picture(3, 1, 8)],
    "gemma4_large": [picture(4, 7, 6), sound(20, 5)],
    "whisper": [sound(100, 50)],
}
ON_A_GPU = {
    "qwen3_5": [picture(5, 9, 8), picture(3, 1, 8)],
    "gemma3": [picture(6, 6, 8), picture(6, 6, 8)],
    "gemma4": [picture(4, 7, 6), sound(20, 5)],
    "mistral3": [picture(5, 2, 8), picture(3, 8, 8)],
}


def saved_request(name, folder, max_tokens):
    FAMILIES.get(name, save_whisper)(folder)
    media, prompt = MediaRows.of((ITEMS | ON_A_GPU)[name]), [] if name == "whisper" else [20, 21]
    for item, first in zip(media.items, media.first_rows, strict=True):
        prompt += [*range(-1 - first, -1 - first - item.num_rows, -1), 30, 31]
    sampling = SamplingParams(max_tokens, logprobs=0, logprob_token_ids=range(40, 60), allowed_token_ids=[50])
    return Request(0, prompt, sampling, media=media)


@pytest.mark.parametrize("name", [*ITEMS, *(pytest.param(name, marks=needs_gpu) for name in ON_A_GPU)])
def test_a_family_matches_the_reference(tmp_path, name):
    request, answers = saved_request(name, tmp_path, 2), []
    for options in (OPTIONS, {"kernels": "reference", "dtype": "float32"}):
        with open_engine(tmp_path, **options) as engine:
            answers += run(engine, request)
    own, expected = (np.array([position.logprobs for position in answer.logprobs]) for answer in answers)
    assert own.shape == (2, 21)
    assert np.abs(own - expected).max() < 0.05


@needs_gpu
@pytest.mark.parametrize("name", ITEMS | ON_A_GPU)
def test_a_family_has_the_same_bits_alone_batched_and_cached(tmp_path, name):
    request, options = saved_request(name, tmp_path, 10), {"kernels": "triton", "deterministic": True, "block_size": 16}
    with open_engine(tmp_path, **options, enforce_eager=True) as engine:
        alone = run(engine, request)
    with open_engine(tmp_path, **options, max_num_seqs=8, max_num_batched_tokens=19) as engine:
        engine.warm_up()
        copies = [replace(request, id=number, cache_scope=bytes([number % 3])) for number in range(6)]
        assert run(engine, *copies) == alone * 6
