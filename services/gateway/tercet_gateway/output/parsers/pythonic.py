"""Calls written as a Python list: `[f(a=1), g()]`.

The literals are translated token by token. `ast` would recurse on nesting, warn about escapes, and refuse a
parameter named `from`.
"""

import re
import sys
from dataclasses import dataclass

import orjson

from tercet_gateway.output.parsers.answer import CallFormat, ToolsByName
from tercet_gateway.output.parsers.json_text import mend_surrogates, quote, scan_string
from tercet_gateway.output.parsers.reader import Reader, Step

_WORD = re.compile(r"[\w.+-]*")
_INTEGER = re.compile(r"-?(0|[1-9][0-9]*)")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-7]{1,3}|.)", re.DOTALL)
_ESCAPED = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_CONSTANTS = {"True": "true", "False": "false", "None": "null", "true": "true", "false": "false", "null": "null"}
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_QUOTES = ("'", '"')


@dataclass(slots=True)
class _Bracket:
    closing: str
    index: int  # of its opening, among the JSON's parts
    has_comma: bool = False


def _unescape(found: re.Match[str]) -> str:
    code = found[1]
    if code[0] in "01234567":
        return chr(int(code, 8))
    if len(code) > 1 and (point := int(code[1:], 16)) <= sys.maxunicode:
        return chr(point)
    return _ESCAPED.get(code, found[0])


def _read_string(reader: Reader, raw: bool) -> Step[str | None]:
    closing = yield from reader.peek()
    reader.advance()
    if (yield from reader.take(closing)):
        if not (yield from reader.take(closing)):
            return '""'
        closing *= 3
    start = reader.position()
    if not (yield from scan_string(reader, closing)):
        return None
    text = reader.since(start).removesuffix(closing)
    return quote(text if raw else mend_surrogates(_ESCAPE.sub(_unescape, text)))


def _read_atom(reader: Reader) -> Step[str | None]:
    """A string, number, constant or `keyword=`, as JSON."""
    word = yield from reader.word(_WORD)
    if word in ("", "r") and (yield from reader.peek()) in _QUOTES:
        return (yield from _read_string(reader, raw=bool(word)))
    if word and (yield from reader.expect("=")):
        return quote(word) + ": "
    if word in _CONSTANTS or _INTEGER.fullmatch(word):
        return _CONSTANTS.get(word, word)
    for kind in (int, float):
        try:
            return repr(kind(word))
        except ValueError:
            continue
    return None


def _read_arguments(reader: Reader) -> Step[str | None]:
    """From after the opening parenthesis. None unless they are all keywords with literal values."""
    parts, brackets = ["{"], [_Bracket(")", 0)]
    while brackets:
        ahead, inner = (yield from reader.look()), brackets[-1]
        if ahead == inner.closing:
            brackets.pop()
            if parts[-1] == ", ":
                parts.pop()
            if not brackets or ahead == "}":
                parts.append("}")
            elif ahead == ")" and not inner.has_comma and len(parts) > inner.index + 1:
                parts[inner.index] = ""  # these parentheses only group
            else:
                parts.append("]")
        elif ahead in (",", ":"):
            inner.has_comma |= ahead == ","
            parts.append(ahead + " ")
        elif parts[-1][-1] not in "[{ ":
            return None  # two numbers in a row would read as one
        elif ahead in _CLOSING:
            brackets.append(_Bracket(_CLOSING[ahead], len(parts)))
            parts.append("{" if ahead == "{" else "[")
        elif atom := (yield from _read_atom(reader)):
            parts.append(atom)
            continue
        else:
            return None
        reader.advance()
    try:
        orjson.loads(arguments := "".join(parts))
    except orjson.JSONDecodeError:
        return None
    return arguments


def _read_list(reader: Reader, tools: ToolsByName, marked: bool) -> Step[None]:
    more = yield from reader.expect("[")
    while more:
        yield from reader.look()
        name = yield from reader.word(_WORD)
        if not name or not (marked or name in tools) or not (yield from reader.expect("(")):
            return
        if (arguments := (yield from _read_arguments(reader))) is None:
            return
        reader.open_call(name)
        reader.output.add_arguments(arguments)
        more = yield from reader.expect(",")
        if (yield from reader.expect("]")):
            reader.accept()
            if (yield from reader.expect("<|python_end|>")):
                reader.accept()
            return


PYTHONIC = CallFormat(_read_list, "<|python_start|>", ("<|python_end|>",), bare="[")
