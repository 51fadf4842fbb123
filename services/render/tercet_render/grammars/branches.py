"""Splits a schema that `for_decoding` wrote into alternatives of one type each, with no reference or combination."""

import itertools
from collections.abc import Iterator
from typing import Any

from tercet.replies.writer import JSON_TYPES
from tercet.schemas.dialect import DEFINITIONS, Schema
from tercet_render.grammars.schemas import is_enforced

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems")
_UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern"},
    "number": {*_LOWER[:2], *_UPPER[:2], "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
}
_MAX_PAIRS = 16_384


def kind(branch: Schema) -> str:
    return "number" if branch["type"] == "integer" else str(branch["type"])


class Branches:
    """A string's further patterns are in its `allOf`."""

    def __init__(self, definitions: Schema) -> None:
        self._definitions = definitions
        self._known: dict[str, list[Schema]] = {}

    def of(self, schema: Schema | bool) -> list[Schema]:
        if (key := repr(schema)) not in self._known:
            found = {repr(branch): branch for branch in self._split(schema) if _is_possible(branch)}
            self._known[key] = list(found.values())
        return self._known[key]

    def _split(self, schema: Schema | bool) -> list[Schema]:
        if isinstance(schema, bool):
            return [{"type": name} for name in _TYPES if schema]
        parts = [self.of(part) for part in schema.get("allOf", ())]
        if "$ref" in schema:
            parts.append(self.of(self._definitions[schema["$ref"].removeprefix(DEFINITIONS)]))
        if "anyOf" in schema:
            parts.append([branch for option in schema["anyOf"] for branch in self.of(option)])
        result = list(_by_type(schema))
        for part in parts:
            if len(result) * len(part) > _MAX_PAIRS:
                raise ValueError("it combines too many alternatives")
            result = [both for pair in itertools.product(result, part) if (both := _intersection(*pair))]
        return result


def _by_type(schema: Schema) -> Iterator[Schema]:
    types = [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type", _TYPES)
    if "const" not in schema and "enum" not in schema:
        for name in types:
            keywords = _KEYWORDS.get(kind({"type": name}), ())
            yield {"type": name} | {key: value for key, value in schema.items() if key in keywords}
        return
    kinds = {kind({"type": name}) for name in types}
    values = [one for one in schema.get("enum", [schema.get("const")]) if JSON_TYPES[type(one)] in kinds]
    yield from (_exactly(value) for value in values if isinstance(value, list | dict))
    for name in _TYPES[:4]:
        if scalars := [value for value in values if JSON_TYPES[type(value)] == name]:
            yield {"type": name, "enum": scalars}


def _exactly(value: list[Any] | dict[str, Any]) -> Schema:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}


def _is_possible(branch: Schema) -> bool:
    return len(branch) == 1 or branch["type"] in ("array", "object") or is_enforced(**branch)


def _intersection(first: Schema, second: Schema) -> Schema | None:
    if kind(first) != kind(second):
        return None
    both, pair = first | second, (first, second)
    both["type"] = "integer" if "integer" in (first["type"], second["type"]) else both["type"]
    for keys, tightest in (_LOWER, max), (_UPPER, min):
        both |= {key: tightest(first[key], second[key]) for key in keys if key in first and key in second}
    if "enum" in first and "enum" in second:
        both["enum"] = [value for value in first["enum"] if value in second["enum"]]
    patterns = [part["pattern"] for one in pair for part in (one, *one.get("allOf", ())) if "pattern" in part]
    if len(patterns) > 1:
        both |= {"pattern": patterns[0], "allOf": [{"pattern": pattern} for pattern in patterns[1:]]}
    if "required" in both:
        both["required"] = list(dict.fromkeys(key for one in pair for key in one.get("required", ())))
    if "properties" in both:
        keys = tuple(key for one in pair for key in one.get("properties", ()))
        both["properties"] = {key: _all_of(*(_member(one, key) for one in pair)) for key in keys}
    if "prefixItems" in both:
        places = range(max(len(one.get("prefixItems", ())) for one in pair))
        both["prefixItems"] = [_all_of(*(_item(one, place) for one in pair)) for place in places]
    for key in both.keys() & {"additionalProperties", "items"}:
        both[key] = _all_of(*(one.get(key, True) for one in pair))
    return None if both.get("enum") == [] else both


def _member(branch: Schema, key: str) -> Any:
    others = True if "patternProperties" in branch else branch.get("additionalProperties", True)
    return branch.get("properties", {}).get(key, others)


def _item(branch: Schema, place: int) -> Any:
    return [*branch.get("prefixItems", ())[place:], branch.get("items", True)][0]


def _all_of(*schemas: Any) -> Schema | bool:
    """Flat and in one order, so that recursive schemas come back to a combination that has been seen."""
    if False in schemas:
        return False
    given = (one for one in schemas if one is not True)
    parts = {repr(part): part for one in given for part in (one["allOf"] if one.keys() == {"allOf"} else [one])}
    return {"allOf": [parts[key] for key in sorted(parts)]} if len(parts) > 1 else next(iter(parts.values()), True)
