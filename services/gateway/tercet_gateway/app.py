"""The ASGI application."""

from collections.abc import Iterator
from functools import partial

from fastapi import APIRouter, FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp

from tercet import __version__
from tercet.runtime.settings import GatewaySettings
from tercet_gateway.api.anthropic import routes as anthropic
from tercet_gateway.api.audio import routes as audio
from tercet_gateway.api.batches import routes as batches
from tercet_gateway.api.batches import runner
from tercet_gateway.api.decisions import routes as decisions
from tercet_gateway.api.openai import routes as openai
from tercet_gateway.api.openai.responses import background, stored
from tercet_gateway.api.openai.responses import routes as responses
from tercet_gateway.api.openapi import DocumentedApi
from tercet_gateway.api.pooling import routes as pooling
from tercet_gateway.api.render import routes as render
from tercet_gateway.api.server import adapters, fleet, model_updates, models, pages, probes, usage
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.web import errors
from tercet_gateway.web.auth import AuthMiddleware
from tercet_gateway.web.middleware import RequestMiddleware
from tercet_gateway.web.paths import is_probe, route_of

_EXPOSED_HEADERS = [
    *("x-request-id", "request-id", "retry-after", "x-should-retry", "x-finish-reason", "x-model-version"),
    *(f"x-ratelimit-{name}-{unit}" for name in ("limit", "remaining", "reset") for unit in ("requests", "tokens")),
]


def create_app(gateway: Gateway) -> ASGIApp:
    app: ASGIApp = build_api(gateway)
    gateway.jobs.register(stored.KIND, partial(background.take_over, gateway), background.MAX_TAKEN_OVER)
    gateway.jobs.register(
        runner.KIND, runner.BatchRunner(gateway, app).take_over, runner.MAX_HELD, runner.MAX_HELD_EACH
    )
    if origins := gateway.settings.allowed_origins:
        app = CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=_EXPOSED_HEADERS)
    routes = (route for router in _routers(gateway.settings) for route in router.routes)
    return RequestMiddleware(app, gateway, [route for route in routes if isinstance(route, Route)])


def build_api(gateway: Gateway) -> FastAPI:
    settings = gateway.settings
    api = DocumentedApi(
        title="Tercet",
        version=__version__,
        docs_url=None,  # FastAPI's pages load their scripts from a CDN
        redoc_url=None,
        telemetry={
            "tracing": bool(settings.otlp_traces_endpoint),
            "exclude": lambda scope: is_probe(route_of(scope)),
            "operation_spans": False,
            "metrics": False,
            "logs": False,
            "auto_configure": False,
        },
    )
    api.state.settings = settings
    errors.install(api)
    usage.install(api)
    for router in _routers(settings):
        api.include_router(router)
    api.add_middleware(AuthMiddleware, gateway)
    return api


def _routers(settings: GatewaySettings) -> Iterator[APIRouter]:
    for module in (
        openai,
        responses,
        batches,
        audio,
        anthropic,
        render,
        decisions,
        pooling,
        adapters,
        models,
        model_updates,
        probes,
        fleet,
        usage,
        pages,
    ):
        yield module.router
    yield batches.upload_router
    if settings.enable_tokenizer_info_endpoint:
        yield render.info_router
    if not settings.disable_playground:
        yield pages.playground_router
