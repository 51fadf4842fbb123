import copy

import pytest

from tercet.errors import InvalidRequest, StartupError, Unsupported
from tercet.v1.render_pb2 import TOOL_CHOICE_AUTO, TOOL_CHOICE_NAMED, TOOL_CHOICE_REQUIRED
from tercet_render.formats import template_files
from tests.render.chats import EMBEDS, TOOL_LOOP, TOOLS, assistant, call, ids, jinja, parts, user

PARTS = [{"role": "developer", "content": parts("a", "b")}]


@pytest.fixture(scope="module")
def show(tokenizer):
    trusting = jinja(tokenizer, trust_request_chat_template=True)
    return lambda template, messages=PARTS, **options: tokenizer.hf.decode(
        ids(trusting, messages, template=template, **options)
    )


@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_ids_are_those_of_transformers(marked, add_special_tokens):
    documents = [{"title": "[1]", "text": "Tercet\t\t\tthink"}]
    given, theirs = copy.deepcopy(TOOL_LOOP), copy.deepcopy(TOOL_LOOP)
    theirs[4] = assistant("", tool_calls=[call("1", {"city": "Tromsø"}), call("2", {"city": "Rome"})])
    given[2] = theirs[2] = assistant("<think>Easy.</think> Yes.")
    text = marked.hf.apply_chat_template(
        theirs, TOOLS, documents, add_generation_prompt=True, enable_thinking=False, tokenize=False
    )
    before = copy.deepcopy(given)
    options = {"documents": documents, "reasoning_effort": "none", "add_special_tokens": add_special_tokens}
    assert ids(jinja(marked), given, tools=TOOLS, **options) == marked.hf.encode(
        text, add_special_tokens=add_special_tokens
    )
    assert given == before


@pytest.mark.parametrize("template", [None, "{% for m in messages %}{{ m.content }} END{% endfor %}"])
def test_continuing_is_as_in_transformers(marked, template):
    chat_format = jinja(marked, template)
    for ending in ("It is", "It is ", "END"):
        messages, options = [user("Hi"), assistant(ending)], {"continue_final_message": True}
        theirs = marked.hf.apply_chat_template(messages, chat_template=template, **options)["input_ids"]
        assert ids(chat_format, messages, add_generation_prompt=False, **options) == theirs


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[0].role }} {{ messages[0].content }}", "system a\nb"),
        ("{# developer #}{{ messages[0].role }}", "developer"),
        ("{% for part in messages[0]['content'] %}({{ part.text }}){% endfor %}", "(a)(b)"),
        ("{% generation %}x{% endgeneration %}", "x"),
        ("{{ eos_token }} {{ tools }} {{ documents }} {{ strftime_now('%%') }}", "<|im_end|> None None %"),
    ],
)
def test_what_a_template_sees(show, template, expected):
    assert show(template) == expected


def test_the_content_format_can_be_forced(tokenizer):
    for content_format, expected in ("openai", ".."), ("string", "..."):
        template = "{% for c in messages[0].content %}.{% endfor %}"
        chat_format = jinja(tokenizer, template, chat_template_content_format=content_format)
        assert tokenizer.hf.decode(ids(chat_format, PARTS)) == expected


def test_messages_are_tidied(show):
    calls = [call("1", arguments) for arguments in ('{"a": 1}', "", "{", "[1]", None, '{"a": "\\ud800"}')]
    template = "{{ messages[0].tool_calls | map(attribute='function.arguments') | list }}"
    assert show(template, [assistant(None, tool_calls=calls)]) == "[{'a': 1}, {}, {}, {}, {}, {}]"
    template = (
        "{% set m = messages[0] %}{{ 'tool_calls' in m }} ({{ m.content }}) {{ m.reasoning + m.reasoning_content }}"
    )
    for name in ("reasoning", "reasoning_content"):
        assert show(template, [assistant(None, tool_calls=[], **{name: "r"})]) == "False () rr"


def test_variables(tokenizer, show):
    chat_format = jinja(tokenizer, "{{ a }}{{ b }}", default_chat_template_kwargs={"a": 1, "b": 2})
    assert tokenizer.hf.decode(ids(chat_format, PARTS, variables={"b": 3})) == "13"
    template = "{{ reasoning_effort }} {{ enable_thinking }}"
    assert show(template, reasoning_effort="low") == "low True"
    assert show(template, reasoning_effort="none", variables={"enable_thinking": True}) == "none True"
    for name in ("tokenize", "messages", "tools"):
        with pytest.raises(InvalidRequest, match=name):
            show(template, variables={name: 1})


def test_named_templates_and_excluded_tools(tokenizer, monkeypatch):
    named = {
        "default": template_files.given("plain", "a"),
        "tool_use": template_files.given("{{ tools | length }}", "b"),
    }
    monkeypatch.setattr(tokenizer, "templates", named)
    excluding = jinja(tokenizer, exclude_tools_when_tool_choice_none=True)
    assert ids(jinja(tokenizer), PARTS, tools=TOOLS) == tokenizer.encode("1")
    assert ids(excluding, PARTS, tools=TOOLS) == tokenizer.encode("plain")
    assert ids(excluding, PARTS, tools=TOOLS, tool_choice=TOOL_CHOICE_AUTO) == tokenizer.encode("1")


def test_a_requests_template_needs_trust(tokenizer, show):
    chat_format = jinja(tokenizer)
    for options in ({"template": "x"}, {"variables": {"chat_template": "x"}}):
        with pytest.raises(InvalidRequest, match="--trust-request-chat-template") as caught:
            ids(chat_format, PARTS, **options)
        assert caught.value.param == "chat_template"
    assert show(None, variables={"chat_template": "x"}) == "x"


def test_template_faults(tokenizer, show, monkeypatch):
    with pytest.raises(InvalidRequest, match="roles must alternate"):
        show("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(InvalidRequest, match="chat_template, line 1: "):
        show("{% if %}")
    with pytest.raises(InvalidRequest, match="cannot be continued"):
        show("x", continue_final_message=True)
    with pytest.raises(StartupError, match="--chat-template, line 2: "):
        jinja(tokenizer, "fine\n{% if %}")
    with pytest.raises(StartupError, match="--chat-template"):
        jinja(tokenizer, "absent.jinja")
    monkeypatch.setattr(tokenizer, "templates", {})
    with pytest.raises(Unsupported):
        ids(jinja(tokenizer), PARTS)


def test_a_template_that_ignores_tools_is_told_of_them(tokenizer, show):
    text = show(None, TOOL_LOOP, tools=TOOLS, tool_choice=TOOL_CHOICE_REQUIRED)
    system, *_, calls, results, _ = text.split("<|im_end|>")
    assert "Be brief." in system
    assert "Today's <sky>" in system
    assert '{"name": "weather", "parameters": {"city": "Tromsø"}}' in calls
    assert results == "\n<|im_start|>user\nweather returned:\nSnow\nweather returned:\nSun"

    answering = show(None, TOOL_LOOP, tools=TOOLS)
    assert 'weather with {"city": "Tromsø"} returned:\nSnow' in answering
    assert '"parameters"' not in answering

    assert "Call weather" in show(None, [user("Hi")], tools=TOOLS, tool_choice=TOOL_CHOICE_NAMED, tool_name="weather")
    auto = {"tools": TOOLS, "tool_choice": TOOL_CHOICE_AUTO}
    assert show(None, [user("Hi")], **auto) == show(None, [user("Hi")])
    assert "<tool_call>" in tokenizer.hf.decode(ids(jinja(tokenizer, tool_call_parser="hermes"), [user("Hi")], **auto))


def test_tools_go_to_the_user_where_there_is_no_system_role(show):
    template = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}{{ m.content }}{% endfor %}"
    assert "Today's <sky>" in show(template, [user("Hi")], tools=TOOLS, tool_choice=TOOL_CHOICE_REQUIRED)


@pytest.mark.parametrize(
    "template",
    ["{{ messages[0].content }}", "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"],
)
def test_embeddings_take_their_parts_place(tokenizer, template):
    messages = [user(parts("One", EMBEDS, " two", EMBEDS | {"first_row": 0, "num_rows": 1}))]
    expected = [*tokenizer.encode("One"), -3, -4, -5, *tokenizer.encode(" two"), -1]
    assert ids(jinja(tokenizer, template), messages) == expected
