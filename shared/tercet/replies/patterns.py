"""Patterns for markup that can tell "no" from "not yet", which regular expressions cannot.

They never backtrack, and each reads a bounded stretch of text. So the answer is the same wherever the input is cut,
and asking again after every token stays cheap.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Generic, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")

_NO, _NOT_YET = -1, -2
_MAX_SKIPPED = 96


class Run(NamedTuple):
    """What an expression of the form `[...]{m,n}` matches, where m is 0 or 1."""

    characters: re.Pattern[str]
    group: str = ""


class Maybe(NamedTuple):
    pattern: "Pattern"


class Ahead(NamedTuple):
    """Reads nothing. The expression is for one character, or `\\Z` for the end of the reply."""

    character: re.Pattern[str]


class Past(NamedTuple):
    """A few characters, none of them among `stops`, and then `text`."""

    text: str
    stops: str


Pattern: TypeAlias = tuple[str | Run | Maybe | Ahead | Past, ...]

GAP = Run(re.compile(r"[ \t\r\n]{0,64}"))
AT_END = Ahead(re.compile(r"\Z"))


class Match(NamedTuple, Generic[T]):
    meaning: T
    text: str
    groups: dict[str, str]


class Undecided:
    """More input is needed."""


UNDECIDED = Undecided()


class Choice(Generic[T]):
    """Patterns, each with what it means. The first that matches wins."""

    def __init__(self, options: Iterable[tuple[Pattern, T]]) -> None:
        meanings: dict[Pattern, T] = {}
        for pattern, meaning in options:
            meanings.setdefault(pattern, meaning)
        self.options = list(meanings.items())

    @cached_property
    def starts(self) -> re.Pattern[str]:
        """Finds where a match may begin. Patterns that do not begin with fixed text cannot be searched for."""
        firsts = {first[0] for (first, *_), _ in self.options if isinstance(first, str)}
        return re.compile(f"[{re.escape(''.join(sorted(firsts)))}]" if firsts else "(?!)")

    def match(self, text: str, at: int, is_all: bool) -> Match[T] | Undecided | None:
        for pattern, meaning in self.options:
            groups: dict[str, str] = {}
            if (end := _match(pattern, text, at, is_all, groups)) != _NO:
                return UNDECIDED if end == _NOT_YET else Match(meaning, text[at:end], groups)
        return None


def any_of(patterns: Iterable[Pattern]) -> Choice[None]:
    return Choice((pattern, None) for pattern in patterns if pattern)


def _match(pattern: Pattern, text: str, at: int, is_all: bool, groups: dict[str, str]) -> int:
    """Where the match ends, or `_NO` or `_NOT_YET`."""
    for atom in pattern:
        if at == len(text) and not is_all:
            return _NOT_YET
        if isinstance(atom, str):
            if not text.startswith(atom, at):
                return _NOT_YET if not is_all and atom.startswith(text[at : at + len(atom)]) else _NO
            at += len(atom)
        elif isinstance(atom, Run):
            if (found := atom.characters.match(text, at)) is None:
                return _NO
            if (at := found.end()) == len(text) and not is_all:
                return _NOT_YET
            if atom.group:
                groups[atom.group] = found[0]
        elif isinstance(atom, Maybe):
            if (end := _match(atom.pattern, text, at, is_all, groups)) == _NOT_YET:
                return end
            at = max(at, end)
        elif isinstance(atom, Ahead):
            if not atom.character.match(text, at):
                return _NO
        elif (at := _past(atom, text, at, is_all)) < 0:
            return at
    return at


def _past(atom: Past, text: str, at: int, is_all: bool) -> int:
    limit = _MAX_SKIPPED + len(atom.text)
    skipped, found, _ = text[at : at + limit].partition(atom.text)
    if any(stop in skipped for stop in atom.stops):
        return _NO
    if found:
        return at + len(skipped) + len(found)
    return _NO if is_all or len(skipped) == limit else _NOT_YET
