"""Sample conversations, whose texts are marks that can be found again in a prompt."""

import re
from collections.abc import Callable
from typing import Any

from tercet_render.messages import Message, text_part

Tool = dict[str, Any]
Render = Callable[[list[Message], list[Tool], bool], str | None]
"""A format's prompt for normalized messages, tools and `add_generation_prompt`, or None if it refuses them."""

FUNCTION, ARGUMENT = "lookup", "query"
_FIRST = 73_910_000_000
_MARK = re.compile(r"7391\d{7}")
_PRINTED_PART = re.compile(r"""["']type["']: ?["'](?:text|thinking)["']""")


def number_mark(number: int) -> int:
    return _FIRST + number


def mark(number: int) -> str:
    return f"m{number_mark(number)}"


def find_marks(prompt: str | None) -> dict[int, int]:
    """Where each mark first is. A prompt that prints a list of parts as data shows none."""
    if prompt is None or _PRINTED_PART.search(prompt):
        return {}
    return {int(found[0]) - _FIRST: found.start() for found in reversed(list(_MARK.finditer(prompt)))}


def shows(prompt: str | None, *numbers: int) -> bool:
    return find_marks(prompt).keys() >= set(numbers)


def turn(role: str, number: int | None, **fields: Any) -> Message:
    return {"role": role, "content": [] if number is None else [text_part(mark(number))], **fields}


def call(number: int, call_id: str = "", name: str = FUNCTION) -> Message:
    function = {"name": name, "arguments": {ARGUMENT: mark(number)}}
    return {"id": call_id or f"call{number:05}", "type": "function", "function": function}


def result(number: int | None, answered: Message) -> Message:
    return turn("tool", number, tool_call_id=answered["id"], name=answered["function"]["name"])


def tool(description: str = "Looks it up.") -> Tool:
    properties = {ARGUMENT: {"type": "string", "description": "What to find."}}
    parameters = {"type": "object", "properties": properties, "required": [ARGUMENT]}
    return {"type": "function", "function": {"name": FUNCTION, "description": description, "parameters": parameters}}


def one_call(call_id: str = "", name: str = FUNCTION, **fields: Any) -> list[Message]:
    """A question, a call and its result, with the marks 0, 1 and 2. `fields` are the calling turn's."""
    made = call(1, call_id, name)
    return [turn("user", 0), turn("assistant", None, tool_calls=[made]) | fields, result(2, made)]
