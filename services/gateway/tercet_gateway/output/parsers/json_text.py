"""Finds where strings and JSON objects end, without recursion and without judging what is in them."""

import json
import re

from tercet_gateway.output.parsers.reader import END, Reader, Step

_IN_STRING = re.compile(r"""[^"'\\]*""")
_IN_OBJECT = re.compile(r'[^"{}]*')


def scan_string(reader: Reader, closing: str = '"') -> Step[bool]:
    """Reads from after the opening quote, and says whether the string closed. A marker in a string is text."""
    num_quotes = 0
    while num_quotes < len(closing):
        if not num_quotes:
            yield from reader.run(_IN_STRING)
        if (ahead := (yield from reader.peek())) == END:
            return False
        reader.advance()
        num_quotes = num_quotes + 1 if ahead == closing[0] else 0
        if ahead == "\\" and (yield from reader.peek()) != END:
            reader.advance()
    return True


def scan_object(reader: Reader) -> Step[bool]:
    """Reads from the opening brace, and says whether it closed. A marker outside a string cuts the object off."""
    depth = 0
    while (ahead := (yield from reader.peek())) in ('"', "{", "}"):
        reader.advance()
        if ahead == '"':
            yield from scan_string(reader)
        else:
            depth += 1 if ahead == "{" else -1
        if depth == 0:
            return True
        yield from reader.run(_IN_OBJECT)
    return False


def read_string(reader: Reader) -> Step[str | None]:
    """The value of the JSON string that is next, if one is."""
    if not (yield from reader.expect('"')):
        return None
    start = reader.position()
    if not (yield from scan_string(reader)):
        return None
    try:
        return mend_surrogates(json.loads('"' + reader.since(start), strict=False))
    except ValueError:
        return None


def mend_surrogates(text: str) -> str:
    """Joins pairs, and replaces the lone ones, which UTF-8 cannot carry."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
