"""A request's `tools` and `tool_choice`. Templates know no namespaces, so a function's becomes part of its name."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Tag

from tercet.runtime.errors import InvalidRequest, quoted
from tercet_gateway.api.transcript import FEW_BLOCKS, Callers, function_tool
from tercet_gateway.schema import Fields, Json, at_most, by_type
from tercet_gateway.tools import MAX_TOOLS, ToolName


def full_name(namespace: str | None, name: str) -> str:
    """As the model sees it."""
    return f"{namespace}__{name}" if namespace else name


def _check_type(tool: Any) -> Any:
    if isinstance(tool, dict) and isinstance(kind := tool.get("type"), str) and kind not in ("function", "namespace"):
        message = f"tools holds one of type {quoted(kind)}; only functions, and namespaces of them, are supported."
        raise InvalidRequest(message, param="tools")
    return tool


class _FunctionName(Fields):
    type: Literal["function"]
    name: ToolName


class _Function(_FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    allowed_callers: Callers | None = None

    def in_chat(self) -> Iterator[Json]:
        yield function_tool(self.name, self.description, self.parameters)


class _Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[Annotated[_Function, BeforeValidator(_check_type)]], at_most(MAX_TOOLS)]

    def in_chat(self) -> Iterator[Json]:
        for place, tool in enumerate(self.tools):
            description = "\n".join(filter(None, ("" if place else self.description, tool.description)))
            yield function_tool(full_name(self.name, tool.name), description or None, tool.parameters)


class _AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[_FunctionName], at_most(MAX_TOOLS)]


_Tool = Annotated[
    Annotated[_Function, Tag("<function>")] | Annotated[_Namespace, Tag("<namespace>")],
    by_type(),
    BeforeValidator(_check_type),
]
_Chosen = Annotated[
    Annotated[_FunctionName, Tag("<function>")] | Annotated[_AllowedTools, Tag("<allowed_tools>")], by_type()
]
_ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("<mode>")] | Annotated[_Chosen, Tag("<object>")],
    Discriminator(lambda value: "<mode>" if isinstance(value, str) else "<object>"),
]


class ResponsesTools(Fields):
    tools: Annotated[list[_Tool], at_most(MAX_TOOLS), FEW_BLOCKS] = []
    tool_choice: _ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def tools_in_chat(self) -> Json:
        functions = [function for tool in self.tools for function in tool.in_chat()]
        names, choice = {function["function"]["name"] for function in functions}, self.tool_choice
        if not len(names) == len(functions) <= MAX_TOOLS:
            raise InvalidRequest(f"tools may hold {MAX_TOOLS} functions, and no two of one name.", param="tools")
        if isinstance(choice, _AllowedTools):
            allowed = {tool.name for tool in choice.tools}
            if unknown := allowed - names:
                message = f"tool_choice names {quoted(min(unknown))}, which is not in tools."
                raise InvalidRequest(message, param="tool_choice")
            functions, choice = [one for one in functions if one["function"]["name"] in allowed], choice.mode
        return {
            "tools": functions,
            "tool_choice": choice if isinstance(choice, str) else function_tool(choice.name),
            "parallel_tool_calls": self.parallel_tool_calls,
        }

    def naming(self, called: str) -> Json:
        """The fields of an item that name the function which the model called."""
        return self.in_namespaces.get(called, {"name": called})

    @cached_property
    def in_namespaces(self) -> dict[str, Json]:
        groups = (tool for tool in self.tools if isinstance(tool, _Namespace))
        return {
            full_name(group.name, tool.name): {"name": tool.name, "namespace": group.name}
            for group in groups
            for tool in group.tools
        }
