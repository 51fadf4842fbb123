"""The bodies of `POST /v1/messages` and `/v1/messages/count_tokens`."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from tercet.runtime.errors import InvalidRequest
from tercet_gateway.api.anthropic.content import AnthropicMessage, System, add_system
from tercet_gateway.api.anthropic.tools import AnthropicTool, ToolUseChoice, declared
from tercet_gateway.api.openai.tool_set import ToolSet
from tercet_gateway.api.openai.transcript import FEW_BLOCKS, ChatExtras, Transcript
from tercet_gateway.fleet.model import Model
from tercet_gateway.protocol import fields
from tercet_gateway.protocol.constraints import StructuredOutputs
from tercet_gateway.protocol.messages import MAX_MESSAGES
from tercet_gateway.protocol.request import GenerationRequest, Overrides
from tercet_gateway.protocol.schema import INT32, Json, RequestModel, at_most, check_type, refuse, within
from tercet_gateway.protocol.tools import MAX_TOOLS

_MAX_STOP_SEQUENCES = 16
_UNSUPPORTED = fields.UNSUPPORTED | {
    **dict.fromkeys(("container", "mcp_servers", "thread"), bool),
    "compaction": None,
    "resumption": lambda value: value not in ({}, {"type": "disabled"}),
}
_ONLY_CLEAR_THINKING = check_type(
    lambda kind: "clear_thinking" in kind, "context_management has an edit of type {}, which is not supported."
)


class _Thinking(RequestModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, within(0, INT32[1])] | None = None
    # Updates and titles would be written by a second model. A client that asks for them must do without at times.
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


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
    tools: Annotated[list[AnthropicTool], at_most(MAX_TOOLS)] = []
    tool_choice: ToolUseChoice = ToolUseChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    context_management: _ContextManagement = _ContextManagement()
    output_format: _OutputFormat | None = None  # where older clients put `output_config.format`

    _unsupported = refuse(_UNSUPPORTED)

    def to_request(self, overrides: Overrides, model: Model) -> GenerationRequest:
        if not self.messages:
            raise InvalidRequest("messages is empty.")
        transcript, tools = Transcript(), declared(self.tools)
        add_system(self.system, transcript)
        first_thinking = max((edit.first_kept(self.messages) for edit in self.context_management.edits), default=0)
        last_user = max((position for position, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        for position, turn in enumerate(self.messages):
            turn.add_to(transcript, tools, with_thinking=position >= first_thinking, before_user=position < last_user)
        if self.tool_choice.name:
            tools.require(self.tool_choice.name)
        continues = transcript.ends_in_assistant_text
        formats = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        constraints = ((field, StructuredOutputs(json=one.json_schema)) for field, one in formats.items() if one)
        in_chat = self._in_chat(model, tools)
        request = self.translate(overrides, "msg_", transcript, *constraints, continues=continues, **in_chat)
        return tools.list_in(request)

    @property
    def omits_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display != "summarized"

    def _in_chat(self, model: Model, tools: ToolSet) -> Json:
        in_chat: Json = {
            "tools": tools.available(),
            "tool_choice": self.tool_choice.in_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
        }
        efforts = (turn.output_config.effort for turn in reversed(self.messages))
        in_chat["reasoning_effort"] = next(filter(None, efforts), self.output_config.effort)
        # A model that cannot reason is within any budget, and some clients always send one.
        if (thinking := self.thinking) and model.reasons:
            # Some models think whatever their template is told, so "disabled" is a budget of nothing too.
            budget = 0 if thinking.type == "disabled" else thinking.budget_tokens
            in_chat |= {
                "chat_template_kwargs": {"enable_thinking": thinking.type != "disabled"} | self.chat_template_kwargs,
                "thinking_token_budget": self.thinking_token_budget if budget is None else budget,
                # Models expect their reasoning back between calls, so with tools even hidden reasoning gets a block.
                "include_reasoning": self.include_reasoning and bool(in_chat["tools"] or not self.omits_thinking),
            }
        return in_chat


class MessagesRequest(CountTokensRequest):
    max_tokens: Annotated[int, within(0)]
    stop_sequences: Annotated[fields.Texts, at_most(_MAX_STOP_SEQUENCES), fields.NONE_EMPTY] = []

    def to_request(self, overrides: Overrides, model: Model) -> GenerationRequest:
        return replace(super().to_request(overrides, model), stop_strings_allowed=_MAX_STOP_SEQUENCES)

    def _in_chat(self, model: Model, tools: ToolSet) -> Json:
        # It is required, so clients send a large one whatever the model. And 0 asks for the prompt to be cached, which
        # takes making a token; the writer drops it.
        max_tokens = max(1, min(self.max_tokens, model.context_len))
        return super()._in_chat(model, tools) | {"max_tokens": max_tokens, "stop": self.stop_sequences + self.stop}
