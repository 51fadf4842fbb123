"""Writes what lies between a streamed reply's start and its end straight to the socket, past the layers of ASGI."""

import asyncio
import time

from starlette.requests import Request
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle


class PostedStreams(list["BodyStream"]):
    """A server's streams with data for the loop's next turn. A system call spoils the processor's caches for the Python
    that follows it, so a step's tokens cost a quarter less when all are encoded first and then all are written."""

    def flush(self) -> None:
        streams, now = self.copy(), time.monotonic()
        self.clear()
        for stream in streams:
            stream.flush(now)


class BodyStream:
    __slots__ = ("_cycle", "_flow", "_has_body", "_pieces", "_posted", "_transport", "last_write")

    def __init__(self, cycle: RequestResponseCycle, transport: asyncio.Transport, posted: PostedStreams) -> None:
        self._cycle, self._flow, self._transport, self._posted = cycle, cycle.flow, transport, posted
        self._has_body = cycle.scope["method"] != "HEAD"
        self._pieces: list[bytes] = []
        self.last_write = 0.0

    def post(self, data: bytes) -> bool:
        """It is written in the loop's next turn. Returns False if the client is behind, and `send` must come next."""
        if not self._pieces:
            if not self._posted:
                asyncio.get_running_loop().call_soon(self._posted.flush)
            self._posted.append(self)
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
