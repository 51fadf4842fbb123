"""The messages of a request, and their blocks. Each adds itself to a transcript."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, Tag

from tercet.runtime.errors import InvalidRequest
from tercet_gateway.api.anthropic import signatures
from tercet_gateway.api.anthropic.tools import ToolAdditionBlock, ToolReferenceBlock, ToolRemovalBlock
from tercet_gateway.api.openai.tool_set import ToolSet
from tercet_gateway.api.openai.transcript import Transcript, image_part, text_part
from tercet_gateway.protocol import fields
from tercet_gateway.protocol.messages import TextOrParts
from tercet_gateway.protocol.schema import Json, RequestModel, by_type

# Claude Code opens its system text with a line that differs in every request, so that no prefix would ever be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_NO_DOCUMENTS = "[A document was left out here, since this model cannot read its format. Convert it to text first.]"


class _TextBlock(BaseModel):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


_Texts = TextOrParts[_TextBlock]


def _strings(texts: _Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else [block.text for block in texts]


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


class _DocumentSource(BaseModel):
    type: Literal["text", "content", "base64", "url", "file"]
    data: str = ""
    content: _Texts = ""


class _Citations(RequestModel):
    enabled: Literal[False] = False


class _DocumentBlock(RequestModel):
    type: Literal["document"]
    source: _DocumentSource
    title: str = ""
    context: str = ""
    citations: _Citations = _Citations()

    @property
    def is_text(self) -> bool:
        return self.source.type in ("text", "content")

    def part(self) -> Json:
        if not self.is_text:
            return text_part(_NO_DOCUMENTS)
        texts = self.title, self.context, self.source.data, *_strings(self.source.content)
        return text_part("\n".join(filter(None, texts)))


class _SearchResultBlock(RequestModel):
    type: Literal["search_result"]
    source: str
    title: str
    content: _Texts
    citations: _Citations = _Citations()

    def part(self) -> Json:
        return text_part("\n".join((self.title, self.source, *_strings(self.content))))


_Visible = (
    Annotated[_TextBlock, Tag("<text>")]
    | Annotated[_ImageBlock, Tag("<image>")]
    | Annotated[_DocumentBlock, Tag("<document>")]
    | Annotated[_SearchResultBlock, Tag("<search_result>")]
)
_Result = TextOrParts[Annotated[_Visible | Annotated[ToolReferenceBlock, Tag("<tool_reference>")], by_type()]]


class _ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Result | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None

    def parts(self, tools: ToolSet) -> list[Json]:
        if isinstance(content := self.content or "", str):
            parts = [text_part(content)]
        else:
            parts = [one.apply(tools) if isinstance(one, ToolReferenceBlock) else one.part() for one in content]
        return [text_part("Error:"), *parts] if self.is_error or self.status == "failed" else parts


class _ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ThinkingBlock(RequestModel):
    """A redacted one has no text, and only its maker could read it."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    omitted: Annotated[str, AfterValidator(signatures.thinking_in), Field(alias="signature")] = ""


_Block = Annotated[
    _Visible
    | Annotated[_ToolResultBlock, Tag("<tool_result>")]
    | Annotated[_ToolUseBlock, Tag("<tool_use>")]
    | Annotated[_ThinkingBlock, Tag("<thinking>")]
    | Annotated[_ThinkingBlock, Tag("<redacted_thinking>")]
    | Annotated[ToolAdditionBlock, Tag("<tool_addition>")]
    | Annotated[ToolRemovalBlock, Tag("<tool_removal>")],
    by_type(),
]
_OWNERS = {
    _ToolResultBlock: "user",
    _ToolUseBlock: "assistant",
    _ThinkingBlock: "assistant",
    ToolAdditionBlock: "system",
    ToolRemovalBlock: "system",
}


class _TurnConfig(RequestModel):
    effort: fields.Effort | None = None


class AnthropicMessage(RequestModel):
    role: Literal["system", "user", "assistant"]
    content: TextOrParts[_Block] = []  # a system message may only set the effort
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: _TurnConfig = _TurnConfig()

    def model_post_init(self, _: Any) -> None:
        if self.clear_at != "never" and self.role != "system":
            raise InvalidRequest("clear_at belongs in a message whose role is system.")
        if self.content == [] and self.role == "user":  # without it, the answer before it would be continued
            raise InvalidRequest("A user message's content is missing or empty.")

    @property
    def has_thinking(self) -> bool:
        return isinstance(self.content, list) and any(isinstance(block, _ThinkingBlock) for block in self.content)

    def add_to(self, transcript: Transcript, tools: ToolSet, *, with_thinking: bool, before_user: bool) -> None:
        """`before_user` says that a user's message comes after it."""
        blocks = [_TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        is_cleared = before_user and self.clear_at == "next_user_message"
        # A tool's file is no fault of the user's, and a refusal would recur in every later turn.
        has_results = any(isinstance(block, _ToolResultBlock) for block in blocks)
        # Templates want results right after their calls.
        for block in sorted(blocks, key=lambda block: not isinstance(block, _ToolResultBlock)):
            if (owner := _OWNERS.get(type(block), self.role)) != self.role:
                raise InvalidRequest(f"A {block.type} block belongs in a message whose role is {owner}.")
            if isinstance(block, _ToolResultBlock):
                transcript.add_result(block.tool_use_id, block.parts(tools))
            elif isinstance(block, _ToolUseBlock):
                transcript.add_call(block.id, block.name, block.input)
            elif isinstance(block, _ThinkingBlock):
                transcript.add_reasoning((block.omitted or block.thinking) if with_thinking else "")
            elif isinstance(block, ToolAdditionBlock | ToolRemovalBlock):
                transcript.add_message(self.role, [block.apply(tools)])
            elif isinstance(block, _DocumentBlock) and not (block.is_text or has_results):
                raise InvalidRequest(f"A document whose source is {block.source.type} is not supported; send its text.")
            elif self.role == "system" and isinstance(block, _TextBlock):
                add_system("" if is_cleared else block.text, transcript)
            else:
                transcript.add_message(self.role, [block.part()])


System = _Texts


def add_system(system: System, transcript: Transcript) -> None:
    for raw in _strings(system):
        if text := _BILLING_LINE.sub("", raw):
            transcript.add_message("system", [text_part(text)])
