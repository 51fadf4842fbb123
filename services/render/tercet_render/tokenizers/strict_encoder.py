"""Tokenizes a masked prompt, so that its unmasked markers become tokens and all the rest is ordinary text."""

import bisect
import functools
import re
import secrets
from typing import Any

import tokenizers

from tercet.runtime.errors import InvalidRequest
from tercet_render.messages import Chat
from tercet_render.tokenizers.base import Encoded, Tokenizer
from tercet_render.tokenizers.masking import EMBEDS, MarkerPatterns, Mask

_ROWS = re.compile(r"(\d{1,9}),(\d{1,9})")
_EMBEDS_ID = -1


class StrictEncoder:
    def __init__(self, tokenizer: Tokenizer, hf: Any, markers: MarkerPatterns) -> None:
        """`hf` is the tokenizer of transformers behind `tokenizer`."""
        self._tokenizer, self._hf, self._markers = tokenizer, hf, markers
        # The unknown token also stands for characters that the vocabulary lacks.
        self._control_ids = set(markers.token_ids.values()) - {hf.unk_token_id}
        self._num_automatic = self._count(tokenizer.encode("", add_special_tokens=True))
        self._secret = secrets.token_hex(12)

    def encode(self, masked: str, mask: Mask, chat: Chat, *, trusted: bool = False) -> Encoded:
        """Each two `EMBEDS` placeholders enclose the first row and the number of rows of some prompt embeddings. If
        `trusted`, text may become control tokens."""
        delimiter = mask.placeholder(EMBEDS)
        if delimiter not in masked and (encoded := self._encode_plainly(masked, mask, chat, trusted)):
            return encoded
        if not self._hf.is_fast:
            raise InvalidRequest(
                "This model's tokenizer can take neither the text of a control token nor prompt_embeds in messages.",
                param="messages",
            )
        sections = masked.split(delimiter)
        if len(sections) > 1:
            return self._encode_with_embeds(sections, mask, chat)
        text, alias_ends, growths = self._aliased(masked, mask)
        token_ids, offsets = self._encode_aliased(text, chat)
        if not chat.return_offsets:
            return Encoded(token_ids)

        def original(place: int) -> int:
            return place - growths[bisect.bisect_right(alias_ends, place)]

        return Encoded(token_ids, [(original(start), original(end)) for start, end in offsets])

    def _count(self, token_ids: list[int]) -> int:
        return sum(map(self._control_ids.__contains__, token_ids))

    def _encode_plainly(self, masked: str, mask: Mask, chat: Chat, trusted: bool) -> Encoded | None:
        """transformers' own ids, unless they hold a marker that the template did not write."""
        text, written = mask.unmask(masked), self._markers.pattern.findall(masked)
        if text != masked and self._markers.pattern.findall(text) != written:
            return None
        encoded = self._tokenizer.tokenize(text, special=chat.add_special_tokens, offsets=chat.return_offsets)
        # A normalizer may turn look-alike characters into a marker.
        allowed = self._count([self._markers.token_ids[marker] for marker in written])
        allowed += self._num_automatic * chat.add_special_tokens
        return encoded if trusted or self._count(encoded.token_ids) <= allowed else None

    def _encode_with_embeds(self, sections: list[str], mask: Mask, chat: Chat) -> Encoded:
        requested = {
            (part["first_row"], part["num_rows"])
            for message in chat.messages
            if isinstance(message.get("content"), list)
            for part in message["content"]
            if part["type"] == "prompt_embeds"
        }
        spans = []
        for section in sections[1::2]:
            if not (match := _ROWS.fullmatch(section)) or (span := (int(match[1]), int(match[2]))) not in requested:
                raise InvalidRequest("The chat template or truncation cut into prompt_embeds.", param="prompt_embeds")
            spans.append(span)
        if len(spans) > 2 * len(requested):
            raise InvalidRequest("The chat template repeats prompt_embeds too often.", param="prompt_embeds")
        texts = [self._aliased(section, mask)[0] for section in sections[::2]]
        token_ids: list[int] = []
        pending = iter(spans)
        for token_id in self._encode_aliased(self._alias(_EMBEDS_ID).join(texts), chat)[0]:
            if token_id == _EMBEDS_ID:
                first_row, num_rows = next(pending)
                token_ids += range(-1 - first_row, -1 - first_row - num_rows, -1)
            else:
                token_ids.append(token_id)
        return Encoded(token_ids)

    def _alias(self, token_id: int) -> str:
        return f"<{self._secret}:{token_id}>"

    def _aliased(self, masked: str, mask: Mask) -> tuple[str, list[int], list[int]]:
        """The text with aliases for its markers, where each ends, and how much longer 0, 1, ... of them make it."""
        ends, growths = [], [0]

        def replace(match: re.Match[str]) -> str:
            alias = self._alias(self._markers.token_ids[match[0]])
            growths.append(growths[-1] + len(alias) - len(match[0]))
            ends.append(match.end() + growths[-1])
            return alias

        return mask.unmask(self._markers.pattern.sub(replace, masked)), ends, growths

    def _encode_aliased(self, text: str, chat: Chat) -> tuple[list[int], list[tuple[int, int]]]:
        copy, real_ids = self._alias_tokenizer
        # Unlike `encode`, this lets other threads run meanwhile.
        (encoding,) = copy.encode_batch([text], add_special_tokens=chat.add_special_tokens)
        token_ids, offsets = [], []
        for token_id, span, automatic in zip(encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True):
            if automatic:
                found = [token_id]
            elif token_id in real_ids:
                found = [real_ids[token_id]]
            elif token_id in self._control_ids:  # some models hold markers among their ordinary pieces too
                found = [piece.id for letter in copy.id_to_token(token_id) for piece in copy.model.tokenize(letter)]
            else:
                found = [token_id]
            token_ids += found
            offsets += [span] * len(found)
        return token_ids, offsets

    @functools.cached_property
    def _alias_tokenizer(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that shares the model's pieces but knows markers only by secret aliases, and its ids' real ones.

        Tokenizing the stretches between markers one by one would not do: SentencePiece puts a space before each.
        """
        hf, backend = self._hf, self._hf.backend_tokenizer
        copy = tokenizers.Tokenizer(backend.model)
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            if (value := getattr(backend, step)) is not None:
                setattr(copy, step, value)
        added = {_EMBEDS_ID: tokenizers.AddedToken(self._alias(_EMBEDS_ID), normalized=False)}
        for token_id, token in hf.added_tokens_decoder.items():
            if token.content in self._markers.token_ids:
                alias = self._alias(token_id)
                token = tokenizers.AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            added[token_id] = token
        copy.add_tokens(list(added.values()))
        return copy, {copy.token_to_id(token.content): token_id for token_id, token in added.items()}
