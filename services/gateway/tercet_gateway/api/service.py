"""Routes about the server itself."""

import secrets
import time

from fastapi import APIRouter, Request, Response

from tercet import __version__
from tercet_gateway.api.errors import json_response
from tercet_gateway.pipeline import Pipeline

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


@router.get("/health")
@router.get("/ping")
@router.post("/ping")
async def health(request: Request) -> Response:
    """200 while some model can be served."""
    return Response(status_code=200 if Pipeline.of(request).fleet.healthy else 503)


@router.get("/version")
async def version() -> Response:
    return json_response({"version": __version__})


@router.get("/load")
async def load(request: Request) -> Response:
    return json_response({"server_load": Pipeline.of(request).in_progress})


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    models = [
        {
            "id": name,
            "object": "model",
            "created": _STARTED,
            "owned_by": "tercet",
            "root": card.root,
            "parent": None,
            "max_model_len": card.context_len,
            "permission": [{"id": f"modelperm-{secrets.token_hex(8)}", **_PERMISSION}],
        }
        for name, card in Pipeline.of(request).fleet.cards().items()
    ]
    return json_response({"object": "list", "data": models})
