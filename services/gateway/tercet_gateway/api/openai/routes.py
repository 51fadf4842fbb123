"""`POST /v1/chat/completions`, its batch, and `/v1/completions`"""

from fastapi import APIRouter, Request, Response

from tercet_gateway.api.openai.chat import BatchChatRequest, ChatRequest
from tercet_gateway.api.openai.chat_writer import BatchChatFormat, ChatFormat
from tercet_gateway.api.openai.chunks import ChoiceFormat, ChunkWriter
from tercet_gateway.api.openai.completions import CompletionRequest
from tercet_gateway.api.openai.completions_writer import CompletionFormat
from tercet_gateway.serving.offload import offload
from tercet_gateway.web import headers
from tercet_gateway.web.auth import get_pipeline
from tercet_gateway.web.body_stream import get_body_stream
from tercet_gateway.web.json_route import JsonRoute
from tercet_gateway.web.responses import EventStreamResponse, json_response

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest, http: Request) -> Response:
    return await _complete(body, ChatFormat, http)


@router.post("/v1/completions")
async def create_completion(body: CompletionRequest, http: Request) -> Response:
    return await _complete(body, CompletionFormat, http)


async def _complete(body: ChatRequest | CompletionRequest, form: type[ChoiceFormat], http: Request) -> Response:
    pipeline = get_pipeline(http)
    request = await offload(body.to_request, headers.overrides(http))
    planned = await pipeline.plan(request)
    generation = await pipeline.generate(planned)
    writer = ChunkWriter(form, generation, pipeline.settings)
    if body.stream:
        return EventStreamResponse(writer.stream(get_body_stream(http).post), writer.failure)
    return json_response(await writer.body(), headers=headers.load_metrics(http, generation.worker_load))


@router.post("/v1/chat/completions/batch")
async def create_chat_completion_batch(body: BatchChatRequest, http: Request) -> Response:
    pipeline = get_pipeline(http)
    planned = await pipeline.plan(await offload(body.to_request, headers.overrides(http)))
    return json_response(await ChunkWriter(BatchChatFormat, await pipeline.generate(planned), pipeline.settings).body())
