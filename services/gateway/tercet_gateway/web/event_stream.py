"""Sends a reply's events as they come, at the pace at which its client reads."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable

from fastapi import Request
from starlette.types import Send

from tercet.errors import RequestError
from tercet.lifecycle import first_of
from tercet_gateway.output.choice import Delta
from tercet_gateway.pipeline import Pipeline
from tercet_gateway.web import errors
from tercet_gateway.web.writer import Writer, is_large

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class _StoppedReading(Exception):
    """The client would otherwise keep its admission for ever."""


class EventStream:
    def __init__(self, http: Request, send: Send, writer: Writer) -> None:
        self._send, self._writer = send, writer
        self._send_middle: Send = http.state.send_middle
        settings = Pipeline.of(http).settings
        self._keep_alive_s: float = settings.sse_keep_alive_interval
        self._client_timeout_s: float = settings.client_timeout
        self._last_write = time.monotonic()
        self._writing_since: float | None = None
        self._next_check: asyncio.TimerHandle
        self._held: dict[int, Delta] = {}  # for `stream_interval`

    async def run(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        try:
            async with self._while_client_reads():
                await (
                    first_of(self._write_events(), self._keep_alive()) if self._keep_alive_s else self._write_events()
                )
            ending = self._writer.closing()
        except _StoppedReading:
            return  # the server closes a reply that is left unfinished
        except Exception as error:
            ending = self._writer.failure(error if isinstance(error, RequestError) else errors.unexpected())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._client_timeout_s):
                await self._send({"type": "http.response.body", "body": ending})

    async def _write_events(self) -> None:
        await self._write(self._writer.opening())
        request, encode = self._writer.request, self._writer.events
        interval, has_logprobs = request.fields.stream_interval, request.logprobs is not None
        async for deltas in self._writer.generation.deltas():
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
            self._writing_since = self._writing_since or time.monotonic()
            await self._send_middle({"type": "http.response.body", "body": data, "more_body": True})
            self._writing_since, self._last_write = None, time.monotonic()

    @contextlib.asynccontextmanager
    async def _while_client_reads(self) -> AsyncIterator[None]:
        """Ends when one write has waited for --client-timeout. A timer for each would cost a tenth of every token."""
        patience = asyncio.timeout(None)
        try:
            async with patience:
                self._check_client(patience)
                yield
        except TimeoutError:
            if patience.expired():
                raise _StoppedReading from None
            raise
        finally:
            self._next_check.cancel()

    def _check_client(self, patience: asyncio.Timeout) -> None:
        waited_s = time.monotonic() - self._writing_since if self._writing_since else 0
        if (left_s := self._client_timeout_s - waited_s) > 0:
            self._next_check = asyncio.get_running_loop().call_later(left_s, self._check_client, patience)
        else:
            patience.reschedule(0)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(self._last_write + self._keep_alive_s - time.monotonic())
            if time.monotonic() >= self._last_write + self._keep_alive_s:
                await self._write(b": keep-alive\n\n")
