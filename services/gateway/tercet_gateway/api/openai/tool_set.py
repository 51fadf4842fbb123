"""The tools of a conversation in which they come and go.

A template lists tools at the top of the prompt, so a change to that list would leave nothing of the prompt cached.
Instead the list stays as it began, and each later change is told to the model as text, at the place where it happens.
"""

import orjson

from tercet.runtime.errors import InvalidRequest, quoted
from tercet_gateway.api.openai.transcript import function_tool, text_part
from tercet_gateway.protocol.request import GenerationRequest
from tercet_gateway.protocol.schema import Json
from tercet_gateway.protocol.tools import MAX_TOOLS


def chat_tool(name: str, description: str | None, parameters: Json | None, *, strict: bool | None = None) -> Json:
    tool = function_tool(name, description, parameters)
    if strict:
        tool["function"]["strict"] = True
    return tool


class ToolSet:
    """Tools are given in chat's form."""

    def __init__(self) -> None:
        self._declared: dict[str, Json] = {}
        self._listed: dict[str, Json] = {}  # by the template
        self._shown: dict[str, Json] = {}  # the last definition that the model has seen, in the list or later
        self._available: dict[str, Json] = {}

    def declare(self, tool: Json, *, deferred: bool = False) -> None:
        """From the start of the conversation. The model knows nothing of a deferred tool until it is loaded."""
        name = self._register(tool)
        if not deferred:
            self._listed[name] = self._shown[name] = self._available[name] = tool

    def add(self, tool: Json) -> Json:
        """Returns the text part that tells the model."""
        return self.load(self._register(tool))

    def load(self, name: str) -> Json:
        """A definition is written once, so that the prompt grows no faster than the request."""
        tool = self._available[name] = self._find(name)
        if (shown := self._shown.get(name)) is tool or shown == tool:
            self._shown[name] = tool
            return text_part(f"The tool {name} can be called.")
        self._shown[name] = tool
        return text_part(f"The tool {name} can now be called:\n{orjson.dumps(_without_nulls(tool)).decode()}")

    def remove(self, name: str) -> Json:
        self._find(name)
        self._available.pop(name, None)
        return text_part(f"The tool {name} can no longer be called.")

    def require(self, name: str) -> None:
        """`tool_choice` names it, so it cannot stay deferred."""
        if name in self._declared and name not in self._shown:
            self.declare(self._declared[name])

    def available(self) -> list[Json]:
        """Those that the reply may call."""
        return list(self._available.values())

    def list_in(self, request: GenerationRequest) -> GenerationRequest:
        """Gives the opening list to the template of a request that offers the `available` tools."""
        assert request.chat
        offered = {function["name"] for function in request.tools.functions}
        hidden = self._available.keys() - offered  # by `tool_choice`
        # With no list at all, a template would not say how a call is written.
        if listed := [_without_nulls(tool) for name, tool in self._listed.items() if name not in hidden]:
            request.chat.tools_json = orjson.dumps(listed)
        return request

    def _register(self, tool: Json) -> str:
        name: str = tool["function"]["name"]
        self._declared[name] = tool
        if len(self._declared) > MAX_TOOLS:
            raise InvalidRequest(f"A conversation may have at most {MAX_TOOLS} tools.", param="tools")
        return name

    def _find(self, name: str) -> Json:
        if name not in self._declared:
            raise InvalidRequest(f"A tool_reference names {quoted(name)}, which is not in tools.", param="tools")
        return self._declared[name]


def _without_nulls(tool: Json) -> Json:
    return tool | {"function": {key: value for key, value in tool["function"].items() if value is not None}}
