"""Tokenizes texts for pooling, reading no more of a long one than is needed."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tercet.model.vocabulary import Vocabulary
from tercet.plugins import Tokens
from tercet.runtime.errors import InvalidRequest
from tercet_render.tokenizers.base import MARGIN_TOKENS, Tokenizer

_CHARACTERS_PER_TOKEN, _GROWTH = 6, 4
_GROUP_CHARACTERS = 1 << 16
_MAX_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN = 1 << 18, 32  # of one text, the greater of these is read at most


class Tokenized(NamedTuple):
    text: str  # the part that was read
    token_ids: list[int]
    whole: bool


def truncate(sequence: list[int], count: int, *, start: bool) -> list[int]:
    """The first `count` items, or the last."""
    return sequence[:count] if start else sequence[max(0, len(sequence) - count) :]


class TextTokenizer:
    """No special tokens are added here. It is also the `TextRenderer` that plugins get."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, *, trusted: bool) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._control_ids = frozenset() if trusted else vocabulary.added_ids - {tokenizer.unk_token_id}
        self.prefix, self.suffix = map(tuple, tokenizer.special_tokens(1).gaps)

    def read(
        self, texts: Iterable[str], needed: int, *, start: bool, raw: bool, prompt: str = ""
    ) -> Iterator[Tokenized]:
        """Of each text, all the tokens, or well over `needed` from one end. A raw text may hold control tokens, and so
        may the `prompt` that goes before each.

        Texts are read a group at a time, so that a caller who refuses one does not pay for all the rest.
        """
        enough, group, size = needed + MARGIN_TOKENS, [], 0
        for text in texts:
            group.append(text)
            if (size := size + min(len(text), enough * _CHARACTERS_PER_TOKEN)) >= _GROUP_CHARACTERS:
                yield from self._read_group(group, enough, start=start, raw=raw, prompt=prompt)
                group, size = [], 0
        yield from self._read_group(group, enough, start=start, raw=raw, prompt=prompt)

    def _read_group(self, texts: list[str], enough: int, *, start: bool, raw: bool, prompt: str) -> Iterator[Tokenized]:
        """No count of characters is enough by itself: WordPiece makes nothing of whitespace, and one token of a long
        word."""
        most, width = max(_MAX_CHARACTERS, enough * _MAX_CHARACTERS_PER_TOKEN), enough * _CHARACTERS_PER_TOKEN
        prompt_ids = self._tokenizer.encode(prompt) if prompt else []
        pending, items = list(dict.fromkeys(texts)), {}
        while pending:
            parts = [text[:width] if start else text[-width:] for text in pending]
            encoded = self._tokenizer.encode_batch([prompt + part for part in parts])
            for text, part, token_ids in zip(pending, parts, encoded, strict=True):
                if not raw and self.num_control(token_ids) > self.num_control(prompt_ids):
                    token_ids = prompt_ids + self._tokenizer.encode_literally(part).token_ids
                if (whole := len(text) <= width) or len(token_ids) >= enough:
                    items[text] = Tokenized(prompt + part, token_ids, whole)
            pending = [text for text in pending if text not in items and width < most]
            width = min(width * _GROWTH, most)
        for text in texts:
            if text not in items:
                message = f"{most} of its {len(text)} characters give hardly any tokens, and no more are read."
                raise InvalidRequest(f"{message} Shorten it.", param="input_text")
            yield items[text]

    def num_control(self, token_ids: list[int]) -> int:
        """Of the tokens that a caller's text must not give."""
        return sum(map(self._control_ids.__contains__, token_ids))

    def cut(self, item: Tokenized, count: int, *, start: bool) -> Tokenized:
        """The first or last `count` tokens of what was read, as text too."""
        if len(item.token_ids) <= count:
            return item
        token_ids = truncate(item.token_ids, count, start=start)
        if token_ids and (offsets := self.tokenize(item.text).offsets):
            text = item.text[: offsets[count - 1][1]] if start else item.text[offsets[-count][0] :]
        else:
            text = self._vocabulary.decode(token_ids)
        return Tokenized(text, token_ids, whole=True)

    def tokenize(self, text: str) -> Tokens:
        encoded = self._tokenizer.tokenize(text, special=False, offsets=True)
        return Tokens(*(self._tokenizer.encode_literally(text) if self.num_control(encoded.token_ids) else encoded))
