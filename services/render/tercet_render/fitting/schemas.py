"""A function's parameters in forms that more formats show. They are for the prompt, and never constrain a reply."""

import json
from typing import Any
from urllib.parse import unquote

from tercet.replies.writer import JSON_TYPES

Schema = dict[str, Any]

UNIONS, DEFINITIONS = ("anyOf", "oneOf"), ("$defs", "definitions")
_MAX_DEPTH = 32
# References can double a schema at each level, so what they add is limited, in characters.
_GROWTH, _ALLOWANCE = 8, 2048


def members(schema: Schema, key: str) -> Schema:
    return value if isinstance(value := schema.get(key), dict) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def complete(schema: Schema) -> Schema:
    """With the keys that templates take for granted."""
    properties = {
        name: {"description": ""} | (value if isinstance(value, dict) else {})
        for name, value in members(schema, "properties").items()
        if value is not False
    }
    return {"type": "object"} | schema | {"properties": properties, "required": _listed(schema.get("required"))}


def flatten(schema: Schema) -> Schema:
    """Only the name, type and description of each parameter of an inlined schema."""

    def flat(value: Schema) -> Schema:
        options = value.get("oneOf") or [value]
        kind = next((kind for option in options for kind in _listed(option.get("type"))), "string")
        inner: Schema = (
            {"items": {"type": "object"}} if kind == "array" else {"properties": {}} if kind == "object" else {}
        )
        if kind == "array" and members(value, "items").get("type") in ("string", "number", "integer", "boolean"):
            inner = {"items": {"type": value["items"]["type"]}}
        return {"type": str(kind), "description": str(value.get("description", "")), **inner}

    properties = {name: flat(value) for name, value in members(schema, "properties").items()}
    required = [name for name in _listed(schema.get("required")) if isinstance(name, str) and name in properties]
    return {"type": "object", "properties": properties, "required": required}


class Inliner:
    """Writes references and `allOf` out, and makes an optional value or a union of constants into a plain type."""

    def __init__(self, root: Schema) -> None:
        self._root, self._budget = root, _GROWTH * len(json.dumps(root)) + _ALLOWANCE
        self.is_whole = True  # false once a reference is left out, as one that recurs must be
        self.schema = self._inline(root, ("#",))

    def _inline(self, value: Any, within: tuple[str, ...]) -> Schema:
        if not isinstance(value, dict):
            return {}
        own = {key: item for key, item in value.items() if key not in (*UNIONS, *DEFINITIONS, "$ref", "allOf", "const")}
        if "const" in value:
            own["enum"] = [value["const"]]
        if "properties" in own:
            allowed = {name: item for name, item in members(own, "properties").items() if item is not False}
            own["properties"] = {name: self._inline(item, within) for name, item in allowed.items()}
        if items := [*_listed(own.pop("prefixItems", None)), *_listed(own.pop("items", None) or None)]:
            own["items"] = _union([self._inline(item, within) for item in items])
        if members(own, "additionalProperties"):
            own["additionalProperties"] = self._inline(own["additionalProperties"], within)

        bases = [self._inline(base, within) for base in _listed(value.get("allOf"))]
        if isinstance(reference := value.get("$ref"), str):
            bases.append(self._follow(reference, within))
        if options := [option for key in UNIONS for option in _listed(value.get(key))]:
            bases.append(_union([self._inline(option, within) for option in options]))
        return _typed(_intersection([*bases, own]))

    def _follow(self, reference: str, within: tuple[str, ...]) -> Schema:
        target: Any = self._root if reference.startswith("#/") else None
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            if isinstance(target, list):
                target = target[int(key)] if key.isdecimal() and len(key) < 9 and int(key) < len(target) else None
            else:
                target = target.get(key) if isinstance(target, dict) else None
        if target is not None and reference not in within and len(within) < _MAX_DEPTH and self._budget > 0:
            self._budget -= len(json.dumps(target))
            return self._inline(target, (*within, reference))
        self.is_whole = False
        return {"type": "object"}


def _intersection(schemas: list[Schema]) -> Schema:
    merged = {key: value for schema in schemas for key, value in schema.items()}
    if len(schemas) > 1 and "properties" in merged:
        merged["properties"] = {k: v for schema in schemas for k, v in members(schema, "properties").items()}
        names = (name for schema in schemas for name in _listed(schema.get("required")) if isinstance(name, str))
        merged["required"] = list(dict.fromkeys(names))
    return merged


def _union(options: list[Schema]) -> Schema:
    others = [option for option in options if option.get("type") != "null"] or options
    nullable = {"nullable": True} if len(others) < len(options) else {}
    if all(option == others[0] for option in others):
        return others[0] | nullable
    if all("enum" in option and "description" not in option for option in others):
        return _typed({"enum": [value for option in others for value in _listed(option["enum"])]}) | nullable
    return {"oneOf": others} | nullable


def _typed(schema: Schema) -> Schema:
    """With one `type`, where it has one or implies it."""
    kinds = _listed(schema.get("type")) or sorted({JSON_TYPES[type(value)] for value in _listed(schema.get("enum"))})
    kinds = kinds or [kind for key, kind in (("properties", "object"), ("items", "array")) if key in schema]
    if "null" in kinds and len(kinds) > 1:
        kinds, schema = [kind for kind in kinds if kind != "null"], schema | {"nullable": True}
    return schema | {"type": kinds[0] if len(kinds) == 1 else kinds} if kinds else schema
