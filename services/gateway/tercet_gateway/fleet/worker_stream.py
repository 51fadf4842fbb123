"""One connection's worth of work on a worker. When it breaks all of that is lost, and a new stream starts with none."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import grpc

from tercet.runtime.errors import RequestError, Unavailable
from tercet.runtime.lifecycle import first_of
from tercet.runtime.transport import rpc
from tercet.v1 import worker_pb2 as pb
from tercet.v1.worker_pb2_grpc import WorkerStub
from tercet_gateway.fleet.occupancy import Occupancy
from tercet_gateway.fleet.waits import Waits

_log = logging.getLogger(__name__)
_STAGE_TIMEOUT_S, _ADAPTER_TIMEOUT_S = 60, 600
_MESSAGE_BYTES = 16 << 20
_TICK_S, _QUIET_S, _DEMAND_S = 0.5, 2, 0.05
_LINGER_S = 2
"""A worker that leaves with no like is kept for this long, for the requests that are being rendered for it."""

_Reply = TypeVar("_Reply")
Call = grpc.aio.StreamStreamCall[pb.GenerateRequest, pb.GenerateResponse]


class WorkerLost(Unavailable):
    def __init__(self) -> None:
        super().__init__("The worker was lost.")


class Staged(NamedTuple):
    stream_id: str
    id: int
    num_rows: list[int]  # of each tensor
    release: Callable[[], None]


class Listener(Protocol):
    """No method may block, since every request on the worker shares the stream."""

    def receive(self, update: pb.SequenceUpdate) -> None: ...

    def fail(self, error: RequestError) -> None: ...

    def lose_worker(self) -> None: ...


class WorkerStream(Occupancy):
    def __init__(self, first: pb.GenerateResponse, channel: grpc.aio.Channel) -> None:
        super().__init__(first)
        self._stub = WorkerStub(channel)
        self._by_sequence: dict[int, Listener] = {}
        self._waits = Waits()
        self._ids = itertools.count(1)
        self._starts: deque[pb.Sequence] = deque()
        self._aborts: list[int] = []
        self._releases: list[int] = []
        self._wake, self._demand_changed = asyncio.Event(), asyncio.Event()
        self._demand_due = False
        self._silent_ticks = self._leaving_ticks = 0
        self._versions: dict[str, pb.ActiveVersion] = {}  # to be told
        self.first_versions = dict(first.active_versions)
        self.has_like: Callable[[], bool] = lambda: True  # another worker can serve all that this one can

    def start(self, sequence: pb.Sequence, listener: Listener) -> int:
        sequence.id = next(self._ids)
        self._by_sequence[sequence.id] = listener
        self._starts.append(sequence)
        self._wake.set()
        return sequence.id

    def abort(self, sequence_id: int) -> None:
        if self._by_sequence.pop(sequence_id, None):
            self._aborts.append(sequence_id)
            self._wake.set()

    async def stage(self, tensors: Sequence[bytes] = (), tiles: Sequence[bytes] = ()) -> Staged:
        """Have the worker check embeddings or images, and hold them until they are released."""
        if self.broken:
            raise WorkerLost
        staged_id = next(self._ids)
        request = pb.StageRequest(stream_id=self.info.stream_id, staged_id=staged_id, tensors=tensors, tiles=tiles)
        staging = asyncio.ensure_future(self._stub.Stage(request, timeout=_STAGE_TIMEOUT_S))

        def send_release(_: object) -> None:
            if not staging.cancelled():
                staging.exception()  # seen, even if the request has gone
            self._releases.append(staged_id)
            self._wake.set()

        def release() -> None:
            staging.add_done_callback(send_release)  # a release must not overtake the call that it undoes

        try:
            return Staged(
                self.info.stream_id, staged_id, (await self._attend(asyncio.shield(staging))).num_rows[:], release
            )
        except BaseException:
            release()
            raise

    async def pool(self, request: pb.PoolRequest) -> pb.PoolResponse:
        if self.broken:
            raise WorkerLost
        return await self._attend(self._stub.Pool(request))

    async def update_adapters(self, request: pb.UpdateAdaptersRequest) -> None:
        self.take_adapters(await self._attend(self._stub.UpdateAdapters(request, timeout=_ADAPTER_TIMEOUT_S)))

    def tell_versions(self, versions: Mapping[str, pb.ActiveVersion]) -> None:
        self._versions |= versions
        self._demand_changed.set()

    def retire(self) -> None:
        self.retired = True
        self.seats_changed()

    def seats_changed(self) -> None:
        super().seats_changed()
        self._demand_changed.set()
        if not self.accepting:
            self._wake.set()

    async def run(self, call: Call, timeout_s: float) -> None:
        try:
            await first_of(self._read(call), self._write(call), self._watch(timeout_s), self._state_demand())
        finally:
            self.broken = True
            for listener in dict.fromkeys(self._by_sequence.values()):
                listener.lose_worker()
            self._waits.cut_short()
            self._by_sequence.clear()
            self._starts.clear()
            self.cached.clear()
            self.on_change()

    async def _attend(self, call: Awaitable[_Reply]) -> _Reply:
        """The wait ends when the stream breaks, which is the only sign that a worker has frozen."""
        try:
            async with self._waits.one():
                try:
                    return await call
                except grpc.aio.AioRpcError as error:
                    if not rpc.is_unreachable(error):
                        raise rpc.to_request_error(error, "worker") from None
                # The stream is about to break too. Trying again before that would count one loss as two.
                await asyncio.sleep(0 if self.broken else _QUIET_S)
                raise WorkerLost
        except TimeoutError:
            raise WorkerLost from None
        finally:
            if not self.accepting:
                self._wake.set()

    async def _read(self, call: Call) -> None:
        while isinstance(response := await call.read(), pb.GenerateResponse):
            self._silent_ticks = 0
            self.hear(response)
            for update in response.updates:
                find = self._by_sequence.pop if update.finish_reason else self._by_sequence.get
                if listener := find(update.id, None):
                    try:
                        listener.receive(update)
                    except Exception:
                        _log.exception("A request failed on its worker's update")
                        listener.fail(RequestError.unexpected())
            if self.load.draining:
                self._wake.set()

    async def _write(self, call: Call) -> None:
        """The stream stays open, even to a draining worker, until its last request has left."""
        while self.accepting or self.seats or self._waits or self._lingers():
            await self._wake.wait()
            self._wake.clear()
            while self._starts or self._aborts or self._releases or self._demand_due:
                demand = pb.Demand(sequences=self.own_sequences, unread_tokens=min(self.own_unread, 2**32 - 1))
                message, size = pb.GenerateRequest(aborts=self._aborts, releases=self._releases, demand=demand), 0
                self._aborts, self._releases, self._demand_due = [], [], False
                while self._versions:
                    subject, version = self._versions.popitem()
                    message.active_versions[subject].CopyFrom(version)
                while self._starts and size < _MESSAGE_BYTES:
                    if (sequence := self._starts.popleft()).id in self._by_sequence:  # else aborted already
                        message.starts.append(sequence)
                        size += sequence.ByteSize()
                await call.write(message)

    def _lingers(self) -> bool:
        return self._leaving_ticks * _TICK_S < _LINGER_S and not self.has_like()

    async def _state_demand(self) -> None:
        """Every message has it. This is for the changes that none follows."""
        while await self._demand_changed.wait():
            await asyncio.sleep(_DEMAND_S)
            self._demand_changed.clear()
            self._demand_due = True
            self._wake.set()

    async def _watch(self, timeout_s: float) -> None:
        """Counts ticks rather than time, so that a pause of this process is not blamed on the worker."""
        while self._silent_ticks * _TICK_S < timeout_s:
            await asyncio.sleep(_TICK_S)
            self._silent_ticks += 1
            self.quiet = self.quiet or self._silent_ticks * _TICK_S > _QUIET_S
            if self.own_sequences:
                self._demand_changed.set()  # or it would lapse
            if not self.accepting:
                self._leaving_ticks += 1
                self._wake.set()
        raise TimeoutError
