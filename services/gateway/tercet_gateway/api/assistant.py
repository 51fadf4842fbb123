"""An assistant's message, whole or in pieces, as chat and generate both write it."""

import secrets
import string

from tercet_gateway.output.arguments import is_object
from tercet_gateway.output.choice import Delta
from tercet_gateway.planning import Plan
from tercet_gateway.schema import Json


class MessageWriter:
    def __init__(self, plan: Plan, *, as_function_call: bool = False) -> None:
        """`as_function_call` is for a request with OpenAI's older `functions`, which gets one call at most."""
        self._short_ids = plan.model.description.short_call_ids
        self._named = bool(plan.parsing and plan.parsing.named)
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
