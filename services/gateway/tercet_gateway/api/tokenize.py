"""`/tokenize`, `/detokenize` and `/tokenizer_info`"""

from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import REASONING_ENDED, Prompt, PromptLimits
from tercet_gateway import sampling
from tercet_gateway.api.chat import TemplateFields
from tercet_gateway.api.chat_messages import Messages, to_conversation
from tercet_gateway.fleet.fleet import ANY_TASK
from tercet_gateway.fleet.model import Model
from tercet_gateway.inputs import Inputs, shown_ids
from tercet_gateway.offload import offload
from tercet_gateway.pipeline import Pipeline
from tercet_gateway.request import GenerationRequest, Source
from tercet_gateway.schema import INT32, Fields, Json, TokenIds
from tercet_gateway.web.body import JsonRoute
from tercet_gateway.web.errors import json_response

router = APIRouter(route_class=JsonRoute)
info_router = APIRouter()


class TokenizeRequest(TemplateFields):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None  # true for a prompt, and false for messages
    return_token_strs: bool = False
    mm_processor_kwargs: dict[str, Any] = {}


class DetokenizeRequest(Fields):
    model: str | None = None
    tokens: TokenIds


def _most_tokens(pipeline: Pipeline, model: Model) -> int:
    return min(pipeline.settings.max_tokenize_tokens or max(2 * model.context_len, 131072), INT32[1])


async def _encode(pipeline: Pipeline, model: Model, source: Source, image_options: Json, **rest: Any) -> Prompt:
    """Unlike a prompt that is to be answered, it may be longer than the context."""
    limits = PromptLimits(context_len=_most_tokens(pipeline, model), only_tokenizing=True)
    call = await offload(
        Inputs(model).request,
        [source],
        image_options_json=orjson.dumps(image_options),
        limits=limits,
        reasoning=REASONING_ENDED,
        **rest,
    )
    [prompt] = (await pipeline.fleet.encode(model, call)).prompts
    return prompt


async def count_prompt(pipeline: Pipeline, request: GenerationRequest) -> int:
    [source], fields = request.prompts, request.fields
    model = pipeline.fleet.model(fields.model, needs_worker=False)
    count = len((await _encode(pipeline, model, source, fields.mm_processor_kwargs, chat=request.chat)).token_ids)
    return min(count, sampling.prompt_limits(request, model).keep_tokens or count)


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, http: Request) -> Response:
    source = await offload(to_conversation, body.messages) if body.messages else body.prompt
    if source is None or (body.messages and body.prompt is not None):
        raise InvalidRequest("Give either prompt or messages.", param="prompt")
    pipeline = Pipeline.of(http)
    model = pipeline.fleet.model(body.model, tasks=ANY_TASK, needs_worker=False)
    prompt = await _encode(
        pipeline,
        model,
        source,
        body.mm_processor_kwargs,
        chat=body.chat_options(body.offered(), [body.messages] if body.messages else []),
        add_special_tokens=not body.messages if body.add_special_tokens is None else body.add_special_tokens,
        return_pieces=body.return_token_strs,
    )
    tokens, pieces = shown_ids(prompt, model), prompt.pieces[:] if body.return_token_strs else None
    return json_response(
        {"count": len(tokens), "max_model_len": model.context_len, "tokens": tokens, "token_strs": pieces}
    )


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, http: Request) -> Response:
    pipeline = Pipeline.of(http)
    model = pipeline.fleet.model(body.model, tasks=ANY_TASK, needs_worker=False)
    if len(body.tokens) > (most := _most_tokens(pipeline, model)):
        raise InvalidRequest(f"tokens has more than {most} ids (--max-tokenize-tokens).", param="tokens")
    sampling.check_token_ids(body.tokens, model, "tokens", "tokens")
    return json_response({"prompt": model.vocabulary.decode(body.tokens)})


@info_router.get("/tokenizer_info")
async def tokenizer_info(http: Request, model: str | None = None) -> Response:
    fleet = Pipeline.of(http).fleet
    info = await fleet.ask_render(
        fleet.model(model, tasks=ANY_TASK, needs_worker=False), lambda link: link.tokenizer_info()
    )
    return Response(info.info_json, media_type="application/json")
