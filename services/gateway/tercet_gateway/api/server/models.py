"""`/v1/models`. A card has the fields of OpenAI, vLLM and Anthropic at once."""

import secrets
import time
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tercet.runtime.errors import NotFound, quoted
from tercet.v1.model_pb2 import ModelCard
from tercet.v1.worker_pb2 import Adapter
from tercet_gateway.catalog.catalog import ANY_TASK
from tercet_gateway.fleet.model import task_name
from tercet_gateway.protocol.schema import Json
from tercet_gateway.serving.pipeline import Pipeline
from tercet_gateway.web.auth import get_pipeline
from tercet_gateway.web.responses import json_response

router = APIRouter()

_STARTED = int(time.time())
_STARTED_AT = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_STARTED))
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


@router.get("/v1/models")
async def list_models(
    request: Request,
    limit: Annotated[int | None, Query(ge=1)] = None,
    after_id: str | None = None,
    before_id: str | None = None,
) -> Response:
    """All of them, unless Anthropic's parameters ask for a page."""
    cards = _cards(get_pipeline(request))
    for cursor in (after_id, before_id):
        if cursor and cursor not in cards:
            raise NotFound(f"No model named {quoted(cursor)} is served.")
    names = list(cards)
    names = names[names.index(after_id) + 1 if after_id else 0 : names.index(before_id) if before_id else None]
    page = names[-limit:] if before_id and limit else names[:limit]
    typesafe = [{"name": name, "description": cards[name]["root"], "release_date": _STARTED_AT[:10]} for name in page]
    return json_response(
        {
            "object": "list",
            "data": [cards[name] for name in page],
            "models": typesafe,
            "has_more": len(page) < len(names),
            "first_id": page[0] if page else None,
            "last_id": page[-1] if page else None,
        }
    )


@router.get("/v1/models/{model:path}")
async def retrieve_model(request: Request, model: str) -> Response:
    pipeline = get_pipeline(request)
    if model not in (cards := _cards(pipeline)):
        pipeline.catalog.model(model, ANY_TASK, needs_worker=False)  # it tells one that is loading from an unknown one
        raise NotFound(f"No model named {quoted(model)} is served.", param="model")
    return json_response(cards[model])


def _cards(pipeline: Pipeline) -> dict[str, Json]:
    """Of those that the caller may use."""
    fleet, catalog, cards = pipeline.fleet, pipeline.catalog, {}
    served = fleet.cards()
    for name, card in catalog.cards().items():
        cards[name] = _card(name, card.root, None, card) | _state(pipeline, catalog.leading_version(name))
        if len(weights := fleet.spec.weights.get(name, {})) > 1:
            cards[name]["weights"] = weights
    for name, (base, adapter) in catalog.adapters().items():
        cards[name] = _card(name, adapter.path, base, served[base]) | _state(pipeline, base, adapter)
    return cards


def _state(pipeline: Pipeline, served_name: str, adapter: Adapter | None = None) -> Json:
    fleet = pipeline.fleet
    return {
        "ready": pipeline.gateway.is_open and fleet.healthy(served_name),
        "version": fleet.version(served_name, adapter.digest if adapter else ""),
        "media": [] if adapter and adapter.text_only else fleet.media_kinds(served_name),
    }


def _card(name: str, root: str, parent: str | None, base: ModelCard) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "tercet",
        "root": root,
        "parent": parent,
        "max_model_len": None if parent else base.context_len,
        "task": task_name(base.task),
        "permission": [{"id": f"modelperm-{secrets.token_hex(8)}", **_PERMISSION}],
        "type": "model",
        "display_name": name,
        "created_at": _STARTED_AT,
        "lifecycle": "active",
        "max_input_tokens": base.context_len,
    }
