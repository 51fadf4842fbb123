"""The body of `POST /v1/completions`."""

from functools import cached_property
from typing import Annotated, Any

from pydantic import Discriminator, Tag

from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import REASONING_ENDED, REASONING_UNSPECIFIED
from tercet_gateway.protocol import fields
from tercet_gateway.protocol.messages import decode_embeds
from tercet_gateway.protocol.request import GenerationRequest, NamedValue, Overrides, PromptSource
from tercet_gateway.protocol.sampling_params import SamplingParams
from tercet_gateway.protocol.schema import ANY_LENGTH, ONE_OR_MANY, TokenIds, refuse, shape_of

COMPLETION_UNSUPPORTED = fields.UNSUPPORTED | {"suffix": bool}
_MAX_PROMPTS = 1024
_DEFAULT_MAX_TOKENS = NamedValue(16, "max_tokens")


_Prompt = Annotated[
    Annotated[str, Tag("<text>")]
    | Annotated[list[str], ANY_LENGTH, Tag("<texts>")]
    | Annotated[TokenIds, Tag("<ids>")]
    | Annotated[list[TokenIds], ANY_LENGTH, Tag("<id lists>")],
    Discriminator(shape_of),
]


class CompletionRequest(SamplingParams):
    prompt: _Prompt = ""
    prompt_embeds: Annotated[list[str], ANY_LENGTH, ONE_OR_MANY] = []
    max_tokens: fields.MaxTokensOrZero = None
    max_completion_tokens: fields.MaxTokensOrZero = None
    logprobs: fields.CountOrAll = None
    add_special_tokens: bool = True
    best_of: int = 1

    _unsupported = refuse(COMPLETION_UNSUPPORTED)

    @cached_property
    def prompts(self) -> list[PromptSource]:
        """The embeddings come first."""
        raw: Any = [self.prompt] if self.prompt and shape_of(self.prompt) in ("<text>", "<ids>") else self.prompt
        return [*map(decode_embeds, self.prompt_embeds), *raw]

    @property
    def limit(self) -> NamedValue | None:
        return NamedValue.first(self, "max_tokens", "max_completion_tokens")

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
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

    def to_request(self, overrides: Overrides) -> GenerationRequest:
        logprobs = NamedValue.first(self, "logprobs")
        scoring = [
            requested
            for requested in (NamedValue.first(self, "prompt_logprobs"), logprobs if self.echo else None)
            if requested
        ]
        return GenerationRequest(
            id=overrides.reply_id("cmpl-", self.request_id),
            prompts=self.prompts,
            params=self,
            priority=overrides.priority_or(self.priority),
            max_tokens=self.limit or _DEFAULT_MAX_TOKENS,
            logprobs=logprobs,
            prompt_logprobs=max(scoring, key=lambda requested: (requested.value == -1, requested.value), default=None),
            scores_every_sample=True,
            add_special_tokens=self.add_special_tokens,
            constraint=self.constraint(),
            reasoning=REASONING_ENDED if self.thinking_budget is None else REASONING_UNSPECIFIED,
            return_offsets=bool(self.echo and logprobs),
        )
