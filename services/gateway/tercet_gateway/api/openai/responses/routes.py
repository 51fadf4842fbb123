"""`POST /v1/responses` and `/v1/responses/input_tokens`"""

from fastapi import APIRouter, Request, Response

from tercet_gateway.api.openai.responses import truncation
from tercet_gateway.api.openai.responses.request import ResponsesRequest
from tercet_gateway.api.openai.responses.writer import ResponseWriter
from tercet_gateway.serving.offload import offload
from tercet_gateway.web import headers
from tercet_gateway.web.auth import get_pipeline
from tercet_gateway.web.json_route import JsonRoute
from tercet_gateway.web.responses import EventStreamResponse, json_response

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, http: Request) -> Response:
    pipeline, request = get_pipeline(http), await offload(body.to_request, headers.overrides(http))
    if body.truncation == "auto":
        await pipeline.admission.precheck(pipeline.fleet.model(body.model).served_name)
        request = await truncation.fit(pipeline.planner, request)
    planned = await pipeline.plan(request)
    writer = ResponseWriter(body, await pipeline.generate(planned))
    return EventStreamResponse(writer.stream()) if body.stream else json_response(await writer.body())


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(body: ResponsesRequest, http: Request) -> Response:
    planner, request = get_pipeline(http).planner, await offload(body.to_request, headers.overrides(http))
    if body.truncation == "auto":
        request = await truncation.fit(planner, request)
    return json_response({"object": "response.input_tokens", "input_tokens": await planner.count_tokens(request)})
