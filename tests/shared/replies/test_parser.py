"""What replies are parsed into, and when."""

import sys

import pytest

from tercet.replies.reply import ParsedDelta, Reply
from tests.shared.replies import cases
from tests.shared.replies.cases import ANALYSIS, F_CALL, F_JSON, FINAL, OPEN, TO_F, called
from tests.shared.replies.formats import BARE, BARE_KEYS, HARMONY, HERMES, MISTRAL, NESTED, PYTHON, XML
from tests.shared.replies.harness import ORDINARY, TEXT, TOKENS, feed, parse, parser_for, tokenize


@pytest.mark.parametrize(("described", "params", "text", "expected"), cases.CASES, ids=range(len(cases.CASES)))
def test_a_reply_whole_and_by_the_character(described, params, text, expected):
    for vocabulary in (TOKENS, TEXT):
        for cuts in ((), range(len(text))):
            assert parse(described, text, vocabulary, cuts, **params) == expected


@pytest.mark.parametrize("token_id", [ORDINARY, None])
@pytest.mark.parametrize(
    ("described", "text"),
    [
        (HERMES, "<think>a</think>b"),
        (HERMES, F_CALL),
        (BARE, f"<|python_tag|>{F_JSON}"),
        (MISTRAL, "[THINK]a[/THINK][TOOL_CALLS]f[ARGS]{}"),
        (PYTHON, "<|python_start|>[g()]"),
        (HARMONY, ANALYSIS + TO_F),
    ],
)
def test_ordinary_tokens_cannot_imitate_a_marker(described, text, token_id):
    assert feed(described, [(token_id, piece) for _, piece in tokenize(text)]) == Reply(content=text)


def test_an_imitation_does_not_end_the_reasoning():
    assert feed(HERMES, [(ORDINARY, "a</think>b")], **OPEN) == Reply("a</think>b")


def test_special_tokens_that_are_not_markup():
    text = "[THINK]a<pad>[/THINK]b<pad><think>"
    assert parse(MISTRAL, text) == Reply("a", "b<think>")
    assert parse(MISTRAL, text, skip_special_tokens=False) == Reply("a<pad>", "b<pad><think>")


def test_a_marker_after_a_broken_character():
    tokens = [(TOKENS.markers["</think>"], "\ufffd</think>"), (ORDINARY, "b")]
    assert feed(HERMES, tokens, **OPEN) == Reply("\ufffd", "b")


@pytest.mark.parametrize(
    ("described", "text", "so_far"),
    [
        (HERMES, "<think>a\n", Reply("a")),
        (HERMES, f"<think>{F_CALL} a", Reply(f"{F_CALL} a")),
        (HERMES, "a <", Reply(content="a <")),
        (HERMES, "```sh\nls", Reply(content="```sh\nls")),
        (BARE, '{"age": 3', Reply(content='{"age": 3')),
        (PYTHON, "[see this", Reply(content="[see this")),
        (MISTRAL, "Hi", Reply(content="Hi")),
        (HARMONY, "Hi", Reply(content="Hi")),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"s": "a', called(("f", '{"s": "a'))),
        (BARE, '{"name": "f", "parameters": {"s": "a', called(("f", '{"s": "a'))),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"s": "a', called(("f", '{"s": "a'))),
        (HARMONY, TO_F, called(cases.F)),
        (XML, "<tool_call><function=f><parameter=s>\na</parameter>b", called(("f", '{"s": "a</parameter>b'))),
        (XML, cases.xml("f", n=1), called(cases.F)),
        (BARE_KEYS, '<|tool_call>call:f{s:<|"|>a', called(("f", '{"s": "a'))),
        (PYTHON, "<|python_start|>[f(s='a", called(("f", '{"s": "a'))),
        (PYTHON, "[f(n=1)", called(cases.F)),
    ],
)
def test_nothing_waits_for_the_end(described, text, so_far):
    assert parse(described, text, finish=False) == so_far


@pytest.mark.parametrize(
    ("described", "params", "text", "expected"),
    [
        (HERMES, {}, "<think>a</think>b", "###."),
        (HERMES, {}, "b<think>", ".."),
        (HERMES, OPEN, "a</think>b", "##."),
        (HARMONY, {}, f"{ANALYSIS}{FINAL}Hi", "..###......"),
    ],
)
def test_which_tokens_are_reasoning(described, params, text, expected):
    parser, seen = parser_for(described, **params), ""
    for token in tokenize(text):
        parser.feed(*token, ParsedDelta())
        seen += "#" if parser.in_reasoning else "."
    assert seen == expected


def count_steps(described, pieces):
    """How many times a function is entered or resumed, which unlike a time is the same on every run."""
    count = 0

    def counting(*_):
        nonlocal count
        count += 1

    sys.setprofile(counting)
    try:
        feed(described, [(ORDINARY, text) for text in pieces], TEXT)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    ("described", "start", "repeated", "closing"),
    [
        (HERMES, "<think>a", "\n", ""),
        (HERMES, "<think>", '<tool_call>{"name": "g"} a', ""),
        (HERMES, "", "<tool_call>", ""),
        (HERMES, '<tool_call>{"arguments": ', '{"a":', "}"),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"s": "', '" a', ""),
        (PYTHON, "[f(n=", "(", ")"),
        (XML, "<tool_call><function=f><parameter=o>", "[", "]"),
        (XML, "", "<tool_call><function=f><parameter=s><parameter=a></parameter></function></tool_call>", ""),
        (NESTED, ']<]ns[>[<invoke name="f">', "]<]ns[>[<a>", "]<]ns[>[</a>"),
        (HARMONY, "", "<|channel|>commentary to=f ", ""),
    ],
    ids=range(10),
)
def test_work_grows_linearly_with_deep_and_long_input(described, start, repeated, closing):
    short, long = (count_steps(described, [start, *[repeated] * size, *[closing] * size]) for size in (150, 600))
    assert long < 5 * short
    feed(described, [(ORDINARY, start + repeated * 1100 + closing * 1100)], TEXT)  # deeper than Python can recurse
