"""Event streams on the gateway's own connections, read by a real HTTP client."""

import asyncio
import contextlib
import socket
from functools import partial

import aiohttp
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Route

from tercet.runtime.settings import GatewaySettings
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.web.body_stream import get_body_stream
from tercet_gateway.web.connection import Connection
from tercet_gateway.web.responses import KEEP_ALIVE, EventStreamResponse
from tests.gateway.admission.gateways import until


@contextlib.asynccontextmanager
async def serving(events, **flags):
    async def endpoint(http):
        return EventStreamResponse(events(get_body_stream(http).post), lambda error: b"")

    app, settings = Starlette(routes=[Route("/", endpoint)]), GatewaySettings(render=["127.0.0.1:1"], **flags)
    app.state.settings, protocol = settings, partial(Connection, Gateway(settings))
    server = uvicorn.Server(uvicorn.Config(app, http=protocol, ws="none", lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server.serve([listener]))
        async with aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
            yield client, server.server_state.connections
        server.should_exit = True
        await running


async def test_what_is_posted_and_what_is_yielded_come_in_order_and_not_for_head():
    async def events(post):
        post(b"1")
        yield b"2", False
        post(b"3")
        post(b"")
        await asyncio.sleep(0)
        post(b"4")
        yield b"5", True

    async with serving(events) as (client, connections):
        async with client.head("/") as response:
            assert response.status == 200
        async with client.get("/") as response:
            assert await response.read() == b"12345"
        assert len(connections) == 1


async def test_a_client_that_does_not_read_stops_the_posts_until_it_does():
    posted, steps = [], []

    async def events(post):
        has_room = True
        while has_room:
            posted.append(b"%08d" % len(posted) * 8192)
            has_room = post(posted[-1])
            await asyncio.sleep(0)
        steps.append("full")
        yield b"", False
        steps.append("drained")
        yield b"end", True

    async with serving(events) as (client, _), client.get("/") as response:
        await until(lambda: steps)
        assert steps == ["full"]
        assert await response.read() == b"".join(posted) + b"end"


async def test_a_silent_stream_is_kept_alive():
    seen = asyncio.Event()

    async def events(_):
        await seen.wait()
        yield b"end", True

    async with serving(events, sse_keep_alive_interval=0.01) as (client, _), client.get("/") as response:
        assert await response.content.readuntil(b"\n\n") == KEEP_ALIVE
        seen.set()
        assert (await response.read()).replace(KEEP_ALIVE, b"") == b"end"
