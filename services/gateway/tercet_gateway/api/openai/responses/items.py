"""The items of a request's `input`. Each adds itself to a transcript."""

from typing import Annotated, Literal

from pydantic import BaseModel, Tag

from tercet_gateway.api.openai.responses.tools import full_name
from tercet_gateway.api.openai.transcript import Transcript, image_part, parts_of, text_part
from tercet_gateway.protocol.messages import MAX_PARTS, TextOrParts
from tercet_gateway.protocol.schema import Json, at_most, by_type, check_type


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
    image_url: str  # there are no stored files for a `file_id` to name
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


class _CallOutputItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    output: _Content

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_result(self.call_id, parts_of(self.output), self.name and full_name(self.namespace, self.name))


_NOT_STORED = "input holds an item_reference, and this server stores no items. Send each whole, with store: false."
Item = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")]
    | Annotated[_CallItem, Tag("<function_call>")]
    | Annotated[_CallOutputItem, Tag("<function_call_output>")],
    by_type("message"),
    check_type(lambda kind: kind != "item_reference", _NOT_STORED, "input"),
]
