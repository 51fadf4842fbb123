"""What a request asks of a guide, and what the sampler gets from one. The specs mirror `guide.proto`."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class ThinkingBudget(NamedTuple):
    max_tokens: int
    opening: str
    closing: str
    closing_token_ids: list[int]


class GuideSpec(NamedTuple):
    grammar: str
    eos_token_ids: list[int]
    budget: ThinkingBudget | None


class Mask(NamedTuple):
    bits: bytearray  # token t is allowed if bit t % 8 of byte t // 8 is set
    must_end: bool  # only end-of-sequence tokens are


class GuideError(Exception):
    """Ends the sequence that the guide belongs to."""


class Guide(Protocol):
    """Limits one sequence's next token, by its output so far."""

    num_accepted: int

    def accept_tokens(self, token_ids: Sequence[int]) -> None: ...

    def mask(self) -> Mask | None:
        """None allows every token."""
