"""Turns a format's markup into patterns that allow for how loosely models write it."""

import re
from collections.abc import Iterable, Iterator, Mapping

from google.protobuf.message import Message

from tercet.model.vocabulary import Vocabulary
from tercet.replies.patterns import GAP, Maybe, Past, Pattern, Run
from tercet.replies.writer import PLACEHOLDER

TOKENS = "\ud800-\udfff"
"""The characters that stand for markers' tokens, as a range. They are surrogates, so no decoded text has them."""

_TAG = rf"\]<\]\w+\[>\[|<[^<>]*>|\[/?[A-Z][A-Z_ ]+\]|[{TOKENS}]"
TAG = re.compile(_TAG)
_PIECE = re.compile(rf"({_TAG}|```\w*|[\[\]])")
_CLOSING_PIECE = re.compile(rf"((?:{_TAG})(?:\w+(?:{_TAG})?)?|```|[\[\]])")
_CONTROL = re.compile(rf"<[|｜]|[{TOKENS}]")
_LOOSE = re.compile(r'(\s+|"|=)')
_QUOTE = Run(re.compile("[\"']?"))
_WORD = re.compile(rf"""[^\s<>"'`(){{}}\[\],;{TOKENS}]{{1,256}}""")
_QUOTED = re.compile(rf'(?!/)[^\n<>"{TOKENS}]{{1,256}}')
_IN_TAG = re.compile(rf"(?!/)[^\n<>{TOKENS}]{{1,256}}")


def split_markers(text: str, vocabulary: Vocabulary) -> list[str]:
    """The added tokens in some markup, and the text between them."""
    return [piece for piece in _finder(_markers_in(text, vocabulary.markers)).split(text) if piece]


def _markers_in(text: str, markers: Iterable[str]) -> list[str]:
    """Some vocabularies also add words and runs of whitespace, which mark nothing."""
    return [one for one in markers if one in text and len(one.strip()) > 1 and not one.strip().isalnum()]


def _finder(markers: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True))) or '(?!)'})")


def _strings(message: Message) -> Iterator[str]:
    for field, value in message.ListFields():
        for item in value if field.is_repeated else [value]:
            if isinstance(item, str):
                yield item
            elif isinstance(item, Message):
                yield from _strings(item)


class Alphabet:
    """Gives each token that a format's markup has a character of its own.

    A reply is then one string, in which such a token differs from text that only spells it.
    """

    def __init__(self, described: Message, markers: Mapping[str, int]) -> None:
        used = _markers_in("\0".join(_strings(described)), markers)
        self._finder = _finder(used)
        self._characters = {marker: chr(0xD800 + number) for number, marker in enumerate(used)}
        self._spellings = {ord(character): marker for marker, character in self._characters.items()}
        self.by_id = {markers[marker]: (marker, character) for marker, character in self._characters.items()}

    def encode(self, markup: str) -> str:
        return self._finder.sub(lambda found: self._characters[found[0]], markup)

    def decode(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._spellings)


def pieces(markup: str) -> list[str]:
    """Its tags, brackets and fences, and the text between them."""
    return [piece.strip() for piece in _PIECE.split(markup) if piece.strip()]


def closing_pieces(markup: str) -> list[str]:
    """The same, but a word stays with its tags, as in `<|close|>call<|sep|>`: alone it might begin the next text."""
    return [piece.strip() for piece in _CLOSING_PIECE.split(markup) if piece.strip()]


def is_tag(piece: str) -> bool:
    return bool(TAG.match(piece))


def is_control(piece: str) -> bool:
    """Whether it begins as no prose or code does."""
    return bool(_CONTROL.match(piece))


def leading_space(markup: str) -> str:
    return markup[: len(markup) - len(markup.lstrip())]


def trailing_space(markup: str) -> str:
    return markup[len(markup.rstrip()) :]


def spelled(markup: str) -> Pattern:
    """Whitespace inside it is free, and so are the quotes of attributes. Whitespace around it is not read."""
    pattern: Pattern = ()
    for piece in pieces(markup):
        pattern += (GAP,) if pattern else ()
        parts = PLACEHOLDER.split(piece)
        for position, part in enumerate(parts):
            if position % 2:
                following = parts[position + 1][:1]
                characters = _QUOTED if following == '"' else _IN_TAG if following == ">" or part == "key" else _WORD
                pattern += (Run(characters, part),)
            else:
                pattern += tuple(atom for text in _LOOSE.split(part) if text for atom in _loose(text))
    return pattern


def _loose(text: str) -> Pattern:
    return (GAP,) if text.isspace() else (_QUOTE,) if text == '"' else (GAP, text, GAP) if text == "=" else (text,)


def part_opening(markup: str) -> Pattern:
    """The opening of reasoning or content. A header such as `<|channel|>final<|message|>` may have more words."""
    found, space = pieces(markup), trailing_space(markup)
    if len(found) > 1 and is_control(found[-1]) and not is_tag(found[-2]):
        return (*spelled(markup.rstrip().removesuffix(found[-1])), Past(found[-1], "=\n"))
    if found and space:
        return (*spelled(markup), space if found[-1][-1].isalnum() else Maybe((space,)))
    return spelled(markup)


def respelled(markup: str) -> list[str]:
    """The markup, and the tags of other formats that models write in its place."""
    return [
        markup,
        re.sub(r"(<\w+)=(\{\w+\})>", r'\1 name="\2">', markup),
        re.sub(r'(<\w+) name="(\{\w+\})">', r"\1=\2>", markup),
        re.sub(r'\s*\w+="\{type\}"', "", markup),
    ]
