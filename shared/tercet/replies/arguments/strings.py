"""Reads a quoted string of JSON or Python, and mends what models get wrong in one."""

import json
import re
import sys

from tercet.replies.markup import TOKENS
from tercet.replies.patterns import GAP, Ahead, Choice, Pattern, Run, any_of
from tercet.replies.reader import Reader, Sink, Step

QUOTES = ('"', "'")

_PLAIN = re.compile(rf"""[^"'\\\x00-\x1f{TOKENS}]*""")
_NUMBERED = re.compile(
    r"\\(?:(?P<pair>u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})|(?P<unit>u[0-9a-fA-F]{4})"
    r"|(?P<hex>x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8})|(?P<octal>[0-7]{1,3}))"
)
_LONGEST_ESCAPE = 12
_PYTHON_ESCAPES = {"a": "\a", "v": "\v", "\n": "", "/": "\\/"}
_KEY = Run(re.compile(r"""[^=\n"'(),]{1,256}"""))
_MARKUP_OR_END: list[Pattern] = [(GAP, Ahead(re.compile(rf"[{TOKENS}]|\Z"))), (GAP, "</"), (GAP, "<|")]

# A quote ends a string only if one of these follows. Any other is a quote that the model forgot to escape.
AFTER_VALUE = any_of(
    [
        (Ahead(re.compile(r"[,:=)\]}]")),),
        (GAP, Ahead(re.compile(r"[,:=)\]}\s]"))),
        *_MARKUP_OR_END,
        (GAP, '"', _KEY, '"', GAP, ":"),  # it forgot the comma
    ]
)
_NEXT_KEYWORD: list[Pattern] = [(GAP, ",", GAP, _KEY, "="), (GAP, ",", GAP, ")"), (GAP, Ahead(re.compile(r"\Z")))]
AFTER_KEYWORD = any_of([*_NEXT_KEYWORD, (GAP, ")")])
AFTER_KEYWORD_IN_LIST = any_of(
    [*_NEXT_KEYWORD, (GAP, ")", GAP, Ahead(re.compile(r"[,\]]"))), *((GAP, ")", *rest) for rest in _MARKUP_OR_END)]
)


def read_string(
    reader: Reader, sink: Sink, after: Choice[None] = AFTER_VALUE, *, python: bool = False, raw: bool = False
) -> Step[bool]:
    """Streams the inside of the string that is next, as JSON spells it. Says whether the string closed."""
    quote = yield from reader.peek()
    is_triple = (yield from reader.peek(2)) == quote * 2 and (yield from reader.peek(3)) == quote * 3
    reader.skip(closing := quote * 3 if is_triple else quote)
    while True:
        yield from reader.stream(_PLAIN, sink)
        if not (ahead := (yield from reader.peek())):
            return False
        if ahead == "\\":
            yield from _read_escape(reader, sink, python or quote == "'", raw)
            continue
        closes = ahead == quote and (yield from reader.peek(len(closing))) == closing
        if closes and (yield from reader.find(after, len(closing))):
            reader.skip(closing)
            return True
        reader.skip(ahead)
        sink(reader.quote(ahead)[1:-1])


def read_text(reader: Reader) -> Step[str | None]:
    """The value of the string that is next, if one is."""
    parts: list[str] = []
    if (yield from reader.look()) in QUOTES and (yield from read_string(reader, parts.append)):
        return unquote("".join(parts))
    return None


def unquote(inside: str) -> str:
    text: str = json.loads(f'"{inside}"')
    return text


def _read_escape(reader: Reader, sink: Sink, python: bool, raw: bool) -> Step[None]:
    """A backslash that escapes nothing, as in a regular expression or a path, stands for itself."""
    escape = yield from reader.peek(2)
    code, value = escape[1:], None
    if raw or not code:
        value = "" if reader.is_cut and not code else escape
    elif python and code in _PYTHON_ESCAPES:
        value = _PYTHON_ESCAPES[code]
    elif code == "'":
        value = code
    elif code == "u" or (python and code in "xU01234567"):
        ahead = yield from reader.peek(_LONGEST_ESCAPE)
        found = _NUMBERED.match(ahead)
        if reader.is_cut and len(ahead) < _LONGEST_ESCAPE and re.fullmatch(r"[\\\w]*", ahead):
            escape, value = ahead, ""
        elif found is None:
            value = escape
        elif escape := found[0]:
            point = int(found["octal"], 8) if found["octal"] else int(escape[2:6] if code == "u" else escape[2:], 16)
            if not found["pair"] and (0xD800 <= point <= 0xDFFF or point > sys.maxunicode):
                value = "\ufffd"  # UTF-8 cannot carry it
            elif code != "u":
                value = chr(point)
    elif code not in '"\\/bfnrt':
        value = escape
    reader.skip(escape)
    sink(escape if value is None else reader.quote(value)[1:-1])
