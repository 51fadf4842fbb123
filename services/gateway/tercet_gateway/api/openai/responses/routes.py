"""`/v1/responses`, and the routes of stored responses"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from tercet.runtime.errors import InvalidRequest, NotFound, PromptTooLong, quoted
from tercet_gateway.api.lists import list_body
from tercet_gateway.api.openai.responses import background, journal, truncation
from tercet_gateway.api.openai.responses.request import ResponsesRequest
from tercet_gateway.api.openai.responses.stored import KIND, Responses, Stored, items_of
from tercet_gateway.api.openai.responses.writer import ResponseWriter, refusal_stream
from tercet_gateway.protocol.error_bodies import ErrorInfo
from tercet_gateway.serving.offload import offload
from tercet_gateway.storage.store import Key
from tercet_gateway.web import headers
from tercet_gateway.web.auth import get_pipeline
from tercet_gateway.web.body_stream import get_body_stream
from tercet_gateway.web.json_route import JsonRoute
from tercet_gateway.web.responses import KEEP_ALIVE, EventStreamResponse, json_response

router = APIRouter(route_class=JsonRoute)


def _responses(http: Request) -> Responses:
    pipeline = get_pipeline(http)
    return Responses(pipeline.gateway.store, pipeline.admission.tenant.owner)


def _events(responses: Responses, key: Key, after: int = -1) -> Response:
    return _numbered(journal.follow(responses.store, key, responses.owner, after), after + 1)


def _numbered(events: AsyncIterator[tuple[bytes, bool]], number: int = 0) -> Response:
    """For events that no writer counts. `number` is the first's."""

    async def counted() -> AsyncIterator[tuple[bytes, bool]]:
        nonlocal number
        async for data, is_last in events:
            yield data, is_last
            number += data.count(b"\n\n")

    return EventStreamResponse(counted(), lambda error: journal.error_event(error, number), lambda: KEEP_ALIVE)


async def _stop(responses: Responses, found: Stored) -> None:
    """And waits for its end to be stored, which takes a takeover if its gateway is gone."""
    if found.record.is_running:
        await responses.store.cancel(found.key, responses.owner)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(responses.store.settings.takeover_timeout + 2):
                async for _ in journal.follow(responses.store, found.key, responses.owner, 1 << 62):
                    pass


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, http: Request) -> Response:
    pipeline, responses, overrides = get_pipeline(http), _responses(http), headers.overrides(http)
    body = (turn := await responses.resolve(body)).body
    request = await offload(body.to_request, overrides)
    if body.store:  # what the caller chose still ends the id
        chosen = overrides.request_id or body.request_id
        request = replace(request, id="_".join(filter(None, ("resp", turn.name, chosen))))
    await pipeline.version.for_request(request, turn.earlier_model)
    if body.truncation == "auto":
        await pipeline.admission.precheck(pipeline.catalog.model(body.model).served_name)
        request = await truncation.fit(pipeline.planner, request)
    if body.background:
        response = await background.start(pipeline, turn, request)
        return _events(responses, Key(KIND, turn.name)) if body.stream else json_response(response)
    try:
        planned = await pipeline.plan(request)
    except PromptTooLong as error:
        if not body.stream:
            raise
        # OpenAI tells of it within the stream, and only then does Codex compact its history.
        return _numbered(refusal_stream(body, request.id, ErrorInfo.of(error)))
    writer = ResponseWriter(body, await pipeline.generate(planned), turn.name)
    writer.save = partial(responses.save, turn) if body.store else None
    return (
        EventStreamResponse(writer.stream(get_body_stream(http).post), writer.failure, writer.ping)
        if body.stream
        else json_response(await writer.body())
    )


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(body: ResponsesRequest, http: Request) -> Response:
    pipeline, body = get_pipeline(http), (turn := await _responses(http).resolve(body)).body
    planner, request = pipeline.planner, await offload(body.to_request, headers.overrides(http))
    await pipeline.version.for_request(request, turn.earlier_model)
    if body.truncation == "auto":
        request = await truncation.fit(planner, request)
    return json_response({"object": "response.input_tokens", "input_tokens": await planner.count_tokens(request)})


@router.post("/v1/responses/{response_id:path}/cancel")
async def cancel_response(response_id: str, http: Request) -> Response:
    """A background response that has ended stays as it is."""
    if not (found := await (responses := _responses(http)).find(response_id)).response["background"]:
        raise InvalidRequest("Only a background response can be cancelled.")
    await _stop(responses, found)
    return json_response((await responses.find(response_id)).response)


@router.get("/v1/responses/{response_id:path}/input_items")
async def list_input_items(
    response_id: str,
    http: Request,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """Those of its earlier turns too."""
    await (responses := _responses(http)).find(response_id)
    *earlier, own = await responses.history(response_id)
    unique = {item["id"]: item for item in (*items_of(earlier), *own.input)}  # or a client could page for ever
    order_of_ids = list(unique)[:: 1 if order == "asc" else -1]
    if after and after not in unique:
        raise NotFound(f"The response has no input item with the id {quoted(after)}.", param="after")
    rest = order_of_ids[order_of_ids.index(after) + 1 if after else 0 :]
    return json_response(list_body([unique[item_id] for item_id in rest[: limit + 1]], limit))


@router.get("/v1/responses/{response_id:path}")
async def retrieve_response(
    response_id: str, http: Request, stream: bool = False, starting_after: Annotated[int, Query(ge=-1)] = -1
) -> Response:
    """With `stream`, a background response's events, from any of them on."""
    found = await (responses := _responses(http)).find(response_id)
    if stream and not found.response["background"]:
        raise InvalidRequest("Only a background response can be streamed again.", param="stream")
    return _events(responses, found.key, starting_after) if stream else json_response(found.response)


@router.delete("/v1/responses/{response_id:path}")
async def delete_response(response_id: str, http: Request) -> Response:
    """One that is running is stopped first, so that its tokens are charged."""
    found = await (responses := _responses(http)).find(response_id)
    await _stop(responses, found)
    await responses.store.delete(found.key, responses.owner)
    return json_response({"id": response_id, "object": "response", "deleted": True})
