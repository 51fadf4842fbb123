"""A generation and its writer, driven in this process with no HTTP at all, against the same request over HTTP."""

import asyncio
import contextlib

import orjson
import pytest

from tercet.runtime.settings import GatewaySettings
from tercet_gateway.admission.controller import RequestAdmission
from tercet_gateway.admission.tenants import ANONYMOUS
from tercet_gateway.api.openai.chat import ChatRequest
from tercet_gateway.api.openai.chat_writer import ChatFormat
from tercet_gateway.api.openai.chunks import ChunkWriter
from tercet_gateway.api.openai.responses.request import ResponsesRequest
from tercet_gateway.api.openai.responses.writer import ResponseWriter
from tercet_gateway.protocol.request import Overrides
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.serving.pipeline import Pipeline
from tests.gateway.admission.gateways import until

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "seed": 3, "logprobs": True}


@pytest.fixture
async def core(quick_render, quick_worker):
    core = Gateway(GatewaySettings(render=[quick_render.ready().address], workers=[quick_worker.ready().address]))
    running = asyncio.create_task(core.run())
    await until(core.healthy)
    yield core
    running.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await running


@contextlib.asynccontextmanager
async def generating(core, body):
    with Pipeline(core, RequestAdmission(core.admission, ANONYMOUS)) as pipeline:
        yield await pipeline.generate(await pipeline.plan(body.to_request(Overrides())))


async def test_a_chat_body_is_the_one_that_http_gives(quick_server, core):
    async with generating(core, ChatRequest(**CHAT)) as generation:
        body = orjson.loads(orjson.dumps(await ChunkWriter(ChatFormat, generation, core.settings).body()))
    expected = quick_server.post("/v1/chat/completions", **CHAT)
    assert body["usage"]["completion_tokens"] == 8
    assert (body["choices"], body["system_fingerprint"]) == (expected["choices"], expected["system_fingerprint"])


async def test_a_responses_events_spell_the_text_that_http_gives(quick_server, core):
    fields = {"input": "Hello", "max_output_tokens": 8, "seed": 3}
    async with generating(core, body := ResponsesRequest(**fields, stream=True)) as generation:
        pieces, is_last = zip(*[item async for item in ResponseWriter(body, generation).stream()], strict=True)
    events = [orjson.loads(line[6:]) for line in b"".join(pieces).split(b"\n") if line.startswith(b"data: ")]
    text = "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
    assert text == quick_server.post("/v1/responses", **fields)["output"][0]["content"][0]["text"] != ""
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.incomplete")
    assert is_last.index(True) == len(pieces) - 1


class Outlet(list):
    """It is full after every third post, until something is sent."""

    room, posts = 3, 0

    def post(self, data):
        self.room, self.posts = self.room - 1, self.posts + 1
        assert self.room >= 0
        self.append(data)
        return self.room > 0


async def events_of(core, body, outlet=None):
    written = Outlet() if outlet is None else outlet
    async with generating(core, body) as generation:
        async for data, _ in ChunkWriter(ChatFormat, generation, core.settings).stream(
            None if outlet is None else outlet.post
        ):
            written.append(data)
            written.room = 3
    *events, done = b"".join(written).split(b"data: ")[1:]
    assert done == b"[DONE]\n\n"
    return [orjson.loads(event) for event in events]


def choice_of(events, index):
    chunks = [choice for event in events for choice in event["choices"] if choice["index"] == index]
    token_ids = [token_id for chunk in chunks for token_id in chunk.get("token_ids", ())]
    return "".join(chunk["delta"]["content"] for chunk in chunks), token_ids, chunks[-1]["finish_reason"]


@pytest.mark.parametrize("interval", [1, 3])
async def test_posted_events_keep_their_place_among_those_that_wait(core, interval):
    fields = {"logprobs": False, "stream": True, "max_tokens": 64, "ignore_eos": True, "n": 2}
    body = ChatRequest(**CHAT | fields, stream_interval=interval, return_token_ids=True)
    plain, posted = await events_of(core, body), await events_of(core, body, outlet := Outlet())
    assert outlet.posts > 3
    for index in range(2):
        assert choice_of(posted, index) == choice_of(plain, index)
        assert len(choice_of(posted, index)[1]) == 64


async def test_a_fault_in_a_posted_event_ends_its_stream_with_an_error(core):
    class Faulty(Outlet):
        def post(self, data):
            raise ValueError

    body = ChatRequest(**CHAT | {"logprobs": False, "max_tokens": 8000, "ignore_eos": True})
    assert (await events_of(core, body, Faulty()))[-1]["error"]["code"] == 500
    assert (core.in_progress, core.healthy()) == (0, True)


async def test_leaving_the_pipeline_early_aborts_the_sequences_and_releases_the_queue(core):
    [worker], queued = core.fleet.workers(), core.admission.limiter.meter("sequences", "quick")
    async with generating(core, ChatRequest(**CHAT | {"max_tokens": 8000, "ignore_eos": True})) as generation:
        await anext(generation.deltas())
        assert (core.in_progress, queued.own, worker.own_sequences) == (1, 1, 1)
    assert (core.in_progress, queued.own, worker.own_sequences) == (0, 0, 0)
    await until(lambda: worker.load.num_running == 0)
    assert generation.usage.completion_tokens < 8000
