"""The bodies of `POST /v1/messages` and `/v1/messages/count_tokens`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from fastapi import Request
from pydantic import Field, model_validator

from tercet.runtime.errors import InvalidRequest, quoted
from tercet_gateway.api.anthropic.content import System, Turn, add_system
from tercet_gateway.api.chat import Effort
from tercet_gateway.api.chat_messages import MAX_MESSAGES
from tercet_gateway.api.transcript import FEW_BLOCKS, Callers, Transcript, TranscriptFields, function_tool
from tercet_gateway.constraints import StructuredOutputs
from tercet_gateway.fields import NONE_EMPTY, Texts
from tercet_gateway.fleet.model import Model
from tercet_gateway.request import GenerationRequest
from tercet_gateway.schema import INT32, Fields, Json, at_most, within
from tercet_gateway.tools import MAX_TOOLS, ToolName

_MAX_STOP_SEQUENCES = 16


class _CustomTool(Fields):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Annotated[list[dict[str, Any]], at_most(64)] = []
    allowed_callers: Callers | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_custom(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and isinstance(kind := tool.get("type"), str) and kind != "custom":
            raise InvalidRequest(f"tools holds one of type {quoted(kind)}; only custom tools are supported.")
        return tool

    def in_chat(self) -> Json:
        examples = {"examples": self.input_examples} if self.input_examples else {}
        return function_tool(self.name, self.description, self.input_schema | examples)


class _ToolUseChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def in_chat(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequest("tool_choice of type tool needs a name.")
        return function_tool(self.name)


class _Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, within(0, INT32[1])] | None = None
    display: Literal["summarized", "omitted"] = "summarized"

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if (self.type == "enabled") != (self.budget_tokens is not None):
            raise InvalidRequest("thinking has budget_tokens if its type is enabled, and not otherwise.")
        return self


class _OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Fields):
    effort: Effort | None = None
    format: _OutputFormat | None = None
    task_budget: Any = None

    @model_validator(mode="after")
    def _refuse_budget(self) -> Self:
        if self.task_budget is not None:
            raise InvalidRequest("output_config.task_budget is not supported by this server.")
        return self


class _Kept(Fields):
    type: Literal["all", "thinking_turns"]
    value: Annotated[int, Field(ge=1)] = 1


class _ClearThinking(Fields):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | _Kept = _Kept(type="thinking_turns")

    @model_validator(mode="before")
    @classmethod
    def _no_other_edit(cls, edit: Any) -> Any:
        if isinstance(edit, dict) and isinstance(kind := edit.get("type"), str) and "clear_thinking" not in kind:
            raise InvalidRequest(f"context_management has an edit of type {quoted(kind)}, which is not supported.")
        return edit

    def first_kept(self, turns: list[Turn]) -> int:
        if self.keep == "all" or self.keep.type == "all":
            return 0
        return min([place for place, turn in enumerate(turns) if turn.has_thinking][-self.keep.value :], default=0)


class _ContextManagement(Fields):
    edits: Annotated[list[_ClearThinking], at_most(8)] = []


class CountRequest(TranscriptFields):
    messages: Annotated[list[Turn], at_most(MAX_MESSAGES), FEW_BLOCKS]
    system: System = ""
    tools: Annotated[list[_CustomTool], at_most(MAX_TOOLS)] = []
    tool_choice: _ToolUseChoice = _ToolUseChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    context_management: _ContextManagement = _ContextManagement()
    output_format: _OutputFormat | None = None  # where older clients put `output_config.format`

    _NOT_BUILT: ClassVar[dict[str, Callable[[Any], object]]] = TranscriptFields._NOT_BUILT | {
        **dict.fromkeys(("container", "mcp_servers", "thread"), bool),
        "compaction": lambda _: True,
        "resumption": lambda given: given != {"type": "disabled"},
    }

    def rules(self) -> dict[str, StructuredOutputs | None]:
        formats = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        own = {field: StructuredOutputs.of(json=given.json_schema) for field, given in formats.items() if given}
        return {**own, **super().rules()}

    def to_request(self, http: Request, model: Model) -> GenerationRequest:
        if not self.messages:
            raise InvalidRequest("messages is empty.")
        transcript = Transcript()
        add_system(self.system, transcript)
        first_thinking = max((edit.first_kept(self.messages) for edit in self.context_management.edits), default=0)
        for place, turn in enumerate(self.messages):
            turn.add_to(transcript, with_thinking=place >= first_thinking)
        continues = transcript.ends_in_assistant_text
        return self.translate(http, "msg_", transcript, continues=continues, **self._in_chat(model))

    def _in_chat(self, model: Model) -> Json:
        in_chat: Json = {
            "tools": [tool.in_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.in_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort,
        }
        # A model that cannot reason is within any budget, and some clients always send one.
        if (thinking := self.thinking) and model.description.reasoning_parser:
            # Some models think whatever their template is told, so "disabled" is a budget of nothing too.
            budget = {"enabled": thinking.budget_tokens, "adaptive": self.thinking_token_budget, "disabled": 0}[
                thinking.type
            ]
            in_chat |= {
                "chat_template_kwargs": {"enable_thinking": thinking.type != "disabled"} | self.chat_template_kwargs,
                "thinking_token_budget": budget,
                "include_reasoning": self.include_reasoning and thinking.display != "omitted",
            }
        return in_chat


class MessagesRequest(CountRequest):
    max_tokens: Annotated[int, within(0)]
    stop_sequences: Annotated[Texts, at_most(_MAX_STOP_SEQUENCES), NONE_EMPTY] = []

    def to_request(self, http: Request, model: Model) -> GenerationRequest:
        return replace(super().to_request(http, model), stop_strings_allowed=_MAX_STOP_SEQUENCES)

    def _in_chat(self, model: Model) -> Json:
        # It is required, so clients send a large one whatever the model. And 0 asks for the prompt to be cached, which
        # takes making a token; the writer drops it.
        max_tokens = max(1, min(self.max_tokens, model.context_len))
        return super()._in_chat(model) | {"max_tokens": max_tokens, "stop": self.stop_sequences + self.stop}
