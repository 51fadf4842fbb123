"""A reply's blocks are the same however its tokens are grouped into updates."""

import itertools

import pytest

from tercet.v1 import worker_pb2 as pb
from tercet_gateway.output.blocks import BlockDelta, Blocks, BlockStart, BlockStop
from tercet_gateway.output.choice import DecodeParams, StepwiseDecoder
from tests.shared.replies.cases import ANALYSIS, CASES, F_JSON, FINAL, G_JSON
from tests.shared.replies.formats import HARMONY, HERMES
from tests.shared.replies.harness import EOS, TOKENS, byte_tokens, parser_for


def read(text, rules, at_once, *, is_cut=False, params=None, **decode_params):
    token_ids, finish = byte_tokens(text), pb.FINISH_REASON_LENGTH if is_cut else pb.FINISH_REASON_STOP
    token_ids += [] if is_cut else [EOS]
    decoder = StepwiseDecoder(
        0, decode_params := DecodeParams(TOKENS, frozenset({EOS}), **decode_params), parser_for(rules, **params or {})
    )
    blocks, changes = Blocks(decode_params), []
    for start in range(0, len(token_ids), at_once):
        ids = token_ids[start : start + at_once]
        update = pb.SequenceUpdate(token_ids=ids, logprobs=[pb.TokenLogprobs(token_ids=[one]) for one in ids])
        update.finish_reason = finish if start + at_once >= len(token_ids) else 0
        changes += blocks.add(decoder.decode(update))
        if blocks.finish_reason:
            break
    told = [(type(change), change.block.index) for change in changes]
    assert told == [
        (kind, block.index)
        for block in blocks.all
        for kind in (BlockStart, *[BlockDelta] * len(block.pieces), BlockStop)
    ]
    return blocks, changes


def blocks_of(*arguments, **decode_params):
    """Each block's kind, name and text, and the tokens whose logprobs it has."""
    blocks, changes = read(*arguments, **decode_params)
    grown = [change for change in changes if isinstance(change, BlockDelta)]
    return [
        (
            block.kind,
            block.name,
            block.text,
            [one.token_ids[0] for g in grown if g.block is block for one in g.logprobs],
        )
        for block in blocks.all
    ]


@pytest.mark.parametrize(
    ("rules", "params", "text", "expected"), [case for case in CASES if case[2]], ids=itertools.count()
)
def test_blocks_hold_what_was_parsed_however_the_tokens_arrive(rules, params, text, expected):
    blocks, *others = (blocks_of(text, rules, at_once, params=params) for at_once in (1, 7, len(text)))
    assert others == [blocks, blocks]
    joined = ["".join(own for kind, _, own, _ in blocks if kind == wanted) for wanted in ("reasoning", "text")]
    assert (*joined, tuple((name, own) for kind, name, own, _ in blocks if kind == "call")) == expected


@pytest.mark.parametrize(
    ("rules", "text", "expected"),
    [
        (
            HERMES,
            f"<think>Hm</think>So<tool_call>{F_JSON}</tool_call>and<tool_call>{G_JSON}</tool_call>",
            [("reasoning", "Hm"), ("text", "So"), ("call", '{"n": 1}'), ("text", "and"), ("call", "{}")],
        ),
        (
            HARMONY,
            f"<|channel|>commentary<|message|>First<|end|><|start|>assistant{ANALYSIS}{FINAL}Last",
            [("text", "First"), ("reasoning", "Hm."), ("text", "Last")],
        ),
    ],
)
def test_blocks_keep_the_models_order(rules, text, expected):
    assert [(kind, own) for kind, _, own, _ in blocks_of(text, rules, len(text))] == expected


@pytest.mark.parametrize("at_once", [1, 100])
@pytest.mark.parametrize(
    ("rules", "reply", "stop", "text"),
    [
        (HERMES, "<think>Hm</think>né! more", " m", "né!"),
        (HERMES, "<think>Hm</think>\n\naab", "ab", "a"),
        (HARMONY, f"{ANALYSIS}{FINAL}a<", "none", "a<"),
        (HARMONY, f"{ANALYSIS}{FINAL}<a", "none", "<a"),
        (HERMES, f"<tool_call>{F_JSON}</tool_call>ok", "none", "ok"),
        (HERMES, "Yes\n", "\n\n", "Yes\n"),
    ],
)
def test_a_text_has_the_logprobs_of_its_own_tokens(rules, reply, stop, text, at_once):
    assert blocks_of(reply, rules, at_once, stop=(stop,))[-1] == ("text", "", text, list(text.encode()))


@pytest.mark.parametrize(
    ("reply", "options", "states"),
    [
        (f"<tool_call>{F_JSON}", {"stop": ("1",)}, ["whole"]),
        ('<tool_call>{"name": "f", "arguments": {"n": 7 8}}', {}, ["malformed"]),
        (f"<tool_call>{F_JSON[:-2]}", {}, ["cut"]),
        (f"<tool_call>{F_JSON}</tool_call><tool_call>{F_JSON[:-2]}", {"parallel_calls": False}, ["whole"]),
        (f"<tool_call>{F_JSON}</tool_call>And", {}, ["whole", "cut"]),
    ],
)
def test_a_call_is_whole_once_its_arguments_close(reply, options, states):
    assert [block.state for block in read(reply, HERMES, 1, is_cut=True, **options)[0].all] == states
