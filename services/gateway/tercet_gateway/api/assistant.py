"""An assistant's message, whole or in pieces, as chat and generate both write it."""

import secrets
import string
from collections.abc import Iterable

from tercet_gateway.output.choice import Delta
from tercet_gateway.output.parsers.base import CallDelta
from tercet_gateway.planning import Plan
from tercet_gateway.schema import Json


class MessageWriter:
    def __init__(self, plan: Plan) -> None:
        self._short_ids = plan.model.description.short_call_ids
        self._named = bool(plan.parsing and plan.parsing.named)
        self._calling: set[int] = set()  # the choices that have made a call

    def delta(self, delta: Delta) -> Json:
        parsed = delta.parsed
        written: Json = {"content": parsed.content} if parsed.content or not (parsed.reasoning or parsed.calls) else {}
        if parsed.reasoning:
            written["reasoning"] = parsed.reasoning
        if parsed.calls:
            self._calling.add(delta.index)
            written["tool_calls"] = [{"index": number, **call} for number, call in self._calls(parsed.calls).items()]
        return written

    def message(self, choice: Delta, role: str = "assistant", echo: str = "") -> Json:
        parsed = choice.parsed
        content = echo + parsed.content or (None if parsed.calls or parsed.reasoning else "")
        message: Json = {"role": role, "content": content, "refusal": None, "reasoning": parsed.reasoning or None}
        if parsed.calls:
            self._calling.add(choice.index)
            message["tool_calls"] = list(self._calls(parsed.calls).values())
        return message

    def finish_reason(self, delta: Delta) -> str | None:
        """Ask after the delta has been written."""
        called = delta.finish_reason == "stop" and delta.index in self._calling and not self._named
        return "tool_calls" if called else delta.finish_reason

    def _calls(self, pieces: Iterable[CallDelta]) -> dict[int, Json]:
        calls: dict[int, Json] = {}
        for number, name, arguments in pieces:
            if name is not None:
                calls[number] = {"id": self._new_id(), "type": "function", "function": {"name": name, "arguments": ""}}
            calls.setdefault(number, {"function": {"arguments": ""}})["function"]["arguments"] += arguments
        return calls

    def _new_id(self) -> str:
        if self._short_ids:
            return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        return f"chatcmpl-tool-{secrets.token_hex(8)}"
