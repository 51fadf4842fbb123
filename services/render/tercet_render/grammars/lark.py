"""Writes llguidance's Lark, for markup that mixes text with tokens of its own.

Its lexer takes the longest match and never goes back: given `"ab" "cd" | "abce"`, it refuses `abcd`. So all the text
from one choice to the next must be one lexeme, which `Lark.sequence` sees to.
"""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from llguidance import LLTokenizer, regex_to_lark

from tercet.model.vocabulary import Vocabulary
from tercet.replies.markup import split_markers
from tercet.replies.writer import PLACEHOLDER
from tercet.schemas.dialect import WHITESPACE

_MAX_BYTES = 16 << 20
_FIRST_TAG = re.compile(r".*?(?:>+|\w\])", re.DOTALL)


class Pattern(NamedTuple):
    """An expression of a Lark terminal."""

    source: str


Piece = str | int | Pattern
"""Literal text, a token's id, or a pattern of text."""

ANYTHING = Pattern("/(?s:.*)/")


def regex(source: str) -> Pattern:
    return Pattern(f"/{regex_to_lark(source, 'dw')}/")


def concatenation(*parts: str | Pattern) -> Pattern:
    return Pattern(" ".join(map(_operand, parts)))


def union(options: Iterable[str | Pattern]) -> Pattern:
    return Pattern(" | ".join(map(_operand, options)))


def intersection(patterns: Iterable[Pattern], *, without: Iterable[str | Pattern] = ()) -> Pattern:
    return Pattern(" & ".join([*map(_operand, patterns), *(f"~{_operand(item)}" for item in without)]))


def _operand(part: str | Pattern) -> str:
    return f"({part.source})" if isinstance(part, Pattern) else json.dumps(part).replace("\x7f", "\\u007f")


class Tokens:
    """A vocabulary's added tokens, as grammars see them."""

    def __init__(self, tokenizer: LLTokenizer, vocabulary: Vocabulary, reserved: Collection[int]) -> None:
        """`reserved` are the tokens of the model's markup, and those that end a reply."""
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        opaque = {token for token in vocabulary.added_ids if tokenizer.is_special_token(token)}
        self.textual = sorted(opaque - vocabulary.special_ids - set(reserved))
        """Text to the model, such as Gemma's `<table>`, although no pattern matches them."""
        spellings = "|".join(re.escape(vocabulary.token_text(token)) for token in opaque)
        self.spelled = re.compile(spellings or "(?!)")

    def pieces(self, markup: str, **values: str | Pattern) -> list[Piece]:
        """The values of its placeholders stay text, whatever they spell."""
        pieces: list[Piece] = []
        for position, part in enumerate(PLACEHOLDER.split(markup)):
            if position % 2:
                pieces.append(values[part])
            else:
                pieces += (self._vocabulary.markers.get(text, text) for text in split_markers(part, self._vocabulary))
        return [piece for piece in pieces if piece != ""]

    def trigger(self, markup: str, **values: str | Pattern) -> Pattern | None:
        """The text after which this markup has surely begun: its first tag. None if no text can be mistaken for it."""
        pieces = self.pieces(markup.strip(), **values)
        if pieces and isinstance(first := pieces[0], int):
            is_opaque = self._tokenizer.is_special_token(first)
            return None if is_opaque else concatenation(self._vocabulary.token_text(first))
        parts: list[str | Pattern] = []
        for piece in pieces:
            if isinstance(piece, int):
                return None
            if isinstance(piece, str) and piece not in values.values() and (tag := _FIRST_TAG.match(piece)):
                return concatenation(*parts, tag[0])
            parts.append(piece)
        return concatenation(*parts) if parts else None


class Lark:
    """One grammar, as it is written. Its methods return expressions for the bodies of rules."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # by body
        self._numbers, self._size = itertools.count(), 0

    def source(self, start: str) -> str:
        text = "\n".join([f"start: {start}", *self._lines])
        # Text that is the only way on is forced as the tokenizer would split it. If a tool's name or schema spells an
        # added token, that would be the token, which no text matches.
        return '%llguidance {"no_forcing": true}\n' + text if self.tokens.spelled.search(text) else text

    def new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def define(self, name: str, body: str) -> str:
        self._size += len(body)
        if self._size > _MAX_BYTES:
            raise ValueError(f"its grammar would be larger than {_MAX_BYTES} bytes")
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, *alternatives: str) -> str:
        body = " | ".join(alternative.strip() or '""' for alternative in dict.fromkeys(alternatives))
        if body not in self._names:
            self._names[body] = self.define(self.new_name(), body)
        return self._names[body]

    def terminal(self, pattern: Pattern) -> Pattern:
        """The same pattern, by a name."""
        if (key := f"terminal {pattern.source}") not in self._names:
            self._names[key] = self.define(self.new_name().upper(), pattern.source)
        return Pattern(self._names[key])

    def json(self, schema: dict[str, Any]) -> str:
        options = {"x-guidance": {"whitespace_pattern": WHITESPACE}}
        return self.rule(f"%json {json.dumps(schema | options, ensure_ascii=False)}")

    def sequence(self, *pieces: Piece) -> str:
        symbols = []
        for is_token, run in itertools.groupby(
            (piece for piece in pieces if piece != ""), lambda p: isinstance(p, int)
        ):
            parts: list[Any] = list(run)
            symbols += (
                [f"<[{token}]>" for token in parts] if is_token else [self.terminal(concatenation(*parts)).source]
            )
        return " ".join(symbols)

    def markup(self, markup: str, **values: str | Pattern) -> str:
        return self.sequence(*self.tokens.pieces(markup, **values))

    def text_without(self, *triggers: Pattern | None) -> Pattern:
        found = (concatenation(ANYTHING, trigger, ANYTHING) for trigger in dict.fromkeys(triggers) if trigger)
        return self.terminal(intersection([ANYTHING], without=found))

    def free_text(self, text: Pattern, then: Sequence[Piece] = (), *, not_starting: Iterable[Pattern] = ()) -> str:
        """Any of this text, with textual tokens in it, and then some markup."""
        starts = [concatenation(regex(r"\s*"), start, ANYTHING) for start in not_starting]
        first = self.terminal(intersection([text], without=starts)) if starts else text
        if not self.tokens.textual:
            return self.sequence(first, *then)
        token = self.rule(f"<[{','.join(map(str, self.tokens.textual))}]>")
        broken = f"{first.source} {token} ({text.source} {token})* {self.sequence(text, *then)}"
        return self.rule(self.sequence(first, *then), broken)
