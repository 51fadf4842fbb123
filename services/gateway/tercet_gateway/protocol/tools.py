"""The tools that a request offers, and the calls that a grammar is to hold the reply to."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Required, Self, cast

import orjson
from pydantic import ConfigDict, Discriminator, Field, Tag, with_config
from typing_extensions import TypedDict

from tercet.runtime.errors import InvalidRequest, quoted
from tercet.v1.render_pb2 import CallConstraint
from tercet_gateway.protocol.constraints import check_optional_properties
from tercet_gateway.protocol.schema import at_most

_COMBINATORS = {"anyOf", "oneOf", "allOf", "$ref"}

MAX_TOOLS = 1024
_MAX_SCHEMAS_BYTES = 1 << 20
ToolName = Annotated[str, Field(min_length=1, max_length=256)]


@with_config(ConfigDict(extra="allow"))
class Function(TypedDict, total=False):
    name: Required[ToolName]
    description: str | None
    parameters: dict[str, Any] | None
    strict: bool | None


class _Tool(TypedDict, total=False):
    type: Literal["function"]
    function: Required[Function]


class _Allowed(TypedDict):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_Tool], at_most(MAX_TOOLS)]


class _AllowedTools(TypedDict):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


def _choice_tag(value: Any) -> str:
    if not isinstance(value, dict):
        return "<mode>"
    return "<allowed>" if value.get("type") == "allowed_tools" else "<named>"


ToolChoiceParam = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("<mode>")]
    | Annotated[_Tool, Tag("<named>")]
    | Annotated[_AllowedTools, Tag("<allowed>")],
    Discriminator(_choice_tag),
]


ToolList = Annotated[list[_Tool], at_most(MAX_TOOLS)]


@dataclass(frozen=True)
class Tools:
    functions: tuple[dict[str, Any], ...] = ()
    choice: Literal["none", "auto", "required", "named"] = "none"
    name: str = ""
    parallel: bool = True

    @classmethod
    def of(cls, tools: ToolList, choice: ToolChoiceParam | None, parallel: bool) -> Self:
        functions = tuple({k: v for k, v in tool["function"].items() if v is not None} for tool in tools)
        choice = choice or "auto"
        if not isinstance(choice, str) and choice.get("type") == "allowed_tools":
            allowed = cast(_AllowedTools, choice)["allowed_tools"]
            functions, choice = _named(functions, allowed["tools"]), allowed["mode"]
        if choice in ("none", "auto"):
            return cls(functions, "auto" if functions and choice == "auto" else "none", "", parallel)
        if not functions:
            raise InvalidRequest("This tool_choice needs tools.", param="tool_choice")
        if isinstance(choice, str):
            return cls(functions, "required", "", parallel)
        return cls(functions, "named", _named(functions, [cast(_Tool, choice)])[0]["name"])

    @property
    def forced(self) -> bool:
        return self.choice in ("required", "named")

    def callable(self) -> dict[str, dict[str, Any]]:
        """The functions that the reply may call, by name. Of two with one name, the first counts."""
        if self.choice == "none":
            return {}
        by_name: dict[str, dict[str, Any]] = {}
        for function in self.functions:
            by_name.setdefault(function["name"], function)
        return {self.name: by_name[self.name]} if self.choice == "named" else by_name

    @cached_property
    def enforced(self) -> dict[str, str]:
        """The schema of each function whose arguments must be valid, by name."""
        return {name: _schema_text(f) for name, f in self.callable().items() if self.forced or f.get("strict")}

    def call_constraint(self, *, built_in: bool, beside_answer: bool) -> CallConstraint | None:
        """None where the model is left to itself. One that was never taught calls is held to every schema it can be."""
        functions, enforced = self.callable(), self.enforced
        if not (functions and (enforced or built_in or beside_answer)):
            return None
        if (size := sum(map(len, enforced.values()))) > _MAX_SCHEMAS_BYTES:
            message = f"The parameters that tools enforces have {size} bytes; the most is {_MAX_SCHEMAS_BYTES}."
            raise InvalidRequest(message, param="tools")
        constraint = CallConstraint(required=self.forced, single=self.choice == "named" or not self.parallel)
        for name, function in functions.items():
            schema = enforced.get(name) or (_schema_text(function) if built_in else "")
            try:
                check_optional_properties(function.get("parameters") or {}, "tools")
            except InvalidRequest:
                if name in enforced:
                    raise
                schema = ""
            size += 0 if name in enforced else len(schema)
            is_kept = name in enforced or size <= _MAX_SCHEMAS_BYTES
            constraint.functions.add(name=name, json_schema=schema if is_kept else "", strict=name in enforced)
        return constraint


def _schema_text(function: dict[str, Any]) -> str:
    """Arguments are an object, and a function takes no others than those it lists unless it says so."""
    schema = function.get("parameters") or {"properties": {}}
    closed = {"additionalProperties": False} if "properties" in schema and not _COMBINATORS & schema.keys() else {}
    return orjson.dumps({"type": "object"} | closed | schema).decode()


def _named(functions: tuple[dict[str, Any], ...], tools: list[_Tool]) -> tuple[dict[str, Any], ...]:
    """Those of the functions that a `tool_choice` names."""
    names = {tool["function"]["name"] for tool in tools}
    if unknown := names - {function["name"] for function in functions}:
        raise InvalidRequest(f"tool_choice names {quoted(min(unknown))}, which is not in tools.", param="tool_choice")
    return tuple(function for function in functions if function["name"] in names)
