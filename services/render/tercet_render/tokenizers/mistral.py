"""A tokenizer that mistral-common loads: Tekken, or SentencePiece for older models."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mistral_common.tokens.tokenizers import mistral
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from tercet.runtime.errors import InvalidRequest, StartupError
from tercet.v1.render_pb2 import GetVocabularyResponse
from tercet_render.tokenizers.base import BYTE_TOKEN, Encoded, SpecialTokens, Tokenizer

_MARKER = re.compile(r"\[/?[A-Z][A-Z_0-9]+\]")


class MistralTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        try:
            self.mistral: Any = mistral.MistralTokenizer.from_file(path)
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            raise StartupError(f"Cannot load {path.name}; check it, or set --tokenizer-mode hf ({cause}).") from None
        self._inner = self.mistral.instruct_tokenizer.tokenizer
        self._pieces: list[str] = self._inner.vocab()
        self._longest_piece = max(map(len, self._pieces))
        self.eos_token_id = self._inner.eos_id
        self.special = {self._pieces[token_id]: token_id for token_id in self._inner.special_ids}
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, self.special))})")
        # SentencePiece files have markers, such as [REFERENCE_DOC_1], that text turns into.
        self._spellings = {
            token_id: [self._pieces.index(letter) for letter in piece]
            for token_id, piece in enumerate([] if isinstance(self._inner, Tekkenizer) else self._pieces)
            if _MARKER.fullmatch(piece) and piece not in self.special
        }

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        token_ids: list[int] = [self._inner.bos_id] if add_special_tokens else []
        try:
            for index, piece in enumerate(self._special_pattern.split(text)):
                token_ids += [self.special[piece]] if index % 2 else self._inner.encode(piece, bos=False, eos=False)
        except ValueError:  # Tekken's pattern gives up on a very long run of whitespace
            raise InvalidRequest("The tokenizer cannot split this text.", param="prompt") from None
        return token_ids

    def encode_literally(self, text: str) -> Encoded:
        return Encoded(self.spell_out(self._inner.encode(text, bos=False, eos=False)))

    def special_tokens(self, num_texts: int) -> SpecialTokens:
        return SpecialTokens([[self._inner.bos_id], *[[]] * num_texts], [b"\0", *[b""] * num_texts], [0] * num_texts)

    def spell_out(self, token_ids: list[int]) -> list[int]:
        """Turn the markers that came from text back into text."""
        if self._spellings.keys().isdisjoint(token_ids):
            return token_ids
        return [letter for token_id in token_ids for letter in self._spellings.get(token_id, [token_id])]

    def vocabulary(self, vocab_size: int) -> GetVocabularyResponse:
        def spell(token_id: int, piece: str) -> bytes:
            if isinstance(self._inner, Tekkenizer):
                return self._inner.id_to_byte_piece(token_id, SpecialTokenPolicy.KEEP)
            byte = BYTE_TOKEN.fullmatch(piece)
            return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()

        token_bytes = [spell(*token) for token in enumerate(self._pieces[:vocab_size])]
        special = sorted(token_id for token_id in self.special.values() if token_id < vocab_size)
        return GetVocabularyResponse(
            token_bytes=token_bytes + [b""] * (vocab_size - len(token_bytes)),
            special_token_ids=special,
            added_token_ids=sorted([*special, *(token_id for token_id in self._spellings if token_id < vocab_size)]),
            adds_leading_space=not isinstance(self._inner, Tekkenizer),
        )

    def pieces(self, token_ids: Sequence[int]) -> list[str]:
        return [self._pieces[token_id] if 0 <= token_id < len(self._pieces) else "" for token_id in token_ids]

    def info(self) -> dict[str, Any]:
        return {
            "tokenizer_class": "MistralTokenizer",
            "version": self._inner.version.value,
            "bos_token": self._pieces[self._inner.bos_id],
            "eos_token": self._pieces[self._inner.eos_id],
            "chat_template": None,
        }
