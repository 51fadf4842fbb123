"""In every syntax of arguments, the grammar allows a valid call and no invalid one, and the reader gives it back."""

import json

import pytest
from llguidance import LLMatcher

from tercet.replies.parser import ParserParams, ReplyParser
from tercet.replies.reply import Call, ParsedDelta, Reply
from tercet.replies.writer import write_reply
from tercet.v1.render_pb2 import REASONING_ENDED, CallConstraint, Constraint, DescribeResponse
from tercet_render.grammars.guides import GuideBuilder
from tests.shared.replies.formats import BARE_KEYS, HERMES, PYTHON, XML
from tests.shared.replies.harness import TEXT
from tests.support.walks import byte_tokenizer

STRING, WHOLE = {"type": "string"}, {"type": "integer"}
FORMATS = {"JSON": HERMES, "tags": XML, "Python": PYTHON, "bare keys": BARE_KEYS}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def to(name, **rules):
    return {"$ref": f"#/$defs/{name}", **rules}


CASES = {
    "a union beside properties": (
        record(k=STRING, v=WHOLE) | {"oneOf": [{"properties": {"k": {"const": one}}} for one in "ab"]},
        {"k": "b", "v": 1},
        {"k": "c", "v": 1},
    ),
    "inheritance": (
        {"allOf": [to("pet"), record(lives=WHOLE)], "$defs": {"pet": record(name=STRING)}},
        {"name": "a", "lives": 9},
        {"name": "a"},
    ),
    "a type beside a union": (
        record(p=WHOLE | {"anyOf": [{"maximum": 1}, {"minimum": 5}]}),
        {"p": 7},
        {"p": "x"},
    ),
    "one reference twice": (
        record(p={"anyOf": [to("s", pattern="^a$"), to("s", pattern="^b$")]}) | {"$defs": {"s": STRING}},
        {"p": "b"},
        {"p": "c"},
    ),
    "recursion": (
        record(p=to("tree")) | {"$defs": {"tree": {"type": "array", "items": to("tree"), "maxItems": 2}}},
        {"p": [[], [[]]]},
        {"p": [[1]]},
    ),
    "an option that nothing satisfies": (
        record(n=WHOLE) | {"properties": {"n": WHOLE, "p": WHOLE | {"minimum": 2, "maximum": 1}}},
        {"n": 1},
        {"n": 1, "p": 1},
    ),
    "a string that another member would retype": (
        record(p={"anyOf": [record(id=WHOLE), {"type": "object"}]}),
        {"p": {"id": "007"}},
        {"p": 1},
    ),
    "keys by a pattern": (
        {"type": "object", "patternProperties": {"^[A-Z]+$": STRING}},
        {"PORT": "8080"},
        {"port": "8080"},
    ),
    "a listed string that looks like a number": (record(p={"enum": ["1", 2]}), {"p": "1"}, {"p": "3"}),
    "a key with a space": (
        record(p={"type": "object", "additionalProperties": WHOLE}),
        {"p": {"New York": 1}},
        {"p": {"New York": "a"}},
    ),
}


def held(described, schema):
    """Gives what the reader makes of a text, or None if the grammar does not allow it."""
    guides = GuideBuilder(byte_tokenizer(), TEXT, DescribeResponse(reply_format=described))
    schemas = {"f": json.dumps(schema)}
    calls = CallConstraint(functions=[{"name": "f", "json_schema": schemas["f"], "strict": True}], required=True)
    grammar = guides.build(Constraint(), calls, None, REASONING_ENDED).grammar

    def read(text):
        matcher, data = LLMatcher(byte_tokenizer(), grammar, log_level=0), list(text.encode())
        if matcher.try_consume_tokens(data) < len(data) or not matcher.is_accepting():
            return None
        params = ParserParams(TEXT, described, [{"name": "f", "parameters": schema}], exact=True, schemas=schemas)
        parser, out = ReplyParser(params), ParsedDelta()
        parser.feed(None, text, out)
        parser.finish(out)
        return [json.loads(arguments) for _, arguments in out.whole().calls]

    return read


def written(described, arguments):
    text = write_reply(described, Reply(calls=(Call("f", json.dumps(arguments)),)))
    return text.replace("'", '"') if described is PYTHON else text


@pytest.mark.parametrize("syntax", FORMATS)
@pytest.mark.parametrize("case", CASES)
def test_a_schema_in_every_syntax(case, syntax):
    (schema, valid, invalid), described = CASES[case], FORMATS[syntax]
    read = held(described, schema)
    assert (read(written(described, valid)), read(written(described, invalid))) == ([valid], None)


@pytest.mark.parametrize(
    ("described", "text"),
    [(PYTHON, '[f("dc:title[0]"=1)]'), (BARE_KEYS, '<|tool_call>call:f{<|"|>dc:title[0]<|"|>:1}<tool_call|>')],
    ids=["Python", "bare keys"],
)
def test_a_key_that_cannot_stand_bare_is_quoted(described, text):
    assert held(described, record(**{"dc:title[0]": WHOLE}))(text) == [{"dc:title[0]": 1}]
