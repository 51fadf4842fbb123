"""What a caller gets of a call that is cut off, or that holds a stop string, in every format."""

import json

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.v1 import worker_pb2 as pb
from tercet_gateway.api.anthropic.writer import tool_input
from tercet_gateway.output.arguments import ArgumentBuffer, is_object
from tercet_gateway.output.blocks import Block
from tercet_gateway.output.choice import ChoiceDecoder, DecodeParams, Delta
from tests.gateway.output import cases
from tests.gateway.output.harness import BYTES, EOS, Result, byte_tokens, merge, parser_for

VALUES = {"n": 125000, "s": 'Oslo, "Norway"}', "o": {"k": [10, 20]}, "b": True}
JSON = json.dumps(VALUES)
CALL = f'{{"name": "f", "arguments": {JSON}}}'
FORMATS = [
    (cases.HERMES, f"<tool_call>\n{CALL}\n</tool_call>"),
    (cases.LLAMA, CALL),
    (cases.MISTRAL, f"[TOOL_CALLS]f[ARGS]{JSON}"),
    (cases.MISTRAL, f"[TOOL_CALLS][{CALL}]"),
    (cases.PYTHONIC, f"[f({', '.join(f'{key}={value!r}' for key, value in VALUES.items())})]"),
    (cases.XML, cases.xml("f", **VALUES | {"o": json.dumps(VALUES["o"])})),
    (cases.HARMONY, f"<|channel|>commentary to=functions.f<|message|>{JSON}"),
    (cases.REQUIRED, f"[{CALL}]"),
    (cases.NAMED, JSON),
]


def decode(token_ids, rules, finish=pb.FINISH_REASON_STOP, **decode_params):
    decoder = ChoiceDecoder(0, DecodeParams(BYTES, frozenset({EOS}), **decode_params), parser_for(BYTES, **rules))
    whole = Delta(0)
    for count, token_id in enumerate(token_ids, 1):
        ending = finish * (count == len(token_ids))
        whole.merge(decoder.decode(pb.SequenceUpdate(token_ids=[token_id], finish_reason=ending)))
        if whole.finish_reason:
            break
    return merge(whole.parsed), whole.stop_reason


@pytest.mark.parametrize("by_stop_token", [False, True])
@pytest.mark.parametrize(("rules", "text"), FORMATS)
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
    assert seen == ({4} if rules is cases.PYTHONIC else {0, 1, 2, 3, 4})


@pytest.mark.parametrize("stop", [", ", "\n", "}", "Oslo", '"name"', "f"])
@pytest.mark.parametrize(("rules", "text"), FORMATS)
def test_stop_strings_do_not_apply_within_a_call(rules, text, stop):
    assert decode([*byte_tokens(text), EOS], rules, stop=(stop,)) == (cases.called(("f", JSON)), None)


@pytest.mark.parametrize(
    ("rules", "text", "stop", "expected"),
    [
        (cases.HERMES, f"So,<tool_call>{CALL}</tool_call> yes, no", ", ", cases.called(("f", JSON), content="So, yes")),
        (cases.HERMES, f"So, now<tool_call>{CALL}</tool_call>", ", ", Result(content="So")),
        (cases.LLAMA, '{"name": "Al", "age": 3}', ", ", Result(content='{"name": "Al"')),
        (cases.HERMES, '<tool_call>{"name", "', ", ", Result(content='<tool_call>{"name"')),
        (cases.QWEN | cases.HERMES, "<think>Hm</think>So", "</think>", Result("Hm")),
    ],
)
def test_stop_strings_apply_to_all_that_is_not_a_call(rules, text, stop, expected):
    assert decode([*byte_tokens(text), EOS], rules, stop=(stop,)) == (expected, stop)


@given(
    st.dictionaries(st.text('a,"\\}'), st.text('a,"\\}') | st.lists(st.integers())), st.booleans(), st.integers(1, 9)
)
def test_whole_arguments_leave_nothing_held(values, whole_values, size):
    text, buffer = json.dumps(values), ArgumentBuffer(whole_values=whole_values)
    assert "".join(buffer.feed(text[start : start + size]) for start in range(0, len(text), size)) == text
