"""The messages of a request, and their blocks. Each adds itself to a transcript."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Tag

from tercet.runtime.errors import InvalidRequest
from tercet_gateway.api.openai.transcript import Transcript, image_part, parts_of, text_part
from tercet_gateway.protocol.messages import TextOrParts
from tercet_gateway.protocol.schema import Json, by_type

# Claude Code opens its system text with a line that differs in every request, so that no prefix would ever be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class _TextBlock(BaseModel):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class _Base64Source(BaseModel):
    type: Literal["base64"]
    media_type: Literal["image/jpeg", "image/png", "image/gif", "image/webp"]
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class _UrlSource(BaseModel):
    type: Literal["url"]
    url: str


class _ImageBlock(BaseModel):
    type: Literal["image"]
    source: Annotated[Annotated[_Base64Source, Tag("<base64>")] | Annotated[_UrlSource, Tag("<url>")], by_type()]

    def part(self) -> Json:
        return image_part(self.source.url)


_Visible = Annotated[_TextBlock, Tag("<text>")] | Annotated[_ImageBlock, Tag("<image>")]
_Result = TextOrParts[Annotated[_Visible, by_type()]]


class _ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Result | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None

    def parts(self) -> list[Json]:
        parts = parts_of(self.content or "")
        return [text_part("Error:"), *parts] if self.is_error or self.status == "failed" else parts


class _ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ThinkingBlock(BaseModel):
    """A redacted one has no text, and only its maker could read it."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


_Block = Annotated[
    _Visible
    | Annotated[_ToolResultBlock, Tag("<tool_result>")]
    | Annotated[_ToolUseBlock, Tag("<tool_use>")]
    | Annotated[_ThinkingBlock, Tag("<thinking>")]
    | Annotated[_ThinkingBlock, Tag("<redacted_thinking>")],
    by_type(),
]
_OWNERS = {_ToolResultBlock: "user", _ToolUseBlock: "assistant", _ThinkingBlock: "assistant"}


class AnthropicMessage(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: TextOrParts[_Block]
    clear_at: Literal["never"] | None = None

    @property
    def has_thinking(self) -> bool:
        return isinstance(self.content, list) and any(isinstance(block, _ThinkingBlock) for block in self.content)

    def add_to(self, transcript: Transcript, *, with_thinking: bool = True) -> None:
        if self.content == [] and self.role == "user":  # without it, the answer before it would be continued
            raise InvalidRequest("A user message's content is empty.")
        if isinstance(self.content, str):
            transcript.add_message(self.role, [text_part(self.content)])
            return
        # Templates want results right after their calls.
        for block in sorted(self.content, key=lambda block: not isinstance(block, _ToolResultBlock)):
            if (owner := _OWNERS.get(type(block), self.role)) != self.role:
                raise InvalidRequest(f"A {block.type} block belongs in a message whose role is {owner}.")
            if isinstance(block, _ToolResultBlock):
                transcript.add_result(block.tool_use_id, block.parts())
            elif isinstance(block, _ToolUseBlock):
                transcript.add_call(block.id, block.name, block.input)
            elif isinstance(block, _ThinkingBlock):
                transcript.add_reasoning(block.thinking if with_thinking else "")
            else:
                transcript.add_message(self.role, [block.part()])


System = TextOrParts[_TextBlock]


def add_system(system: System, transcript: Transcript) -> None:
    for raw in [system] if isinstance(system, str) else [block.text for block in system]:
        if text := _BILLING_LINE.sub("", raw):
            transcript.add_message("system", [text_part(text)])
