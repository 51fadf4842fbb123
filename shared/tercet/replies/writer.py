"""Writes a reply as a model of some format would."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tercet.replies.reply import Call, Reply
from tercet.v1 import reply_format_pb2 as pb

PLACEHOLDER = re.compile(r"\{(name|id|index|key|type)\}")
"""Its `split` gives markup and the names of placeholders in turn."""

JSON_TYPES: Mapping[type, str] = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def fill(markup: str, **values: object) -> str:
    """A placeholder that is given no value stays."""
    return PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), markup)


def preamble_of(reply_format: pb.ReplyFormat) -> pb.Delimiters:
    return reply_format.preamble if reply_format.HasField("preamble") else reply_format.content


def write_reply(reply_format: pb.ReplyFormat, reply: Reply) -> str:
    text = ""
    if reply.reasoning:
        text += reply_format.reasoning.opening + reply.reasoning + reply_format.reasoning.closing
    if reply.content or not reply.calls:
        around = preamble_of(reply_format) if reply.calls else reply_format.content
        text += around.opening + reply.content + around.closing
    if reply.calls:
        text += write_calls(reply_format.calls[0], reply.calls)
    return text + reply_format.ending


def write_calls(call_format: pb.CallFormat, calls: Sequence[Call]) -> str:
    """Arguments in JSON are written as they are given. For any other syntax they must parse as an object."""
    written = []
    for index, (name, arguments) in enumerate(calls, call_format.first_index):
        opening, closing = (
            fill(markup, name=name, index=index, id=f"call{index:05}")
            for markup in (call_format.opening, call_format.closing)
        )
        written.append(opening + _arguments(call_format, arguments) + closing)
    return call_format.section_opening + call_format.separator.join(written) + call_format.section_closing


def _arguments(call_format: pb.CallFormat, arguments: str) -> str:
    match call_format.syntax:
        case pb.ARGUMENT_SYNTAX_PYTHON:
            return f"({', '.join(f'{key}={value!r}' for key, value in json.loads(arguments).items())})"
        case pb.ARGUMENT_SYNTAX_BARE_KEYS:
            return _with_bare_keys(json.loads(arguments), call_format.string_delimiter)
        case pb.ARGUMENT_SYNTAX_TAGGED:
            return _tagged(call_format.tagged, list(json.loads(arguments).items()))
    return arguments


def _with_bare_keys(value: Any, delimiter: str) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_with_bare_keys(item, delimiter)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_with_bare_keys(item, delimiter) for item in value) + "]"
    return delimiter + value + delimiter if isinstance(value, str) else json.dumps(value)


def _tagged(tags: pb.TaggedArguments, members: Sequence[tuple[str, Any]]) -> str:
    written = []
    for key, value in members:
        if tags.item_key and isinstance(value, dict):
            text = _tagged(tags, list(value.items()))
        elif tags.item_key and isinstance(value, list):
            text = _tagged(tags, [(tags.item_key, item) for item in value])
        elif not isinstance(value, str):
            text = json.dumps(value, ensure_ascii=False)
        else:
            text = tags.verbatim.opening + value + tags.verbatim.closing if re.search("[<&\n]", value) else value
        type_name = tags.type_names.get(JSON_TYPES[type(value)], "")
        written.append(fill(tags.opening, key=key, type=type_name) + text + fill(tags.closing, key=key))
    return tags.separator.join(written)
