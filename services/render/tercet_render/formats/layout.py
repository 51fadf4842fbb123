"""Gives normalized messages to a Jinja template in the forms that it reads: of content, arguments and reasoning."""

import enum
import itertools
import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from tercet.model.media import KINDS
from tercet_render.fitting import samples
from tercet_render.fitting.samples import Tool, find_marks, mark, one_call, shows, turn
from tercet_render.messages import INSTRUCTING, REASONING_KEYS, Message, is_empty, text_part
from tercet_render.templates.probes import Template
from tercet_render.templates.sandbox import TemplateError, TemplateLimitError

_REASONING_NAME = re.compile(r"""[."'](\w*(?:think|thought|reason|plan)\w*)""")
_MAX_REASONING_NAMES = 8
_AS_PART = ""
_NO_REASONING = dict.fromkeys(REASONING_KEYS, "")

Spell = Callable[[Message], str]
"""The text that stands for a part."""


class _Content(enum.Enum):
    STRING = enum.auto()
    PARTS = enum.auto()
    NULL = enum.auto()


class _CallForm(NamedTuple):
    no_text: _Content  # the content of a turn that has only calls
    arguments_as_text: bool
    result: _Content


class Layout:
    """Each form is found by rendering samples, when a history first needs it. The usual one is kept where it works."""

    def __init__(self, template: Template, variables: dict[str, Any], *, probes: bool, probes_content: bool) -> None:
        self._template, self._variables, self._probes = template, variables, probes
        self._usual = _Content.PARTS if template.takes_parts else _Content.STRING
        self._forms = list(dict.fromkeys([self._usual, *([_Content.STRING, _Content.PARTS] * probes_content)]))
        # As in vLLM, a tool's result is one string, since even templates that loop over parts expect that of it.
        self._usual_call = _CallForm(self._usual, False, _Content.STRING)

    def lay_out(self, message: Message, spell: Spell) -> Message:
        role = message["role"]
        if role == "developer" and "developer" not in self._template.source.text:
            message = message | {"role": "system"}
        if role == "tool":
            return _with_content(message, self._call_form.result, spell)
        if "tool_calls" in message:
            laid_out = self._calling(message, self._call_form, None if is_empty(message) else self._beside_calls, spell)
        elif role == "assistant":
            laid_out = _with_content(message, self._assistant, spell)
        else:
            return _with_content(message, self._system if role in INSTRUCTING else self._user, spell)
        if message.get("reasoning") and self._reasoning_name is not None:
            return _with_reasoning(laid_out, self._reasoning_name, message["reasoning"])
        return laid_out

    def render_sample(self, turns: list[Message], tools: list[Tool], add_generation_prompt: bool) -> str | None:
        return self._try([self.lay_out(message, _spell) for message in turns], tools, add_generation_prompt)

    def completed(self, messages: list[Message]) -> list[Message]:
        """With the empty reasoning that some templates demand of every answer."""
        if not any(message["role"] == "assistant" for message in messages) or not self._demands_reasoning:
            return messages
        return [_NO_REASONING | message if message["role"] == "assistant" else message for message in messages]

    @cached_property
    def _demands_reasoning(self) -> bool:
        if not self._probes or not _REASONING_NAME.search(self._template.source.text):
            return False
        question, answer = (_with_content(turn(role, 0), self._usual) for role in ("user", "assistant"))
        without, given = (self._render([question, one, question], [], True) for one in (answer, _NO_REASONING | answer))
        return without is None and given is not None

    def _try(self, messages: list[Message], tools: list[Tool], add_generation_prompt: bool = True) -> str | None:
        return self._render(self.completed(messages), tools, add_generation_prompt)

    def _render(self, messages: list[Message], tools: list[Tool], add_generation_prompt: bool) -> str | None:
        own = {"messages": messages, "tools": tools or None, "add_generation_prompt": add_generation_prompt}
        try:
            return self._template.render(self._variables | own)
        except TemplateLimitError:
            raise
        except TemplateError:
            return None

    def _first_form(self, sample: Callable[[_Content], list[Message]], *numbers: int) -> _Content:
        if not self._probes or len(self._forms) == 1:
            return self._usual
        return next((form for form in self._forms if shows(self._try(sample(form), []), *numbers)), self._usual)

    def _question(self, number: int) -> Message:
        return _with_content(turn("user", number), self._user)

    @cached_property
    def _user(self) -> _Content:
        return self._first_form(lambda form: [_with_content(turn("user", 0), form)], 0)

    @cached_property
    def _system(self) -> _Content:
        return self._first_form(lambda form: [_with_content(turn("system", 1), form), self._question(0)], 1)

    @cached_property
    def _assistant(self) -> _Content:
        answer = turn("assistant", 1)
        return self._first_form(lambda form: [self._question(0), _with_content(answer, form), self._question(2)], 1)

    @cached_property
    def _beside_calls(self) -> _Content:
        return self._first_form(lambda form: self._one_call(self._call_form, form), 1, 3)

    @cached_property
    def _call_form(self) -> _CallForm:
        tools = [samples.tool()] if "tools" in self._template.names else []
        no_text = list(dict.fromkeys([self._usual, _Content.STRING, _Content.NULL]))
        for result in (_Content.STRING, _Content.PARTS) if self._probes else ():
            forms = [_CallForm(empty, as_text, result) for as_text, empty in itertools.product((False, True), no_text)]
            prompts = {form: self._try(self._one_call(form), tools) for form in forms}
            if flaws := {form: _flaws(str(prompt), form) for form, prompt in prompts.items() if shows(prompt, 1, 2)}:
                return min(flaws, key=flaws.__getitem__)
        return self._usual_call

    @cached_property
    def _reasoning_name(self) -> str | None:
        """None if the template reads one of the usual names, or no reasoning at all."""
        names = dict.fromkeys(_REASONING_NAME.findall(self._template.source.text))
        if not names or not self._probes:
            return None
        answered = [self._question(0), _with_content(turn("assistant", 1), self._assistant)]
        histories = (answered, self._one_call(self._call_form))

        def is_read(name: str) -> bool:
            given = ([first, _with_reasoning(own, name, mark(4)), *rest] for first, own, *rest in histories)
            return any(shows(self._try(messages, [], False), 4) for messages in given)

        if any(name in names and is_read(name) for name in REASONING_KEYS):
            return None
        others = [name for name in names if name not in REASONING_KEYS][:_MAX_REASONING_NAMES]
        return next(filter(is_read, [*others, *([_AS_PART] if "thinking" in names else [])]), None)

    def _one_call(self, form: _CallForm, text: _Content | None = None) -> list[Message]:
        _, calling, result = one_call(content=[text_part(mark(3))] if text else [])
        return [self._question(0), self._calling(calling, form, text, _spell), _with_content(result, form.result)]

    @staticmethod
    def _calling(message: Message, form: _CallForm, text: _Content | None, spell: Spell) -> Message:
        if form.arguments_as_text:
            message = message | {"tool_calls": list(map(_with_arguments_as_text, message["tool_calls"]))}
        return _with_content(message, text or form.no_text, spell)


def _flaws(prompt: str, form: _CallForm) -> tuple[int, ...]:
    """Worst first: Python's own spelling of the arguments or of null, and an empty turn after the calls."""
    positions = find_marks(prompt)
    printed = f"{{'{samples.ARGUMENT}': '{mark(1)}'}}" in prompt
    return printed, form.arguments_as_text, prompt.count("None"), positions[2] - positions[1]


def _spell(part: Message) -> str:
    return str(part.get("text", ""))


def _with_content(message: Message, form: _Content, spell: Spell = _spell) -> Message:
    parts = message["content"]
    if form == _Content.NULL:
        return message | {"content": None}
    if form == _Content.PARTS:
        return message | {"content": [part if part["type"] in KINDS else text_part(spell(part)) for part in parts]}
    content = "".join(
        f"\n{text}" if index and "text" in parts[index] and "text" in parts[index - 1] else text
        for index, text in enumerate(map(spell, parts))
    )
    return message | {"content": content}


def _with_arguments_as_text(call: Message) -> Message:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _with_reasoning(laid_out: Message, name: str, reasoning: str) -> Message:
    if name != _AS_PART:
        return {name: reasoning} | laid_out
    content = laid_out["content"] or []
    parts = [text_part(content)] if isinstance(content, str) else content
    return laid_out | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}
