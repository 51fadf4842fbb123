"""Workers, render services and Redis go away under load, and clients cannot tell."""

import base64
import contextlib
import io
import json
import shutil
import signal
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import save_adapter
from tests.support.clients import named_events, without
from tests.support.families import FAMILIES
from tests.support.models import CHAT_MODEL, prose
from tests.support.processes import QUICK, Tercet, as_messages, eventually

SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 100, "maximum": 999}, "minItems": 9, "maxItems": 9}
TOOL = {"name": "dial", "parameters": {"type": "object", "properties": {"numbers": SCHEMA}, "required": ["numbers"]}}
PLAIN = {"max_tokens": 36, "ignore_eos": True}
KINDS = [
    PLAIN,
    {"max_tokens": 64, "structured_outputs": {"json": SCHEMA}},
    PLAIN | {"n": 2, "logprobs": True, "top_logprobs": 2},
    PLAIN | {"frequency_penalty": 1, "presence_penalty": 0.5, "repetition_penalty": 1.3},
    PLAIN | {"model": "sql", "top_k": 20},
    {"max_tokens": 48, "tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"},
    {"max_tokens": 40, "min_tokens": 30, "stop": [" the"], "bad_words": ["and"]},
    {"max_tokens": 64, "structured_outputs": {"json": SCHEMA}, "model": "sql"},
]
CHATS = [
    {"messages": as_messages(f"Tell me story {seed}."), "seed": seed, "temperature": 1} | KINDS[seed // 2]
    for seed in range(16)
]
LONG = {"prompt": "Go", "max_tokens": 800, "ignore_eos": True, "seed": 1}


class Streams:
    """Each is read in a thread of its own."""

    def __init__(self, front, path, bodies):
        usage = {"stream_options": {"include_usage": True}, "return_token_ids": True}
        self._start([front.stream(path, **body | usage) for body in bodies])

    def _start(self, streams):
        self.events, pool = [[] for _ in streams], ThreadPoolExecutor(len(streams))
        self._readers = [pool.submit(self._read, *pair) for pair in zip(streams, self.events, strict=True)]
        pool.shutdown(wait=False)

    @staticmethod
    def _read(stream, events):
        for event in stream:
            events.append(event)

    @staticmethod
    def _has_tokens(event):
        return any(choice.get("token_ids") for choice in event["choices"])

    def begun(self):
        eventually(lambda: all(any(map(self._has_tokens, events[:])) for events in self.events), 200)
        return self

    def replies(self):
        for reader in self._readers:
            reader.result()
        return [self._fold(events) for events in self.events]

    @staticmethod
    def _fold(events):
        return _fold_chunks(events)


class BlockStreams(Streams):
    """One of the Responses API, and one of the Messages API."""

    def __init__(self, front):
        sampling = {"ignore_eos": True, "seed": 1}
        response = named_events(front, "/v1/responses", input="Go", max_output_tokens=800, **sampling)
        message = named_events(front, "/v1/messages", messages=as_messages("Go"), max_tokens=800, **sampling)
        self._start([response, message])

    @staticmethod
    def _has_tokens(event):
        return "delta" in event

    @staticmethod
    def _fold(events):
        assert events[-1]["type"] in ("response.incomplete", "message_stop")
        numbers = [event["sequence_number"] for event in events if "sequence_number" in event]
        assert numbers == list(range(len(numbers)))
        said = [event for event in events if event["type"] not in ("ping", "response.in_progress")]  # sent in a wait
        return without(said, "id", "item_id", "created_at", "usage", "sequence_number")


def _fold_chunks(events):
    """All that a client can tell from a stream, apart from its ids and what was cached."""
    assert "usage" in events[-1], events[-1]
    reply = defaultdict(list, counts=[events[-1]["usage"][name] for name in ("prompt_tokens", "completion_tokens")])
    for choice in (choice for event in events for choice in event["choices"]):
        index, delta = choice["index"], choice.get("delta", {})
        reply["text", index] += delta.get("content") or ""
        reply["tokens", index] += choice.get("token_ids") or []
        reply["calls", index] += [call["function"] for call in delta.get("tool_calls") or []]
        reply["logprobs", index] += filter(None, [choice["logprobs"], choice.get("prompt_logprobs")])
        reply["ends", index] += filter(None, [choice["finish_reason"]])
    return reply


@pytest.fixture(scope="module")
def real_fleet(tmp_path_factory, hf_model):
    """A gateway, two workers of the real model, and the replies of an undisturbed run."""
    folder = tmp_path_factory.mktemp("failover")
    save_adapter(hf_model, folder / "sql", 1, strength=0.02, target_modules=["q_proj", "v_proj"])
    flags = "--lora-modules", "sql=sql", "--shutdown-timeout", 0.01
    with contextlib.ExitStack() as stack:
        render = stack.enter_context(Tercet(folder, "render", CHAT_MODEL, "--tool-call-parser", "hermes"))
        workers = [stack.enter_context(Tercet(folder, "worker", CHAT_MODEL, *flags)) for _ in range(2)]
        addresses = "--render", render.address, "--workers", *(worker.address for worker in workers)
        front = stack.enter_context(Tercet(folder, "gateway", *addresses, "--worker-timeout", 4)).healthy()
        with_workers(front, 2)
        yield front, workers, Streams(front, "/v1/chat/completions", CHATS).replies()
        assert "Traceback" not in front.log, front.log


def with_workers(front, count):
    eventually(lambda: front.metric("tercet:workers") == count, 240)
    return front


def test_the_undisturbed_run_is_worth_comparing_with(real_fleet):
    *_, replies = real_fleet
    assert len({"".join(reply["text", 0]) + str(reply["calls", 0]) for reply in replies}) == 16
    for number in (2, 3, 14, 15):
        jsonschema.validate(json.loads("".join(replies[number]["text", 0])), SCHEMA)
    assert replies[10]["calls", 0][0]["name"] == "dial"
    assert replies[4]["tokens", 0] != replies[4]["tokens", 1]


@pytest.mark.parametrize("name", ["SIGSTOP", "SIGKILL", "SIGTERM"])
def test_sixteen_streams_outlive_their_worker(real_fleet, name):
    front, workers, undisturbed = real_fleet
    for worker in workers:
        if worker.popen.poll() is not None:
            worker.start()
    victim, before = workers[0].popen, with_workers(front, 2).metric("tercet:resumed_sequences_total")
    streams = Streams(front, "/v1/chat/completions", CHATS).begun()
    victim.send_signal(getattr(signal, name))
    try:
        assert streams.replies() == undisturbed
    finally:
        victim.send_signal(signal.SIGCONT) if name == "SIGSTOP" else victim.wait(60)
    assert front.metric("tercet:resumed_sequences_total") > before
    eventually(lambda: front.metric("vllm:kv_cache_usage_perc") == front.server_load() == 0)


def test_a_hybrid_is_routed_to_its_snapshots_and_outlives_its_worker(start, gateway, quick_model, tmp_path):
    model = shutil.copytree(quick_model, tmp_path / "hybrid", ignore=shutil.ignore_patterns("*.safetensors"))
    FAMILIES["qwen3_5_text"](model, vocab_size=49152, max_position_embeddings=2048, tie_word_embeddings=True)
    render, *workers = (start(service, model, *QUICK) for service in ("render", "worker", "worker"))
    front = with_workers(gateway([render], workers), 2)
    for number in range(6):
        history = list(range(1000 * number, 1000 * number + 150))
        [choice] = front.complete(history, max_tokens=50, ignore_eos=True, return_token_ids=True)["choices"]
        usage = front.complete([*history, *choice["token_ids"], 5, 6], max_tokens=1)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 192

    bodies = [LONG | {"prompt": prose(4, seed), "logprobs": 1, "seed": seed} for seed in range(4)]
    undisturbed = Streams(front, "/v1/completions", bodies).replies()
    streams = Streams(front, "/v1/completions", bodies).begun()
    workers[0].kill()
    assert streams.replies() == undisturbed
    assert front.metric("tercet:resumed_sequences_total") > 0


def test_a_reply_waits_for_its_own_weights_and_is_never_spliced(start, gateway, quick_model, quick_render, tmp_path):
    """The new weights differ in one value, which is the least that a rollout can change."""
    weights = load_file(shutil.copytree(quick_model, tmp_path / "new") / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"][3, 5] += 8
    save_file(weights, tmp_path / "new/model.safetensors")
    old, new = (start("worker", model, *QUICK, "--enable-prompt-embeds") for model in (quick_model, tmp_path / "new"))
    new.ready().popen.send_signal(signal.SIGSTOP)
    patient, hasty = (gateway([quick_render], [old, new], "--failover-timeout", seconds) for seconds in (200, 0.5))
    torch.save(torch.randn(40, 72), embeds := io.BytesIO())
    bodies = [
        LONG | {"prompt": prose(3), "echo": True, "logprobs": 1},
        LONG | {"prompt": None, "prompt_embeds": base64.b64encode(embeds.getvalue()).decode()},
    ]
    undisturbed, undisturbed_blocks = (
        Streams(patient, "/v1/completions", bodies).replies(),
        BlockStreams(patient).replies(),
    )

    cut_short = hasty.stream(**LONG | {"max_tokens": 8000})
    next(cut_short)
    streams, blocks = Streams(patient, "/v1/completions", bodies), BlockStreams(patient)
    streams.begun()
    blocks.begun()
    old.kill()
    new.popen.send_signal(signal.SIGCONT)
    assert "weights that began this reply" in list(cut_short)[-1]["error"]["message"]
    assert Streams(patient.healthy(), "/v1/completions", bodies[:1]).replies() != undisturbed[:1]
    assert patient.metric("tercet:backlog_sequences") == 4
    old.start()
    assert streams.replies() == undisturbed
    assert blocks.replies() == undisturbed_blocks


def test_pooling_and_decisions_are_retried(start, gateway, quick_model, quick_render, quick_worker):
    embedder = quick_model, "--served-model-name", "embedder", "--convert", "embed"
    render, pooler, decider = (
        start("render", *embedder),
        start("worker", *embedder),
        start("worker", quick_model, *QUICK),
    )
    quick_worker.ready().popen.send_signal(signal.SIGSTOP)  # so that the decision starts on the one that will die
    try:
        front = gateway([quick_render, render], [quick_worker, pooler, decider], "--worker-timeout", 100)
        eventually(lambda: with_workers(front, 2).metric("tercet:renders") == 2)
        questions = {name: {"type": "noul", "instructions": name} for name in "ab"}

        def ask():
            decision = pool.submit(front.post, "/v1/systemone", state="It broke.", questions=questions)
            vectors = pool.submit(front.post, "/v1/embeddings", input=["tea", "gravel"])
            return lambda: (decision.result()["answers"], vectors.result()["data"])

        with ThreadPoolExecutor() as pool:
            undisturbed = ask()()
            for worker in (pooler, decider):
                worker.descendants()[0].suspend()
            outcome = ask()
            eventually(lambda: front.metric("tercet:seated_requests") == 2)
            pooler.kill()
            decider.kill()
            pooler.start()
            quick_worker.popen.send_signal(signal.SIGCONT)
            assert outcome() == undisturbed
    finally:
        quick_worker.popen.send_signal(signal.SIGCONT)
    assert front.metric("tercet:failovers_total") == 2


def test_restarting_everything_in_turn_under_load_fails_no_request(start, gateway, quick_model, redis):
    renders = [start("render", quick_model, *QUICK) for _ in range(2)]
    workers = [start("worker", quick_model, *QUICK, "--redis-url", redis.url, "--num-threads", 1) for _ in range(2)]
    front = gateway(renders, workers, "--redis-url", redis.url)
    bodies = [{"messages": as_messages(f"Hi {seed}"), "seed": seed, "max_tokens": 30} for seed in range(3)]
    undisturbed, done, rounds = Streams(front, "/v1/chat/completions", bodies).replies(), threading.Event(), []

    def whole():
        return [front.metric(f"tercet:{name}") for name in ("renders", "workers", "redis_up")] == [2, 2, 1]

    def load():
        while not done.wait(0.02):
            rounds.append(Streams(front, "/v1/chat/completions", bodies).replies() == undisturbed)

    def served_meanwhile():
        count = len(rounds)
        eventually(lambda: len(rounds) > count + 1 or loading.done())

    with ThreadPoolExecutor() as pool:
        eventually(whole, 240)
        loading = pool.submit(load)
        try:
            for number, process in enumerate([*renders, *workers, redis]):
                process.popen.kill() if number % 2 == 0 else process.popen.terminate()
                assert process.popen.wait(60) == (-signal.SIGKILL if number % 2 == 0 else 0)
                served_meanwhile()
                process.start()
                if process is not redis:
                    process.ready()
                eventually(whole, 240)
        finally:
            done.set()
    loading.result()
    assert set(rounds) == {True}
    eventually(lambda: redis.held() == 0)
