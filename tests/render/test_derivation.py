"""With no flags, a call comes back as its template writes it. bench/templates.py does the same for published ones."""

import logging
import random
import typing

import pytest

from tercet.replies import named
from tercet.replies.parser import parse_reply
from tercet.replies.reply import Call, Reply
from tercet.replies.writer import write_reply
from tercet.runtime.parser_names import ReasoningParser, ToolParser
from tests.render.call_templates import CALL_TEMPLATES, HERMES, TRAIT_TEMPLATES, template
from tests.render.chats import jinja, load
from tests.support.template_replies import TemplateModel, Turn, random_turn

TURN = Turn([("get_weather", {"city": "Oslo", "days": 3}), ("clock", {})], "Let me see.", "I wonder.")


@pytest.fixture(scope="module", params=[(name, tokens) for name in CALL_TEMPLATES for tokens in (True, False)], ids=str)
def model(request):
    name, tokens = request.param
    return TemplateModel(CALL_TEMPLATES[name], tokens=tokens)


def test_a_call_comes_back_at_every_split(model):
    assert not model.format.reply_format.built_in
    assert list(model.faults(model.write(TURN))) == []


def test_awkward_values_come_back(model):
    written = [model.write(random_turn(random.Random(seed))) for seed in range(8)]
    assert [fault for one in written for fault in model.faults(one, every_split=False)] == []


def test_the_grammar_of_strict_tools_takes_the_templates_calls_and_only_valid_ones(model):
    written = model.write(TURN)
    assert model.allows(written)
    assert model.allows(model.write(Turn(content="It rains.", reasoning="I wonder."))._replace(tools=written.tools))
    for right, wrong in ("3", "many"), ("city", "town"), ("get_weather", "delete_all"):
        text = written.text.replace(right, wrong)
        assert not model.allows(written._replace(text=text)) or (
            "delete_all" in text and text.startswith(("{", "<think>"))
        )
    nested = model.write(Turn([("edit", {"path": "a", "all": True, "rows": [{"id": 1}]})]))
    assert list(model.walk_faults(nested, random.Random(0), 4)) == []


def test_a_template_that_knows_no_tools_gets_the_built_in_format(chat_folder):
    assert load(chat_folder, enable_auto_tool_choice=True)[1].reply_format == named.BUILT_IN


@pytest.mark.parametrize(
    ("told", "reply"),
    [
        (
            "Answer with <|tool_call|> and a JSON list of the tools used.",
            '<|tool_call|>[{"name": "f", "arguments": {}}]',
        ),
        ("Reply with [func_name1(a=1), func_name2()]", "[f()]"),
        (
            'Put {"name": ..., "arguments": ...} between <call> and </call>.',
            '<call>\n{"name": "f", "arguments": {}}\n</call>',
        ),
    ],
)
def test_a_template_that_only_tells_of_its_calls(tokenizer, told, reply):
    source = TRAIT_TEMPLATES["drops calls"].replace("{{ tools | tojson }}", told + "{{ tools | tojson }}")
    assert parse_reply(jinja(tokenizer, source).reply_format, reply, [{"name": "f"}]) == Reply(calls=(Call("f", "{}"),))


@pytest.mark.parametrize(
    ("ending", "opening", "always"),
    [
        ("", "", False),
        ("{# <think> #}", "", False),
        ("{{ messages[0].content.split('</think>')[1] if false }}", "<think>", False),
        ("{{ '<think>' if enable_thinking else '<think></think>' }}", "<think>", False),
        ("{{ '<think>' if add_generation_prompt }}{{ '</think>' if false }}", "<think>", True),
    ],
)
def test_reasoning_that_no_turn_shows(tokenizer, ending, opening, always):
    reasoning = jinja(tokenizer, template(HERMES, reasoning="") + ending).reply_format.reasoning
    assert (reasoning.opening, reasoning.always) == (opening, always)


def test_a_name_that_agrees_keeps_the_templates_spelling_and_one_that_does_not_wins(tokenizer, caplog):
    source = CALL_TEMPLATES["tagged"]
    with caplog.at_level(logging.WARNING):
        agreeing = jinja(tokenizer, source, tool_call_parser="qwen3_xml", reasoning_parser="qwen3")
        assert (agreeing.reply_format, caplog.text) == (jinja(tokenizer, source).reply_format, "")
        other = jinja(tokenizer, source, tool_call_parser="mistral", reasoning_parser="mistral")
    assert (other.reply_format.reasoning.opening, other.short_call_ids) == ("[THINK]", True)
    assert "--tool-call-parser mistral is not the format" in caplog.text


def test_every_format_that_is_written_by_hand_has_a_name_of_vllms_and_reads_itself():
    assert named.TOOL_PARSERS.keys() <= set(typing.get_args(ToolParser))
    assert named.REASONING_PARSERS.keys() <= set(typing.get_args(ReasoningParser))
    calls = Call("f", '{"a": "x y", "n": 1}'), Call("f", '{"a": "z"}')
    tools = [{"name": "f", "parameters": {"properties": {"a": {"type": "string"}, "n": {"type": "integer"}}}}]
    for name, described in named.TOOL_PARSERS.items():
        assert parse_reply(described, write_reply(described, Reply(calls=calls)), tools) == Reply(calls=calls), name
    for name, described in named.REASONING_PARSERS.items():
        assert parse_reply(described, write_reply(described, Reply("Hm.", "Yes."))) == Reply("Hm.", "Yes."), name
