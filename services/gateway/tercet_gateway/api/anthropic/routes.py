"""`POST /v1/messages` and `/v1/messages/count_tokens`"""

from functools import partial

from fastapi import APIRouter, Request, Response

from tercet_gateway.api.anthropic.request import CountRequest, MessagesRequest
from tercet_gateway.api.anthropic.writer import AnthropicWriter
from tercet_gateway.api.tokenize import count_prompt
from tercet_gateway.offload import offload
from tercet_gateway.pipeline import Pipeline
from tercet_gateway.web.body import JsonRoute
from tercet_gateway.web.errors import json_response
from tercet_gateway.web.reply import Reply

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/messages")
async def create_message(body: MessagesRequest, http: Request) -> Response:
    model = Pipeline.of(http).fleet.model(body.model)
    return Reply(await offload(body.to_request, http, model), partial(AnthropicWriter, body.max_tokens))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountRequest, http: Request) -> Response:
    pipeline = Pipeline.of(http)
    request = await offload(body.to_request, http, pipeline.fleet.model(body.model, needs_worker=False))
    return json_response({"input_tokens": await count_prompt(pipeline, request)})
