"""The items of a request's `input`. Each adds itself to a transcript."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Tag

from tercet_gateway.api.openai.responses.tools import CUSTOM_ARGUMENT, TOOL_SEARCH, ToolList, callees_of, full_name
from tercet_gateway.api.openai.tool_set import ToolSet
from tercet_gateway.api.openai.transcript import Transcript, image_part, parts_of, text_part
from tercet_gateway.protocol import fields
from tercet_gateway.protocol.messages import MAX_PARTS, TextOrParts
from tercet_gateway.protocol.schema import Json, RequestModel, at_most, by_type, refuse


class _TextPart(BaseModel):
    type: Literal["input_text", "output_text", "text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class _RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str

    def part(self) -> Json:
        return text_part(self.refusal)


class _ImagePart(BaseModel):
    type: Literal["input_image"]
    image_url: str  # stored files are for batches alone
    detail: str | None = None

    def part(self) -> Json:
        return image_part(self.image_url, self.detail)


_Part = Annotated[
    Annotated[_TextPart, Tag("<input_text>")]
    | Annotated[_TextPart, Tag("<output_text>")]
    | Annotated[_TextPart, Tag("<text>")]
    | Annotated[_RefusalPart, Tag("<refusal>")]
    | Annotated[_ImagePart, Tag("<input_image>")],
    by_type(),
]
_Content = TextOrParts[_Part]


class MessageItem(BaseModel):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content
    status: Literal["in_progress", "completed", "incomplete"] | None = None

    @property
    def is_unfinished(self) -> bool:
        return self.role == "assistant" and self.status in ("in_progress", "incomplete")

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_message(self.role, parts_of(self.content), joins=self.role != "user")


class _Payload(BaseModel):
    """An argument that the model wrote. OpenAI's server encrypts it on the way out, and this one does not."""

    type: Literal["encrypted_content"]
    encrypted_content: str

    def part(self) -> Json:
        return text_part(self.encrypted_content)


class _AgentMessageItem(BaseModel):
    """From one of Codex's agents to another. Its text names the sender."""

    type: Literal["agent_message"]
    content: TextOrParts[
        Annotated[
            Annotated[_TextPart, Tag("<input_text>")] | Annotated[_Payload, Tag("<encrypted_content>")], by_type()
        ]
    ]

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_message("user", parts_of(self.content), joins=False)


class _ReasoningText(BaseModel):
    text: str


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Annotated[list[_ReasoningText], at_most(MAX_PARTS)] | None = None
    summary: Annotated[list[_ReasoningText], at_most(MAX_PARTS)] | None = None

    def add_to(self, transcript: Transcript) -> None:
        for part in self.content or self.summary or ():
            transcript.add_reasoning(part.text)


class _CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None
    name: str
    arguments: str

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, full_name(self.namespace, self.name), self.arguments)


class _CustomCallItem(BaseModel):
    type: Literal["custom_tool_call"]
    call_id: str
    namespace: str | None = None
    name: str
    input: str

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, full_name(self.namespace, self.name), {CUSTOM_ARGUMENT: self.input})


class _CallOutputItem(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    output: _Content

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_result(self.call_id, parts_of(self.output), self.name and full_name(self.namespace, self.name))


class _SearchCallItem(RequestModel):
    type: Literal["tool_search_call"]
    call_id: str = TOOL_SEARCH  # a search that a server ran has none
    arguments: Json | str

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, TOOL_SEARCH, self.arguments)


class ToolsItem(RequestModel):
    """Tools that the model gains from here on: those that a search found, or that the client adds."""

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str = TOOL_SEARCH
    tools: ToolList

    def add_to(self, transcript: Transcript, tool_set: ToolSet) -> None:
        parts = [tool_set.add(callee.in_chat) for callee in callees_of(self.tools)]
        if self.type == "tool_search_output":
            transcript.add_result(self.call_id, parts or [text_part("No tool was found.")])
        elif parts:
            transcript.add_message("developer", parts)


class _Effort(RequestModel):
    effort: fields.Effort | None = None


class ConfigurationItem(RequestModel):
    type: Literal["configuration_update"]
    reasoning: _Effort = _Effort()

    _unsupported = refuse(dict.fromkeys(("text", "tools"), bool), "is not supported in a configuration_update.")


class _ReferenceItem(BaseModel):
    type: Literal["item_reference"]
    id: str

    def add_to(self, transcript: Transcript) -> None:
        raise AssertionError("the stored item takes its place first")


def is_reference(item: Any) -> bool:
    return isinstance(item, dict) and (
        item.get("type") == "item_reference" or (not item.get("type") and "id" in item and "role" not in item)
    )


Item = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")]
    | Annotated[_CallItem, Tag("<function_call>")]
    | Annotated[_CallOutputItem, Tag("<function_call_output>")]
    | Annotated[_CustomCallItem, Tag("<custom_tool_call>")]
    | Annotated[_CallOutputItem, Tag("<custom_tool_call_output>")]
    | Annotated[_SearchCallItem, Tag("<tool_search_call>")]
    | Annotated[ToolsItem, Tag("<tool_search_output>")]
    | Annotated[ToolsItem, Tag("<additional_tools>")]
    | Annotated[_AgentMessageItem, Tag("<agent_message>")]
    | Annotated[ConfigurationItem, Tag("<configuration_update>")]
    | Annotated[_ReferenceItem, Tag("<item_reference>")],
    by_type("message"),
    BeforeValidator(lambda item: item | {"type": "item_reference"} if is_reference(item) else item),
]
