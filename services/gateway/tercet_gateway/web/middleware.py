"""The outermost middleware. It is plain ASGI, since Starlette's BaseHTTPMiddleware would hide disconnects."""

import secrets
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tercet.runtime import logs
from tercet_gateway.protocol.fields import MAX_REQUEST_ID
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.web.headers import VERSION_HEADER
from tercet_gateway.web.paths import is_anthropic, is_probe, route_of


class RequestMiddleware:
    """Normalizes each request, gives it an id, names the version that answers it, and counts its status."""

    def __init__(self, app: ASGIApp, gateway: Gateway, routes: Sequence[Route]) -> None:
        self._app, self._gateway, self._routes = app, gateway, {route.path_format for route in routes}
        self._patterns = [
            (one.path_regex, one.path_format) for one in routes if one.path.startswith("/v1/") and "{" in one.path
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope = _normalized(scope)
        request_id = Headers(scope=scope).get("x-request-id", "")[:MAX_REQUEST_ID] or secrets.token_hex(16)
        logs.request_id.set(request_id)
        logs.trace_id.set("")  # a connection's later requests inherit the context of its first
        status, route = 499, route_of(scope)
        if route not in self._routes:
            route = next((name for pattern, name in self._patterns if pattern.match(route)), route)
        names = (b"x-request-id", b"request-id") if is_anthropic(route) else (b"x-request-id",)
        added = [(name, request_id.encode("latin-1")) for name in names]
        # A balancer moves only new connections, and one that is kept alive could be closed just as a request is sent.
        if self._gateway.draining:
            added.append((b"connection", b"close"))

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                if (pipeline := scope["state"].get("pipeline")) and (version := pipeline.catalog.version):
                    added.append((VERSION_HEADER, version.encode()))
                status, message["headers"] = message["status"], [*message.get("headers", ()), *added]
            await send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        finally:
            if not is_probe(route):
                self._gateway.metrics.responses[route if route in self._routes else "other", str(status)] += 1


def _normalized(scope: Scope) -> Scope:
    """HEAD is served as GET, and uvicorn leaves the body out. A route is served with a final slash too: not every
    client follows a redirect with its body and key, and behind a proxy that ends TLS it would lead to plain HTTP."""
    if scope["method"] == "HEAD":
        scope = {**scope, "method": "GET"}
    if scope["raw_path"].endswith(b"/") and route_of(scope) not in ("/", "/docs/"):  # pages link relatively
        scope = {**scope, "path": scope["path"].removesuffix("/")}
    return scope
