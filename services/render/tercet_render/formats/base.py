"""What the render service needs of a prompt format, and the checks that formats share."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any, Protocol

from tercet.model.media import KINDS
from tercet.runtime.errors import InvalidRequest, quoted
from tercet.runtime.settings import RenderSettings
from tercet.v1.render_pb2 import TOOL_CHOICE_NONE, PromptLimits
from tercet.v1.reply_format_pb2 import ReplyFormat
from tercet_render.messages import Chat, Message, media_parts, parsed_arguments, text_part, texts
from tercet_render.tokenizers.base import Encoded, Tokenizer

_MIN_CLIPPED_LEN = 16
_FIELD = "chat_template_kwargs"
_OWN_FIELDS = ("documents", "instruction")
_REASONING_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort")
_MAX_UNREAD = 64


class ChatFormat(Protocol):
    """Called from several threads at once."""

    reply_format: ReplyFormat
    end_markers: tuple[str, ...]  # tokens that end a reply, beyond those in the model's configuration
    short_call_ids: bool
    template_texts: dict[str, str]  # by name; empty for a format that is code

    def encode(self, chat: Chat, limits: PromptLimits) -> Encoded:
        """The limits only bound the work: the caller truncates. A mistake in the chat raises a `RequestError`."""


def shown_tools(chat: Chat, settings: RenderSettings) -> list[dict[str, Any]]:
    return [] if chat.tool_choice == TOOL_CHOICE_NONE and settings.exclude_tools_when_tool_choice_none else chat.tools


def clip_messages(
    turns: list[Message], tools: list[dict[str, Any]], tokenizer: Tokenizer, limits: PromptLimits
) -> list[Message]:
    """Before tokenizing, refuse normalized messages that cannot fit, or cut what truncation surely would."""
    if media_parts(turns):  # nothing may be cut from around them
        own = [turn | {"content": [part for part in turn["content"] if part["type"] not in KINDS]} for turn in turns]
        clip_messages(own, tools, tokenizer, PromptLimits(context_len=limits.context_len))
        return turns
    joined = "".join(text for turn in turns for text in texts(turn))
    if not limits.HasField("keep_tokens"):
        calls = (call for turn in turns for call in turn.get("tool_calls", ()))
        descriptions = (tool["function"].get("description") or "" for tool in tools)
        values = (text for call in calls for text in _strings(parsed_arguments(call)))
        tokenizer.reject_too_long("".join([joined, *descriptions, *values]), limits, "messages")
        return turns
    left = kept = len(tokenizer.clip(joined, limits, "messages"))
    order, result = slice(None, None, 1 if limits.keep_start else -1), []
    for turn in turns[order]:
        parts = []
        for text in texts(turn)[order]:
            # Some formats move the system's text to the last turn, and refuse a message that is empty.
            length = kept if turn["role"] in ("system", "developer") else max(left, _MIN_CLIPPED_LEN)
            parts.append(text_part(text[:length] if limits.keep_start else text[-length:]))
            left -= len(text)
        result.append(turn | {"content": parts[order]})
    return result[order]


def _strings(arguments: dict[str, Any] | str) -> list[str]:
    """Formats differ in how they write the rest."""
    return [arguments] if isinstance(arguments, str) else [v for v in arguments.values() if isinstance(v, str)]


def misspelling(name: str, known: Collection[str]) -> str | None:
    """The known name that this unknown one was surely meant to be."""
    return None if name in known else next(iter(difflib.get_close_matches(name, known, 1, cutoff=0.85)), None)


def holds_text(value: Any) -> bool:
    return isinstance(value, str | list | dict) and bool(value)


def check_variables(variables: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuse text that the prompt would drop. An unread switch passes, as clients send the same to every model."""
    unread = [name for name in variables if name not in known and name not in _REASONING_SWITCHES]
    if len(unread) > _MAX_UNREAD:
        raise InvalidRequest(f"{_FIELD} has {len(unread)} keys that this model's prompt never reads.", param=_FIELD)
    for name in unread:
        has_text = holds_text(variables[name])
        if has_text and name in _OWN_FIELDS:
            raise InvalidRequest(f"This model's prompt has no place for {name}; put the text in the input.", param=name)
        if (meant := misspelling(name, known)) or has_text:
            advice = f"did you mean {meant!r}?" if meant else "remove it."
            raise InvalidRequest(f"This model's prompt never reads {quoted(name)} of {_FIELD}; {advice}", param=_FIELD)
