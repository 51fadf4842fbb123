"""Routes about the server itself."""

import secrets
import time

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from tercet import __version__
from tercet.v1.model_pb2 import ModelCard
from tercet_gateway.fleet.model import task_name
from tercet_gateway.pipeline import Pipeline
from tercet_gateway.web.errors import json_response

router = APIRouter()

_STARTED = int(time.time())
_PERMISSION = {
    "object": "model_permission",
    "created": _STARTED,
    "allow_create_engine": False,
    "allow_sampling": True,
    "allow_logprobs": True,
    "allow_search_indices": False,
    "allow_view": True,
    "allow_fine_tuning": False,
    "organization": "*",
    "group": None,
    "is_blocking": False,
}


@router.get("/health", response_class=Response)
@router.get("/ping", response_class=Response)
@router.post("/ping", response_class=Response)
async def health(request: Request, model: str | None = None) -> Response:
    """200 while that model, or else any, can be served."""
    return Response(status_code=200 if Pipeline.of(request).gateway.healthy(model) else 503)


@router.get("/live", response_class=Response)
async def live() -> Response:
    """200 while the gateway answers at all."""
    return Response()


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    return Response(await Pipeline.of(request).gateway.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/version")
async def version() -> Response:
    return json_response({"version": __version__})


@router.get("/load")
async def load(request: Request) -> Response:
    return json_response({"server_load": Pipeline.of(request).gateway.in_progress})


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    fleet = Pipeline.of(request).fleet
    bases = fleet.cards()
    cards = [_card(name, card.root, None, card.context_len, card) for name, card in bases.items()]
    cards += [_card(name, adapter.path, base, None, bases[base]) for name, (base, adapter) in fleet.adapters().items()]
    released = time.strftime("%Y-%m-%d", time.gmtime(_STARTED))
    typesafe = [{"name": card["id"], "description": card["root"], "release_date": released} for card in cards]
    return json_response({"object": "list", "data": cards, "models": typesafe})


def _card(name: str, root: str, parent: str | None, context_len: int | None, base: ModelCard) -> dict[str, object]:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "tercet",
        "root": root,
        "parent": parent,
        "max_model_len": context_len,
        "task": task_name(base.task),
        "permission": [{"id": f"modelperm-{secrets.token_hex(8)}", **_PERMISSION}],
    }
