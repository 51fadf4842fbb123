"""Finds what two pieces of markup have in common, without cutting through a tag or a word."""

import re
from itertools import takewhile
from typing import NamedTuple

TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z][A-Z_ ]*\]")
"""What markers look like. Whether one is a token makes no difference to how it is found."""

_ATOM = re.compile(rf"{TAG.pattern}|\{{(?:name|id|index|key)\}}|\w+|.", re.DOTALL)
# Some formats spell a marker as a word between two tags: `<|open|>call<|sep|>`.
_STARTS_WITH_WORD = re.compile(rf"\w+[^<>\n]*(?:{TAG.pattern})")
_ENDS_WITH_WORD = re.compile(rf"(?:{TAG.pattern})\w+\Z")


def _shared(first: list[str], second: list[str]) -> list[str]:
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def common_prefix(first: str, second: str) -> str:
    atoms = _shared(_ATOM.findall(first), _ATOM.findall(second))
    size = sum(map(len, atoms))
    if atoms and TAG.fullmatch(atoms[-1]) and all(_STARTS_WITH_WORD.match(text, size) for text in (first, second)):
        atoms.pop()
    return "".join(atoms)


def common_suffix(first: str, second: str) -> str:
    atoms = _shared(_ATOM.findall(first)[::-1], _ATOM.findall(second)[::-1])
    rests = [text[: len(text) - sum(map(len, atoms))] for text in (first, second)]
    if len(atoms) > 1 and TAG.fullmatch(atoms[-1]) and all(rests) and any(map(_ENDS_WITH_WORD.search, rests)):
        atoms.pop()
    return "".join(reversed(atoms))


class Repetition(NamedTuple):
    """The markup of a sequence: `before opening item closing separator opening item closing after`."""

    before: str
    opening: str
    closing: str
    separator: str
    after: str


def split_repetition(head: str, gap: str, tail: str) -> Repetition:
    """From the text before the first of two items, between them, and after the second."""
    opening = common_suffix(head, gap)
    if not (opening == head and opening.startswith(" ")):
        opening = opening.lstrip()
    gap = gap.removesuffix(opening)
    closing = common_prefix(gap, tail)
    return Repetition(head.removesuffix(opening), opening, closing, gap[len(closing) :], tail[len(closing) :])
