"""The grammar of one function's arguments, in each syntax.

llguidance knows only JSON. For the others, a schema that `for_decoding` wrote is walked here. What is not followed
(`minProperties` and `maxProperties`) is left to the check of the finished call.
"""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from tercet.schemas.dialect import Schema
from tercet.v1 import reply_format_pb2 as pb
from tercet_render.grammars.branches import Branches, kind
from tercet_render.grammars.lark import Lark, Pattern, Piece, concatenation, intersection, regex, union
from tercet_render.grammars.schemas import string_patterns

_Key = str | Pattern
_Member = Callable[[_Key, Schema | bool], list[tuple[list[Piece], str]]]
"""The ways to write a key and its value: each the markup that it begins with, and the rest."""

_CONSTANTS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}
_MAX_TRACKED_KEYS = 64  # the bits of a rule's parameter
_BARE_KEY = regex(r"""[^\s\x00-\x1f:,=<>{}()\[\]"'`]([^\x00-\x1f:,=<>{}()\[\]"'`]*[^\s\x00-\x1f:,=<>{}()\[\]"'`])?""")
_TAG_KEY = intersection([_BARE_KEY], without=[regex("/.*")])
_NEEDS_QUOTES = re.compile(r"""^\s|\s$|[\x00-\x1f:,=<>{}()\[\]"'`]|^$""")
_IDENTIFIER, _QUOTED_KEY = regex(r"[A-Za-z_][A-Za-z0-9_]*"), regex(r'[^"\\\x00-\x1f]*')
_SINGLE_QUOTED = regex(r"""'([^'\\\x00-\x1f]|\\['"\\nrt])*'""")
_STARTS = {
    "number": regex(r"-?[0-9]"),
    "boolean": regex("[Tt]rue|[Ff]alse"),
    "array": regex(r"\["),
    "object": regex(r"\{"),
}


def arguments_rule(lark: Lark, call_format: pb.CallFormat, schema: Schema) -> str:
    """Raises ValueError if nothing satisfies the schema."""
    match call_format.syntax:
        case pb.ARGUMENT_SYNTAX_PYTHON:
            return _Python(lark, schema).arguments()
        case pb.ARGUMENT_SYNTAX_BARE_KEYS:
            return _BareKeys(lark, schema, call_format.string_delimiter).arguments()
        case pb.ARGUMENT_SYNTAX_TAGGED:
            return _Tagged(lark, schema, call_format.tagged).arguments()
    return lark.json(schema)


def _has_rules(branch: Schema) -> bool:
    return len(branch) > 1


def _constant(branch: Schema) -> Pattern:
    """Templates write booleans and null as JSON or as Python does, and their models learn either."""
    values = branch.get("enum", [None] if branch["type"] == "null" else [True, False])
    return union(spelling for value in values for spelling in _CONSTANTS[value])


class _Syntax(ABC):
    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark, self._definitions = lark, root.get("$defs", {})
        self._root = {key: value for key, value in root.items() if key != "$defs"}
        self._rules: dict[str, str] = {}
        self._branches = Branches(self._definitions).of

    def arguments(self) -> str:
        return self._one_of([self._call(branch) for branch in self._branches(self._root) if branch["type"] == "object"])

    @abstractmethod
    def _call(self, branch: Schema) -> str: ...

    def _one_of(self, alternatives: list[str]) -> str:
        if not alternatives:
            raise ValueError("no value satisfies a part of it")
        return self._lark.rule(*alternatives)

    def _once(self, schema: Schema | bool, body: Callable[[], str]) -> str:
        """A rule that is named before its body is made, since a schema may refer to itself."""
        if (key := repr(schema)) not in self._rules:
            self._rules[key] = self._lark.new_name()
            self._lark.define(self._rules[key], body() or '""')
        return self._rules[key]

    def _json(self, branch: Schema) -> str:
        """With only the definitions that it needs, since every argument would otherwise repeat them all."""
        needed: dict[str, Any] = {}
        pending: list[Any] = [branch]
        while pending:
            if isinstance(node := pending.pop(), list):
                pending += node
            elif isinstance(node, dict):
                pending += node.values()
                name = str(node.get("$ref")).removeprefix("#/$defs/")
                if name in self._definitions and name not in needed:
                    needed[name] = self._definitions[name]
                    pending.append(needed[name])
        return self._lark.json(branch | {"$defs": needed} if needed else branch)

    def _raw_string(self, branch: Schema, closing: str, not_starting: list[Pattern], **values: _Key) -> str:
        """A string in which nothing is escaped, and the markup that ends it."""
        lark, tokens = self._lark, self._lark.tokens
        trigger = tokens.trigger(closing, **values)
        if trigger and closing.startswith("\n<"):  # the tag closes the string only at the start of a line
            trigger, not_starting = concatenation("\n", trigger), [*not_starting, trigger]
        elif not _has_rules(branch):  # whitespace before the closing is among the text, so the model may leave it out
            closing = closing.lstrip()
        text = lark.text_without(trigger)
        rules = [union(branch["enum"])] if "enum" in branch else [regex(source) for source in string_patterns(branch)]
        if not rules:
            return lark.free_text(text, tokens.pieces(closing, **values), not_starting=not_starting)
        starts = [concatenation(regex(r"\s*"), start, text) for start in not_starting if "enum" not in branch]
        return lark.sequence(intersection([*rules, text], without=starts), *tokens.pieces(closing, **values))

    def _items(self, branch: Schema, item: Callable[[Schema | bool], str], separator: str) -> str:
        rest, least, most = branch.get("items", True), branch.get("minItems", 0), branch.get("maxItems", math.inf)
        listed = branch.get("prefixItems") or [rest]  # the first item has no separator
        most = min(most, [*listed, rest, False].index(False)) if False in (*listed, rest) else most
        listed, between, tail = listed[: min(most, len(listed))], self._lark.markup(separator), ""
        if most > len(listed):
            bound = "" if most == math.inf else most - len(listed)
            tail = f"({between} {item(rest)}){{{max(least - len(listed), 0)},{bound}}}"
        for position in reversed(range(len(listed))):
            tail = self._lark.rule(f"{between if position else ''} {item(listed[position])} {tail}")
            tail += "" if position < least else "?"
        return tail

    def _members(self, branch: Schema, member: _Member, any_key: Pattern, separator: str) -> str:
        """In any order, as some templates sort them. A parameter of the rule has a bit for each key so far."""
        lark, others = self._lark, branch.get("additionalProperties", True)
        properties, required = branch.get("properties", {}), dict.fromkeys(branch.get("required", ()), others)
        listed = {
            key: schema for key, schema in (required | properties).items() if self._branches(schema) or key in required
        }
        keys: list[tuple[_Key, Schema | bool]] = [*listed.items()]
        taken: list[_Key] = [union(required | properties)] if required or properties else []
        for source, schema in branch.get("patternProperties", {}).items():
            pattern = intersection([any_key, *map(regex, string_patterns({"pattern": source}))], without=taken)
            keys += [] if schema is False else [(lark.terminal(pattern), schema)]
            taken.append(lark.terminal(pattern))
        keys += [] if others is False else [(lark.terminal(intersection([any_key], without=taken)), others)]

        name, between = lark.new_name(), lark.tokens.pieces(separator)
        num_required = min(len(required), _MAX_TRACKED_KEYS)
        firsts, laters = ([], [f'"" %if is_ones([0:{num_required}])']) if required else ([""], ['""'])
        for bit, (key, schema) in enumerate(keys):
            tracked = bit < min(len(listed), _MAX_TRACKED_KEYS)
            after = f"set_bit({bit}) %if bit_clear({bit})" if tracked else "_"
            for head, rest in member(key, schema):
                firsts.append(f"{lark.sequence(*head)} {rest} {name}::{1 << bit if tracked else 0:#x}")
                laters.append(f"{lark.sequence(*between, *head)} {rest} {name}::{after}")
        if not keys:
            return ""
        lark.define(f"{name}::_", "\n  | ".join(laters))
        return self._one_of(firsts)


class _Literals(_Syntax):
    """Values in brackets and braces, as in a programming language."""

    _separator: str
    _any_key: Pattern

    @abstractmethod
    def _string(self, branch: Schema) -> str: ...

    @abstractmethod
    def _key(self, key: _Key) -> list[Piece]: ...

    def _value(self, schema: Schema | bool) -> str:
        return self._once(schema, lambda: self._one_of([self._literal(branch) for branch in self._branches(schema)]))

    def _literal(self, branch: Schema) -> str:
        match kind(branch):
            case "string":
                return self._string(branch)
            case "number":
                return self._json(branch)
            case "array":
                return f'"[" {self._items(branch, self._value, self._separator)} "]"'
            case "object":
                return f'"{{" {self._members(branch, self._member, self._any_key, self._separator)} "}}"'
        return self._lark.sequence(_constant(branch))

    def _member(self, key: _Key, schema: Schema | bool) -> list[tuple[list[Piece], str]]:
        return [(self._key(key), self._value(schema))]


class _Python(_Literals):
    _separator, _any_key = ", ", _QUOTED_KEY

    def _call(self, branch: Schema) -> str:
        def keyword(key: _Key, schema: Schema | bool) -> list[tuple[list[Piece], str]]:
            is_odd = isinstance(key, str) and _NEEDS_QUOTES.search(key)
            return [([json.dumps(key, ensure_ascii=False) if is_odd else key, "="], self._value(schema))]

        return f'"(" {self._members(branch, keyword, _IDENTIFIER, ", ")} ")"'

    def _string(self, branch: Schema) -> str:
        """What llguidance writes as a JSON string means the same in Python."""
        quoted = self._json(branch)
        return quoted if _has_rules(branch) else self._lark.rule(quoted, self._lark.sequence(_SINGLE_QUOTED))

    def _key(self, key: _Key) -> list[Piece]:
        return [json.dumps(key, ensure_ascii=False), ": "] if isinstance(key, str) else ['"', key, '": ']


class _BareKeys(_Literals):
    _separator, _any_key = ",", _BARE_KEY

    def __init__(self, lark: Lark, root: Schema, delimiter: str) -> None:
        super().__init__(lark, root)
        self._delimiter = delimiter

    def _call(self, branch: Schema) -> str:
        return self._literal(branch)

    def _string(self, branch: Schema) -> str:
        return f"{self._lark.markup(self._delimiter)} {self._raw_string(branch, self._delimiter, [])}"

    def _key(self, key: _Key) -> list[Piece]:
        quote = self._lark.tokens.pieces(self._delimiter) if isinstance(key, str) and _NEEDS_QUOTES.search(key) else []
        return [*quote, key, *quote, ":"]


class _Tagged(_Syntax):
    def __init__(self, lark: Lark, root: Schema, tags: pb.TaggedArguments) -> None:
        super().__init__(lark, root)
        self._tags = tags

    def _call(self, branch: Schema) -> str:
        return self._members(branch, self._member, _TAG_KEY, self._tags.separator)

    def _member(self, key: _Key, schema: Schema | bool) -> list[tuple[list[Piece], str]]:
        tags, branches = self._tags, list(self._branches(schema))
        # Unless its tag names a value's type, a string that looks like another allowed type is read as that, so it
        # must not look like one whose rules it could break.
        rivals = [_STARTS[kind(branch)] for branch in branches if _has_rules(branch) and kind(branch) in _STARTS]
        rivals = [] if tags.type_names else rivals
        return [
            (
                self._lark.tokens.pieces(tags.opening, key=key, type=tags.type_names.get(kind(branch), "")),
                self._value(key, branch, rivals),
            )
            for branch in branches
        ]

    def _value(self, key: _Key, branch: Schema, rivals: list[Pattern]) -> str:
        """With the markup that closes it."""
        lark, tags, own_kind = self._lark, self._tags, kind(branch)
        closing = lark.tokens.pieces(tags.closing, key=key)
        if own_kind in ("boolean", "null"):
            return lark.sequence(_constant(branch), *closing)
        if own_kind != "string":
            nests = tags.item_key and own_kind != "number"
            return f"{self._nested(branch) if nests else self._json(branch)} {lark.sequence(*closing)}"
        if not tags.verbatim.opening:
            return self._raw_string(branch, tags.closing, rivals, key=key)
        plain = self._raw_string(branch, tags.closing, [*rivals, concatenation(tags.verbatim.opening)], key=key)
        wrapped = self._raw_string(branch, tags.verbatim.closing + tags.closing, rivals, key=key)
        return lark.rule(plain, f"{lark.markup(tags.verbatim.opening)} {wrapped}")

    def _nested(self, branch: Schema) -> str:
        def item(schema: Schema | bool) -> str:
            ways = self._member(self._tags.item_key, schema)
            return self._one_of([f"{self._lark.sequence(*head)} {rest}" for head, rest in ways])

        if branch["type"] == "object":
            return self._once(branch, lambda: self._call(branch))
        return self._once(branch, lambda: self._items(branch, item, self._tags.separator))
