"""`make soak`: mixed traffic with disconnects and kills, after which nothing may be left over.

A request may fail only if its own gateway was killed. Every seeded answer must equal the first that it got.
"""

import contextlib
import json
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.adapters import save_adapter
from tests.support.models import CHAT_MODEL, prose
from tests.support.processes import Redis, Tercet, as_messages, eventually, free_port

SECONDS, CLIENTS = float(os.environ.get("SOAK_SECONDS", 600)), 10
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TENANTS = """
tenants:
  large: {keys: [large], weight: 2, max_concurrent_requests: 64, tokens_per_minute: 10000000}
  small: {keys: [small], max_concurrent_requests: 3, requests_per_minute: 10000}
"""
SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 4, "maxItems": 6}


def make_request(number):
    text, chat = prose(1 + number % 9 * (1 + number % 4), seed=number), "/v1/chat/completions"
    asked = {"model": CHAT_MODEL, "messages": as_messages(text), "seed": number, "max_tokens": 12 + number % 30}
    questions = {name: {"type": "noul", "instructions": f"Is it about {name}?"} for name in ("food", "travel")}
    return [
        (chat, asked),
        (chat, asked | {"stream": True, "frequency_penalty": 0.5}),
        (chat, asked | {"stream": True, "n": 3}),
        (chat, asked | {"stream": True, "structured_outputs": {"json": SCHEMA}}),
        (chat, asked | {"model": "sql", "logprobs": True, "stop": "."}),
        ("/v1/systemone", {"model": CHAT_MODEL, "state": text, "questions": questions}),
        ("/v1/embeddings", {"model": EMBEDDER, "input": text.split(". ")}),
    ][number % 7]


def essence(text):
    if not text.startswith("data: "):
        reply = json.loads(text)
        return reply.get("choices") or reply.get("answers") or reply["data"]
    *events, done = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
    assert done == "[DONE]"
    texts = {}
    for event in map(json.loads, events):
        assert "error" not in event, event
        for choice in event["choices"]:
            texts[choice["index"]] = texts.get(choice["index"], "") + (choice["delta"].get("content") or "")
    return texts


class Fleet:
    def __init__(self, stack, folder):
        def start(*arguments):
            return stack.enter_context(Tercet(folder, *arguments))

        (folder / "tenants.yaml").write_text(TENANTS)
        self.redis = stack.enter_context(Redis(folder))
        shared, chat = (
            ("--redis-url", self.redis.url),
            (CHAT_MODEL, "--lora-modules", "sql=sql", "--max-model-len", 1024),
        )
        self.renders = [start("render", model) for model in (CHAT_MODEL, CHAT_MODEL, EMBEDDER, EMBEDDER)]
        # The cache is small enough for evictions and preemptions.
        chat += "--num-gpu-blocks-override", 32, "--kv-cache-dir", "blocks", "--kv-cache-dir-size", "500M"
        prefill, decode = (*chat, "--role", "prefill"), (*chat, "--role", "decode", "--kv-offloading-size", 0.05)
        self.workers, self.side_ports = [], [free_port() for _ in range(5)]
        for model, port in zip([prefill, decode, decode, (EMBEDDER,), (EMBEDDER,)], self.side_ports, strict=True):
            own = "--http-port", port, "--num-threads", 1, "--shutdown-timeout", 1
            self.workers.append(start("worker", *model, *shared, *own))
        flags = "--render", *(one.address for one in self.renders), "--workers", *(one.address for one in self.workers)
        flags += "--tenants-file", "tenants.yaml", "--worker-timeout", 5, "--max-failovers", 4
        flags += "--remote-prefill-tokens", 64
        self.gateways = [start("gateway", *flags, *shared) for _ in range(2)]
        self.outages = Counter()  # by gateway; odd while it is away
        self.await_whole()

    def await_whole(self):
        def whole(gateway):
            return [gateway.metric(f"tercet:{name}") for name in ("renders", "workers", "redis_up")] == [4, 5, 1]

        eventually(lambda: all(whole(gateway.healthy()) for gateway in self.gateways), 300)

    def plan_blows(self, rng):
        """Each in turn, in a new order each time. The first gateway is spared, so that a leak has time to show."""
        targets = [("worker", one) for one in self.workers[:4]] + [("render", one) for one in self.renders[1:3]]
        signals = signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP
        blows = [(*target, blow) for target in [*targets, ("redis", self.redis)] for blow in signals]
        blows += [("gateway", self.gateways[1], blow) for blow in signals[:2]]
        while True:
            yield from rng.sample(blows, len(blows))

    def strike(self, kind, victim, blow):
        self.outages[victim] += 1
        victim.popen.send_signal(blow)
        if blow == signal.SIGSTOP:
            time.sleep(13 if kind == "render" else 7)
            victim.popen.send_signal(signal.SIGCONT)
        else:
            victim.popen.wait(120)
            assert "Traceback" not in victim.log, victim.log
            victim.start()
            if kind != "redis":
                victim.ready()
        self.await_whole()
        self.outages[victim] += 1
        return f"{blow.name} {kind}"


def client(fleet, rng, done, answers):
    tally = Counter()
    while not done.is_set():
        gateway, number, key = rng.choice(fleet.gateways), rng.randrange(210), rng.choice(["large", "large", "small"])
        if (outages := fleet.outages[gateway]) % 2:
            continue
        (path, body), patience_s = make_request(number), rng.uniform(0.001, 2) if rng.random() < 0.2 else 200
        deadline, headers, text = time.monotonic() + patience_s, {"Authorization": f"Bearer {key}"}, ""
        try:
            with gateway.http.stream("POST", path, json=body, headers=headers, timeout=patience_s) as response:
                for piece in response.iter_text():
                    text += piece
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("")
        except httpx.TransportError as error:
            hung_up = isinstance(error, httpx.TimeoutException) and patience_s < 200
            if not hung_up and fleet.outages[gateway] == outages:
                raise
            tally["hung up" if hung_up else "lost with its gateway"] += 1
            continue
        assert response.status_code == 200 or (response.status_code, key) == (429, "small"), text
        if response.status_code == 200:
            tally["compared"] += number in answers
            assert answers.setdefault(number, essence(text)) == essence(text), body
        tally[response.status_code] += 1
    return tally


@pytest.mark.timeout(SECONDS + 900)
def test_soak(tmp_path, hf_model):
    save_adapter(hf_model, tmp_path / "sql", 1, strength=0.02)
    with contextlib.ExitStack() as stack:
        fleet, done, answers, blows = Fleet(stack, tmp_path), threading.Event(), {}, Counter()
        spared, rng, ends = fleet.gateways[0], random.Random(), time.monotonic() + SECONDS
        planned = fleet.plan_blows(rng)
        tasks = min(spared.metric("tercet:tasks") for _ in range(5))
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client, fleet, random.Random(), done, answers) for _ in range(CLIENTS)]
            try:
                while time.monotonic() < ends and not any(one.done() for one in clients):
                    time.sleep(rng.uniform(2, 8))
                    blows[fleet.strike(*next(planned))] += 1
            finally:
                done.set()
        tally = sum((one.result() for one in clients), Counter())
        resumed, preempted = map(spared.metric, ("tercet:resumed_sequences_total", "vllm:num_preemptions_total"))
        print(f"\nRequests: {dict(tally)}\nBlows: {dict(blows)}\nResumed {resumed:.0f}, preempted {preempted:.0f}")
        assert tally["compared"]
        assert resumed

        for gateway in fleet.gateways:
            eventually(lambda gateway=gateway: gateway.server_load() == 0 and gateway.metric("tercet:tasks") <= tasks)
            assert [gateway.metric(f"tercet:{name}") for name in ("seated_requests", "backlog_sequences")] == [0, 0]
        for kind in ("sequences", "prompt-tokens", "concurrent-requests"):
            eventually(lambda kind=kind: fleet.redis.held(kind) == 0)
        names = tuple(f"tercet:worker_{name}" for name in ("kv_cache_usage", "running_seq", "waiting_seq", "blocks_in"))
        for port in fleet.side_ports:
            scrape = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text.splitlines()
            assert {line.split()[-1] for line in scrape if line.startswith(names)} == {"0.0"}
            print(*(line for line in scrape if line.startswith("tercet:worker_loaded_blocks_total")), sep="\n")
        assert not [one.log for one in [*fleet.gateways, *fleet.renders, *fleet.workers] if "Traceback" in one.log]
