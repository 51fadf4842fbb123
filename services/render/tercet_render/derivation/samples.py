"""Has a template write assistant turns that are made of probe values, and cuts each out of the rendering."""

import json
import re
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from tercet_render.messages import REASONING_KEYS, Message, text_part
from tercet_render.templates.probes import Template
from tercet_render.templates.sandbox import TemplateError

# No template has these words of its own, and no filter for JSON or XML changes them.
QUESTION, REASONING, CONTENT, RESULT = "Qzquestion", "Qzreasoning", "Qzcontent", "Qzresult"
NAMES = ("qzfirst", "qzsecond")
IDS = ("qzCallOne", "qzCallTwo")  # nine letters, as Mistral's templates demand
ARGUMENTS: dict[str, Any] = {
    "qza": "Qzone",
    "qzb": "Qztwo",
    "qzc": 4711,
    "qzd": True,
    "qze": ["Qzitem"],
    "qzf": {"qzg": "Qzmember"},
    "qzh": "Qz <&\nawkward",
}
"""In alphabetical order, since some templates sort them."""

_STRING = {"type": "string", "description": "A."}
_PROPERTIES = dict.fromkeys(ARGUMENTS, _STRING) | {
    "qzc": _STRING | {"type": "integer"},
    "qzd": _STRING | {"type": "boolean"},
    "qze": _STRING | {"type": "array", "items": _STRING},
    "qzf": _STRING | {"type": "object", "properties": {"qzg": _STRING}},
}
FUNCTIONS = [
    {"name": name, "description": "A.", "parameters": {"type": "object", "properties": _PROPERTIES, "required": []}}
    for name in NAMES
]
_PLAIN = {"parameters": {"type": "object", "properties": {"qza": _STRING}, "required": []}}
_TOOL_LISTS = [
    [{"type": "function", "function": function | change} for function in FUNCTIONS] for change in ({}, _PLAIN)
]
_SWITCHES = ("enable_thinking", "thinking")


def with_placeholders(sample: str) -> str:
    """In place of the calls' names and ids."""
    return re.sub("|".join(IDS), "{id}", re.sub("|".join(NAMES), "{name}", sample))


class CallStyle(NamedTuple):
    """What a template needs before it shows a call."""

    answered: bool  # the turn is followed by the results
    arguments_as_text: bool
    no_content: str | None = ""  # what stands for content when there is none
    name_in_id: bool = False  # the id is `functions.NAME:INDEX`, and is shown in place of the name


CALL_STYLES = [CallStyle(answered, as_text) for answered in (False, True) for as_text in (False, True)]
"""The last turn comes first, since its form is the one that a model is trained to write."""


class Sampler:
    """Every sample begins where the user's question ends. None means that the template refused."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self._no_reasoning: dict[str, str] = {}
        for tools, thinks, has_system in product((*_TOOL_LISTS, None), (True, None), (False, True)):
            self._tools, self._thinks = tools, thinks
            self._opening = [self._message("system", "A.")] * has_system + [self._message("user", QUESTION)]
            if (prompt := self._render([], generate=True)) is not None:
                break
        self.prompt = prompt or ""
        """The whole prompt of a question, with tools and with reasoning turned on."""
        self.generation_prompt = _after_question(prompt)
        if self.answer() is None:  # it may demand that every turn has the field, if only an empty one
            self._no_reasoning = dict.fromkeys(REASONING_KEYS, "")

    def prompt_without_tools(self) -> str:
        return self._render([], generate=True, tools=None) or ""

    def generation_prompt_without_thinking(self) -> str | None:
        return _after_question(self._render([], generate=True, **self._switches(False)))

    def answer(self, *, reasoning: str = "", followed: bool = False) -> str | None:
        turns = [self._message("assistant", CONTENT, reasoning)] + [self._message("user", RESULT)] * followed
        return _after_question(self._render(turns))

    def calls(
        self,
        style: CallStyle,
        arguments: Sequence[dict[str, Any]],
        *,
        reasoning: str = "",
        content: str = "",
        ids: Sequence[str] = IDS,
    ) -> str | None:
        """One call for each of `arguments`."""
        calls, results = [], []
        for index, (name, call_id, values) in enumerate(zip(NAMES, ids, arguments, strict=False)):
            call_id = f"functions.{name}:{index}" if style.name_in_id else call_id
            function = {"name": name, "arguments": json.dumps(values) if style.arguments_as_text else values}
            calls.append({"id": call_id, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": call_id, "name": name, "content": RESULT})
        turn = self._message("assistant", content or style.no_content, reasoning) | {"tool_calls": calls}
        return _after_question(self._render([turn, *results] if style.answered else [turn]))

    def _message(self, role: str, text: str | None, reasoning: str = "") -> Message:
        content = [text_part(text)] if text and self.template.takes_parts else text
        fields = dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else self._no_reasoning
        return {"role": role, "content": content, **(fields if role == "assistant" else {})}

    def _switches(self, on: bool | None) -> dict[str, Any]:
        return {} if on is None else dict.fromkeys(_SWITCHES, on)

    def _render(self, turns: list[Message], *, generate: bool = False, **variables: Any) -> str | None:
        own = {"messages": [*self._opening, *turns], "tools": self._tools, "add_generation_prompt": generate}
        try:
            return self.template.render(own | self._switches(self._thinks) | variables)
        except TemplateError:
            return None


def _after_question(text: str | None) -> str | None:
    return None if text is None or QUESTION not in text else text.rpartition(QUESTION)[2].partition(RESULT)[0]
