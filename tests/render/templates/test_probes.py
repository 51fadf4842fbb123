import pytest

from tercet.runtime.errors import StartupError
from tercet_render.templates import probes
from tests.render.chats import jinja, load


@pytest.mark.parametrize(
    ("source", "tools", "reasoning"),
    [
        ("<|im_start|>{{ role }}", "", ""),
        ("<tool_call>{{ call | tojson }}</tool_call> <think>", "hermes", "qwen3"),
        ("<tool_call><function={{ name }}>", "qwen3_coder", ""),
        ("<tool_call>{{ name }}<arg_key>", "", ""),
        ("""<|start_header_id|>{{ '"parameters": ' }}""", "llama3_json", ""),
        ("<|start_header_id|> Reply with [func_name1(a=1)]", "pythonic", ""),
        ("[TOOL_CALLS] [THINK]", "mistral", "mistral"),
        ("<\uff5cAssistant\uff5c><think>", "", "deepseek_r1"),
        ("<\uff5cAssistant\uff5c>{{ '<think>' if thinking else '</think>' }}", "", "qwen3"),
    ],
)
def test_parsers_are_found_from_the_template(source, tools, reasoning):
    assert (probes.detect_tool_parser(source), probes.detect_reasoning_parser(source)) == (tools, reasoning)


def test_flags_win(marked):
    found, named = jinja(marked), jinja(marked, tool_call_parser="mistral", reasoning_parser="deepseek_r1")
    assert (found.tool_parser, found.reasoning_parser, found.short_call_ids) == ("hermes", "qwen3", False)
    assert (named.tool_parser, named.reasoning_parser, named.short_call_ids) == ("mistral", "deepseek_r1", True)


def test_flags_that_the_model_cannot_meet(chat_folder):
    with pytest.raises(StartupError, match="--tool-call-parser"):
        load(chat_folder, enable_auto_tool_choice=True)
    with pytest.raises(StartupError, match="tekken"):
        load(chat_folder, tokenizer_mode="mistral")
