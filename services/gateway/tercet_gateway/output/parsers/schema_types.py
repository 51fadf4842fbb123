"""Gives untyped text the type that a tool's schema asks for."""

from typing import Any

import orjson

from tercet_gateway.output.parsers.json_text import quote

_KINDS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}


def _follow(node: Any, *path: str) -> Any:
    for key in path:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def kinds_of(parameters: Any, key: str) -> set[str]:
    """The JSON types that a parameter may have: empty for any. The schema is the client's, and may be malformed."""
    if (schema := _follow(parameters, "properties", key)) is None:
        return {"string"}
    kinds: set[str] = set()
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        kinds.update(kind for kind in (schema.get("type"), *_listed(schema.get("type"))) if isinstance(kind, str))
        values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        kinds.update(_KINDS.get(type(value), "string") for value in values)
        for combinator in ("anyOf", "oneOf", "allOf"):
            waiting += _listed(schema.get(combinator))
        if isinstance(reference := schema.get("$ref"), str):
            waiting.append(_follow(parameters, *reference.split("/")[1:]))
    return kinds | {"integer"} if "number" in kinds else kinds


def as_json(text: str, kinds: set[str]) -> str:
    """Text that fits none of the types stays a string, for the tool to refuse."""
    # Templates print Python's spelling of the constants.
    literal = _CONSTANTS.get(text.strip().lower(), text.strip())
    try:
        kind = _KINDS[type(orjson.loads(literal))]
    except orjson.JSONDecodeError:
        return quote(text)
    return literal if "string" not in kinds or kind in kinds - {"string"} else quote(text)
