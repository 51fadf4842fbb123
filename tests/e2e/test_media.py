"""Media of each kind through the services, on random checkpoints. Their numbers are checked in worker/models."""

import base64

import pytest

from tests.support.adapters import save_adapter
from tests.support.clients import openai_client
from tests.support.media_families import FAMILIES, add_decision_labels
from tests.support.pictures import data_url, noise
from tests.support.processes import eventually, free_port
from tests.support.recordings import FORMATS, audio_file, media_url, moving_square, tone, video_file

MP3 = audio_file(tone(2), **FORMATS["mp3"])
IMAGE = {"type": "image_url", "image_url": {"url": data_url(noise(70, 30))}}
VIDEO = {"type": "video_url", "video_url": {"url": media_url(video_file(moving_square(25)))}}
AUDIO = {"type": "input_audio", "input_audio": {"data": base64.b64encode(MP3).decode(), "format": "mp3"}}
AUDIO_URL = {"type": "audio_url", "audio_url": {"url": media_url(MP3)}}
LONG = {"max_tokens": 900, "ignore_eos": True, "seed": 1, "logprobs": True}


def turn(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Well?"}]}]


def logprobs(events):
    choices = (choice for event in events for choice in event["choices"] if choice["logprobs"])
    return [position for choice in choices for position in choice["logprobs"]["content"]]


def refusal(front, **body):
    response = front.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("family", "parts"), [("qwen3_vl", [VIDEO, IMAGE]), ("gemma4", [IMAGE, AUDIO])], ids=["video", "audio"]
)
def test_a_stream_goes_on_to_the_bit_when_its_worker_dies(tmp_path, start, gateway, family, parts):
    FAMILIES[family](model := tmp_path / "model")
    render, workers = start("render", model), [start("worker", model, http_port=free_port()) for _ in range(2)]
    front = gateway([render], [worker.ready() for worker in workers])
    eventually(lambda: all(worker.metric("tercet:worker_gateways") for worker in workers))
    expected = logprobs([front.chat(turn(*parts), **LONG)])
    events = front.stream("/v1/chat/completions", messages=turn(*parts), **LONG)
    begun = [next(events), next(events)]
    [busy] = (worker for worker in workers if worker.metric("tercet:worker_running_sequences"))
    busy.kill()
    assert logprobs([*begun, *events]) == expected
    assert front.metric("tercet:resumed_sequences_total") == 1


def test_ranks_give_the_answer_of_one(tmp_path, start):
    FAMILIES["qwen3_vl"](model := tmp_path / "model")
    servers = [start("serve", model, *flags) for flags in ((), ("-tp", 2), ("-pp", 2))]
    options = {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 5}
    one, *others = (logprobs([server.ready().chat(turn(IMAGE, VIDEO), **options)])[0] for server in servers)
    for other in others:
        expected = [pytest.approx(top["logprob"], abs=0.05) for top in one["top_logprobs"]]
        assert [top["logprob"] for top in other["top_logprobs"]] == expected
    assert "audio" in refusal(servers[0], messages=turn(AUDIO))


def test_audio_in_chat_and_decisions_and_with_adapters(tmp_path, start):
    base = FAMILIES["qwen2_audio"](model := tmp_path / "model")
    add_decision_labels(model)
    for name, targets in (("text", ".*language_model.*q_proj"), ("tower", ".*q_proj")):
        save_adapter(base, tmp_path / name, 0, target_modules=targets)
    adapters = "--enable-lora", "--lora-modules", f"text={tmp_path / 'text'}", f"tower={tmp_path / 'tower'}"
    server = start("serve", model, "--served-model-name", "base", *adapters).ready()

    def answer(name, part):
        options = {"max_tokens": 3, "temperature": 0, "logprobs": True}
        return openai_client(server).chat.completions.create(model=name, messages=turn(part), **options).choices

    assert answer("base", AUDIO) == answer("base", AUDIO_URL) != answer("text", AUDIO)
    assert "encoder" in refusal(server, model="tower", messages=turn(AUDIO))
    assert server.chat("Hello", model="tower", max_tokens=1)["choices"]
    cards = {card["id"]: card["media"] for card in server.http.get("/v1/models").json()["data"]}
    assert cards == {"base": ["audio"], "text": ["audio"], "tower": []}

    question = {"type": "choice", "instructions": "Which?", "criteria": {"high": None, "low": None}}
    low, high = (
        server.post(
            "/v1/systemone", state="A tone.", audio=[media_url(audio_file(tone(1, pitch)))], questions={"q": question}
        )
        for pitch in (200, 2000)
    )
    assert low["answers"]["q"]["probabilities"] != high["answers"]["q"]["probabilities"]
    assert low["usage"]["input_tokens"] > 25
