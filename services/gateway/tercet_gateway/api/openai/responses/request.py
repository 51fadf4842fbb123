"""The body of `POST /v1/responses`."""

import itertools
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, PrivateAttr, Tag, ValidationError, model_validator

from tercet.runtime.errors import InvalidRequest
from tercet_gateway.api.openai.responses.items import ConfigurationItem, Item, MessageItem, ReasoningItem, ToolsItem
from tercet_gateway.api.openai.responses.tools import (
    Callee,
    ResponsesToolChoice,
    ToolList,
    callees_of,
    choice_in_chat,
    declare,
)
from tercet_gateway.api.openai.tool_set import ToolSet
from tercet_gateway.api.openai.transcript import FEW_BLOCKS, ChatExtras, Transcript, parts_of, text_part
from tercet_gateway.protocol import fields
from tercet_gateway.protocol.constraints import StructuredOutputs
from tercet_gateway.protocol.messages import MAX_MESSAGES
from tercet_gateway.protocol.request import GenerationRequest, NamedValue, Overrides
from tercet_gateway.protocol.schema import (
    TEXT_OR_LIST,
    Json,
    RequestModel,
    Text,
    at_most,
    refuse,
    within,
)

_UNSUPPORTED = fields.UNSUPPORTED | {
    **dict.fromkeys(("conversation", "prompt", "context_management", "moderation"), bool),
    "personality": lambda value: value not in ("", "none"),
    **dict.fromkeys(("previous_input_messages", "enable_response_messages"), bool),
    "prompt_cache_options": lambda options: isinstance(options, dict) and options.get("prewarm"),
}
_LOGPROBS = "message.output_text.logprobs"
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give full and detailed answers."}


class _TextFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None  # a schema is always enforced

    def structured_outputs(self) -> StructuredOutputs | None:
        if self.type != "json_schema":
            return StructuredOutputs(json_object=True) if self.type == "json_object" else None
        if self.json_schema is None:
            raise InvalidRequest("text.format of type json_schema needs a schema.", param="text.format")
        return StructuredOutputs(json=self.json_schema)


class _TextOptions(RequestModel):
    format: _TextFormat = _TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


class _ReasoningOptions(RequestModel):
    effort: fields.Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"


def _resumes(earlier: Item, item: MessageItem) -> bool:
    return isinstance(earlier, MessageItem) and earlier.is_unfinished and item.role == "assistant"


def _is_preamble(item: Item) -> bool:
    return item.type == "additional_tools" or (isinstance(item, MessageItem) and item.role in ("system", "developer"))


class ResponsesRequest(ChatExtras):
    input: Annotated[Text | Annotated[list[Item], at_most(MAX_MESSAGES), Tag("<list>")], TEXT_OR_LIST, FEW_BLOCKS] = []
    instructions: str | None = None
    max_output_tokens: fields.MaxTokens = None
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Annotated[list[str], at_most(64)] = []
    top_logprobs: Annotated[int, within(0, param=True)] = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: fields.Metadata = {}
    tools: Annotated[ToolList, FEW_BLOCKS] = []
    tool_choice: ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    store: bool = True
    background: bool = False
    previous_response_id: str | None = None

    _unsupported = refuse(_UNSUPPORTED)
    _raw: Json = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_raw(cls, raw: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        (body := validate(raw))._raw = raw
        if body.background and not body.store:
            raise InvalidRequest("A background response must be stored; leave store out.", param="store")
        return body

    @property
    def raw(self) -> Json:
        """As it was sent."""
        return self._raw

    def raw_items(self) -> list[Json]:
        return (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self._raw.get("input") or []
        )

    def with_input(self, items: list[Json]) -> Self:
        try:
            return self.model_validate(self._raw | {"input": items})
        except ValidationError as error:
            raise InvalidRequest(
                f"With its stored items, input is refused: {error.errors()[0]['msg']}.", param="input"
            ) from None

    def callees(self) -> dict[str, Callee]:
        """By the names that the model calls them by."""
        added = (tool for item in self._items() if isinstance(item, ToolsItem) for tool in item.tools)
        return {callee.name: callee for callee in callees_of([*self.tools, *added])}

    @property
    def effort(self) -> fields.Effort | None:
        updates = (item.reasoning.effort for item in reversed(self._items()) if isinstance(item, ConfigurationItem))
        return next(filter(None, updates), self.reasoning.effort)

    def to_request(self, overrides: Overrides) -> GenerationRequest:
        items, tools = self._items(), ToolSet()
        # Tools that come before anything is said are the conversation's opening list.
        opening = [item for item in itertools.takewhile(_is_preamble, items) if isinstance(item, ToolsItem)]
        declare([*self.tools, *(tool for item in opening for tool in item.tools)], tools)
        declared = set(map(id, opening))
        transcript = self._transcript([item for item in items if id(item) not in declared], tools)
        tool_choice = choice_in_chat(self.tool_choice, tools)
        unfinished = any(isinstance(last, MessageItem) and last.is_unfinished for last in items[-1:])
        request = self.translate(
            overrides,
            "resp_",
            transcript,
            ("text.format", self.text.format.structured_outputs()),
            continues=unfinished and transcript.ends_in_assistant_text,
            reasoning_effort=self.effort,
            logprobs=_LOGPROBS in self.include or bool(self.top_logprobs),
            top_logprobs=self.top_logprobs,
            parallel_tool_calls=self.parallel_tool_calls,
            tools=tools.available(),
            tool_choice=tool_choice,
        )
        return replace(tools.list_in(request), max_tokens=NamedValue.first(self, "max_output_tokens"))

    def _items(self) -> list[Item]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def _transcript(self, items: list[Item], tools: ToolSet) -> Transcript:
        transcript, first_reasoning = Transcript(), 0
        for text in filter(None, (self.instructions, _VERBOSITY.get(self.text.verbosity or ""))):
            transcript.add_message("system", [text_part(text)])
        if self.reasoning.context == "current_turn":
            user_turns = (
                position for position, item in enumerate(items) if isinstance(item, MessageItem) and item.role == "user"
            )
            first_reasoning = max(user_turns, default=0)
        for position, item in enumerate(items):
            if isinstance(item, MessageItem) and position and _resumes(items[position - 1], item):
                transcript.continue_text(parts_of(item.content))
            elif isinstance(item, ToolsItem):
                item.add_to(transcript, tools)
            elif isinstance(item, ConfigurationItem):
                continue
            elif position >= first_reasoning or not isinstance(item, ReasoningItem):
                item.add_to(transcript)
        return transcript
