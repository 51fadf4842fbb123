"""Reads a schema of any draft, or of OpenAPI, into draft 2020-12.

The result has only the keywords that rule something out. A `format` is a pattern where it can be, each pattern is in
Rust's syntax, and each reference is to an entry of the root's `$defs`.
"""

from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from tercet.schemas import formats
from tercet.schemas.regexes import portable

Schema = dict[str, Any]

DEFINITIONS = "#/$defs/"
ONE_SCHEMA = (
    *("not", "if", "then", "else", "items", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
)
SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas")
_AS_GIVEN = (
    *("type", "enum", "const", "required", "dependentRequired", "uniqueItems", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)
_COUNTS = tuple(f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Contains", "Properties"))
_MAX_IN_PLACE_DEPTH = 64

WHITESPACE = r" |\n[ \t]{0,24}"
"""Between the tokens of JSON. With no bound, a small model can fill its whole reply with whitespace."""


def normalize(schema: Schema | bool) -> Schema:
    """Raises ValueError or RecursionError for one that cannot be read."""
    reader = _Reader(schema)
    root, definitions = reader.read(schema), {}
    while reader.unread:
        name, target = reader.unread.pop()
        definitions[name] = reader.read(target)
    depths: dict[str, int] = {}
    for name in definitions:
        _in_place_depth({"$ref": DEFINITIONS + name}, definitions, depths, _MAX_IN_PLACE_DEPTH)
    return (root if isinstance(root, dict) else {"allOf": [root]}) | ({"$defs": definitions} if definitions else {})


class _Reader:
    def __init__(self, root: Schema | bool) -> None:
        self._root = root
        self._names: dict[int, str] = {}
        self.unread: list[tuple[str, Any]] = []

    def read(self, given: Any) -> Schema | bool:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise ValueError(f"{given!r:.40} stands where a schema should")
        node = _from_older_drafts({key: value for key, value in given.items() if value is not None or key == "const"})
        result: Schema = {key: node[key] for key in _AS_GIVEN if key in node}
        result |= {key: _count(node[key]) for key in _COUNTS if key in node}
        result |= {key: self.read(node[key]) for key in ONE_SCHEMA if key in node}
        result |= {key: list(map(self.read, _typed(node, key, list))) for key in SCHEMA_LISTS if key in node}
        for key in SCHEMA_MAPS:
            if key in node:
                spell = portable if key == "patternProperties" else str
                result[key] = {spell(name): self.read(item) for name, item in _typed(node, key, dict).items()}
        for key in SCHEMA_LISTS:
            if result.get(key) == []:  # no draft allows that, but its meaning is plain
                result[key] = [result.get("items", True) if key == "prefixItems" else key == "allOf"]
        is_json = node.get("contentMediaType") == "application/json" and "contentEncoding" not in node
        name = "json-string" if is_json else str(node.get("format"))
        result |= {"format": name} if name in formats.CHECKS else {}
        for key in node.keys() & {"$ref", "$dynamicRef", "$recursiveRef"}:
            result["$ref"] = DEFINITIONS + self._name(_typed(node, key, str), given)
        for pattern in _patterns(node):
            if result.setdefault("pattern", pattern) != pattern:
                result["allOf"] = [*result.get("allOf", ()), {"pattern": pattern}]
        if isinstance(tag := node.get("discriminator"), dict) and isinstance(tag.get("propertyName"), str):
            result["discriminator"] = tag["propertyName"]
        return {"anyOf": [result, {"type": "null"}]} if node.get("nullable") is True and result else result

    @cached_property
    def _index(self) -> "_Index":
        return _Index(self._root)

    def _name(self, reference: str, within: Schema) -> str:
        if id(target := self._follow(reference, within)) not in self._names:
            self._names[id(target)] = name = f"d{len(self._names)}"
            self.unread.append((name, target))
        return self._names[id(target)]

    def _follow(self, reference: str, within: Schema) -> Any:
        address, _, pointer = reference.partition("#")
        base = _resolved(self._index.bases[id(within)], address)
        target: Any = self._index.nodes.get(f"{base}#{pointer}" if pointer and pointer[0] != "/" else base)
        for step in pointer.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            members = {str(index): item for index, item in enumerate(target)} if isinstance(target, list) else target
            target = members.get(key) if isinstance(members, dict) else None
        if target is None:
            raise ValueError(f"the reference {reference!r:.100} names no part of the schema")
        return target


class _Index:
    """The parts of a schema that have an address, and the address that each part's references start from."""

    def __init__(self, root: Any) -> None:
        self.nodes: dict[str, Any] = {"": root}
        self.bases: dict[int, str] = {}
        pending = [(root, "")]
        while pending:
            node, base = pending.pop()
            if isinstance(node, dict):
                own = node.get("$id", node.get("id"))
                address, _, anchor = own.partition("#") if isinstance(own, str) else ("", "", "")
                # Zod writes its names as `id`, with references that still start from the root.
                if address and ("$id" in node or node is root):
                    self.nodes[base := _resolved(base, address)] = node
                for name in anchor, node.get("$anchor"), node.get("$dynamicAnchor"):
                    self.nodes |= {f"{base}#{name}": node} if name and isinstance(name, str) else {}
                self.bases[id(node)] = base
            if isinstance(node, dict | list):
                pending += ((item, base) for item in (node.values() if isinstance(node, dict) else node))


def _resolved(base: str, address: str) -> str:
    return urljoin(base, address) if address else base


def _count(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _typed(node: Schema, key: str, kind: type) -> Any:
    if not isinstance(node[key], kind):
        raise ValueError(f"{key} cannot be {node[key]!r:.40}")
    return node[key]


def _from_older_drafts(node: Schema) -> Schema:
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    for name, needs in (_typed(node, "dependencies", dict) if "dependencies" in node else {}).items():
        key = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
        node[key] = (_typed(node, key, dict) if key in node else {}) | {name: needs}
    if isinstance(node.get("required"), bool):  # a flag on the property itself, which no draft since the third reads
        del node["required"]
    elif isinstance(node.get("required"), list):
        node["required"] = list(dict.fromkeys(map(str, node["required"])))
    return node


def _patterns(node: Schema) -> list[str]:
    own = [portable(_typed(node, "pattern", str))] if "pattern" in node else []
    name = str(node.get("format", node.get("contentEncoding")))
    if name not in formats.PATTERNS or (own and name in formats.OVERRULED_BY_PATTERN):
        return own
    return [*own, formats.PATTERNS[name]]


def _in_place_depth(node: Schema | bool, definitions: Schema, depths: dict[str, int], room: int) -> int:
    """How many schemas apply to one value, each through the last. A validator's stack grows so at every level."""
    if isinstance(node, bool):
        return 0
    name = node.get("$ref", "").removeprefix(DEFINITIONS)
    if room < depths.get(name, 0):
        raise ValueError(f"its references go round in a circle, or through more than {_MAX_IN_PLACE_DEPTH} schemas")
    if name and name not in depths:
        depths[name] = _in_place_depth(definitions[name], definitions, depths, room - 1)
    inner = [node[key] for key in ("not", "if", "then", "else") if key in node]
    inner += [item for key in ("allOf", "anyOf", "oneOf") for item in node.get(key, ())]
    inner += node.get("dependentSchemas", {}).values()
    return 1 + max([depths.get(name, 0), *(_in_place_depth(item, definitions, depths, room - 1) for item in inner)])
