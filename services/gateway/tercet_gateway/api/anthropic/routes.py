"""`POST /v1/messages` and `/v1/messages/count_tokens`"""

from fastapi import APIRouter, Request, Response

from tercet_gateway.api.anthropic.request import CountTokensRequest, MessagesRequest
from tercet_gateway.api.anthropic.writer import AnthropicWriter
from tercet_gateway.protocol.request import GenerationRequest
from tercet_gateway.serving.offload import offload
from tercet_gateway.web import headers
from tercet_gateway.web.auth import get_pipeline
from tercet_gateway.web.body_stream import get_body_stream
from tercet_gateway.web.json_route import JsonRoute
from tercet_gateway.web.responses import EventStreamResponse, json_response

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/messages")
async def create_message(body: MessagesRequest, http: Request) -> Response:
    pipeline = get_pipeline(http)
    planned = await pipeline.plan(await _translate(body, http))
    writer = AnthropicWriter(body, await pipeline.generate(planned))
    return (
        EventStreamResponse(writer.stream(get_body_stream(http).post), writer.failure, writer.ping)
        if body.stream
        else json_response(await writer.body())
    )


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountTokensRequest, http: Request) -> Response:
    request = await _translate(body, http)
    return json_response({"input_tokens": await get_pipeline(http).planner.count_tokens(request)})


async def _translate(body: CountTokensRequest, http: Request) -> GenerationRequest:
    """The translation depends on the model, whose version depends on the translated conversation."""
    pipeline, overrides = get_pipeline(http), headers.overrides(http)
    assumed = pipeline.catalog.model(body.model, needs_worker=False)
    await pipeline.version.for_request(request := await offload(body.to_request, overrides, assumed))
    if pipeline.catalog.version in (None, assumed.base_name):
        return request
    return await offload(body.to_request, overrides, pipeline.catalog.model(body.model, needs_worker=False))
