"""Generate's token ids, put through the decoder and the format that a live request would use."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, WithJsonSchema, model_validator

from tercet.runtime.errors import InvalidRequest
from tercet.v1 import worker_pb2 as pb
from tercet_gateway.api.openai.chat import ChatRequest
from tercet_gateway.api.openai.chat_writer import ChatFormat
from tercet_gateway.api.openai.chunks import ChoiceFormat
from tercet_gateway.api.openai.completions import CompletionRequest
from tercet_gateway.api.openai.completions_writer import CompletionFormat
from tercet_gateway.output.choice import Delta
from tercet_gateway.protocol.fields import MAX_SEQUENCES
from tercet_gateway.protocol.request import GenerationRequest, NamedValue, Overrides
from tercet_gateway.protocol.sampling_params import SamplingParams
from tercet_gateway.protocol.schema import ANY_LENGTH, INT32, Json, RequestModel, TokenIds, at_most
from tercet_gateway.serving import sampling
from tercet_gateway.serving.generation import Usage
from tercet_gateway.serving.offload import offload
from tercet_gateway.serving.pipeline import Pipeline
from tercet_gateway.serving.planning import Plan

_Count = Annotated[int, Field(ge=0, le=INT32[1])]
_Logprob = Annotated[float, Field(le=1, allow_inf_nan=False)]
_SCORES_BY_ID = WithJsonSchema({"type": ["object", "null"], "additionalProperties": {"type": "object"}})
_TOKENS_AT_A_TIME = 512


class _Score(RequestModel):
    token_id: _Count
    logprob: _Logprob
    rank: _Count = 0


class _Position(_Score):
    top_logprobs: Annotated[list[_Score], ANY_LENGTH] = []


class _Logprobs(RequestModel):
    content: Annotated[list[_Position], ANY_LENGTH] = []


class _Choice(RequestModel):
    index: Annotated[int, Field(ge=0, lt=MAX_SEQUENCES)]
    token_ids: TokenIds
    logprobs: _Logprobs | None = None
    finish_reason: Annotated[str, Field(max_length=32)] = "stop"
    stop_reason: int | Annotated[str, Field(min_length=1, max_length=1024)] | None = None


class _CacheUsage(RequestModel):
    cached_tokens: _Count = 0


class _Usage(RequestModel):
    prompt_tokens: _Count | None = None
    prompt_tokens_details: _CacheUsage = _CacheUsage()


class _Generated(RequestModel):
    request_id: str
    choices: Annotated[list[_Choice], at_most(MAX_SEQUENCES), Field(min_length=1)]
    usage: _Usage = _Usage()
    prompt_logprobs: Annotated[list[Annotated[list[_Score], ANY_LENGTH, _SCORES_BY_ID]], ANY_LENGTH] = []

    @model_validator(mode="before")
    @classmethod
    def _list_prompt_logprobs(cls, body: Any) -> Any:
        """Each entry maps ids to scores, the prompt's own token first; the very first entry is null."""
        if not isinstance(body, dict) or not isinstance(entries := body.get("prompt_logprobs"), list):
            return body
        try:
            listed = [[score | {"token_id": key} for key, score in entry.items()] for entry in entries[1:]]
        except (AttributeError, TypeError):
            raise ValueError("prompt_logprobs must map token ids to scores") from None
        return body | {"prompt_logprobs": listed}


class _Derender(RequestModel):
    model: str | None = None
    stream: bool = False

    @model_validator(mode="before")
    @classmethod
    def _whole_replies_only(cls, body: Any) -> Any:
        if isinstance(body, dict) and (body.get("stream") or body.get("generate_chunk")):
            raise InvalidRequest("stream is not supported by derender; use generate's output_mode.", param="stream")
        return body


class DerenderChatRequest(_Derender):
    generate_response: _Generated
    chat_request: ChatRequest | None = None
    prompt_tokens: _Count | None = None
    prompt_token_ids: TokenIds | None = None

    async def derender(self, pipeline: Pipeline, overrides: Overrides) -> Json:
        if self.chat_request is None and pipeline.catalog.model(self.model, needs_worker=False).has_markup:
            raise InvalidRequest("This model's replies are parsed, which needs chat_request.", param="chat_request")
        original = await offload(self.chat_request.to_request, overrides) if self.chat_request else None
        prompts, counts = [self.prompt_token_ids] if self.prompt_token_ids else None, [self.prompt_tokens]
        return await _derender(pipeline, ChatFormat, self.model, original, [self.generate_response], prompts, counts)


class DerenderCompletionRequest(_Derender):
    generate_responses: Annotated[list[_Generated], at_most(1024), Field(min_length=1)]
    completion_request: CompletionRequest | None = None
    prompt_tokens: Annotated[list[_Count], at_most(1024)] | None = None
    prompt_token_ids: Annotated[list[TokenIds], at_most(1024)] | None = None

    def model_post_init(self, _: Any) -> None:
        prompts = self.completion_request.prompts if self.completion_request else None
        for name, raw in {
            "prompt_tokens": self.prompt_tokens,
            "prompt_token_ids": self.prompt_token_ids,
            "completion_request": prompts,
        }.items():
            if raw is not None and len(raw) != len(self.generate_responses):
                raise InvalidRequest(f"{name} must have one prompt for each of generate_responses.", param=name)

    async def derender(self, pipeline: Pipeline, overrides: Overrides) -> Json:
        original = await offload(self.completion_request.to_request, overrides) if self.completion_request else None
        generated, prompts = self.generate_responses, self.prompt_token_ids
        counts: Sequence[int | None] = self.prompt_tokens or [None for _ in generated]
        return await _derender(pipeline, CompletionFormat, self.model, original, generated, prompts, counts)


async def _derender(
    pipeline: Pipeline,
    choice_format: type[ChoiceFormat],
    model: str | None,
    original: GenerationRequest | None,
    generated: list[_Generated],
    prompt_token_ids: list[list[int]] | None,
    prompt_tokens: Sequence[int | None],
) -> Json:
    max_logprobs = pipeline.settings.max_logprobs
    request = replace(original or _default_request(generated, max_logprobs), id=generated[0].request_id)
    request.params.model = model or request.params.model
    plan = await pipeline.planner.render(replace(request, prompts=prompt_token_ids or request.prompts))
    usage, choices = Usage(reasoning_tokens=0 if plan.reasons else None), []
    for number, (response, count) in enumerate(zip(generated, prompt_tokens, strict=True)):
        known = len(plan.prompts[number].token_ids) if original or prompt_token_ids else 0
        usage.prompt_tokens += next(
            value for value in (count, response.usage.prompt_tokens, known) if value is not None
        )
        usage.cached_tokens += response.usage.prompt_tokens_details.cached_tokens
        scores = _prompt_scores(response, plan, number, max_logprobs) if request.prompt_logprobs else []
        if len({choice.index for choice in response.choices}) < len(response.choices):
            raise InvalidRequest("Two choices have the same index.")
        for choice in response.choices:
            if choice.index >= plan.n:
                raise InvalidRequest(f"A choice has the index {choice.index}, but the request's n is {plan.n}.")
            choices.append(await _decode(choice, plan, number, max_logprobs))
            choices[-1].prompt_logprobs = scores
            usage.count(choices[-1])
    return await choice_format(replace(plan, request=request)).whole_body(choices, usage)


def _default_request(generated: list[_Generated], max_logprobs: int) -> GenerationRequest:
    """Without the original request: defaults, and prompts that nothing is said about."""
    choices = [choice for response in generated for choice in response.choices]
    params = SamplingParams(n=1 + max(choice.index for choice in choices), temperature=1)
    logprobs = NamedValue(max_logprobs, "logprobs") if any(choice.logprobs for choice in choices) else None
    return GenerationRequest("", [[0]] * len(generated), params, priority=0, logprobs=logprobs)


async def _decode(choice: _Choice, plan: Plan, number: int, max_logprobs: int) -> Delta:
    token_ids, positions = choice.token_ids, choice.logprobs.content if choice.logprobs else []
    if len(token_ids) > plan.model.context_len:
        raise InvalidRequest(f"token_ids has {len(token_ids)} ids, more than the context of {plan.model.context_len}.")
    sampling.check_token_ids(token_ids, plan.model, "token_ids")
    if positions and [position.token_id for position in positions] != token_ids:
        raise InvalidRequest("logprobs must have one entry for each of token_ids.")
    logprobs = [_to_logprobs([position, *position.top_logprobs], plan, max_logprobs) for position in positions]
    ends = {*plan.common.sampling.stop_token_ids, choice.stop_reason}
    stopped = choice.finish_reason != "length" and bool(token_ids) and token_ids[-1] in ends
    if isinstance(choice.stop_reason, str) and not plan.decoding.stop:
        plan = replace(plan, decoding=replace(plan.decoding, stop=(choice.stop_reason,)))

    index = number * plan.n + choice.index
    decoder, whole = plan.decoder(index), Delta(index)
    for start in range(0, max(len(token_ids), 1), _TOKENS_AT_A_TIME):
        end = start + _TOKENS_AT_A_TIME
        update = pb.SequenceUpdate(token_ids=token_ids[start:end], logprobs=logprobs[start:end])
        if end >= len(token_ids):
            update.finish_reason = pb.FINISH_REASON_STOP if stopped else pb.FINISH_REASON_LENGTH
        if (delta := decoder.decode(update)) and not whole.finish_reason:
            whole.merge(delta)
        await asyncio.sleep(0)  # other requests' tokens keep flowing
    if whole.finish_reason == "length":
        whole.finish_reason = choice.finish_reason
    return whole


def _prompt_scores(response: _Generated, plan: Plan, number: int, max_logprobs: int) -> list[pb.TokenLogprobs]:
    prompt = plan.prompts[number].token_ids[1:]
    if len(response.prompt_logprobs) != len(prompt):
        raise InvalidRequest("prompt_logprobs must have one entry for each prompt token.")
    scores = []
    for token_id, entry in zip(prompt, response.prompt_logprobs, strict=True):
        if not (own := [score for score in entry if score.token_id == token_id]):
            raise InvalidRequest("prompt_logprobs lacks a token of the prompt.")
        likeliest = sorted(entry, key=lambda score: -score.logprob)[: plan.common.sampling.prompt_logprobs]
        scores.append(_to_logprobs([own[0], *likeliest], plan, max_logprobs))
    return scores


def _to_logprobs(scores: Sequence[_Score], plan: Plan, max_logprobs: int) -> pb.TokenLogprobs:
    if max_logprobs >= 0 and len(scores) - 1 > max(max_logprobs, len(plan.common.sampling.logprob_token_ids)):
        raise InvalidRequest(f"logprobs has more than {max_logprobs} alternatives for a token (--max-logprobs).")
    token_ids = [score.token_id for score in scores]
    sampling.check_token_ids(token_ids, plan.model, "logprobs")
    return pb.TokenLogprobs(token_ids=token_ids, logprobs=[s.logprob for s in scores], ranks=[s.rank for s in scores])
