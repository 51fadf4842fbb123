"""The two requests that every dialect is translated to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tercet.v1.render_pb2 import REASONING_ENDED, ChatOptions, Reasoning
from tercet.v1.worker_pb2 import PoolInput
from tercet_gateway.constraints import Structured
from tercet_gateway.fields import ChoiceFields, SamplingFields
from tercet_gateway.fleet.model import Model
from tercet_gateway.tools import Tools

MAX_POOLED_BYTES = 128 << 20
"""Of one request's outputs, as float32."""


class Named(NamedTuple):
    """A number, and what the caller's dialect calls it, for error messages."""

    value: int
    field: str

    @classmethod
    def first(cls, fields: ChoiceFields, *names: str) -> "Named | None":
        """The first of these fields that is set."""
        return next((cls(value, name) for name in names if (value := getattr(fields, name)) is not None), None)


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    embeds: list[bytes]  # the tensors of its `prompt_embeds` parts, in order


class Ending(NamedTuple):
    """The request's `opening`, with this text added to its last."""

    text: str


Source = str | list[int] | bytes | Conversation | Ending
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
    scores_every_sample: bool = False  # each of a prompt's samples repeats its logprobs
    add_special_tokens: bool = False
    chat: ChatOptions | None = None
    structured: Structured | None = None
    or_calls: bool = False  # the model may call tools in place of the `structured` answer
    thinking_token_budget: int | None = None
    reasoning: Reasoning.ValueType = REASONING_ENDED
    reading: Reading | None = None
    return_offsets: bool = False  # its prompts keep where each token is in their text
    stepwise: bool = False  # its deltas keep their `steps`
    stop_strings_allowed: int = 0  # by its API, whatever --max-stop-strings is
    model_defaults: bool = True
    opening: Conversation | None = None

    @property
    def embeds(self) -> list[bytes]:
        own = ([p] if isinstance(p, bytes) else p.embeds if isinstance(p, Conversation) else [] for p in self.prompts)
        return [tensor for tensors in own for tensor in tensors]


@dataclass(frozen=True)
class PoolingRequest:
    id: str
    model: Model
    inputs: Sequence[PoolInput]
    dimensions: int = 0
    use_activation: bool | None = None
    priority: int = 0
    cache_salt: str | None = None
