"""Renders sample conversations, to learn what a template lets through to the prompt."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tercet_render.formats.messages import text_part
from tercet_render.formats.sandbox import TemplateFailed

Render = Callable[[dict[str, Any]], str]
"""One template, from its variables to its text."""

_WORD = "tercetprobe"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
_OPENINGS = (("user",), ("system", "user"))


def shows_user(render: Render, *, takes_parts: bool) -> bool | None:
    """None if the template takes none of the samples. The last roles are those of a scoring template."""
    extras: list[dict[str, Any]] = [{}, {"tools": [_tool("f")], "documents": [{"title": "A", "text": "A."}]}]
    roles = (*_OPENINGS, ("query", "document"))
    return _shown(render, [_chat(each, each[-1], takes_parts) | extra for extra in extras for each in roles])


def shows_system(render: Render, *, takes_parts: bool) -> bool:
    return bool(_shown(render, [_chat(("system", "user"), "system", takes_parts)]))


def shows_tools(render: Render, *, takes_parts: bool) -> bool | None:
    return _shown(render, [_chat(roles, "", takes_parts) | {"tools": [_tool(_WORD)]} for roles in _OPENINGS])


def first_lost_document(render: Render, documents: list[dict[str, Any]]) -> int | None:
    """A document is shown if its `text` is, or else its longest string."""
    keys = {index: key for index, document in enumerate(documents) if (key := _text_key(document)) is not None}
    marked = list(documents)
    for index, key in keys.items():
        marked[index] = documents[index] | {key: f"{_WORD}{index}x"}
    shown = {rest.partition("x")[0] for rest in render({"documents": marked}).lower().split(_WORD)[1:]}
    return next((index for index in keys if str(index) not in shown), None)


def _text_key(document: dict[str, Any]) -> str | None:
    lengths = {key: len(value) for key, value in document.items() if isinstance(value, str)}
    return "text" if "text" in lengths else max(lengths, key=lengths.__getitem__, default=None)


def _tool(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": "A.", "parameters": _PARAMETERS}}


def _chat(roles: Sequence[str], probed: str, takes_parts: bool) -> dict[str, Any]:
    texts = {role: _WORD if role == probed else "A." for role in roles}
    turns = [{"role": role, "content": [text_part(text)] if takes_parts else text} for role, text in texts.items()]
    return {"messages": turns, "tools": None, "add_generation_prompt": True}


def _shown(render: Render, samples: list[dict[str, Any]]) -> bool | None:
    shown = None
    for text in _rendered(render, samples):
        if shown := _WORD in text.lower():
            break
    return shown


def _rendered(render: Render, samples: list[dict[str, Any]]) -> Iterator[str]:
    for variables in samples:
        with contextlib.suppress(TemplateFailed):
            yield render(variables)
