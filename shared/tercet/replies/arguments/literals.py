"""Translates a value written as JSON, as Python or with bare keys into JSON, as it arrives.

Valid JSON with the types of its schema passes unchanged. Slips that have one meaning are mended, and all else passes
as it was written, so that it does not parse. Nothing here recurses on nesting, as `ast` and `json` would.
"""

import json
import math
import re
from dataclasses import dataclass

import orjson

from tercet.replies.arguments.schemas import ANYTHING, Schema
from tercet.replies.arguments.strings import AFTER_KEYWORD, AFTER_VALUE, QUOTES, read_string, unquote
from tercet.replies.markup import TOKENS, Alphabet
from tercet.replies.patterns import Choice, any_of
from tercet.replies.reader import SPACE, Reader, Sink, Step, completed
from tercet.v1.reply_format_pb2 import ReplyFormat

_NO_TOKENS = Alphabet(ReplyFormat(), {})
_WORD = re.compile(rf"""[^\s,:=(){{}}\[\]"'<`{TOKENS}]*""")
_BARE_KEY = re.compile(rf"""[^\n,:=(){{}}\[\]"'<`{TOKENS}]*""")
_MARKUP = re.compile(rf"[<`{TOKENS}]")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?P<fraction>(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)")
_CONSTANTS = {"True": "true", "False": "false", "None": "null", "true": "true", "false": "false", "null": "null"}
_TYPE_BY_FIRST = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_MAX_NUMBER_LEN = 400


@dataclass(slots=True)
class _Bracket:
    is_object: bool
    schema: Schema
    held_at: int | None  # where it begins among the held parts, if what it is shows only at its end
    is_parenthesis: bool
    key: str | None = None  # of the member that is being read
    num_commas: int = 0
    has_value: bool = False  # since the last comma


class LiteralReader:
    """For one value."""

    def __init__(
        self,
        reader: Reader,
        sink: Sink,
        *,
        delimiter: str = "",
        after_keyword: Choice[None] = AFTER_KEYWORD,
        python: bool = False,
    ) -> None:
        self._reader, self._sink, self._after_keyword, self._python = reader, sink, after_keyword, python
        self._delimiter = any_of([(delimiter,)] if delimiter else [])
        self._keeps_spacing = not delimiter
        self._has_keywords = False
        self._brackets: list[_Bracket] = []
        self._held: list[str] = []
        self._num_holding = 0

    def read_arguments(self, schema: Schema) -> Step[bool]:
        """From `{`, or from the `(` of Python's keyword arguments."""
        if (yield from self._reader.peek()) == "(":
            self._has_keywords, self._python, self._keeps_spacing = True, True, False
        self._reader.in_arguments = True
        is_whole = yield from self.read(schema, is_arguments=True)
        self._reader.in_arguments = False
        return is_whole

    def read(self, schema: Schema, *, is_arguments: bool = False) -> Step[bool]:
        """Says whether the value ended. Markup outside a string cuts it off."""
        reader, brackets = self._reader, self._brackets
        separator = ""  # waits, since a comma may turn out to be a trailing one
        while True:
            space = yield from reader.run(SPACE)
            separator += space if brackets and self._keeps_spacing else ""
            ahead, inner = (yield from reader.peek()), brackets[-1] if brackets else None
            is_delimited = bool(self._delimiter.options and (yield from reader.take(self._delimiter)))
            if not is_delimited and (not ahead or _MARKUP.match(ahead) or (inner is None and ahead in ",:=)]}")):
                return False
            if inner is None or is_delimited or ahead not in ",:=)]}":
                if inner and inner.is_object and inner.has_value and ahead in QUOTES and "," not in separator:
                    separator, inner.key, inner.has_value = "," + separator, None, False
                self._add(separator or (" " if inner and inner.has_value else ""))
                place = schema if inner is None else _place(inner)
                if ahead in "{[(" and not is_delimited:
                    self._open(ahead, place, is_arguments and inner is None)
                elif not (yield from self._read_scalar(place, inner, is_delimited)):
                    return False
            elif ahead == ",":
                reader.skip(ahead)
                self._add(separator if "," in separator else "")
                separator = ("" if "," in separator else separator) + ("," if self._keeps_spacing else ", ")
                inner.key, inner.has_value, inner.num_commas = None, False, inner.num_commas + 1
                continue
            elif ahead in ":=":
                reader.skip(ahead)
                self._add(separator + (":" if self._keeps_spacing else ": "))
            else:
                reader.skip(ahead)
                self._add(separator.replace(",", "") if self._keeps_spacing else "")
                self._close()
            separator = ""
            if not brackets:
                return True

    def _add(self, text: str) -> None:
        if self._num_holding:
            self._held.append(text)
        else:
            self._sink(text)

    def _open(self, bracket: str, schema: Schema, is_arguments: bool) -> None:
        self._reader.skip(bracket)
        is_object = bracket == "{" or is_arguments
        is_parenthesis = bracket == "(" and not is_arguments
        is_text = not is_arguments and _wants_string(schema, "object" if is_object else "array")
        held_at = len(self._held) if is_parenthesis or is_text else None
        self._brackets.append(_Bracket(is_object, ANYTHING if is_text else schema, held_at, is_parenthesis))
        self._num_holding += held_at is not None
        self._add("{" if is_object else "[")

    def _close(self) -> None:
        closed = self._brackets.pop()
        if closed.is_parenthesis and closed.has_value and not closed.num_commas:
            self._held[closed.held_at or 0] = ""  # these parentheses only group
        else:
            self._add("}" if closed.is_object else "]")
        if closed.held_at is not None:
            if not closed.is_parenthesis:
                self._held[closed.held_at :] = [self._reader.quote("".join(self._held[closed.held_at :]))]
            self._num_holding -= 1
            if not self._num_holding:
                self._sink("".join(self._held))
                self._held.clear()
        if self._brackets:
            self._brackets[-1].has_value = True

    def _read_scalar(self, schema: Schema, inner: _Bracket | None, is_delimited: bool) -> Step[bool]:
        reader, is_key = self._reader, inner is not None and inner.is_object and inner.key is None
        word = "" if is_delimited else (yield from reader.run(_BARE_KEY if is_key else _WORD))
        ahead = yield from reader.peek()
        if is_delimited or (word in ("", "r", "f") and ahead in QUOTES):
            parts: list[str] = []
            is_held = is_key or bool(schema.types and "string" not in schema.types)
            self._add("" if is_held else '"')
            if not (yield from self._read_string(parts.append if is_held else self._add, word, is_key, is_delimited)):
                self._add('"' + "".join(parts) if is_held else "")
                return False
            text = unquote(inside := "".join(parts))
            retyped = _as_other_than_string(text, schema, ANYTHING) if is_held and not is_key else None
            self._add(retyped or (f'"{inside}"' if is_held else '"'))
        elif not ahead and reader.is_cut:
            return False  # `12` may be the start of `125000`
        else:
            if not word:  # whitespace of a kind that JSON does not have
                reader.skip(word := ahead)
            text = word.strip()
            self._add(reader.quote(text) if is_key else self._spell(word, schema))
        if inner is not None:
            inner.key, inner.has_value = text if is_key else inner.key, not is_key
        return True

    def _read_string(self, sink: Sink, prefix: str, is_key: bool, is_delimited: bool) -> Step[bool]:
        reader = self._reader
        if is_delimited:
            yield from reader.until(self._delimiter, lambda text: sink(reader.quote(text)[1:-1]))
            return bool((yield from reader.take(self._delimiter)))
        after = self._after_keyword if self._has_keywords and len(self._brackets) == 1 and not is_key else AFTER_VALUE
        return (yield from read_string(reader, sink, after, python=self._python, raw=prefix == "r"))

    def _spell(self, word: str, schema: Schema) -> str:
        if (literal := _CONSTANTS.get(word) or _number(word)) is None:
            return self._reader.quote(word) if self._delimiter.options else word
        is_text = literal != "null" and _wants_string(schema, _TYPE_BY_FIRST.get(literal[0], "integer"))
        return f'"{word}"' if is_text else literal


def _place(inner: _Bracket) -> Schema:
    if inner.is_object:
        return ANYTHING if inner.key is None else inner.schema.member(inner.key)
    return inner.schema.item(inner.num_commas)


def _wants_string(schema: Schema, written: str) -> bool:
    return "string" in schema.types and written not in schema.types


def _number(word: str) -> str | None:
    """As JSON spells it, where Python has more ways: `+1`, `.5`, `1_000`."""
    if _NUMBER.fullmatch(word):
        return word
    for kind in (int, float) if len(word) < _MAX_NUMBER_LEN and word.isascii() else ():
        try:
            return repr(value) if math.isfinite(value := kind(word)) else None
        except (ValueError, OverflowError):
            continue
    return None


def parses(text: str) -> bool:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True


def to_json(text: str, schema: Schema) -> str | None:
    """None unless the text is one whole value."""
    reader = Reader(_NO_TOKENS)
    reader.supply(text)
    reader.end()
    parts: list[str] = []
    is_whole = completed(LiteralReader(reader, parts.append).read(schema)) and not completed(reader.look())
    return literal if is_whole and parses(literal := "".join(parts)) else None


def typed(text: str, schema: Schema, inside: Schema) -> str:
    """A value that was written without quotes, as JSON. If it fits no type it is a string, for the tool to refuse."""
    return (not schema.lists(text) and _as_other_than_string(text, schema, inside)) or json.dumps(
        text, ensure_ascii=False
    )


def _as_other_than_string(text: str, schema: Schema, inside: Schema) -> str | None:
    """`inside` types the members of an object or array. Where a string would do, only exact spellings count."""
    text, types = text.strip(), schema.types
    if types and "string" not in types:
        literal = _CONSTANTS.get(text.capitalize()) or _CONSTANTS.get(text.lower() or "null")
        literal = literal or (to_json(text, inside) if text[0] in "{[(\"'" else _number(text))
    else:
        literal = to_json(text, inside) if text.startswith(("{", "[")) else _CONSTANTS.get(text)
        literal = literal or (text if _NUMBER.fullmatch(text) else None)
    if literal is None:
        return None
    number = _NUMBER.fullmatch(literal)
    written = _TYPE_BY_FIRST[literal[0]] if number is None else "number" if number["fraction"] else "integer"
    if written == "number" and "string" not in types and "integer" in types and float(literal).is_integer():
        return literal
    fits = written in types or not types or (written == "null" and "string" not in types and bool(text))
    return literal if fits and written != "string" else None
