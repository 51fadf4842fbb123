"""A request's `tools` and `tool_choice`, and the blocks that change the tools in mid-conversation."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from tercet.runtime.errors import InvalidRequest
from tercet_gateway.api.openai.tool_set import ToolSet, chat_tool
from tercet_gateway.api.openai.transcript import Callers, function_tool
from tercet_gateway.protocol.schema import Json, RequestModel, at_most, by_type, check_type
from tercet_gateway.protocol.tools import ToolName

_SEARCH = "tool_search_tool_"
_NOT_RUN_HERE = "tools holds one of type {}; only custom tools are supported, since this server runs none itself."


class _CustomTool(RequestModel):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Annotated[list[dict[str, Any]], at_most(64)] = []
    allowed_callers: Callers | None = None
    strict: bool = False
    defer_loading: bool = False

    def in_chat(self) -> Json:
        examples = {"examples": self.input_examples} if self.input_examples else {}
        return chat_tool(self.name, self.description, self.input_schema | examples, strict=self.strict)


class _ToolSearch(RequestModel):
    """The server's search among deferred tools. Here it finds them all, before the conversation starts."""

    type: str


def _tool_tag(tool: Any) -> str:
    return "<search>" if isinstance(tool, dict) and str(tool.get("type")).startswith(_SEARCH) else "<custom>"


AnthropicTool = Annotated[
    Annotated[_CustomTool, Tag("<custom>")] | Annotated[_ToolSearch, Tag("<search>")],
    Discriminator(_tool_tag),
    check_type(lambda kind: kind == "custom" or kind.startswith(_SEARCH), _NOT_RUN_HERE),
]


def declared(tools: list[AnthropicTool]) -> ToolSet:
    result, custom = ToolSet(), [tool for tool in tools if isinstance(tool, _CustomTool)]
    client_searches = len(custom) == len(tools) and not all(tool.defer_loading for tool in custom)
    for tool in custom:
        result.declare(tool.in_chat(), deferred=tool.defer_loading and client_searches)
    return result


class ToolUseChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def in_chat(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequest("tool_choice of type tool needs a name.")
        return function_tool(self.name)


class ToolReferenceBlock(RequestModel):
    """In the result of a client's own search."""

    type: Literal["tool_reference"]
    tool_name: ToolName

    def apply(self, tools: ToolSet) -> Json:
        return tools.load(self.tool_name)


class _Reference(RequestModel):
    type: Literal["tool_reference"]
    name: ToolName


class _Definition(RequestModel):
    type: Literal["tool_definition"]
    definition: Annotated[_CustomTool, check_type(lambda kind: kind == "custom", _NOT_RUN_HERE)]


class ToolAdditionBlock(RequestModel):
    type: Literal["tool_addition"]
    tool: Annotated[
        Annotated[_Reference, Tag("<tool_reference>")] | Annotated[_Definition, Tag("<tool_definition>")], by_type()
    ]

    def apply(self, tools: ToolSet) -> Json:
        if isinstance(self.tool, _Reference):
            return tools.load(self.tool.name)
        return tools.add(self.tool.definition.in_chat())


class ToolRemovalBlock(RequestModel):
    type: Literal["tool_removal"]
    tool: _Reference

    def apply(self, tools: ToolSet) -> Json:
        return tools.remove(self.tool.name)
