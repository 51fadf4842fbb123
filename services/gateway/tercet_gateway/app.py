"""The ASGI application."""

from collections.abc import Iterator

from fastapi import APIRouter, FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tercet import __version__
from tercet.runtime.settings import GatewaySettings
from tercet_gateway.api import (
    adapters,
    batch,
    chat,
    completions,
    derender,
    docs,
    fleet_view,
    generate,
    models,
    openapi,
    playground,
    render,
    service,
    tokenize,
)
from tercet_gateway.api.anthropic import routes as anthropic
from tercet_gateway.api.decisions import routes as decisions
from tercet_gateway.api.pooling import routes as pooling
from tercet_gateway.api.responses import routes as responses
from tercet_gateway.gateway import Gateway
from tercet_gateway.web import door, errors

_MODULES = (
    *(chat, batch, completions, responses, anthropic, render, generate, derender, tokenize),
    *(decisions, pooling, adapters, models, service, fleet_view, docs),
)
_EXPOSED_HEADERS = [
    *("x-request-id", "request-id", "retry-after", "x-should-retry"),
    *(f"x-ratelimit-{name}-{unit}" for name in ("limit", "remaining", "reset") for unit in ("requests", "tokens")),
]


def create_app(gateway: Gateway) -> ASGIApp:
    app: ASGIApp = build_api(gateway)
    if origins := gateway.settings.allowed_origins:
        app = CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=_EXPOSED_HEADERS)
    routes = (route for router in _routers(gateway.settings) for route in router.routes)
    paths = {route.path_format for route in routes if isinstance(route, Route)}
    return _normalizing(door.Outcomes(_closing_while_draining(app, gateway), gateway, paths))


def build_api(gateway: Gateway) -> FastAPI:
    settings = gateway.settings
    api = openapi.Api(
        title="Tercet",
        version=__version__,
        docs_url=None,  # FastAPI's pages load their scripts from a CDN
        redoc_url=None,
        telemetry={
            "tracing": bool(settings.otlp_traces_endpoint),
            "exclude": door.is_probe,
            "operation_spans": False,
            "metrics": False,
            "logs": False,
            "auto_configure": False,
        },
    )
    api.state.settings = settings
    errors.install(api)
    for router in _routers(settings):
        api.include_router(router)
    api.add_middleware(door.Door, gateway)
    return api


def _routers(settings: GatewaySettings) -> Iterator[APIRouter]:
    yield from (module.router for module in _MODULES)
    if settings.enable_tokenizer_info_endpoint:
        yield tokenize.info_router
    if not settings.disable_playground:
        yield playground.router


def _normalizing(app: ASGIApp) -> ASGIApp:
    """HEAD is served as GET, and uvicorn leaves the body out. A route is served with a final slash too: not every
    client follows a redirect with its body and key, and behind a proxy that ends TLS it would lead to plain HTTP."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "HEAD":
            scope = {**scope, "method": "GET"}
        if scope["raw_path"].endswith(b"/") and errors.route_of(scope) not in ("/", "/docs/"):  # pages link relatively
            scope = {**scope, "path": scope["path"].removesuffix("/")}
        await app(scope, receive, send)

    return serve


def _closing_while_draining(app: ASGIApp, gateway: Gateway) -> ASGIApp:
    """A balancer moves only new connections, and one that is kept alive could be closed just as a request is sent."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_close(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
            await send(message)

        await app(scope, receive, send_and_close if gateway.draining else send)

    return serve
