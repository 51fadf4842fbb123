"""A tokenizer that transformers loads."""

import codecs
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import normalizers

from tercet.model.checkpoint import gguf_parts, read_json
from tercet.runtime.errors import StartupError
from tercet.v1.render_pb2 import GetVocabularyResponse
from tercet_render.messages import Chat
from tercet_render.templates.sources import template_from_text, templates_from_folder
from tercet_render.tokenizers import saved
from tercet_render.tokenizers.base import BYTE_TOKEN, Encoded, SpecialTokens, Tokenizer
from tercet_render.tokenizers.masking import MarkerPatterns, Mask, MaskLevel
from tercet_render.tokenizers.strict_encoder import StrictEncoder

_JSON_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others, in order, as characters from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


def _is_marker(token: Any) -> bool:
    """Added tokens also serve for runs of whitespace and for plain words, which mean nothing to a template."""
    text = token.content.strip().lstrip("▁")
    is_name = not text[:1].isalnum() and any(map(str.isalpha, text))
    return bool(text) and (token.special or is_name or text.startswith("<|"))  # as Whisper's times do


def _load(folder: Path, trust_remote_code: bool) -> Any:
    import transformers  # it takes a second or two

    # Beside `tekken.json`, transformers would take Mistral's library, and some `tokenizer.json` split text wrongly.
    mistral = {"mistral_format": False, "fix_mistral_regex": True} if (folder / "tekken.json").exists() else {}
    try:
        if gguf_parts(folder):  # the class of some model types would replace its way of splitting text
            return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **mistral)
    except Exception as error:
        for path in filter(Path.exists, map(folder.joinpath, _JSON_FILES)):  # transformers names no file
            read_json(path)
            if path.read_bytes().startswith(codecs.BOM_UTF8):
                raise StartupError(f"transformers cannot read {path}; save it without a byte-order mark.") from None
        cause = " ".join(str(error).split())
        advice = "set --trust-remote-code" if "trust_remote_code" in cause else "check its files, or set --tokenizer"
        raise StartupError(f"Cannot load the tokenizer; {advice} ({cause[:300]}).") from None


class HfTokenizer(Tokenizer):
    """Nothing changes the underlying tokenizer's settings after loading, which is what makes it safe to share."""

    def __init__(
        self, folder: Path, *, trust_remote_code: bool = False, lowercase: bool = False, save: bool = False
    ) -> None:
        """With `save`, `hf` may be a `SavedTokenizer`. A model's own code always runs anew."""
        self.templates = templates_from_folder(folder)
        load = partial(_load, folder, trust_remote_code)
        self.hf = saved.read_or_load(folder, load) if save and not trust_remote_code else load()
        if lowercase:  # as sentence-transformers does it
            if not self.hf.is_fast:
                raise StartupError("do_lower_case needs a tokenizer.json; save the model again.")
            backend = self.hf.backend_tokenizer
            own = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        if texts := {name: source.text for name, source in self.templates.items()}:
            self.hf.chat_template = texts["default"] if texts.keys() == {"default"} else texts
        elif self.hf.chat_template and isinstance(self.hf.chat_template, str):  # the tokenizer's own code has set it
            self.templates = {"default": template_from_text(self.hf.chat_template, self.info()["tokenizer_class"])}
        self.hf.model_max_length = 1 << 60  # lengths are checked here; transformers would only log a warning
        self._pieces: dict[str, int] = self.hf.get_vocab()
        self._longest_piece = max(map(len, self._pieces))
        self.encode("a")  # clears any truncation or padding that tokenizer.json came with
        self.eos_token_id, self.pad_token_id = self.hf.eos_token_id, self.hf.pad_token_id
        self.unk_token_id = self.hf.unk_token_id
        added = {token.content: token for token in self.hf.added_tokens_decoder.values() if _is_marker(token)}
        special = set(self.hf.all_special_tokens)
        self.markers: dict[str, int] = {text: self._pieces[text] for text in added}
        special = {text for text, token in added.items() if token.special or text in special}
        self.marker_patterns = MarkerPatterns(self.markers, special)
        self.strict = StrictEncoder(self, self.hf, self.marker_patterns)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self.hf.encode(text, add_special_tokens=add_special_tokens)  # type: ignore[no-any-return]

    def tokenize(self, text: str, *, special: bool, offsets: bool) -> Encoded:
        if not (offsets and self.hf.is_fast):
            return super().tokenize(text, special=special, offsets=False)
        encoding = self.hf(text, add_special_tokens=special, return_offsets_mapping=True)
        return Encoded(encoding["input_ids"], encoding["offset_mapping"])

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        if not self.hf.is_fast:
            return super().encode_batch(texts)
        return [found.ids for found in self.hf.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_literally(self, text: str) -> Encoded:
        mask = Mask(self.marker_patterns, text)
        return self.strict.encode(mask.value(text, MaskLevel.MARKERS), mask, Chat([], return_offsets=True))

    def special_tokens(self, num_texts: int) -> SpecialTokens:
        probe = self.hf(*["a"] * num_texts, return_special_tokens_mask=True)
        token_ids = probe["input_ids"]
        types = bytes(probe.get("token_type_ids", len(token_ids)))  # zeros, for a model that takes none
        places = [place for place, special in enumerate(probe["special_tokens_mask"]) if not special]
        text_len = len(places) // num_texts
        starts = places[::text_len]
        gaps = list(map(slice, [0, *(start + text_len for start in starts)], [*starts, None]))
        text_types = [types[start] for start in starts]
        return SpecialTokens([token_ids[gap] for gap in gaps], [types[gap] for gap in gaps], text_types)

    def pieces(self, token_ids: Sequence[int]) -> list[str]:
        return [(token_id >= 0 and self.hf.convert_ids_to_tokens(token_id)) or "" for token_id in token_ids]

    def info(self) -> dict[str, Any]:
        return saved.configuration_of(self.hf) | {"chat_template": self.hf.chat_template}

    def vocabulary(self, vocab_size: int) -> GetVocabularyResponse:
        decoder = getattr(getattr(self.hf, "backend_tokenizer", None), "decoder", None)
        types = re.findall(r'"type":"(\w+)"', decoder.__getstate__().decode()) if decoder else []  # of all its steps
        alphabet, added = byte_level_alphabet(), self.hf.added_tokens_decoder
        letters, to_bytes = frozenset(alphabet), str.maketrans(alphabet)
        anchor = [self.hf.convert_ids_to_tokens(token_id) for token_id in self.encode("a")]
        anchor_len = len(self.hf.convert_tokens_to_string(anchor))

        def spell(piece: str, token_id: int) -> bytes:
            if "ByteLevel" not in types and (byte := BYTE_TOKEN.fullmatch(piece)):
                return bytes.fromhex(byte[1])
            if token_id in added:
                return (f" {piece}" if "WordPiece" in types else piece).encode()  # WordPiece spaces out every word
            if "ByteLevel" in types and letters.issuperset(piece):
                return piece.translate(to_bytes).encode("latin-1")
            return str(self.hf.convert_tokens_to_string([*anchor, piece]))[anchor_len:].encode()

        token_bytes = [b""] * vocab_size
        for piece, token_id in self._pieces.items():
            if token_id < vocab_size:
                token_bytes[token_id] = spell(piece, token_id)
        special = {*self.hf.all_special_ids, *(token_id for token_id, token in added.items() if token.special)}
        added_ids = special.union(self.markers.values())
        return GetVocabularyResponse(
            token_bytes=token_bytes,
            special_token_ids=sorted(token_id for token_id in special if token_id < vocab_size),
            added_token_ids=sorted(token_id for token_id in added_ids if token_id < vocab_size),
            adds_leading_space=b"".join(token_bytes[i] for i in self.encode("a") if i < vocab_size).startswith(b" "),
        )
