"""A request's `tools` and `tool_choice`. Templates know only functions, so each kind of tool is shown as one.

A namespace becomes part of a tool's name, and the free text of a custom tool becomes its one argument.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Tag

from tercet.runtime.errors import InvalidRequest
from tercet_gateway.api.openai.tool_set import ToolSet, chat_tool
from tercet_gateway.api.openai.transcript import Callers, function_tool
from tercet_gateway.protocol.schema import Json, RequestModel, at_most, by_type, check_type
from tercet_gateway.protocol.tools import MAX_TOOLS, ToolName

TOOL_SEARCH, CUSTOM_ARGUMENT = "tool_search", "input"
_DEFAULT_NAMESPACE = "functions"
_NOT_RUN_HERE = "tools holds one of type {}, which is not supported. Declare it as a function or a custom tool."


def full_name(namespace: str | None, name: str) -> str:
    """As the model sees it."""
    return f"{namespace}__{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


class Callee(NamedTuple):
    """One thing that the model can call."""

    item_type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    naming: Json  # the fields that name it in an item
    in_chat: Json
    deferred: bool = False

    @property
    def name(self) -> str:
        return str(self.in_chat["function"]["name"])


class _Named(RequestModel):
    name: ToolName
    description: str | None = None
    allowed_callers: Callers | None = None
    defer_loading: bool = False

    def _described(self, before: str, after: str = "") -> str | None:
        return "\n".join(filter(None, (before, self.description, after))) or None

    def _naming(self, namespace: str | None) -> Json:
        return {"name": self.name} | ({"namespace": namespace} if namespace else {})


class _Function(_Named):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def callees(self, namespace: str | None = None, preface: str = "") -> Iterator[Callee]:
        tool = chat_tool(full_name(namespace, self.name), self._described(preface), self.parameters, strict=self.strict)
        yield Callee("function_call", self._naming(namespace), tool, self.defer_loading)


class _FreeText(RequestModel):
    type: Literal["text"]


class _Grammar(RequestModel):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class _Custom(_Named):
    type: Literal["custom"]
    format: Annotated[Annotated[_FreeText, Tag("<text>")] | Annotated[_Grammar, Tag("<grammar>")], by_type()] = (
        _FreeText(type="text")
    )

    def callees(self, namespace: str | None = None, preface: str = "") -> Iterator[Callee]:
        text, rule = {"type": "string"}, f"Pass the tool's raw text as the string `{CUSTOM_ARGUMENT}`."
        if isinstance(self.format, _Grammar) and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif isinstance(self.format, _Grammar):
            rule += f" It must follow this Lark grammar:\n{self.format.definition}"
        schema = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
        # Its description may well say not to use JSON, so the grammar sees to the one argument.
        tool = chat_tool(full_name(namespace, self.name), self._described(preface, rule), schema, strict=True)
        yield Callee("custom_tool_call", self._naming(namespace), tool, self.defer_loading)


_Member = Annotated[_Function, Tag("<function>")] | Annotated[_Custom, Tag("<custom>")]
_CHECK_MEMBER = check_type(lambda kind: kind in ("function", "custom"), _NOT_RUN_HERE, "tools")


class _Namespace(RequestModel):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[Annotated[_Member, by_type(), _CHECK_MEMBER]], at_most(MAX_TOOLS)]

    def callees(self) -> Iterator[Callee]:
        for position, tool in enumerate(self.tools):
            yield from tool.callees(self.name, "" if position else self.description)


class _ToolSearch(RequestModel):
    """The server's own search finds every deferred tool, before the conversation starts."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def callees(self) -> Iterator[Callee]:
        if self.execution == "client":
            tool = chat_tool(TOOL_SEARCH, self.description, self.parameters)
            yield Callee("tool_search_call", {"execution": "client"}, tool)


class _WebSearch(RequestModel):
    """Codex offers it by default, limited to pages that the server has stored. This one has none to find."""

    type: Literal["web_search"]
    external_web_access: bool = True

    def model_post_init(self, _: Any) -> None:
        if self.external_web_access:
            message = "tools holds one of type 'web_search', and this server cannot search the web."
            raise InvalidRequest(f'{message} In Codex, set web_search = "disabled".', param="tools")

    def callees(self) -> Iterator[Callee]:
        yield from ()


ResponsesTool = Annotated[
    _Member
    | Annotated[_Namespace, Tag("<namespace>")]
    | Annotated[_ToolSearch, Tag("<tool_search>")]
    | Annotated[_WebSearch, Tag("<web_search>")],
    by_type(),
    check_type(
        lambda kind: kind in ("function", "custom", "namespace", "tool_search", "web_search"), _NOT_RUN_HERE, "tools"
    ),
]
ToolList = Annotated[list[ResponsesTool], at_most(MAX_TOOLS)]


def callees_of(tools: Iterable[ResponsesTool]) -> list[Callee]:
    return [callee for tool in tools for callee in tool.callees()]


def declare(tools: list[ResponsesTool], tool_set: ToolSet) -> None:
    callees = callees_of(tools)
    if len({callee.name for callee in callees}) < len(callees):
        raise InvalidRequest("tools may hold no two of one name.", param="tools")
    client_searches = any(callee.item_type == "tool_search_call" for callee in callees)
    for callee in callees:
        tool_set.declare(callee.in_chat, deferred=callee.deferred and client_searches)


class _ChosenTool(RequestModel):
    type: Literal["function", "custom"]
    name: ToolName


class _AllowedTools(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[_ChosenTool], at_most(MAX_TOOLS)]


_Chosen = Annotated[
    Annotated[_ChosenTool, Tag("<function>")]
    | Annotated[_ChosenTool, Tag("<custom>")]
    | Annotated[_AllowedTools, Tag("<allowed_tools>")],
    by_type(),
]
ResponsesToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("<mode>")] | Annotated[_Chosen, Tag("<object>")],
    Discriminator(lambda value: "<mode>" if isinstance(value, str) else "<object>"),
]


def choice_in_chat(choice: ResponsesToolChoice, tool_set: ToolSet) -> str | Json:
    if isinstance(choice, str):
        return choice
    if isinstance(choice, _ChosenTool):
        tool_set.require(choice.name)
        return function_tool(choice.name)
    allowed = {"mode": choice.mode, "tools": [choice_in_chat(tool, tool_set) for tool in choice.tools]}
    return {"type": "allowed_tools", "allowed_tools": allowed}
