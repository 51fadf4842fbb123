"""The one request that every dialect is translated to."""

from dataclasses import dataclass
from typing import NamedTuple

from tercet.v1.render_pb2 import Conversation
from tercet_gateway.fields import SamplingFields


class Named(NamedTuple):
    """A number, and what the caller's dialect calls it, for error messages."""

    value: int
    field: str

    @classmethod
    def first(cls, fields: SamplingFields, *names: str) -> "Named | None":
        """The first of these fields that is set."""
        return next((cls(value, name) for name in names if (value := getattr(fields, name)) is not None), None)


@dataclass(frozen=True)
class GenerationRequest:
    id: str  # the caller may have chosen it, so it is shown and never used as a key
    prompts: Conversation | list[str] | list[list[int]]
    fields: SamplingFields
    add_special_tokens: bool
    max_tokens: Named | None  # None takes the model's default, or else the rest of the context
    logprobs: Named | None
    prompt_logprobs: Named | None
    priority: int

    @property
    def num_prompts(self) -> int:
        return len(self.prompts) if isinstance(self.prompts, list) else 1
