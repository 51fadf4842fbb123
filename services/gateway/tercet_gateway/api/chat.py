"""`POST /v1/chat/completions`"""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, Literal, Self, cast

import orjson
from fastapi import APIRouter, Request, Response
from pydantic import model_validator

from tercet.errors import InvalidRequest
from tercet.v1.render_pb2 import Conversation
from tercet_gateway.api import headers
from tercet_gateway.api.body import JsonRoute
from tercet_gateway.api.messages import Messages, text_of
from tercet_gateway.api.reply import Dialect, Json, Reply
from tercet_gateway.fields import SamplingFields, at_most, within
from tercet_gateway.output.choice import Delta
from tercet_gateway.request import GenerationRequest, Named

router = APIRouter(route_class=JsonRoute)


class ChatRequest(SamplingFields):
    messages: Messages
    max_completion_tokens: Annotated[int, within(1, param=True)] | None = None
    max_tokens: Annotated[int, within(1, param=True)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, within(-1, param=True)] = 0
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    documents: Annotated[list[dict[str, Any]], at_most(1024)] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    _NOT_BUILT: ClassVar[dict[str, Callable[[Any], object]]] = SamplingFields._NOT_BUILT | {
        "tools": lambda value: value != [],
        "tool_choice": lambda value: value not in ("none", "auto"),
        "thinking_token_budget": lambda value: value != -1,
        "chat_template": lambda _: True,
    }

    @model_validator(mode="after")
    def _check_chat(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", param="top_logprobs")
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequest("continue_final_message needs add_generation_prompt to be false.")
        return self

    def conversation(self) -> Conversation:
        variables: dict[str, Any] = {}
        if self.reasoning_effort:
            variables = {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
        if self.documents is not None:
            variables["documents"] = self.documents
        return Conversation(
            messages_json=orjson.dumps(self.messages),
            variables_json=orjson.dumps(variables | self.chat_template_kwargs),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class _Chat(Dialect):
    chunk_object, body_object = "chat.completion.chunk", "chat.completion"

    def opening_chunks(self) -> Iterable[Json]:
        role, echo, ids = self._role(), self._echo(), self._prompt_token_ids()
        for index in range(self.plan.num_choices):
            choice = {"index": index, "delta": {"role": role, "content": ""}, "logprobs": None, "finish_reason": None}
            yield {"choices": [choice], "prompt_token_ids": ids}
            if echo:
                yield {"choices": [choice | {"delta": {"content": echo}}]}

    def chunk(self, delta: Delta) -> Json | None:
        if not (delta.text or delta.finish_reason or delta.logprobs or self.fields.return_token_ids):
            return None
        return {"choices": [self._choice(delta, "delta", {"content": delta.text})]}

    def body(self, choices: list[Delta]) -> Json:
        message, echo = {"role": self._role(), "refusal": None, "reasoning": None}, self._echo()
        most = self.fields.prompt_logprobs
        return {
            "choices": [
                self._choice(choice, "message", message | {"content": echo + choice.text}) for choice in choices
            ],
            "prompt_logprobs": None if most is None else self.logprobs.prompt(choices[0].prompt_logprobs, most),
            "prompt_token_ids": self._prompt_token_ids(),
        }

    def _choice(self, delta: Delta, key: str, content: Json) -> Json:
        return {
            "index": delta.index,
            key: content,
            "logprobs": self.logprobs.chat(delta.logprobs) if self.request.logprobs else None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if self.fields.return_token_ids else None,
        }

    def _role(self) -> str:
        chat = cast(ChatRequest, self.fields)
        return "assistant" if chat.add_generation_prompt else chat.messages[-1]["role"]

    def _echo(self) -> str:
        last = cast(ChatRequest, self.fields).messages[-1]
        return text_of(last) if self.fields.echo and last["role"] == self._role() else ""

    def _prompt_token_ids(self) -> list[int] | None:
        return self.plan.prompts[0].token_ids[:] if self.fields.return_token_ids else None


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest, http: Request) -> Response:
    request = GenerationRequest(
        id=headers.reply_id("chatcmpl-", http, body),
        prompts=body.conversation(),
        fields=body,
        add_special_tokens=body.add_special_tokens,
        max_tokens=Named.first(body, "max_completion_tokens", "max_tokens"),
        logprobs=Named(body.top_logprobs, "top_logprobs") if body.logprobs else None,
        prompt_logprobs=Named.first(body, "prompt_logprobs"),
        priority=headers.priority(http, body),
    )
    return Reply(request, _Chat)
