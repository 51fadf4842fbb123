"""A request's `tools` and `tool_choice`. Templates know no namespaces, so a function's becomes part of its name."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from tercet.runtime.errors import InvalidRequest
from tercet_gateway.api.openai.transcript import Callers, function_tool
from tercet_gateway.protocol.schema import Json, RequestModel, at_most, by_type, check_type
from tercet_gateway.protocol.tools import MAX_TOOLS, ToolName


def full_name(namespace: str | None, name: str) -> str:
    """As the model sees it."""
    return f"{namespace}__{name}" if namespace else name


_UNSUPPORTED_TYPE = "tools holds one of type {}; only functions, and namespaces of them, are supported."
_CHECK_TYPE = check_type(lambda kind: kind in ("function", "namespace"), _UNSUPPORTED_TYPE, "tools")


class _FunctionName(RequestModel):
    type: Literal["function"]
    name: ToolName


class _Function(_FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    allowed_callers: Callers | None = None

    def in_chat(self) -> Iterator[Json]:
        yield function_tool(self.name, self.description, self.parameters)


class _Namespace(RequestModel):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[Annotated[_Function, _CHECK_TYPE]], at_most(MAX_TOOLS)]

    def in_chat(self) -> Iterator[Json]:
        for position, tool in enumerate(self.tools):
            description = "\n".join(filter(None, ("" if position else self.description, tool.description)))
            yield function_tool(full_name(self.name, tool.name), description or None, tool.parameters)


class _AllowedTools(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[_FunctionName], at_most(MAX_TOOLS)]


ResponsesTool = Annotated[
    Annotated[_Function, Tag("<function>")] | Annotated[_Namespace, Tag("<namespace>")], by_type(), _CHECK_TYPE
]
_Chosen = Annotated[
    Annotated[_FunctionName, Tag("<function>")] | Annotated[_AllowedTools, Tag("<allowed_tools>")], by_type()
]
ResponsesToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("<mode>")] | Annotated[_Chosen, Tag("<object>")],
    Discriminator(lambda value: "<mode>" if isinstance(value, str) else "<object>"),
]


def tools_in_chat(tools: list[ResponsesTool], choice: ResponsesToolChoice) -> Json:
    functions = [function for tool in tools for function in tool.in_chat()]
    names = {function["function"]["name"] for function in functions}
    if not len(names) == len(functions) <= MAX_TOOLS:
        raise InvalidRequest(f"tools may hold {MAX_TOOLS} functions, and no two of one name.", param="tools")
    if isinstance(choice, _AllowedTools):
        allowed = {"mode": choice.mode, "tools": [function_tool(tool.name) for tool in choice.tools]}
        return {"tools": functions, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    return {"tools": functions, "tool_choice": choice if isinstance(choice, str) else function_tool(choice.name)}


def namespaced_functions(tools: list[ResponsesTool]) -> dict[str, Json]:
    """By the name that the model calls it by, the fields that name each function in an item."""
    return {
        full_name(group.name, tool.name): {"name": tool.name, "namespace": group.name}
        for group in tools
        if isinstance(group, _Namespace)
        for tool in group.tools
    }
