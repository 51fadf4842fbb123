"""The schema of a conversation. Keys beyond these are kept, since a template may read them."""

import base64
from typing import Annotated, Any, Literal, Required, TypeVar, cast

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Tag, with_config
from typing_extensions import TypedDict

from tercet.errors import InvalidRequest, quoted
from tercet_gateway.request import Conversation
from tercet_gateway.schema import TEXT_OR_LIST, Text, at_most

MAX_MESSAGES, MAX_PARTS = 16384, 1024
_PAYLOADS = {"text": "text", "image_url": "image_url", "prompt_embeds": "data"}

_OnePart = TypeVar("_OnePart")
TextOrParts = Annotated[Text | Annotated[list[_OnePart], at_most(MAX_PARTS), Tag("<list>")], TEXT_OR_LIST]
"""A message's content, in any API."""


class _ImageUrl(TypedDict):
    url: str


@with_config(ConfigDict(extra="allow"))
class _Part(TypedDict, total=False):
    type: Required[str]
    text: str
    image_url: Annotated[_ImageUrl, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)]
    data: str


def _check_part(part: _Part) -> _Part:
    if (key := _PAYLOADS.get(part["type"])) is None:
        message = (
            f"messages holds a part of type {quoted(part['type'])}; the supported ones are {', '.join(_PAYLOADS)}."
        )
        raise InvalidRequest(message, param="messages")
    if key not in part:
        raise ValueError(f"this part needs {key}")
    return part


class _Function(TypedDict, total=False):
    name: Required[str]
    arguments: Any


@with_config(ConfigDict(extra="allow"))
class _ToolCall(TypedDict, total=False):
    id: str
    function: Required[_Function]


_Content = TextOrParts[Annotated[_Part, AfterValidator(_check_part)]]


@with_config(ConfigDict(extra="allow"))
class Message(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: _Content | None
    name: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_call_id: str | None
    tool_calls: Annotated[list[_ToolCall], at_most(1024)] | None


def _not_empty(messages: list[Message]) -> list[Message]:
    if not messages:
        raise InvalidRequest("messages is empty.", param="messages")
    return messages


Messages = Annotated[list[Message], at_most(MAX_MESSAGES), AfterValidator(_not_empty)]


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return (
        content if isinstance(content, str) else "\n".join(part["text"] for part in content if part["type"] == "text")
    )


def to_conversation(messages: list[Message]) -> Conversation:
    parts = (part for message in messages if isinstance(content := message.get("content"), list) for part in content)
    embeds = [decode_embeds(part["data"]) for part in parts if part["type"] == "prompt_embeds"]
    return Conversation(cast(list[dict[str, Any]], messages), embeds)


def decode_embeds(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise InvalidRequest("prompt_embeds is not base64.", param="prompt_embeds") from None
