"""Qwen3-Coder's calls: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`."""

import re
from typing import Any

from tercet_gateway.output.parsers.answer import CallFormat, Tools
from tercet_gateway.output.parsers.json_text import quote
from tercet_gateway.output.parsers.reader import END, Reader, Sink, Step
from tercet_gateway.output.parsers.schema_types import as_json, kinds_of

_NAME = re.compile(r"[^<>\n]*")
_AFTER_VALUE = ("</parameter>", "<parameter=", "</function>", "</tool_call>")


def _read_tag(reader: Reader, opening: str) -> Step[str]:
    """The name in the tag that is next, or nothing."""
    if not (yield from reader.expect(opening)):
        return ""
    name = (yield from reader.word(_NAME)).strip()
    return name if name and (yield from reader.take(">")) else ""


def _read_value(reader: Reader, sink: Sink) -> Step[bool]:
    """Says whether the value ended. One newline on each side of it is markup."""
    yield from reader.take("\n")
    reader.accept()
    newline = ""

    def pass_on(text: str) -> None:
        nonlocal newline
        sink(newline + text.removesuffix("\n"))
        newline = "\n" if text.endswith("\n") else ""

    with reader.streaming(pass_on):
        # Models forget the closing tag, so the tags that may follow it end the value too, if they begin a line.
        while (ahead := (yield from reader.until(_AFTER_VALUE))) not in (END, "</parameter>") and not newline:
            reader.advance()
    yield from reader.take("</parameter>")
    reader.accept()
    return ahead != END


def _read_parameters(reader: Reader, schema: Any) -> Step[bool]:
    """Says whether the function ended. If not, its object is left open, so that it cannot pass for a whole one."""
    add, separator = reader.reply.add_arguments, "{"
    while key := (yield from _read_tag(reader, "<parameter=")):
        add(f"{separator}{quote(key)}: ")
        separator = ", "
        if (kinds := kinds_of(schema, key)) == {"string"}:
            add('"')
            if (yield from _read_value(reader, lambda text: add(quote(text)[1:-1]))):
                add('"')
        else:
            parts: list[str] = []
            ended = yield from _read_value(reader, parts.append)
            add(as_json("".join(parts), kinds) if ended else "".join(parts))
    ended = reader.is_blank() and (yield from reader.peek()) in ("</function>", "</tool_call>")
    if ended:
        add("{}" if separator == "{" else "}")
    return ended


def _read_functions(reader: Reader, tools: Tools, marked: bool) -> Step[None]:
    while name := (yield from _read_tag(reader, "<function=")):
        reader.open_call(name)
        if not (yield from _read_parameters(reader, tools.get(name, {}).get("parameters"))):
            return
        yield from reader.take("</function>")
        reader.accept()
    # The opening marker is still pending unless it led to a call.
    if reader.is_blank() and (yield from reader.take("</tool_call>")):
        reader.accept()


XML = CallFormat(_read_functions, "<tool_call>", ("<function=", *_AFTER_VALUE))
