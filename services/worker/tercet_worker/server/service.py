"""The `Worker` gRPC service: many gateways' streams on one side, one engine on the other."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import grpc

from tercet.runtime.errors import NotFound, Unavailable
from tercet.runtime.lifecycle import first_of
from tercet.runtime.settings import WorkerServerSettings
from tercet.runtime.transport import rpc
from tercet.v1 import worker_pb2 as pb
from tercet.v1.worker_pb2_grpc import WorkerServicer
from tercet_worker.engine.messages import EngineStats, FinishReason, RequestOutput
from tercet_worker.executor import ipc
from tercet_worker.executor.engine_client import EngineClient
from tercet_worker.kv_transfer.connector import Connector
from tercet_worker.kv_transfer.peer_service import PeerService
from tercet_worker.server import staging, translate
from tercet_worker.server.gateway_stream import HEARTBEAT_S, TICK_S, GatewayStream, news_interval_s
from tercet_worker.server.lora_registry import LoraRegistry
from tercet_worker.server.pooling import PoolingHandler
from tercet_worker.server.request_tracker import RequestTracker

_log = logging.getLogger(__name__)
_MIN_STUCK_S, _FLUSH_S = 30, 5
_MAX_STAGED_BYTES = 2 << 30
_UINT32 = 2**32 - 1
_ADAPTER_UNLOADED = RequestOutput(0, finish_reason=FinishReason.ERROR, error="its adapter was unloaded")

_Context = grpc.aio.ServicerContext[Any, Any]


class WorkerService(WorkerServicer):
    def __init__(
        self,
        engine: EngineClient,
        info: pb.WorkerInfo,
        settings: WorkerServerSettings,
        adapters: LoraRegistry,
        read_embeds: staging.EmbedsReader | None,
        memory_fd: int | None,
    ) -> None:
        self.info = info
        self._engine, self._ready, self._step_timeout_s = engine, engine.ready.result(), settings.step_timeout
        self._handle = partial(rpc.handle, log_refusals=settings.log_error_stack)
        self._cached_blocks: set[int] = set()
        self.connector: Connector | None = None
        if memory_fd is not None and self._ready.block_layout:
            self.connector = Connector(settings, engine, memory_fd, self._cached_blocks, lambda: self.stuck)
            info.block_format = self.connector.tiers.format.between_workers if self.connector.service else ""
        self._tracker = (
            RequestTracker(engine, self.connector.loader.forget) if self.connector else RequestTracker(engine)
        )
        self._adapters = adapters
        self._pooling = PoolingHandler(self._tracker, self._ready.config.max_num_batched_tokens)
        self._read_embeds, self._reader_thread = read_embeds, ThreadPoolExecutor(1)
        self._streams: set[GatewayStream] = set()
        self._no_streams = asyncio.Event()
        self._draining = False
        self._active_versions: dict[str, tuple[int, str]] = {}  # terms and fingerprints
        self._stats, self._last_step_time = EngineStats(), time.monotonic()
        adapters.on_change = self._broadcast_adapters

    @property
    def seconds_since_step(self) -> float:
        """Since the engine's last step. An idle one takes empty steps."""
        return time.monotonic() - self._last_step_time

    @property
    def stuck(self) -> bool:
        return self.seconds_since_step > self._step_timeout_s

    @property
    def num_gateways(self) -> int:
        return len(self._streams)

    @property
    def load(self) -> pb.Load:
        load = pb.Load(draining=self._draining, **self._stats._asdict())
        load.num_waiting += self._pooling.num_pending
        return load

    async def Generate(self, request_iterator: AsyncIterator[pb.GenerateRequest], context: _Context) -> None:  # type: ignore[override]
        if self._draining or self.stuck:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "draining" if self._draining else "the engine is stuck")
        stream = GatewayStream()
        self._streams.add(stream)
        self._no_streams.clear()
        try:
            hello = pb.GenerateResponse(info=self.info, load=self.load, adapters=self._adapters.listing)
            hello.info.stream_id = stream.id
            hello.others.CopyFrom(self._total_demand())
            hello.cache_changes.add(added=self._cached_blocks)
            if self.connector:
                hello.tier_changes.add(added=self.connector.tiers.listing())
            for subject, (term, fingerprint) in self._active_versions.items():
                hello.active_versions[subject].CopyFrom(pb.ActiveVersion(fingerprint=fingerprint, term=term))
            await context.write(hello)
            await first_of(self._read(stream, request_iterator), self._write(stream, context), stream.closed.wait())
        finally:
            self._streams.remove(stream)
            self._tracker.send(aborts=_end(stream, list(stream.request_ids)))
            if not self._streams:
                self._no_streams.set()

    async def Stage(self, request: pb.StageRequest, context: _Context) -> pb.StageResponse:
        return await self._handle("Worker/Stage", context, self._stage(request))

    async def Pool(self, request: pb.PoolRequest, context: _Context) -> pb.PoolResponse:
        return await self._handle("Worker/Pool", context, self._pooling.run(request))

    async def UpdateAdapters(self, request: pb.UpdateAdaptersRequest, context: _Context) -> pb.Adapters:
        return await self._handle("Worker/UpdateAdapters", context, self._adapters.update(request))

    async def Prefill(self, request: pb.PrefillRequest, context: _Context) -> None:  # type: ignore[override]
        await self._handle("Worker/Prefill", context, self._prefill(request, context))

    async def FetchBlocks(self, request: pb.FetchBlocksRequest, context: _Context) -> None:  # type: ignore[override]
        async def send() -> None:
            await _write_all(self._peer_service(request.worker_id).send_blocks(request), context)

        await self._handle("Worker/FetchBlocks", context, send())

    def _peer_service(self, worker_id: str) -> PeerService:
        if worker_id != self.info.id or not (self.connector and self.connector.service):
            raise NotFound("Another worker has that address now.")
        return self.connector.service

    async def _prefill(self, call: pb.PrefillRequest, context: _Context) -> None:
        service, outputs = self._peer_service(call.worker_id), asyncio.Queue[RequestOutput]()
        staged = next((stream.staged for stream in self._streams if stream.id == call.stream_id), {})
        request_id = self._tracker.register(outputs.put_nowait)
        try:
            new = await self._new_request(call.sequence, request_id, staged)
            self._send([new._replace(request=replace(new.request, prefill_only=True))])
            await _write_all(service.report_progress(outputs), context)
        finally:
            self._tracker.send(aborts=[request_id])

    async def _new_request(
        self, sequence: pb.Sequence, request_id: int, staged: Mapping[int, staging.Staged]
    ) -> ipc.NewRequest:
        own = staged.get(sequence.staged_id) if sequence.HasField("staged_id") else None
        request = translate.to_request(sequence, request_id, own)
        if self.connector:
            request = await self.connector.loader.prepare(request, sequence)
        return ipc.NewRequest(request, translate.to_guide(sequence), sequence.adapter)

    def _send(self, new_requests: list[ipc.NewRequest], aborts: Iterable[int] = ()) -> None:
        """Adapters are checked last, since one may be unloaded while a request's blocks are looked up."""
        if orphans := {new.request.id for new in new_requests if new.adapter and new.adapter not in self._adapters}:
            self._tracker.route([_ADAPTER_UNLOADED._replace(id=request_id) for request_id in orphans])
            new_requests = [new for new in new_requests if new.request.id not in orphans]
        self._tracker.send(new_requests, aborts)

    async def _stage(self, request: pb.StageRequest) -> pb.StageResponse:
        staged, num_rows = await asyncio.get_running_loop().run_in_executor(
            self._reader_thread, staging.read, request, self._ready, self._read_embeds
        )
        if sum(staging.size(held) for stream in self._streams for held in stream.staged.values()) > _MAX_STAGED_BYTES:
            raise Unavailable("The worker holds too many media items and prompt embeddings already.")
        for stream in self._streams:
            if stream.id == request.stream_id:
                stream.staged[request.staged_id] = staged
                return pb.StageResponse(num_rows=num_rows)
        raise Unavailable("The worker was lost.")

    async def handle_outputs(self) -> None:
        """A request that was aborted while its output was on the way has no listener, and the output is dropped."""
        while True:
            step = await self._engine.outputs.get()
            self._stats, self._last_step_time = step.stats, time.monotonic()
            if step.blocks_added or step.blocks_removed:
                self._broadcast_cache_change(step.blocks_added, step.blocks_removed)
            if self.connector:
                self.connector.observe(step)
            self._tracker.route(step.outputs)

    async def watchdog(self) -> None:
        """Send the gateways heartbeats while the engine makes progress, and close their streams when it does not.
        Returns when it has been stuck for so long that the worker should be replaced."""
        stuck_ticks, max_ticks = 0, max(self._step_timeout_s, _MIN_STUCK_S) / TICK_S
        for tick in itertools.count():
            await asyncio.sleep(TICK_S)
            stuck_ticks = stuck_ticks + 1 if self.stuck else 0
            if stuck_ticks > max_ticks:
                return
            if stuck_ticks == 2:  # at the first, this process may only have been paused, and have steps to read
                _log.error("The engine has not finished a step in %g s (--step-timeout)", self._step_timeout_s)
            if self.connector:
                self._broadcast_tier_change(*self.connector.tiers.take_changes())
            load, total, heartbeat = self.load, self._total_demand(), tick % round(HEARTBEAT_S / TICK_S) == 0
            is_due = tick % round(news_interval_s(len(self._streams)) / TICK_S) == 0
            for stream in self._streams:
                if stuck_ticks >= 2:
                    stream.closed.set()
                elif heartbeat or (is_due and (stream.outbox or stream.last_sent != (load, _others(total, stream)))):
                    stream.next_message()

    async def drain(self) -> None:
        """Tell the gateways, each of which closes its stream after its last request here."""
        self._draining = True
        for stream in self._streams:
            stream.next_message()
        if self._streams:
            await self._no_streams.wait()
        if self.connector:
            await first_of(self.connector.tiers.is_flushed.wait(), asyncio.sleep(_FLUSH_S))

    def _broadcast_adapters(self) -> None:
        for stream in self._streams:
            stream.next_message().adapters.CopyFrom(self._adapters.listing)

    def _broadcast_cache_change(self, added: list[int], removed: list[int]) -> None:
        self._cached_blocks.difference_update(removed)
        self._cached_blocks.update(added)
        change = pb.CacheChange(added=added, removed=removed)
        for stream in self._streams:
            stream.next_message(urgent=False).cache_changes.append(change)

    def _broadcast_tier_change(self, added: list[int], removed: list[int]) -> None:
        for stream in self._streams if added or removed else ():
            stream.next_message(urgent=False).tier_changes.add(added=added, removed=removed)

    def _broadcast_version(self, subject: str, active: pb.ActiveVersion) -> None:
        if (active.term, active.fingerprint) > self._active_versions.get(subject, (0, "")):
            self._active_versions[subject] = active.term, active.fingerprint
            for stream in self._streams:
                stream.next_message().active_versions[subject].CopyFrom(active)

    def _total_demand(self) -> pb.Demand:
        demands = [stream.demand for stream in self._streams]
        return pb.Demand(
            sequences=min(_UINT32, sum(demand.sequences for demand in demands)),
            unread_tokens=min(_UINT32, sum(demand.unread_tokens for demand in demands)),
        )

    async def _read(self, stream: GatewayStream, messages: AsyncIterator[pb.GenerateRequest]) -> None:
        async for message in messages:
            if message.HasField("demand"):
                stream.demand = message.demand
            for subject, active in message.active_versions.items():
                self._broadcast_version(subject, active)
            new_requests = []
            for sequence in message.starts:
                if sequence.id in stream.request_ids:
                    _log.error("A gateway used one sequence id twice; closing its stream")
                    return
                stream.begin(sequence, request_id := self._tracker.register(partial(stream.post, sequence.id)))
                new_requests.append(await self._new_request(sequence, request_id, stream.staged))
            for staged_id in message.releases:
                stream.staged.pop(staged_id, None)
            self._send(new_requests, _end(stream, message.aborts))

    async def _write(self, stream: GatewayStream, context: _Context) -> None:
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # the gateway has gone
            while await stream.has_output.wait():
                stream.has_output.clear()
                while stream.outbox:
                    response = stream.outbox.popleft()
                    stream.last_sent = load, others = self.load, _others(self._total_demand(), stream)
                    response.load.CopyFrom(load)
                    response.others.CopyFrom(others)
                    await context.write(response)


async def _write_all(messages: AsyncGenerator[Any, None], context: _Context) -> None:
    with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # the other worker has gone
        async with contextlib.aclosing(messages):
            async for message in messages:
                await context.write(message)


def _others(total: pb.Demand, stream: GatewayStream) -> pb.Demand:
    """The demand of all gateways but this one."""
    own = stream.demand
    return pb.Demand(
        sequences=max(0, total.sequences - own.sequences), unread_tokens=max(0, total.unread_tokens - own.unread_tokens)
    )


def _end(stream: GatewayStream, sequence_ids: Iterable[int]) -> list[int]:
    return [request_id for request_id in map(stream.end, sequence_ids) if request_id is not None]
