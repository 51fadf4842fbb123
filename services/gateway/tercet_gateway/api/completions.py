"""`POST /v1/completions`, for OpenAI's, vLLM's and ktransformers' clients at once."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

from fastapi import APIRouter, Request, Response
from pydantic import Discriminator, StrictInt, Tag, model_validator

from tercet.errors import InvalidRequest
from tercet_gateway.api import headers
from tercet_gateway.api.body import JsonRoute
from tercet_gateway.api.reply import Dialect, Json, Reply
from tercet_gateway.fields import SamplingFields, at_most, within
from tercet_gateway.generation import Generation
from tercet_gateway.output.choice import Delta
from tercet_gateway.request import GenerationRequest, Named

router = APIRouter(route_class=JsonRoute)

_MAX_PROMPTS = 1024
_DEFAULT_MAX_TOKENS = Named(16, "max_tokens")
_UNBOUNDED = at_most(1 << 30)  # the limits on these lists are rules with messages of their own


def _prompt_kind(value: Any) -> str:
    if not isinstance(value, list):
        return "<text>"
    first = value[0] if value else ""
    return "<texts>" if isinstance(first, str) else "<id lists>" if isinstance(first, list) else "<ids>"


_Ids = Annotated[list[StrictInt], _UNBOUNDED]
_Prompt = Annotated[
    Annotated[str, Tag("<text>")]
    | Annotated[list[str], _UNBOUNDED, Tag("<texts>")]
    | Annotated[_Ids, Tag("<ids>")]
    | Annotated[list[_Ids], _UNBOUNDED, Tag("<id lists>")],
    Discriminator(_prompt_kind),
]


class CompletionRequest(SamplingFields):
    prompt: _Prompt = ""
    max_tokens: Annotated[int, within(0, param=True)] | None = None
    max_completion_tokens: Annotated[int, within(0, param=True)] | None = None
    logprobs: Annotated[int, within(-1, param=True)] | None = None
    add_special_tokens: bool = True

    _NOT_BUILT: ClassVar[dict[str, Callable[[Any], object]]] = SamplingFields._NOT_BUILT | {"suffix": lambda _: True}

    @property
    def prompts(self) -> list[str] | list[list[int]]:
        one = _prompt_kind(self.prompt) in ("<text>", "<ids>")
        return [self.prompt] if one else self.prompt  # type: ignore[return-value]

    @property
    def limit(self) -> Named | None:
        return Named.first(self, "max_tokens", "max_completion_tokens")

    @model_validator(mode="after")
    def _check_completion(self) -> Self:
        if not self.prompts or not all(self.prompts):
            raise InvalidRequest("prompt is missing or empty.", param="prompt")
        if len(self.prompts) > _MAX_PROMPTS:
            raise InvalidRequest(
                f"prompt holds {len(self.prompts)} prompts; the most is {_MAX_PROMPTS}.", param="prompt"
            )
        if self.logprob_token_ids and self.echo and self.limit and self.limit.value == 0:
            raise InvalidRequest(
                "logprob_token_ids applies to generated tokens, and there are none.", param="logprob_token_ids"
            )
        return self


class _Completion(Dialect):
    chunk_object = body_object = "text_completion"

    def __init__(self, request: GenerationRequest, generation: Generation) -> None:
        super().__init__(request, generation)
        self._offsets: dict[int, int] = {}  # `text_offset` so far, for each choice that has begun

    def chunk(self, delta: Delta) -> Json | None:
        choice = self._choice(delta)
        if not (choice["text"] or delta.finish_reason or delta.logprobs or self.fields.return_token_ids):
            return None
        choice["delta"] = {"content": choice["text"]}  # where ktransformers' clients look
        return {"choices": [choice]}

    def body(self, choices: list[Delta]) -> Json:
        written = [self._choice(choice) for choice in choices]
        for choice, json in zip(choices, written, strict=True):
            most = self.fields.prompt_logprobs
            json["prompt_logprobs"] = None if most is None else self.logprobs.prompt(choice.prompt_logprobs, most)
        return {"choices": written}

    def _choice(self, delta: Delta) -> Json:
        fields, first = self.fields, delta.index not in self._offsets
        offset = self._offsets.setdefault(delta.index, 0)
        prompt_ids = self.plan.prompts[delta.index // fields.n].token_ids
        echo, logprobs = first and fields.echo, None
        if self.request.logprobs:
            positions = delta.prompt_logprobs + delta.logprobs if echo else delta.logprobs
            most = self.plan.common.sampling.logprobs  # `prompt_logprobs` may have asked for more than `logprobs` did
            logprobs, self._offsets[delta.index] = self.logprobs.completion(
                positions, offset, prompt_ids[0] if echo else None, None if fields.logprob_token_ids else most
            )
        return {
            "index": delta.index,
            "text": self._prompt_text(delta.index // fields.n) + delta.text if echo else delta.text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if fields.return_token_ids else None,
            "prompt_token_ids": prompt_ids[:] if first and fields.return_token_ids else None,
        }

    def _prompt_text(self, number: int) -> str:
        if self.fields.return_token_ids:
            return ""
        assert isinstance(self.request.prompts, list)
        given, prompt = self.request.prompts[number], self.plan.prompts[number]
        return (
            given
            if isinstance(given, str) and not prompt.truncated
            else self.plan.rules.vocabulary.decode(prompt.token_ids)
        )


@router.post("/v1/completions")
async def create_completion(body: CompletionRequest, http: Request) -> Response:
    logprobs = Named.first(body, "logprobs")
    scoring = [asked for asked in (Named.first(body, "prompt_logprobs"), logprobs if body.echo else None) if asked]
    request = GenerationRequest(
        id=headers.reply_id("cmpl-", http, body),
        prompts=body.prompts,
        fields=body,
        add_special_tokens=body.add_special_tokens,
        max_tokens=body.limit or _DEFAULT_MAX_TOKENS,
        logprobs=logprobs,
        prompt_logprobs=max(scoring, key=lambda asked: (asked.value == -1, asked.value), default=None),
        priority=headers.priority(http, body),
    )
    return Reply(request, _Completion)
