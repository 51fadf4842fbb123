"""Writes what lies between a streamed reply's start and its end straight to the socket, past the layers of ASGI."""

import asyncio
import time

from starlette.requests import Request
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

_posted: list["BodyStream"] = []
"""Those with data for the loop's next turn. A system call spoils the processor's caches for the Python that follows it,
so a step's tokens cost a quarter less when all are encoded first and then all are written."""


class BodyStream:
    __slots__ = ("_cycle", "_flow", "_has_body", "_pieces", "_transport", "last_write")

    def __init__(self, cycle: RequestResponseCycle, transport: asyncio.Transport) -> None:
        self._cycle, self._flow, self._transport = cycle, cycle.flow, transport
        self._has_body = cycle.scope["method"] != "HEAD"
        self._pieces: list[bytes] = []
        self.last_write = 0.0

    def post(self, data: bytes) -> bool:
        """It is written in the loop's next turn. Returns False if the client is behind, and `send` must come next."""
        if not self._pieces:
            if not _posted:
                asyncio.get_running_loop().call_soon(_flush_posted)
            _posted.append(self)
        self._pieces.append(data)
        return not self._flow.write_paused

    async def send(self, data: bytes) -> None:
        """Waits for room, and writes it after all that was posted."""
        if self._flow.write_paused and not self._cycle.disconnected:
            await self._flow.drain()
        self._pieces.append(data)
        self.flush(time.monotonic())

    def flush(self, now: float) -> None:
        data = b"".join(self._pieces)
        self._pieces.clear()
        if data:
            self.last_write = now
            if self._has_body and not (self._cycle.disconnected or self._transport.is_closing()):
                self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._cycle.chunked_encoding else data)


def get_body_stream(http: Request) -> BodyStream:
    stream: BodyStream = http.state.body_stream
    return stream


def _flush_posted() -> None:
    streams, now = _posted.copy(), time.monotonic()
    _posted.clear()
    for stream in streams:
        stream.flush(now)
