"""Refuses the template variables that would be lost in silence."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from tercet.runtime.errors import InvalidRequest, quoted

_FIELD = "chat_template_kwargs"
_OWN_FIELDS = ("documents", "instruction")
_REASONING_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort")
_MOST_UNREAD = 64


def misspelling(name: str, known: Collection[str]) -> str | None:
    """The known name that this unknown one was surely meant to be."""
    return None if name in known else next(iter(difflib.get_close_matches(name, known, 1, cutoff=0.85)), None)


def check(variables: Mapping[str, Any], known: Collection[str]) -> None:
    """Clients send the same switches to every model, so one that this model lacks is let through. Text is not."""
    unread = [name for name in variables if name not in known and name not in _REASONING_SWITCHES]
    if len(unread) > _MOST_UNREAD:
        raise InvalidRequest(f"{_FIELD} has {len(unread)} keys that this model's prompt never reads.", param=_FIELD)
    for name in unread:
        has_text = isinstance(variables[name], str | list | dict) and bool(variables[name])
        if has_text and name in _OWN_FIELDS:
            raise InvalidRequest(f"This model's prompt has no place for {name}; put the text in the input.", param=name)
        if (meant := misspelling(name, known)) or has_text:
            advice = f"did you mean {meant!r}?" if meant else "remove it."
            raise InvalidRequest(f"This model's prompt never reads {quoted(name)} of {_FIELD}; {advice}", param=_FIELD)
