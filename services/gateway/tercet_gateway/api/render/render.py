"""A chat or completion request as the generate request that would answer it."""

import orjson

from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import REASONING_ENDED
from tercet_gateway.api.openai.chat import ChatRequest
from tercet_gateway.protocol.schema import Json
from tercet_gateway.serving.planning import Plan
from tercet_gateway.serving.reply_size import MAX_REPEATED

_AS_GIVEN = {
    *("n", "seed", "stop_token_ids", "include_stop_str_in_output", "ignore_eos", "logit_bias"),
    *("allowed_token_ids", "bad_words", "spaces_between_special_tokens", "logprob_token_ids", "stream_interval"),
}
_CALL_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls")
_PLAIN_DEFAULTS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}


def render_chat(body: ChatRequest, plan: Plan) -> Json:
    if plan.encoded.media:
        raise InvalidRequest(
            "Generate takes no images, video or audio, so they cannot be rendered for it.", param="messages"
        )
    context = body.model_dump(include={*_CALL_OPTIONS, "include_reasoning", "chat_template_kwargs"})
    context["history_tool_call_cnt"] = sum(len(message.get("tool_calls") or ()) for message in body.messages)
    kwargs = {"chat_template_kwargs": body.chat_template_kwargs} if plan.model.reasons else None
    rendered = _generate_request(plan, 0, plan.request.id)
    if plan.holds_calls:  # here too, so that they hold for a caller who passes on only the ids and these
        rendered["sampling_params"]["tool_calls"] = {name: context[name] for name in _CALL_OPTIONS}
    return rendered | {"parse_context": context, "reasoning_parser_kwargs": kwargs}


def render_completions(plan: Plan) -> list[orjson.Fragment]:
    """One for each prompt."""
    if (count := len(plan.prompts)) > 1:
        repeated = len(orjson.dumps(_sampling_params(plan, 0))) * (count - 1)
        if repeated > MAX_REPEATED:
            raise InvalidRequest(f"The prompts would repeat {repeated} bytes of options; the most is {MAX_REPEATED}.")
    ids = (f"{plan.request.id}-{number}" if count > 1 else plan.request.id for number in range(count))
    return [orjson.Fragment(orjson.dumps(_generate_request(plan, *numbered))) for numbered in enumerate(ids)]


def _generate_request(plan: Plan, number: int, request_id: str) -> Json:
    params, prompt = plan.request.params, plan.prompts[number]
    offsets = list(zip(prompt.offsets[::2], prompt.offsets[1::2], strict=True)) if params.return_token_offsets else []
    return {
        "request_id": request_id,
        "model": plan.model.name,
        "token_ids": prompt.token_ids[:],
        "token_offsets": offsets or None,
        "features": None,
        "sampling_params": _sampling_params(plan, number),
        "stream": params.stream,
        "stream_options": params.stream_options.model_dump() if params.stream_options else None,
        "cache_salt": params.cache_salt,
        "priority": plan.request.priority,
        "return_token_ids": params.return_token_ids,
        "reasoning_ended": prompt.reasoning == REASONING_ENDED if plan.model.reasons else None,
    }


def _sampling_params(plan: Plan, number: int) -> Json:
    """With the model's defaults filled in, since generate applies none."""
    request, used = plan.request, plan.sequence(number * plan.n).sampling
    written = request.params.model_dump(include=_AS_GIVEN, exclude_defaults=True) | {"max_tokens": used.max_tokens}
    resolved = {name: getattr(used, name) for name in _PLAIN_DEFAULTS} | {"top_p": used.top_p or 1.0}
    written |= {name: value for name, value in resolved.items() if value != _PLAIN_DEFAULTS[name]}
    optional = {
        "stop": list(plan.decoding.stop) or None,
        "min_tokens": used.min_tokens or None,
        "skip_special_tokens": None if plan.decoding.skip_special_tokens else False,
        "logprobs": request.logprobs and request.logprobs.value,
        "prompt_logprobs": request.prompt_logprobs and request.prompt_logprobs.value,
        "thinking_token_budget": request.params.thinking_budget,
        "structured_outputs": request.constraint
        and request.constraint[1].model_dump(by_alias=True, exclude_defaults=True),
    }
    return written | {name: value for name, value in optional.items() if value is not None}
