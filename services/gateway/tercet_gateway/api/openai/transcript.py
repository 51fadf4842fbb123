"""A conversation of items or blocks, as the Responses and Messages APIs give it, made into a chat request."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Protocol, cast

from pydantic import AfterValidator, BeforeValidator

from tercet.runtime.errors import InvalidRequest
from tercet_gateway.api.openai.chat import ChatRequest
from tercet_gateway.protocol.constraints import Format
from tercet_gateway.protocol.messages import MAX_MESSAGES, Message
from tercet_gateway.protocol.request import GenerationRequest, Overrides
from tercet_gateway.protocol.sampling_params import CommonParams
from tercet_gateway.protocol.schema import Json, at_most

_MAX_BLOCKS = 2 * MAX_MESSAGES
_NESTING = ("content", "output", "summary", "tools")


def _few_blocks(raw: Any) -> Any:
    """They are counted before they are validated, which takes far longer and holds up every stream."""
    level, count = raw if isinstance(raw, list) else [], 0
    while level and (count := count + len(level)) <= _MAX_BLOCKS:
        lists = (one.get(key) for one in level if isinstance(one, dict) for key in _NESTING)
        level = [block for blocks in lists if isinstance(blocks, list) for block in blocks]
    if level:
        raise ValueError(f"it may have at most {_MAX_BLOCKS} entries in all, those within others included")
    return raw


FEW_BLOCKS = BeforeValidator(_few_blocks)


def _check_callers(callers: list[str]) -> list[str]:
    if "direct" not in callers:
        raise InvalidRequest("A tool's allowed_callers must include direct, since no code runs here.", param="tools")
    return callers


Callers = Annotated[list[str], at_most(16), AfterValidator(_check_callers)]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url, **({"detail": detail} if detail else {})}}


class _Visible(Protocol):
    def part(self) -> Json: ...


def parts_of(content: str | Sequence[_Visible]) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else [visible.part() for visible in content]


def function_tool(name: str, description: str | None = None, parameters: Json | None = None) -> Json:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


class Transcript:
    """All that the assistant does in a row is one message, since templates want a call's results right after it."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def add_message(self, role: str, parts: list[Json], *, joins: bool = True) -> None:
        """With `joins`, a message of the same role just before it takes the parts."""
        last_role = self._messages[-1]["role"] if self._messages else None
        # Many templates take one system message at most.
        both_instruct = {role, last_role} <= {"system", "developer"}
        if not (both_instruct or (joins and role == last_role)):
            self._messages.append({"role": role, "content": []})
        self._messages[-1]["content"] += parts

    def continue_text(self, parts: list[Json]) -> None:
        """More of the assistant's text, which was cut off, perhaps in mid-word."""
        content = self._assistant()["content"]
        if content and parts and "text" in content[-1] and "text" in parts[0]:
            parts = [text_part(content.pop()["text"] + parts[0]["text"]), *parts[1:]]
        content += parts

    def add_reasoning(self, text: str) -> None:
        if text:
            self._assistant().setdefault("reasoning", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str | None, parts: list[Json], name: str | None = None) -> None:
        named = {"name": name} if name else {}
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": parts, **named})

    @property
    def ends_in_assistant_text(self) -> bool:
        last = self._messages[-1] if self._messages else {}
        return last.get("role") == "assistant" and bool(last["content"]) and "tool_calls" not in last

    def messages(self) -> list[Message]:
        messages: list[Json] = [message | {"content": _texts_joined(message["content"])} for message in self._messages]
        messages = [m | {"reasoning": "\n".join(m["reasoning"])} if "reasoning" in m else m for m in messages]
        # Reasoning that was cut off starts again. As a turn of its own it would read as an answer of nothing.
        if messages and (last := messages[-1])["role"] == "assistant" and not (last["content"] or "tool_calls" in last):
            messages.pop()
        return cast(list[Message], messages)

    def _assistant(self) -> Json:
        self.add_message("assistant", [])
        return self._messages[-1]


def _texts_joined(parts: list[Json]) -> list[Json]:
    """Of several texts, Gemma's template shows only a system message's first, and Harmony runs them together."""
    joined: list[Json] = []
    for is_text, run in itertools.groupby(parts, lambda part: "text" in part):
        alike = list(run)
        joined += [text_part("\n".join(part["text"] for part in alike))] if is_text else alike
    return joined


class ChatExtras(CommonParams):
    """Chat's options, which the Responses and Messages APIs take beside their own."""

    chat_template_kwargs: Json = {}
    include_reasoning: bool = True

    def translate(
        self,
        overrides: Overrides,
        prefix: str,
        transcript: Transcript,
        *formats: Format,
        continues: bool,
        **in_chat: Any,
    ) -> GenerationRequest:
        """`in_chat` holds values, valid already, for chat's other fields."""
        if not (messages := transcript.messages()):
            raise InvalidRequest("The conversation is empty.", param="messages")
        extras = {name: getattr(self, name) for name in ChatExtras.model_fields}
        chat = ChatRequest.model_construct(
            messages=messages, continue_final_message=continues, add_generation_prompt=not continues, **extras | in_chat
        )
        request = chat.to_request(overrides, *formats)
        if continues and (request.constraint or request.tools.forced):
            field = request.constraint[0] if request.constraint else "tools"
            raise InvalidRequest(f"An unfinished reply cannot be continued, since {field} would start it again.")
        return replace(request, id=overrides.reply_id(prefix, self.request_id), stepwise=True)
