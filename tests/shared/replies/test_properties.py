"""What holds in every shape of format, for awkward values and for damaged markup. The seeds are fixed."""

import json
import random
import re

import pytest

from tercet.replies.reply import Call, Reply
from tercet.replies.writer import write_reply
from tests.shared.replies.cases import CASES
from tests.shared.replies.formats import BARE, FORMATS, PYTHON
from tests.shared.replies.harness import TEXT, TOKENS, parse

NAMES = ["f", "get_weather", "mcp__a-b__c", "files.read", "name", "天気"]
KEYS = ["a", "name", "arguments", "from", "file-path", "item", "größe", "type"]
FRAGMENTS = [
    *"\"'\\{}[](),:=<>&\n\t\r\x00 é🦉\u2028",
    *("\n\n", "\\n", "\\u0041", '"""', "```", "007", "1.0", "true", "None", "null", "&amp;", "<b>x</b>", "{name}"),
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|end|>", "<pad>", '", "a": "', "')]"),
    *("<parameter>x</parameter> a", "<parameter=other>", "</function> a", "</param> a", "</arg_value> a", "<![CDATA["),
]
NUMBERS = [0, -1, 125000, 2**70, 0.5, -1e-07, 1e100]


def draw(choices, depth=0):
    """A value, and a schema that says what it is in one of the ways that libraries do."""
    kind = choices.choice(["string"] * 4 + ["number", "boolean", "null"] + ["array", "object"] * (depth < 2))
    schema = {"type": kind}
    if kind == "string":
        value = "".join(choices.choices(FRAGMENTS, k=choices.randrange(5)))
    elif kind == "array":
        drawn = [draw(choices, depth + 1) for _ in range(choices.randrange(3))]
        value, schema["prefixItems"] = [item for item, _ in drawn], [item for _, item in drawn]
    elif kind == "object":
        value, schema = draw_object(choices, depth + 1)
    else:
        value = choices.choice({"number": NUMBERS, "boolean": [True, False], "null": [None]}[kind])
    nullable = schema if kind == "string" else {"anyOf": [schema, {"type": "null"}]}
    return value, choices.choice([schema, {"allOf": [schema]}, nullable])


def draw_object(choices, depth=0):
    drawn = {key: draw(choices, depth) for key in choices.sample(KEYS, choices.randrange(4))}
    properties = {key: schema for key, (_, schema) in drawn.items()}
    return {key: value for key, (value, _) in drawn.items()}, {"type": "object", "properties": properties}


def draw_reply(choices, described):
    drawn = {name: draw_object(choices) for name in choices.sample(NAMES, choices.randint(1, 2))}
    calls = tuple(Call(name, json.dumps(value, ensure_ascii=False)) for name, (value, _) in drawn.items())
    reasoning = choices.choice(["", "Is a < b?\n\nYes."]) * described.HasField("reasoning")
    content = choices.choice(["", "One {moment} [please]."]) * (described not in (BARE, PYTHON))
    return Reply(reasoning, content, calls), [{"name": name, "parameters": one} for name, (_, one) in drawn.items()]


def canonical(reply):
    return reply._replace(calls=tuple((name, json.dumps(json.loads(arguments))) for name, arguments in reply.calls))


@pytest.mark.parametrize("shape", FORMATS)
def test_a_written_reply_comes_back_at_every_split(shape):
    described, choices = FORMATS[shape], random.Random(shape)
    for number in range(20):
        reply, tools = draw_reply(choices, described)
        text, vocabulary = write_reply(described, reply), (TOKENS, TEXT)[number % 2]
        whole = parse(described, text, vocabulary, tools=tools)
        assert canonical(whole) == canonical(reply), text
        single_cuts = [[at] for at in range(len(text))] if number == 1 else []
        for cuts in (range(len(text)), choices.sample(range(len(text)), len(text) // 4), *single_cuts):
            assert parse(described, text, vocabulary, cuts, tools=tools) == whole, text


@pytest.mark.parametrize(
    "shape", [name for name, described in FORMATS.items() if described.calls[0].HasField("tagged")]
)
def test_a_value_may_hold_whole_calls_of_its_own_format(shape):
    described = FORMATS[shape]
    example = write_reply(described, Reply(calls=(Call("f", '{"s": "a", "n": 1}'), Call("g", "{}"))))
    if not described.calls[0].tagged.item_key:  # there, a value with tags is an object
        reply = Reply(calls=(Call("f", json.dumps({"s": f"Like so:\n{example}\nor\n{example}", "b": True})),))
        assert canonical(parse(described, write_reply(described, reply))) == reply


ATOM = re.compile(r"</?[\w|]+[>=]|\[/?[A-Z_]+\]|\w+|.", re.DOTALL)
ATOMS = sorted({atom for _, _, text, _ in CASES for atom in ATOM.findall(text)})


def damaged(choices):
    described, params, text, _ = choices.choice(CASES)
    atoms = ATOM.findall(text)
    for _ in range(choices.randrange(4)):
        at = choices.randint(0, len(atoms))
        atoms[at : at + choices.randrange(3)] = choices.choices(atoms + ATOMS, k=choices.randrange(3))
    text = "".join(atoms)
    return described, params, text[: choices.choice([None, choices.randint(0, len(text))])]


def test_damaged_markup_reads_the_same_at_every_split_and_is_never_lost():
    choices = random.Random(0)
    for _ in range(1000):
        described, params, text = damaged(choices)
        vocabulary = choices.choice([TOKENS, TEXT])
        params = params | {"is_cut": choices.random() < 0.3, "skip_special_tokens": False}
        whole = parse(described, text, vocabulary, **params)
        for cuts in (range(len(text)), choices.sample(range(len(text)), len(text) // 4)):
            assert parse(described, text, vocabulary, cuts, **params) == whole, text
        if not whole.calls and "🦋" not in text:
            at = choices.randint(0, len(text))
            traced = parse(described, text[:at] + "🦋" + text[at:], vocabulary, **params)
            assert traced.calls or "🦋" in traced.reasoning + traced.content or "<|channel|>" in text, (text, at)
