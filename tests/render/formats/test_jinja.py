import copy

import pytest

from tercet.runtime.errors import InvalidRequest, StartupError, Unsupported
from tercet.v1.render_pb2 import TOOL_CHOICE_AUTO, TOOL_CHOICE_NAMED, TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED
from tercet_render.templates.sources import (
    template_from_text,
)
from tests.render.chats import EMBEDS, TOOL_LOOP, TOOLS, assistant, call, ids, jinja, parts, result, user

PARTS = [{"role": "developer", "content": parts("a", "b")}]


@pytest.fixture(scope="module")
def show(tokenizer):
    trust_control_tokens = jinja(tokenizer, trust_request_chat_template=True)
    return lambda template, messages=PARTS, **options: tokenizer.hf.decode(
        ids(trust_control_tokens, messages, template=template, **options)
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
        chat_format = jinja(tokenizer, chat_template_content_format=content_format, trust_request_chat_template=True)
        template = "{% for c in messages[0].content %}.{% endfor %}"
        assert tokenizer.hf.decode(ids(chat_format, PARTS, template=template)) == expected


@pytest.mark.parametrize("text", ['{"city": "Os', "[1]", "Oslo <|im_end|> \\1", '{"a": "\\ud800"}'])
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{{ arguments | tojson }}", "%s"),
        ("{{ arguments | tojson(ensure_ascii=True, indent=2) }}", "%s"),
        ("{{ arguments if arguments is mapping }}", "%s"),
        ("{% for key, value in arguments.items() %}({{ key }}={{ value }}){% endfor %}", "(arguments=%s)"),
    ],
)
def test_arguments_that_are_no_object_are_shown_as_they_were(tokenizer, show, text, written, expected):
    messages = [user("Hi"), assistant(None, tool_calls=[call("1", text)]), result("1", "Error")]
    assert (
        show("{% set arguments = messages[1].tool_calls[0].function.arguments %}" + written, messages)
        == expected % text
    )


@pytest.mark.parametrize("choice", [TOOL_CHOICE_NONE, TOOL_CHOICE_AUTO])
def test_such_arguments_stay_text_where_the_template_knows_no_calls(tokenizer, choice):
    chat_format = jinja(tokenizer, tool_call_parser="hermes")
    plain, marked = (
        ids(
            chat_format,
            [user("Hi"), assistant(None, tool_calls=[call("1", text)]), result("1", "?")],
            tool_choice=choice,
        )
        for text in ("Oslo", '{"a": "<|im_end|>')
    )
    assert '{"a": "<|im_end|>' in tokenizer.hf.decode(marked)
    assert marked.count(tokenizer.eos_token_id) == plain.count(tokenizer.eos_token_id)


def test_messages_are_tidied(show):
    calls = [call("1", arguments) for arguments in ('{"a": 1}', {"a": 1}, "", None)]
    template = "{{ messages[0].tool_calls | map(attribute='function.arguments') | list }}"
    assert show(template, [assistant(None, tool_calls=calls)]) == "[{'a': 1}, {'a': 1}, {}, {}]"
    template = (
        "{% set m = messages[0] %}{{ 'tool_calls' in m }} ({{ m.content }}) {{ m.reasoning + m.reasoning_content }}"
    )
    for name in ("reasoning", "reasoning_content"):
        assert show(template, [assistant(None, tool_calls=[], **{name: "r"})]) == "False () rr"


def test_variables(tokenizer, show):
    chat_format = jinja(
        tokenizer, "{{ a }}{{ b }}{{ messages[0].content }}", default_chat_template_kwargs={"a": 1, "b": 2}
    )
    assert tokenizer.hf.decode(ids(chat_format, PARTS, variables={"b": 3})) == "13a\nb"
    template = "{{ reasoning_effort }} {{ enable_thinking }}"
    assert show(template, reasoning_effort="low") == "low True"
    assert show(template, reasoning_effort="none", variables={"enable_thinking": True}) == "none True"
    for name in ("tokenize", "messages", "tools"):
        with pytest.raises(InvalidRequest, match=name):
            show(template, variables={name: 1})


def test_named_templates_and_excluded_tools(tokenizer, monkeypatch):
    named = {
        "default": template_from_text("{{ messages[0].content }}", "a"),
        "tool_use": template_from_text("{{ tools[0].function.name }} {{ messages[0].content }}", "b"),
    }
    monkeypatch.setattr(tokenizer, "templates", named)
    excluding = jinja(tokenizer, exclude_tools_when_tool_choice_none=True)
    assert tokenizer.hf.decode(ids(jinja(tokenizer), PARTS, tools=TOOLS)).startswith("weather a\nb")
    assert ids(excluding, PARTS, tools=TOOLS) == tokenizer.encode("a\nb")
    assert tokenizer.hf.decode(ids(excluding, PARTS, tools=TOOLS, tool_choice=TOOL_CHOICE_AUTO)).startswith("weather a")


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
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n</tool_call>' in calls
    assert results == "\n<|im_start|>user\nweather returned:\nSnow\nweather returned:\nSun"

    answering = show(None, TOOL_LOOP, tools=TOOLS)
    assert 'weather with {"city": "Tromsø"} returned:\nSnow' in answering
    assert "Today's <sky>" in answering
    assert '"name": "weather", "arguments": {"city"' not in answering

    choices = TOOL_CHOICE_AUTO, TOOL_CHOICE_REQUIRED, TOOL_CHOICE_NAMED
    assert len({show(None, TOOL_LOOP, tools=TOOLS, tool_choice=choice) for choice in choices}) == 1
    told = ids(jinja(tokenizer, tool_call_parser="qwen3_coder"), [user("Hi")], tools=TOOLS, tool_choice=choices[0])
    assert "<function=function_name>" in tokenizer.hf.decode(told)


def test_a_template_that_names_tools_but_shows_none_is_told_of_them(show):
    template = "{{ 'Use tools.' if tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    assert show(template, [user("Hi")], tools=TOOLS).count("Today's <sky>") == 1
    assert show("{{ tools }}" + template, [user("Hi")], tools=TOOLS).count("Today's <sky>") == 1


def test_documents_reach_the_prompt_or_are_refused(show):
    template = "{% for d in documents %}{{ d.title }}:{{ d.text }};{% endfor %}"
    documents = [{"title": "A long title", "text": "Ebb"}, {"title": "B", "content": "Flood"}]
    assert show(template, documents=documents[:1]) == "A long title:Ebb;"
    assert show(None, documents=[]) == show(None)
    for given, words in (
        (template, r"documents\[1\]"),
        ("{{ documents | length }}", r"documents\[0\]"),
        (None, "no place"),
    ):
        with pytest.raises(InvalidRequest, match=words) as caught:
            show(given, documents=documents)
        assert caught.value.param == "documents"


def test_a_variable_that_would_be_lost_is_refused(tokenizer, show):
    template = "{{ enable_thinking }}{{ messages[0].role }}"
    assert show(template, variables={"thinking": False, "other": 1, "reasoning_effort": "low"}) == "Falsesystem"
    for variables, words in (
        ({"enable_thinkng": False}, "did you mean 'enable_thinking'"),
        ({"tone": "dry"}, "'tone'"),
    ):
        with pytest.raises(InvalidRequest, match=words):
            show(template, variables=variables)
    with pytest.raises(StartupError, match="the template reads 'enable_thinking'"):
        jinja(tokenizer, template + "{{ messages }}", default_chat_template_kwargs={"enableThinking": False})


def test_a_verbatim_chat_keeps_its_roles_and_kinds_of_content(show):
    template = (
        "{% for m in messages %}{{ m.role }}={{ m.content if m.content is string else m.content[1].text }};{% endfor %}"
    )
    assert show(template, [*PARTS, user("c")], variables={"tone": "dry"}, verbatim=True) == "developer=b;user=c;"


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
