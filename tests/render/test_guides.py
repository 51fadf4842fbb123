"""What a guide lets a reply be, where a schema, tools and reasoning meet."""

import itertools
import json
import random

import pytest
from llguidance import LLMatcher

from tercet.model import grammar_tokenizer
from tercet.model.vocabulary import Vocabulary
from tercet.replies import named
from tercet.replies.parser import ParserParams, ReplyParser
from tercet.replies.reply import ParsedDelta
from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import REASONING_ENDED, REASONING_POSSIBLE, CallConstraint, Constraint, DescribeResponse
from tercet_render.grammars.guides import GuideBuilder
from tercet_render.tokenizers.hf import HfTokenizer
from tests.render.chats import assistant, call, ids, load, result, user
from tests.shared.replies import cases
from tests.shared.replies.formats import BARE, HARMONY, HERMES, MISTRAL, XML
from tests.support.tokenizers import save_harmony, save_tekken
from tests.support.walks import walk

MARKERS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "[ARGS]"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
]
ANSWER = Constraint(field="text.format", json_schema=json.dumps({"const": {"name": 7}}))
PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}
STRICT = {"name": "f", "json_schema": json.dumps(PARAMETERS), "strict": True}
CALL = f"<tool_call>\n{cases.F_JSON}\n</tool_call>"


@pytest.fixture(scope="module")
def guide(chat_folder, tmp_path_factory):
    from transformers import AutoTokenizer

    hf = AutoTokenizer.from_pretrained(chat_folder)
    hf.add_tokens(MARKERS, special_tokens=True)
    hf.save_pretrained(folder := tmp_path_factory.mktemp("markers"))
    tokenizer, vocabulary = grammar_tokenizer.load(folder, len(hf)), Vocabulary(HfTokenizer(folder).vocabulary(len(hf)))

    def build(described, constraint=None, functions=(STRICT,), **options):
        guides = GuideBuilder(tokenizer, vocabulary, DescribeResponse(reply_format=described))
        calls = CallConstraint(functions=functions, **options)
        grammar = guides.build(constraint or Constraint(), calls, None, REASONING_POSSIBLE).grammar

        def takes(reply):
            matcher = LLMatcher(tokenizer, grammar, log_level=0)
            return matcher.consume_tokens(hf.encode(reply, add_special_tokens=False)) and matcher.is_accepting()

        return takes

    return build


@pytest.mark.parametrize(
    ("described", "before_answer", "calls"),
    [
        (HERMES, "", f"{CALL}\n{CALL}"),
        (XML, "<think>Hm.</think>\n\n", f"<think>So.</think>\n{cases.xml('f', n=1)}"),
        (MISTRAL, "", '[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]f[ARGS]{}'),
        (BARE, "", '{"name": "f", "parameters": {"n": 1}}'),
        (HARMONY, cases.ANALYSIS + cases.FINAL, cases.ANALYSIS + cases.TO_F),
        (HARMONY, cases.FINAL, cases.TO_F),
    ],
    ids=range(6),
)
def test_beside_a_schema_a_reply_is_the_answer_or_valid_calls(guide, described, before_answer, calls):
    takes = guide(described, ANSWER)
    assert (takes(calls), takes(calls.replace("1", "x"))) == (True, False)
    answers = '{"name":7}', '{"name":8}', "Hello", ""
    assert [takes(before_answer + answer) for answer in answers] == [True, False, False, False]


def test_under_auto_text_is_free_and_a_call_that_opens_must_end(guide):
    takes = guide(HERMES, functions=[STRICT, {"name": "g"}])
    free = CALL.replace('"f"', '"g"').replace("1", '"x"')
    assert all(map(takes, ["", "a < b", f"So:\n{CALL}", f"<think>Hm.</think>{CALL}\n{free}\nDone.", free]))
    assert not any(map(takes, [CALL[:-14], "<tool_call>no", CALL.replace("1", '"x"'), CALL.replace('"f"', '"h"')]))


def test_a_forced_call_has_no_text_and_may_have_to_be_alone(guide):
    replies = CALL, f"{CALL}\n{CALL}", f"So {CALL}", "Hello"
    assert list(map(guide(HERMES, required=True), replies)) == [True, True, False, False]
    assert list(map(guide(HERMES, required=True, single=True), replies)) == [True, False, False, False]


def test_a_model_with_the_built_in_format_cannot_go_on_to_invent_the_result(guide):
    assert list(map(guide(named.BUILT_IN), [f"So {CALL}", f"{CALL}\nIt is sunny."])) == [True, False]


def test_a_string_between_tags_may_hold_its_closing_tag(guide):
    assert guide(XML)(cases.xml("f", s="<a>\n  <parameter>depth</parameter>\n</a>", n=1))


def test_a_schema_that_cannot_be_used_is_an_error_only_if_it_is_strict(guide):
    broken = {"name": "f", "json_schema": json.dumps({"properties": {"n": {"type": "whole"}}})}
    assert guide(HERMES, functions=[broken])(CALL)
    with pytest.raises(InvalidRequest, match="in the parameters of 'f'"):
        guide(HERMES, functions=[broken | {"strict": True}])


@pytest.mark.parametrize("save", [save_harmony, save_tekken])
def test_a_call_as_its_own_library_encodes_it_is_allowed_and_read(tmp_path, monkeypatch, save):
    """These formats are written by hand, so no template shows that they are right."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (folder := tmp_path / "model").mkdir()
    save(folder)
    tokenizer, chat_format = load(folder)
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    vocabulary = Vocabulary(tokenizer.vocabulary(size))
    question = [user("Hi")]
    turns = [*question, assistant(None, tool_calls=[call("abcdefghi", '{"n": 1}', "f")]), result("abcdefghi", "A.")]
    written = ids(chat_format, turns)[len(ids(chat_format, question)) :]
    ends = {tokenizer.eos_token_id, *map(vocabulary.markers.get, chat_format.end_markers)}
    written = list(itertools.takewhile(lambda token: token not in ends, written))

    def read(token_ids, **params):
        parser = ReplyParser(ParserParams(vocabulary, chat_format.reply_format, [{"name": "f"}], **params))
        out = ParsedDelta()
        for token in token_ids:
            parser.feed(token, vocabulary.token_text(token), out)
        parser.finish(out)
        return out.whole()

    assert read(written, reasoning=REASONING_POSSIBLE) == cases.called(cases.F)

    grammars = grammar_tokenizer.load(folder, size)
    guides = GuideBuilder(grammars, vocabulary, DescribeResponse(reply_format=chat_format.reply_format))
    only = {"name": "f", "json_schema": json.dumps({"const": {"n": 1}}), "strict": True}
    guide = guides.build(
        Constraint(), CallConstraint(functions=[only], required=True, single=True), None, REASONING_ENDED
    )
    forced = walk(LLMatcher(grammars, guide.grammar), random.Random(0), vocabulary.token_bytes)
    [(name, arguments)] = read(forced, exact=True, schemas={"f": only["json_schema"]}).calls
    assert (name, json.loads(arguments)) == ("f", {"n": 1})
