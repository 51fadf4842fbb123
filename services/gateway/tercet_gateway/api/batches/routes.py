"""`/v1/files` and `/v1/batches`"""

import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import orjson
from fastapi import APIRouter, Form, Query, Request, Response
from fastapi.responses import StreamingResponse

from tercet.runtime.errors import InvalidRequest, NotFound, quoted
from tercet_gateway.api.batches import files, runner
from tercet_gateway.api.batches.request import BatchRequest, FileRequest
from tercet_gateway.api.lists import list_body
from tercet_gateway.protocol.schema import Json
from tercet_gateway.storage import ids
from tercet_gateway.storage.store import Key, Record, Store, Write
from tercet_gateway.web.auth import get_pipeline
from tercet_gateway.web.form_route import MULTIPART, FormRoute
from tercet_gateway.web.json_route import JsonRoute
from tercet_gateway.web.responses import json_response

router, upload_router = APIRouter(route_class=JsonRoute), APIRouter(route_class=FormRoute)
_WINDOW_S, _PREFIX, _PAGE = 24 * 3600, "batch_", 100
_STAGES = "in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled"


def _store(http: Request) -> tuple[Store, str]:
    """And the caller's name in it."""
    pipeline = get_pipeline(http)
    return pipeline.gateway.store, pipeline.admission.tenant.owner


@upload_router.post("/v1/files")
async def upload_file(body: Annotated[FileRequest, Form(media_type=MULTIPART)], http: Request) -> Response:
    return json_response(await files.upload(*_store(http), body))


@router.get("/v1/files")
async def list_files(
    http: Request,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Response:
    def shown(record: Record) -> Json | None:
        file = orjson.loads(record.fields["file"]) if record.fields else None
        return file if file and purpose in (None, file["purpose"]) else None

    return await _list(http, files.KIND, files.PREFIX, after, limit, shown, newest_first=order == "desc")


@router.get("/v1/files/{file_id}")
async def retrieve_file(file_id: str, http: Request) -> Response:
    return json_response(await files.find(*_store(http), file_id))


@router.get("/v1/files/{file_id}/content")
async def download_file(file_id: str, http: Request) -> Response:
    store, owner = _store(http)
    size, read = (await files.find(store, owner, file_id))["bytes"], partial(store.read, files.key_of(file_id), owner)
    headers = {"content-length": str(size), "x-content-type-options": "nosniff"}  # so a client sees if it is cut off
    return StreamingResponse(files.content(read), headers=headers, media_type="application/octet-stream")


@router.delete("/v1/files/{file_id}")
async def delete_file(file_id: str, http: Request) -> Response:
    store, owner = _store(http)
    await files.find(store, owner, file_id)
    await store.delete(files.key_of(file_id), owner)
    return json_response({"id": file_id, "object": "file", "deleted": True})


@router.post("/v1/batches")
async def create_batch(body: BatchRequest, http: Request) -> Response:
    (store, owner), key, now = _store(http), Key(runner.KIND, ids.new_name()), int(time.time())
    if (await files.find(store, owner, body.input_file_id, "input_file_id"))["purpose"] != "batch":
        raise InvalidRequest("input_file_id must name a file whose purpose is batch.", param="input_file_id")
    batch = {
        "id": _PREFIX + key.name,
        "object": "batch",
        **body.model_dump(exclude={"output_expires_after"}),
        "status": "validating",
        "created_at": now,
        "expires_at": now + _WINDOW_S,
        **dict.fromkeys(("errors", "output_file_id", "error_file_id", *(f"{stage}_at" for stage in _STAGES))),
        "request_counts": dict.fromkeys(("total", "completed", "failed"), 0),
    }
    output_ttl_s = files.ttl_of(store, body.output_expires_after.seconds if body.output_expires_after else None)
    fields = {"batch": orjson.dumps(batch), "output_ttl": b"%f" % output_ttl_s}
    fields["key"] = get_pipeline(http).admission.tenant.key_fingerprint.encode()
    jobs = get_pipeline(http).gateway.jobs
    await jobs.create(Write(key, fields, owner=owner, starts="", keeps=[files.key_of(body.input_file_id)]))
    jobs.look_now()
    return json_response(batch)


@router.get("/v1/batches")
async def list_batches(
    http: Request, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Response:
    return await _list(http, runner.KIND, _PREFIX, after, limit, _batch_in, newest_first=True)


@router.get("/v1/batches/{batch_id}")
async def retrieve_batch(batch_id: str, http: Request) -> Response:
    store, owner = _store(http)
    if (record := await store.read(Key(runner.KIND, ids.name_in(batch_id, _PREFIX)), owner, "batch")) is None:
        raise NotFound(f"There is no batch with the id {quoted(batch_id)}.")
    return json_response(_batch_in(record))


@router.post("/v1/batches/{batch_id}/cancel")
async def cancel_batch(batch_id: str, http: Request) -> Response:
    """Its results so far are kept. A batch that has ended stays as it is."""
    store, owner = _store(http)
    await store.cancel(Key(runner.KIND, ids.name_in(batch_id, _PREFIX)), owner)
    return await retrieve_batch(batch_id, http)


def _batch_in(record: Record) -> Json:
    batch: Json = orjson.loads(record.fields["batch"])
    return batch | {"status": "cancelling"} if record.is_running and record.is_cancelled else batch


async def _list(
    http: Request,
    kind: str,
    prefix: str,
    after: str | None,
    limit: int,
    shown: Callable[[Record], Json | None],
    *,
    newest_first: bool,
) -> Response:
    """A record's description is in the field that has its kind's name."""
    (store, owner), found, last = _store(http), list[Json](), ids.name_in(after or "", prefix)
    if after and not last:
        raise InvalidRequest(f"after is not the id of a {kind}.", param="after")
    while len(found) <= limit:
        names = await store.page(kind, owner, last, _PAGE, newest_first=newest_first)
        records = [await store.read(Key(kind, name), owner, kind) for name in names]
        found += filter(None, map(shown, filter(None, records)))
        if len(names) < _PAGE:
            break
        last = names[-1]
    return json_response(list_body(found, limit))
