"""Tenants and their limits, on three gateway processes that share a Redis. Each test has tenants of its own."""

import contextlib
import hashlib
import itertools
import json
import select
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPResponse

import anthropic
import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.admission.servers import GuardedRedis
from tests.support.clients import anthropic_client
from tests.support.processes import QUICK, Redis, Tercet, eventually

TENANTS = {
    "slots": {"max_concurrent_requests": 5},
    "requests": {"requests_per_minute": 7},
    "tokens": {"tokens_per_minute": 100},
    "doomed": {"max_concurrent_requests": 2},
    "serial": {"max_concurrent_requests": 1},
    "sdk": {"requests_per_minute": 2, "tokens_per_minute": 1000},
    "claude": {"requests_per_minute": 2, "tokens_per_minute": 1000},
    "settled": {"tokens_per_minute": 10_000},
    "leaver": {"tokens_per_minute": 10_000, "max_concurrent_requests": 1},
    "embedder": {"tokens_per_minute": 10, "max_concurrent_requests": 1},
    "urgent": {"highest_priority": -2},
    "flood": {},
    "light": {},
    "shop-a": {"cache_group": "shop"},
    "shop-b": {"cache_group": "shop"},
    "shop": {},
    "none-a": {"cache_group": "none"},
    "none-b": {"cache_group": "none"},
    "talker": {"tokens_per_minute": 200},
    "streamer": {"tokens_per_minute": 200},
    "billed": {},
    "ops": {"admin": True},
}
SHORT = {"prompt": list(range(100, 110)), "max_tokens": 5, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 8000, "stream": True}
ONE_TOKEN = {"logit_bias": {"50": 100}, "stop_token_ids": [50]}
PROBES = {"/health", "/ping", "/live", "/version", "/load", "/metrics"}


def key(tenant):
    return f"sk-secret-{tenant}"


def write(path, tenants):
    path.write_text(yaml.safe_dump({"tenants": {name: {"keys": [key(name)], **own} for name, own in tenants.items()}}))
    return path


def bearer(tenant):
    return {"Authorization": f"Bearer {key(tenant)}"}


def ask(gateway, tenant, path="/v1/completions", **body):
    return gateway.http.post(path, json=SHORT | body if path == "/v1/completions" else body, headers=bearer(tenant))


def endless(gateway, tenant):
    return gateway.http.stream("POST", "/v1/completions", json=ENDLESS, headers=bearer(tenant))


def admin_metric(gateway, name, **labels):
    families = text_string_to_metric_families(gateway.http.get("/metrics", headers=bearer("default")).text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def limits(response):
    return {name[12:]: value for name, value in response.headers.items() if name.startswith("x-ratelimit-")}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as redis:
        yield redis


@pytest.fixture(scope="module")
def tenants_file(tmp_path_factory):
    return write(tmp_path_factory.mktemp("tenants") / "tenants.yaml", TENANTS)


@pytest.fixture(scope="module")
def flags(store, tenants_file):
    """The timeout is so long that a busy machine cannot pass for an outage."""
    return (
        *("--tenants-file", tenants_file, "--api-key", key("default"), key("second"), "--max-num-queued-reqs", 10),
        *("--redis-url", store.url, "--redis-timeout", 20, "--log-level", "debug", "--enable-log-requests"),
    )


@pytest.fixture(scope="module")
def three(tmp_path_factory, quick_render, quick_worker, flags):
    command = "gateway", "--render", quick_render.address, "--workers", quick_worker.address, *flags
    with contextlib.ExitStack() as stack:
        gateways = [stack.enter_context(Tercet(tmp_path_factory.mktemp("gateway"), *command)) for _ in range(3)]
        for gateway in gateways:
            gateway.metric = partial(admin_metric, gateway)
        yield [gateway.healthy() for gateway in gateways]
        for gateway in gateways:
            assert "Traceback" not in gateway.log, gateway.log
            assert "sk-secret" not in gateway.log


def test_three_gateways_share_a_tenants_concurrency_and_rule_before_the_body(three, store):
    body = json.dumps(SHORT).encode()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: t\r\nAuthorization: Bearer {key('slots')}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )

    def status(connection):
        with HTTPResponse(connection) as response:
            response.begin()
            response.read()
            return response.status, response.getheader("retry-after")

    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(socket.create_connection(("127.0.0.1", one.port), 60)) for one in three * 10]
        for caller in callers:
            caller.sendall(head.encode())
        eventually(lambda: len(select.select(callers, [], [], 0)[0]) >= 25)
        refused = select.select(callers, [], [], 0)[0]
        assert [status(caller) for caller in refused] == [(429, "1")] * 25
        assert store.held("concurrent-requests") == 5
        for caller in set(callers) - set(refused):
            caller.sendall(body)
            assert status(caller) == (200, None)
    assert store.held("concurrent-requests") == 0


@pytest.mark.parametrize(("unit", "admitted", "left"), [("requests", 7, "0"), ("tokens", 6, "10")])
def test_three_gateways_share_a_tenants_minute(three, unit, admitted, left):
    with ThreadPoolExecutor(30) as pool:
        responses = list(pool.map(lambda gateway: ask(gateway, unit), three * 10))
    assert Counter(response.status_code for response in responses) == {200: admitted, 429: 30 - admitted}
    for gateway in three:
        refusal = ask(gateway, unit)
        assert (refusal.status_code, refusal.json()["error"]["type"]) == (429, "RateLimitError")
        assert 1 < int(refusal.headers["retry-after"]) <= 62
        assert limits(refusal).keys() == {f"{name}-{unit}" for name in ("limit", "remaining", "reset")}
        assert limits(refusal)[f"remaining-{unit}"] == left
    labels = {"tenant": unit, "reason": f"{unit}_per_minute"}
    assert sum(gateway.metric("tercet:tenant_rejections_total", **labels) for gateway in three) == 33 - admitted


def test_a_killed_gateways_slots_come_back(three, gateway, quick_render, quick_worker, flags, store):
    doomed = gateway([quick_render], [quick_worker], *flags)
    with endless(doomed, "doomed") as first, endless(doomed, "doomed") as second:
        assert (first.status_code, second.status_code) == (200, 200)
        doomed.kill()
    assert ask(three[0], "doomed").status_code == 429
    eventually(lambda: store.held("concurrent-requests") == store.held() == 0)
    with endless(three[0], "doomed") as first, endless(three[1], "doomed") as second:
        assert [first.status_code, second.status_code, ask(three[2], "doomed").status_code] == [200, 200, 429]


def test_one_request_after_another_is_never_refused(three):
    bodies = [{}, {"stream": True}, {"max_tokens": -1}, {"model": "none"}]
    turns = itertools.islice(zip(itertools.cycle(three), itertools.cycle(bodies)), 120)
    assert [ask(gateway, "serial", **body).status_code for gateway, body in turns] == [200, 200, 400, 404] * 30


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # of /v1/completions
def test_the_openai_sdk_reads_the_headers_and_the_refusals(three):
    def create(gateway, tenant="sdk", **body):
        with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key(tenant), max_retries=0) as client:
            return client.completions.with_raw_response.create(model="quick", prompt=SHORT["prompt"], **body)

    first = create(three[0], max_tokens=1)
    assert first.parse().usage.total_tokens == 11
    counts = {name: value for name, value in limits(first).items() if not name.startswith("reset")}
    assert counts == {
        "limit-requests": "2",
        "remaining-requests": "1",
        "limit-tokens": "1000",
        "remaining-tokens": "989",
    }
    assert all(1 < int(limits(first)[f"reset-{unit}"].removesuffix("s")) <= 61 for unit in ("requests", "tokens"))
    with pytest.raises(openai.BadRequestError, match="come to 1001 tokens; this key may use 1000 a minute"):
        create(three[1], max_tokens=991)
    with pytest.raises(openai.RateLimitError, match="limit of 2 requests per minute") as refusal:
        create(three[2], max_tokens=1)
    assert int(refusal.value.response.headers["retry-after"]) > 1
    with pytest.raises(openai.InternalServerError, match="max-num-queued-reqs") as refusal:
        create(three[0], "light", n=11)
    assert (refusal.value.status_code, refusal.value.response.headers["retry-after"]) == (503, "1")
    with pytest.raises(openai.AuthenticationError):
        create(three[0], "nobody")


def test_tokens_are_reserved_and_then_settled(three):
    """A stream's headers leave while its reservation stands, and a plain reply's once it is settled."""

    def left(response):
        return int(limits(response)["remaining-tokens"])

    assert left(ask(three[0], "settled", max_tokens=500, n=2, stream=True, **ONE_TOKEN)) == 10_000 - 10 - 2 * 500
    assert left(ask(three[1], "settled", max_tokens=500, **ONE_TOKEN)) == 10_000 - 12 - 11
    chat = {"messages": [{"role": "user", "content": "Hello"}], "n": 2, **ONE_TOKEN}
    usage = (plain := ask(three[2], "settled", "/v1/chat/completions", **chat)).json()["usage"]
    assert left(plain) == 10_000 - 23 - usage["total_tokens"]
    streamed = ask(three[0], "settled", "/v1/chat/completions", stream=True, **chat)
    assert left(streamed) == left(plain) - usage["prompt_tokens"] - 2 * 1024


def test_replies_with_no_max_tokens_end_when_the_minutes_tokens_are_spent(three):
    chat = {"messages": [{"role": "user", "content": "Hello"}], "n": 4, "ignore_eos": True}
    whole = ask(three[0], "talker", "/v1/chat/completions", **chat).json()
    assert [choice["finish_reason"] for choice in whole["choices"]] == ["length"] * 4
    assert 190 < whole["usage"]["total_tokens"] <= 200
    assert ask(three[1], "talker", "/v1/chat/completions", **chat).status_code == 429

    usage = {"stream": True, "stream_options": {"include_usage": True}}
    lines = ask(three[0], "streamer", "/v1/chat/completions", **chat | usage).text.split("\n\n")[:-2]
    *chunks, last = (json.loads(line.removeprefix("data: ")) for line in lines)
    ends = [choice["index"] for chunk in chunks for choice in chunk["choices"] if choice["finish_reason"] == "length"]
    assert (sorted(ends), 190 < last["usage"]["total_tokens"] <= 200) == ([0, 1, 2, 3], True)


def test_usage_is_billed_and_logged_by_tenant_and_model(three):
    front = three[0]

    def billed():
        labels = {"tenant": "billed", "model_name": "quick"}
        return [
            front.metric("tercet:usage_tokens_total", **labels, kind=kind) for kind in ("input", "cached", "output")
        ]

    def logged():
        return [line for line in map(json.loads, front.log.splitlines()) if line.get("tenant") == "billed"]

    assert (
        'kind="output",model_name="quick",tenant="billed"} 0' in front.http.get("/metrics", headers=bearer("ops")).text
    )
    for _ in range(2):
        ask(front, "billed", prompt=list(range(7000, 7070)), n=2)
    assert ask(front, "billed", n=11).status_code == 503
    assert billed() == [76, 64, 20]
    with endless(front, "billed") as response:
        next(response.iter_lines())
    _, completed, refused, aborted = eventually(lambda: len(lines := logged()) == 4 and lines)
    counts = {"outcome": "completed", "model": "quick", "prompt_tokens": 70, "cached_tokens": 64, "output_tokens": 10}
    assert counts.items() <= completed.items()
    assert 0 <= completed["queue_s"] <= completed["first_token_s"]
    assert (refused["outcome"], refused["status"], aborted["outcome"]) == ("refused", 503, "aborted")
    assert "outcome=aborted tenant=billed model=quick" in aborted["message"]
    assert billed() == [86, 64, 20 + aborted["output_tokens"]]


def test_cache_write_tokens_are_the_whole_blocks_that_a_prompt_adds(three):
    bodies = [ask(three[0], "light", "/v1/responses", input="la " * 70, max_output_tokens=1).json() for _ in range(2)]
    cacheable = bodies[0]["usage"]["input_tokens"] // 32 * 32
    details = [body["usage"]["input_tokens_details"] for body in bodies]
    assert [one["cached_tokens"] + one["cache_write_tokens"] for one in details] == [cacheable] * 2
    assert details[0]["cache_write_tokens"] >= 64 > details[1]["cache_write_tokens"]


def test_embeddings_are_not_sent_to_a_worker_when_the_queue_has_no_room(three, store):
    """The worker takes none, so a request that reaches it is a 400."""
    embeds = {"prompt": None, "prompt_embeds": "AAAA", "n": 3}
    eventually(lambda: store.held() == 0)
    with contextlib.ExitStack() as stack:
        assert {stack.enter_context(endless(three[1], "flood")).status_code for _ in range(8)} == {200}
        assert ask(three[0], "light", **embeds).status_code == 503
    eventually(lambda: store.held() == 0)
    assert ask(three[0], "light", **embeds).status_code == 400


def test_a_client_that_hangs_up_pays_for_what_was_generated(three, store):
    with endless(three[0], "leaver") as response:
        assert limits(response)["remaining-tokens"] == "1990"
        next(response.iter_lines())
    used = eventually(lambda: three[0].metric("tercet:tenant_tokens_total", tenant="leaver"))
    assert 10 < used < 8010
    eventually(lambda: store.held("concurrent-requests") == store.held() == 0)
    assert limits(ask(three[1], "leaver"))["remaining-tokens"] == str(10_000 - int(used) - 15)


def test_pooling_is_charged_for_its_inputs(start, gateway, quick_model, flags):
    embed = quick_model, *QUICK, "--convert", "embed", "--runner", "pooling"
    front = gateway([start("render", *embed)], [start("worker", *embed, "--kernels", "reference")], *flags)
    sizes = [(3, 4), (4,), (11,), (3,)]
    replies = [ask(front, "embedder", "/v1/embeddings", input=[" a" * n for n in size]) for size in sizes]
    found = [(reply.status_code, limits(reply)["remaining-tokens"]) for reply in replies]
    assert found == [(200, "3"), (429, "3"), (400, "3"), (200, "0")]
    assert admin_metric(front, "tercet:usage_tokens_total", tenant="embedder", kind="input") == 10


def test_the_priority_ceiling(three):
    asked = [("light", 0), ("light", -1), ("urgent", -2), ("urgent", -3), ("default", -1000)]
    replies = [ask(three[0], tenant, priority=priority) for tenant, priority in asked]
    assert [reply.status_code for reply in replies] == [200, 400, 200, 400, 200]
    assert replies[1].json()["error"]["param"] == "priority"
    by_header = three[0].http.post("/v1/completions", json=SHORT, headers=bearer("light") | {"X-Vllm-Priority": "-1"})
    assert by_header.status_code == 400


def test_tenants_share_a_prefix_cache_only_within_a_group(three):
    def cached(gateway, tenant, **body):
        usage = ask(gateway, tenant, prompt=list(range(7000, 7070)), **body).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    order = ["light", "light", "flood", "default", "shop-a", "shop-b", "shop"]
    assert list(map(cached, itertools.cycle(three), order)) == [0, 64, 0, 0, 0, 64, 0]
    order = ["none-a", "none-b", "second", "second"]
    assert list(map(cached, itertools.cycle(three), order)) == [0, 0, 0, 64]
    assert cached(three[0], "shop-b", cache_salt="own") == 0


def test_a_light_tenant_gets_in_beside_one_that_has_filled_the_queue(three, store):
    eventually(lambda: store.held() == 0)
    with contextlib.ExitStack() as stack:
        flood = [stack.enter_context(endless(gateway, "flood")) for gateway in three * 4]
        assert [response.status_code for response in flood] == [200] * 8 + [503] * 4
        assert flood[-1].headers["retry-after"] == "1"
        assert ask(three[0], "light").json()["usage"]["completion_tokens"] == 5
        assert ask(three[0], "flood").status_code == 503
    eventually(lambda: store.held() == 0)


@pytest.mark.parametrize("path", ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"])
def test_only_an_admin_reaches_the_adapter_routes(three, path):
    replies = [ask(three[0], tenant, path, lora_name="a", lora_path="a") for tenant in ("light", "ops", "default")]
    assert [reply.status_code for reply in replies] == [403, 404, 404]
    assert "--allow-runtime-lora-updating" in replies[1].text


def test_anthropics_client_is_known_by_its_key_and_meets_the_same_limits(three):
    body = {"model": "quick", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
    with pytest.raises(anthropic.AuthenticationError):
        anthropic_client(three[0], key("nobody")).messages.create(**body)
    client = anthropic_client(three[0], key("claude"))
    # This client sends its key as a bearer token, and earlier ones in x-api-key.
    earlier = client.with_options(auth_token="for another service", default_headers={"X-Api-Key": key("claude")})
    usage = earlier.messages.create(**body).usage
    response = ask(three[0], "claude", "/v1/responses", input="Hi", max_output_tokens=3).json()
    used = usage.input_tokens + usage.output_tokens + response["usage"]["total_tokens"]
    assert three[0].metric("tercet:tenant_tokens_total", tenant="claude") == used
    with pytest.raises(anthropic.RateLimitError) as refusal:
        client.messages.create(**body)
    assert (refusal.value.body["error"]["type"], "retry-after" in refusal.value.response.headers) == (
        "rate_limit_error",
        True,
    )


def test_keys_guard_every_route_but_the_probes(three):
    http = three[0].http
    paths = http.get("/openapi.json", headers=bearer("light")).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert {*PROBES, "/tokenize", "/pooling", "/v1/models"} < paths.keys()
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/none"), ("get", "/health/more")]:
        for headers in ({}, bearer("nobody")):
            response = http.request(method, path, headers=headers)
            if path in PROBES:
                assert response.status_code == 200
            elif path.startswith("/v1/messages"):
                assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")
            else:
                assert (response.status_code, response.json()) == (401, {"error": "Unauthorized"}), path
    light, hashed = key("light"), hashlib.sha256(key("light").encode()).hexdigest()
    good, bad = [f"bearer {light}", f"Bearer  {light}"], [light, f"Basic {light}", "Bearer", f"Bearer sha256:{hashed}"]
    statuses = [http.get("/v1/models", headers={"Authorization": value}).status_code for value in good + bad]
    assert statuses == [200] * 2 + [401] * 4


def test_keys_are_in_no_log_metric_or_redis_command(three, store, quick_render, quick_worker):
    with store.client.monitor() as monitor:
        assert [ask(three[0], tenant).status_code for tenant in ("serial", "default", "nobody")] == [200, 200, 401]
        store.client.echo("end")
        commands = "\n".join(iter(lambda: monitor.next_command()["command"], "ECHO end"))
    metrics = three[0].http.get("/metrics", headers=bearer("default")).text
    assert "concurrent-requests:serial" in commands
    assert 'tenant="serial"' in metrics
    everything = "".join([commands, metrics, *(process.log for process in (*three, quick_render, quick_worker))])
    assert "sk-secret" not in everything
    assert hashlib.sha256(key("serial").encode()).hexdigest()[:16] not in everything


def test_the_file_is_followed_and_a_mistake_keeps_no_revoked_key_alive(three, tenants_file):
    def statuses(tenant):
        return [gateway.http.get("/v1/models", headers=bearer(tenant)).status_code for gateway in three]

    write(tenants_file, TENANTS | {"new": {"requests_per_minute": 1}})
    eventually(lambda: statuses("new") == [200] * 3)
    tenants_file.write_text(f"tenants:\n  new:\n    keys: [{key('new')}]\n    weight: {key('misplaced')}\n")
    for gateway in three:
        gateway.wait_for(f"{tenants_file}: tenant new, weight")
    assert (statuses("light"), three[0].metric("tercet:tenants_file_stale")) == ([401] * 3, 1)
    assert [ask(gateway, "new").status_code for gateway in three] == [200, 429, 429]
    write(tenants_file, TENANTS)
    eventually(lambda: statuses("new") == [401] * 3)
    assert (statuses("light"), three[0].metric("tercet:tenants_file_stale")) == ([200] * 3, 0)


def test_fail_closed_shows_in_health_and_ends_unaided(gateway, quick_render, quick_worker, tmp_path):
    with GuardedRedis(tmp_path, password="s3cret") as redis:
        closing = "--redis-url", f"redis://:s3cret@{redis.address}", "--redis-fail-closed", "--redis-timeout", 20
        front = gateway([quick_render], [quick_worker], *closing, "--log-level", "debug")
        assert (ask(front, "anyone").status_code, front.metric("tercet:redis_up")) == (200, 1)
        redis.kill()
        refusal = ask(front, "anyone")
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert (front.health(), front.http.get("/live").status_code, front.metric("tercet:redis_up")) == (503, 200, 0)
        redis.start()
        assert ask(front.healthy(), "anyone").status_code == 200
        assert "s3cret" not in front.log
