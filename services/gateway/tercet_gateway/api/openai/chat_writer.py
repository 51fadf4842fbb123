"""A generation as a chat completion, whole or in chunks."""

import secrets
import string
from collections.abc import Iterable
from typing import cast

from tercet_gateway.api.openai.chunks import ChoiceFormat
from tercet_gateway.output.arguments import is_object
from tercet_gateway.output.choice import Delta
from tercet_gateway.protocol.messages import Message, text_of
from tercet_gateway.protocol.request import Conversation
from tercet_gateway.protocol.schema import Json
from tercet_gateway.serving.planning import Plan


class MessageWriter:
    """An assistant's message, whole or in pieces, as chat and generate both write it."""

    def __init__(self, plan: Plan) -> None:
        as_function_call = plan.request.parsing and plan.request.parsing.as_function_call
        self._short_ids = plan.model.description.short_call_ids
        self._named = plan.request.tools.choice == "named"
        self._key = "function_call" if as_function_call else "tool_calls"
        self._arguments: dict[int, dict[int, list[str]]] = {}  # in pieces, by unfinished choice and by call

    def delta(self, delta: Delta) -> Json:
        parsed = delta.parsed
        written: Json = {"content": parsed.content} if parsed.content or not (parsed.reasoning or parsed.calls) else {}
        if parsed.reasoning:
            written["reasoning"] = parsed.reasoning
        if parsed.calls:
            written |= self._field([{"index": number, **call} for number, call in self._calls(delta).items()])
        return written

    def message(self, choice: Delta, role: str = "assistant", echo: str = "") -> Json:
        parsed = choice.parsed
        content = echo + parsed.content or (None if parsed.calls or parsed.reasoning else "")
        message: Json = {"role": role, "content": content, "refusal": None, "reasoning": parsed.reasoning or None}
        return message | self._field(list(self._calls(choice).values())) if parsed.calls else message

    def finish_reason(self, delta: Delta) -> str | None:
        """Ask once, after the delta has been written."""
        if delta.finish_reason is None:
            return None
        calls = self._arguments.pop(delta.index, {}).values()
        if delta.finish_reason == "stop" and calls and not self._named:
            return self._key if all(is_object("".join(pieces)) for pieces in calls) else "stop"
        return delta.finish_reason

    def _field(self, calls: list[Json]) -> Json:
        return {self._key: calls if self._key == "tool_calls" else calls[0]["function"]}

    def _calls(self, delta: Delta) -> dict[int, Json]:
        calls: dict[int, Json] = {}
        so_far = self._arguments.setdefault(delta.index, {})
        for number, name, arguments in delta.parsed.calls:
            if name is not None:
                calls[number] = {"id": self._new_id(), "type": "function", "function": {"name": name, "arguments": ""}}
            calls.setdefault(number, {"function": {"arguments": ""}})["function"]["arguments"] += arguments
            so_far.setdefault(number, []).append(arguments)
        return calls

    def _new_id(self) -> str:
        if self._short_ids:
            return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        return f"chatcmpl-tool-{secrets.token_hex(8)}"


class ChatFormat(ChoiceFormat):
    chunk_object, body_object = "chat.completion.chunk", "chat.completion"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._writer = MessageWriter(plan)

    def opening_chunks(self) -> Iterable[Json]:
        (role, echo), ids = self._role_and_echo(0), self.prompt_token_ids(0)
        for index in range(self.plan.num_choices):
            choice = {"index": index, "delta": {"role": role, "content": ""}, "logprobs": None, "finish_reason": None}
            yield {"choices": [choice], "prompt_token_ids": ids}
            if echo:
                yield {"choices": [choice | {"delta": {"content": echo}}]}

    def chunk(self, delta: Delta) -> Json | None:
        parsed = delta.parsed
        has_output = parsed.content or parsed.reasoning or parsed.calls or delta.finish_reason or delta.logprobs
        if not (has_output or (self.params.return_token_ids and delta.token_ids)):
            return None
        return {"choices": [self._choice(delta, "delta", self._writer.delta(delta))]}

    def body(self, choices: list[Delta]) -> Json:
        return {"choices": [self.whole_choice(choice) for choice in choices], **self.about_prompt(choices[0])}

    def whole_choice(self, choice: Delta) -> Json:
        return self._choice(
            choice, "message", self._writer.message(choice, *self._role_and_echo(choice.index // self.plan.n))
        )

    def about_prompt(self, choice: Delta) -> Json:
        ids = self.prompt_token_ids(choice.index // self.plan.n)
        return {"prompt_logprobs": self.prompt_logprobs(choice), "prompt_token_ids": ids}

    def _choice(self, delta: Delta, key: str, content: Json) -> Json:
        return {
            "index": delta.index,
            key: content,
            "logprobs": self.logprobs.chat(delta.logprobs) if self.request.logprobs else None,
            "finish_reason": self._writer.finish_reason(delta),
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if self.params.return_token_ids else None,
        }

    def _role_and_echo(self, number: int) -> tuple[str, str]:
        if not isinstance(conversation := self.request.prompts[number], Conversation) or self.request.chat is None:
            return "assistant", ""
        last = cast(Message, conversation.messages[-1])
        role = "assistant" if self.request.chat.add_generation_prompt else last["role"]
        return role, text_of(last) if self.params.echo and last["role"] == role else ""


class BatchChatFormat(ChatFormat):
    def body(self, choices: list[Delta]) -> Json:
        written = [self.whole_choice(choice) | self.about_prompt(choice) for choice in choices]
        return {"choices": written, "prompt_logprobs": None, "prompt_token_ids": None}
