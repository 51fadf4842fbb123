"""Tokenizes texts for pooling, reading no more of a long one than is needed."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tercet.model.vocabulary import Vocabulary
from tercet.plugins import Tokens
from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import GetVocabularyResponse
from tercet_render.formats.base import Chat, Encoded
from tercet_render.formats.masking import Markers, Mask, Strength
from tercet_render.tokenizer import Tokenizer

_MARGIN_TOKENS = 128  # cutting a text changes the tokens near the cut
_CHARACTERS_PER_TOKEN, _GROWTH = 6, 4
_GROUP_CHARACTERS = 1 << 16
_MAX_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN = 1 << 18, 32  # of one text, the greater of these is read at most


class Read(NamedTuple):
    text: str  # the part that was read
    token_ids: list[int]
    whole: bool


def ends(sequence: list[int], count: int, *, start: bool) -> list[int]:
    """The first `count` items, or the last."""
    return sequence[:count] if start else sequence[max(0, len(sequence) - count) :]


def _literal_encoder(tokenizer: Tokenizer) -> tuple[Callable[[str], Encoded], int | None]:
    """A slower way to encode, which gives no control tokens; and the unknown token, which any text may give."""
    from tercet_render.formats.strict_encoder import StrictEncoder
    from tercet_render.hf_tokenizer import HfTokenizer

    if not isinstance(tokenizer, HfTokenizer):
        from tercet_render.mistral_tokenizer import MistralTokenizer

        assert isinstance(tokenizer, MistralTokenizer)
        return tokenizer.encode_literally, None
    markers = Markers(tokenizer.markers, tokenizer.special_markers)
    strict = StrictEncoder(tokenizer, markers, trusting=False)

    def encode(text: str) -> Encoded:
        mask = Mask(markers, text)
        masked = mask.value(text, Strength.MARKERS)
        return strict.encode(masked, mask, mask.stand_in("\0"), Chat([], return_offsets=True))

    return encode, tokenizer.hf.unk_token_id


class Texts:
    """No special tokens are added here. It is also the `TextRenderer` that plugins get."""

    def __init__(self, tokenizer: Tokenizer, table: GetVocabularyResponse, *, trusting: bool) -> None:
        self._tokenizer, self._vocabulary = tokenizer, Vocabulary(table)
        self._encode_literally, unknown_id = _literal_encoder(tokenizer)
        self._control_ids = frozenset() if trusting else self._vocabulary.added_ids - {unknown_id}
        self.prefix, self.suffix = map(tuple, tokenizer.frame(1).gaps)

    def read(self, texts: Iterable[str], needed: int, *, start: bool, raw: bool, prompt: str = "") -> Iterator[Read]:
        """Of each text, all the tokens, or well over `needed` from one end. A raw text may hold control tokens, and so
        may the `prompt` that goes before each.

        Texts are read a group at a time, so that a caller who refuses one does not pay for all the rest.
        """
        enough, group, size = needed + _MARGIN_TOKENS, [], 0
        for text in texts:
            group.append(text)
            if (size := size + min(len(text), enough * _CHARACTERS_PER_TOKEN)) >= _GROUP_CHARACTERS:
                yield from self._read_group(group, enough, start=start, raw=raw, prompt=prompt)
                group, size = [], 0
        yield from self._read_group(group, enough, start=start, raw=raw, prompt=prompt)

    def _read_group(self, texts: list[str], enough: int, *, start: bool, raw: bool, prompt: str) -> Iterator[Read]:
        """No count of characters is enough by itself: WordPiece makes nothing of whitespace, and one token of a long
        word."""
        most, width = max(_MAX_CHARACTERS, enough * _MAX_CHARACTERS_PER_TOKEN), enough * _CHARACTERS_PER_TOKEN
        prompt_ids = self._tokenizer.encode(prompt) if prompt else []
        pending, reads = list(dict.fromkeys(texts)), {}
        while pending:
            parts = [text[:width] if start else text[-width:] for text in pending]
            encoded = self._tokenizer.encode_batch([prompt + part for part in parts])
            for text, part, token_ids in zip(pending, parts, encoded, strict=True):
                if not raw and self.num_control(token_ids) > self.num_control(prompt_ids):
                    token_ids = prompt_ids + self._encode_literally(part).token_ids
                if (whole := len(text) <= width) or len(token_ids) >= enough:
                    reads[text] = Read(prompt + part, token_ids, whole)
            pending = [text for text in pending if text not in reads and width < most]
            width = min(width * _GROWTH, most)
        for text in texts:
            if text not in reads:
                message = f"{most} of its {len(text)} characters give hardly any tokens, and no more are read."
                raise InvalidRequest(f"{message} Shorten it.", param="input_text")
            yield reads[text]

    def num_control(self, token_ids: list[int]) -> int:
        """Of the tokens that a caller's text must not give."""
        return sum(map(self._control_ids.__contains__, token_ids))

    def cut(self, read: Read, count: int, *, start: bool) -> Read:
        """The first or last `count` tokens of what was read, as text too."""
        if len(read.token_ids) <= count:
            return read
        token_ids = ends(read.token_ids, count, start=start)
        if token_ids and (offsets := self.tokenize(read.text).offsets):
            text = read.text[: offsets[count - 1][1]] if start else read.text[offsets[-count][0] :]
        else:
            text = self._vocabulary.decode(token_ids)
        return Read(text, token_ids, whole=True)

    def tokenize(self, text: str) -> Tokens:
        encoded = self._tokenizer.encode_with_offsets(text, add_special_tokens=False)
        return Tokens(*(encoded if self._control_ids.isdisjoint(encoded.token_ids) else self._encode_literally(text)))
