"""Fills in a model's defaults, and applies the rules that depend on the model. No I/O."""

from collections.abc import Collection
from typing import Any

from tercet.replies.parser import ParserParams
from tercet.runtime.errors import InvalidRequest, quoted
from tercet.v1.render_pb2 import CallConstraint, GenerationDefaults, PromptLimits
from tercet.v1.worker_pb2 import Sampling
from tercet_gateway.fleet.model import Model
from tercet_gateway.output.choice import DecodeParams
from tercet_gateway.protocol.request import GenerationRequest, NamedValue

_GREEDY_BELOW, _LEAST_TEMPERATURE = 1e-5, 0.01
_MOST_BIAS = 100.0
_MAX_BAD_WORD_TOKENS = 64


def check_token_ids(token_ids: Collection[int], model: Model, field: str, param: str | None = None) -> None:
    for token_id in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= token_id < len(model.vocabulary):
            message = f"{field} holds {token_id!s:.40}; token ids run from 0 to {len(model.vocabulary) - 1}."
            raise InvalidRequest(message, param=param)


def prompt_limits(request: GenerationRequest, model: Model) -> PromptLimits:
    keep = request.params.truncate_prompt_tokens
    if keep == -1:
        keep = max(1, model.context_len - max(1, request.max_tokens.value if request.max_tokens else 1))
    elif keep is not None and keep > model.context_len:
        message = f"truncate_prompt_tokens is {keep}, more than the context of {model.context_len} tokens."
        raise InvalidRequest(message, param="truncate_prompt_tokens")
    return PromptLimits(
        context_len=model.context_len, keep_tokens=keep, keep_start=request.params.truncation_side == "right"
    )


def call_constraint(request: GenerationRequest, model: Model) -> CallConstraint | None:
    """A model may call tools in place of an answer in JSON. Any other constraint leaves no room for a call."""
    if request.constraint and not request.constraint[1].is_json:
        return None
    built_in = model.description.reply_format.built_in
    return request.tools.call_constraint(built_in=built_in, beside_answer=request.constraint is not None)


def decode_params(request: GenerationRequest, model: Model) -> DecodeParams:
    params = request.params
    return DecodeParams(
        vocabulary=model.vocabulary,
        eos_token_ids=frozenset(_eos_token_ids(request, model)),
        # A constrained answer that was cut would break its constraint, and it ends by itself.
        stop=() if _is_held(request) else tuple(params.stop or defaults(request, model).stop_strings),
        include_stop=params.include_stop_str_in_output,
        skip_special_tokens=_setting(request, model, "skip_special_tokens", True),
        min_tokens=_min_tokens(request, model),
        include_reasoning=request.parsing is None or request.parsing.include_reasoning,
        parallel_calls=request.tools.parallel,
        stepwise=request.stepwise,
    )


def to_proto(request: GenerationRequest, model: Model, max_logprobs: int) -> Sampling:
    """Without the bad words, which need tokenizing, and before `max_tokens` is lowered to a prompt's room."""
    params = request.params
    result = Sampling(
        max_tokens=_max_tokens(request, model),
        presence_penalty=_setting(request, model, "presence_penalty", 0.0),
        frequency_penalty=_setting(request, model, "frequency_penalty", 0.0),
        repetition_penalty=_setting(request, model, "repetition_penalty", 1.0),
        logit_bias=_logit_bias(params.logit_bias, model),
        logprobs=_alternatives(request.logprobs, model, max_logprobs),
        prompt_logprobs=_alternatives(request.prompt_logprobs, model, max_logprobs),
        banned_first_token_ids=request.banned_first_token_ids,
        timestamps=request.timestamps,
    )
    if (min_tokens := _min_tokens(request, model)) > result.max_tokens:
        raise InvalidRequest(f"min_tokens is {min_tokens}, more than the limit of {result.max_tokens} tokens.")
    result.min_tokens = min_tokens
    # No field turns these off, so they hold for a rendered request too.
    result.banned_sequences.extend(model.description.defaults.banned_sequences)

    temperature, top_p = (_setting(request, model, name, 1.0) for name in ("temperature", "top_p"))
    if temperature >= _GREEDY_BELOW and top_p > 0:
        result.temperature = max(temperature, _LEAST_TEMPERATURE)
        result.top_k = min(max(_setting(request, model, "top_k", 0), 0), len(model.vocabulary))
        result.top_p = top_p
        result.min_p = _setting(request, model, "min_p", 0.0)

    check_token_ids(params.stop_token_ids, model, "stop_token_ids")
    check_token_ids(params.allowed_token_ids or (), model, "allowed_token_ids")
    check_token_ids(params.logprob_token_ids, model, "logprob_token_ids", "logprob_token_ids")
    if params.logprob_token_ids and request.logprobs is None:
        raise InvalidRequest("logprob_token_ids needs logprobs.", param="logprob_token_ids")
    # As with stop strings, no ordinary token may cut a constrained answer.
    stop_ids = (
        model.vocabulary.added_ids.intersection(params.stop_token_ids) if _is_held(request) else params.stop_token_ids
    )
    result.stop_token_ids.extend({*stop_ids, *_eos_token_ids(request, model)})
    result.allowed_token_ids.extend(set(params.allowed_token_ids or ()))
    result.logprob_token_ids.extend(dict.fromkeys(params.logprob_token_ids))
    return result


def check_bad_words(sampling: Sampling) -> None:
    """Refuse what could leave a sequence with no token to choose."""
    words = [tuple(word.token_ids) for word in sampling.bad_words]
    if any(len(word) > _MAX_BAD_WORD_TOKENS for word in words):
        raise InvalidRequest(f"bad_words holds a word of more than {_MAX_BAD_WORD_TOKENS} tokens.")
    if not (allowed := set(sampling.allowed_token_ids)):
        return
    words += (tuple(word.token_ids) for word in sampling.banned_sequences)
    for output in {(), *(word[:-1] for word in words if allowed.issuperset(word))}:
        banned = {word[-1] for word in words if len(word) == 1 or output[1 - len(word) :] == word[:-1]}
        if banned.union(sampling.stop_token_ids if sampling.min_tokens else ()) >= allowed:
            raise InvalidRequest("bad_words and min_tokens may forbid every one of allowed_token_ids.")


def _is_held(request: GenerationRequest) -> bool:
    """Whether a grammar decides all of the answer."""
    return request.constraint is not None or request.tools.forced


def _eos_token_ids(request: GenerationRequest, model: Model) -> Collection[int]:
    """Nothing can follow a grammar's end, so `ignore_eos` does not apply to it."""
    return () if request.params.ignore_eos and not _is_held(request) else model.description.eos_token_ids


def defaults(request: GenerationRequest, model: Model) -> GenerationDefaults:
    return model.description.defaults if request.model_defaults else GenerationDefaults()


def _setting(request: GenerationRequest, model: Model, name: Any, default: Any) -> Any:
    if (value := getattr(request.params, name)) is not None:
        return value
    own = defaults(request, model)
    return getattr(own, name) if own.HasField(name) else default


def parser_params(
    request: GenerationRequest, model: Model, decoding: DecodeParams, *, holds_calls: bool
) -> ParserParams | None:
    """None where the whole reply is content, even if it is parsed."""
    reply_format = model.description.reply_format
    functions = list(request.tools.callable().values()) if holds_calls or request.constraint is None else []
    if not (functions or model.reasons or reply_format.content.opening or reply_format.ending):
        return None
    return ParserParams(
        vocabulary=model.vocabulary,
        reply_format=reply_format,
        tools=functions,
        schemas=request.tools.enforced if holds_calls else {},
        skip_special_tokens=decoding.skip_special_tokens,
        constrained=request.constraint is not None,
        exact=holds_calls,
    )


def _max_tokens(request: GenerationRequest, model: Model) -> int:
    own = model.description.defaults
    most = min(own.max_tokens_cap or model.context_len, model.context_len)
    if request.max_tokens is None:
        return min(own.max_new_tokens or most, most)
    value, field = request.max_tokens
    if value > model.context_len:
        raise InvalidRequest(
            f"{field} is {value!s:.40}, more than the context of {model.context_len} tokens.", param=field
        )
    return min(value, most)


def _min_tokens(request: GenerationRequest, model: Model) -> int:
    if (value := request.params.min_tokens) is not None:
        return value
    return min(defaults(request, model).min_new_tokens, _max_tokens(request, model))


def _alternatives(requested: NamedValue | None, model: Model, max_logprobs: int) -> int | None:
    if requested is None:
        return None
    count, most = (len(model.vocabulary) if number == -1 else number for number in (requested.value, max_logprobs))
    if count > most:
        message = f"{requested.field} is {requested.value!s:.40}; the allowed range is [0, {most}] (--max-logprobs)."
        raise InvalidRequest(message, param=requested.field)
    return min(count, len(model.vocabulary))


def _logit_bias(raw: dict[str, float], model: Model) -> dict[int, float]:
    biases = {}
    for key, bias in raw.items():
        try:
            biases[int(key)] = min(max(bias, -_MOST_BIAS), _MOST_BIAS)
        except ValueError:
            raise InvalidRequest(f"logit_bias has the key {quoted(key)}, which is not a token id.") from None
    check_token_ids(biases, model, "logit_bias")
    return biases
