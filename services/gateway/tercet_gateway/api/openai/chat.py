"""The bodies of `POST /v1/chat/completions` and of its batch."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import Discriminator, Tag, model_validator

from tercet.model.prompts import prefix_errors_with_index
from tercet.runtime.errors import InvalidRequest, quoted
from tercet.v1.render_pb2 import REASONING_UNSPECIFIED, ChatOptions
from tercet_gateway.protocol import fields
from tercet_gateway.protocol.constraints import Choices, Format, ResponseFormat, StructuredOutputs
from tercet_gateway.protocol.messages import Message, Messages, chat_options, to_conversation
from tercet_gateway.protocol.request import GenerationRequest, NamedValue, Overrides, ParseOptions
from tercet_gateway.protocol.sampling_params import SamplingParams
from tercet_gateway.protocol.schema import Json, RequestModel, at_most, naming_items, refuse, within
from tercet_gateway.protocol.tools import MAX_TOOLS, Function, ToolChoiceParam, ToolList, ToolName, Tools

CHAT_UNSUPPORTED = fields.UNSUPPORTED | {
    **dict.fromkeys(("audio", "web_search_options", "moderation")),
    "modalities": lambda value: value not in ([], ["text"]),
    "verbosity": lambda value: value != "medium",
}


class _Named(RequestModel):
    name: ToolName


FunctionCall = Annotated[
    Annotated[Literal["none", "auto"], Tag("<mode>")] | Annotated[_Named, Tag("<named>")],
    Discriminator(lambda value: "<mode>" if isinstance(value, str) else "<named>"),
]
Functions = Annotated[list[Function], at_most(MAX_TOOLS)]


class ChatRequest(RequestModel):
    messages: Messages
    tools: ToolList = []
    tool_choice: ToolChoiceParam | None = None
    parallel_tool_calls: bool = True
    functions: Functions = []
    function_call: FunctionCall | None = None
    reasoning_effort: fields.Effort | None = None
    chat_template: str | None = None
    chat_template_kwargs: Json = {}
    documents: fields.Documents = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    max_completion_tokens: fields.MaxTokens = None
    max_tokens: fields.MaxTokens = None
    logprobs: bool = False
    top_logprobs: Annotated[int, within(-1, param=True)] = 0
    include_reasoning: bool = True
    prompt_embeds: None = None  # in chat they are a part of a message, and here they would be ignored

    # The options of `SamplingParams`
    model: str | None = None
    priority: fields.Priority = 0
    cache_salt: fields.CacheSalt = None
    request_id: fields.RequestId = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    temperature: fields.Temperature = None
    top_p: fields.TopP = None
    top_k: fields.TopK = None
    min_p: fields.MinP = None
    presence_penalty: fields.Penalty = None
    frequency_penalty: fields.Penalty = None
    repetition_penalty: fields.RepetitionPenalty = None
    seed: fields.Seed = -1
    stop: fields.Stop = []
    stop_token_ids: fields.StopTokenIds = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: fields.MinTokens = None
    logit_bias: fields.LogitBias = {}
    allowed_token_ids: fields.TokenIdSet | None = None
    bad_words: fields.BadWords = []
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool = True
    truncate_prompt_tokens: fields.CountOrAll = None
    truncation_side: fields.Side = "left"
    mm_processor_kwargs: Json = {}
    _video_sampling = model_validator(mode="before")(staticmethod(fields.with_video_sampling))
    thinking_token_budget: fields.ThinkingBudget = -1
    n: fields.NumChoices = 1
    prompt_logprobs: fields.CountOrAll = None
    logprob_token_ids: fields.TokenIdSet = []
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_token_offsets: bool = False
    echo: bool = False
    stream: bool = False
    stream_options: fields.StreamOptions | None = None
    stream_interval: fields.StreamInterval = 1

    _unsupported = refuse(CHAT_UNSUPPORTED)

    def model_post_init(self, _: Any) -> None:
        """Turns `functions` and `function_call` into `tools` and `tool_choice`, which OpenAI replaced them with."""
        choice = self.function_call
        if isinstance(choice, _Named) and choice.name not in [function["name"] for function in self.functions]:
            message = f"function_call names {quoted(choice.name)}, which is not in functions."
            raise InvalidRequest(message, param="function_call")
        if (self.functions or choice == "none") and (self.tools or self.tool_choice not in (None, choice)):
            message = "functions and function_call cannot go with tools and tool_choice."
            raise InvalidRequest(message, param="functions" if self.functions else "function_call")
        if self.functions:
            self.tools = [{"type": "function", "function": function} for function in self.functions]
            self.parallel_tool_calls = False  # a reply has room for one
            if isinstance(choice, _Named):
                self.tool_choice = {"type": "function", "function": {"name": choice.name}}
            else:
                self.tool_choice = choice

    def offered_tools(self) -> Tools:
        return Tools.of(self.tools, self.tool_choice, self.parallel_tool_calls)

    def conversations(self) -> list[list[Message]]:
        return [self.messages] if self.messages else []

    def chat_options(self, tools: Tools) -> ChatOptions:
        return chat_options(
            self.conversations(),
            tools,
            self.chat_template_kwargs,
            self.chat_template,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            documents_json=orjson.dumps(self.documents),
            reasoning_effort=self.reasoning_effort,
        )

    def to_request(self, overrides: Overrides, *formats: Format) -> GenerationRequest:
        params = SamplingParams.of(self)
        conversations, tools, constraint = self.conversations(), self.offered_tools(), params.constraint(*formats)
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", param="top_logprobs")
        if tools.forced and constraint:
            if not constraint[1].json_object:
                message = f"A tool_choice that forces a call cannot go with {constraint[0]}."
                raise InvalidRequest(message, param="tool_choice")
            constraint = None
        prompts = []
        for index, messages in enumerate(conversations):
            with prefix_errors_with_index("messages", index, len(conversations)):
                prompts.append(to_conversation(messages))
        return GenerationRequest(
            id=overrides.reply_id("chatcmpl-", self.request_id),
            prompts=prompts,
            params=params,
            priority=overrides.priority_or(self.priority),
            max_tokens=NamedValue.first(self, "max_completion_tokens", "max_tokens"),
            logprobs=NamedValue(self.top_logprobs, "top_logprobs") if self.logprobs else None,
            prompt_logprobs=NamedValue.first(self, "prompt_logprobs"),
            add_special_tokens=self.add_special_tokens,
            chat=self.chat_options(tools),
            constraint=constraint,
            tools=tools,
            reasoning=REASONING_UNSPECIFIED,
            parsing=ParseOptions(self.include_reasoning, as_function_call=bool(self.functions)),
        )


_NAMED = naming_items(lambda _, index, count: f"messages[{index}]" if count > 1 else "")


class BatchChatRequest(ChatRequest):
    """Many conversations under one set of options, answered in one body."""

    messages: Annotated[list[Messages], at_most(1024), _NAMED]  # type: ignore[assignment]

    def conversations(self) -> list[list[Message]]:
        return self.messages

    def offered_tools(self) -> Tools:
        return Tools()

    def to_request(self, overrides: Overrides, *formats: Format) -> GenerationRequest:
        if not self.messages:
            raise InvalidRequest("messages holds no conversation.", param="messages")
        if self.n != 1:
            raise InvalidRequest("n must be 1 in a batch.", param="n")
        if self.tool_choice not in (None, "none"):
            raise InvalidRequest('tool_choice must be "none" in a batch.', param="tool_choice")
        if self.tools and self.tool_choice is None:
            field = "functions" if self.functions else "tools"
            raise InvalidRequest(f"{field} cannot be called in a batch.", param=field)
        request = super().to_request(overrides, *formats)
        request.params.stream = False
        return request
