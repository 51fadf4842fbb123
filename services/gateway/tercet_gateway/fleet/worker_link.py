"""Keeps a gateway's one stream to one worker open."""

import asyncio
import logging
from collections.abc import Callable

import grpc

from tercet.v1 import worker_pb2 as pb
from tercet.v1.worker_pb2_grpc import WorkerStub
from tercet_gateway.fleet.complaints import Complaints
from tercet_gateway.fleet.worker_stream import Call, WorkerStream

_log = logging.getLogger(__name__)
_RECONNECT_S, _REFUSED_S = 0.1, 2


class WorkerLink:
    def __init__(
        self, address: str, channel: grpc.aio.Channel, timeout_s: float, on_join: Callable[[WorkerStream], None]
    ) -> None:
        self.stream: WorkerStream | None = None  # kept once broken, so that its model stays known
        self._address, self._channel, self._stub = address, channel, WorkerStub(channel)
        self._timeout_s, self._on_join = timeout_s, on_join
        self.tried = self._retired = False
        self._complaints = Complaints("worker", address)

    def retire(self) -> None:
        self._retired = True
        if self.stream:
            self.stream.retire()

    async def run(self) -> None:
        try:
            while not self._retired:
                call = self._stub.Generate()
                try:
                    await self._serve(call)
                except Exception:  # whatever one worker sends, the gateway must go on serving the others
                    _log.exception("Dropped the stream to worker %s", self._address)
                finally:
                    call.cancel()
                await asyncio.sleep(_RECONNECT_S)
        finally:
            await self._channel.close()

    async def _serve(self, call: Call) -> None:
        try:
            async with asyncio.timeout(self._timeout_s):
                first = await call.read()
        except TimeoutError:
            return
        except grpc.aio.AioRpcError as error:
            self._complaints.note(error)
            return
        finally:
            self.tried = True
        if self._retired or not isinstance(first, pb.GenerateResponse) or not first.info.model.names:
            return
        if self._complaints.refuses(first.info.model):
            await asyncio.sleep(_REFUSED_S)  # its first message lists its whole cache
            return
        stream = self.stream = WorkerStream(first, self._channel)
        self._on_join(stream)
        _log.info("Worker %s serves %s", self._address, stream.info.model.names[0])
        try:
            await stream.run(call, self._timeout_s)
        except TimeoutError:
            _log.warning("Lost worker %s: silent for %g s", self._address, self._timeout_s)
        except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            _log.warning("Lost worker %s: its stream broke", self._address)
        else:
            _log.info("Worker %s has left", self._address)
