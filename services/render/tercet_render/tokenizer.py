"""The model's tokenizer."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from tercet.errors import InvalidRequest, StartupError
from tercet.v1.render_pb2 import GetVocabularyResponse, PromptLimits

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others, in order, as characters from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


def _decoder_types(decoder: dict[str, Any] | None) -> Iterator[str]:
    if decoder:
        yield decoder["type"]
        for step in decoder.get("decoders", []):
            yield from _decoder_types(step)


class Tokenizer:
    """Safe to share among threads, since nothing changes the underlying tokenizer's settings after loading."""

    def __init__(self, folder: Path, *, trust_remote_code: bool = False) -> None:
        try:
            self.hf = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            advice = (
                "set --trust-remote-code"
                if "trust_remote_code" in str(error)
                else "check its files, or set --tokenizer"
            )
            raise StartupError(f"Cannot load the tokenizer; {advice} ({cause}).") from None
        self.hf.model_max_length = 1 << 60  # lengths are checked here; transformers would only log a warning
        self._pieces: dict[str, int] = self.hf.get_vocab()
        self._longest_piece = max(map(len, self._pieces))
        self.encode("a")  # clears any truncation or padding that tokenizer.json came with

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self.hf.encode(text, add_special_tokens=add_special_tokens)  # type: ignore[no-any-return]

    def clip(self, text: str, limits: PromptLimits, field: str) -> str:
        """Bound the work of tokenizing: refuse a text that cannot fit, or drop what truncation surely would."""
        if limits.HasField("keep_tokens"):
            most = 2 * (limits.keep_tokens + 1) * self._longest_piece  # twice, to stay well clear of the cut
            return text[:most] if limits.keep_start else text[-most:]
        if len(text) > limits.context_len * self._longest_piece:
            raise InvalidRequest(
                f"{field} has {len(text)} characters, too many for a context of {limits.context_len} tokens.",
                param="input_text",
            )
        return text

    def vocabulary(self, vocab_size: int) -> GetVocabularyResponse:
        """Each token's bytes, as they read in the middle of a text. Ids that the tokenizer lacks have none."""
        decoder = getattr(getattr(self.hf, "backend_tokenizer", None), "decoder", None)
        types = set(_decoder_types(json.loads(decoder.__getstate__()) if decoder else None))
        alphabet, added = _byte_level_alphabet(), self.hf.added_tokens_decoder
        anchor = self.hf.convert_ids_to_tokens(self.encode("a"))
        anchor_len = len(self.hf.convert_tokens_to_string(anchor))

        def spell(piece: str, token_id: int) -> bytes:
            if (byte := _BYTE_TOKEN.fullmatch(piece)) and "ByteLevel" not in types:
                return bytes.fromhex(byte[1])
            if token_id in added:
                return piece.encode()
            if "ByteLevel" in types and all(character in alphabet for character in piece):
                return bytes(alphabet[character] for character in piece)
            return str(self.hf.convert_tokens_to_string([*anchor, piece]))[anchor_len:].encode()

        token_bytes = [b""] * vocab_size
        for piece, token_id in self._pieces.items():
            if token_id < vocab_size:
                token_bytes[token_id] = spell(piece, token_id)
        special = {*self.hf.all_special_ids, *(token_id for token_id, token in added.items() if token.special)}
        return GetVocabularyResponse(
            token_bytes=token_bytes,
            special_token_ids=sorted(token_id for token_id in special if token_id < vocab_size),
            adds_leading_space=b"".join(token_bytes[i] for i in self.encode("a") if i < vocab_size).startswith(b" "),
        )
