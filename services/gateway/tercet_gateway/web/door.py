"""The middleware that every request passes through. It is plain ASGI, because Starlette's BaseHTTPMiddleware would hide
disconnects from the routes."""

import secrets
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tercet.runtime import logs, tracing
from tercet.runtime.errors import TryLater
from tercet.runtime.lifecycle import is_loopback
from tercet.runtime.settings import HttpSettings
from tercet_gateway.admission.tenants import ANYONE, Tenant
from tercet_gateway.admission.visit import Visit
from tercet_gateway.fields import MAX_REQUEST_ID
from tercet_gateway.gateway import Gateway
from tercet_gateway.pipeline import Pipeline
from tercet_gateway.web import loopback
from tercet_gateway.web.errors import error_response, http_error_response, is_anthropic, route_of, unauthorized

_PROBES = frozenset({"/health", "/ping", "/live", "/version", "/load", "/metrics"})


def is_probe(scope: Scope) -> bool:
    return route_of(scope) in _PROBES


def as_admin(http: Request, deed: str) -> Gateway:
    if not (pipeline := Pipeline.of(http)).visit.tenant.terms.admin:
        raise HTTPException(403, f"Only a key whose tenant has `admin: true` may {deed}.")
    return pipeline.gateway


def on_metrics_port(scope: Scope, settings: HttpSettings) -> bool:
    return bool(settings.metrics_port and scope["server"] and scope["server"][1] == settings.metrics_port)


def tenant_of(headers: Headers, gateway: Gateway) -> Tenant | None:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    bearer, find = key.strip(" ") if scheme.lower() == "bearer" else "", gateway.admission.tenants.find
    # Some of Anthropic's clients send both, and the bearer token may be meant for a proxy.
    return find(bearer.encode("latin-1")) or find(headers.get("x-api-key", "").encode("latin-1"))


def _is_open(scope: Scope) -> bool:
    route, method = route_of(scope), scope["method"]
    is_page = method == "GET" and (route in ("/", "/docs") or route.startswith(("/playground/", "/docs/")))
    return method == "OPTIONS" or route in _PROBES or is_page


class Outcomes:
    """Names each request, and counts how it was answered."""

    def __init__(self, app: ASGIApp, gateway: Gateway, routes: Collection[str]) -> None:
        self._app, self._responses, self._routes = app, gateway.metrics.responses, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = Headers(scope=scope).get("x-request-id", "")[:MAX_REQUEST_ID] or secrets.token_hex(16)
        logs.request_id.set(request_id)
        logs.trace_id.set("")  # a connection's later requests inherit the context of its first
        # Every layer wraps `send`, but for a reply's start or end alone. What lies between can go straight out.
        scope["state"]["send_middle"] = send
        status, route = 499, route_of(scope)
        if route.startswith("/v1/models/"):
            route = "/v1/models/{model}"
        names = (b"x-request-id", b"request-id") if is_anthropic(route) else (b"x-request-id",)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message.get("headers", ()),
                    *((name, request_id.encode("latin-1")) for name in names),
                ]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if route not in _PROBES:
                self._responses[route if route in self._routes else "other", str(status)] += 1


class Door:
    """Finds a request's tenant, and applies the limits that need nothing of its body."""

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app, self._gateway, self._on_loopback = app, gateway, is_loopback(gateway.settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tracing.name_in_logs()
        if isinstance(tenant := self._identify(scope), Response):
            await tenant(scope, receive, send)
            return
        app, visit = self._app, Visit(self._gateway.admission, tenant)
        scope["state"]["pipeline"] = Pipeline(self._gateway, visit)

        async def send_with_limits(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *visit.headers()]
            elif not message.get("more_body"):
                await visit.finish()
            await send(message)

        limited = scope["method"] == "POST" and tenant is not ANYONE
        try:
            if limited:
                await visit.enter()
        except TryLater as refusal:
            app = error_response(Request(scope), refusal)
        try:
            await app(scope, receive, send_with_limits if limited else send)
        finally:
            visit.leave()

    def _identify(self, scope: Scope) -> Tenant | Response:
        """The caller's tenant, or the refusal."""
        gateway, settings, headers = self._gateway, self._gateway.settings, Headers(scope=scope)
        trusts_loopback = not gateway.admission.tenants.guarded
        if on_metrics_port(scope, settings):
            if route_of(scope) != "/metrics":
                return http_error_response(Request(scope), HTTPException(404, "This port serves only /metrics."))
            trusts_loopback = self._on_loopback
        if trusts_loopback and not settings.allow_unauthenticated and (refusal := loopback.refusal(headers, settings)):
            return http_error_response(Request(scope), refusal)
        return (ANYONE if _is_open(scope) else tenant_of(headers, gateway)) or unauthorized(Request(scope))
