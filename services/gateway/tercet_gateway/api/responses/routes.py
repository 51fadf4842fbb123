"""`POST /v1/responses` and `/v1/responses/input_tokens`"""

from functools import partial

from fastapi import APIRouter, Request, Response

from tercet_gateway.api.responses import truncation
from tercet_gateway.api.responses.request import ResponsesRequest
from tercet_gateway.api.responses.writer import ResponseWriter
from tercet_gateway.api.tokenize import count_prompt
from tercet_gateway.offload import offload
from tercet_gateway.pipeline import Pipeline
from tercet_gateway.web.body import JsonRoute
from tercet_gateway.web.errors import json_response
from tercet_gateway.web.reply import Reply

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, http: Request) -> Response:
    amend = truncation.fit if body.truncation == "auto" else None
    return Reply(await offload(body.to_request, http), partial(ResponseWriter, body), amend)


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(body: ResponsesRequest, http: Request) -> Response:
    pipeline, request = Pipeline.of(http), await offload(body.to_request, http)
    if body.truncation == "auto":
        request = await truncation.fit(pipeline, request)
    count = await count_prompt(pipeline, request)
    return json_response({"object": "response.input_tokens", "input_tokens": count})
