"""`functions` and `function_call`, which OpenAI's chat had before `tools` and `tool_choice`."""

from typing import Annotated, Literal, Self

from pydantic import Discriminator, Tag, model_validator

from tercet.runtime.errors import InvalidRequest, quoted
from tercet_gateway.schema import Fields, at_most
from tercet_gateway.tools import MAX_TOOLS, Function, ToolFields, ToolName


class _Named(Fields):
    name: ToolName


_FunctionCall = Annotated[
    Annotated[Literal["none", "auto"], Tag("<mode>")] | Annotated[_Named, Tag("<named>")],
    Discriminator(lambda value: "<mode>" if isinstance(value, str) else "<named>"),
]


class FunctionFields(ToolFields):
    functions: Annotated[list[Function], at_most(MAX_TOOLS)] = []
    function_call: _FunctionCall | None = None

    @model_validator(mode="after")
    def _as_tools(self) -> Self:
        choice = self.function_call
        if isinstance(choice, _Named) and choice.name not in [function["name"] for function in self.functions]:
            message = f"function_call names {quoted(choice.name)}, which is not in functions."
            raise InvalidRequest(message, param="function_call")
        if (self.functions or choice == "none") and (self.tools or self.tool_choice not in (None, choice)):
            message = "functions and function_call cannot go with tools and tool_choice."
            raise InvalidRequest(message, param="functions" if self.functions else "function_call")
        if self.functions:
            self.tools = [{"type": "function", "function": function} for function in self.functions]
            self.parallel_tool_calls = False  # a reply has room for one
            if isinstance(choice, _Named):
                self.tool_choice = {"type": "function", "function": {"name": choice.name}}
            else:
                self.tool_choice = choice
        return self
