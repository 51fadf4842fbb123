"""`POST /v1/responses` and `/v1/responses/input_tokens`"""

from functools import partial

from fastapi import APIRouter, Request, Response

from tercet_gateway.api.responses import truncation
from tercet_gateway.api.responses.request import ResponsesRequest
from tercet_gateway.api.responses.writer import ResponseWriter
from tercet_gateway.api.tokenize import count_prompt
from tercet_gateway.pipeline import Pipeline
from tercet_gateway.request import GenerationRequest
from tercet_gateway.web.body import JsonRoute
from tercet_gateway.web.errors import json_response
from tercet_gateway.web.reply import Reply

router = APIRouter(route_class=JsonRoute)


async def _request(body: ResponsesRequest, http: Request) -> GenerationRequest:
    request = body.to_request(http)
    return await truncation.fit(Pipeline.of(http), request) if body.truncation == "auto" else request


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, http: Request) -> Response:
    return Reply(await _request(body, http), partial(ResponseWriter, body))


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(body: ResponsesRequest, http: Request) -> Response:
    count = await count_prompt(Pipeline.of(http), await _request(body, http))
    return json_response({"object": "response.input_tokens", "input_tokens": count})
