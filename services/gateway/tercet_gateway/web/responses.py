"""Sends a reply: as one body, or as events at the pace at which its client reads."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator

import orjson
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from tercet.runtime.lifecycle import first_of
from tercet_gateway.protocol.error_bodies import ErrorInfo
from tercet_gateway.web.body_stream import BodyStream, get_body_stream

KEEP_ALIVE = b": keep-alive\n\n"
_PIECE_BYTES = 256 << 10
_PING_INTERVAL_S = 10
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def large_response(pieces: Iterable[bytes], media_type: str, headers: dict[str, str]) -> Response:
    """The pieces are made in a thread, as the client reads them."""

    def gathered() -> Iterator[bytes]:  # a trip to the thread for each small piece would be slow
        held = bytearray()
        for piece in pieces:
            held += piece
            if len(held) >= _PIECE_BYTES:
                yield bytes(held)
                held.clear()
        yield bytes(held)

    return StreamingResponse(gathered(), headers=headers, media_type=media_type)


class EventStreamResponse(Response):
    def __init__(
        self,
        events: AsyncIterator[tuple[bytes, bool]],
        failure: Callable[[ErrorInfo], bytes],
        ping: Callable[[], bytes] | None = None,
    ) -> None:
        """Each item is some encoded events, and whether they are the last.

        `failure` makes the events that end a stream which is cut short from outside.
        `ping` is for a dialect whose clients give up on a silent stream. It makes an event that adds nothing.
        """
        super().__init__()
        self._events, self._failure, self._ping = events, failure, ping
        self._last_events = b""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream, interval_s = get_body_stream(Request(scope)), scope["app"].state.settings.sse_keep_alive_interval
        if self._ping:
            interval_s = interval_s or _PING_INTERVAL_S
        scope["state"]["event_stream"] = self
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        stream.last_write = time.monotonic()
        writing = self._write_events(stream)
        await (first_of(writing, self._keep_alive(stream, interval_s)) if interval_s else writing)
        stream.flush(time.monotonic())
        # Through the middleware, so that a client which has seen the last event finds its limits released.
        await send({"type": "http.response.body", "body": self._last_events})

    async def fail(self, error: ErrorInfo, scope: Scope, send: Send) -> None:
        """Ends a stream whose sending has been cancelled."""
        get_body_stream(Request(scope)).flush(time.monotonic())
        await send({"type": "http.response.body", "body": self._last_events or self._failure(error)})

    async def _write_events(self, stream: BodyStream) -> None:
        async for data, is_last in self._events:
            if is_last:
                self._last_events = data
            else:
                await stream.send(data)

    async def _keep_alive(self, stream: BodyStream, interval_s: float) -> None:
        while True:
            await asyncio.sleep(stream.last_write + interval_s - time.monotonic())
            if time.monotonic() >= stream.last_write + interval_s:
                await stream.send(self._ping() if self._ping else KEEP_ALIVE)
