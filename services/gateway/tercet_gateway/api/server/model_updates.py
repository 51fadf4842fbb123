"""Changing the models of a running `tercet serve`. Its supervisor does the work."""

import logging
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field
from starlette.exceptions import HTTPException

from tercet_gateway.fleet.spec import CheckedWeights, Name
from tercet_gateway.protocol.schema import Json, RequestModel
from tercet_gateway.web.auth import get_pipeline, require_admin
from tercet_gateway.web.json_route import JsonRoute
from tercet_gateway.web.responses import json_response

_log = logging.getLogger(__name__)
router = APIRouter(route_class=JsonRoute)


class _Change(RequestModel):
    model_config = ConfigDict(extra="forbid")


class AddModelRequest(_Change):
    model: Annotated[Name, Field(description="A Hugging Face name, or a path on the server")]
    name: Annotated[Name | None, Field(description="By default the model's. NAME@VERSION is a version of NAME")] = None
    replace: Annotated[bool, Field(description="Once it is ready, it takes the place of NAME's versions")] = False
    flags: Annotated[Json, Field(description="Of render and worker, as in --per-model")] = {}


class RemoveModelRequest(_Change):
    name: Name
    version: Annotated[Name | None, Field(description="Remove only this one of the name's versions")] = None
    all_versions: Annotated[bool, Field(description="Needed to remove a name that has several")] = False


class SetWeightsRequest(_Change):
    name: Name
    weights: Annotated[CheckedWeights, Field(description="By version. One that is left out gets 0")]


@router.post("/v1/fleet/add_model")
async def add_model(body: AddModelRequest, http: Request) -> Response:
    """It answers once the model is ready. What it replaces drains after that."""
    return await _change(http, "add", body.name or body.model, body.model_dump())


@router.post("/v1/fleet/remove_model")
async def remove_model(body: RemoveModelRequest, http: Request) -> Response:
    """It answers once the model's last request has ended, and its processes have stopped."""
    return await _change(http, "remove", body.version or body.name, body.model_dump())


@router.post("/v1/fleet/set_weights")
async def set_weights(body: SetWeightsRequest, http: Request) -> Response:
    return await _change(http, "set_weights", body.name, body.model_dump())


async def _change(http: Request, action: str, subject: str, arguments: dict[str, Any]) -> Response:
    if (supervisor := require_admin(http, "change the models").supervisor) is None:
        raise HTTPException(404, "This route needs `tercet serve --allow-model-updates`; a gateway has --fleet-file.")
    tenant = get_pipeline(http).admission.tenant
    caller = f"Key {tenant.key_name} of tenant {tenant.name}" if tenant.key_name else "A caller with no key"
    _log.info("%s asks for a change of the models: %s %s", caller, action, subject)
    return json_response(await supervisor.change(action, **arguments))
