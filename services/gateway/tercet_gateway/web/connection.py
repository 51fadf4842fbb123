"""One client's connection: uvicorn's HTTP/1.1, with limits on a request's head and deadlines for the client."""

import asyncio
import contextlib
import socket
import struct
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import httptools
import orjson
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.web import errors
from tercet_gateway.web.body_stream import BodyStream, PostedStreams

MAX_HEAD_BYTES, MAX_HEADERS, MAX_PIPELINED = 64 << 10, 256, 128
_HANG_UP_POLL_S = 0.1
_TCP_INFO = struct.Struct("B119xQ16xI")  # Linux's tcpi_state, tcpi_bytes_acked and tcpi_notsent_bytes
_TCP_ESTABLISHED = 1


class _TcpState(NamedTuple):
    state: int = _TCP_ESTABLISHED
    acknowledged_bytes: int = 0
    unsent_bytes: int = 0


class Connection(HttpToolsProtocol):
    """The deadline for a body that a route is reading is in `json_route`, where its error can take the route's form."""

    def __init__(self, gateway: Gateway, **options: Any) -> None:
        super().__init__(**options)
        self._settings, self._responses = gateway.settings, gateway.metrics.responses
        self._running: RequestResponseCycle | None = None  # `cycle` is the last one parsed, which may be pipelined
        self._in_head = self._in_body = self._closing = False
        self._refusal: HTTPException | None = None
        self._head_bytes = self._num_headers = 0  # trailers included
        self._unparsed_bytes = 0  # received since the parser last finished anything
        self._waiting_since = self._progress_at = time.monotonic()
        self._progress = (0, 0)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport.get_extra_info("socket")
        self._next_check = self.loop.call_later(self._check_interval_s, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        self._abandon()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refusal or self._closing:
            return
        self._unparsed_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._refuse(cause if isinstance(cause, HTTPException) else HTTPException(400, _malformed(error)))
        else:
            if self._unparsed_bytes > MAX_HEAD_BYTES:
                self._refuse(_head_too_large())

    def _parse(self, data: bytes) -> bytes:
        """Returns what is left to parse. httptools takes what follows an offer of `Upgrade` for the other protocol,
        so such a request is parsed again without the offer."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            line = b"%b %b HTTP/%b\r\n" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            headers = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            return line + headers + b"\r\n" + data[upgrade.args[0] :]
        return b""

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head, self._waiting_since = True, time.monotonic()
        self._head_bytes = self._num_headers = 0

    def on_url(self, url: bytes) -> None:
        self._head_bytes += len(url)
        if self._head_bytes >= MAX_HEAD_BYTES:
            raise HTTPException(414, f"The URL must be shorter than {MAX_HEAD_BYTES} bytes.")
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value)
        self._num_headers += 1
        if self._head_bytes > MAX_HEAD_BYTES or self._num_headers > MAX_HEADERS:
            raise _head_too_large()
        if self._in_head:  # a trailer must not pass for a header, which a proxy would have checked
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.parser.get_method() == b"CONNECT":
            raise HTTPException(400, "This server is not a proxy.")
        if len(self.pipeline) >= MAX_PIPELINED:
            raise HTTPException(400, f"At most {MAX_PIPELINED} requests may wait on one connection.")
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self._in_head, self._in_body, self._unparsed_bytes = False, True, 0
        if len(self.pipeline) == 1:
            self._next_check.cancel()
            self._next_check = self.loop.call_later(_HANG_UP_POLL_S, self._check)

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._in_body, self._unparsed_bytes = False, 0
            super().on_message_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        real = self.transport
        cycle.transport = cast(Any, SimpleNamespace(write=real.write, is_closing=real.is_closing, close=self._close))
        if cycle.scope["http_version"] == "1.0":
            cycle.waiting_for_100_continue = cycle.chunked_encoding = False  # it has neither; the close ends a stream
            app = _before_sending(app, cycle, _allow_any_length)
        elif cycle.waiting_for_100_continue:
            app = _before_sending(app, cycle, _close_unless_continued)
        posted = self.app_state.setdefault("posted_streams", PostedStreams())
        self._running, cycle.scope["state"]["body_stream"] = cycle, BodyStream(cycle, real, posted)
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unset_keepalive_if_required()  # uvicorn's would count the time that the client takes to read
        self._waiting_since = time.monotonic()
        self._send_refusal()

    @property
    def _busy(self) -> bool:
        return self._running is not None and not (self._running.response_complete or self._running.disconnected)

    @property
    def _in_request(self) -> bool:
        """Whether the client may have more of one to send."""
        return self._in_head or self._in_body or self._refusal is not None

    def _abandon(self) -> None:
        if self._running and self._busy:
            self._running.disconnected, self._running.waiting_for_100_continue = True, False
            self._running.message_event.set()

    def _refuse(self, refusal: HTTPException) -> None:
        """Nothing more is parsed. The requests before the faulty one are answered first."""
        self._refusal = refusal
        if not self._in_body:
            self._responses["other", str(refusal.status_code)] += 1
        elif self.pipeline:
            self.pipeline.popleft()
        else:
            self._abandon()
            if self.cycle.response_started:
                self._close()
        self._send_refusal()

    def _send_refusal(self) -> None:
        if self._refusal and not (self._busy or self._closing or self.transport.is_closing()):
            body = orjson.dumps(errors.http_error_info(self._refusal).for_openai())
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[self._refusal.status_code] + head + body)
            self._close()

    def _close(self) -> None:
        """Closing under a client that is still sending would reset the connection, and it would not see the reply.
        Closing over TLS would give a client only 30 s to read the rest."""
        self._abandon()
        if self._closing or self.transport.is_closing():
            return
        self._closing, self._waiting_since = True, time.monotonic()
        self.pipeline.clear()
        if not (self._in_request or self._tcp_state().unsent_bytes):
            self.transport.close()
            return
        self.flow.resume_reading()
        if self.transport.can_write_eof():
            self.transport.write_eof()

    @property
    def _check_interval_s(self) -> float:
        settings = self._settings
        interval_s = max(0.01, min(settings.client_timeout, settings.read_timeout, settings.keep_alive_timeout) / 16)
        return min(interval_s, _HANG_UP_POLL_S) if self.pipeline else interval_s

    def _check(self) -> None:
        """Runs at intervals, since a timer for each write would cost a tenth of every token."""
        now, tcp, buffered = time.monotonic(), self._tcp_state(), self.transport.get_write_buffer_size()
        delivered, progress = not (buffered or tcp.unsent_bytes), (tcp.acknowledged_bytes, buffered)
        if delivered or progress != self._progress:
            self._progress, self._progress_at = progress, now
        hung_up = self.flow.read_paused and tcp.state != _TCP_ESTABLISHED  # as it is while requests are pipelined
        if hung_up or now - self._progress_at > self._settings.client_timeout:
            self.transport.abort()
            return
        if self._busy or not delivered:
            self._waiting_since = now
        idle = self._running and not self._in_request
        timeout_s = self._settings.keep_alive_timeout if idle else self._settings.read_timeout
        overdue = now - self._waiting_since >= timeout_s
        if overdue and self._in_head and not self._closing:
            self._refuse(HTTPException(408, f"The headers took more than {timeout_s:g} s (--read-timeout)."))
        elif overdue or (idle and delivered and self._closing):
            self.transport.close()
        self._next_check = self.loop.call_later(self._check_interval_s, self._check)

    def _tcp_state(self) -> _TcpState:
        """The kernel's buffer holds megabytes, so a slow reader's progress shows there long before it does in ours."""
        if hasattr(socket, "TCP_INFO"):
            with contextlib.suppress(OSError, struct.error):
                info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                return _TcpState(*_TCP_INFO.unpack(info))
        return _TcpState()


def _head_too_large() -> HTTPException:
    return HTTPException(431, f"A request may have {MAX_HEADERS} headers, of {MAX_HEAD_BYTES} bytes with its URL.")


def _malformed(error: Exception) -> str:
    return f"The request is not valid HTTP/1.1 ({error.__context__ or error!s:.100})."


def _before_sending(app: Any, cycle: RequestResponseCycle, prepare: Callable[[RequestResponseCycle, Any], None]) -> Any:
    async def send(message: Any) -> None:
        prepare(cycle, message)
        await cycle.send(message)

    return lambda scope, receive, _: app(scope, receive, send)


def _allow_any_length(cycle: RequestResponseCycle, message: Any) -> None:
    cycle.expected_content_length = len(message.get("body", b""))


def _close_unless_continued(cycle: RequestResponseCycle, _: Any) -> None:
    """A client that is refused before `100 Continue` may or may not send its body, so its next bytes are ambiguous."""
    if cycle.waiting_for_100_continue and cycle.more_body:
        cycle.keep_alive = False
