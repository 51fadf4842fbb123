"""Finds, for each tool, the first form in which a format shows all its parameters, their fields and their values."""

import json
from collections.abc import Callable
from typing import Any

from tercet_render.fitting import samples, schemas
from tercet_render.fitting.samples import Render, Tool
from tercet_render.fitting.schemas import Inliner, Schema

# Some templates take a parameter with one of these names for the keyword, so a mark cannot stand for the name.
_KEYWORDS = {"description", "type", "properties", "required", "nullable", "items", "enum", "title", "default", "name"}


def _with(tool: Tool, parameters: Schema, *, spelled_out: bool = False) -> Tool:
    function = tool["function"]
    description = function.get("description") or ""
    if spelled_out:
        schema = json.dumps(_parameters(tool), ensure_ascii=False)
        description = f"{description}\nIts parameters, as a JSON Schema: {schema}".lstrip()
    return tool | {"function": function | {"description": description, "parameters": schemas.complete(parameters)}}


def _parameters(tool: Tool) -> Schema:
    return schemas.members(tool["function"], "parameters")


def _as_given(tool: Tool) -> Tool:
    return tool


def _completed(tool: Tool) -> Tool:
    return _with(tool, _parameters(tool))


def _inlined(tool: Tool) -> Tool:
    inliner = Inliner(_parameters(tool))
    return _with(tool, inliner.schema, spelled_out=not inliner.is_whole)


def _spelled_out(tool: Tool) -> Tool:
    return _with(tool, Inliner(_parameters(tool)).schema, spelled_out=True)


def _flattened(tool: Tool) -> Tool:
    return _with(tool, schemas.flatten(Inliner(_parameters(tool)).schema), spelled_out=True)


Form = Callable[[Tool], Tool]


def choose_forms(render: Render, tools: list[Tool]) -> list[Form] | None:
    """One for each tool. None if the format shows some tool in no form."""
    if _is_shown(render, tools):
        return [_as_given] * len(tools)
    forms: list[Form] = []
    for tool in tools:
        whole = (form for form in (_as_given, _completed, _inlined) if _is_shown(render, [form(tool)]))
        described = (form for form in (_spelled_out, _flattened) if _is_shown(render, [form(tool)], parameters=False))
        if (form := next(whole, None) or next(described, None)) is None:
            return None
        forms.append(form)
    return forms


def _is_shown(render: Render, tools: list[Tool], *, parameters: bool = True) -> bool:
    marker = _Marker()
    marked = [tool | {"function": marker.function(tool["function"], parameters)} for tool in tools]
    return samples.shows(render([samples.turn("user", marker.next())], marked, True), *range(marker.count))


class _Marker:
    """Copies a function with a mark in place of each thing that a model must see."""

    def __init__(self) -> None:
        self.count = 0

    def next(self) -> int:
        self.count += 1
        return self.count - 1

    def function(self, function: dict[str, Any], parameters: bool) -> dict[str, Any]:
        marked = function | {key: self._value("") for key in ("name", "description") if function.get(key)}
        if parameters and "parameters" in function:
            marked["parameters"] = self._schema(function["parameters"])
        return marked

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            return samples.mark(self.next())
        return samples.number_mark(self.next()) if type(value) in (int, float) else value

    def _schema(self, schema: Any, *, described: bool = False) -> Any:
        """A mark as its description shows whether a format looks into a schema that has nothing else to mark."""
        if isinstance(schema, list):
            return [self._schema(item, described=described) for item in schema]
        if not isinstance(schema, dict):
            return schema
        marked, before = dict(schema), self.count
        if isinstance(schema.get("enum"), list):
            marked["enum"] = list(map(self._value, schema["enum"]))
        if "const" in schema:
            marked["const"] = self._value(schema["const"])
        if properties := schemas.members(schema, "properties"):
            marked["properties"] = dict(self._property(*pair) for pair in properties.items())
        for key in schema.keys() & {"items", "prefixItems", "additionalProperties"}:
            marked[key] = self._schema(schema[key])
        for key in schema.keys() & {*schemas.UNIONS, "allOf"}:
            marked[key] = self._schema(schema[key], described=True)
        for key in schema.keys() & {*schemas.DEFINITIONS, "patternProperties"}:
            marked[key] = {k: self._schema(v, described=True) for k, v in schemas.members(schema, key).items()}
        if "$ref" in schema:
            marked["$ref"] = f"#/{self._value('')}"
        if described and self.count == before:
            marked["description"] = self._value("")
        return marked

    def _property(self, name: str, schema: Any) -> tuple[str, Any]:
        marked = self._schema(schema)
        if isinstance(schema, dict) and (schema.get("description") or name in _KEYWORDS):
            marked["description"] = self._value("")
        return name if name in _KEYWORDS or schema is False else self._value(""), marked
