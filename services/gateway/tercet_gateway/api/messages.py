"""The schema of a conversation. Keys beyond these are kept, since a template may read them."""

from typing import Annotated, Any, Literal, Required

from pydantic import AfterValidator, ConfigDict, Discriminator, Tag, with_config
from typing_extensions import TypedDict

from tercet.errors import InvalidRequest, quoted
from tercet_gateway.fields import at_most


@with_config(ConfigDict(extra="allow"))
class _Part(TypedDict, total=False):
    type: Required[str]
    text: str


def _text_only(part: _Part) -> _Part:
    if part["type"] != "text":
        raise InvalidRequest(
            f"messages holds a part of type {quoted(part['type'])}; only text is supported.", param="messages"
        )
    if "text" not in part:
        raise ValueError("a text part needs text")
    return part


_Content = Annotated[
    Annotated[str, Tag("<text>")]
    | Annotated[list[Annotated[_Part, AfterValidator(_text_only)]], at_most(1024), Tag("<parts>")],
    Discriminator(lambda value: "<parts>" if isinstance(value, list) else "<text>"),
]


@with_config(ConfigDict(extra="allow"))
class Message(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: _Content | None
    name: str | None
    tool_call_id: str | None
    tool_calls: Annotated[list[dict[str, Any]], at_most(1024)] | None


def _not_empty(messages: list[Message]) -> list[Message]:
    if not messages:
        raise InvalidRequest("messages is empty.", param="messages")
    return messages


Messages = Annotated[list[Message], at_most(16384), AfterValidator(_not_empty)]


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
