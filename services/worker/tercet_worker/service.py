"""The `Worker` gRPC service: many gateways' streams on one side, one engine on the other."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from tercet import rpc
from tercet.errors import InvalidRequest, Unavailable
from tercet.lifecycle import first_of
from tercet.settings import WorkerSettings
from tercet.v1 import worker_pb2 as pb
from tercet.v1.worker_pb2_grpc import WorkerServicer
from tercet_worker import ipc, translate
from tercet_worker.engine.messages import Embeds, Load, Update
from tercet_worker.engine_client import EngineClient

_log = logging.getLogger(__name__)
_HEARTBEAT_S = 1
_LOGPROBS_PER_MESSAGE = 1 << 20
_MAX_STAGED_BYTES = 2 << 30

_Context = grpc.aio.ServicerContext[Any, Any]
EmbedsReader = Callable[[Sequence[bytes]], tuple[Embeds, list[int]]]


class _Stream:
    """One gateway. What it has not read yet waits here, so a slow gateway never holds up the engine."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(8)
        self.staged: dict[int, Embeds] = {}
        self.request_ids: dict[int, int] = {}  # by the gateway's sequence id
        self.outbox: deque[pb.GenerateResponse] = deque()
        self.has_news = asyncio.Event()
        self.dropped = asyncio.Event()
        self._logprobs = 0

    def post(self, update: Update | None = None, sequence_id: int = 0) -> None:
        """Without an update, only the load is sent."""
        if not self.outbox or self._logprobs > _LOGPROBS_PER_MESSAGE:
            self.outbox.append(pb.GenerateResponse())
            self._logprobs = 0
            self.has_news.set()
        if update:
            self._logprobs += translate.add_update(self.outbox[-1], update, sequence_id)


class WorkerService(WorkerServicer):
    def __init__(
        self, engine: EngineClient, info: pb.WorkerInfo, settings: WorkerSettings, read_embeds: EmbedsReader | None
    ) -> None:
        self.info = info
        self._engine, self._settings, self._step_timeout_s = engine, settings, settings.step_timeout
        self._read_embeds, self._reader_thread = read_embeds, ThreadPoolExecutor(1)
        self._streams: set[_Stream] = set()
        self._no_streams = asyncio.Event()
        self._owners: dict[int, tuple[_Stream, int]] = {}  # by the engine's request id
        self._request_ids = itertools.count()
        self._load, self._last_step, self._draining = Load(), time.monotonic(), False
        engine.on_step = self._on_step

    @property
    def stuck(self) -> bool:
        return time.monotonic() - self._last_step > self._step_timeout_s

    @property
    def load(self) -> pb.Load:
        return pb.Load(draining=self._draining, **self._load._asdict())

    async def Generate(self, request_iterator: AsyncIterator[pb.GenerateRequest], context: _Context) -> None:  # type: ignore[override]
        if self._draining or self.stuck:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "draining" if self._draining else "the engine is stuck")
        stream = _Stream()
        self._streams.add(stream)
        self._no_streams.clear()
        try:
            hello = pb.GenerateResponse(info=self.info, load=self.load)
            hello.info.stream_id = stream.id
            await context.write(hello)
            await first_of(self._read(stream, request_iterator), self._write(stream, context), stream.dropped.wait())
        finally:
            self._streams.remove(stream)
            self._engine.send(ipc.Orders([], self._forget(stream, list(stream.request_ids))))
            if not self._streams:
                self._no_streams.set()

    async def StageEmbeds(self, request: pb.StageEmbedsRequest, context: _Context) -> pb.StageEmbedsResponse:
        return await rpc.answer(context, self._stage(request), log_refusals=self._settings.log_error_stack)

    async def _stage(self, request: pb.StageEmbedsRequest) -> pb.StageEmbedsResponse:
        if self._read_embeds is None:
            raise InvalidRequest("prompt_embeds needs --enable-prompt-embeds.", param="prompt_embeds")
        loop = asyncio.get_running_loop()
        embeds, num_rows = await loop.run_in_executor(self._reader_thread, self._read_embeds, request.tensors)
        if sum(len(held.values) for stream in self._streams for held in stream.staged.values()) > _MAX_STAGED_BYTES:
            raise Unavailable("The worker holds too many prompt embeddings already.")
        for stream in self._streams:
            if stream.id == request.stream_id:
                stream.staged[request.embeds_id] = embeds
                return pb.StageEmbedsResponse(num_rows=num_rows)
        raise Unavailable("The worker was lost.")

    async def watch(self) -> None:
        """Send heartbeats while the engine makes progress, and let go of the gateways when it does not."""
        while True:
            await asyncio.sleep(_HEARTBEAT_S)
            if self.stuck and self._streams:
                _log.error("The engine has not finished a step in %g s (--step-timeout)", self._step_timeout_s)
            for stream in self._streams:
                stream.dropped.set() if self.stuck else stream.post()

    async def drain(self) -> None:
        """Tell the gateways, each of which closes its stream after its last request here."""
        self._draining = True
        for stream in self._streams:
            stream.post()
        if self._streams:
            await self._no_streams.wait()

    async def _read(self, stream: _Stream, messages: AsyncIterator[pb.GenerateRequest]) -> None:
        async for message in messages:
            starts = []
            for sequence in message.starts:
                if sequence.id in stream.request_ids:
                    _log.error("A gateway used one sequence id twice; closing its stream")
                    return
                request_id = stream.request_ids[sequence.id] = next(self._request_ids)
                self._owners[request_id] = stream, sequence.id
                embeds = stream.staged.get(sequence.embeds_id) if sequence.HasField("embeds_id") else None
                starts.append((translate.to_request(sequence, request_id, embeds), translate.to_guide(sequence)))
            for embeds_id in message.releases:
                stream.staged.pop(embeds_id, None)
            self._engine.send(ipc.Orders(starts, self._forget(stream, list(message.aborts))))

    async def _write(self, stream: _Stream, context: _Context) -> None:
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # the gateway has gone
            while await stream.has_news.wait():
                stream.has_news.clear()
                while stream.outbox:
                    response = stream.outbox.popleft()
                    response.load.CopyFrom(self.load)
                    await context.write(response)

    def _forget(self, stream: _Stream, sequence_ids: list[int]) -> list[int]:
        """Returns the engine's ids for those that were live."""
        request_ids = [stream.request_ids.pop(known) for known in sequence_ids if known in stream.request_ids]
        for request_id in request_ids:
            del self._owners[request_id]
        return request_ids

    def _on_step(self, step: ipc.Step) -> None:
        self._load, self._last_step = step.load, time.monotonic()
        for update in step.updates:
            if owner := self._owners.get(update.id):
                stream, sequence_id = owner
                stream.post(update, sequence_id)
                if update.finish:
                    self._forget(stream, [sequence_id])
