"""The published SmolVLM2-256M-Video-Instruct."""

import re
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from tercet.model.fetch import fetch_folder
from tests.support import reference_processor
from tests.support.clients import openai_client
from tests.support.processes import Tercet, free_port
from tests.support.recordings import VIDEO_MODEL, long_video, media_url, moving_square, video_file

FRAMES = list(moving_square(30, 192, 128))
QUESTION = "What colour is the square?"


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    logs = tmp_path_factory.mktemp("smolvlm2")
    with (
        Tercet(logs, "worker", VIDEO_MODEL, http_port=free_port()) as worker,
        Tercet(logs, "render", VIDEO_MODEL, "--allowed-local-media-path", tmp_path_factory.getbasetemp()) as render,
        Tercet(logs, "gateway", "--render", render.address, "--workers", worker.address) as gateway,
    ):
        yield gateway.healthy(), render, worker
        assert "Traceback" not in gateway.log + render.log + worker.log


@pytest.fixture(scope="module")
def smolvlm2(services):
    return services[0]


def watching(url):
    video = {"type": "video_url", "video_url": {"url": url}}
    return [{"role": "user", "content": [video, {"type": "text", "text": QUESTION}]}]


def test_a_decision_is_transformers_and_sixteen_questions_encode_the_clip_once(services, tmp_path):
    from transformers import AutoModelForImageTextToText, AutoTokenizer

    smolvlm2, _, worker = services
    (path := tmp_path / "clip.mp4").write_bytes(video_file(FRAMES))
    questions = {f"q{number}": {"type": "noul", "instructions": f"Do {number} things move?"} for number in range(15)}
    questions["colour"] = {"type": "choice", "instructions": QUESTION, "criteria": {"green": None, "red": None}}
    before = worker.metric("tercet:worker_encoded_items_total")
    reply = smolvlm2.post("/v1/systemone", state="A clip.", videos=[media_url(path.read_bytes())], questions=questions)

    text = f"A clip.\n\nQuestion: {QUESTION}\nA. green\nB. red\nAnswer with the letter only."
    [inputs] = reference_processor.process([(folder := fetch_folder(VIDEO_MODEL, weights=True), [path, text], {})])
    reference = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    labels = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["A", "B"])
    expected = dict(zip(("green", "red"), reference(**inputs).logits[0, -1, labels].softmax(0).tolist(), strict=True))
    assert reply["answers"]["colour"]["probabilities"] == pytest.approx(expected, abs=0.01)
    assert worker.metric("tercet:worker_encoded_items_total") - before == inputs["pixel_values"].shape[1] == 3


def test_a_phones_rotated_video_is_seen_upright(smolvlm2):
    def answer(frames, rotation):
        content = video_file(frames[:10], container="mov", rotation=rotation, qp=0)
        options = {"max_tokens": 4, "temperature": 0, "logprobs": True}
        reply = openai_client(smolvlm2).chat.completions.create(
            model=VIDEO_MODEL, messages=watching(media_url(content)), **options
        )
        return reply.choices[0].logprobs

    grey = [np.repeat(pixels[..., :1], 3, axis=2) for pixels in FRAMES]  # so that the codec loses nothing either way
    lying = [np.rot90(pixels).copy() for pixels in grey]
    assert answer(grey, 0) == answer(lying, -90) != answer(lying, 0)


def test_two_hours_are_sampled_in_little_memory(services, tmp_path):
    smolvlm2, render, _ = services
    (path := tmp_path / "film.mp4").write_bytes(long_video(7200, 10, (320, 192)))
    before = psutil.Process(render.popen.pid).memory_info().rss
    assert 64 * 64 < smolvlm2.post("/tokenize", messages=watching(path.as_uri()))["count"] < 64 * 90
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{render.popen.pid}/status").read_text())[1])
    assert peak - before < 512 << 20


def test_vllms_field_for_sampling_is_applied(smolvlm2):
    def count(**options):
        return smolvlm2.post("/tokenize", messages=watching(media_url(video_file(FRAMES))), **options)["count"]

    assert count(media_io_kwargs={"video": {"num_frames": 1}}) == count(mm_processor_kwargs={"num_frames": 1}) < count()


def test_a_damaged_video_is_named(smolvlm2):
    videos = [media_url(video_file(FRAMES[:3])), media_url(video_file(FRAMES)[:900])]
    body = {"state": "Clips.", "videos": videos, "questions": {"q": {"type": "noul", "instructions": "Any?"}}}
    response = smolvlm2.http.post("/v1/systemone", json=body)
    assert response.status_code in (400, 422), response.text
    assert "number 2 is damaged" in response.text
