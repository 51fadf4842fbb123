"""What the render service needs of a tokenizer, whichever library stands behind it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from tercet.runtime.errors import InvalidRequest, PromptTooLong
from tercet.v1.render_pb2 import GetVocabularyResponse, PromptLimits

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTES_PER_TOKEN = 6  # more than prose and code have
_CHEAP_CHARACTERS, _MAX_UNCOUNTED_BYTES = 1 << 17, 1 << 20
_MIN_WINDOW, _MAX_WINDOW = 1 << 12, 1 << 15
# Cutting a text adds a few tokens, and changes those near the cut.
_TOKENS_PER_CUT, MARGIN_TOKENS = 16, 128


class Encoded(NamedTuple):
    token_ids: list[int]  # -1 - r stands for row r of the prompt embeddings
    offsets: list[tuple[int, int]] | None = None  # if asked for, and the prompt was text on its way to ids


class SpecialTokens(NamedTuple):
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
    unk_token_id: int | None = None  # any text may give it
    _longest_piece: int

    @abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """The text of a control token becomes that token."""

    @abstractmethod
    def encode_literally(self, text: str) -> Encoded:
        """Slower. The text of a control token stays text."""

    def tokenize(self, text: str, *, special: bool, offsets: bool) -> Encoded:
        """As `encode`, with the offsets if they are asked for and the tokenizer can tell them."""
        return Encoded(self.encode(text, add_special_tokens=special))

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """As `encode`, with no special tokens added."""
        return [self.encode(text) for text in texts]

    @abstractmethod
    def special_tokens(self, num_texts: int) -> SpecialTokens:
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
        if not limits.HasField("keep_tokens"):
            self.reject_too_long(text, limits, field)
            return text
        length = self._length_beyond(text, limits.keep_tokens + MARGIN_TOKENS, from_start=limits.keep_start)
        return text if length is None else text[:length] if limits.keep_start else text[-length:]

    def reject_too_long(self, text: str, limits: PromptLimits, field: str) -> None:
        """It reads little more than fits. A short text passes, so that its refusal can state the number of tokens."""
        most = limits.context_len
        if len(text) > most * self._longest_piece:
            size, param = f"{len(text)} characters", "input_text"
        elif len(text) > _CHEAP_CHARACTERS and self._length_beyond(text, most, from_start=True):
            size, param = f"more than {most} tokens", "input_tokens"
        else:
            return
        if limits.only_tokenizing:
            raise InvalidRequest(f"{field} has {size}; the most is {most} tokens (--max-tokenize-tokens).", param=param)
        raise PromptTooLong.of(most, f"{field} gives {size}", param=param)

    def _length_beyond(self, text: str, num_tokens: int, *, from_start: bool) -> int | None:
        """How many characters from one end surely make more than `num_tokens`. None if the whole may be needed.

        Counting window by window takes little memory. A text that probably fits is not counted, since it would be
        tokenized twice.
        """
        if len(text.encode()) <= min(num_tokens * _BYTES_PER_TOKEN, _MAX_UNCOUNTED_BYTES):
            return None
        width, count = min(max(num_tokens * _BYTES_PER_TOKEN, _MIN_WINDOW), _MAX_WINDOW), 0
        for read in range(width, len(text), width):
            window = text[read - width : read] if from_start else text[-read : len(text) - read + width]
            if (count := count + len(self.encode_batch([window])[0]) - _TOKENS_PER_CUT) > num_tokens:
                return read
        return None
