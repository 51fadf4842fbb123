"""Keeps a caller's text from becoming a marker: characters are swapped for placeholders while the template runs."""

import enum
import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tercet.runtime.errors import InvalidRequest
from tercet_render.messages import REASONING_KEYS, Message

# Characters that `Mask.placeholder` is asked for, to mark places in the text. No marker or word starts with them.
EMBEDS, CUT, ARGUMENTS = "\0", "\1", "\2"
# Rare ideographs. Unlike private-use characters they are printable, so `repr` leaves them as they are.
_PLACEHOLDERS = range(0x20000, 0x2A6D0)
_ANY_PLACEHOLDER = re.compile("[\U00020000-\U0002a6cf]")
_JSON_ESCAPED = re.compile(r"\\\\ud(8[4-6][0-9a-f])\\\\ud([c-f][0-9a-f]{2})")
_REPLY_MARKUP = re.compile("think|tool.call", re.IGNORECASE)
_PUNCTUATION = re.compile(r"^[\W_]+|[\W_]+$")
# Templates look these up, so masking them would only hide what the other names do.
_STRUCTURE = {"role", "content", "type", "text", "name", "function", "arguments", "tool_calls", *REASONING_KEYS}


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words. It branches like a trie, since some tokenizers have thousands."""
    tails: dict[str, list[str]] = {}
    for word in words:
        tails.setdefault(word[:1], []).append(word[1:])
    branches = [re.escape(head) + _any_of(rest) for head, rest in tails.items() if head]
    if not branches:
        return "" if tails else "(?!)"
    if "" in tails:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


class MaskLevel(enum.IntEnum):
    MARKERS = enum.auto()  # markers that are whole within one string
    BRACKETS = enum.auto()  # also every character with which a marker opens or closes
    NAMES = enum.auto()  # also strings that lack only the brackets, such as `tool_call`


class MarkerPatterns:
    def __init__(self, markers: Mapping[str, int], special: Collection[str]) -> None:
        self.token_ids = markers
        self.pattern = re.compile(_any_of(markers))
        # Not those that open a turn: a reply that quotes one as text may come back as history.
        self.reply_markers = {marker for marker in set(markers) - set(special) if _REPLY_MARKUP.search(marker)}
        self.names = {_PUNCTUATION.sub("", marker) for marker in markers} - {""}
        self.longest = max(map(len, markers), default=0)
        brackets = {end for marker in markers for end in (marker.strip()[0], marker.strip()[-1]) if not end.isalnum()}
        # Only the first character is consumed, so that markers which overlap are all found.
        whole = f"(?={self.pattern.pattern})." if markers else "(?!)"
        self.whole = re.compile(whole, re.DOTALL)
        self.whole_or_bracket = re.compile(f"{_any_of(brackets)}|{whole}", re.DOTALL)


class Mask:
    """For one request. Masking keeps a text's length, and placeholders are characters that `inputs` does not hold."""

    def __init__(self, markers: MarkerPatterns, inputs: Any) -> None:
        self._markers = markers
        text = json.dumps(inputs, ensure_ascii=False)
        escaped = (bytes.fromhex(f"d{high}d{low}").decode("utf-16-be") for high, low in _JSON_ESCAPED.findall(text))
        taken = {*_ANY_PLACEHOLDER.findall(text), *escaped}
        self._free = (character for character in map(chr, _PLACEHOLDERS) if character not in taken)
        self._placeholders: dict[str, str] = {}

    def placeholder(self, character: str) -> str:
        if character not in self._placeholders:
            if (free := next(self._free, None)) is None:
                raise InvalidRequest("The messages hold too many different characters.", param="messages")
            self._placeholders[character] = free
        return self._placeholders[character]

    def unmask(self, text: str) -> str:
        originals = {placeholder: character for character, placeholder in self._placeholders.items()}
        return _ANY_PLACEHOLDER.sub(lambda match: originals.get(match[0], match[0]), text)

    def unescape(self, text: str) -> str:
        """Restore the placeholders that a template wrote as ASCII JSON."""
        if "\\ud8" in text:
            for placeholder in self._placeholders.values():
                text = text.replace(json.dumps(placeholder)[1:-1], placeholder)
        return text

    def value(self, value: Any, level: MaskLevel) -> Any:
        if isinstance(value, str):
            return self._text(value, level)
        if isinstance(value, list):
            return [self.value(item, level) for item in value]
        if isinstance(value, dict):
            return {self._text(key, level): self.value(item, level) for key, item in value.items()}
        return value

    def message(self, message: Message, level: MaskLevel) -> Message:
        own = message["role"] == "assistant"
        prose = self._assistant_text if own else self._text
        result: Message = {}
        for key, value in message.items():
            if key == "role":
                result[key] = value
            elif key == "content":
                result[key] = [
                    part | {"text": prose(part["text"], level)} if "text" in part else part for part in value
                ]
            elif key in REASONING_KEYS and isinstance(value, str):
                result[key] = prose(value, level)
            else:
                result[self._text(key, level)] = self.value(value, level)
        return result

    def _text(self, text: str, level: MaskLevel) -> str:
        markers = self._markers
        if level == MaskLevel.NAMES and self._is_name(text):
            text = "".join(self.placeholder(character) if character.isalnum() else character for character in text)
        pattern = markers.whole if level == MaskLevel.MARKERS else markers.whole_or_bracket
        return pattern.sub(lambda match: self.placeholder(match[0]), text)

    def _is_name(self, text: str) -> bool:
        if len(bare := text.strip()) > self._markers.longest or text in _STRUCTURE:
            return False
        return _PUNCTUATION.sub("", bare) in self._markers.names and not self._markers.pattern.search(text)

    def _assistant_text(self, text: str, level: MaskLevel) -> str:
        """Templates split earlier replies at markers such as `</think>`, which the model wrote as tokens."""
        pieces, start = [], 0
        for match in self._markers.pattern.finditer(text):
            if match[0] in self._markers.reply_markers:
                pieces += [self._text(text[start : match.start()], level), match[0]]
                start = match.end()
        return "".join([*pieces, self._text(text[start:], level)])
