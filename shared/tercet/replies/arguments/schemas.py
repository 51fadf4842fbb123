"""What a tool's schema says about the types of its arguments. The schema is the client's, and may be malformed."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from tercet.replies.writer import JSON_TYPES

_TYPES = {name: name for name in (*JSON_TYPES.values(), "integer")} | {
    "str": "string",
    "bool": "boolean",
    "int": "integer",
    "float": "number",
    "list": "array",
    "dict": "object",
}


class Schema:
    """One place in a schema, with its references followed and its alternatives taken together."""

    def __init__(
        self, parameters: Any = None, nodes: Sequence[Any] | None = None, root: "Schema | None" = None
    ) -> None:
        self._parameters, self._root = parameters, root or self
        self._places: dict[tuple[int, ...], Schema] = {}
        self._nodes: list[dict[str, Any]] = []
        self.is_declared = nodes is None or bool(nodes)
        self.types = self._flatten([parameters] if nodes is None else nodes)
        """The JSON types that a value may have, or none for any. With `number` comes `integer`."""

    def member(self, key: str) -> "Schema":
        nodes = []
        for node in self._nodes:
            if key in (properties := _mapping(node.get("properties"))):
                nodes.append(properties[key])
            elif patterned := _mapping(node.get("patternProperties")):
                nodes += [*patterned.values(), _mapping(node.get("additionalProperties")) or False]
            elif _mapping(node.get("additionalProperties")):
                nodes.append(node["additionalProperties"])
        return self._at(nodes)

    def lists(self, text: str) -> bool:
        """Whether this very string is among its constants."""
        return any(text == node.get("const") or text in _listed(node.get("enum")) for node in self._nodes)

    def item(self, index: int) -> "Schema":
        nodes = []
        for node in self._nodes:
            if index < len(leading := _listed(node.get("prefixItems")) or _listed(node.get("items"))):
                nodes.append(leading[index])
            elif isinstance(node.get("items"), dict):
                nodes.append(node["items"])
        return self._at(nodes)

    def _at(self, nodes: list[Any]) -> "Schema":
        """Each place is worked out once, however often a recursive schema leads to it."""
        if (key := tuple(map(id, nodes))) not in self._root._places:
            self._root._places[key] = Schema(self._parameters, nodes, self._root)
        return self._root._places[key]

    def _flatten(self, nodes: Sequence[Any]) -> frozenset[str]:
        types: set[str] = set()
        waiting, seen, takes_any = [(node, True) for node in nodes], set(), False
        while waiting:
            node, is_alternative = waiting.pop()
            takes_any |= node is True and is_alternative
            if not isinstance(node, dict) or id(node) in seen:
                continue
            seen.add(id(node))
            self._nodes.append(node)
            own = _own_types(node)
            alternatives = [*_listed(node.get("anyOf")), *_listed(node.get("oneOf"))]
            if isinstance(reference := node.get("$ref"), str):
                alternatives.append(self._follow(reference))
            parts = _listed(node.get("allOf"))
            waiting += [(one, is_alternative and not own) for one in alternatives] + [(one, False) for one in parts]
            takes_any |= is_alternative and not (own or alternatives or parts)
            types |= own | ({"null"} if node.get("nullable") is True else set())
        return frozenset(() if takes_any else types | {"integer"} if "number" in types else types)

    def _follow(self, reference: str) -> Any:
        node = self._parameters
        for step in reference.split("/")[1:]:
            step = unquote(step).replace("~1", "/").replace("~0", "~")
            node = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else _mapping(node)
            node = node.get(step, True)
        return node


def _own_types(node: dict[str, Any]) -> set[str]:
    names = [name.lower() for name in (node.get("type"), *_listed(node.get("type"))) if isinstance(name, str)]
    values = [node["const"]] if "const" in node else _listed(node.get("enum"))
    listed = {JSON_TYPES.get(type(value), "string") for value in values}
    implied = {name for keyword, name in (("properties", "object"), ("items", "array")) if keyword in node}
    return {_TYPES[name] for name in names if name in _TYPES} | listed or implied


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


ANYTHING = Schema()
