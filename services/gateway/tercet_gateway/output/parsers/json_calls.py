"""The formats whose arguments are JSON already: Hermes, Llama 3, Mistral, and the array of a required call."""

import re
from collections.abc import Container

from tercet_gateway.output.parsers.answer import CallFormat, ToolsByName
from tercet_gateway.output.parsers.json_text import read_string, scan_object
from tercet_gateway.output.parsers.reader import Reader, Step

_WORD = re.compile(r"[\w.:/-]*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_IGNORED_KEYS = ("id", "type")


def _stream_arguments(reader: Reader) -> Step[bool]:
    with reader.streaming(reader.output.add_arguments):
        return (yield from scan_object(reader))


def _held_arguments(reader: Reader) -> Step[str | None]:
    """An object, or else what models write in its place: null, or the object inside a string."""
    ahead, start = (yield from reader.look()), reader.position()
    if ahead == "{":
        return reader.since(start) if (yield from scan_object(reader)) else None
    if ahead == '"':
        text = yield from read_string(reader)
        return None if text is None else text.strip() or "{}"
    return "{}" if (yield from reader.word(_WORD)) == "null" else None


def _read_call(reader: Reader, names: Container[str] | None = None) -> Step[bool]:
    """Says whether a whole call was read. A name alone proves little, so it waits for the arguments to begin."""
    name = arguments = None
    if not (yield from reader.expect("{")):
        return False
    while name is None or arguments is None:
        key = yield from read_string(reader)
        if key is None or not (yield from reader.expect(":")):
            return False
        if key == "name" and name is None:
            name = yield from read_string(reader)
            if not name or (names is not None and name not in names):
                return False
        elif key in _ARGUMENT_KEYS and arguments is None:
            if name and (yield from reader.look()) == "{":
                reader.open_call(name)
                return (yield from _stream_arguments(reader)) and (yield from _close_call(reader))
            if (arguments := (yield from _held_arguments(reader))) is None:
                return False
        elif key not in _IGNORED_KEYS or (yield from read_string(reader)) is None:
            return False
        if name and arguments is None and (yield from reader.look()) == "}":
            arguments = "{}"
        if (name is None or arguments is None) and not (yield from reader.expect(",")):
            return False
    reader.open_call(name)
    reader.output.add_arguments(arguments)
    return (yield from _close_call(reader))


def _close_call(reader: Reader) -> Step[bool]:
    while (yield from reader.expect(",")):
        if (yield from read_string(reader)) not in _IGNORED_KEYS or not (yield from reader.expect(":")):
            return False
        if (yield from read_string(reader)) is None:
            return False
    if closed := (yield from reader.expect("}")):
        reader.accept()
    return closed


def _read_array(reader: Reader, tools: ToolsByName, marked: bool) -> Step[None]:
    reader.advance()
    while (yield from _read_call(reader)):
        if (yield from reader.expect("]")):
            reader.accept()
            return
        if not (yield from reader.expect(",")):
            return


def _read_hermes(reader: Reader, tools: ToolsByName, marked: bool) -> Step[None]:
    while (yield from _read_call(reader)):
        pass
    # The opening marker is still pending unless it led to a call.
    if reader.is_blank() and (yield from reader.expect("</tool_call>")):
        reader.accept()


def _read_llama(reader: Reader, tools: ToolsByName, marked: bool) -> Step[None]:
    while (yield from _read_call(reader, None if marked else tools)):
        if (yield from reader.expect(";")):
            reader.accept()


def _read_mistral(reader: Reader, tools: ToolsByName, marked: bool) -> Step[None]:
    if (yield from reader.look()) == "[":
        yield from _read_array(reader, tools, marked)
        return
    if not (name := (yield from reader.word(_WORD))):
        yield from _read_call(reader)
        return
    if (yield from reader.expect("[CALL_ID]")):
        yield from reader.look()
        yield from reader.run(_WORD)
    announced = yield from reader.expect("[ARGS]")
    if (yield from reader.look()) == "{":
        reader.open_call(name)
        yield from _stream_arguments(reader)
    elif announced:
        reader.open_call(name)
        reader.output.add_arguments("{}")


HERMES = CallFormat(_read_hermes, "<tool_call>", ("</tool_call>",))
LLAMA = CallFormat(_read_llama, "<|python_tag|>", bare="{")
MISTRAL = CallFormat(_read_mistral, "[TOOL_CALLS]", ("[CALL_ID]", "[ARGS]"))
REQUIRED = CallFormat(_read_array, bare="[")
