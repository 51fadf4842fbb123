"""Schemas as libraries write them, through render's rewriting and the gateway's check. bench/schemas.py adds Zod."""

import json
import random
import re

import pydantic
import pytest
import regex

from tercet.schemas.regexes import as_whole_match, for_python, portable, regular_parts
from tercet.schemas.validation import Validator
from tests.support.pydantic_types import MODELS
from tests.support.walks import Grammar, is_valid, successes

# No walk is likely to hit on these by chance.
LEFT_TO_THE_MODEL = {"backreference": {"quoted": "'a'"}, "Json": "[1]"}
# llguidance reads a constant as a double, so every reply fails the check.
NOT_SERVED = {"Literal of a large int"}
# Their schemas say less than pydantic checks.
STRICTER = {
    *("Decimal", "Decimal with places", "positive Decimal", "complex", "ByteSize", "short bytes", "ZoneInfo"),
    *("HttpUrl", "dict by int", "discriminator of enums", "Fraction", "not a word"),
}


@pytest.mark.parametrize("name", [name for name in MODELS if name not in NOT_SERVED])
def test_a_pydantic_type_is_served_and_its_values_are_valid(name):
    schema = MODELS[name].model_json_schema()
    texts = successes(schema, random.Random(name), 8)
    if name in LEFT_TO_THE_MODEL:
        grammar, texts = Grammar(schema), [json.dumps({"value": LEFT_TO_THE_MODEL[name]})]
        assert (grammar.allows(texts[0]), grammar.validator.fault(texts[0])) == (True, None)
    assert texts
    for text in texts:
        assert is_valid(schema, text)
        if name not in STRICTER:
            MODELS[name].model_validate_json(text)


def test_a_constant_that_the_grammar_rounds_is_never_a_success():
    assert successes(MODELS["Literal of a large int"].model_json_schema(), random.Random(0), 2) == []


def test_the_tag_of_a_discriminated_union_is_written_though_it_has_a_default():
    grammar = Grammar(pydantic.TypeAdapter(MODELS["discriminated union"]).json_schema())
    assert [grammar.allows(f'{{"value": {pet}}}') for pet in ('{"kind": "dog"}', "{}")] == [True, False]


EMAIL = r"^(?!\.)(?!.*\.\.)[\w.+-]+@[a-z.]+$"
OBJECT, NUMBER = {"type": "object"}, {"type": "number"}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "by_grammar"),
    [
        (OBJECT | {"propertyNames": {"type": "string"}, "additionalProperties": NUMBER}, {"a": 1}, {"a": "b"}, True),
        (OBJECT | {"propertyNames": {"enum": ["a"]}}, {"a": 1}, {"b": 1}, True),
        (OBJECT | {"propertyNames": {"maxLength": 2}}, {"ab": 1}, {"abc": 1}, True),
        ({"type": "string", "format": "email", "pattern": EMAIL}, "a.b@c.no", "a..b@c.no", True),
        ({"type": "string", "pattern": EMAIL}, "a.b@c.no", ".a@c.no", False),
        ({"type": "string", "pattern": r"^(?=.*\d)(?=.*[A-Z]).{4,}$"}, "abC1", "abcd", True),
        ({"type": "string", "format": "time", "pattern": r"^\d\d:\d\d$"}, "10:30", "10:30:00Z", True),
        ({"type": "string", "format": "date"}, "2024-02-29", "2023-02-29", True),
        ({"type": "string", "format": "ipv4network"}, "10.0.0.0/8", "10.0.0.1/8", False),
        ({"type": "string", "format": "of-my-own", "x-note": 1, "title": "A"}, "a", 1, True),
        ({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}, ["b", "a"], ["a", "a"], True),
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1], False),
        ({"type": "array", "contains": {"const": 1}}, [2, 1], [2], False),
        ({"type": "array", "items": [NUMBER], "additionalItems": False}, [1], [1, 2], True),
        (NUMBER | {"minimum": 0, "exclusiveMinimum": True}, 0.5, 0, True),
        (NUMBER | {"nullable": True}, None, "a", True),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, 2**64 - 1, 2**64, False),
        ({"oneOf": [{"type": "integer"}, {"minimum": 5}]}, 1, 6, False),
        ({"not": {"type": "null"}}, 1, None, True),
        ({"if": {"type": "integer"}, "then": {"minimum": 5}}, 5, 4, False),
        (OBJECT | {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}, False),
        (OBJECT | {"properties": {"a": {}, "b": {}}, "minProperties": 1}, {"b": 1}, {}, False),
        (OBJECT | {"patternProperties": {"^a": NUMBER, "b$": {"minimum": 5}}}, {"ab": 5}, {"ab": 4}, False),
        ({"$ref": "#/definitions/a~1b", "definitions": {"a/b": NUMBER}}, 1, "a", True),
        ({"properties": {"a": NUMBER, "b": {"$ref": "#/properties/a"}}}, {"b": 1}, {"b": "c"}, True),
        (
            {"allOf": [{"required": ["a"]}, {"patternProperties": {"^x-": NUMBER}}]},
            {"a": 1},
            {"a": 1, "x-b": "c"},
            True,
        ),
        ({"items": {"enum": ["a", "b"]}, "type": "array", "uniqueItems": True, "minItems": 1.0}, ["a"], [], True),
        ({"type": "string", "pattern": r"^[\p{L}\p{N}]{1,1500}$"}, "a1", "a 1", True),
        ({"type": "string", "pattern": r"^(?!.*\W).+$"}, "a", "a-", False),
        ({"type": "string", "contentEncoding": "base64", "contentMediaType": "application/json"}, "e30=", "{}", True),
        ({"type": "string", "format": "uri"}, "postgres://u:p%40w@a_b/db", "a b", True),
        (
            {
                "$id": "https://e.com/a",
                "$ref": "b",
                "$defs": {"b": {"$id": "b", "$ref": "#/$defs/c", "$defs": {"c": NUMBER}}},
            },
            1,
            "a",
            True,
        ),
        ({"$ref": "#old", "definitions": {"a": NUMBER | {"id": "#old"}}}, 1, "a", True),
        ({"$ref": "#here", "$defs": {"a": NUMBER | {"$anchor": "here"}}}, 1, "a", True),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_rule_is_held_by_the_grammar_or_else_by_the_check(schema, valid, invalid, by_grammar):
    grammar, valid, invalid = Grammar(schema), json.dumps(valid), json.dumps(invalid)
    assert (grammar.allows(valid), grammar.validator.fault(valid)) == (True, None)
    assert (grammar.allows(invalid), bool(grammar.validator.fault(invalid))) == (not by_grammar, True)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "http://127.0.0.1:9/schema.json"}, "names no part of the schema"),
        ({"$ref": "#/$defs/absent"}, "names no part of the schema"),
        ({"anyOf": [{"$ref": "#"}]}, "go round in a circle"),
        ({"type": "whole"}, "whole"),
        ({"pattern": "("}, "regex"),
        ({"properties": {"a": "string"}}, "stands where a schema should"),
    ],
)
def test_what_is_no_schema_is_refused(schema, cause):
    with pytest.raises(ValueError, match=cause):
        Validator(json.dumps(schema))


def test_a_check_takes_bounded_work():
    doubling = {f"a{n}": {"allOf": [{"items": {"$ref": f"#/$defs/a{n + 1}"}}] * 2} for n in range(60)} | {"a60": {}}
    validator = Validator(json.dumps({"$ref": "#/$defs/a0", "$defs": doubling}))
    assert "too many steps" in validator.fault("[" * 60 + "]" * 60)
    assert validator.fault("[[]]") is None
    assert Validator(json.dumps({"pattern": "^(?=a)(a+)+\\1$"})).fault(json.dumps("a" * 60 + "b"))
    with pytest.raises(ValueError, match="ask for more than"):
        Validator('{"pattern": "((a{999}){999}){999}"}')
    assert "no double" in Validator('{"multipleOf": 0.3}').fault("1e999999999")
    assert "nested" in Validator("{}").fault("[" * 300 + "]" * 300)


def test_a_long_and_honest_value_is_within_those_bounds():
    constants = {str(n): {"const": n} for n in range(40)}
    union = {"items": {"anyOf": [{"$ref": f"#/$defs/{name}"} for name in constants]}, "$defs": constants}
    assert Validator(json.dumps(union)).fault(json.dumps([39] * 5000)) is None
    assert Validator(json.dumps({"pattern": r"^(?:(?!```)[\s\S])*$"})).fault(json.dumps("a" * 200_000)) is None


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        (r"^[\w-.]+$", "a-.", "a,"),
        (r"^a[^]b$", "a\nb", "ab"),
        (r"^[^]]+$", "a[", "a]"),
        (r"^{[a-z]{,2}}$", "{ab}", "{abc}"),
        (r"^[a&&[~~]\<\cA\Z", "&<\x01", "b<\x01"),
        (r"^\ud83e\udd89[[:digit:]]$", "🦉1", "🦉a"),
        (r"^[a-z&&[^aeiou]]+$", "bcd", "bad"),
        (r"^[[:^alpha:]]\W\u{e9}$", "1éé", "1aé"),
        (r"^[a-c]$", "a", "a\n"),
        (r"^cat$|dog|^x", "hotdogs", "cats"),
        (r"(?i)^[a-f]$", "B", "g"),
    ],
)
def test_patterns_of_each_dialect(pattern, matching, other):
    grammar = Grammar({"type": "string", "pattern": pattern})
    for text, expected in (matching, True), (other, False):
        written = json.dumps(text, ensure_ascii=False)
        assert (grammar.allows(written), grammar.validator.fault(written) is None) == (expected, expected)
        assert bool(regex.fullmatch(for_python(as_whole_match(portable(pattern))), text, regex.VERSION1)) == expected


def test_a_loosened_pattern_takes_all_that_the_pattern_does():
    choices, atoms = random.Random(0), ["a", "b", "(a|b)", r"\1", r"\b", "(?=a)", "(?!b)", "(?<!a)", "a*", "|", " "]
    for _ in range(300):
        pattern = "^(a?)" + "".join(choices.choices(atoms, k=4)) + "$"
        pattern = choices.choice([pattern, "^(?=.*b)" + pattern[1:]])
        for text in ("".join(choices.choices("ab ", k=choices.randrange(5))) for _ in range(20)):
            if re.search(pattern, text):
                assert all(re.search(part, text) for part in regular_parts(pattern)), (pattern, text)
