"""What holds of every parser, however its markup is damaged."""

import json
import re
from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.output import cases
from tests.gateway.output.harness import TEXT, TOKENS, parse

ATOM = re.compile(r"</?[\w|]+[>=]|\[/?[A-Z_]+\]|\w+|.", re.DOTALL)
ATOMS = sorted({atom for _, text, _ in cases.CASES for atom in ATOM.findall(text)})
# No format has this in its markup, so each one that goes in must come out.
TRACER = "🦋"
vocabularies = st.sampled_from([TOKENS, TEXT])


@st.composite
def damaged(draw):
    rules, text, _ = draw(st.sampled_from(cases.CASES))
    atoms = ATOM.findall(text)
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(atoms)))
        atoms[at : at + draw(st.integers(0, 2))] = draw(st.lists(st.sampled_from(atoms + ATOMS), max_size=2))
    text = "".join(atoms)
    return rules, text[: draw(st.none() | st.integers(0, len(text)))]


@given(damaged(), vocabularies, st.lists(st.sets(st.integers(0, 200)), max_size=3))
def test_every_split_gives_the_same_result(case, vocabulary, random_cuts):
    rules, text = case
    whole = parse(text, vocabulary, **rules)
    for cuts in (range(len(text)), *random_cuts, *([at] for at in range(len(text)))):
        assert parse(text, vocabulary, cuts, **rules) == whole


@settings(max_examples=100)
@given(damaged(), st.data())
def test_all_splits_of_a_short_stretch(case, data):
    rules, text = case
    whole, start = parse(text, TEXT, **rules), data.draw(st.integers(0, max(len(text) - 7, 0)))
    for count in range(8):
        for cuts in combinations(range(start, start + 7), count):
            assert parse(text, TEXT, cuts, **rules) == whole


@settings(max_examples=600)
@given(damaged())
def test_markers_as_tokens_and_as_text_agree(case):
    rules, text = case
    assert parse(text, TOKENS, skip_special_tokens=False, **rules) == parse(text, TEXT, **rules)


@given(damaged(), vocabularies)
def test_no_text_is_lost(case, vocabulary):
    rules, text = case
    for at in range(len(text) + 1):
        traced = text[:at] + TRACER + text[at:]
        result = parse(traced, vocabulary, skip_special_tokens=False, **rules)
        if not re.search(r'"(id|type)"\s*:\s*"[^"]*$', text[:at]):
            assert str(result).count(TRACER) == 1


def test_a_cut_off_reply_without_calls_or_reasoning_is_all_content():
    for rules, text, _ in cases.CASES:
        if "reasoning" not in rules:
            for end in range(len(text)):
                result = parse(text[:end], TEXT, **rules)
                assert result.calls or result.content == text[:end]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150)
@given(values)
def test_any_value_survives_every_format(value):
    arguments = json.dumps({"any": value})
    for rules, text in [
        (cases.HERMES, f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'),
        (cases.MISTRAL, f"[TOOL_CALLS]f{arguments}"),
        (cases.PYTHONIC, f"[f(any={value!r})]"),
        (cases.XML, cases.xml("f", any=json.dumps(value))),
    ]:
        ((name, parsed),) = parse(text, TEXT, **rules).calls
        assert (name, json.loads(parsed)) == ("f", {"any": value})
