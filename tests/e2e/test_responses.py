"""The Responses API on the real model, through the official client, with chat as the reference."""

import itertools
import json

import openai
import pydantic
import pytest

from tests.support.clients import IMPASSE, named_events, openai_client, without
from tests.support.models import CHAT_MODEL, prose
from tests.support.processes import as_messages
from tests.support.tools import ALARM, QUESTION, WEATHER

PATH = "/v1/responses"
GREEDY = {"model": CHAT_MODEL, "temperature": 0, "max_output_tokens": 80}
TOOLS = [{"type": "function", "strict": False, **tool["function"]} for tool in (ALARM, WEATHER)]
VARYING = "id", "call_id", "created_at", "completed_at", "cached_tokens", "cache_write_tokens"


@pytest.fixture(scope="module")
def responses(parsing):
    return openai_client(parsing).responses


def both_ways(responses, **body):
    """The plain response, and the names of the events of a stream that comes to the same."""
    plain, events = responses.create(**GREEDY | body), list(responses.create(**GREEDY | body, stream=True))
    final = events[-1].response
    assert without(final.to_dict(), *VARYING) == without(plain.to_dict(), *VARYING)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
    for index, item in enumerate(final.output):
        pieces = [event for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert {event.item_id for event in pieces} <= {item.id}
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in pieces) == whole
    return plain, [name.removeprefix("response.") for name, _ in itertools.groupby(event.type for event in events)]


def calls(response):
    return [(item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"]


def test_a_response_is_the_chat_reply(parsing, responses):
    question, sampling = QUESTION, {"temperature": 0.8, "top_p": 0.9}
    options = {"instructions": "Be brief.", "metadata": {"job": "7"}, "extra_body": {"seed": 5, "top_k": 5}}
    response, names = both_ways(responses, input=question, **sampling, **options)
    messages = [{"role": "system", "content": "Be brief."}, *as_messages(question)]
    chat = parsing.chat(messages, max_tokens=80, seed=5, top_k=5, **sampling)
    assert response.output_text == chat["choices"][0]["message"]["content"]
    assert "Paris" in response.output_text
    usage = response.usage
    assert [usage.input_tokens, usage.output_tokens, usage.total_tokens] == list(chat["usage"].values())[:3]
    assert (response.status, response.store, response.id[:5]) == ("completed", True, "resp_")
    assert (response.temperature, response.top_p, response.metadata) == (0.8, 0.9, {"job": "7"})
    assert names == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    counted = responses.input_tokens.count(model=CHAT_MODEL, input=question, instructions="Be brief.")
    assert counted.input_tokens == usage.input_tokens
    assert parsing.post(f"{PATH}/input_tokens", input=question, truncate_prompt_tokens=5)["input_tokens"] == 5


def test_a_response_that_was_cut_off_can_be_continued(responses):
    question = as_messages("Why is the sky blue?")
    first, names = both_ways(responses, input=question, max_output_tokens=5)
    assert (first.status, first.output[0].status, names[-1]) == ("incomplete",) * 3
    assert (first.incomplete_details.reason, first.completed_at) == ("max_output_tokens", None)
    rest = responses.create(**GREEDY | {"max_output_tokens": 5}, input=[*question, *first.output])
    whole = responses.create(**GREEDY | {"max_output_tokens": 10}, input=question)
    assert first.output_text + rest.output_text == whole.output_text


def test_a_tool_loop(responses):
    items = as_messages("Wake me.")
    response, names = both_ways(responses, input=items, tools=TOOLS)
    assert calls(response) == [("set_alarm", {"hour": 7}), ("get_weather", {"city": "Oslo"})]
    assert len({item.call_id[-9:] for item in response.output}) == 2
    call = ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"]
    assert names == ["created", "in_progress", *call, *call, "completed"]

    result = {"type": "function_call_output", "call_id": response.output[1].call_id, "output": "Say: it is 23 degrees."}
    assert "23" in responses.create(**GREEDY, input=[*items, *response.output, result], tools=TOOLS).output_text


def test_a_call_names_its_functions_namespace(responses):
    clock = {"type": "namespace", "name": "clock", "description": "Time.", "tools": TOOLS[:1]}
    response, _ = both_ways(responses, input="Wake me.", tools=[clock, TOOLS[1]])
    assert [(item.namespace, item.name) for item in response.output] == [("clock", "set_alarm"), (None, "get_weather")]
    assert response.tools[0].tools[0].name == "set_alarm"


def test_a_custom_tool_gets_free_text(responses):
    tool = {"type": "custom", "name": "say", "format": {"type": "grammar", "syntax": "regex", "definition": 'a"b{2}'}}
    body = GREEDY | {"input": "Go.", "tools": [tool], "tool_choice": {"type": "custom", "name": "say"}}
    *events, completed = responses.create(**body, stream=True)
    [call] = completed.response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "say", 'a"bb')
    assert [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"] == [call.input]
    assert events[-1].item == call


def test_a_search_for_tools_is_the_clients_to_run(responses):
    schema = {"type": "object", "properties": {"query": {"const": "alarm"}}, "required": ["query"]}
    tools = [{"type": "tool_search", "execution": "client", "parameters": schema}, TOOLS[0] | {"defer_loading": True}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    *_, done, _ = responses.create(**GREEDY, input="Go.", stream=True, **options)
    assert (done.item.type, done.item.arguments) == ("tool_search_call", {"query": "alarm"})


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"parallel_tool_calls": False}, ["set_alarm"]),
        ({"tool_choice": "none", "max_output_tokens": 4}, []),
        ({"tool_choice": {"type": "function", "name": "get_weather"}}, ["get_weather"]),
        (
            {
                "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": TOOLS[1:]},
                "parallel_tool_calls": False,
            },
            ["get_weather"],
        ),
    ],
)
def test_tool_choice(responses, options, names):
    response = responses.create(**GREEDY | options, input="Wake me.", tools=TOOLS)
    assert [name for name, _ in calls(response)] == names


def test_reasoning_is_an_item_of_its_own(parsing, responses):
    question, budget = "Is water wet?", {"thinking_token_budget": 6, "guided_choice": ["yes", "no"]}
    response, names = both_ways(responses, input=question, reasoning={"effort": "low"}, extra_body=budget)
    chat = parsing.chat(question, reasoning_effort="low", temperature=0, **budget)
    message = chat["choices"][0]["message"]
    assert [(item.type, item.content[0].text) for item in response.output] == [
        ("reasoning", message["reasoning"]),
        ("message", message["content"]),
    ]
    assert response.usage.output_tokens_details.to_dict() == chat["usage"]["completion_tokens_details"]
    assert names[2:8] == [
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
    ]


def test_the_clients_helpers_parse_structured_text(responses):
    class Capital(pydantic.BaseModel):
        city: str

    body = GREEDY | {"input": "Give the capital of France as JSON.", "text_format": Capital}
    with responses.stream(**body) as stream:
        assert (
            stream.get_final_response().output_parsed == responses.parse(**body).output_parsed == Capital(city="Paris")
        )


def test_json_object(quick_server):
    closing = {"logit_bias": {"107": 100, "109": 100}}  # the braces
    response = quick_server.post(PATH, input="Hi", text={"format": {"type": "json_object"}}, temperature=0, **closing)
    assert isinstance(json.loads(response["output"][0]["content"][0]["text"]), dict)


def test_logprobs_are_chats_without_the_end_token(parsing, responses):
    response, _ = both_ways(responses, input=QUESTION, include=["message.output_text.logprobs"], top_logprobs=2)
    chat = parsing.chat(QUESTION, temperature=0, logprobs=True, top_logprobs=2)
    *expected, end = chat["choices"][0]["logprobs"]["content"]
    assert end["token"] == "<|im_end|>"
    assert [entry.to_dict() for entry in response.output[0].content[0].logprobs] == expected


def test_a_reply_of_nothing_is_an_empty_message(responses):
    response, _ = both_ways(responses, input="Hi", extra_body={"logit_bias": {"2": 100}})
    assert ([item.type for item in response.output], response.output_text) == (["message"], "")


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(quick_server):
    responses = openai_client(quick_server).responses
    turns = [[*as_messages(prose(100, seed)), {"role": "assistant", "content": "So."}] for seed in range(9)]
    body = {"model": "quick", "instructions": "Be brief.", "max_output_tokens": 2, "temperature": 0}

    def since(turn):
        return [*itertools.chain(*turns[turn:]), *as_messages("And?")]

    def count(turn, **options):
        return responses.input_tokens.count(input=since(turn), extra_body=body, **options).input_tokens

    first_kept = next(turn for turn in range(9) if count(turn) + 2 <= 8192)
    assert first_kept > 1
    assert count(0, truncation="auto") == count(first_kept)
    assert count(8, truncation="auto") == count(8)
    assert responses.create(**body, input=since(0), truncation="auto").usage.input_tokens == count(first_kept)
    for options in ({"input": since(0)}, {"input": "word " * 9000, "truncation": "auto"}):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 8192 tokens"):
            responses.create(**body, **options)


def test_a_prompt_that_is_too_long_has_openais_code_and_fails_a_stream(quick_server):
    body = {"model": "quick", "input": "word " * 9000}
    assert quick_server.http.post(PATH, json=body).json()["error"]["code"] == "context_length_exceeded"
    events = list(named_events(quick_server, PATH, **body))
    assert [event["type"] for event in events] == ["response.created", "error", "response.failed"]
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="maximum context length is 8192 tokens"):
        list(openai_client(quick_server).responses.create(**body, stream=True))


def test_a_failure_in_the_stream_is_told_both_ways(quick_server):
    *_, error, failed = named_events(quick_server, PATH, input="Hi", **IMPASSE)
    assert (error["type"], failed["type"], failed["response"]["status"]) == ("error", "response.failed", "failed")
    assert failed["response"]["error"] == {"code": "invalid_prompt", "message": error["message"]}
    for event in (error, failed):
        pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python(event)
    with pytest.raises(openai.APIError, match="cannot go on"):
        list(openai_client(quick_server).responses.create(model="quick", input="Hi", stream=True, extra_body=IMPASSE))


def part(**fields):
    return {"input": [{"role": "user", "content": [fields]}]}


REFUSED = [
    ({"conversation": {"id": "c"}}, "conversation", "not supported"),
    ({"prompt": {"id": "p"}}, "prompt", "not supported"),
    ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options", "not supported"),
    ({"input": []}, "input", "empty"),
    ({"input": [{"type": "web_search_call"}]}, "body.input.0", "'web_search_call' is not supported"),
    ({"input": [{"type": "x" * 100_000}]}, "body.input.0", "function_call_output"),
    ({"input": [7]}, "body.input.0", "an object with a type"),
    ({"input": [{"role": "tool", "content": "x"}]}, "body.input.0.role", "'developer'"),
    (part(type="input_file", file_id="f"), "body.input.0.content.0", "'input_file' is not supported"),
    (part(type="input_image", file_id="f"), "body.input.0.content.0.image_url", "required"),
    (part(type="input_image", image_url="data:,"), "input", "takes no images"),
    ({"tools": [{"type": "web_search"}]}, "tools", "'web_search'"),
    ({"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "shell"}]}]}, "tools", "'shell'"),
    ({"tools": [{"type": "local_shell"}]}, "tools", "'local_shell'"),
    ({"input": [{"type": "compaction_trigger"}]}, "body.input.0", "'compaction_trigger' is not supported"),
    ({"input": [{"type": "configuration_update", "tools": {"add": []}}]}, "tools", "configuration_update"),
    ({"tools": TOOLS * 2}, "tools", "no two of one name"),
    ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "not in tools"),
    ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": TOOLS}}, "tool_choice", "not in tools"),
    ({"tool_choice": {"type": "mcp"}}, "body.tool_choice", "'mcp' is not supported"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format", "needs a schema"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": "strnig"}}}}, None, "text.format"),
    ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, None, "give only one"),
    ({"text": {"format": {"schema": {}}}}, "body.text.format.type", "required"),
    ({"input": [{"role": "assistant", "content": "{", "status": "incomplete"}], "guided_json": {}}, None, "continued"),
    ({"tools": [TOOLS[0] | {"allowed_callers": ["programmatic"]}]}, "tools", "allowed_callers"),
    ({"metadata": dict.fromkeys(map(str, range(17)), 0)}, "body.metadata", "at most 16"),
    ({"input": [{"role": "user", "content": [{}] * 1000}] * 33}, "body.input", "32768 entries"),
    ({"max_output_tokens": 0}, "max_output_tokens", "allowed range"),
    ({"max_output_tokens": 9000}, "max_output_tokens", "more than the context"),
    ({"top_logprobs": 21}, "top_logprobs", "allowed range"),
    ({"temperature": 3}, "temperature", "allowed range"),
]


@pytest.mark.parametrize(("body", "param", "words"), REFUSED, ids=range(len(REFUSED)))
def test_refusals_come_before_the_stream(quick_server, body, param, words):
    response = quick_server.http.post(PATH, json={"input": "Hi", "stream": True} | body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param), error
    assert words in error["message"]
    assert len(error["message"]) < 500


def test_null_is_absent_and_hints_change_nothing(quick_server):
    body = {"input": "Hi", "seed": 1, "max_output_tokens": 5}
    nulls = dict.fromkeys(
        ("instructions", "previous_response_id", "store", "tools", "tool_choice", "text", "reasoning", "stream")
    )
    hints = {"store": True, "user": "u", "prompt_cache_key": "k", "include": ["reasoning.encrypted_content"]}
    hints |= {"previous_response_id": "", "personality": "none", "context_management": []}
    first, *rest = (without(quick_server.post(PATH, **body | more), *VARYING) for more in ({}, nulls, hints))
    assert rest == [first, first]
