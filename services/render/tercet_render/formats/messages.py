"""The one shape of message that every format starts from."""

import json
from typing import Any

from tercet.runtime.errors import InvalidRequest
from tercet.runtime.settings import RenderSettings
from tercet.v1.render_pb2 import TOOL_CHOICE_NONE, PromptLimits
from tercet_render.formats.base import Chat
from tercet_render.tokenizer import Tokenizer

Message = dict[str, Any]

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_SHORT_ID_LEN = 9
_SHORTEST_CUT = 16


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def _part(part: Message) -> Message:
    if part["type"] == "prompt_embeds":
        return {key: part[key] for key in ("type", "first_row", "num_rows")}
    return {"type": "image"} if part["type"] == "image" else text_part(part["text"])


def images(turns: list[Message]) -> list[int]:
    """The `index` of each image in messages that are not yet normalized."""
    contents = [turn["content"] for turn in turns if isinstance(turn.get("content"), list)]
    return [part["index"] for content in contents for part in content if part["type"] == "image"]


def _arguments(call: Message) -> dict[str, Any] | str:
    """An object, or else the text as it was."""
    text = arguments_text(call)
    try:
        parsed = json.loads(text)
        json.dumps(parsed, ensure_ascii=False).encode()  # an escape may stand for half of a surrogate pair
    except (ValueError, RecursionError):
        return text
    return parsed if isinstance(parsed, dict) else text


def normalize(message: Message, *, short_call_ids: bool = False, parse_arguments: bool = True) -> Message:
    """A copy with no null values, whose content is a list of parts, and whose reasoning is under every name."""
    result = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    content = result.get("content", [])
    result["content"] = [text_part(content)] if isinstance(content, str) else [_part(part) for part in content]
    if (reasoning := result.get("reasoning", result.get("reasoning_content"))) is not None:
        result |= dict.fromkeys(REASONING_KEYS, reasoning)
    for given in message.get("tool_calls") or ():
        call = given | {"function": dict(given["function"])}
        if parse_arguments:
            call["function"]["arguments"] = _arguments(call)
        if short_call_ids and isinstance(call.get("id"), str):
            call["id"] = call["id"][-_SHORT_ID_LEN:]
        result.setdefault("tool_calls", []).append(call)
    if short_call_ids and isinstance(result.get("tool_call_id"), str):
        result["tool_call_id"] = result["tool_call_id"][-_SHORT_ID_LEN:]
    return result


def texts(message: Message) -> list[str]:
    """The parts of a normalized message, for the formats that take nothing but text."""
    if any("text" not in part for part in message["content"]):
        raise InvalidRequest("This model's prompt format cannot hold prompt_embeds.", param="prompt_embeds")
    return [part["text"] for part in message["content"]]


def bound(
    turns: list[Message], tools: list[dict[str, Any]], tokenizer: Tokenizer, limits: PromptLimits
) -> list[Message]:
    """Before tokenizing, refuse normalized messages that cannot fit, or cut what truncation surely would."""
    joined = "".join(text for turn in turns for text in texts(turn))
    if not limits.HasField("keep_tokens"):
        calls = (call for turn in turns for call in turn.get("tool_calls", ()))
        descriptions = (tool["function"].get("description") or "" for tool in tools)
        values = (text for call in calls for text in _strings(_arguments(call)))
        tokenizer.refuse_hopeless("".join([joined, *descriptions, *values]), limits, "messages")
        return turns
    left = kept = len(tokenizer.clip(joined, limits, "messages"))
    order, result = slice(None, None, 1 if limits.keep_start else -1), []
    for turn in turns[order]:
        parts = []
        for text in texts(turn)[order]:
            # Some formats move the system's text to the last turn, and refuse a message that is empty.
            length = kept if turn["role"] in ("system", "developer") else max(left, _SHORTEST_CUT)
            parts.append(text_part(text[:length] if limits.keep_start else text[-length:]))
            left -= len(text)
        result.append(turn | {"content": parts[order]})
    return result[order]


def _strings(arguments: dict[str, Any] | str) -> list[str]:
    """Formats differ in how they write the rest."""
    return [arguments] if isinstance(arguments, str) else [v for v in arguments.values() if isinstance(v, str)]


def arguments_text(call: Message) -> str:
    """Clients write a call without arguments as null or as an empty string."""
    if isinstance(given := call["function"].get("arguments"), str):
        return given if given.strip() else "{}"
    return json.dumps({} if given is None else given, ensure_ascii=False)


def shown_tools(chat: Chat, settings: RenderSettings) -> list[dict[str, Any]]:
    return [] if chat.tool_choice == TOOL_CHOICE_NONE and settings.exclude_tools_when_tool_choice_none else chat.tools
