"""The published whisper-base, through the OpenAI SDK."""

import difflib
import io
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import openai
import pytest
import torch

from tercet.model.fetch import fetch_folder
from tests.support.processes import Tercet, eventually, free_port
from tests.support.recordings import FORMATS, RATE, WHISPER, audio_file, speak, story, words

SENTENCE = "The doctor opened the window in the morning. My brother found another garden after dinner."
GERMAN = "Guten Morgen. Ich habe heute keine Zeit. Wir gehen morgen in die Stadt."


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    logs, limits = tmp_path_factory.mktemp("whisper"), ("--max-media-bytes", 30_000_000)
    with (
        Tercet(logs, "worker", WHISPER, "--dtype", "float32") as worker,
        Tercet(logs, "render", WHISPER, "--max-audio-seconds", 700, *limits) as render,
        Tercet(logs, "gateway", "--render", render.address, "--workers", worker.address, *limits) as gateway,
    ):
        yield gateway.healthy(), render, worker
        assert "Traceback" not in gateway.log + render.log + worker.log


@pytest.fixture(scope="module")
def whisper(services):
    return services[0]


def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0).audio


def transcribe(server, samples, **options):
    return sdk(server).transcriptions.create(model=WHISPER, file=("talk.wav", audio_file(samples)), **options)


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoProcessor, WhisperForConditionalGeneration

    folder = fetch_folder(WHISPER, weights=True)
    model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(folder)

    def generate(samples, prompt="", **options):
        features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        earlier = {"prompt_ids": processor.get_prompt_ids(prompt, return_tensors="pt")} if prompt else {}
        token_ids = model.generate(features, force_unique_generate_call=True, **earlier, **options)[0].tolist()
        return [one for one in token_ids[token_ids.index(50258) + 3 :] if one not in (50257, 50363)]

    return generate, processor.tokenizer


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_words(whisper, name):
    file = f"talk.{name}", audio_file(speak(SENTENCE), **FORMATS[name])
    assert words(sdk(whisper).transcriptions.create(model=WHISPER, file=file).text) == words(SENTENCE)


@pytest.mark.parametrize("options", [{}, {"language": "en", "prompt": "Tercet, and other names."}], ids=str)
def test_greedy_tokens_are_transformers(whisper, reference, options):
    (generate, tokenizer), samples = reference, speak(story(5))
    reply = transcribe(whisper, samples, include=["logprobs"], **options)
    assert [one.token for one in reply.logprobs] == [tokenizer.decode(one) for one in generate(samples, **options)]


def test_a_recording_is_one_request_in_usage_with_the_tokens_that_its_stream_reports(whisper):
    before = Counter(whisper.http.get("/v1/usage").json()["total"])
    *_, last = transcribe(whisper, speak(SENTENCE), stream=True)
    used = Counter(whisper.http.get("/v1/usage").json()["total"]) - before
    assert (used["requests"], used["output_tokens"]) == (1, last.usage.output_tokens)
    assert used["input_tokens"] + used["cached_tokens"] == last.usage.input_tokens > 2 * 1500  # with the language's


def test_segments_are_transformers_and_subtitles_hold_them(whisper, reference):
    (generate, _), samples = reference, speak(story(5))
    expected = generate(samples, return_timestamps=True)
    reply = transcribe(whisper, samples, response_format="verbose_json", timestamp_granularities=["segment"])
    assert (reply.language, reply.duration) == ("english", pytest.approx(len(samples) / RATE, abs=0.01))
    assert [one for segment in reply.segments for one in segment.tokens] == expected
    assert len(reply.segments) > 2
    assert [one.start for one in reply.segments] == [round((one.tokens[0] - 50364) / 50, 2) for one in reply.segments]
    for kind in ("srt", "vtt"):  # as FFmpeg reads them
        with av.open(io.BytesIO(transcribe(whisper, samples, response_format=kind).encode())) as subtitles:
            cues = [(one.pts / 1000, bytes(one).decode()) for one in subtitles.demux() if one.size]
        assert cues == [(one.start, one.text.strip()) for one in reply.segments]


def test_the_language_is_detected_and_translated(whisper, reference):
    (generate, tokenizer), samples = reference, speak(GERMAN, "de")
    assert transcribe(whisper, samples, response_format="verbose_json").language == "german"
    english = sdk(whisper).translations.create(model=WHISPER, file=("rede.wav", audio_file(samples))).text
    assert english == tokenizer.decode(generate(samples, task="translate")).strip()
    assert "morning" in words(english)


def test_a_stream_has_the_same_text(whisper):
    *deltas, done = transcribe(whisper, samples := speak(SENTENCE), stream=True)
    assert ({one.type for one in deltas}, done.type) == ({"transcript.text.delta"}, "transcript.text.done")
    assert len(deltas) > 5
    assert "".join(one.delta for one in deltas) == done.text == transcribe(whisper, samples).text
    assert transcribe(whisper, samples, response_format="text") == done.text + "\n"


@pytest.mark.parametrize(("form", "sentences", "seconds"), [("json", 90, 300), ("verbose_json", 30, 90)])
def test_long_recordings_lose_no_words(whisper, form, sentences, seconds):
    """Five minutes are more windows than the gateway runs at once."""
    samples = speak(text := story(sentences))
    assert len(samples) / RATE > seconds
    file = "talk.ogg", audio_file(samples, **FORMATS["ogg"])
    reply = sdk(whisper).transcriptions.create(model=WHISPER, file=file, response_format=form)
    said, heard = words(text), words(reply.text)
    changes = difflib.SequenceMatcher(None, said, heard, autojunk=False).get_opcodes()
    misheard = [(said[a:b], heard[c:d]) for kind, a, b, c, d in changes if kind != "equal"]
    assert [(own, got) for own, got in misheard if not (own and got) or len(own) > len(got) + 1] == []
    assert sum(len(own) for own, _ in misheard) < 0.06 * len(heard)
    if form == "verbose_json":
        times = [time for one in reply.segments for time in (one.start, one.end)]
        assert times == sorted(times)
        assert times[-1] == pytest.approx(reply.duration, abs=1)


def test_bits_are_the_same_alone_batched_cached_and_after_losses(services, start, gateway):
    front, render, worker = services
    clips = [speak(story(20, seed=1)), *(speak(story(3, seed)) for seed in (2, 3))]

    def scored(server, samples, salt):
        options = {"include": ["logprobs"], "temperature": 0.5, "extra_body": {"seed": 1, "cache_salt": salt}}
        return transcribe(server, samples, stream=True, **options)

    alone = [list(scored(front, samples, "alone"))[-1].logprobs for samples in clips]
    for salt in ("alone", "together"):
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda one, salt=salt: list(scored(front, one, salt))[-1].logprobs, clips)) == alone

    doomed = start("render", WHISPER), start("worker", WHISPER, "--dtype", "float32", http_port=free_port())
    front = gateway([doomed[0].ready(), render], [doomed[1].ready(), worker])
    eventually(lambda: doomed[1].metric("tercet:worker_gateways"))
    events = scored(front, clips[0], "lost")
    eventually(lambda: doomed[1].metric("tercet:worker_generated_tokens_total") or not next(events))
    for process in doomed:
        process.kill()
    assert list(events)[-1].logprobs == alone[0]
    assert front.metric("tercet:resumed_sequences_total") > 0


def test_a_tenants_limit_delays_a_recording_that_is_under_way(services, gateway, tmp_path):
    """Finding the language takes most of the minute's tokens."""
    (tenants := tmp_path / "tenants.yaml").write_text(
        "tenants:\n  few: {keys: [unused-key], tokens_per_minute: 3300}\n"
    )
    front = gateway(services[1:2], services[2:], "--tenants-file", tenants)
    file, key = {"file": audio_file(speak(SENTENCE))}, {"Authorization": "Bearer unused-key"}
    assert front.http.post("/v1/audio/transcriptions", files=file).status_code == 401
    assert words(front.http.post("/v1/audio/transcriptions", files=file, headers=key).json()["text"]) == words(SENTENCE)


def test_silence_has_no_text(whisper):
    reply = transcribe(whisper, np.zeros(40 * RATE, np.float32), response_format="verbose_json")
    assert (reply.text, reply.segments, reply.duration) == ("", [], 40)
    assert transcribe(whisper, np.zeros(RATE, np.float32), response_format="vtt").strip() == "WEBVTT"


def test_a_text_that_reaches_its_limit_says_so(whisper):
    reply = transcribe(whisper, speak(SENTENCE), extra_body={"max_completion_tokens": 3})
    assert (reply.text, reply.finish_reason) == ("The doctor opened", "length")


SHORT = audio_file(np.full(RATE, 0.1, np.float32))


@pytest.mark.parametrize(
    ("file", "fields", "status", "pattern"),
    [
        (b"", {}, 400, "file is damaged"),
        (b"%PDF-1.7" * 99, {}, 400, "file is damaged"),
        (None, {"file": "talk.mp3"}, 400, "file=@talk.mp3"),
        (None, {}, 400, "file"),
        (lambda: audio_file(np.zeros(701 * RATE, np.float32), "flac", "flac"), {}, 400, "--max-audio-seconds"),
        (lambda: bytes(31_000_000), {}, 413, "--max-media-bytes"),
        (SHORT, {"language": "english!"}, 400, "language is .*the model knows af"),
        (SHORT, {"model": "whisper-1"}, 404, "whisper-1"),
        (SHORT, {"response_format": "diarized_json"}, 400, "response_format"),
        (SHORT, {"temperature": "warm"}, 400, "temperature"),
        (SHORT, {"response_format": "verbose_json", "timestamp_granularities[]": "word"}, 400, "times of words"),
        (SHORT, {"response_format": "srt", "stream": "true"}, 400, "stream needs"),
        (SHORT, {"use_beam_search": "true"}, 400, "use_beam_search"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(whisper, file, fields, status, pattern):
    files = {"other": (None, "")} if file is None else {"file": ("talk.wav", file() if callable(file) else file)}
    response = whisper.http.post("/v1/audio/transcriptions", files=files, data=fields)
    assert response.status_code == status, response.text
    assert re.search(pattern, response.json()["error"]["message"]), response.text


def test_empty_fields_count_as_absent(whisper):
    fields = dict.fromkeys(("model", "language", "prompt", "temperature", "response_format"), "")
    response = whisper.http.post("/v1/audio/transcriptions", files={"file": audio_file(speak(SENTENCE))}, data=fields)
    assert words(response.json()["text"]) == words(SENTENCE)


def test_each_model_refuses_the_others_routes(whisper, quick_server):
    for response, task in (
        (
            whisper.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]}),
            "transcribe",
        ),
        (whisper.http.post("/v1/completions", json={"prompt": "Hi"}), "transcribe"),
        (quick_server.http.post("/v1/audio/transcriptions", files={"file": SHORT}), "generate"),
    ):
        assert (response.status_code, f"served for the task {task}" in response.text) == (501, True), response.text
    assert "multipart/form-data" in whisper.http.post("/v1/audio/transcriptions", json={"file": "talk.wav"}).text
