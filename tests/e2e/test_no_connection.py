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


async def test_leaving_the_pipeline_early_aborts_the_sequences_and_releases_the_queue(core):
    [worker], queued = core.fleet.workers(), core.admission.limiter.meter("sequences", "quick")
    async with generating(core, ChatRequest(**CHAT | {"max_tokens": 8000, "ignore_eos": True})) as generation:
        await anext(generation.deltas())
        assert (core.in_progress, queued.own, worker.own_sequences) == (1, 1, 1)
    assert (core.in_progress, queued.own, worker.own_sequences) == (0, 0, 0)
    await until(lambda: worker.load.num_running == 0)
    assert generation.usage.completion_tokens < 8000
