"""One request's way through the fleet: a seat on a worker, with its bulk data there, and another if that is lost."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from tercet.runtime.errors import RequestError, Unavailable
from tercet_gateway.fleet.occupancy import Need, Seat
from tercet_gateway.fleet.worker_stream import Staged, WorkerLost, WorkerStream

_Reply = TypeVar("_Reply")
_ENGINE_BYTES = 1 << 30  # of one request's bulk data, of which each sequence may bring the engine its own copy
_STAGING_PAUSE_S, _STAGING_TRIES = 0.5, 60


class Bulk(NamedTuple):
    tensors: Sequence[bytes] = ()
    tiles: Sequence[bytes] = ()
    staged: Staged | None = None  # where it is already, until the request ends

    @property
    def size(self) -> int:
        return sum(len(part) for part in (*self.tensors, *self.tiles))


class Placement:
    def __init__(
        self,
        place: Callable[[Need], Awaitable[Seat[WorkerStream]]],
        need: Need,
        bulk: Bulk,
        max_failovers: int,
        on_seated: Callable[[WorkerStream, bool], None],
    ) -> None:
        """`on_seated` is told of each worker, and whether it follows one that was lost."""
        self.need = need
        self.seat: Seat[WorkerStream] | None = None
        self.staged: Staged | None = None
        self._place, self._bulk, self._on_seated = place, bulk, on_seated
        self._max_failovers, self._crashes = max_failovers, 0
        self.most_at_once = max(1, _ENGINE_BYTES // max(1, bulk.size))

    async def take(self) -> Seat[WorkerStream]:
        """On a worker that is still there when this returns."""
        refusals = 0
        while True:
            if self._crashes > self._max_failovers:  # the request itself may be what kills them
                raise RequestError(
                    f"{self._crashes} workers were lost while they served this request (--max-failovers)."
                )
            seat = self.seat = await self._place(self.need)
            self._on_seated(seat.worker, self.need.again and not refusals)
            try:
                if (staged := self._bulk.staged) and staged.stream_id == seat.worker.info.stream_id:
                    self.staged = staged._replace(release=lambda: None)
                elif self._bulk.size:
                    self.staged = await seat.worker.stage(self._bulk.tensors, self._bulk.tiles)
                if not seat.worker.broken:
                    return seat
            except WorkerLost:
                pass
            except Unavailable:  # it has no room for the data. A new request is refused; one that has begun tries on
                if not self.need.again or (refusals := refusals + 1) == _STAGING_TRIES:
                    raise
                self.leave()
                await asyncio.sleep(_STAGING_PAUSE_S)
                continue
            self.lose()

    async def call(self, ask: Callable[[WorkerStream], Awaitable[_Reply]]) -> _Reply:
        """For work that can simply be done again."""
        while True:
            try:
                return await ask((await self.take()).worker)
            except WorkerLost:
                self.lose()
            finally:
                self.leave()

    def pin(self) -> None:
        """Part of the reply exists, so the rest must come from the same weights."""
        assert self.seat is not None
        info = self.seat.worker.info
        fit = self.need.fit._replace(weights=info.weights_fingerprint)
        self.need = replace(self.need, fit=fit, numerics=info.numerics_fingerprint)

    def lose(self) -> None:
        assert self.seat is not None
        self._crashes += not self.seat.worker.load.draining
        self.need = replace(self.need, again=True)
        self.leave()

    def leave(self) -> None:
        if self.staged:
            self.staged.release()
        if self.seat:
            self.seat.close()
        self.seat = self.staged = None
