"""A conversation, and the one shape of message that every format starts from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from tercet.model.media import IMAGE, KINDS
from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import TOOL_CHOICE_NONE, ChatOptions, ToolChoice

Message = dict[str, Any]

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
INSTRUCTING = ("system", "developer")
_SHORT_ID_LEN = 9


class MediaMarker(NamedTuple):
    """What a template writes for a part of one kind. It may leave out what comes before and after."""

    text: str
    before: str = ""
    after: str = ""
    as_text: bool = False  # the template is given the marker, rather than the part

    @property
    def whole(self) -> str:
        return f"{self.before}{self.text}{self.after}"


@dataclass(frozen=True)
class Chat:
    """One conversation and its options, as `render.proto` describes them. A format must not change it."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: ToolChoice.ValueType = TOOL_CHOICE_NONE
    documents: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: str = ""
    template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    return_offsets: bool = False
    media_markers: Mapping[str, MediaMarker] = field(default_factory=dict)  # by kind
    media_texts: Sequence[str] = ()  # what takes the place of a part's marker, by its `index`
    verbatim: bool = False  # a template gets the roles and the kinds of content as they are, and any variables

    @classmethod
    def from_options(cls, options: ChatOptions) -> Self:
        """With no messages yet."""
        return cls(
            messages=[],
            tools=json.loads(options.tools_json or "[]"),
            tool_choice=options.tool_choice or TOOL_CHOICE_NONE,
            documents=json.loads(options.documents_json or "null"),
            variables=json.loads(options.variables_json or "{}"),
            reasoning_effort=options.reasoning_effort,
            template=options.template if options.HasField("template") else None,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
        )


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def _part(part: Message) -> Message:
    if part["type"] == "prompt_embeds":
        return {key: part[key] for key in ("type", "first_row", "num_rows")}
    return media_part(part["type"]) if part["type"] in KINDS else text_part(part["text"])


def media_part(kind: str) -> Message:
    """Some templates know audio and video by a key, rather than by the type."""
    return {"type": kind} if kind == IMAGE else {"type": kind, kind: ""}


def media_parts(turns: list[Message]) -> list[Message]:
    """In messages that are not yet normalized, each has its `index`."""
    contents = [turn["content"] for turn in turns if isinstance(turn.get("content"), list)]
    return [part for content in contents for part in content if part["type"] in KINDS]


def parsed_arguments(call: Message) -> dict[str, Any] | str:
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
    for original in message.get("tool_calls") or ():
        call = original | {"function": dict(original["function"])}
        if parse_arguments:
            call["function"]["arguments"] = parsed_arguments(call)
        if short_call_ids and isinstance(call.get("id"), str):
            call["id"] = call["id"][-_SHORT_ID_LEN:]
        result.setdefault("tool_calls", []).append(call)
    if short_call_ids and isinstance(result.get("tool_call_id"), str):
        result["tool_call_id"] = result["tool_call_id"][-_SHORT_ID_LEN:]
    return result


def is_empty(message: Message) -> bool:
    """Whether a normalized message's content is nothing but whitespace."""
    return all("text" in part and not part["text"].strip() for part in message["content"])


def texts(message: Message) -> list[str]:
    """The parts of a normalized message, for the formats that take nothing but text."""
    if any("text" not in part for part in message["content"]):
        raise InvalidRequest("This model's prompt format cannot hold prompt_embeds.", param="prompt_embeds")
    return [part["text"] for part in message["content"]]


def arguments_text(call: Message) -> str:
    """Clients write a call without arguments as null or as an empty string."""
    if isinstance(original := call["function"].get("arguments"), str):
        return original if original.strip() else "{}"
    return json.dumps({} if original is None else original, ensure_ascii=False)
