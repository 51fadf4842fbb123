"""Stop strings and detokenizing."""

from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.model.vocabulary import Vocabulary
from tercet.replies.parser import ParserParams, ReplyParser
from tercet.v1 import worker_pb2 as pb
from tercet.v1.render_pb2 import REASONING_POSSIBLE, GetVocabularyResponse, Prompt
from tercet_gateway.output.choice import ChoiceDecoder, DecodeParams, Delta
from tercet_gateway.output.offsets import TextOffsets, prompt_offsets
from tercet_gateway.output.stops import StopMatcher
from tests.shared.replies.formats import HERMES

EOS = 256
BYTES = Vocabulary(
    GetVocabularyResponse(token_bytes=[bytes([b]) for b in range(256)] + [b"</s>"], special_token_ids=[EOS])
)


def every_split(whole):
    for count in range(len(whole)):
        for cuts in combinations(range(1, len(whole)), count):
            yield [whole[start:end] for start, end in pairwise((0, *cuts, len(whole)))]


def by_definition(text, stops, include, unarmed):
    for end in range(unarmed + 1, len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ending, key=len)
            return text[: end if include else end - len(stop)], stop
    return text, None


@given(
    text=st.text("ab🦉", min_size=1, max_size=9),
    stops=st.lists(st.text("ab🦉", min_size=1, max_size=4), min_size=1, max_size=4),
    include=st.booleans(),
    unarmed=st.text("ab", max_size=3),
)
def test_stop_strings_under_every_split(text, stops, include, unarmed):
    expected = by_definition(unarmed + text, stops, include, len(unarmed))
    for pieces in every_split(text):
        matcher, fed = StopMatcher(stops, include_stop=include), unarmed
        shown = matcher.feed(unarmed, armed=False)
        for piece in pieces:
            shown, fed = shown + matcher.feed(piece), fed + piece
            if matcher.matched:
                break
            held = fed.removeprefix(shown)  # nothing waits without need
            assert not held or (not include and any(stop.startswith(held) for stop in stops))
        assert (shown + matcher.flush(), matcher.matched) == expected


def decode(pieces, finish=pb.FINISH_REASON_LENGTH, **rules):
    decoder, whole = ChoiceDecoder(0, DecodeParams(BYTES, frozenset({EOS}), **rules)), Delta(0)
    for count, piece in enumerate(pieces, 1):
        whole.merge(decoder.decode(pb.SequenceUpdate(token_ids=piece, finish_reason=finish * (count == len(pieces)))))
        if whole.finish_reason:
            break
    return whole


def test_characters_arrive_whole_under_every_split():
    for pieces in every_split(list("龘🦉é!".encode())):
        assert decode(pieces).parsed.content == "龘🦉é!"
        stopped = decode(pieces, stop=("🦉",))
        assert (stopped.parsed.content, stopped.stop_reason, len(stopped.token_ids)) == ("龘", "🦉", 7)


@given(st.binary(min_size=1, max_size=8))
def test_broken_utf8_reads_as_it_would_all_at_once(data):
    assert decode([[byte] for byte in data]).parsed.content == data.decode(errors="replace")


@given(st.lists(st.lists(st.integers(0, EOS), min_size=1, max_size=3), min_size=1, max_size=6), st.booleans())
def test_plain_text_decodes_as_it_does_with_a_stop_string_that_never_comes(pieces, skip):
    rules = {"skip_special_tokens": skip, "include_stop": True}
    assert decode(pieces, **rules) == decode(pieces, stop=("never" * 9,), **rules)


@pytest.mark.parametrize(
    ("last", "rules", "text", "stop_reason"),
    [
        (EOS, {}, "hi", None),
        (EOS, {"skip_special_tokens": False}, "hi", None),
        (EOS, {"skip_special_tokens": False, "include_stop": True}, "hi</s>", None),
        (ord("!"), {}, "hi", ord("!")),
        (ord("!"), {"include_stop": True}, "hi!", ord("!")),
        (EOS, {"stop": ("is",)}, "hi", None),
    ],
)
def test_a_stop_token_is_counted_and_not_shown(last, rules, text, stop_reason):
    whole = decode([list(b"hi"), [last]], pb.FINISH_REASON_STOP, **rules)
    assert (whole.parsed.content, whole.finish_reason, whole.stop_reason) == (text, "stop", stop_reason)
    assert whole.token_ids == [*b"hi", last]


def test_a_stop_string_waits_for_min_tokens():
    assert decode([list(b"a.b.c.d")], stop=(".",), min_tokens=2).parsed.content == "a.b"


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("stop", "reasoning", "content"),
    [
        ((), "ab", "c</think>d"),
        ((">x", "b<x"), "ab", "c</think>d"),
        (("/think>d",), "ab", "c<"),
        (("b",), "ab", "c</think>d"),
    ],
)
def test_stop_strings_see_the_answer_alone(special, stop, reasoning, content):
    table = GetVocabularyResponse(token_bytes=[*BYTES.token_bytes, b"<think>", b"</think>"], added_token_ids=[257, 258])
    table.special_token_ids.extend([257, 258] * special)
    vocabulary, tokens = Vocabulary(table), [257, *b"ab", 258, *b"c</think>d"]  # the second only spells the marker
    parser = ReplyParser(ParserParams(vocabulary, HERMES, reasoning=REASONING_POSSIBLE))
    decoder = ChoiceDecoder(0, DecodeParams(vocabulary, stop=stop), parser)
    delta = decoder.decode(pb.SequenceUpdate(token_ids=tokens, finish_reason=pb.FINISH_REASON_LENGTH))
    assert (delta.parsed.reasoning, delta.parsed.content) == (reasoning, content)


@given(st.lists(st.integers(0, EOS) | st.sampled_from("🦉é".encode()), min_size=1, max_size=8))
def test_offsets_index_the_decoded_text(token_ids):
    text, offsets = decode([token_ids]).parsed.content, TextOffsets(BYTES, {EOS}).of([*token_ids, ord("!")])
    assert offsets[-1] == len(text)
    assert all(text[at] == chr(one) for one, at in zip(token_ids, offsets, strict=False) if one < 128)


@pytest.mark.parametrize(
    ("token_ids", "spans", "text", "expected"),
    [
        ([EOS, *" é!".encode(), EOS], [], "é!", [0, 0, 0, 0, 1, 2]),
        ([EOS, *"é!".encode()], [0, 0, 0, 2, 0, 2, 2, 3], "e\u0301!", [0, 0, 0, 2]),
    ],
    ids=["a frame and a space", "normalized"],
)
def test_offsets_of_a_prompt_whose_tokens_spell_another_text(token_ids, spans, text, expected):
    assert prompt_offsets(Prompt(token_ids=token_ids, offsets=spans), text, BYTES) == expected
