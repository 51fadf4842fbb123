"""What the gateway, render, Redis and a worker's gRPC side cost, with an engine that only replays tokens. Linux only.

Everything but the engine is real and has default settings. Each round starts new gateways, so that their memory
shows what their streams need. Tokens that come faster than a gateway can write them share a write and cost less, so
the figures hold only while `tokens a write` stays near 1; raise --step-ms if it does not.
"""

import argparse
import asyncio
import contextlib
import gc
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import grpc
import psutil
import uvloop

import scrape
from harness import spare_port
from tercet.cli.bench.client import Server
from tercet.cli.bench.events import EventReader
from tercet.cli.bench.table import format_number
from tercet.cli.bench.workloads import Workload, sample_requests
from tercet.cli.main import allow_many_files
from tercet.v1 import worker_pb2 as pb
from tercet.v1.worker_pb2_grpc import WorkerStub

_STREAMS, _MANY = 256, 2560
_WHOLE = Workload("whole", _STREAMS, _STREAMS, 0, 16, 256)
_WARM_UP = Workload("warm-up", 8, 8, 0, 16, 2)
_CHAT = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "stream": True, "ignore_eos": True}
_CHATS, _PAUSE_S, _WINDOW_S, _START_S = 200, 0.005, 2, 120

Figures = dict[str, float]


class Service(NamedTuple):
    process: psutil.Process
    address: str

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    @property
    def cpu_s(self) -> float:
        """Of all its threads, and none of its children."""
        return sum(self.process.cpu_times()[:2])

    @property
    def writes(self) -> int:
        return int(self.process.io_counters().write_count)


@contextlib.contextmanager
def start(*command: object) -> Iterator[Service]:
    port = spare_port()
    with subprocess.Popen([*map(str, command), "--port", str(port)], stdout=subprocess.DEVNULL) as process:
        try:
            yield Service(psutil.Process(process.pid), f"127.0.0.1:{port}")
        finally:
            process.kill()


class Fleet:
    def __init__(self, stack: contextlib.ExitStack, model: str, step_ms: float) -> None:
        self.redis = stack.enter_context(start("redis-server", "--bind", "127.0.0.1", "--save", ""))
        self._flags = "--log-level", "warning", "--redis-url", f"redis://{self.redis.address}"
        self.render = stack.enter_context(start(sys.executable, "-m", "tercet", "render", model, *self._flags[:2]))
        replay = sys.executable, Path(__file__).with_name("replay_worker.py")
        # Ten times the streams get their tokens a tenth as often, so that one gateway can keep up with either.
        self.workers = {
            streams: stack.enter_context(
                start(*replay, step_ms * streams / _STREAMS, model, "--max-num-seqs", streams, *self._flags)
            )
            for streams in (_STREAMS, _MANY)
        }

    @contextlib.asynccontextmanager
    async def gateway(self, streams: int) -> AsyncIterator[tuple[Service, aiohttp.ClientSession]]:
        peers = "--render", self.render.address, "--workers", self.workers[streams].address
        with start(sys.executable, "-m", "tercet", "gateway", *peers, *self._flags) as gateway:
            async with aiohttp.ClientSession(gateway.url, connector=aiohttp.TCPConnector(limit=0)) as session:
                await self._await_health(gateway, session)
                await _run(gateway, _WARM_UP)
                yield gateway, session

    async def _await_health(self, gateway: Service, session: aiohttp.ClientSession) -> None:
        deadline, services = time.monotonic() + _START_S, (gateway, self.render, self.redis, *self.workers.values())
        while time.monotonic() < deadline and all(one.process.status() != psutil.STATUS_ZOMBIE for one in services):
            with contextlib.suppress(aiohttp.ClientConnectionError):
                async with session.get("/health") as response:
                    if response.ok:
                        return
            await asyncio.sleep(0.1)
        raise RuntimeError("A service did not start.")


async def _run(gateway: Service, workload: Workload) -> int:
    """Returns the number of tokens, each of which came in a chunk of its own."""
    server = await Server(gateway.url, chat=True).with_model()
    done = await server.run(sample_requests(workload, random.Random(), words=True), workload.concurrency)
    if done.failures:
        raise done.failures[0]
    return sum(len(answer.gaps_s) + 1 for answer in done.answers)


async def whole_requests(gateway: Service, worker: Service) -> Figures:
    gateway_s, worker_s, writes = gateway.cpu_s, worker.cpu_s, gateway.writes
    tokens = await _run(gateway, _WHOLE)
    return {
        "tokens a gateway CPU-second": tokens / (gateway.cpu_s - gateway_s),
        "tokens a CPU-second of the worker's gRPC side": tokens / (worker.cpu_s - worker_s),
        "tokens a write": tokens / (gateway.writes - writes),
    }


async def steady_streams(gateway: Service, session: aiohttp.ClientSession, worker: Service, count: int) -> Figures:
    """While all of them run, and none starts or ends."""
    idle_bytes, chunks, opening = gateway.process.memory_info().rss, 0, asyncio.Semaphore(64)

    async def open_stream() -> aiohttp.ClientResponse:
        async with opening:
            response = await session.post("/v1/chat/completions", json=_CHAT | {"max_tokens": 4000})
        response.raise_for_status()
        for _ in range(3):  # the role, and two tokens
            await response.content.readuntil(b"\n\n")
        return response

    async def read(opened: asyncio.Task[aiohttp.ClientResponse]) -> None:
        nonlocal chunks
        async with await opened as response:
            while data := await response.content.readany():
                chunks += data.count(b"data: ")
        raise RuntimeError("A stream ended early.")

    async with asyncio.TaskGroup() as group:
        openings = [group.create_task(open_stream()) for _ in range(count)]
        readers = [group.create_task(read(opened)) for opened in openings]
        await asyncio.wait(openings)
        await asyncio.sleep(0.3)  # for the tokens that were held up by the arrivals
        chunks, gateway_s, worker_s, writes = 0, gateway.cpu_s, worker.cpu_s, gateway.writes
        await asyncio.sleep(_WINDOW_S)
        figures = {
            "gateway CPU a token, µs": 1e6 * (gateway.cpu_s - gateway_s) / chunks,
            "worker's gRPC side's CPU a token, µs": 1e6 * (worker.cpu_s - worker_s) / chunks,
            "gateway memory a stream, KiB": (gateway.process.memory_info().rss - idle_bytes) / count / 1024,
            "tokens a write": chunks / (gateway.writes - writes),
        }
        if (running := sum(scrape.values(gateway.url, "vllm:num_requests_running").values())) != count:
            raise RuntimeError(f"Only {running} of {count} streams were running.")
        for reader in readers:
            reader.cancel()
    return figures


async def first_token(fleet: Fleet, gateway: Service, session: aiohttp.ClientSession) -> Figures:
    """One request at a time on open connections: through the gateway, and then straight to the same worker."""
    worker = fleet.workers[_STREAMS]
    services = {"gateway": gateway, "render": fleet.render, "Redis": fleet.redis, "worker's gRPC side": worker}
    before = {name: service.cpu_s for name, service in services.items()}
    through = await _median_ms(_through_gateway(session))
    costs = {f"{name} CPU a request, ms": 1000 * (one.cpu_s - before[name]) / _CHATS for name, one in services.items()}
    direct = await _median_ms(_straight_to(worker))
    times = {"through the gateway, ms": through, "straight to the worker, ms": direct}
    return {"added by gateway, render and Redis, ms": through - direct, **times, **costs}


async def _median_ms(waits_s: AsyncIterator[float]) -> float:
    return 1000 * statistics.median([wait_s async for wait_s in waits_s])


async def _through_gateway(session: aiohttp.ClientSession) -> AsyncIterator[float]:
    body = _CHAT | {"max_tokens": 1}
    for _ in range(_CHATS):
        await asyncio.sleep(_PAUSE_S)
        reader = EventReader(started := time.perf_counter())
        async with session.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
            while data := await response.content.readany():
                reader.feed(data, time.perf_counter())
        yield reader.arrivals[0] - started


async def _straight_to(worker: Service) -> AsyncIterator[float]:
    async with grpc.aio.insecure_channel(worker.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call: Any = WorkerStub(channel).Generate()
        await call.read()
        for number in range(1, _CHATS + 1):
            await asyncio.sleep(_PAUSE_S)
            sequence = pb.Sequence(id=number, prompt_token_ids=range(1000, 1036), sampling=pb.Sampling(max_tokens=1))
            started = time.perf_counter()
            await call.write(pb.GenerateRequest(starts=[sequence]))
            while not (await call.read()).updates:
                pass
            yield time.perf_counter() - started


async def one_round(fleet: Fleet) -> dict[str, Figures]:
    async with fleet.gateway(_STREAMS) as (gateway, session):
        few = await steady_streams(gateway, session, fleet.workers[_STREAMS], _STREAMS)
        await asyncio.sleep(0.5)  # for the gateway to end them
        whole = await whole_requests(gateway, fleet.workers[_STREAMS])
        first = await first_token(fleet, gateway, session)
    async with fleet.gateway(_MANY) as (gateway, session):
        many = await steady_streams(gateway, session, fleet.workers[_MANY], _MANY)
    ratios = {name.partition(",")[0]: many[name] / few[name] for name in few if name.startswith("gateway")}
    return {
        f"{_STREAMS} whole chats of {_WHOLE.output_tokens} tokens": whole,
        "A short chat's first token": first,
        f"{_STREAMS} running streams": few,
        f"{_MANY:,} running streams": many,
        f"{_MANY:,} against {_STREAMS}": ratios,
    }


def _shown(value: float) -> str:
    return f"{value:.2f}" if value < 10 else format_number(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--step-ms", type=float, default=20, help=f"between the tokens of each of {_STREAMS} streams")
    arguments = parser.parse_args()
    if not shutil.which("redis-server"):
        sys.exit("This needs redis-server, which scripts/install-tools fetches.")
    allow_many_files()
    gc.freeze()

    async def measure(fleet: Fleet) -> list[dict[str, Figures]]:
        return [await one_round(fleet) for _ in range(arguments.rounds)]

    with contextlib.ExitStack() as stack:
        rounds = uvloop.run(measure(Fleet(stack, arguments.model, arguments.step_ms)))
    for title, figures in rounds[0].items():
        print(title)
        for name in figures:
            values = [one[title][name] for one in rounds]
            print(f"  {name:<48}{_shown(statistics.median(values)):>8}   ({', '.join(map(_shown, values))})")


if __name__ == "__main__":
    main()
