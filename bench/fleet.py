"""A fleet that is too large to start: what routing, workers' news and admission cost with many workers and gateways.

The gateways' own code runs on simulated workers, and Redis and gRPC are real. All times are CPU time.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import random
import subprocess
import time
from collections import deque
from collections.abc import AsyncIterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import grpc
import redis
import uvloop

from harness import row, spare_port
from tercet.cli.main import allow_many_files
from tercet.runtime.settings import GatewaySettings
from tercet.runtime.transport.channels import ChannelFactory
from tercet.v1 import PROTOCOL_REVISION
from tercet.v1 import worker_pb2 as pb
from tercet.v1.model_pb2 import TASK_GENERATE, ModelCard
from tercet.v1.render_pb2 import DescribeResponse
from tercet_gateway.admission.controller import AdmissionController, RequestAdmission, RequestSize
from tercet_gateway.admission.tenants import ANONYMOUS
from tercet_gateway.catalog.catalog import Catalog
from tercet_gateway.fleet.fleet import Fleet
from tercet_gateway.fleet.render_link import RenderInfo
from tercet_gateway.fleet.routing import PromptBlocks
from tercet_gateway.fleet.worker_state import Reservation, RoutingRequest, WorkerState
from tercet_gateway.fleet.worker_stream import WorkerLink
from tercet_worker.server.gateway_stream import news_interval_s

_CARD = ModelCard(names=["m"], context_len=1 << 15, task=TASK_GENERATE, protocol_revision=PROTOCOL_REVISION)
_INFO = pb.WorkerInfo(
    model=_CARD, max_num_seqs=256, max_num_batched_tokens=8192, block_size=32, prefix_caching=True, block_format="f"
)
_SYSTEM_TOKENS, _TURN_TOKENS, _TURNS = 3200, 1600, 3
_BLOCKS_A_SECOND = 300  # that a worker caches, and evicts: about 10,000 tokens
_LISTEN_S = 5


def gateway(num_workers: int, caches: list[set[int]]) -> tuple[Fleet, list[WorkerState]]:
    """All gateways share each worker's set of blocks, or 50 of them would not fit in memory."""
    fleet: Any = Fleet(GatewaySettings(render=["127.0.0.1:1"], workers=["127.0.0.1:1"]))
    workers = [WorkerState(pb.GenerateResponse(info=_INFO)) for _ in range(num_workers)]
    for number, (worker, cached) in enumerate(zip(workers, caches, strict=True)):
        worker.engine, worker.cached = str(number), cached
        fleet._workers.links[worker.engine] = SimpleNamespace(stream=worker)
    no_vocabulary: Any = None
    render = RenderInfo(DescribeResponse(model=_CARD), no_vocabulary, "")
    fleet._renders.links[""], fleet._connected, fleet._probed = SimpleNamespace(info=render, up=True), workers, True
    return fleet, workers


async def routing(num_workers: int, num_gateways: int) -> list[str]:
    """A request a worker a second, each at a random gateway and three seconds long. All have one system prompt."""
    rng, caches = random.Random(0), [set[int]() for _ in range(num_workers)]
    gateways = [gateway(num_workers, caches) for _ in range(num_gateways)]
    system = rng.choices(range(30000), k=_SYSTEM_TOKENS)
    for cached in caches:
        cached.update(PromptBlocks([*system, 0], b"", "", None)(_INFO))
    histories, homes = [[*system] for _ in range(num_workers)], dict[int, str]()
    running, spent_s, stayed, changed = deque[Reservation[Any]](), 0.0, 0, set[int]()
    turns = [index for _ in range(_TURNS) for index in rng.sample(range(num_workers), num_workers)]
    for count, index in enumerate(turns):
        histories[index] += rng.choices(range(30000), k=_TURN_TOKENS)
        fleet, blocks = rng.choice(gateways)[0], PromptBlocks(history := histories[index], b"", "", None)
        started, model = time.process_time(), Catalog(fleet).model("m")
        request = RoutingRequest(model.key, "", 1, 0, 1, len(history), 256, blocks, remote_tokens=len(history))
        running.append(reservation := await fleet.place(model, request))
        spent_s += time.process_time() - started
        reservation.answered()
        reservation.resize(1, 0)
        reservation.worker.cached.update(blocks(_INFO))
        stayed, homes[index] = stayed + (homes.get(index) == reservation.worker.engine), reservation.worker.engine
        changed.add(int(reservation.worker.engine))
        if count % max(1, round(num_workers * news_interval_s(num_gateways))) == 0:  # workers relay what others place
            for views in ([workers[number] for _, workers in gateways] for number in changed):
                total = sum(view.own_sequences for view in views)
                for view in views:
                    view.others = pb.Demand(sequences=total - view.own_sequences)
            changed.clear()
    busiest = max(sum(workers[number].own_sequences for _, workers in gateways) for number in range(num_workers))
    share = stayed / (len(turns) - num_workers)
    return [f"{1000 * spent_s / len(turns):.2f}", f"{share:.1%}", f"{busiest / _TURNS:.1f}"]


async def _busy_worker(interval_s: float, num_blocks: int, _: Any, __: Any) -> AsyncIterator[pb.GenerateResponse]:
    yield pb.GenerateResponse(info=_INFO)
    await asyncio.sleep(random.random())
    for start in itertools.count(random.getrandbits(62), max(1, num_blocks)):
        added = range(start, start + num_blocks)
        change = pb.CacheChange(added=added, removed=[block - 4 * num_blocks for block in added])
        yield pb.GenerateResponse(load=pb.Load(generated_tokens=start), cache_changes=[change])
        await asyncio.sleep(interval_s)


def _serve(port: int, interval_s: float, num_blocks: int) -> None:
    async def serve() -> None:
        server = grpc.aio.server()
        generate = partial(_busy_worker, interval_s, num_blocks)
        method: Any = grpc.stream_stream_rpc_method_handler(generate, None, pb.GenerateResponse.SerializeToString)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("tercet.v1.Worker", {"Generate": method})]
        )
        server.add_insecure_port(f"127.0.0.1:{port}")
        await server.start()
        await server.wait_for_termination()

    uvloop.run(serve())


async def news(num_workers: int, interval_s: float, num_blocks: int) -> float:
    """A gateway's seconds for one message."""
    port, heard, joined = spare_port(), [0], list[WorkerState]()
    server = multiprocessing.get_context("spawn").Process(target=_serve, args=(port, interval_s, num_blocks))
    server.start()

    def count() -> None:
        heard[0] += 1

    def join(worker: WorkerState) -> None:
        worker.on_change = count
        joined.append(worker)

    await asyncio.sleep(2)
    address = f"127.0.0.1:{port}"
    links = [WorkerLink(address, "", ChannelFactory().open(address), 60, join) for _ in range(num_workers)]
    tasks = [asyncio.create_task(link.run()) for link in links]
    try:
        for _ in iter(lambda: len(joined) >= num_workers, True):
            await asyncio.sleep(1)
        await asyncio.sleep(2)
        before, started = heard[0], time.process_time()
        await asyncio.sleep(_LISTEN_S)
        return (time.process_time() - started) / (heard[0] - before)
    finally:
        for link, task in zip(links, tasks, strict=True):
            link.retire()
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        server.kill()


def redis_seconds(client: redis.Redis) -> float:
    cpu: Any = client.info("cpu")
    return float(cpu["used_cpu_sys"] + cpu["used_cpu_user"])


async def admission(url: str, num_gateways: int, num_requests: int = 500) -> float:
    """Redis's seconds for a request: its admission, its first token and its end, none of them batched with others."""
    settings = GatewaySettings(render=["127.0.0.1:1"], redis_url=url, redis_timeout=10)
    controllers, size = [AdmissionController(settings) for _ in range(num_gateways)], RequestSize(1, 1000, 256)
    tasks = [asyncio.create_task(controller.limiter.run()) for controller in controllers]
    for controller in controllers:
        await RequestAdmission(controller, ANONYMOUS).admit("m", size)  # so that each has a lease
    with redis.Redis.from_url(url) as client:
        started = redis_seconds(client)
        for controller in random.choices(controllers, k=num_requests):
            permit = await RequestAdmission(controller, ANONYMOUS).admit("m", size)
            for change in (partial(permit.resize, 1, 0), partial(permit.release, 0)):
                change()
                await controller.limiter.publish()
        spent_s = redis_seconds(client) - started
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    return spent_s / num_requests


def load_report(url: str, count: int = 2000) -> float:
    with redis.Redis.from_url(url) as client:
        started = redis_seconds(client)
        for number in range(count):
            client.set(f"load:{number % 1000}", b"x" * 300, ex=5)
        return (redis_seconds(client) - started) / count


async def measure(num_workers: int, num_gateways: int) -> None:
    print(row(["workers", "ms a decision", "turns at home", "busiest / mean"]))
    for count in (num_workers // 10, num_workers):
        print(row([str(count), *await routing(count, num_gateways)]), flush=True)
    interval_s = news_interval_s(num_gateways)
    print(row(["blocks a message", "µs a message", "of a gateway"]))
    for num_blocks in (0, round(_BLOCKS_A_SECOND * interval_s)):
        each_s = await news(num_workers, interval_s, num_blocks)
        print(row([str(num_blocks), f"{1e6 * each_s:.0f}", f"{each_s * num_workers / interval_s:.0%}"]), flush=True)
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port := spare_port()), "--save", ""]
    server = await asyncio.create_subprocess_exec(*command, stdout=subprocess.DEVNULL)
    try:
        await asyncio.sleep(1)
        reports = 2 * num_workers * load_report(url := f"redis://127.0.0.1:{port}")
        print(f"Workers' load reports take {reports:.0%} of Redis's core.")
        print(row(["gateways", "Redis ms", "requests/s"]))
        for count in (1, num_gateways, 4 * num_gateways):
            each_s = await admission(url, count)
            print(row([str(count), f"{1000 * each_s:.2f}", f"{(1 - reports) / each_s:.0f}"]))
    finally:
        server.kill()
        await server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--gateways", type=int, default=50)
    arguments = parser.parse_args()
    allow_many_files()
    uvloop.run(measure(arguments.workers, arguments.gateways))


if __name__ == "__main__":
    main()
