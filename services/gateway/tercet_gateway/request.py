"""The one request that every dialect is translated to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tercet.v1.render_pb2 import REASONING_ENDED, ChatOptions, Reasoning
from tercet_gateway.constraints import StructuredOutputs
from tercet_gateway.fields import SamplingFields
from tercet_gateway.tools import Tools


class Named(NamedTuple):
    """A number, and what the caller's dialect calls it, for error messages."""

    value: int
    field: str

    @classmethod
    def first(cls, fields: SamplingFields, *names: str) -> "Named | None":
        """The first of these fields that is set."""
        return next((cls(value, name) for name in names if (value := getattr(fields, name)) is not None), None)


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    embeds: list[bytes]  # the tensors of its `prompt_embeds` parts, in order


Source = str | list[int] | bytes | Conversation
"""What a prompt is made from. Bytes are a tensor of prompt embeddings."""


class Reading(NamedTuple):
    """How a reply is split into reasoning, content and tool calls."""

    tools: Tools
    include_reasoning: bool


@dataclass(frozen=True)
class GenerationRequest:
    id: str  # the caller may have chosen it, so it is shown and never used as a key
    prompts: Sequence[Source]
    fields: SamplingFields
    priority: int
    max_tokens: Named | None = None  # None takes the model's default, or else the rest of the context
    logprobs: Named | None = None
    prompt_logprobs: Named | None = None
    scores_every_sample: bool = False  # rather than each prompt once
    add_special_tokens: bool = False
    chat: ChatOptions | None = None
    structured: tuple[str, StructuredOutputs] | None = None  # with the field that it came in
    thinking_token_budget: int | None = None
    reasoning: Reasoning.ValueType = REASONING_ENDED
    reading: Reading | None = None
    model_defaults: bool = True

    @property
    def embeds(self) -> list[bytes]:
        own = ([p] if isinstance(p, bytes) else p.embeds if isinstance(p, Conversation) else [] for p in self.prompts)
        return [tensor for tensors in own for tensor in tensors]
