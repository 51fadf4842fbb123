"""`POST /v1/completions`, for OpenAI's, vLLM's and ktransformers' clients at once."""

from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

from fastapi import APIRouter, Request, Response
from pydantic import Discriminator, Tag, model_validator

from tercet.errors import InvalidRequest
from tercet_gateway.api import chunks
from tercet_gateway.api.chat_messages import decode_embeds
from tercet_gateway.api.dialect import Dialect
from tercet_gateway.fields import SamplingFields
from tercet_gateway.output.choice import Delta
from tercet_gateway.planning import Plan
from tercet_gateway.request import GenerationRequest, Named, Source
from tercet_gateway.schema import ANY_LENGTH, ONE_OR_MANY, Json, TokenIds, within
from tercet_gateway.web import headers
from tercet_gateway.web.body import JsonRoute

router = APIRouter(route_class=JsonRoute)

_MAX_PROMPTS = 1024
_DEFAULT_MAX_TOKENS = Named(16, "max_tokens")


def _prompt_kind(value: Any) -> str:
    if not isinstance(value, list):
        return "<text>"
    first = value[0] if value else ""
    return "<texts>" if isinstance(first, str) else "<id lists>" if isinstance(first, list) else "<ids>"


_Prompt = Annotated[
    Annotated[str, Tag("<text>")]
    | Annotated[list[str], ANY_LENGTH, Tag("<texts>")]
    | Annotated[TokenIds, Tag("<ids>")]
    | Annotated[list[TokenIds], ANY_LENGTH, Tag("<id lists>")],
    Discriminator(_prompt_kind),
]


class CompletionRequest(SamplingFields):
    prompt: _Prompt = ""
    prompt_embeds: Annotated[list[str], ANY_LENGTH, ONE_OR_MANY] = []
    max_tokens: Annotated[int, within(0, param=True)] | None = None
    max_completion_tokens: Annotated[int, within(0, param=True)] | None = None
    logprobs: Annotated[int, within(-1, param=True)] | None = None
    add_special_tokens: bool = True

    _NOT_BUILT: ClassVar[dict[str, Callable[[Any], object]]] = SamplingFields._NOT_BUILT | {"suffix": lambda _: True}

    @cached_property
    def prompts(self) -> list[Source]:
        """The embeddings come first."""
        given: Any = [self.prompt] if self.prompt and _prompt_kind(self.prompt) in ("<text>", "<ids>") else self.prompt
        return [*map(decode_embeds, self.prompt_embeds), *given]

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
        if self.prompt_embeds and self.echo:
            raise InvalidRequest("prompt_embeds have no text for echo to repeat.")
        return self

    def to_request(self, http: Request) -> GenerationRequest:
        logprobs = Named.first(self, "logprobs")
        scoring = [asked for asked in (Named.first(self, "prompt_logprobs"), logprobs if self.echo else None) if asked]
        return GenerationRequest(
            id=headers.reply_id("cmpl-", http, self),
            prompts=self.prompts,
            fields=self,
            priority=headers.priority(http, self),
            max_tokens=self.limit or _DEFAULT_MAX_TOKENS,
            logprobs=logprobs,
            prompt_logprobs=max(scoring, key=lambda asked: (asked.value == -1, asked.value), default=None),
            scores_every_sample=True,
            add_special_tokens=self.add_special_tokens,
            structured=self.structured(),
        )


class CompletionDialect(Dialect):
    chunk_object = body_object = "text_completion"

    def __init__(self, request: GenerationRequest, plan: Plan) -> None:
        super().__init__(request, plan)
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
            json["prompt_logprobs"] = self.prompt_logprobs(choice)
        return {"choices": written}

    def _choice(self, delta: Delta) -> Json:
        fields, first = self.fields, delta.index not in self._offsets
        offset = self._offsets.setdefault(delta.index, 0)
        prompt = self.plan.prompts[delta.index // fields.n]
        echo, logprobs = first and fields.echo, None
        if self.request.logprobs:
            positions = delta.prompt_logprobs + delta.logprobs if echo else delta.logprobs
            most = self.plan.common.sampling.logprobs  # `prompt_logprobs` may have asked for more than `logprobs` did
            logprobs, self._offsets[delta.index] = self.logprobs.completion(
                positions, offset, prompt.token_ids[0] if echo else None, None if fields.logprob_token_ids else most
            )
        return {
            "index": delta.index,
            "text": self._prompt_text(delta.index // fields.n) + delta.parsed.content if echo else delta.parsed.content,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if fields.return_token_ids else None,
            "prompt_token_ids": self.prompt_token_ids(prompt) if first else None,
        }

    def _prompt_text(self, number: int) -> str:
        if self.fields.return_token_ids:
            return ""
        given, prompt = self.request.prompts[number], self.plan.prompts[number]
        return (
            given
            if isinstance(given, str) and not prompt.truncated
            else self.plan.rules.vocabulary.decode(prompt.token_ids)
        )


@router.post("/v1/completions")
async def create_completion(body: CompletionRequest, http: Request) -> Response:
    return chunks.reply(body.to_request(http), CompletionDialect)
