"""What each format is parsed into, and when."""

import time

import pytest

from tercet_gateway.output.parsers.base import ParsedDelta
from tests.gateway.output import cases
from tests.gateway.output.cases import F_JSON, called
from tests.gateway.output.harness import ORDINARY, TEXT, TOKENS, Result, feed, parse, parser_for, tokenize


@pytest.mark.parametrize(("rules", "text", "expected"), cases.CASES)
def test_a_reply_under_every_single_cut(rules, text, expected):
    for vocabulary in (TOKENS, TEXT):
        for cuts in (range(len(text)), *([at] for at in range(len(text)))):
            assert parse(text, vocabulary, cuts, **rules) == expected


@pytest.mark.parametrize("token_id", [ORDINARY, None])
@pytest.mark.parametrize(
    ("rules", "text"),
    [
        (cases.QWEN, "<think>a</think>b"),
        (cases.HERMES, f"<tool_call>{F_JSON}</tool_call>"),
        (cases.LLAMA, f"<|python_tag|>{F_JSON}"),
        (cases.MAGISTRAL, "[THINK]a[/THINK][TOOL_CALLS]f[ARGS]{}"),
        (cases.PYTHONIC, "<|python_start|>[g()]"),
        (cases.XML, cases.xml("f", n=1)),
        (cases.HARMONY, cases.ANALYSIS + cases.TO_F),
    ],
)
def test_ordinary_tokens_cannot_imitate_a_marker(rules, text, token_id):
    assert feed([(token_id, piece) for _, piece in tokenize(text, TOKENS)], **rules) == Result(content=text)


def test_an_imitation_does_not_end_the_reasoning():
    assert feed([(ORDINARY, "a</think>b")], **cases.R1) == Result("a</think>b")


def test_special_tokens_that_are_not_markup():
    text = "[THINK]a<pad>[/THINK]b<pad><think>"
    assert parse(text, **cases.MAGISTRAL) == Result("a", "b<think>")
    assert parse(text, skip_special_tokens=False, **cases.MAGISTRAL) == Result("a<pad>", "b<pad><think>")


def test_a_marker_after_a_broken_character():
    assert feed([(TOKENS.markers["</think>"], "\ufffd</think>"), (ORDINARY, "b")], **cases.R1) == Result("\ufffd", "b")


@pytest.mark.parametrize(
    ("rules", "text", "so_far"),
    [
        (cases.QWEN, "<think>a\n", Result("a")),
        (cases.QWEN | cases.HERMES, "a <", Result(content="a <")),
        (cases.LLAMA, '{"age": 3', Result(content='{"age": 3')),
        (cases.PYTHONIC, "[see this", Result(content="[see this")),
        (cases.HARMONY, "Hi", Result(content="Hi")),
        (cases.HERMES, '<tool_call>{"name": "f", "arguments": {"s": "a', called(("f", '{"s": "a'))),
        (cases.LLAMA, '{"name": "f", "parameters": {"s": "a', called(("f", '{"s": "a'))),
        (cases.MISTRAL, '[TOOL_CALLS]f[ARGS]{"s": "a', called(("f", '{"s": "a'))),
        (cases.REQUIRED, '[{"name": "f", "parameters": {"s": "a', called(("f", '{"s": "a'))),
        (cases.NAMED, "{", called(("f", "{"))),
        (cases.HARMONY, cases.TO_F[:-1], called(("f", '{"n": 1'))),
        (cases.XML, "<tool_call><function=f><parameter=s>\na", called(("f", '{"s": "a'))),
        (cases.PYTHONIC, "[f(n=1)", called(cases.F)),
    ],
)
def test_nothing_waits_for_the_end(rules, text, so_far):
    assert parse(text, finish=False, **rules) == so_far


@pytest.mark.parametrize(
    ("rules", "text", "expected"),
    [
        (cases.QWEN, "<think>a</think>b", "###."),
        (cases.QWEN, "b<think>", ".."),
        (cases.R1, "a</think>b", "##."),
        (cases.HARMONY, f"{cases.ANALYSIS}{cases.FINAL}Hi", ".####......"),
    ],
)
def test_which_tokens_are_reasoning(rules, text, expected):
    parser, seen = parser_for(**rules), ""
    for token in tokenize(text, TOKENS):
        parser.feed(*token, ParsedDelta())
        seen += "#" if parser.in_reasoning else "."
    assert seen == expected


@pytest.mark.parametrize(
    ("rules", "start", "repeated", "end"),
    [
        (cases.QWEN, "<think>a", "\n", "b"),
        (cases.HERMES, "", "<tool_call>", ""),
        (cases.HERMES, '<tool_call>{"arguments": ', '{"a":', ""),
        (cases.LLAMA, '{"name": "', "\\n", '"}'),
        (cases.PYTHONIC, "[f(n=", "[", "]" * 20_000 + ")]"),
        (cases.PYTHONIC, "[f(n=+", "9", ")]"),
        (cases.XML, "<tool_call><function=f><parameter=o>", "[", "]" * 20_000 + "</parameter>"),
        (cases.HARMONY, "", "<|channel|>a", ""),
    ],
    ids=lambda value: str(value)[:24],
)
def test_deep_and_long_input_takes_little_time(rules, start, repeated, end):
    began = time.process_time()
    result = feed([(ORDINARY, text) for text in (start, *[repeated] * 20_000, end)], TEXT, **rules)
    assert time.process_time() - began < 2
    assert len(str(result)) > 20_000
