"""What a caller gets of a call that is cut off, or that holds a stop string, in every format."""

import json

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.replies.reply import Call, Reply
from tercet.replies.writer import write_reply
from tercet.runtime.errors import InvalidRequest
from tercet.v1 import worker_pb2 as pb
from tercet_gateway.api.anthropic.writer import tool_input
from tercet_gateway.output.arguments import ArgumentBuffer, is_object
from tercet_gateway.output.blocks import Block
from tercet_gateway.output.checks import SchemaChecks
from tercet_gateway.output.choice import ChoiceDecoder, DecodeParams, Delta
from tests.shared.replies import cases
from tests.shared.replies.formats import BARE, FORMATS, HERMES, PYTHON, XML, around, reply
from tests.shared.replies.harness import EOS, TOKENS, byte_tokens, merge, parser_for

VALUES = {"n": 125000, "s": 'Oslo, "Norway"}', "o": {"k": [10, 20]}, "b": True}
JSON = json.dumps(VALUES)
CALL = f'{{"name": "f", "arguments": {JSON}}}'
WRITTEN = [
    pytest.param(one, write_reply(one, Reply(calls=(Call("f", JSON),))), id=name) for name, one in FORMATS.items()
]


def decode(token_ids, rules, finish=pb.FINISH_REASON_STOP, params=None, checks=None, **decode_params):
    decoding = DecodeParams(TOKENS, frozenset({EOS}), **decode_params)
    decoder = ChoiceDecoder(0, decoding, parser_for(rules, **params or {}), checks)
    whole = Delta(0)
    for count, token_id in enumerate(token_ids, 1):
        ending = finish * (count == len(token_ids))
        whole.merge(decoder.decode(pb.SequenceUpdate(token_ids=[token_id], finish_reason=ending)))
        if whole.finish_reason:
            break
    return merge(whole.parsed), whole.stop_reason


@pytest.mark.parametrize("by_stop_token", [False, True])
@pytest.mark.parametrize(("rules", "text"), WRITTEN)
def test_a_call_cut_anywhere_gives_no_unfinished_value(rules, text, by_stop_token):
    token_ids, seen = byte_tokens(text), set()
    for end in range(1, len(token_ids) + 1):
        ending = ([ord("!")], pb.FINISH_REASON_STOP) if by_stop_token else ([], pb.FINISH_REASON_LENGTH)
        for _, arguments in decode(token_ids[:end] + ending[0], rules, ending[1])[0].calls:
            assert JSON.startswith(arguments)
            assert not arguments.endswith((*"1250", " t", "tr", "ru"))
            assert is_object(arguments) == (arguments == JSON)
            as_input = orjson.loads(orjson.dumps(tool_input(Block(0, "call", "f", [arguments], "cut"))))
            assert as_input.items() <= VALUES.items()
            seen.add(len(as_input))
    assert seen == ({4} if rules is PYTHON else {0, 1, 2, 3, 4})


@pytest.mark.parametrize("stop", [", ", "\n", "}", "Oslo", '"name"', "f"])
@pytest.mark.parametrize(("rules", "text"), WRITTEN)
def test_stop_strings_do_not_apply_within_a_call(rules, text, stop):
    assert decode([*byte_tokens(text), EOS], rules, stop=(stop,)) == (cases.called(("f", JSON)), None)


@pytest.mark.parametrize(
    ("rules", "text", "stop", "expected"),
    [
        (HERMES, f"So,<tool_call>{CALL}</tool_call> yes, no", ", ", cases.called(("f", JSON), content="So, yes")),
        (HERMES, f"So, now<tool_call>{CALL}</tool_call>", ", ", Reply(content="So")),
        (BARE, '{"name": "Al", "age": 3}', ", ", Reply(content='{"name": "Al"')),
        (HERMES, '<tool_call>{"name", "', ", ", Reply(content='<tool_call>{"name"')),
        (HERMES, "<think>An apple.</think>One apple, two", "apple", Reply("An apple.", "One ")),
        (HERMES, "<think>Hm</think>So", "</think>", Reply("Hm")),
    ],
)
def test_stop_strings_apply_to_the_answer(rules, text, stop, expected):
    assert decode([*byte_tokens(text), EOS], rules, stop=(stop,)) == (expected, stop)


@given(
    st.dictionaries(st.text('a,"\\}'), st.text('a,"\\}') | st.lists(st.integers())), st.booleans(), st.integers(1, 9)
)
def test_whole_arguments_leave_nothing_held(values, whole_values, size):
    text, buffer = json.dumps(values), ArgumentBuffer(whole_values=whole_values)
    assert "".join(buffer.feed(text[start : start + size]) for start in range(0, len(text), size)) == text


DISTINCT = json.dumps({"properties": {"numbers": {"uniqueItems": True}}})
STRICT = {"exact": True, "schemas": {"f": DISTINCT}}


def checked(text, rules=HERMES, answer="", finish=pb.FINISH_REASON_STOP):
    params, ending = STRICT | {"constrained": bool(answer)}, [EOS] * (finish == pb.FINISH_REASON_STOP)
    return decode([*byte_tokens(text), *ending], rules, finish, params, SchemaChecks(answer, STRICT["schemas"]))[0]


@pytest.mark.parametrize("rules", [HERMES, XML, BARE, PYTHON], ids=["JSON", "tagged", "unmarked", "Python"])
def test_a_strict_call_that_breaks_its_schema_fails_before_it_ends(rules):
    valid, invalid = (Reply(calls=(Call("f", json.dumps({"numbers": one})),)) for one in ([1, 2], [1, 1]))
    assert checked(write_reply(rules, valid), rules) == valid
    with pytest.raises(InvalidRequest, match=r"A call to 'f' breaks .* non-unique .*, at /numbers"):
        checked(write_reply(rules, invalid), rules, finish=pb.FINISH_REASON_LENGTH)


def test_a_strict_call_that_is_written_loosely_counts_only_if_it_is_valid():
    valid, invalid = (cases.function("f", numbers=numbers) for numbers in ("[1, 2]", "[1, 1]"))
    assert checked(valid, XML) == cases.called(("f", '{"numbers": [1, 2]}'))
    assert checked(invalid, XML) == Reply(content=invalid)


def test_under_a_grammar_a_value_may_hold_its_closing_tag():
    value = "<a>\n  <parameter>depth</parameter>\n</a>"
    assert checked(cases.xml("f", s=value), XML) == cases.called(("f", json.dumps({"s": value})))


def test_an_answer_is_checked_only_if_the_model_ended_it():
    assert checked('<think>[1, 1]</think>{"numbers": [1, 2]}', answer=DISTINCT).content == '{"numbers": [1, 2]}'
    assert checked('{"numbers": [1, 1', answer=DISTINCT, finish=pb.FINISH_REASON_LENGTH).content == '{"numbers": [1, 1'
    with pytest.raises(InvalidRequest, match="The answer breaks"):
        checked('{"numbers": [1, 1]}', answer=DISTINCT)


def test_beside_a_schema_a_call_is_told_from_an_answer_that_looks_like_one():
    assert checked(cases.F_CALL, answer=DISTINCT) == cases.called(cases.F)
    assert checked(cases.F_JSON, answer=DISTINCT) == Reply(content=cases.F_JSON)


def test_a_constrained_answer_may_spell_its_own_closing_tag():
    wrapped, answer = reply(content=around("<response>", "</response>")), '{"a": "<response>4</response>"}'
    for text in answer, f"<response>{answer}</response>":
        assert checked(text, wrapped, answer=DISTINCT) == Reply(content=answer)
