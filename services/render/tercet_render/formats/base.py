"""What the render service needs of a prompt format."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tercet.v1.render_pb2 import TOOL_CHOICE_NONE, PromptLimits, ToolChoice


@dataclass(frozen=True)
class Chat:
    """One conversation and its options, as `render.proto` describes them. A format must not change it."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: ToolChoice.ValueType = TOOL_CHOICE_NONE
    tool_name: str = ""
    documents: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: str = ""
    template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    return_offsets: bool = False
    image_token: str = ""  # marks an image's place where the template is given strings
    verbatim: bool = False  # a template gets the roles and the kinds of content as they are, and any variables


class Encoded(NamedTuple):
    token_ids: list[int]  # -1 - r stands for row r of the prompt embeddings
    offsets: list[tuple[int, int]] | None = None  # if asked for, and the prompt was text on its way to ids


class ChatFormat(Protocol):
    """Called from several threads at once."""

    tool_parser: str
    reasoning_parser: str
    short_call_ids: bool
    template_texts: dict[str, str]  # by name; empty for a format that is code

    def encode(self, chat: Chat, limits: PromptLimits) -> Encoded:
        """The limits only bound the work: the caller truncates. A fault in the chat raises a `RequestError`."""
