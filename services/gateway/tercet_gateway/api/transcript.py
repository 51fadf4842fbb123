"""A conversation of items or blocks, as the Responses and Messages APIs give it, made into a chat request."""

from dataclasses import replace
from typing import Any, cast

from fastapi import Request

from tercet.errors import InvalidRequest
from tercet_gateway.api.chat import ChatFields, ThinkingBudget
from tercet_gateway.api.chat_messages import Message
from tercet_gateway.fields import ChoiceFields
from tercet_gateway.request import GenerationRequest
from tercet_gateway.schema import Json
from tercet_gateway.web import headers


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def function_tool(name: str, description: str | None = None, parameters: Json | None = None) -> Json:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


class Transcript:
    """All that the assistant does in a row is one message, since templates want a call's results right after it."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def say(self, role: str, parts: list[Json], *, joins: bool = True) -> None:
        """With `joins`, a message of the same role just before it takes the parts."""
        last_role = self._messages[-1]["role"] if self._messages else None
        # Many templates take one system message at most.
        both_instruct = {role, last_role} <= {"system", "developer"}
        if not (both_instruct or (joins and role == last_role)):
            self._messages.append({"role": role, "content": []})
        self._messages[-1]["content"] += parts

    def reason(self, text: str) -> None:
        if text:
            self._assistant().setdefault("reasoning", []).append(text)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str | None, parts: list[Json]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    @property
    def ends_in_assistant_text(self) -> bool:
        last = self._messages[-1] if self._messages else {}
        return last.get("role") == "assistant" and bool(last["content"]) and "tool_calls" not in last

    def messages(self) -> list[Message]:
        joined = [m | {"reasoning": "\n".join(m["reasoning"])} if "reasoning" in m else m for m in self._messages]
        return cast(list[Message], joined)

    def _assistant(self) -> Json:
        self.say("assistant", [])
        return self._messages[-1]


class TranscriptFields(ChoiceFields):
    """Chat's fields for sampling mean the same in these APIs."""

    chat_template_kwargs: dict[str, Any] = {}
    thinking_token_budget: ThinkingBudget = -1

    def translate(
        self, http: Request, prefix: str, transcript: Transcript, *, continues: bool, **in_chat: Any
    ) -> GenerationRequest:
        """`in_chat` holds values, valid already, for chat's own fields."""
        if not (messages := transcript.messages()):
            raise InvalidRequest("The conversation is empty.", param="messages")
        shared = {name: getattr(self, name) for name in TranscriptFields.model_fields}
        chat = ChatFields.model_construct(
            continue_final_message=continues, add_generation_prompt=not continues, **shared | in_chat
        )
        request = chat.translate(http, [messages], chat.offered(), self.structured())
        return replace(request, id=headers.reply_id(prefix, http, self), stepwise=True)
