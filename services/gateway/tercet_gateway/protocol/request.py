"""The request that every dialect which generates is translated to."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tercet.v1.media_pb2 import MediaItem, TimestampRules
from tercet.v1.model_pb2 import TASK_GENERATE, Task
from tercet.v1.render_pb2 import REASONING_ENDED, ChatOptions, Prompt, Reasoning
from tercet_gateway.protocol.constraints import NamedConstraint
from tercet_gateway.protocol.sampling_params import SamplingParams
from tercet_gateway.protocol.tools import Tools


class Overrides(NamedTuple):
    """What a caller says beside the body, which wins over the body's fields of the same names."""

    request_id: str = ""
    priority: int | None = None

    def reply_id(self, prefix: str, in_body: str | None) -> str:
        return prefix + (self.request_id or in_body or secrets.token_hex(8))

    def priority_or(self, in_body: int) -> int:
        return in_body if self.priority is None else self.priority


class NamedValue(NamedTuple):
    """A number, and what the caller's dialect calls it, for error messages."""

    value: int
    field: str

    @classmethod
    def first(cls, body: object, *names: str) -> "NamedValue | None":
        """The first of these fields that is set."""
        return next((cls(value, name) for name in names if (value := getattr(body, name)) is not None), None)


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    embeds: list[bytes]  # the tensors of its `prompt_embeds` parts, in order


class PromptSuffix(NamedTuple):
    """A prompt that is the request's `prefix`, with this text added to its last message."""

    text: str


PromptSource = str | list[int] | bytes | Conversation | PromptSuffix | Prompt
"""What a prompt is made from. Bytes are a tensor of prompt embeddings, and a `Prompt` may have rows of `media`."""


class ParseOptions(NamedTuple):
    """How a reply is split into reasoning, content and tool calls."""

    include_reasoning: bool
    as_function_call: bool = False  # the request has OpenAI's older `functions`, and gets one call at most


@dataclass(frozen=True)
class GenerationRequest:
    id: str  # the caller may have chosen it, so it is shown and never used as a key
    prompts: Sequence[PromptSource]
    params: SamplingParams
    priority: int
    max_tokens: NamedValue | None = None  # None takes the model's default, or else the rest of the context
    logprobs: NamedValue | None = None
    prompt_logprobs: NamedValue | None = None
    scores_every_sample: bool = False  # each of a prompt's samples repeats its logprobs
    add_special_tokens: bool = False
    chat: ChatOptions | None = None
    constraint: NamedConstraint | None = None
    tools: Tools = field(default_factory=Tools)  # those that the reply may call
    reasoning: Reasoning.ValueType = REASONING_ENDED
    parsing: ParseOptions | None = None
    return_offsets: bool = False  # its prompts keep where each token is in their text
    stepwise: bool = False  # its deltas keep their `steps`
    stop_strings_allowed: int = 0  # by its API, whatever --max-stop-strings is
    model_defaults: bool = True
    prefix: Conversation | None = None
    task: Task.ValueType = TASK_GENERATE
    media: Sequence[MediaItem] = ()  # that render has made already
    timestamps: TimestampRules | None = None
    banned_first_token_ids: Sequence[int] = ()

    @property
    def embeds(self) -> list[bytes]:
        own = ([p] if isinstance(p, bytes) else p.embeds if isinstance(p, Conversation) else [] for p in self.prompts)
        return [tensor for tensors in own for tensor in tensors]
