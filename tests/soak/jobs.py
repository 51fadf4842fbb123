"""`make soak-jobs`: background responses and batches, while gateways die, freeze and drain, and Redis restarts.

Each must end as an undisturbed one does, with no event or line lost, doubled or changed.
"""

import contextlib
import itertools
import json
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx
import pytest

from tests.support.clients import without
from tests.support.models import save_quick_chat_model
from tests.support.processes import QUICK, Redis, Tercet, as_messages, eventually

FAULTS, READERS, LINES, SEEDS = int(os.environ.get("SOAK_FAULTS", 300)), 6, 60, 6
BLOWS = [signal.SIGKILL] * 3 + [signal.SIGSTOP] * 3 + [signal.SIGTERM]
VARYING = "id", "item_id", "created_at", "completed_at", "input_tokens_details"


def sampled(seed):
    return {"seed": seed, "ignore_eos": True}


class Client:
    """It tries one gateway after another, as it would behind a balancer."""

    def __init__(self, gateways):
        self._gateways = gateways

    def call(self, method, path, **options):
        while True:
            with contextlib.suppress(httpx.TransportError):
                response = random.choice(self._gateways).http.request(method, path, timeout=0.7, **options)
                if response.status_code != 503:
                    assert response.status_code == 200, response.text
                    return response
            time.sleep(0.05)

    def events(self, seed):
        body = {"input": "Go", "max_output_tokens": 600, "background": True, **sampled(seed)}
        path, events = f"/v1/responses/{self.call('POST', '/v1/responses', json=body).json()['id']}", []
        while not (events and events[-1]["type"] in ("response.incomplete", "response.failed")):
            query = {"stream": True, "starting_after": len(events) - 1}
            with (
                contextlib.suppress(httpx.TransportError),
                random.choice(self._gateways).http.stream("GET", path, params=query, timeout=1) as response,
            ):
                assert response.status_code in (200, 503), response.read()
                pending = b""
                for piece in response.iter_bytes() if response.status_code == 200 else ():
                    *whole, pending = (pending + piece).split(b"\n\n")
                    events += [json.loads(one.partition(b"data: ")[2]) for one in whole if b"data: " in one]
            time.sleep(0.05)
        assert self.call("GET", path).json() == events[-1]["response"]
        assert len({event["item_id"] for event in events if "item_id" in event}) == 1
        return without(events, *VARYING)

    def results(self, _):
        url, bodies = (
            "/v1/chat/completions",
            ({"messages": as_messages("Go"), "max_tokens": 40, **sampled(n)} for n in range(LINES)),
        )
        content = "\n".join(
            json.dumps({"custom_id": str(n), "url": url, "body": body}) for n, body in enumerate(bodies)
        )
        file = self.call("POST", "/v1/files", files={"file": content.encode()}, data={"purpose": "batch"}).json()
        batch = self.call("POST", "/v1/batches", json={"input_file_id": file["id"], "endpoint": url}).json()
        while batch["status"] in ("validating", "in_progress"):
            time.sleep(0.2)
            batch = self.call("GET", f"/v1/batches/{batch['id']}").json()
        assert batch["request_counts"] == {"total": LINES, "completed": LINES, "failed": 0}, batch
        lines = map(json.loads, self.call("GET", f"/v1/files/{batch['output_file_id']}/content").content.splitlines())
        return sorted(
            (int(line["custom_id"]), line["response"]["body"]["choices"][0]["message"]["content"]) for line in lines
        )


def repeat(ask, expected, done):
    for count in itertools.count():
        if done.is_set():
            return count
        seed = random.choice(list(expected))
        assert ask(seed) == expected[seed]
    raise AssertionError


@pytest.mark.timeout(FAULTS * 10 + 300)
def test_jobs_outlive_their_gateways(tmp_path):
    model, done, blows, claimed = save_quick_chat_model(tmp_path / "model"), threading.Event(), Counter(), Counter()
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(Redis(tmp_path, "--appendonly", "yes"))
        render, worker = (stack.enter_context(Tercet(tmp_path, name, model, *QUICK)) for name in ("render", "worker"))
        flags = "--render", render.ready().address, "--workers", worker.ready().address, "--redis-url", redis.url
        flags += "--takeover-timeout", 0.6, "--shutdown-timeout", 0, "--max-batch-concurrency", 4
        gateways = [stack.enter_context(Tercet(tmp_path, "gateway", *flags)).healthy() for _ in range(3)]
        client, numbers = Client(gateways), itertools.count()
        streams, batch = {seed: client.events(seed) for seed in range(SEEDS)}, {0: client.results(0)}
        assert [event["sequence_number"] for event in streams[0]] == list(range(len(streams[0])))
        pool = stack.enter_context(ThreadPoolExecutor(READERS + 4))
        readers = [pool.submit(repeat, client.events, streams, done) for _ in range(READERS)]
        readers.append(pool.submit(repeat, client.results, batch, done))
        stack.callback(done.set)

        def strike(victim):
            while next(numbers) < FAULTS and not any(one.done() for one in readers) and not done.is_set():
                time.sleep(random.uniform(0.2, 1.2))
                claims = victim.metric("tercet:claimed_jobs_total")
                victim.popen.send_signal(blow := random.choice(BLOWS))
                blows[blow.name] += 1
                if blow == signal.SIGSTOP:
                    time.sleep(random.uniform(0.5, 1.5))
                    victim.popen.send_signal(signal.SIGCONT)
                    continue
                victim.popen.wait(60)
                assert "Traceback" not in victim.log, victim.log
                claimed["jobs"] += claims
                victim.start()
                if victim is gateways[0] and random.random() < 0.25:
                    redis.kill()
                    redis.start()
                    blows["Redis"] += 1
                victim.healthy()

        for striker in as_completed([pool.submit(strike, gateway) for gateway in gateways]):
            striker.result()
        done.set()
        *responses, batches = (one.result() for one in readers)
        print(
            f"\nFaults: {dict(blows)}; taken over: {claimed['jobs']:.0f}",
            f"Responses: {sum(responses)}; lines: {batches * LINES}",
            sep="\n",
        )
        assert min(claimed["jobs"], sum(responses), batches) > 0
        eventually(lambda: not redis.client.keys("tercet:v1:jobs:*"), 120)
        for gateway in gateways:
            eventually(lambda gateway=gateway: gateway.server_load() == gateway.metric("tercet:jobs") == 0)
            assert "Traceback" not in gateway.log, gateway.log
