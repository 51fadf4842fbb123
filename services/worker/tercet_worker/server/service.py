"""The `Worker` gRPC service: many gateways' streams on one side, one engine on the other."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import grpc

from tercet.runtime.errors import Unavailable
from tercet.runtime.lifecycle import first_of
from tercet.runtime.settings import WorkerSettings
from tercet.runtime.transport import rpc
from tercet.v1 import worker_pb2 as pb
from tercet.v1.worker_pb2_grpc import WorkerServicer
from tercet_worker.engine.messages import FinishReason, RequestOutput
from tercet_worker.executor import ipc
from tercet_worker.executor.engine_client import EngineClient
from tercet_worker.lora.library import Library
from tercet_worker.server import staging, translate
from tercet_worker.server.dispatch import Dispatch
from tercet_worker.server.gateway_stream import GatewayStream
from tercet_worker.server.pool_calls import PoolCalls

_log = logging.getLogger(__name__)
_TICK_S, _TICKS_PER_HEARTBEAT = 0.05, 20
_LEAST_PATIENCE_S = 30
_MAX_STAGED_BYTES = 2 << 30
_UINT32 = 2**32 - 1

_Context = grpc.aio.ServicerContext[Any, Any]


class WorkerService(WorkerServicer):
    def __init__(
        self,
        engine: EngineClient,
        info: pb.WorkerInfo,
        settings: WorkerSettings,
        adapters: Library,
        read_embeds: staging.EmbedsReader | None,
    ) -> None:
        self.info = info
        self._model, self._step_timeout_s = engine.ready.result(), settings.step_timeout
        self._answer = partial(rpc.handle, log_refusals=settings.log_error_stack)
        self._dispatch, self._adapters = Dispatch(engine), adapters
        self._pool_calls = PoolCalls(self._dispatch, self._model.config.max_num_batched_tokens)
        self._read_embeds, self._reader_thread = read_embeds, ThreadPoolExecutor(1)
        self._streams: set[GatewayStream] = set()
        self._no_streams = asyncio.Event()
        self._draining = False
        self._active_versions: dict[str, tuple[int, str]] = {}  # terms and fingerprints
        adapters.on_change, self._dispatch.on_cache_change = self._tell_adapters, self._tell_cache_change

    @property
    def silence_s(self) -> float:
        """Since the engine's last step. An idle one takes empty steps."""
        return time.monotonic() - self._dispatch.last_step

    @property
    def stuck(self) -> bool:
        return self.silence_s > self._step_timeout_s

    @property
    def num_gateways(self) -> int:
        return len(self._streams)

    @property
    def load(self) -> pb.Load:
        load = pb.Load(draining=self._draining, **self._dispatch.load._asdict())
        load.num_waiting += self._pool_calls.num_held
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
            hello.cache_changes.add(added=self._dispatch.cached_blocks)
            for subject, (term, fingerprint) in self._active_versions.items():
                hello.active_versions[subject].CopyFrom(pb.ActiveVersion(fingerprint=fingerprint, term=term))
            await context.write(hello)
            await first_of(self._read(stream, request_iterator), self._write(stream, context), stream.dropped.wait())
        finally:
            self._streams.remove(stream)
            self._dispatch.send(aborts=_end(stream, list(stream.request_ids)))
            if not self._streams:
                self._no_streams.set()

    async def Stage(self, request: pb.StageRequest, context: _Context) -> pb.StageResponse:
        return await self._answer("Worker/Stage", context, self._stage(request))

    async def Pool(self, request: pb.PoolRequest, context: _Context) -> pb.PoolResponse:
        return await self._answer("Worker/Pool", context, self._pool_calls.run(request))

    async def UpdateAdapters(self, request: pb.UpdateAdaptersRequest, context: _Context) -> pb.Adapters:
        return await self._answer("Worker/UpdateAdapters", context, self._adapters.update(request))

    async def _stage(self, request: pb.StageRequest) -> pb.StageResponse:
        staged, num_rows = await asyncio.get_running_loop().run_in_executor(
            self._reader_thread, staging.read, request, self._model, self._read_embeds
        )
        if sum(staging.size(held) for stream in self._streams for held in stream.staged.values()) > _MAX_STAGED_BYTES:
            raise Unavailable("The worker holds too many images and prompt embeddings already.")
        for stream in self._streams:
            if stream.id == request.stream_id:
                stream.staged[request.staged_id] = staged
                return pb.StageResponse(num_rows=num_rows)
        raise Unavailable("The worker was lost.")

    async def watch(self) -> None:
        """Keep the gateways told while the engine makes progress, and let go of them when it does not. Returns when
        it has been stuck for so long that the worker should be replaced."""
        stuck_ticks, most = 0, max(self._step_timeout_s, _LEAST_PATIENCE_S) / _TICK_S
        for tick in itertools.count():
            await asyncio.sleep(_TICK_S)
            stuck_ticks = stuck_ticks + 1 if self.stuck else 0
            if stuck_ticks > most:
                return
            if stuck_ticks == 2:  # at the first, this process may only have been paused, and have steps to read
                _log.error("The engine has not finished a step in %g s (--step-timeout)", self._step_timeout_s)
            load, total = self.load, self._total_demand()
            for stream in self._streams:
                if stuck_ticks >= 2:
                    stream.dropped.set()
                elif stream.outbox or tick % _TICKS_PER_HEARTBEAT == 0 or stream.told != (load, _less(total, stream)):
                    stream.next_message()

    async def drain(self) -> None:
        """Tell the gateways, each of which closes its stream after its last request here."""
        self._draining = True
        for stream in self._streams:
            stream.next_message()
        if self._streams:
            await self._no_streams.wait()

    def _tell_adapters(self) -> None:
        for stream in self._streams:
            stream.next_message().adapters.CopyFrom(self._adapters.listing)

    def _tell_cache_change(self, step: ipc.Step) -> None:
        change = pb.CacheChange(added=step.blocks_added, removed=step.blocks_removed)
        for stream in self._streams:
            stream.next_message(urgent=False).cache_changes.append(change)

    def _pass_on_version(self, subject: str, active: pb.ActiveVersion) -> None:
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
                self._pass_on_version(subject, active)
            starts = []
            for sequence in message.starts:
                if sequence.id in stream.request_ids:
                    _log.error("A gateway used one sequence id twice; closing its stream")
                    return
                if sequence.adapter and sequence.adapter not in self._adapters:
                    stream.post(
                        sequence.id,
                        RequestOutput(0, finish_reason=FinishReason.ERROR, error="its adapter was unloaded"),
                    )
                    continue
                stream.begin(sequence, request_id := self._dispatch.register(partial(stream.post, sequence.id)))
                staged = stream.staged.get(sequence.staged_id) if sequence.HasField("staged_id") else None
                request = translate.to_request(sequence, request_id, staged)
                starts.append(ipc.Start(request, translate.to_guide(sequence), sequence.adapter))
            for staged_id in message.releases:
                stream.staged.pop(staged_id, None)
            self._dispatch.send(starts, _end(stream, message.aborts))

    async def _write(self, stream: GatewayStream, context: _Context) -> None:
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # the gateway has gone
            while await stream.has_news.wait():
                stream.has_news.clear()
                while stream.outbox:
                    response = stream.outbox.popleft()
                    stream.told = load, others = self.load, _less(self._total_demand(), stream)
                    response.load.CopyFrom(load)
                    response.others.CopyFrom(others)
                    await context.write(response)


def _less(total: pb.Demand, stream: GatewayStream) -> pb.Demand:
    own = stream.demand
    return pb.Demand(
        sequences=max(0, total.sequences - own.sequences), unread_tokens=max(0, total.unread_tokens - own.unread_tokens)
    )


def _end(stream: GatewayStream, sequence_ids: Iterable[int]) -> list[int]:
    return [request_id for request_id in map(stream.end, sequence_ids) if request_id is not None]
