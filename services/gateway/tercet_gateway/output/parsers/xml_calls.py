"""Qwen3-Coder's calls: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`."""

import re
from typing import Any

import orjson

from tercet_gateway.output.parsers.answer import CallFormat, ToolsByName
from tercet_gateway.output.parsers.json_text import quote
from tercet_gateway.output.parsers.reader import END, Reader, Sink, Step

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
    add, separator = reader.output.add_arguments, "{"
    while key := (yield from _read_tag(reader, "<parameter=")):
        add(f"{separator}{quote(key)}: ")
        separator = ", "
        if (kinds := _kinds_of(schema, key)) == {"string"}:
            add('"')
            if (yield from _read_value(reader, lambda text: add(quote(text)[1:-1]))):
                add('"')
        else:
            parts: list[str] = []
            ended = yield from _read_value(reader, parts.append)
            add(_as_json("".join(parts), kinds) if ended else "".join(parts))
    ended = reader.is_blank() and (yield from reader.peek()) in ("</function>", "</tool_call>")
    if ended:
        add("{}" if separator == "{" else "}")
    return ended


def _read_functions(reader: Reader, tools: ToolsByName, marked: bool) -> Step[None]:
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


_KINDS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}


def _follow(node: Any, *path: str) -> Any:
    for key in path:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _kinds_of(parameters: Any, key: str) -> set[str]:
    """The JSON types that a parameter may have: empty for any. The schema is the client's, and may be malformed."""
    if (schema := _follow(parameters, "properties", key)) is None:
        return {"string"}
    kinds: set[str] = set()
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        kinds.update(kind for kind in (schema.get("type"), *_listed(schema.get("type"))) if isinstance(kind, str))
        values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        kinds.update(_KINDS.get(type(value), "string") for value in values)
        for combinator in ("anyOf", "oneOf", "allOf"):
            waiting += _listed(schema.get(combinator))
        if isinstance(reference := schema.get("$ref"), str):
            waiting.append(_follow(parameters, *reference.split("/")[1:]))
    return kinds | {"integer"} if "number" in kinds else kinds


def _as_json(text: str, kinds: set[str]) -> str:
    """A value with the type that its schema asks for. Text that fits none stays a string, for the tool to refuse."""
    # Templates print Python's spelling of the constants.
    literal = _CONSTANTS.get(text.strip().lower(), text.strip())
    try:
        kind = _KINDS[type(orjson.loads(literal))]
    except orjson.JSONDecodeError:
        return quote(text)
    return literal if "string" not in kinds or kind in kinds - {"string"} else quote(text)
