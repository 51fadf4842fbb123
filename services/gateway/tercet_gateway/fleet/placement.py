"""Keeps one request on a worker, with its media or embeddings staged there, and fails over if the worker is lost."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tercet.runtime.errors import RequestError, Unavailable
from tercet.v1 import worker_pb2 as pb
from tercet.v1.media_pb2 import MediaItem
from tercet.v1.worker_pb2 import PoolRequest, PoolResponse, WorkerInfo
from tercet_gateway.fleet.worker_state import BlockSource, Reservation, RoutingRequest
from tercet_gateway.fleet.worker_stream import StagedPayload, WorkerLost, WorkerStream

_ENGINE_BYTES = 1 << 30  # of one request's payload, of which each sequence may bring the engine its own copy
_STAGING_PAUSE_S, _STAGING_TRIES = 0.5, 60


class MultimodalPayload(NamedTuple):
    tensors: Sequence[bytes] = ()
    media: Sequence[MediaItem] = ()
    staged: StagedPayload | None = None  # a copy that a worker holds already, until the request ends

    @property
    def size(self) -> int:
        own = (tensor for item in self.media for tensor in item.tensors.values())  # reading their data would copy it
        return sum(map(len, self.tensors)) + sum(math.prod(one.shape) * np.dtype(one.dtype).itemsize for one in own)


class Placement:
    def __init__(
        self,
        place: Callable[[RoutingRequest], Awaitable[Reservation[WorkerStream]]],
        routing: RoutingRequest,
        payload: MultimodalPayload,
        max_failovers: int,
        on_placed: Callable[[WorkerStream, bool], None],
    ) -> None:
        """`on_placed` is told of each worker, and whether it follows one that was lost."""
        self.routing = routing
        self.reservation: Reservation[WorkerStream] | None = None
        self.staged: StagedPayload | None = None
        self.source: pb.BlockSource | None = None
        self._staged_at_source: StagedPayload | None = None
        self._place, self._payload, self._on_placed = place, payload, on_placed
        self._max_failovers, self._crashes = max_failovers, 0
        self.max_parallel = max(1, _ENGINE_BYTES // max(1, payload.size))

    async def take(self) -> Reservation[WorkerStream]:
        """On a worker that is still there when this returns."""
        refusals = 0
        while True:
            if self._crashes > self._max_failovers:  # the request itself may be what kills them
                raise RequestError(
                    f"{self._crashes} workers were lost while they served this request (--max-failovers)."
                )
            reservation = self.reservation = await self._place(self.routing)
            self._on_placed(reservation.worker, self.routing.is_failover and not refusals)
            try:
                if (staged := self._payload.staged) and staged.stream_id == reservation.worker.info.stream_id:
                    self.staged = staged._replace(release=lambda: None)
                elif self._payload.size:
                    self.staged = await reservation.worker.stage(self._payload.tensors, self._payload.media)
                if reservation.source:
                    await self._use_source(reservation.source)
                if not reservation.worker.broken:
                    return reservation
            except WorkerLost:
                pass
            except Unavailable:  # it has no room for the data. A new request is refused; one that has begun tries on
                if not self.routing.is_failover or (refusals := refusals + 1) == _STAGING_TRIES:
                    raise
                self.leave()
                await asyncio.sleep(_STAGING_PAUSE_S)
                continue
            self.lose()

    async def _use_source(self, source: BlockSource[WorkerStream]) -> None:
        """A prefill worker needs the payload too. If it cannot have it, the request does without that worker."""
        worker, staged = source.worker, None
        if source.prefill and self._payload.size:
            try:
                staged = self._staged_at_source = await worker.stage(self._payload.tensors, self._payload.media)
            except RequestError:
                source.prefill.close()
                return
        self.source = pb.BlockSource(
            address=worker.address,
            host=worker.host,
            worker_id=worker.info.id,
            numerics_fingerprint=worker.numerics,
            prefills=source.prefill is not None,
            cached_tokens=source.cached_tokens,
            min_tokens=source.min_tokens,
            stream_id=worker.info.stream_id,
            staged_id=staged.id if staged else None,
        )

    async def pool(self, request: PoolRequest) -> tuple[PoolResponse, WorkerInfo]:
        """If its worker is lost, the call is simply made again."""
        while True:
            try:
                worker = (await self.take()).worker
                return await worker.pool(request), worker.info
            except WorkerLost:
                self.lose()
            finally:
                self.leave()

    def pin(self) -> None:
        """Part of the reply exists, so the rest must come from the same weights."""
        assert self.reservation is not None
        info = self.reservation.worker.info
        model_key = self.routing.model_key._replace(weights=info.weights_fingerprint)
        self.routing = replace(self.routing, model_key=model_key, numerics=info.numerics_fingerprint)

    def lose(self) -> None:
        assert self.reservation is not None
        self._crashes += not self.reservation.worker.load.draining
        self.routing = replace(self.routing, is_failover=True)
        self.leave()

    def release_source(self) -> None:
        """No sequence has a prompt left for it to read."""
        if self._staged_at_source:
            self._staged_at_source.release()
        self._staged_at_source = None

    def leave(self) -> None:
        self.release_source()
        if self.staged:
            self.staged.release()
        if self.reservation:
            self.reservation.close()
        self.reservation = self.staged = self.source = None
