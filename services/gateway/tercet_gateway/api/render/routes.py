"""`/tokenize`, `/detokenize`, `/tokenizer_info`, the render and derender routes, and `/inference/v1/generate`"""

from fastapi import APIRouter, Request, Response

from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import GetTokenizerInfoRequest
from tercet_gateway.api.openai.chat import ChatRequest
from tercet_gateway.api.openai.chunks import ChunkWriter
from tercet_gateway.api.openai.completions import CompletionRequest
from tercet_gateway.api.render.derender import DerenderChatRequest, DerenderCompletionRequest
from tercet_gateway.api.render.generate import GenerateFormat, GenerateRequest
from tercet_gateway.api.render.render import render_chat, render_completions
from tercet_gateway.api.render.tokenize import DetokenizeRequest, TokenizeRequest
from tercet_gateway.catalog.catalog import ANY_TASK
from tercet_gateway.fleet.render_link import RENDER_TIMEOUT_S
from tercet_gateway.serving import sampling
from tercet_gateway.serving.offload import offload
from tercet_gateway.web import headers
from tercet_gateway.web.auth import get_pipeline
from tercet_gateway.web.body_stream import get_body_stream
from tercet_gateway.web.json_route import JsonRoute
from tercet_gateway.web.responses import EventStreamResponse, json_response

router = APIRouter(route_class=JsonRoute)
info_router = APIRouter()


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, http: Request) -> Response:
    pipeline, source = get_pipeline(http), await offload(body.source)
    model = pipeline.catalog.model(body.model, tasks=ANY_TASK, needs_worker=False)
    prompt = await pipeline.planner.tokenize(
        model,
        source,
        body.mm_processor_kwargs,
        chat=body.chat_options(),
        add_special_tokens=not body.messages if body.add_special_tokens is None else body.add_special_tokens,
        return_pieces=body.return_token_strs,
    )
    tokens, pieces = prompt.token_ids[:], prompt.pieces[:] if body.return_token_strs else None
    return json_response(
        {"count": len(tokens), "max_model_len": model.context_len, "tokens": tokens, "token_strs": pieces}
    )


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, http: Request) -> Response:
    pipeline = get_pipeline(http)
    model = pipeline.catalog.model(body.model, tasks=ANY_TASK, needs_worker=False)
    if len(body.tokens) > (most := pipeline.planner.max_tokenize_tokens(model)):
        raise InvalidRequest(f"tokens has more than {most} ids (--max-tokenize-tokens).", param="tokens")
    sampling.check_token_ids(body.tokens, model, "tokens", "tokens")
    return json_response({"prompt": model.vocabulary.decode(body.tokens)})


@info_router.get("/tokenizer_info")
async def tokenizer_info(http: Request, model: str | None = None) -> Response:
    pipeline, request = get_pipeline(http), GetTokenizerInfoRequest()
    served = pipeline.catalog.model(model, tasks=ANY_TASK, needs_worker=False)
    info = await pipeline.fleet.ask_render(
        served, lambda link: link.stub.GetTokenizerInfo(request, timeout=RENDER_TIMEOUT_S)
    )
    return Response(info.info_json, media_type="application/json")


@router.post("/v1/chat/completions/render")
async def render_chat_completion(body: ChatRequest, http: Request) -> Response:
    request = await offload(body.to_request, headers.overrides(http))
    return json_response(render_chat(body, await get_pipeline(http).planner.render(request)))


@router.post("/v1/completions/render")
async def render_completion(body: CompletionRequest, http: Request) -> Response:
    request = await offload(body.to_request, headers.overrides(http))
    return json_response(await offload(render_completions, await get_pipeline(http).planner.render(request)))


@router.post("/inference/v1/generate")
async def generate(body: GenerateRequest, http: Request) -> Response:
    pipeline, params = get_pipeline(http), body.sampling_params
    request = await offload(body.to_request, headers.overrides(http), pipeline.catalog.model(params.model))
    planned = await pipeline.plan(request)
    writer = ChunkWriter(GenerateFormat, await pipeline.generate(planned), pipeline.settings)
    return (
        EventStreamResponse(writer.stream(get_body_stream(http).post), writer.failure)
        if params.stream
        else json_response(await writer.body())
    )


@router.post("/v1/chat/completions/derender")
async def derender_chat_completion(body: DerenderChatRequest, http: Request) -> Response:
    return json_response(await body.derender(get_pipeline(http), headers.overrides(http)))


@router.post("/v1/completions/derender")
async def derender_completion(body: DerenderCompletionRequest, http: Request) -> Response:
    return json_response(await body.derender(get_pipeline(http), headers.overrides(http)))
