"""Whether a render service or a worker is alive and whether it is ready, over gRPC's health protocol and over HTTP."""

import asyncio
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import grpc
import prometheus_client
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tercet.runtime import lifecycle

_HEARTBEAT_S, _LOOP_TIMEOUT_S = 0.1, 30
_NAMES = "", "readiness", "liveness"
_Response = health_pb2.HealthCheckResponse


class Health:
    """While it loads, a service is alive and not ready."""

    def __init__(self) -> None:
        self.draining = self.closing = False
        self.progressing: Callable[[], bool] = lambda: True
        self._last_heartbeat: float | None = None

    @property
    def started(self) -> bool:
        return self._last_heartbeat is not None

    @property
    def live(self) -> bool:
        loop_runs = self._last_heartbeat is None or time.monotonic() - self._last_heartbeat < _LOOP_TIMEOUT_S
        return loop_runs and self.progressing()

    @property
    def ready(self) -> bool:
        return self.started and self.live and not self.draining

    async def start(self, server: grpc.aio.Server) -> None:
        """Start a server that is warm. Then `run` must run."""
        health_pb2_grpc.add_HealthServicer_to_server(_Servicer(self), server)
        await server.start()
        self._last_heartbeat = time.monotonic()

    async def run(self) -> None:
        while True:
            self._last_heartbeat = time.monotonic()
            await asyncio.sleep(_HEARTBEAT_S)

    async def stop(self, server: grpc.aio.Server, grace_s: float) -> None:
        """Take no new call, and let those in progress finish."""
        self.draining = self.closing = True
        await server.stop(grace_s)

    def serve_http(self, host: str, port: int) -> None:
        """From a thread, so that it answers while the model loads, and when the event loop hangs."""
        probes = {"/health": lambda: self.ready, "/live": lambda: self.live}

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                path = self.path.partition("?")[0]
                body = prometheus_client.generate_latest() if path == "/metrics" else b""
                self.send_response(200 if body else 404 if path not in probes else 200 if probes[path]() else 503)
                self.send_header("Content-Type", prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

            do_HEAD = do_GET

            def log_message(self, *_: Any) -> None:
                pass

        listener = lifecycle.listen(host, port, "--http-port")
        threading.Thread(target=_Server(listener, Handler).serve_forever, daemon=True).start()


class _Servicer:
    """The library's own never ends a `Watch`, so one watcher would hold a stopping server for its whole grace."""

    def __init__(self, health: Health) -> None:
        self._health = health

    async def Check(self, request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        if (status := self._status(request.service)) == _Response.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the services are readiness, liveness and the empty name")
        return _Response(status=status)

    async def List(self, request: object, context: object) -> Any:
        return health_pb2.HealthListResponse(statuses={name: _Response(status=self._status(name)) for name in _NAMES})

    async def Watch(self, request: Any, context: object) -> AsyncIterator[Any]:
        sent = None
        while True:
            last = self._health.closing
            if (status := self._status(request.service)) != sent:
                yield _Response(status=(sent := status))
            if last:
                return
            await asyncio.sleep(_HEARTBEAT_S)

    def _status(self, service: str) -> Any:
        if service not in _NAMES:
            return _Response.SERVICE_UNKNOWN
        good = self._health.live if service == "liveness" else self._health.ready
        return _Response.SERVING if good else _Response.NOT_SERVING


class _Server(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, handler: type[BaseHTTPRequestHandler]) -> None:
        super().__init__(listener.getsockname(), handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener

    def handle_error(self, *_: Any) -> None:
        """A prober that hangs up is not worth a log line."""
