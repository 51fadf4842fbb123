"""The routes that need no key: for probes, balancers and Prometheus."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from tercet import __version__
from tercet_gateway.web import auth
from tercet_gateway.web.auth import get_pipeline
from tercet_gateway.web.responses import json_response

router = APIRouter()


@router.get("/health", response_class=Response)
@router.get("/ping", response_class=Response)
@router.post("/ping", response_class=Response)
async def health(request: Request, model: str | None = None) -> Response:
    """200 while that model, or else any, can be served."""
    return Response(status_code=200 if get_pipeline(request).gateway.healthy(model) else 503)


@router.get("/live", response_class=Response)
async def live() -> Response:
    """200 while the gateway answers at all."""
    return Response()


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """The series that name tenants come only with an admin's key, or on --metrics-port."""
    gateway = get_pipeline(request).gateway
    tenant = auth.tenant_of(request.headers, gateway)
    private = auth.on_metrics_port(request.scope, gateway.settings) or bool(tenant and tenant.config.admin)
    return Response(await gateway.metrics.text(tenants=private), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/version")
async def version() -> Response:
    return json_response({"version": __version__})


@router.get("/load")
async def load(request: Request) -> Response:
    return json_response({"server_load": get_pipeline(request).gateway.in_progress})
