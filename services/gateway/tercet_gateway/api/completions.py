"""`POST /v1/completions`, for OpenAI's, vLLM's and ktransformers' clients at once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

from fastapi import APIRouter, Request, Response
from pydantic import Discriminator, Tag, model_validator

from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import REASONING_ENDED, REASONING_UNSPECIFIED
from tercet.v1.worker_pb2 import TokenLogprobs
from tercet_gateway.api import chunks
from tercet_gateway.api.chat_messages import decode_embeds
from tercet_gateway.api.dialect import Dialect
from tercet_gateway.fields import SamplingFields
from tercet_gateway.offload import offload
from tercet_gateway.output.choice import Delta
from tercet_gateway.output.offsets import TextOffsets, prompt_offsets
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
    best_of: int = 1

    _NOT_BUILT: ClassVar[dict[str, Callable[[Any], object]]] = SamplingFields._NOT_BUILT | {"suffix": bool}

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
        if self.best_of > self.n:
            raise InvalidRequest("best_of above n is not supported; ask for n choices with logprobs.", param="best_of")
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
            thinking_token_budget=self.thinking_budget,
            reasoning=REASONING_ENDED if self.thinking_budget is None else REASONING_UNSPECIFIED,
            return_offsets=bool(self.echo and logprobs),
        )


@dataclass
class _Progress:
    """Of a choice that has begun."""

    offsets: TextOffsets
    text_len: int


class CompletionDialect(Dialect):
    """Only a prompt's first sample scores it, and the others show the same scores."""

    chunk_object = body_object = "text_completion"

    def __init__(self, request: GenerationRequest, plan: Plan) -> None:
        super().__init__(request, plan)
        self._begun: dict[int, _Progress] = {}
        self._prompt_scores: dict[int, list[TokenLogprobs]] = {}  # by prompt, as are the next two
        self._echoed: dict[int, dict[str, list[Any]]] = {}
        self._waiting: dict[int, list[Delta]] = {}

    def in_order(self, deltas: Iterable[Delta]) -> Iterator[Delta]:
        for delta in deltas:
            number, sample = divmod(delta.index, self.plan.n)
            if not self.request.prompt_logprobs or number in self._prompt_scores:
                yield delta
            elif sample:
                self._waiting.setdefault(number, []).append(delta)
            else:
                self._prompt_scores[number] = delta.prompt_logprobs
                yield from (delta, *self._waiting.pop(number, ()))

    def chunk(self, delta: Delta) -> Json | None:
        choice = self._choice(delta)
        if not (choice["text"] or delta.finish_reason or delta.logprobs or self.fields.return_token_ids):
            return None
        choice["delta"] = {"content": choice["text"]}  # where ktransformers' clients look
        return {"choices": [choice]}

    def body(self, choices: list[Delta]) -> Json:
        one_of_each = {choice.index // self.plan.n: choice for choice in reversed(choices)}
        self._prompt_scores = {number: choice.prompt_logprobs for number, choice in one_of_each.items()}
        scores = {number: self.prompt_logprobs(choice) for number, choice in one_of_each.items()}
        return {
            "choices": [self._choice(one) | {"prompt_logprobs": scores[one.index // self.plan.n]} for one in choices]
        }

    def _choice(self, delta: Delta) -> Json:
        number, rules, first = delta.index // self.plan.n, self.plan.rules, delta.index not in self._begun
        echo = self._prompt_text(number) if first and self.fields.echo else None
        if first:
            skipped, start = rules.vocabulary.special_ids if rules.skip_special_tokens else (), len(echo or "")
            self._begun[delta.index] = _Progress(TextOffsets(rules.vocabulary, skipped, start), start)
        return {
            "index": delta.index,
            "text": (echo or "") + delta.parsed.content,
            "logprobs": self._logprobs(delta, echo) if self.request.logprobs else None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if self.fields.return_token_ids else None,
            "prompt_token_ids": self.prompt_token_ids(self.plan.prompts[number]) if first else None,
        }

    def _logprobs(self, delta: Delta, echo: str | None) -> Json:
        # `prompt_logprobs` may have asked for more than `logprobs` did.
        most = None if self.fields.logprob_token_ids else self.plan.common.sampling.logprobs
        progress, number = self._begun[delta.index], delta.index // self.plan.n
        progress.text_len += len(delta.parsed.content)
        offsets = progress.offsets.of(position.token_ids[0] for position in delta.logprobs)
        if delta.finish_reason:  # a stop string's tokens are not in the text
            offsets = [min(offset, progress.text_len) for offset in offsets]
        own = self.logprobs.completion(delta.logprobs, most) | {"text_offset": offsets}
        if echo is None:
            return own
        if number not in self._echoed:
            prompt = self.plan.prompts[number]
            scores = self.logprobs.completion(self._prompt_scores[number], most, prompt.token_ids[0])
            self._echoed[number] = scores | {"text_offset": prompt_offsets(prompt, echo, self.plan.rules.vocabulary)}
        return {name: self._echoed[number][name] + values for name, values in own.items()}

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
    return chunks.reply(await offload(body.to_request, http), CompletionDialect)
