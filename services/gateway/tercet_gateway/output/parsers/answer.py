"""Where in an answer the calls may be."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from tercet_gateway.output.parsers.reader import END, WHITESPACE, Reader, Step

ToolsByName: TypeAlias = Mapping[str, Mapping[str, Any]]  # each tool's `function`, by name


class CallFormat(NamedTuple):
    read: Callable[[Reader, ToolsByName, bool], Step[None]]
    """Reads a group of calls, told whether the opening marker came. It leaves pending what it could not use."""
    opening: str = ""
    other_markers: tuple[str, ...] = ()
    bare: str = ""  # an answer that begins with this character may be calls, even without the opening marker


def read_named(reader: Reader, name: str) -> Step[None]:
    if (yield from reader.look()) != END:
        yield from read_sole_call(reader, name)
    reader.give_back()


def read_sole_call(reader: Reader, name: str) -> Step[None]:
    """All that is left is the arguments."""
    reader.open_call(name)
    if (yield from reader.look()) == END:
        reader.output.add_arguments("{}")
    yield from reader.trimmed(reader.output.add_arguments, WHITESPACE)


def read_with_calls(reader: Reader, calls: CallFormat, tools: ToolsByName) -> Step[None]:
    """Whitespace that touches only calls is markup. Next to text it is part of the text."""
    ahead = yield from reader.look()
    while True:
        num_calls = reader.output.num_calls
        if ahead in (calls.opening, calls.bare):
            marked = yield from reader.take(calls.opening)
            yield from calls.read(reader, tools, marked)
        if reader.output.num_calls > num_calls and reader.is_blank():
            if (ahead := (yield from reader.look())) == END:
                reader.accept()
                return
        elif (ahead := (yield from reader.content((calls.opening,)))) == END:
            return
