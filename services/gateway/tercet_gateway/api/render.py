"""The render routes: a chat or completion request as the generate request that would answer it."""

from dataclasses import replace

import orjson
from fastapi import APIRouter, Request, Response

from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import REASONING_ENDED
from tercet_gateway.api.chat import ChatRequest
from tercet_gateway.api.completions import CompletionRequest
from tercet_gateway.offload import offload
from tercet_gateway.pipeline import Pipeline
from tercet_gateway.planning import Plan
from tercet_gateway.reply_size import MAX_REPEATED
from tercet_gateway.request import GenerationRequest
from tercet_gateway.schema import Json
from tercet_gateway.web.body import JsonRoute
from tercet_gateway.web.errors import json_response

router = APIRouter(route_class=JsonRoute)

_AS_GIVEN = {
    *("n", "seed", "stop_token_ids", "include_stop_str_in_output", "ignore_eos", "logit_bias"),
    *("allowed_token_ids", "bad_words", "spaces_between_special_tokens", "logprob_token_ids", "stream_interval"),
}
_PLAIN_DEFAULTS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}


@router.post("/v1/chat/completions/render")
async def render_chat_completion(body: ChatRequest, http: Request) -> Response:
    request = await offload(body.to_request, http)
    plan = await Pipeline.of(http).plan(request)
    if plan.encoded.tiles:
        raise InvalidRequest("Generate takes no images, so they cannot be rendered for it.", param="messages")
    context = body.model_dump(
        include={"tools", "tool_choice", "parallel_tool_calls", "include_reasoning", "chat_template_kwargs"}
    )
    context["history_tool_call_cnt"] = sum(len(message.get("tool_calls") or ()) for message in body.messages)
    kwargs = {"chat_template_kwargs": body.chat_template_kwargs} if plan.model.description.reasoning_parser else None
    return json_response(
        _generate_request(request, plan, 0) | {"parse_context": context, "reasoning_parser_kwargs": kwargs}
    )


@router.post("/v1/completions/render")
async def render_completion(body: CompletionRequest, http: Request) -> Response:
    request = await offload(body.to_request, http)
    plan = await Pipeline.of(http).plan(request)
    if len(plan.prompts) == 1:
        return json_response([_generate_request(request, plan, 0)])
    params = await offload(_sampling_params, request, plan, 0)
    if (repeated := len(orjson.dumps(params)) * (len(plan.prompts) - 1)) > MAX_REPEATED:
        raise InvalidRequest(f"The prompts would repeat {repeated} bytes of options; the most is {MAX_REPEATED}.")

    def encoded(number: int) -> orjson.Fragment:
        own = _generate_request(replace(request, id=f"{request.id}-{number}"), plan, number)
        return orjson.Fragment(orjson.dumps(own))

    return json_response(await offload(lambda: [encoded(number) for number in range(len(plan.prompts))]))


def _generate_request(request: GenerationRequest, plan: Plan, number: int) -> Json:
    fields, prompt = request.fields, plan.prompts[number]
    return {
        "request_id": request.id,
        "model": plan.model.name,
        "token_ids": prompt.token_ids[:],
        "token_offsets": (
            fields.return_token_offsets and list(zip(prompt.offsets[::2], prompt.offsets[1::2], strict=True))
        )
        or None,
        "features": None,
        "sampling_params": _sampling_params(request, plan, number),
        "stream": fields.stream,
        "stream_options": fields.stream_options.model_dump() if fields.stream_options else None,
        "cache_salt": fields.cache_salt,
        "priority": request.priority,
        "return_token_ids": fields.return_token_ids,
        "reasoning_ended": prompt.reasoning == REASONING_ENDED if plan.model.description.reasoning_parser else None,
    }


def _sampling_params(request: GenerationRequest, plan: Plan, number: int) -> Json:
    """With the model's defaults filled in, since generate applies none."""
    used = plan.sequence(number * plan.n).sampling
    params = request.fields.model_dump(include=_AS_GIVEN, exclude_defaults=True) | {"max_tokens": used.max_tokens}
    resolved = {name: getattr(used, name) for name in _PLAIN_DEFAULTS} | {"top_p": used.top_p or 1.0}
    params |= {name: value for name, value in resolved.items() if value != _PLAIN_DEFAULTS[name]}
    optional = {
        "stop": list(plan.rules.stop) or None,
        "min_tokens": used.min_tokens or None,
        "skip_special_tokens": None if plan.rules.skip_special_tokens else False,
        "logprobs": request.logprobs and request.logprobs.value,
        "prompt_logprobs": request.prompt_logprobs and request.prompt_logprobs.value,
        "thinking_token_budget": request.thinking_token_budget,
        "structured_outputs": request.structured
        and request.structured[1].model_dump(by_alias=True, exclude_defaults=True),
    }
    return params | {name: value for name, value in optional.items() if value is not None}
