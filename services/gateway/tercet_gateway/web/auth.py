"""Who is calling, and whether they may."""

import functools
import ipaddress
from collections.abc import Iterator
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tercet.runtime import tracing
from tercet.runtime.errors import TryLater, quoted
from tercet.runtime.lifecycle import is_loopback
from tercet.runtime.settings import HttpSettings
from tercet_gateway.admission.controller import RequestAdmission
from tercet_gateway.admission.tenants import ANONYMOUS, KeyRevoked, Tenant
from tercet_gateway.protocol.error_bodies import ErrorInfo
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.serving.pipeline import Pipeline
from tercet_gateway.web.errors import error_response, http_error_response, unauthorized
from tercet_gateway.web.headers import version_hints
from tercet_gateway.web.paths import is_probe, route_of


def get_pipeline(http: Request) -> Pipeline:
    pipeline: Pipeline = http.state.pipeline
    return pipeline


def require_admin(http: Request, action: str) -> Gateway:
    if not (pipeline := get_pipeline(http)).admission.tenant.config.admin:
        raise HTTPException(403, f"Only a key whose tenant has `admin: true` may {action}.")
    return pipeline.gateway


def on_metrics_port(scope: Scope, settings: HttpSettings) -> bool:
    return bool(settings.metrics_port and scope["server"] and scope["server"][1] == settings.metrics_port)


def tenant_of(headers: Headers, gateway: Gateway) -> Tenant | None:
    return next(filter(None, map(gateway.admission.tenants.find, _offered_keys(headers))), None)


def _offered_keys(headers: Headers) -> Iterator[bytes]:
    """Some of Anthropic's clients send both, and the bearer token may be meant for a proxy."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    yield key.strip(" ").encode("latin-1") if scheme.lower() == "bearer" else b""
    yield headers.get("x-api-key", "").encode("latin-1")


def _needs_no_key(scope: Scope) -> bool:
    route, method = route_of(scope), scope["method"]
    is_page = method == "GET" and (route in ("/", "/docs") or route.startswith(("/playground/", "/docs/")))
    return method == "OPTIONS" or is_probe(route) or is_page


class AuthMiddleware:
    """Finds a request's tenant, applies the limits that need nothing of its body, and gives it a pipeline."""

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app, self._gateway, self._on_loopback = app, gateway, is_loopback(gateway.settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tracing.name_in_logs()
        if "pipeline" in scope["state"]:  # a line of a batch, which came from no connection
            return await self._app(scope, receive, send)
        if isinstance(tenant := self._identify(scope), Response):
            await tenant(scope, receive, send)
            return None
        app, admission = self._app, RequestAdmission(self._gateway.admission, tenant)
        scope["state"]["pipeline"] = Pipeline(self._gateway, admission, version_hints(scope))

        async def send_with_limits(message: Message) -> None:
            if message["type"] == "http.response.start":
                limits = ((f"x-ratelimit-{name}".encode(), value.encode()) for name, value in admission.rate_limits())
                message["headers"] = [*message.get("headers", ()), *limits]
            elif not message.get("more_body"):
                await admission.finish()
            await send(message)

        limited = scope["method"] == "POST" and tenant is not ANONYMOUS
        try:
            if limited:
                await admission.enter()
        except TryLater as refusal:
            app = error_response(Request(scope), refusal)
        try:
            if tenant.key and not tenant.key_id:  # those of --api-key cannot be revoked
                await self._revocably(tenant, app, scope, receive, send_with_limits if limited else send)
            else:
                await app(scope, receive, send_with_limits if limited else send)
        finally:
            admission.leave()

    async def _revocably(self, tenant: Tenant, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """If the key stops working, the request ends as it would had its client gone, and then the client is told."""
        has_started = has_ended = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_started, has_ended
            await send(message)
            has_started, has_ended = True, message["type"] == "http.response.body" and not message.get("more_body")

        try:
            async with self._gateway.admission.tenants.while_key_works(tenant):
                await app(scope, receive, send_and_note)
        except KeyRevoked as error:
            if not has_started:
                await error_response(Request(scope), error)(scope, receive, send)
            elif not has_ended and (stream := scope["state"].get("event_stream")):
                await stream.fail(ErrorInfo.of(error), scope, send)

    def _identify(self, scope: Scope) -> Tenant | Response:
        """The caller's tenant, or the refusal."""
        gateway, settings, headers = self._gateway, self._gateway.settings, Headers(scope=scope)
        trusts_loopback = not gateway.admission.tenants.requires_key
        if on_metrics_port(scope, settings):
            if route_of(scope) != "/metrics":
                return http_error_response(Request(scope), HTTPException(404, "This port serves only /metrics."))
            trusts_loopback = self._on_loopback
        if trusts_loopback and not settings.allow_unauthenticated and (error := _foreign_site_error(headers, settings)):
            return http_error_response(Request(scope), error)
        if tenant := ANONYMOUS if _needs_no_key(scope) else tenant_of(headers, gateway):
            return tenant
        gateway.admission.tenants.log_refusal(_offered_keys(headers), (scope.get("client") or ("",))[0])
        return unauthorized(Request(scope))


def _foreign_site_error(headers: Headers, settings: HttpSettings) -> HTTPException | None:
    """Keeps web pages away from a port that trusts its callers for being on this machine. Any page can have the browser
    call loopback, and can read the reply once its own name resolves there. `Host` or `Origin` then names its site."""
    if (host := headers.get("host")) and not _is_local(f"//{host}", settings.host):
        advice = "give the server --api-key, or --allow-unauthenticated"
        return HTTPException(403, f"With no key, only localhost is served, not the host {quoted(host)}; {advice}.")
    origin = headers.get("origin", "")
    is_site = origin.startswith(("http:", "https:"))  # desktop programs and extensions have schemes of their own
    if is_site and not _is_local(origin, settings.host) and {origin, "*"}.isdisjoint(settings.allowed_origins):
        advice = "name it in --allowed-origins"
        return HTTPException(403, f"With no key, pages of {quoted(origin)} may not call this server; {advice}.")
    return None


@functools.lru_cache(maxsize=16)
def _is_local(url: str, own_host: str) -> bool:
    try:
        name = (urlsplit(url).hostname or "").removesuffix(".")
        if name in ("localhost", own_host.lower()) or name.endswith(".localhost"):
            return True
        address = ipaddress.ip_address(name)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified  # a connection to 0.0.0.0 goes to loopback
