"""Usage and budgets, on gateway processes. The reference is what the replies themselves say."""

import contextlib
import csv
import io
import json
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tercet.cli.serve import main as serve
from tercet.runtime.settings import ServeSettings
from tercet_gateway.usage.records import today
from tests.e2e.test_tenants import ENDLESS, SHORT, ask, bearer, key, write
from tests.support.clients import anthropic_client
from tests.support.processes import Redis, Tercet, eventually

BUDGET, PROMPT = 25_000, list(range(100, 340))
TENANTS = {
    "capped": {"tokens_per_day": BUDGET},
    "talker": {"tokens_per_month": 150},
    "orphan": {"tokens_per_day": 9000},
    "batcher": {"tokens_per_day": 40},
    **{name: {} for name in ("varied", "leaver", "-1", "plain")},
    "ops": {"admin": True},
}
COUNTS = ("requests", "input_tokens", "cached_tokens", "output_tokens")


def report(gateway, caller, **filters):
    return gateway.http.get("/v1/usage", params=filters, headers=bearer(caller))


def total(gateway, caller):
    return Counter(report(gateway, caller).raise_for_status().json()["total"])


def counts_of(usage):
    prompt, output = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    cached = usage.get(f"{prompt}_tokens_details", {}).get("cached_tokens", 0)
    values = 1, usage[f"{prompt}_tokens"] - cached, cached, usage[f"{output}_tokens"]
    return Counter(dict(zip(COUNTS, values, strict=True)))


def tokens(counts):
    return counts.total() - counts["requests"]


def sdk(gateway, tenant, **options):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key(tenant), **options)


@pytest.fixture(autouse=True)
def within_one_day():
    eventually(lambda: time.time() % 86400 < 86400 - 120, 130)


@pytest.fixture(scope="module")
def command(tmp_path_factory, quick_render, quick_worker):
    tenants = write(tmp_path_factory.mktemp("tenants") / "tenants.yaml", TENANTS)
    services = "--render", quick_render.address, "--workers", quick_worker.address
    return "gateway", *services, "--tenants-file", tenants, "--api-key", key("first"), key("second")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as redis:
        yield redis


@pytest.fixture(scope="module")
def three(tmp_path_factory, command, store):
    """One test kills the last. The timeout is so long that a busy machine cannot pass for an outage."""
    folder, redis = tmp_path_factory.mktemp("gateways"), ("--redis-url", store.url, "--redis-timeout", 20)
    with contextlib.ExitStack() as stack:
        gateways = [stack.enter_context(Tercet(folder, *command, *redis)) for _ in range(3)]
        yield [gateway.healthy() for gateway in gateways]
        for gateway in gateways:
            assert "Traceback" not in gateway.log, gateway.log


def test_three_gateways_keep_a_daily_budget_though_one_is_killed(three, store):
    *living, doomed = three
    each, budget_key = len(PROMPT) + 10, f"tercet:v1:tokens-per-day:capped:{today()}"

    def call(gateway, times=BUDGET):
        """Until the budget is spent."""
        used = Counter()
        while used["requests"] < times:
            if (reply := ask(gateway, "capped", prompt=PROMPT, max_tokens=10)).is_success:
                used += counts_of(reply.json()["usage"])
            elif reply.json()["error"]["type"] == "insufficient_quota":
                break
            else:
                assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
                time.sleep(0.5)
        return used

    with ThreadPoolExecutor(6) as pool:
        early = sum(pool.map(call, three * 2, [5] * 6), Counter())
        eventually(lambda: total(living[0], "capped") == early)
        orphan = start_orphan(doomed, store)
        with doomed.http.stream("POST", "/v1/completions", json=ENDLESS, headers=bearer("capped")) as cut_off:
            last_moments = call(doomed, 2)
            assert (cut_off.status_code, last_moments["requests"]) == (200, 2)
            callers = [pool.submit(call, gateway) for gateway in living * 2]
            doomed.kill()  # the others get what it had reserved when its lease ends
        survivors = sum((caller.result() for caller in callers), Counter())
    reported = total(living[1], "capped")
    assert early + survivors <= reported <= early + survivors + last_moments
    assert reported["cached_tokens"] > 0
    assert tokens(reported) == BUDGET == int(store.client.hget(budget_key, "spent")) == each * reported["requests"]
    assert total(living[0], "capped") == reported

    responses = sdk(living[0], "orphan").responses
    eventually(lambda: responses.retrieve(orphan).status != "in_progress")
    failed = responses.retrieve(orphan)
    assert (failed.status, "has spent its budget" in failed.error.message) == ("failed", True)
    eventually(lambda: total(living[0], "orphan") == counts_of(failed.usage.model_dump()))


def start_orphan(gateway, store):
    """A background response, whose budget is spent by the time that another gateway takes it over."""
    options = {"max_output_tokens": 8000, "extra_body": {"ignore_eos": True}, "background": True, "stream": True}
    with sdk(gateway, "orphan").responses.create(model="quick", input="Tea", **options) as events:
        created = next(events)
        next(event for event in events if event.type == "response.output_text.delta")
    store.client.hset(budget := f"tercet:v1:tokens-per-day:orphan:{today()}", "spent", 9000)
    store.client.persist(budget)  # or it would go with its lease
    return created.response.id


def test_every_kind_of_request_is_recorded_once(three):
    one, other, _ = three
    client, messages, usages = sdk(one, "varied"), [{"role": "user", "content": "Tea, please. " * 9}], []
    chat = {"model": "quick", "messages": messages, "max_tokens": 3}
    usages.append(client.chat.completions.create(**chat, n=2).usage)
    *_, last = client.chat.completions.create(**chat, stream=True, stream_options={"include_usage": True})
    usages.append(last.usage)
    background = client.responses.create(model="quick", input="Tea", max_output_tokens=16, background=True)
    usages.append(eventually(lambda: client.responses.retrieve(background.id).usage))
    expected = sum((counts_of(usage.model_dump()) for usage in usages), Counter())
    expected += counts_of(ask(one, "varied", prompt=["a", "b c"]).json()["usage"])
    questions = {"hot": {"type": "noul", "instructions": "Is it hot?"}}
    decided = one.http.post(
        "/v1/systemone", json={"state": "Tea", "questions": questions, "cache_salt": "new"}, headers=bearer("varied")
    )
    expected += counts_of(decided.raise_for_status().json()["usage"])
    for line in results(client, finished(client, start_batch(client, 3))):
        expected += counts_of(line["response"]["body"]["usage"])
    assert ask(one, "varied", max_tokens=-5).status_code == 400
    assert ask(one, "varied", "/tokenize", prompt="free").is_success
    assert expected["requests"] == 8
    eventually(lambda: total(other, "varied") == expected)

    with one.http.stream("POST", "/v1/completions", json=ENDLESS, headers=bearer("leaver")) as stream:
        next(stream.iter_lines())
    left = eventually(lambda: +total(one, "leaver"))
    assert (left["requests"], left["input_tokens"]) == (1, len(SHORT["prompt"]))
    assert 0 < left["output_tokens"] < ENDLESS["max_tokens"]


def start_batch(client, count):
    lines = [{"custom_id": str(n), "method": "POST", "url": "/v1/completions", "body": SHORT} for n in range(count)]
    file = client.files.create(file=("lines.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")


def finished(client, batch):
    eventually(lambda: client.batches.retrieve(batch.id).status in ("completed", "cancelled"))
    return client.batches.retrieve(batch.id)


def results(client, batch):
    return [json.loads(line) for line in client.files.content(batch.output_file_id).text.splitlines()]


def test_a_batch_waits_at_the_end_of_the_budget_and_can_be_cancelled(three):
    batch = start_batch(client := sdk(three[0], "batcher"), 5)
    eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed == 2)
    assert client.batches.cancel(batch.id).status == "cancelling"
    assert len(results(client, finished(client, batch))) == 2
    eventually(lambda: tokens(total(three[0], "batcher")) == 30)


def test_a_reply_ends_with_the_budget_and_sdks_do_not_try_again(three):
    gateway, messages = three[0], [{"role": "user", "content": "Tea"}]
    client = sdk(gateway, "talker", max_retries=3)
    reply = client.chat.completions.create(model="quick", messages=messages, extra_body={"ignore_eos": True})
    assert reply.choices[0].finish_reason == "length"
    assert 140 < reply.usage.total_tokens == tokens(total(gateway, "talker")) <= 150
    with pytest.raises(openai.RateLimitError, match="150 tokens per month") as refusal:
        client.responses.create(model="quick", input="Tea", background=True)
    assert refusal.value.type == "insufficient_quota"
    assert refusal.value.request.headers["x-stainless-retry-count"] == "0"
    renewal = time.gmtime(time.time() + int(refusal.value.response.headers["retry-after"]))
    assert (renewal.tm_mday, renewal.tm_hour) == (1, 0)
    claude = anthropic_client(gateway, key("talker")).with_options(max_retries=3)
    with pytest.raises(anthropic.RateLimitError) as refusal:
        claude.messages.create(model="quick", messages=messages, max_tokens=1)
    assert refusal.value.request.headers["x-stainless-retry-count"] == "0"


def test_who_sees_what_in_a_file_that_outlives_the_gateway(start, command, tmp_path):
    gateway, began = start(*command, "--usage-file", tmp_path / "usage").healthy(), int(time.time())
    callers = {"first": 1, "second": 2, "-1": 3, "plain": 4, "batcher": 25}
    for caller, length in callers.items():
        assert ask(gateway, caller, max_tokens=length).is_success
    gateway.popen.send_signal(signal.SIGINT)
    assert gateway.popen.wait(60) == 0
    gateway.start()
    assert ask(gateway.healthy(), "batcher").json()["error"]["type"] == "insufficient_quota"

    def seen(caller, **filters):
        return sorted(row["output_tokens"] for row in report(gateway, caller, **filters).json()["data"])

    assert (seen("ops"), seen("plain"), seen("second")) == ([1, 2, 3, 4, 25], [4], [2, 3, 4, 25])
    keys = gateway.http.get("/v1/keys", headers=bearer("ops")).json()["data"]
    first, second = (report(gateway, one, tenant="default").json()["data"][0]["key"] for one in ("first", "second"))
    assert (seen("ops", key=first), seen("second", key=first), seen("ops", model="other")) == ([1], [], [])
    assert seen("ops", end="2020-02-29") == seen("ops", start="0001-01-01", end="0001-01-02") == []
    assert seen("ops", end="9999-12-31") == []
    used = {one["tenant"] for one in keys if began <= (one["last_used_at"] or 0) <= time.time()}
    assert (len(keys), used) == (len(TENANTS) + 2, {"default", "-1", "plain", "batcher", "ops"})
    listed = gateway.http.get("/v1/keys", headers=bearer("second")).text
    assert (first in listed, second in listed, "sk-secret" in listed) == (False, True, False)
    assert gateway.http.get("/v1/keys", headers=bearer("plain")).status_code == 403
    assert report(gateway, "plain", tenant="ops").status_code == 403
    for wrong in ({"start": "2020-01-01"}, {"start": "9999-01-01"}, {"end": "86400"}, {"tenants": "x"}, {"format": ""}):
        assert report(gateway, "ops", **wrong).status_code == 400

    table = list(csv.DictReader(io.StringIO(report(gateway, "ops", format="csv").content.decode("utf-8-sig"))))
    rows = report(gateway, "ops").json()["data"]
    assert (table[0]["tenant"], rows[0]["tenant"]) == ("'-1", "-1")
    assert table[1:] == [{name: str(value) for name, value in row.items()} for row in rows[1:]]
    assert "Traceback" not in gateway.log


def test_the_file_of_tercet_serve_is_its_ports_own_and_a_job_has_none(tmp_path, monkeypatch, caplog):
    def given_to_gateway(job=None, **flags):
        def stop(settings):
            raise LookupError(settings.usage_file)

        monkeypatch.setattr(serve, "settings_per_model", stop)
        with pytest.raises(LookupError) as stopped:
            serve.run(ServeSettings(model="m", **flags), job)
        return stopped.value.args[0]

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    assert given_to_gateway(port=81) == f"{tmp_path}/.local/state/tercet/usage-81.sqlite3"
    assert given_to_gateway(usage_file="mine") == "mine"
    assert given_to_gateway(redis_url="unix:///redis") is None
    assert given_to_gateway(print, usage_file="mine") == "off"
    (file := tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(file))
    assert given_to_gateway() == "off"
    assert "give --usage-file" in caplog.text
