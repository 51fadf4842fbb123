"""Rewrites a normalized schema into the keywords that llguidance enforces.

A rule that has an equal among them becomes that. Any other is left out, and the gateway checks the finished value.
"""

import functools
import itertools
import json
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from tercet.schemas.dialect import DEFINITIONS, Schema
from tercet.schemas.regexes import as_whole_match, regular_parts

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_KEPT = ("type", "enum", "const", "required", "$ref", "minLength", "maxLength", "minItems", "maxItems")
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_COMBINED = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}
_MAX_EXACT_NUMBER = 2**53  # llguidance reads a bound as a double
_MAX_PERMUTED = 5
_MAX_CACHED_LEN = 4096


def for_decoding(schema: Schema) -> Schema:
    result = _rewritten(schema, rewriter := _Rewriter(schema.get("$defs", {}), keeps_counts=True))
    if rewriter.has_counts and not is_enforced(**result):
        return _rewritten(schema, _Rewriter(schema.get("$defs", {}), keeps_counts=False))
    return result


def _rewritten(schema: Schema, rewriter: "_Rewriter") -> Schema:
    root = rewriter.rewrite(schema)
    definitions = {name: rewriter.rewrite(node, is_part=True) for name, node in schema.get("$defs", {}).items()}
    result = (root if isinstance(root, dict) else {"allOf": [root]}) | ({"$defs": definitions} if definitions else {})
    for union, tag in rewriter.tagged_unions:
        _require(union, tag, definitions, set())
    return result


def string_patterns(branch: Schema) -> list[str]:
    """Regular expressions that the whole of a string must match, where it is written with no quotes or escapes."""
    sources = [part["pattern"] for part in (branch, *branch.get("allOf", ())) if part is not True and "pattern" in part]
    wholes = [whole for whole in map(as_whole_match, sources) if _is_terminal(whole)]
    if branch.get("minLength") or "maxLength" in branch:
        wholes.append(_of_length(branch))
    return wholes


def _of_length(node: Schema) -> str:
    return rf"[\s\S]{{{node.get('minLength', 0)},{node.get('maxLength', '')}}}"


def _compiles(rule: Schema) -> bool:
    text = json.dumps({"grammars": [rule]})
    return (_is_grammar if len(text) < _MAX_CACHED_LEN else _is_grammar.__wrapped__)(text)


@functools.lru_cache(1024)
def _is_grammar(text: str) -> bool:
    return not LLMatcher.validate_grammar(text)


def _is_terminal(source: str) -> bool:
    return _compiles({"lark_grammar": f"start: /{regex_to_lark(source, 'dw')}/"})


def is_enforced(**keywords: Any) -> bool:
    return _compiles({"json_schema": keywords})


class _Rewriter:
    def __init__(self, definitions: Schema, *, keeps_counts: bool) -> None:
        """llguidance counts properties only if all that are listed are required, once it has merged the schemas."""
        self._definitions, self._keeps_counts, self.has_counts = definitions, keeps_counts, False
        self.tagged_unions: list[tuple[Schema, str]] = []

    def rewrite(self, node: Schema | bool, *, is_part: bool = False) -> Schema | bool:
        """`is_part`: other schemas may apply to the same value."""
        if isinstance(node, bool):
            return node
        if node.get("not") in (True, {}):
            return False
        result = {key: node[key] for key in _KEPT if key in node}
        result |= _numbers(node) | self._items(node) | self._properties(node, is_part) | self._without_types(node)
        parts = [self.rewrite(part, is_part=True) for part in node.get("allOf", ())]
        patterns = [one for one in regular_parts(node.get("pattern", "")) if one and is_enforced(pattern=one)]
        is_part = is_part or bool({"properties", "required", "allOf", "$ref"} & node.keys())
        unions = [
            [self.rewrite(option, is_part=is_part) for option in node[key]] for key in ("anyOf", "oneOf") if key in node
        ]
        for key, values in ("pattern", patterns), ("anyOf", unions):
            result |= {key: values[0]} if values else {}
            parts += [{key: value} for value in values[1:]]
        if False in parts:
            return False
        if parts := [part for part in parts if isinstance(part, dict) and not _merge(result, part)]:
            result["allOf"] = parts
        if "discriminator" in node:
            self.tagged_unions.append((result, node["discriminator"]))
        return result

    def _target(self, node: Schema | bool) -> Schema:
        while isinstance(node, dict) and node.keys() == {"$ref"}:
            node = self._definitions[node["$ref"].removeprefix(DEFINITIONS)]
        return node if isinstance(node, dict) else {}

    def _without_types(self, node: Schema) -> Schema:
        if "type" in node or (negated := self._target(node.get("not", {}))).keys() != {"type"}:
            return {}
        return {"type": [name for name in _TYPES if name not in negated["type"]]}

    def _items(self, node: Schema) -> Schema:
        result: Schema = {"prefixItems": list(map(self.rewrite, node["prefixItems"]))} if "prefixItems" in node else {}
        is_alone = not (_COMBINED & node.keys() or "contains" in node)
        if "items" in node:
            result["items"] = self.rewrite(node["items"])
        elif "unevaluatedItems" in node and is_alone:
            result["items"] = self.rewrite(node["unevaluatedItems"])
        if "contains" in node:
            result["minItems"] = max(node.get("minItems", 0), node.get("minContains", 1))
        listed = self._target(node.get("items", {}))
        values = listed.get("enum", [True, False] if listed.get("type") == "boolean" else None)
        if node.get("uniqueItems") and values and "prefixItems" not in node:
            result["maxItems"] = most = min(node.get("maxItems", len(values)), len(values))
            if len(values) <= _MAX_PERMUTED and node.get("type") == "array" and not {"enum", "const"} & node.keys():
                sizes = range(node.get("minItems", 0), most + 1)
                result["enum"] = [list(order) for size in sizes for order in itertools.permutations(values, size)]
        return result

    def _properties(self, node: Schema, is_part: bool) -> Schema:
        listed = {name: self.rewrite(item) for name, item in node.get("properties", {}).items()}
        matched = {pattern: self.rewrite(item) for pattern, item in node.get("patternProperties", {}).items()}
        unevaluated: Schema | bool = True if _COMBINED & node.keys() else node.get("unevaluatedProperties", True)
        # This is how pydantic writes a mapping whose keys have a pattern, and it then takes no other key.
        is_mapping = matched and not (is_part or listed or node.get("required") or _COMBINED & node.keys())
        others = self.rewrite(node.get("additionalProperties", False if is_mapping else unevaluated))
        names = self._target(node.get("propertyNames", {}))
        if others is not False and not matched:
            if allowed := names.get("enum", [names["const"]] if "const" in names else None):
                listed, others = dict.fromkeys(map(str, allowed), others) | listed, False
            elif "pattern" in names or names.get("minLength") or "maxLength" in names:
                matched, others = {names.get("pattern") or f"^{_of_length(names)}$": others}, False
        matched = {regular_parts(pattern)[0]: item for pattern, item in matched.items()}
        if matched and not is_enforced(patternProperties=dict.fromkeys(matched, True)):  # they overlap, say
            matched, others = {}, True if others is True else {"anyOf": [others, *matched.values()]}
        result: Schema = {
            key: value for key, value in (("properties", listed), ("patternProperties", matched)) if value
        }
        if others is not True:
            result["additionalProperties"] = others
        counts: Schema = {key: node[key] for key in ("minProperties", "maxProperties") if key in node}
        if counts and listed.keys() <= set(node.get("required", ())):
            self.has_counts = True
            result |= counts if self._keeps_counts else {}
        return result


def _numbers(node: Schema) -> Schema:
    """A bound that is too large to enforce would still keep the number's sign right."""
    rules = {key: node[key] for key in (*_BOUNDS, "multipleOf") if key in node}
    for key in rules.keys() & _BOUNDS:
        if abs(bound := rules[key]) > _MAX_EXACT_NUMBER:
            del rules[key]
            if (bound > 0) == key.lower().endswith("minimum"):
                rules[key] = _MAX_EXACT_NUMBER * (1 if bound > 0 else -1)
    if "multipleOf" in rules and not is_enforced(type="number", multipleOf=rules["multipleOf"]):
        del rules["multipleOf"]
    return rules


def _merge(result: Schema, part: Schema) -> bool:
    """Adds a part of an `allOf` to its parent, if their keywords do not meet. Not every grammar follows `allOf`."""
    differing = {key for key in result.keys() & part.keys() if result[key] != part[key]}
    together = [{"properties", "patternProperties", "additionalProperties"}, {"prefixItems", "items"}]
    if differing or any(keys & result.keys() and keys & part.keys() for keys in together):
        return False
    result |= part
    return True


def _require(node: Schema | bool, tag: str, definitions: Schema, seen: set[str]) -> None:
    """A union's tag often has a default, and so is optional, but no reader could tell the members apart without it."""
    if isinstance(node, bool):
        return
    if tag in node.get("properties", ()):
        node["required"] = list(dict.fromkeys([*node.get("required", ()), tag]))
    if "$ref" in node and node["$ref"] not in seen:
        seen.add(node["$ref"])
        _require(definitions[node["$ref"].removeprefix(DEFINITIONS)], tag, definitions, seen)
    for option in (*node.get("anyOf", ()), *node.get("allOf", ())):
        _require(option, tag, definitions, seen)
