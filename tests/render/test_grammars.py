"""A guide that takes either an answer of the schema, or tool calls in the model's own markup."""

import json
import re

import pytest
from llguidance import LLMatcher

from tercet.model import grammar_tokenizer
from tercet.model.vocabulary import Vocabulary
from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import REASONING_POSSIBLE, Constraint, DescribeResponse, GetVocabularyResponse
from tercet_render.grammars import GuideBuilder

MARKERS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
]
CONSTRAINT = Constraint(field="text.format", json_schema=json.dumps({"const": {"name": 7}}), or_calls=True)
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
TO_F = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}"


@pytest.fixture(scope="module")
def tokens(chat_folder, tmp_path_factory):
    from transformers import AutoTokenizer

    hf = AutoTokenizer.from_pretrained(chat_folder)
    hf.add_tokens(MARKERS, special_tokens=True)
    hf.save_pretrained(folder := tmp_path_factory.mktemp("markers"))
    spellings = [hf.convert_ids_to_tokens(number).encode() for number in range(len(hf))]
    table = GetVocabularyResponse(token_bytes=spellings, added_token_ids=hf.convert_tokens_to_ids(MARKERS))
    return hf, grammar_tokenizer.load(folder, len(hf)), Vocabulary(table)


@pytest.mark.parametrize(
    ("tool_parser", "reasoning_parser", "before_answer", "calls"),
    [
        ("hermes", "", "", f"{CALL}\n{CALL}"),
        ("qwen3_xml", "qwen3", "<think>Hm.</think>\n\n", "<think>So.</think>\n<tool_call><function=f></function>"),
        ("mistral", "", "", "[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{}[TOOL_CALLS]g[ARGS]{}"),
        ("openai", "openai_gptoss", f"{ANALYSIS}<|channel|>final<|message|>", ANALYSIS + TO_F),
        ("openai", "openai_gptoss", "<|channel|>final<|message|>", TO_F),
    ],
)
def test_it_takes_those_and_nothing_else(tokens, tool_parser, reasoning_parser, before_answer, calls):
    hf, tokenizer, vocabulary = tokens
    guides = GuideBuilder(
        tokenizer, vocabulary, DescribeResponse(tool_parser=tool_parser, reasoning_parser=reasoning_parser)
    )
    grammar = guides.build(CONSTRAINT, None, REASONING_POSSIBLE).grammar

    def takes(reply):
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        return matcher.consume_tokens(hf.encode(reply, add_special_tokens=False)) and matcher.is_accepting()

    assert takes(calls)
    answers = '{"name":7}', '{"name":8}', "Hello", ""
    assert [takes(before_answer + answer) for answer in answers] == [True, False, False, False]


def test_calls_that_look_like_json_are_refused(tokens):
    guides = GuideBuilder(*tokens[1:], DescribeResponse(tool_parser="llama3_json"))
    with pytest.raises(InvalidRequest, match=re.escape("text.format cannot be used") + ".*tool_choice"):
        guides.build(CONSTRAINT, None, REASONING_POSSIBLE)
