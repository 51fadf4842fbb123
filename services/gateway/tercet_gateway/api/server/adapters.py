"""Loading and unloading LoRA adapters at run time. A worker records each change, and the others follow the record."""

import asyncio
import contextlib
from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field
from starlette.exceptions import HTTPException

from tercet.runtime.errors import AdapterRefused, NotFound, Unavailable, quoted
from tercet.v1.worker_pb2 import LoadAdapter, UpdateAdaptersRequest
from tercet_gateway.fleet.fleet import Fleet
from tercet_gateway.fleet.worker_stream import WorkerStream
from tercet_gateway.protocol.schema import RequestModel
from tercet_gateway.web.auth import require_admin
from tercet_gateway.web.json_route import JsonRoute

router = APIRouter(route_class=JsonRoute)


class UnloadRequest(RequestModel):
    lora_name: Annotated[str, Field(max_length=1024)]


class LoadRequest(UnloadRequest):
    lora_path: Annotated[str, Field(max_length=1024)]
    load_inplace: bool = False
    base_model: str | None = None  # needed only where several models take adapters at run time


@router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
async def load_lora_adapter(body: LoadRequest, http: Request) -> Response:
    fleet, name = require_admin(http, "change adapters").fleet, body.lora_name
    bases = _workers_by_model(fleet)
    if not (name and body.lora_path):
        raise AdapterRefused("lora_name and lora_path must not be empty.")
    if name in (cards := fleet.cards()) or name in fleet.spec.weights:
        raise AdapterRefused(f"{quoted(name)} is the name of a base model.")
    owners = list(fleet.adapter(name))
    requested = cards[body.base_model].names[0] if body.base_model in cards else body.base_model
    implied = owners or list(bases)
    base = requested or (implied[0] if len(implied) == 1 else None)
    groups = [{base}, *fleet.spec.weights.values()]  # each version of a model may have its own
    if base and not any(all(one in group for one in (base, *owners)) for group in groups):
        raise AdapterRefused(f"{quoted(name)} is loaded already, for {', '.join(owners)}.")
    if base not in bases:
        raise AdapterRefused(f"base_model must be one of those that take adapters at run time: {', '.join(bases)}.")
    load = LoadAdapter(name=name, path=body.lora_path, replace=body.load_inplace)
    await _update(bases[base], UpdateAdaptersRequest(load=load))
    return PlainTextResponse(f"Success: LoRA adapter {quoted(name, 256)} added successfully.")


@router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
async def unload_lora_adapter(body: UnloadRequest, http: Request) -> Response:
    fleet, name = require_admin(http, "change adapters").fleet, body.lora_name
    bases = _workers_by_model(fleet)
    if not name:
        raise AdapterRefused("lora_name must not be empty.")
    # One that no worker could read is in no list, and must still be removable from its manifest.
    removed = False
    for base in [owner for owner in fleet.adapter(name) if owner in bases] or bases:
        with contextlib.suppress(NotFound):
            await _update(bases[base], UpdateAdaptersRequest(unload=name))
            removed = True
    if not removed:
        raise NotFound(f"No adapter named {quoted(name)} was loaded at run time.")
    return PlainTextResponse(f"Success: LoRA adapter {quoted(name, 256)} removed successfully.")


def _workers_by_model(fleet: Fleet) -> dict[str, list[WorkerStream]]:
    if not (workers := fleet.workers()):
        raise Unavailable("No worker is ready.")
    bases: dict[str, list[WorkerStream]] = {}
    for worker in workers:
        if worker.info.updates_adapters:
            bases.setdefault(worker.info.model.names[0], []).append(worker)
    if not bases:
        raise HTTPException(404, "This route needs --allow-runtime-lora-updating.")
    return bases


async def _update(workers: list[WorkerStream], change: UpdateAdaptersRequest) -> None:
    """Once one has recorded the change it stands. Asking the others only spares the caller their next look."""
    await asyncio.shield(workers[0].update_adapters(change))  # a caller may give up on a slow download
    await asyncio.gather(
        *(other.update_adapters(UpdateAdaptersRequest()) for other in workers[1:]), return_exceptions=True
    )
