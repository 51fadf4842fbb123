"""A gateway's stream to one worker. When it breaks all of its work is lost, and a new stream starts with none."""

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
from tercet.v1.media_pb2 import MediaItem
from tercet.v1.worker_pb2_grpc import WorkerStub
from tercet_gateway.fleet.discovery import InFlightCalls, Link
from tercet_gateway.fleet.worker_state import WorkerState

_log = logging.getLogger(__name__)
_STAGE_TIMEOUT_S, _ADAPTER_TIMEOUT_S = 60, 600
_MESSAGE_BYTES = 16 << 20
_TICK_S, _SILENT_S, _DEMAND_S = 0.5, 2, 0.05
_RECONNECT_S, _REFUSED_S = 0.1, 2
_LINGER_S = 2
"""A worker that leaves with no replacement is kept for this long, for the requests that are being rendered for it."""

_Reply = TypeVar("_Reply")
Call = grpc.aio.StreamStreamCall[pb.GenerateRequest, pb.GenerateResponse]


class WorkerLost(Unavailable):
    def __init__(self) -> None:
        super().__init__("The worker was lost.")


class StagedPayload(NamedTuple):
    stream_id: str
    id: int
    num_rows: list[int]  # of each tensor
    release: Callable[[], None]


class SequenceListener(Protocol):
    """No method may block, since every request on the worker shares the stream."""

    def receive(self, update: pb.SequenceUpdate) -> None: ...

    def fail(self, error: RequestError) -> None: ...

    def lose_worker(self) -> None: ...


class WorkerStream(WorkerState):
    def __init__(self, first: pb.GenerateResponse, channel: grpc.aio.Channel, address: str, host: str) -> None:
        super().__init__(first)
        self.address, self.host = address, host  # the second resolved to the first
        self._stub = WorkerStub(channel)
        self._by_sequence: dict[int, SequenceListener] = {}
        self._in_flight = InFlightCalls()
        self._ids = itertools.count(1)
        self._starts: deque[pb.Sequence] = deque()
        self._aborts: list[int] = []
        self._releases: list[int] = []
        self._wake, self._demand_changed = asyncio.Event(), asyncio.Event()
        self._demand_due = False
        self._silent_ticks = self._leaving_ticks = 0
        self._versions: dict[str, pb.ActiveVersion] = {}  # to be told
        self.first_versions = dict(first.active_versions)
        self.has_replacement: Callable[[], bool] = lambda: True  # another worker can serve all that this one can
        self.on_end: Callable[[], None] = lambda: None

    def start(self, sequence: pb.Sequence, listener: SequenceListener) -> int:
        sequence.id = next(self._ids)
        self._by_sequence[sequence.id] = listener
        self._starts.append(sequence)
        self._wake.set()
        return sequence.id

    def abort(self, sequence_id: int) -> None:
        if self._by_sequence.pop(sequence_id, None):
            self._aborts.append(sequence_id)
            self._wake.set()

    async def stage(self, tensors: Sequence[bytes] = (), media: Sequence[MediaItem] = ()) -> StagedPayload:
        """Have the worker check embeddings or media, and hold them until they are released."""
        if self.broken:
            raise WorkerLost
        staged_id = next(self._ids)
        request = pb.StageRequest(stream_id=self.info.stream_id, staged_id=staged_id, tensors=tensors, media=media)
        staging = asyncio.ensure_future(self._stub.Stage(request, timeout=_STAGE_TIMEOUT_S))

        def send_release(_: object) -> None:
            if not staging.cancelled():
                staging.exception()  # seen, even if the request has gone
            self._releases.append(staged_id)
            self._wake.set()

        def release() -> None:
            staging.add_done_callback(send_release)  # a release must not overtake the call that it undoes

        try:
            response = await self._call(asyncio.shield(staging))
            return StagedPayload(self.info.stream_id, staged_id, response.num_rows[:], release)
        except BaseException:
            release()
            raise

    async def pool(self, request: pb.PoolRequest) -> pb.PoolResponse:
        if self.broken:
            raise WorkerLost
        return await self._call(self._stub.Pool(request))

    async def update_adapters(self, request: pb.UpdateAdaptersRequest) -> None:
        self.update_known_adapters(await self._call(self._stub.UpdateAdapters(request, timeout=_ADAPTER_TIMEOUT_S)))

    def send_versions(self, versions: Mapping[str, pb.ActiveVersion]) -> None:
        self._versions |= versions
        self._demand_changed.set()

    def retire(self) -> None:
        self.retired = True
        self.reservations_changed()

    def reservations_changed(self) -> None:
        super().reservations_changed()
        self._demand_changed.set()
        if not self.accepting:
            self._wake.set()

    async def run(self, call: Call, timeout_s: float) -> None:
        try:
            await first_of(self._read(call), self._write(call), self._watch(timeout_s), self._report_demand())
        finally:
            self.broken = True
            for listener in dict.fromkeys(self._by_sequence.values()):
                listener.lose_worker()
            self._in_flight.cut_short()
            self._by_sequence.clear()
            self._starts.clear()
            self.cached.clear()
            self.in_tiers.clear()
            self.on_end()
            self.on_change()

    async def _call(self, call: Awaitable[_Reply]) -> _Reply:
        """The wait ends when the stream breaks, which is the only sign that a worker has frozen."""
        try:
            async with self._in_flight.one():
                try:
                    return await call
                except grpc.aio.AioRpcError as error:
                    if not rpc.is_unreachable(error):
                        raise rpc.to_request_error(error, "worker") from None
                # The stream is about to break too. Trying again before that would count one loss as two.
                await asyncio.sleep(0 if self.broken else _SILENT_S)
                raise WorkerLost
        except TimeoutError:
            raise WorkerLost from None
        finally:
            if not self.accepting:
                self._wake.set()

    async def _read(self, call: Call) -> None:
        get, pop = self._by_sequence.get, self._by_sequence.pop
        while isinstance(response := await call.read(), pb.GenerateResponse):
            self._silent_ticks = 0
            self.update(response)
            for update in response.updates:
                if listener := (pop if update.finish_reason else get)(update.id, None):
                    try:
                        listener.receive(update)
                    except Exception:
                        _log.exception("A request failed on its worker's update")
                        listener.fail(RequestError.unexpected())
            if self.load.draining:
                self._wake.set()

    async def _write(self, call: Call) -> None:
        """The stream stays open, even to a draining worker, until its last request has left."""
        while self.accepting or self.reservations or self._in_flight or self._should_linger():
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

    def _should_linger(self) -> bool:
        return self._leaving_ticks * _TICK_S < _LINGER_S and not self.has_replacement()

    async def _report_demand(self) -> None:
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
            self.silent = self.silent or self._silent_ticks * _TICK_S > _SILENT_S
            if self.own_sequences:
                self._demand_changed.set()  # or it would lapse
            if not self.accepting:
                self._leaving_ticks += 1
                self._wake.set()
        raise TimeoutError


class WorkerLink(Link):
    """Keeps a stream to one worker open."""

    def __init__(
        self,
        address: str,
        host: str,
        channel: grpc.aio.Channel,
        timeout_s: float,
        on_join: Callable[[WorkerStream], None],
    ) -> None:
        super().__init__("worker", address, channel)
        self.stream: WorkerStream | None = None  # kept once broken, so that its model stays known
        self._stub, self._timeout_s, self._on_join = WorkerStub(channel), timeout_s, on_join
        self._host = host

    def retire(self) -> None:
        super().retire()
        if self.stream:
            self.stream.retire()

    async def run(self) -> None:
        async with self.channel:
            while not self._retired:
                call = self._stub.Generate()
                try:
                    await self._serve(call)
                except Exception:  # whatever one worker sends, the gateway must go on serving the others
                    _log.exception("Dropped the stream to worker %s", self.address)
                finally:
                    call.cancel()
                await asyncio.sleep(_RECONNECT_S)

    async def _serve(self, call: Call) -> None:
        try:
            async with asyncio.timeout(self._timeout_s):
                first = await call.read()
        except TimeoutError:
            return
        except grpc.aio.AioRpcError as error:
            self._log_unusable(rpc.misconfiguration(error))
            return
        finally:
            self.tried = True
        if self._retired or not isinstance(first, pb.GenerateResponse) or not first.info.model.names:
            return
        if not self._is_compatible(first.info.model):
            await asyncio.sleep(_REFUSED_S)  # its first message lists its whole cache
            return
        stream = self.stream = WorkerStream(first, self.channel, self.address, self._host)
        self._on_join(stream)
        _log.info("Worker %s serves %s", self.address, stream.info.model.names[0])
        try:
            await stream.run(call, self._timeout_s)
        except TimeoutError:
            _log.warning("Lost worker %s: silent for %g s", self.address, self._timeout_s)
            return
        except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            if not self._retired:
                _log.warning("Lost worker %s: its stream broke", self.address)
                return
        _log.info("Worker %s has left", self.address)
