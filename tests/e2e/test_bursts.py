"""Many calls at once, and single requests that fill the body."""

import asyncio
import resource
from collections import Counter

import aiohttp
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc


async def test_thousands_of_tokenize_calls_at_once(quick_server):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def status():
        async with session.post("/tokenize", json={"prompt": "Ebb and flood"}) as response:
            await response.read()
            return response.status

    async with aiohttp.ClientSession(quick_server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        assert Counter(await asyncio.gather(*(status() for _ in range(3000)))) == {200: 3000}


@pytest.mark.parametrize("service", ["quick_render", "quick_worker"])
async def test_grpc_cancels_no_call_that_waits(request, service):
    process = request.getfixturevalue(service).ready()
    async with grpc.aio.insecure_channel(process.address, [("grpc.enable_http_proxy", 0)]) as channel:
        check, question = health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()
        await check(question)
        calls = [check(question) for _ in range(5000)]
        assert Counter([await call.code() for call in calls]) == {grpc.StatusCode.OK: 5000}
