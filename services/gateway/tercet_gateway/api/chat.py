"""`POST /v1/chat/completions`"""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, Literal, Self, cast

import orjson
from fastapi import APIRouter, Request, Response
from pydantic import model_validator

from tercet.model.prompts import prefix_errors_with_index
from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import REASONING_UNSPECIFIED, ChatOptions, ToolChoice
from tercet_gateway.api import chunks
from tercet_gateway.api.assistant import MessageWriter
from tercet_gateway.api.chat_messages import Message, Messages, text_of, to_conversation
from tercet_gateway.api.dialect import Dialect
from tercet_gateway.api.functions import FunctionFields
from tercet_gateway.constraints import Structured
from tercet_gateway.fields import SamplingFields
from tercet_gateway.offload import offload
from tercet_gateway.output.choice import Delta
from tercet_gateway.planning import Plan
from tercet_gateway.request import Conversation, GenerationRequest, Named, Reading
from tercet_gateway.schema import Json, at_most, within
from tercet_gateway.tools import Tools
from tercet_gateway.web import headers
from tercet_gateway.web.body import JsonRoute

router = APIRouter(route_class=JsonRoute)

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TemplateFields(FunctionFields):
    """What shapes a conversation's prompt."""

    reasoning_effort: Effort | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    documents: Annotated[list[dict[str, Any]], at_most(1024)] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat_options(self, tools: Tools, conversations: list[list[Message]]) -> ChatOptions:
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequest("continue_final_message needs add_generation_prompt to be false.")
        for index, messages in enumerate(conversations if self.continue_final_message else ()):
            with prefix_errors_with_index("messages", index, len(conversations)):
                if messages[-1].get("tool_calls") and not text_of(messages[-1]):
                    message = "The final message has only tool calls, so it has no text to continue."
                    raise InvalidRequest(message, param="continue_final_message")
        template = self.chat_template or self.chat_template_kwargs.get("chat_template")
        return ChatOptions(
            variables_json=orjson.dumps({k: v for k, v in self.chat_template_kwargs.items() if k != "chat_template"}),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            tools_json=orjson.dumps([{"type": "function", "function": function} for function in tools.functions]),
            tool_choice=ToolChoice.Value(f"TOOL_CHOICE_{tools.choice.upper()}"),
            tool_name=tools.name,
            documents_json=orjson.dumps(self.documents),
            reasoning_effort=self.reasoning_effort or "",
            template=None if template is None else str(template),
        )


class ChatFields(SamplingFields, TemplateFields):
    """All of a chat request but its messages."""

    max_completion_tokens: Annotated[int, within(1, param=True)] | None = None
    max_tokens: Annotated[int, within(1, param=True)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, within(-1, param=True)] = 0
    include_reasoning: bool = True
    add_special_tokens: bool = False
    prompt_embeds: None = None  # in chat they are a part of a message, and here they would be ignored

    _NOT_BUILT: ClassVar[dict[str, Callable[[Any], object]]] = SamplingFields._NOT_BUILT | {
        **dict.fromkeys(("audio", "web_search_options", "moderation"), lambda _: True),
        "modalities": lambda given: given not in ([], ["text"]),
        "verbosity": lambda given: given != "medium",
    }

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", param="top_logprobs")
        return self

    def translate(
        self, http: Request, conversations: list[list[Message]], tools: Tools, structured: Structured | None
    ) -> GenerationRequest:
        if tools.choice in ("named", "required") and structured and not structured[1].json_object:
            raise InvalidRequest(
                f"A tool_choice that forces a call cannot go with {structured[0]}.", param="tool_choice"
            )
        forcing, prompts = tools.forcing(), []
        for index, messages in enumerate(conversations):
            with prefix_errors_with_index("messages", index, len(conversations)):
                prompts.append(to_conversation(messages))
        return GenerationRequest(
            id=headers.reply_id("chatcmpl-", http, self),
            prompts=prompts,
            fields=self,
            priority=headers.priority(http, self),
            max_tokens=Named.first(self, "max_completion_tokens", "max_tokens"),
            logprobs=Named(self.top_logprobs, "top_logprobs") if self.logprobs else None,
            prompt_logprobs=Named.first(self, "prompt_logprobs"),
            add_special_tokens=self.add_special_tokens,
            chat=self.chat_options(tools, conversations),
            structured=("tools", forcing) if forcing else structured,
            thinking_token_budget=self.thinking_budget,
            reasoning=REASONING_UNSPECIFIED,
            reading=Reading(tools, self.include_reasoning),
        )


class ChatRequest(ChatFields):
    messages: Messages

    def to_request(self, http: Request) -> GenerationRequest:
        return self.translate(http, [self.messages], self.offered(), self.structured())


class ChatDialect(Dialect):
    chunk_object, body_object = "chat.completion.chunk", "chat.completion"

    def __init__(self, request: GenerationRequest, plan: Plan) -> None:
        super().__init__(request, plan)
        self._writer = MessageWriter(
            plan, as_function_call=isinstance(self.fields, FunctionFields) and bool(self.fields.functions)
        )

    def opening_chunks(self) -> Iterable[Json]:
        (role, echo), ids = self._speaker(0), self.prompt_token_ids(self.plan.prompts[0])
        for index in range(self.plan.num_choices):
            choice = {"index": index, "delta": {"role": role, "content": ""}, "logprobs": None, "finish_reason": None}
            yield {"choices": [choice], "prompt_token_ids": ids}
            if echo:
                yield {"choices": [choice | {"delta": {"content": echo}}]}

    def chunk(self, delta: Delta) -> Json | None:
        parsed = delta.parsed
        has_news = parsed.content or parsed.reasoning or parsed.calls or delta.finish_reason or delta.logprobs
        if not (has_news or (self.fields.return_token_ids and delta.token_ids)):
            return None
        return {"choices": [self._choice(delta, "delta", self._writer.delta(delta))]}

    def body(self, choices: list[Delta]) -> Json:
        return {"choices": [self.whole_choice(choice) for choice in choices], **self.about_prompt(choices[0])}

    def whole_choice(self, choice: Delta) -> Json:
        return self._choice(
            choice, "message", self._writer.message(choice, *self._speaker(choice.index // self.plan.n))
        )

    def about_prompt(self, choice: Delta) -> Json:
        ids = self.prompt_token_ids(self.plan.prompts[choice.index // self.plan.n])
        return {"prompt_logprobs": self.prompt_logprobs(choice), "prompt_token_ids": ids}

    def _choice(self, delta: Delta, key: str, content: Json) -> Json:
        return {
            "index": delta.index,
            key: content,
            "logprobs": self.logprobs.chat(delta.logprobs) if self.request.logprobs else None,
            "finish_reason": self._writer.finish_reason(delta),
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if self.fields.return_token_ids else None,
        }

    def _speaker(self, number: int) -> tuple[str, str]:
        """The reply's role, and the text that it echoes."""
        if not isinstance(conversation := self.request.prompts[number], Conversation) or self.request.chat is None:
            return "assistant", ""
        last = cast(Message, conversation.messages[-1])
        role = "assistant" if self.request.chat.add_generation_prompt else last["role"]
        return role, text_of(last) if self.fields.echo and last["role"] == role else ""


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest, http: Request) -> Response:
    return chunks.reply(await offload(body.to_request, http), ChatDialect)
