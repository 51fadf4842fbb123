"""Structured output: its several spellings in a request, reduced to one, and that to what render takes."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import Field

from tercet.runtime.errors import InvalidRequest
from tercet.schemas.dialect import WHITESPACE
from tercet.v1.render_pb2 import Constraint
from tercet_gateway.protocol.schema import RequestModel, at_most

_SUBSCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_MAX_OPTIONAL_PROPERTIES = 1024

Choices = Annotated[list[str], at_most(16384)]


class StructuredOutputs(RequestModel):
    json_schema: Any = Field(default=None, alias="json")
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: Any = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def model_post_init(self, _: Any) -> None:
        if self.structural_tag is not None:
            raise InvalidRequest("structured_outputs.structural_tag is not supported by this server.")
        kinds = self.json_schema, self.regex, self.choice, self.grammar
        if self.json_object + sum(kind is not None for kind in kinds) != 1:
            raise InvalidRequest(
                "structured_outputs needs exactly one of json, regex, choice, grammar and json_object."
            )

    @property
    def is_json(self) -> bool:
        return self.json_object or self.json_schema is not None

    def constraint(self, field: str) -> Constraint:
        if self.choice == []:
            raise InvalidRequest(f"{field} has no choices.")
        if self.choice:
            return Constraint(
                field=field, grammar=f"start: CHOICE\nCHOICE: {' | '.join(map(_lark_literal, self.choice))}"
            )
        if self.regex is not None:
            return Constraint(field=field, regex=self.regex)
        if self.grammar is not None:
            return Constraint(field=field, grammar=self.grammar)
        schema = {"type": "object"} if self.json_object else _read_schema(self.json_schema, field)
        check_optional_properties(schema, field)
        try:
            if self.disable_additional_properties:
                schema = _closed(schema)
            whitespace = None if self.disable_any_whitespace else self.whitespace_pattern or WHITESPACE
            return Constraint(field=field, json_schema=_schema_text(schema, whitespace))
        except (RecursionError, orjson.JSONEncodeError):  # a schema that came as text escaped the body's own limit
            raise InvalidRequest(f"{field} is nested too deeply.") from None


Format = tuple[str, StructuredOutputs | None]
"""A field of one dialect's own that may hold a constraint: its name, and that."""
NamedConstraint = tuple[str, StructuredOutputs]
"""The name of a request's field, and the constraint that it holds."""


class _JsonSchemaFormat(RequestModel):
    json_schema: dict[str, Any] | bool | None = Field(None, alias="schema")


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: _JsonSchemaFormat | None = None

    def structured_outputs(self) -> StructuredOutputs | None:
        if self.type == "structural_tag":
            raise InvalidRequest("response_format of type structural_tag is not supported.", param="response_format")
        if self.type != "json_schema":
            return StructuredOutputs(json_object=True) if self.type == "json_object" else None
        if self.json_schema is None:
            raise InvalidRequest(
                "response_format of type json_schema needs json_schema.schema.", param="response_format"
            )
        if self.json_schema.json_schema is None:
            return StructuredOutputs(json_object=True)
        return StructuredOutputs(json=self.json_schema.json_schema)


def _lark_literal(text: str) -> str:
    return orjson.dumps(text).decode().replace("\x7f", "\\u007f")


def _schema_text(schema: dict[str, Any], whitespace: str | None) -> str:
    """With llguidance's options set by us alone: a schema could otherwise ask for its own keywords to be ignored."""
    compact = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    return orjson.dumps(schema | {"x-guidance": {"whitespace_pattern": whitespace} if whitespace else compact}).decode()


def check_optional_properties(schema: dict[str, Any], field: str) -> None:
    """Any of them may come next, so compiling takes time by their square, and each token by their number."""
    pending: list[Any] = [schema]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict):
            maps = {key: value for key in _SUBSCHEMA_MAPS if isinstance(value := node.get(key), dict)}
            required = node["required"] if isinstance(node.get("required"), list) else []
            if (count := len(maps.get("properties", {}).keys() - map(str, required))) > _MAX_OPTIONAL_PROPERTIES:
                raise InvalidRequest(
                    f"{field} has an object with {count} optional properties; the most is {_MAX_OPTIONAL_PROPERTIES}.",
                    param=field if field in ("response_format", "tools") else None,
                )
            pending += [node[key] for key in _SUBSCHEMAS if key in node]
            pending += [item for named in maps.values() for item in named.values()]


def _read_schema(raw: Any, field: str) -> dict[str, Any]:
    try:
        schema = orjson.loads(raw) if isinstance(raw, str) else raw
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"{field} is not valid JSON: {error}.") from None
    if not isinstance(schema, dict | bool):
        raise InvalidRequest(f"{field} must be a JSON schema.")
    return schema if isinstance(schema, dict) else {"allOf": [schema]}


def _closed(schema: Any) -> Any:
    """Objects that list their properties, and say nothing of others, take no others."""
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    closed = ({"additionalProperties": False} if "properties" in schema else {}) | schema
    for key, value in schema.items():
        if key in _SUBSCHEMAS:
            closed[key] = _closed(value)
        elif key in _SUBSCHEMA_MAPS and isinstance(value, dict):
            closed[key] = {name: _closed(item) for name, item in value.items()}
    return closed
