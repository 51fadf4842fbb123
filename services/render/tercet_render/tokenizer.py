"""What the render service needs of a tokenizer, whichever library stands behind it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from tercet.errors import InvalidRequest, PromptTooLong
from tercet.v1.render_pb2 import GetVocabularyResponse, PromptLimits
from tercet_render.formats.base import Encoded

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Frame(NamedTuple):
    """The special tokens around one text, or around a pair."""

    gaps: list[list[int]]  # before, between and after the texts
    gap_types: list[bytes]  # their type ids
    text_types: list[int]

    @property
    def size(self) -> int:
        return sum(map(len, self.gaps))


class Tokenizer(ABC):
    """Safe to share among threads."""

    eos_token_id: int | None
    pad_token_id: int | None = None
    _longest_piece: int

    @abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """The text of a control token becomes that token."""

    @abstractmethod
    def encode_with_offsets(self, text: str, *, add_special_tokens: bool) -> Encoded:
        """As `encode`. The offsets are None if the tokenizer cannot tell them."""

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """As `encode`, with no special tokens added."""
        return [self.encode(text) for text in texts]

    @abstractmethod
    def frame(self, num_texts: int) -> Frame:
        """For one text or two."""

    @abstractmethod
    def vocabulary(self, vocab_size: int) -> GetVocabularyResponse:
        """Each token's bytes, as they read in the middle of a text. Ids that the tokenizer lacks have none."""

    @abstractmethod
    def pieces(self, token_ids: Sequence[int]) -> list[str]:
        """Each token as the vocabulary spells it; empty for an id that it lacks."""

    @abstractmethod
    def info(self) -> dict[str, Any]:
        """The configuration, fit to show to a caller as JSON."""

    def clip(self, text: str, limits: PromptLimits, field: str) -> str:
        """Bound the work of tokenizing: refuse a text that cannot fit, or drop what truncation surely would."""
        if limits.HasField("keep_tokens"):
            most = 2 * (limits.keep_tokens + 1) * self._longest_piece  # twice, to stay well clear of the cut
            return text[:most] if limits.keep_start else text[-most:]
        if len(text) > limits.context_len * self._longest_piece:
            if limits.only_tokenizing:
                message = f"{field} has {len(text)} characters, too many for {limits.context_len} tokens."
                raise InvalidRequest(message, param="input_text")
            raise PromptTooLong.of(limits.context_len, f"{field} gives {len(text)} characters", param="input_text")
        return text
