"""The body of `POST /v1/responses`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Request
from pydantic import Field, Tag, model_validator

from tercet.runtime.errors import InvalidRequest
from tercet_gateway.api.chat import Effort
from tercet_gateway.api.chat_messages import MAX_MESSAGES
from tercet_gateway.api.responses.items import Item, MessageItem, ReasoningItem
from tercet_gateway.api.responses.tools import ResponsesTools
from tercet_gateway.api.transcript import FEW_BLOCKS, Transcript, TranscriptFields, parts_of, text_part
from tercet_gateway.constraints import StructuredOutputs
from tercet_gateway.request import GenerationRequest, Named
from tercet_gateway.schema import TEXT_OR_LIST, Fields, Text, at_most, entries_at_most, within

_LOGPROBS = "message.output_text.logprobs"
_Key = Annotated[str, Field(max_length=64)]
_Value = Annotated[str, Field(max_length=512)]


class _TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None  # a schema is always enforced

    def rule(self) -> StructuredOutputs | None:
        if self.type != "json_schema":
            return StructuredOutputs.of(json_object=True) if self.type == "json_object" else None
        if self.json_schema is None:
            raise InvalidRequest("text.format of type json_schema needs a schema.", param="text.format")
        return StructuredOutputs.of(json=self.json_schema)


class _TextOptions(Fields):
    format: _TextFormat = _TextFormat(type="text")
    verbosity: Literal["medium"] | None = None


class _ReasoningOptions(Fields):
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"


def _resumes(earlier: Item, item: MessageItem) -> bool:
    return isinstance(earlier, MessageItem) and earlier.is_unfinished and item.role == "assistant"


class ResponsesRequest(TranscriptFields, ResponsesTools):
    input: Annotated[Text | Annotated[list[Item], at_most(MAX_MESSAGES), Tag("<list>")], TEXT_OR_LIST, FEW_BLOCKS] = []
    instructions: str | None = None
    max_output_tokens: Annotated[int, within(1, param=True)] | None = None
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Annotated[list[str], at_most(64)] = []
    top_logprobs: Annotated[int, within(0, param=True)] = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Annotated[dict[_Key, _Value], entries_at_most(16)] = {}

    _NOT_BUILT: ClassVar[dict[str, Callable[[Any], object]]] = TranscriptFields._NOT_BUILT | {
        **dict.fromkeys(("background", "prompt", "context_management", "moderation", "personality"), bool),
        **dict.fromkeys(("previous_input_messages", "enable_response_messages"), bool),
        "prompt_cache_options": lambda options: isinstance(options, dict) and options.get("prewarm"),
    }

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, body: Any) -> Any:
        for name in ("previous_response_id", "conversation") if isinstance(body, dict) else ():
            if body.get(name) is not None:
                message = f"{name} is not supported, since this server stores nothing. Send the earlier items in input."
                raise InvalidRequest(message, param=name)
        return body

    def rules(self) -> dict[str, StructuredOutputs | None]:
        return {"text.format": self.text.format.rule(), **super().rules()}

    def to_request(self, http: Request) -> GenerationRequest:
        items: list[Item] = (
            [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        transcript = self._transcript(items)
        unfinished = any(isinstance(last, MessageItem) and last.is_unfinished for last in items[-1:])
        request = self.translate(
            http,
            "resp_",
            transcript,
            continues=unfinished and transcript.ends_in_assistant_text,
            reasoning_effort=self.reasoning.effort,
            logprobs=_LOGPROBS in self.include or bool(self.top_logprobs),
            top_logprobs=self.top_logprobs,
            **self.tools_in_chat(),
        )
        return replace(request, max_tokens=Named.first(self, "max_output_tokens"))

    def _transcript(self, items: list[Item]) -> Transcript:
        transcript, first_reasoning = Transcript(), 0
        if self.instructions:
            transcript.say("system", [text_part(self.instructions)])
        if self.reasoning.context == "current_turn":
            asked = (place for place, item in enumerate(items) if isinstance(item, MessageItem) and item.role == "user")
            first_reasoning = max(asked, default=0)
        for place, item in enumerate(items):
            if isinstance(item, MessageItem) and place and _resumes(items[place - 1], item):
                transcript.resume(parts_of(item.content))
            elif place >= first_reasoning or not isinstance(item, ReasoningItem):
                item.add_to(transcript)
        return transcript
