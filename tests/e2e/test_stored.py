"""Stored and background responses, through the OpenAI SDK, on gateways that share a Redis."""

import itertools
import json
import signal
import time

import openai
import pytest

import agents
from tests.support.clients import openai_client, without
from tests.support.models import CHAT_MODEL
from tests.support.processes import Redis, Tercet, eventually
from tests.support.tools import TEMPLATE

KEYS = "--api-key", "unused", "another-key"
NUMBERS = {
    "type": "array",
    "items": {"type": "integer", "minimum": 100, "maximum": 999},
    "minItems": 14,
    "maxItems": 14,
}
SCHEMA = {"type": "object", "properties": {"numbers": NUMBERS}, "required": ["numbers"]}
KINDS = {
    "text": {"max_output_tokens": 80, "top_logprobs": 1, "extra_body": {"ignore_eos": True}},
    "schema": {"text": {"format": {"type": "json_schema", "name": "numbers", "schema": SCHEMA}}},
    "tools": {"tools": [{"type": "function", "name": "dial", "parameters": SCHEMA}], "tool_choice": "required"},
    "reasoning": {
        "max_output_tokens": 80,
        "extra_body": {
            "ignore_eos": True,
            "chat_template_kwargs": {"enable_thinking": True},
            "thinking_token_budget": 40,
        },
    },
}
LONG = {"model": "quick", "input": "Go", "max_output_tokens": 1500, "extra_body": {"ignore_eos": True, "seed": 1}}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, quick_render, quick_worker):
    """Starts a gateway for the real model and the quick one."""
    logs, parsers = tmp_path_factory.mktemp("stored"), ("--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")
    with (
        Redis(logs) as redis,
        Tercet(logs, "render", CHAT_MODEL, "--chat-template", TEMPLATE, *parsers) as render,
        Tercet(logs, "worker", CHAT_MODEL) as worker,
    ):
        services = "--render", render.ready().address, quick_render.ready().address
        services += "--workers", worker.ready().address, quick_worker.ready().address

        def gateway(*flags, url=redis.url):
            shared = ("--redis-url", url) if url else ()
            return Tercet(logs, "gateway", *services, *shared, *KEYS, "--takeover-timeout", 2, *flags)

        yield gateway


def whole(gateway):
    gateway.http.headers["Authorization"] = "Bearer unused"
    eventually(lambda: gateway.healthy().metric("tercet:workers") == gateway.metric("tercet:renders") == 2)
    return gateway


@pytest.fixture(scope="module")
def pair(fleet):
    with fleet() as one, fleet() as other:
        yield whole(one), whole(other)
        assert "Traceback" not in one.log + other.log, one.log + other.log


@pytest.fixture(scope="module")
def clients(pair):
    return [openai_client(gateway).responses for gateway in pair]


def ask(client, text, **options):
    return client.create(**{"model": "quick", "input": text, "max_output_tokens": 4, "temperature": 0} | options)


def test_a_conversation_goes_on_at_any_gateway_as_if_it_were_sent_whole(pair, clients):
    previous, items = openai.omit, []
    for client, text in zip(itertools.cycle(clients), ("I am Ada.", "Who am I?", "Again?")):
        items.append({"role": "user", "content": text})
        options = {"model": CHAT_MODEL, "instructions": f"Turn {len(items)}.", "max_output_tokens": 12}
        reply, expected = (
            ask(client, text, previous_response_id=previous, **options),
            ask(client, items, store=False, **options),
        )
        assert (reply.output_text, reply.usage.input_tokens) == (expected.output_text, expected.usage.input_tokens)
        assert (reply.store, expected.store, reply.previous_response_id) == (True, False, previous or None)
        assert [one.retrieve(reply.id) for one in clients] == [reply, reply]
        previous, items = reply.id, [*items, *reply.output]
    with pytest.raises(openai.NotFoundError, match="`store` was false"):
        clients[0].retrieve(expected.id)
    listed = list(clients[1].input_items.list(reply.id, order="asc", limit=2))
    assert [(item.role, item.content[0].text) for item in listed[::2]] == [
        ("user", one["content"]) for one in items[::2]
    ]
    assert [item.id for item in clients[0].input_items.list(reply.id)] == [item.id for item in listed[::-1]]
    references = [{"type": "item_reference", "id": item.id} for item in listed[:-1]] + [{"id": listed[-1].id}]
    assert ask(clients[1], references, **options).output_text == reply.output_text
    counted = clients[0].input_tokens.count(model=CHAT_MODEL, previous_response_id=reply.id, input="More")
    assert counted.input_tokens > reply.usage.input_tokens
    assert pair[0].metric("tercet:http_responses_total", route="/v1/responses/{response_id}/input_items") == 1


async def test_an_agent_calls_tools_with_each_turn_at_another_gateway(pair):
    called, paths, ports = [], [], itertools.cycle(gateway.port for gateway in pair)

    @agents.function_tool
    def set_alarm(hour: int) -> str:
        """Sets the alarm."""
        called.append(hour)
        return "The alarm is set."

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Tells the weather."""
        called.append(city)
        return "Say: it is 23 degrees."

    async def balance(request):
        request.url = request.url.copy_with(port=next(ports))
        paths.append((request.url.port, json.loads(request.content).get("previous_response_id")))

    http = openai.DefaultAsyncHttpxClient(event_hooks={"request": [balance]})
    async with openai.AsyncOpenAI(base_url=f"{pair[0].url}/v1", api_key="unused", http_client=http) as client:
        settings = agents.ModelSettings(temperature=0, max_tokens=200)
        model, config = agents.OpenAIResponsesModel(CHAT_MODEL, client), agents.RunConfig(tracing_disabled=True)
        agent = agents.Agent(name="Butler", model=model, model_settings=settings, tools=[set_alarm, get_weather])
        result = await agents.Runner.run(agent, "Wake me.", run_config=config, auto_previous_response_id=True)
    assert (set(called), "23" in result.final_output) == ({7, "Oslo"}, True)
    assert paths == [(pair[0].port, None), (pair[1].port, result.raw_responses[0].response_id)]


def test_to_another_key_nothing_exists(pair, clients):
    reply, stranger = ask(clients[0], "Hi", background=True), openai_client(pair[1], "another-key").responses
    list(clients[0].retrieve(reply.id, stream=True))
    [item] = clients[0].retrieve(reply.id).output
    for attempt in (
        *(stranger.retrieve, stranger.cancel, stranger.delete, stranger.input_items.list),
        lambda own: stranger.retrieve(own, stream=True),
        lambda own: ask(stranger, "Hi", previous_response_id=own),
        lambda _: ask(stranger, [{"type": "item_reference", "id": item.id}]),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt(reply.id)
    later = ask(clients[1], "More", previous_response_id=reply.id)
    clients[1].delete(reply.id)
    with pytest.raises(openai.NotFoundError, match=reply.id):
        ask(clients[0], "More", previous_response_id=later.id)


def test_a_callers_request_id_ends_the_id_and_is_no_key(clients):
    one, other = (ask(clients[0], text, extra_headers={"X-Request-Id": "a/b: c"}) for text in ("One", "Other"))
    assert (one.id.endswith("_a/b: c"), one.id != other.id, clients[1].retrieve(one.id)) == (True, True, one)


def test_a_chain_takes_room_in_proportion_to_its_length(fleet):
    with fleet(url=None) as alone:
        client, previous, sizes = openai_client(whole(alone)).responses, openai.omit, [0]
        for _ in range(2):
            for _ in range(100):
                previous = ask(client, "Go", previous_response_id=previous, max_output_tokens=1).id
            time.sleep(1.2)  # the gauge is read twice a second
            sizes.append(alone.metric("tercet:stored_bytes"))
    assert sizes[2] == pytest.approx(2 * sizes[1], rel=0.02)
    assert 0 < sizes[2] < 200 * 2500


def essence(events):
    assert [event.sequence_number for event in events] == list(range(len(events)))
    varying = "id", "item_id", "call_id", "created_at", "completed_at", "input_tokens_details"
    return without([event.model_dump() for event in events], *varying)


def billed(gateway):
    return gateway.metric("tercet:usage_tokens_total"), gateway.metric("tercet:tenant_tokens_total")


@pytest.mark.parametrize(
    ("kind", "blow"), [*((kind, signal.SIGKILL) for kind in KINDS), ("text", signal.SIGSTOP), ("tools", signal.SIGTERM)]
)
def test_a_stream_is_read_on_at_another_gateway(fleet, pair, clients, kind, blow):
    body = {"model": CHAT_MODEL, "input": "Name some numbers.", "background": True, "stream": True, **KINDS[kind]}
    body["extra_body"] = body.get("extra_body", {}) | {"seed": 3}
    expected = list(clients[0].create(**body))
    assert (kind == "reasoning") == ("response.reasoning_text.delta" in {event.type for event in expected})
    eventually(lambda: pair[0].metric("tercet:jobs") == 0)
    before = [billed(gateway) for gateway in pair]
    with fleet("--shutdown-timeout", 0) as doomed:
        events = list(itertools.islice(openai_client(whole(doomed)).responses.create(**body), 12))
        doomed.popen.send_signal(blow)
        events += clients[1].retrieve(own := events[0].response.id, stream=True, starting_after=11)
        if blow == signal.SIGSTOP:
            doomed.popen.send_signal(signal.SIGCONT)
            doomed.wait_for("has been taken over")
            assert billed(doomed) == (0, 0)
        assert "Traceback" not in doomed.log
    assert essence(events) == essence(expected)
    assert list(clients[0].retrieve(own, stream=True)) == events
    assert clients[0].retrieve(own) == events[-1].response
    assert len({event.item_id for event in events if hasattr(event, "item_id")}) == len(events[-1].response.output)
    eventually(lambda: not sum(gateway.metric("tercet:jobs") for gateway in pair))
    for which in (0, 1):
        assert (
            sum(billed(one)[which] - old[which] for one, old in zip(pair, before, strict=True))
            == events[-1].response.usage.total_tokens
        )


def test_cancel(clients):
    stream = clients[0].create(**LONG | {"model": CHAT_MODEL}, background=True, stream=True)
    events = list(itertools.islice(stream, 8))
    with pytest.raises(openai.BadRequestError, match="still in progress"):
        ask(clients[1], "More", previous_response_id=(own := events[0].response.id))
    assert clients[1].cancel(own).status == clients[0].cancel(own).status == "cancelled"
    *_, last = events = [*events, *stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (last.response.status, clients[1].retrieve(own)) == ("cancelled", last.response)
    assert last.response.output_text == "".join(getattr(event, "delta", "") for event in events)
    assert 0 < last.response.usage.output_tokens < 1500
    assert ask(clients[1], "More", previous_response_id=own).store
    clients[0].delete(running := clients[0].create(**LONG | {"model": CHAT_MODEL}, background=True).id)
    with pytest.raises(openai.NotFoundError):
        clients[1].retrieve(running)


def test_a_response_that_no_gateway_can_go_on_with_keeps_its_output(fleet, redis, gateway, quick_render, quick_worker):
    with fleet(url=redis.url) as doomed:
        stream = openai_client(whole(doomed)).responses.create(
            **LONG | {"model": CHAT_MODEL}, background=True, stream=True
        )
        created, *_ = itertools.islice(stream, 8)
        own = created.response.id
    other = gateway([quick_render], [quick_worker], "--redis-url", redis.url, *KEYS, "--takeover-timeout", 9)
    other.http.headers["Authorization"] = "Bearer unused"
    cancelled = (client := openai_client(other).responses).cancel(own)
    deltas = [event.delta for event in client.retrieve(own, stream=True) if hasattr(event, "delta")]
    assert (cancelled.status, cancelled.output_text, len(deltas) > 3) == ("cancelled", "".join(deltas), True)
    eventually(lambda: billed(other) == (cancelled.usage.total_tokens,) * 2)
    [row] = other.http.get("/v1/usage").json()["data"]
    assert (row["requests"], row["output_tokens"]) == (1, cancelled.usage.output_tokens)


def test_refusals(clients):
    plain = ask(clients[0], "Hi")
    for attempt, words in (
        (lambda: clients[0].cancel(plain.id), "Only a background"),
        (lambda: clients[0].retrieve(plain.id, stream=True), "Only a background"),
        (lambda: ask(clients[0], "Hi", background=True, store=False), "must be stored"),
        (lambda: ask(clients[0], "Hi " * 20_000, background=True), "too long"),
        (lambda: ask(clients[0], "Hi", conversation="conv_1"), "conversation is not supported"),
        (lambda: clients[0].input_items.list(plain.id, limit=101), "limit"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            attempt()


def test_what_cannot_be_stored_is_never_reported_as_stored(fleet, redis):
    with fleet("--max-stored-bytes-per-tenant", 12_000, url=redis.url) as small:
        client = openai_client(whole(small)).responses
        *_, error, failed = (
            client.with_raw_response.create(**LONG, background=True, stream=True)
            .http_response.read()
            .decode()
            .strip()
            .split("\n\n")
        )
        assert ("--max-stored-bytes-per-tenant" in error, "response.failed" in failed) == (True, True)
        for cause in ("--max-stored-bytes-per-tenant", "out of reach"):
            events = list(ask(client, "Hi " * 500, store=True, stream=True))
            assert {event.response.store for event in events if hasattr(event, "response")} == {False}
            assert cause in events[-1].response.store_error
            with pytest.raises(openai.InternalServerError, match=cause):
                ask(client, "Hi " * 500, background=True)
            redis.kill()
        assert "Traceback" not in small.log
