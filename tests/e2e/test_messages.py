"""Anthropic's Messages API on the real model, through the official client, with chat as the reference."""

import itertools
import signal

import anthropic
import pydantic
import pytest

from tercet_gateway.api.anthropic import signatures
from tests.support.clients import IMPASSE, anthropic_client, named_events, without
from tests.support.models import CHAT_MODEL, prose
from tests.support.processes import QUICK, as_messages
from tests.support.tools import ALARM, QUESTION, WEATHER

PATH = "/v1/messages"
TOOLS = [
    {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
    for function in (ALARM["function"], WEATHER["function"])
]
NO_THINKING = {"type": "disabled"}


@pytest.fixture(scope="module")
def messages(parsing):
    return anthropic_client(parsing).messages


def asking(conversation, max_tokens=80, extra_body=None, **options):
    fields = {"model": CHAT_MODEL, "messages": as_messages(conversation), "max_tokens": max_tokens}
    return fields | options | {"extra_body": {"temperature": 0} | (extra_body or {})}


def both_ways(messages, *arguments, **options):
    """The plain message, and the names of the events from which the client builds the same."""
    plain = messages.create(**asking(*arguments, **options))
    with messages.stream(**asking(*arguments, **options)) as stream:
        raw = [event for event in stream if event.type.startswith(("message_", "content_block_"))]
        built = stream.get_final_message()
    varying = "id", "input_tokens", "cache_read_input_tokens"
    assert without(built.to_dict(exclude_none=True), *varying) == without(plain.to_dict(exclude_none=True), *varying)
    assert prompt_tokens(built) == prompt_tokens(plain)
    names = (event.delta.type if event.type == "content_block_delta" else event.type for event in raw)
    return plain, [name for name, _ in itertools.groupby(names)]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def block(*deltas):
    return ["content_block_start", *deltas, "content_block_stop"]


def test_a_message_is_the_chat_reply(parsing, messages):
    sampling = {"temperature": 0.8, "top_k": 5, "seed": 5}
    message, names = both_ways(messages, QUESTION, system="Be brief.", extra_body=sampling)
    chat = parsing.chat([{"role": "system", "content": "Be brief."}, *as_messages(QUESTION)], max_tokens=80, **sampling)
    assert [(one.type, one.text) for one in message.content] == [("text", chat["choices"][0]["message"]["content"])]
    assert [prompt_tokens(message), message.usage.output_tokens] == list(chat["usage"].values())[:2]
    assert (message.stop_reason, message.role, message.id[:4]) == ("end_turn", "assistant", "msg_")
    assert message._request_id
    assert names == ["message_start", *block("text_delta"), "message_delta", "message_stop"]


def test_stop_reasons_and_prefill(messages):
    whole = messages.create(**asking(QUESTION)).content[0].text
    cut, _ = both_ways(messages, QUESTION, max_tokens=3)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 3)
    rest = messages.create(**asking([*as_messages(QUESTION), {"role": "assistant", "content": cut.content}]))
    assert cut.content[0].text + rest.content[0].text == whole
    stopped, _ = both_ways(messages, QUESTION, stop_sequences=[*"#$%&@", "Paris"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")
    assert stopped.content[0].text == whole.partition("Paris")[0]


def test_a_tool_loop(messages):
    message, names = both_ways(messages, "Wake me.", tools=TOOLS)
    assert [(call.name, call.input) for call in message.content] == [
        ("set_alarm", {"hour": 7}),
        ("get_weather", {"city": "Oslo"}),
    ]
    assert (message.stop_reason, names[1:-2]) == ("tool_use", block("input_json_delta") * 2)

    result = {"type": "tool_result", "tool_use_id": message.content[1].id, "content": "Say: it is 23 degrees."}
    turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert "23" in messages.create(**asking([*as_messages("Wake me."), *turns], tools=TOOLS)).content[0].text


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, ["set_alarm"]),
        ({"type": "any", "disable_parallel_tool_use": True}, ["set_alarm"]),
        ({"type": "tool", "name": "get_weather"}, ["get_weather"]),
    ],
)
def test_tool_choice(messages, choice, names):
    message = messages.create(**asking("Wake me.", tools=TOOLS, tool_choice=choice, thinking=NO_THINKING))
    assert ([call.name for call in message.content], message.stop_reason) == (names, "tool_use")


@pytest.mark.parametrize("value", ["long " * 40, int("125" * 5), [1] * 40])
def test_a_call_that_is_cut_off_keeps_what_is_whole(messages, value):
    schema = {"properties": {"hour": {"const": 7}, "rest": {"const": value}}, "required": ["hour", "rest"]}
    options = {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "tool", "name": "f"}}
    message, _ = both_ways(messages, "Go.", max_tokens=34, thinking=NO_THINKING, **options)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"hour": 7})


def test_thinking(parsing, messages):
    question, answers = "Is water wet?", {"guided_choice": ["yes", "no"]}
    thinking = {"type": "enabled", "budget_tokens": 6}
    message, names = both_ways(messages, question, thinking=thinking, extra_body=answers)
    on = {"chat_template_kwargs": {"enable_thinking": True}}
    chat = parsing.chat(question, temperature=0, thinking_token_budget=6, **on, **answers)["choices"][0]["message"]
    thought, answer = message.content
    assert (thought.thinking, answer.text) == (chat["reasoning"], chat["content"])
    assert names[1:-2] == [*block("thinking_delta", "signature_delta"), *block("text_delta")]
    assert message.usage.output_tokens_details.thinking_tokens == 9  # `</think>` is three tokens here

    hidden = messages.create(**asking(question, thinking=thinking | {"display": "omitted"}, extra_body=answers))
    assert hidden.content == [answer]
    for options in (answers, answers | on):  # the second stands for a template that always thinks
        unthinking = messages.create(**asking(question, thinking=NO_THINKING, extra_body=options))
        assert [one.type for one in unthinking.content] == ["text"]


@pytest.mark.parametrize("display", ["omitted", "updates"])
def test_omitted_thinking_goes_back_in_its_signature(messages, display):
    options = {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "set_alarm"}}
    thinking = {"type": "enabled", "budget_tokens": 4}
    shown = messages.create(**asking("Wake me.", thinking=thinking, **options))
    hidden, _ = both_ways(messages, "Wake me.", thinking=thinking | {"display": display}, **options)
    assert [block.type for block in hidden.content] == ["thinking", "tool_use"]
    assert hidden.content[0].thinking == ""
    assert signatures.thinking_in(hidden.content[0].signature) == shown.content[0].thinking != ""


def test_the_client_parses_structured_output(messages):
    class Capital(pydantic.BaseModel):
        city: str

    parsed = messages.parse(**asking("Give the capital of France as JSON.", output_format=Capital)).parsed_output
    assert parsed == Capital(city="Paris")


def test_counting_and_the_cache(quick_server):
    messages = anthropic_client(quick_server).messages
    body = {
        "model": "quick",
        "messages": as_messages(prose(8, seed=71)),
        "tools": TOOLS,
        "tool_choice": {"type": "any"},
    }
    count = messages.count_tokens(**body).input_tokens
    warming = messages.create(**body, max_tokens=0)
    assert (warming.content, warming.usage.input_tokens, warming.usage.output_tokens) == ([], count, 0)
    start, *_, ending, _ = named_events(quick_server, PATH, **body, max_tokens=1)
    cached = (count - 1) // 32 * 32
    for usage in (start["message"]["usage"], ending["usage"]):
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (count - cached, cached)
    assert messages.count_tokens(model="quick", messages=as_messages("word " * 9000)).input_tokens > 9000


def test_limits_beyond_the_model_are_lowered(quick_server):
    options = {"thinking": {"type": "enabled", "budget_tokens": 31999}, "ignore_eos": True, "max_tokens": 32000}
    message = quick_server.post(PATH, messages=as_messages("word " * 8155), **options)
    usage = message["usage"]
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["output_tokens"] == 8192


def test_errors_are_the_clients_own(quick_server):
    messages, body = anthropic_client(quick_server).messages, {"model": "quick", "max_tokens": 5}
    with pytest.raises(anthropic.NotFoundError) as refusal:
        messages.create(**body | {"model": "claude"}, messages=as_messages("Hi"))
    told = anthropic.types.ErrorResponse.model_validate(refusal.value.body)
    assert (told.error.type, told.request_id) == ("not_found_error", refusal.value.request_id)
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long\D*\d+ tokens > 8191 maximum"):
        messages.create(**body, messages=as_messages("word " * 9000), stream=True)
    with pytest.raises(anthropic.APIStatusError, match="cannot go on"):
        list(messages.create(**body, messages=as_messages("Hi"), stream=True, extra_body=IMPASSE))
    for method, path, kind in (("GET", PATH, "invalid_request_error"), ("POST", f"{PATH}/batches", "not_found_error")):
        assert quick_server.http.request(method, path).json()["error"]["type"] == kind


def saying(role="user", **fields):
    return {"messages": [{"role": role, "content": [fields]}]}


REFUSED = [
    ({"max_tokens": None}, "body.max_tokens: Field required"),
    ({"max_tokens": -1}, "allowed range"),
    ({"messages": []}, "messages is empty"),
    ({"messages": [{"role": "user", "content": []}]}, "empty"),
    (saying(type="document", source={"type": "base64", "data": "JVBERi0="}), "source is base64 is not supported"),
    (saying(type="document", source={"type": "text"}, citations={"enabled": True}), "citations.enabled"),
    (saying(type="tool_result", tool_use_id="1", content=[{"type": "tool_reference", "tool_name": "f"}]), "'f'"),
    (saying(type="tool_addition", tool={"type": "tool_reference", "name": "f"}), "whose role is system"),
    (saying("assistant", type="thinking", signature="tercet1:?"), "signature"),
    (saying(type="image", source={"type": "file"}), "content.0.source: the type 'file' is not supported"),
    (saying(type="image", source={"type": "url", "url": "data:,"}), "takes no images"),
    (saying(type="tool_use", id="1", name="f", input={}), "whose role is assistant"),
    (saying("assistant", type="tool_result", tool_use_id="1"), "whose role is user"),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305'"),
    ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "needs a name"),
    ({"tool_choice": {"type": "any"}}, "needs tools"),
    ({"thinking": {"type": "between_tools"}}, "body.thinking.type"),
    ({"stop_sequences": [""]}, "stop_sequences holds an empty string"),
    ({"stop_sequences": ["a"] * 17}, "at most 16"),
    ({"output_config": {"format": {"type": "json_schema", "schema": {"enum": []}}}}, "output_config.format"),
    ({"messages": [{"role": "assistant", "content": "Done."}, {"role": "user", "content": []}]}, "empty"),
    ({"messages": [{"role": "user", "content": "Hi", "clear_at": "next_user_message"}]}, "clear_at"),
    ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread is not supported"),
    ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "'compact_20260112'"),
    ({"output_config": {"task_budget": {"type": "tokens", "total": 5}}}, "task_budget"),
    ({"compaction": {}}, "compaction is not supported"),
    ({"tools": TOOLS, "tool_choice": {"name": "set_alarm"}}, "body.tool_choice.type"),
    ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is not supported"),
]


@pytest.mark.parametrize(("body", "words"), REFUSED, ids=range(len(REFUSED)))
def test_refusals_come_before_the_stream(quick_server, body, words):
    response = quick_server.http.post(
        PATH, json={"messages": as_messages("Hi"), "max_tokens": 5, "stream": True} | body
    )
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert words in error["message"]


def test_a_stream_whose_thinking_is_hidden_sends_pings(start, quick_model, quick_worker, gateway):
    render = start("render", quick_model, *QUICK, "--reasoning-parser", "deepseek_r1")
    server = gateway([render], [quick_worker], "--sse-keep-alive-interval", 1)
    thinking = {"type": "adaptive", "display": "omitted"}
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4000, "thinking": thinking, "stream": True}
    with server.http.stream("POST", "/v1/messages", json=body | {"ignore_eos": True}) as response:
        events = (line.removeprefix("event: ") for line in response.iter_lines() if line.startswith("event: "))
        assert next(events) == "message_start"
        quick_worker.popen.send_signal(signal.SIGSTOP)  # so that it thinks for a long time
        try:
            assert next(events) == "ping"
        finally:
            quick_worker.popen.send_signal(signal.SIGCONT)
