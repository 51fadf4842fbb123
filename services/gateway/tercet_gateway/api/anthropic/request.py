"""The bodies of `POST /v1/messages` and `/v1/messages/count_tokens`."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from tercet.runtime.errors import InvalidRequest
from tercet_gateway.api.anthropic.content import AnthropicMessage, System, add_system
from tercet_gateway.api.openai.transcript import FEW_BLOCKS, Callers, ChatExtras, Transcript, function_tool
from tercet_gateway.fleet.model import Model
from tercet_gateway.protocol import fields
from tercet_gateway.protocol.constraints import StructuredOutputs
from tercet_gateway.protocol.messages import MAX_MESSAGES
from tercet_gateway.protocol.request import GenerationRequest, Overrides
from tercet_gateway.protocol.schema import INT32, Json, RequestModel, at_most, check_type, refuse, within
from tercet_gateway.protocol.tools import MAX_TOOLS, ToolName

_MAX_STOP_SEQUENCES = 16
_UNSUPPORTED = fields.UNSUPPORTED | {
    **dict.fromkeys(("container", "mcp_servers", "thread"), bool),
    "compaction": None,
    "resumption": lambda value: value != {"type": "disabled"},
}
_ONLY_CUSTOM = check_type(lambda kind: kind == "custom", "tools holds one of type {}; only custom tools are supported.")
_ONLY_CLEAR_THINKING = check_type(
    lambda kind: "clear_thinking" in kind, "context_management has an edit of type {}, which is not supported."
)


class _CustomTool(RequestModel):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Annotated[list[dict[str, Any]], at_most(64)] = []
    allowed_callers: Callers | None = None

    def in_chat(self) -> Json:
        examples = {"examples": self.input_examples} if self.input_examples else {}
        return function_tool(self.name, self.description, self.input_schema | examples)


class _ToolUseChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def in_chat(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequest("tool_choice of type tool needs a name.")
        return function_tool(self.name)


class _Thinking(RequestModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, within(0, INT32[1])] | None = None
    display: Literal["summarized", "omitted"] = "summarized"

    def model_post_init(self, _: Any) -> None:
        if (self.type == "enabled") != (self.budget_tokens is not None):
            raise InvalidRequest("thinking has budget_tokens if its type is enabled, and not otherwise.")


class _OutputFormat(RequestModel):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class _OutputConfig(RequestModel):
    effort: fields.Effort | None = None
    format: _OutputFormat | None = None
    task_budget: Any = None

    def model_post_init(self, _: Any) -> None:
        if self.task_budget is not None:
            raise InvalidRequest("output_config.task_budget is not supported by this server.")


class _Kept(RequestModel):
    type: Literal["all", "thinking_turns"]
    value: Annotated[int, Field(ge=1)] = 1


class _ClearThinking(RequestModel):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | _Kept = _Kept(type="thinking_turns")

    def first_kept(self, turns: list[AnthropicMessage]) -> int:
        if self.keep == "all" or self.keep.type == "all":
            return 0
        return min(
            [position for position, turn in enumerate(turns) if turn.has_thinking][-self.keep.value :], default=0
        )


class _ContextManagement(RequestModel):
    edits: Annotated[list[Annotated[_ClearThinking, _ONLY_CLEAR_THINKING]], at_most(8)] = []


class CountTokensRequest(ChatExtras):
    messages: Annotated[list[AnthropicMessage], at_most(MAX_MESSAGES), FEW_BLOCKS]
    system: System = ""
    tools: Annotated[list[Annotated[_CustomTool, _ONLY_CUSTOM]], at_most(MAX_TOOLS)] = []
    tool_choice: _ToolUseChoice = _ToolUseChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    context_management: _ContextManagement = _ContextManagement()
    output_format: _OutputFormat | None = None  # where older clients put `output_config.format`

    _unsupported = refuse(_UNSUPPORTED)

    def to_request(self, overrides: Overrides, model: Model) -> GenerationRequest:
        if not self.messages:
            raise InvalidRequest("messages is empty.")
        transcript = Transcript()
        add_system(self.system, transcript)
        first_thinking = max((edit.first_kept(self.messages) for edit in self.context_management.edits), default=0)
        for position, turn in enumerate(self.messages):
            turn.add_to(transcript, with_thinking=position >= first_thinking)
        continues = transcript.ends_in_assistant_text
        formats = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        constraints = ((field, StructuredOutputs(json=one.json_schema)) for field, one in formats.items() if one)
        return self.translate(overrides, "msg_", transcript, *constraints, continues=continues, **self._in_chat(model))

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
            budgets = {"enabled": thinking.budget_tokens, "adaptive": self.thinking_token_budget, "disabled": 0}
            in_chat |= {
                "chat_template_kwargs": {"enable_thinking": thinking.type != "disabled"} | self.chat_template_kwargs,
                "thinking_token_budget": budgets[thinking.type],
                "include_reasoning": self.include_reasoning and thinking.display != "omitted",
            }
        return in_chat


class MessagesRequest(CountTokensRequest):
    max_tokens: Annotated[int, within(0)]
    stop_sequences: Annotated[fields.Texts, at_most(_MAX_STOP_SEQUENCES), fields.NONE_EMPTY] = []

    def to_request(self, overrides: Overrides, model: Model) -> GenerationRequest:
        return replace(super().to_request(overrides, model), stop_strings_allowed=_MAX_STOP_SEQUENCES)

    def _in_chat(self, model: Model) -> Json:
        # It is required, so clients send a large one whatever the model. And 0 asks for the prompt to be cached, which
        # takes making a token; the writer drops it.
        max_tokens = max(1, min(self.max_tokens, model.context_len))
        return super()._in_chat(model) | {"max_tokens": max_tokens, "stop": self.stop_sequences + self.stop}
