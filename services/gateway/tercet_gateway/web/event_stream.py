"""Sends a reply's events as they come, at the pace at which its client reads."""

import asyncio
import time
from collections.abc import Iterable

from fastapi import Request
from starlette.types import Send

from tercet.runtime.errors import RequestError
from tercet.runtime.lifecycle import first_of
from tercet_gateway.output.choice import Delta
from tercet_gateway.pipeline import Pipeline
from tercet_gateway.web import errors
from tercet_gateway.web.writer import Writer, is_large

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
_DELTAS_PER_WRITE = 256


class EventStream:
    def __init__(self, http: Request, send: Send, writer: Writer) -> None:
        self._send, self._writer = send, writer
        self._send_middle: Send = http.state.send_middle
        self._keep_alive_s: float = Pipeline.of(http).settings.sse_keep_alive_interval
        self._last_write = time.monotonic()
        self._held: dict[int, Delta] = {}  # for `stream_interval`

    async def run(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        try:
            await (first_of(self._write_events(), self._keep_alive()) if self._keep_alive_s else self._write_events())
            ending = self._writer.closing()
        except Exception as error:
            ending = self._writer.failure(error if isinstance(error, RequestError) else errors.unexpected())
        await self._send({"type": "http.response.body", "body": ending})

    async def _write_events(self) -> None:
        await self._write(self._writer.opening())
        request, encode = self._writer.request, self._writer.events
        interval, has_logprobs = request.fields.stream_interval, request.logprobs is not None
        async for backlog in self._writer.generation.deltas():
            for start in range(0, len(backlog), _DELTAS_PER_WRITE):  # it is long only behind a slow client
                if start:
                    await asyncio.sleep(0)
                deltas = backlog[start : start + _DELTAS_PER_WRITE]
                due = deltas if interval == 1 else self._gather(deltas, interval)
                await self._write(
                    await asyncio.to_thread(encode, due) if has_logprobs and is_large(deltas) else encode(due)
                )

    def _gather(self, deltas: list[Delta], interval: int) -> Iterable[Delta]:
        for delta in deltas:
            (held := self._held.setdefault(delta.index, Delta(delta.index))).merge(delta)
            if held.finish_reason or held.num_tokens >= interval:
                yield self._held.pop(delta.index)

    async def _write(self, data: bytes) -> None:
        if data:
            await self._send_middle({"type": "http.response.body", "body": data, "more_body": True})
            self._last_write = time.monotonic()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(self._last_write + self._keep_alive_s - time.monotonic())
            if time.monotonic() >= self._last_write + self._keep_alive_s:
                await self._write(b": keep-alive\n\n")
