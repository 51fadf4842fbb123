"""Learns about a template, from its source and by rendering sample conversations with it."""

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any

from tercet.runtime.errors import InvalidRequest
from tercet_render.messages import text_part
from tercet_render.templates.sandbox import TemplateError
from tercet_render.templates.sources import TemplateSource

Render = Callable[[dict[str, Any]], str]
"""One template, from its variables to its text."""

_WORD = "tercetprobe"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
_OPENINGS = (("user",), ("system", "user"))


@dataclass(frozen=True)
class Template:
    source: TemplateSource
    takes_parts: bool
    names: frozenset[str]  # the variables that it reads
    render: Render = field(compare=False)


def shows_user(template: Template) -> bool | None:
    """None if the template takes none of the samples. The last roles are those of a scoring template."""
    extras: list[dict[str, Any]] = [{}, {"tools": [_tool("f")], "documents": [{"title": "A", "text": "A."}]}]
    roles = (*_OPENINGS, ("query", "document"))
    return _shown(template, [_chat(template, each, each[-1]) | extra for extra in extras for each in roles])


def with_needed_variables(template: Template) -> Template:
    """Some templates fail without a variable that transformers does not give, or on its `tools` of None."""

    def render(variables: dict[str, Any]) -> str:
        tools = variables.get("tools") or []
        listed = json.dumps([tool.get("function", tool) for tool in tools], ensure_ascii=False, indent=2)
        supplied = {"functions": listed, "datetime": date.today().strftime("%b %d %Y")}
        return template.render(
            {k: v for k, v in supplied.items() if k in template.names} | variables | {"tools": tools}
        )

    supplying, samples = replace(template, render=render), [_chat(template, roles, "user") for roles in _OPENINGS]
    return supplying if _shown(template, samples) is None and _shown(supplying, samples) else template


def check_documents(render: Render, documents: list[dict[str, Any]]) -> None:
    """Refuse a document that the prompt drops. One is shown if its `text` is, or else its longest string."""
    keys = {index: key for index, document in enumerate(documents) if (key := _text_key(document)) is not None}
    marked = list(documents)
    for index, key in keys.items():
        marked[index] = documents[index] | {key: f"{_WORD}{index}x"}
    shown = {rest.partition("x")[0] for rest in render({"documents": marked}).lower().split(_WORD)[1:]}
    if (lost := next((index for index in keys if str(index) not in shown), None)) is not None:
        message = f"The chat template leaves the text of documents[{lost}] out; check its keys, or put it in a message."
        raise InvalidRequest(message, param="documents")


def _text_key(document: dict[str, Any]) -> str | None:
    lengths = {key: len(value) for key, value in document.items() if isinstance(value, str)}
    return "text" if "text" in lengths else max(lengths, key=lengths.__getitem__, default=None)


def _tool(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": "A.", "parameters": _PARAMETERS}}


def _chat(template: Template, roles: Sequence[str], probed: str) -> dict[str, Any]:
    texts, as_parts = {role: _WORD if role == probed else "A." for role in roles}, template.takes_parts
    turns = [{"role": role, "content": [text_part(text)] if as_parts else text} for role, text in texts.items()]
    return {"messages": turns, "tools": None, "add_generation_prompt": True}


def _shown(template: Template, samples: list[dict[str, Any]]) -> bool | None:
    shown = None
    for variables in samples:
        with contextlib.suppress(TemplateError):
            if shown := _WORD in template.render(variables).lower():
                break
    return shown
