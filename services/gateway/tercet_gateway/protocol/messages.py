"""The schema of a conversation. Keys beyond these are kept, since a template may read them."""

import base64
from typing import Annotated, Any, Literal, NotRequired, Required, TypeVar, cast

import orjson
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Tag, with_config
from typing_extensions import TypedDict

from tercet.model.media import AUDIO, IMAGE, VIDEO
from tercet.model.prompts import prefix_errors_with_index
from tercet.runtime.errors import InvalidRequest, quoted
from tercet.v1.render_pb2 import ChatOptions, ToolChoice
from tercet_gateway.protocol.request import Conversation
from tercet_gateway.protocol.schema import TEXT_OR_LIST, Json, Text, at_most
from tercet_gateway.protocol.tools import Tools

MAX_MESSAGES, MAX_PARTS = 16384, 1024
_PAYLOADS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    "refusal": "refusal",
    "thinking": "thinking",
    "redacted_thinking": "data",
    **dict.fromkeys(("image_url", "input_image"), "image_url"),
    **{name: name for name in ("video_url", "audio_url", "input_audio")},
    "prompt_embeds": "data",
}
"""The key that each type of part needs."""
MEDIA_KINDS = {"image_url": IMAGE, "video_url": VIDEO, "audio_url": AUDIO}
"""By the type of a part that has been checked, which is the key of its URL too."""

_OnePart = TypeVar("_OnePart")
TextOrParts = Annotated[Text | Annotated[list[_OnePart], at_most(MAX_PARTS), Tag("<list>")], TEXT_OR_LIST]
"""A message's content, in any API."""


class _Url(TypedDict):
    url: str
    detail: NotRequired[str | None]


class _InputAudio(TypedDict):
    data: str  # its `format` is not believed: the bytes show it


_UrlOrText = Annotated[_Url, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)]


class _Thought(TypedDict):
    text: str


@with_config(ConfigDict(extra="allow"))
class _Part(TypedDict, total=False):
    type: Required[str]
    text: str
    image_url: _UrlOrText
    video_url: _UrlOrText
    audio_url: _UrlOrText
    input_audio: _InputAudio
    data: str
    refusal: str
    thinking: TextOrParts[_Thought]  # Mistral's clients send a list
    detail: str | None


def _with_type(part: Any) -> Any:
    """vLLM takes a bare string for a text, and media with no type. Null is the same as absent."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        return part
    present = {key: value for key, value in part.items() if value is not None}
    implied = next((key for key in (*MEDIA_KINDS, "input_audio") if key in present), None)
    return {"type": implied} | present if implied else present


def _check_part(part: _Part) -> _Part:
    if (key := _PAYLOADS.get(part["type"])) is None:
        message = (
            f"messages holds a part of type {quoted(part['type'])}; the supported ones are {', '.join(_PAYLOADS)}."
        )
        raise InvalidRequest(message, param="messages")
    if key not in part:
        raise ValueError(f"this part needs {key}")
    if part["type"] == "input_image":
        return {"type": "image_url", "image_url": {"url": part["image_url"]["url"], "detail": part.get("detail")}}
    if part["type"] == "input_audio":  # some clients give a whole URL
        is_url = (data := part["input_audio"]["data"]).startswith(("data:", "http:", "https:"))
        return {"type": "audio_url", "audio_url": {"url": data if is_url else f"data:;base64,{data}"}}
    if part["type"] in ("input_text", "output_text", "refusal"):
        return {"type": "text", "text": part["refusal"] if key == "refusal" else part["text"]}
    return part


class _Function(TypedDict, total=False):
    name: Required[str]
    arguments: Any


@with_config(ConfigDict(extra="allow"))
class _ToolCall(TypedDict, total=False):
    id: str
    type: str | None
    function: Required[_Function]


_Content = TextOrParts[Annotated[_Part, BeforeValidator(_with_type), AfterValidator(_check_part)]]


@with_config(ConfigDict(extra="allow"))
class Message(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool", "function"]]
    content: _Content | None
    name: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_call_id: str | None
    tool_calls: Annotated[list[_ToolCall], at_most(1024)] | None
    function_call: _Function | None
    refusal: str | None


def _normalize(messages: list[Message]) -> list[Message]:
    """Templates know one way to give reasoning, a refusal, a call and its result."""
    if not messages:
        raise InvalidRequest("messages is empty.", param="messages")
    call_id = ""
    for position, message in enumerate(messages):
        if message.get("audio"):
            raise InvalidRequest(
                "messages refers to an earlier reply's audio, and this server makes none.", param="messages"
            )
        if isinstance(content := message.get("content"), list):
            _move_thinking(message, content)
        if (refusal := message.pop("refusal", None)) and not message.get("content"):
            message["content"] = refusal
        if (function := message.pop("function_call", None)) and not message.get("tool_calls"):
            call_id = f"call{position:05}"  # Mistral's format needs nine letters and digits
            message["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
        if message.get("tool_calls") and message["role"] != "assistant":
            problem = f"messages[{position}] has tool_calls, which only an assistant's message can have."
            raise InvalidRequest(problem, param="messages")
        if message["role"] == "function":
            message["role"], message["tool_call_id"] = "tool", call_id or f"call{position:05}"
            message["content"] = message.get("content") or ""
    return messages


def _move_thinking(message: Message, content: list[_Part]) -> None:
    """Redacted thinking is dropped, since only its maker could read it."""
    kept: list[_Part] = []
    thoughts = []
    for part in content:
        if part["type"] == "thinking":
            value = part["thinking"]
            text = value if isinstance(value, str) else "".join(piece["text"] for piece in value)
            if message["role"] == "assistant":
                thoughts.append(text)
            else:
                kept.append({"type": "text", "text": text})
        elif part["type"] != "redacted_thinking":
            kept.append(part)
    message["content"] = kept
    if thoughts and not (message.get("reasoning") or message.get("reasoning_content")):
        message["reasoning"] = "\n".join(thoughts)


Messages = Annotated[list[Message], at_most(MAX_MESSAGES), AfterValidator(_normalize)]


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return (
        content if isinstance(content, str) else "\n".join(part["text"] for part in content if part["type"] == "text")
    )


def to_conversation(messages: list[Message]) -> Conversation:
    parts = (part for message in messages if isinstance(content := message.get("content"), list) for part in content)
    embeds = [decode_embeds(part["data"]) for part in parts if part["type"] == "prompt_embeds"]
    return Conversation(cast(list[dict[str, Any]], messages), embeds)


def chat_options(
    conversations: list[list[Message]], tools: Tools, variables: Json, template: str | None, **options: Any
) -> ChatOptions:
    """`variables` are for the template, and `options` are further fields of the result."""
    result = ChatOptions(
        variables_json=orjson.dumps({k: v for k, v in variables.items() if k != "chat_template"}),
        tools_json=orjson.dumps([{"type": "function", "function": function} for function in tools.functions]),
        tool_choice=ToolChoice.Value(f"TOOL_CHOICE_{tools.choice.upper()}"),
        template=None if (source := template or variables.get("chat_template")) is None else str(source),
        **options,
    )
    if result.add_generation_prompt and result.continue_final_message:
        raise InvalidRequest("continue_final_message needs add_generation_prompt to be false.")
    for index, messages in enumerate(conversations if result.continue_final_message else ()):
        with prefix_errors_with_index("messages", index, len(conversations)):
            if messages[-1].get("tool_calls") and not text_of(messages[-1]):
                message = "The final message has only tool calls, so it has no text to continue."
                raise InvalidRequest(message, param="continue_final_message")
    return result


def decode_embeds(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise InvalidRequest("prompt_embeds is not base64.", param="prompt_embeds") from None
