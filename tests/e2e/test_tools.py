"""Tools and reasoning on a live model. tests/gateway/output has each format's markup."""

import json
import re

import jsonschema
import pytest

from tests.support.clients import openai_client
from tests.support.models import CHAT_MODEL
from tests.support.processes import as_messages, streamed_text
from tests.support.tools import ALARM, WEATHER, tool

CHAT = "/v1/chat/completions"


def with_item(name, item):
    return tool(
        name,
        type="object",
        properties={"item": {"$ref": "#/$defs/Item"}},
        required=["item"],
        **{"$defs": {"Item": item}},
    )


NAMED = {"tools": [WEATHER, ALARM], "tool_choice": {"type": "function", "function": {"name": "set_alarm"}}}


def calls(choice):
    return [
        (call["function"]["name"], call["function"]["arguments"]) for call in choice["message"].get("tool_calls", [])
    ]


def streamed_calls(events):
    found = []
    for piece in (piece for event in events for piece in event["choices"][0]["delta"].get("tool_calls", [])):
        if piece["index"] == len(found):
            assert piece["type"] == "function"
            assert re.fullmatch("chatcmpl-tool-[0-9a-f]{16}", piece["id"])
            found.append((piece["function"]["name"], ""))
        else:
            assert (piece.keys(), piece["function"].keys()) == ({"index", "function"}, {"arguments"})
        name, arguments = found[piece["index"]]
        found[piece["index"]] = name, arguments + piece["function"]["arguments"]
    return found


def test_a_two_step_tool_loop(client):
    messages, options = (
        as_messages("What is the weather in Paris?"),
        {"model": CHAT_MODEL, "tools": [WEATHER], "temperature": 0},
    )
    [choice] = client.chat.completions.create(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **options
    ).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "get_weather")
    assert "Paris" in json.loads(call.function.arguments)["city"]

    messages += [
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees and sunny in Paris."},
    ]
    [choice] = client.chat.completions.create(messages=messages, tool_choice="none", max_tokens=60, **options).choices
    assert "23" in choice.message.content
    assert choice.message.tool_calls is None


def test_a_named_call_streams_with_its_identity(server):
    body = {"messages": as_messages("Wake me at 7."), "temperature": 0, **NAMED}
    [choice], events = server.post(CHAT, **body)["choices"], list(server.stream(CHAT, **body))
    assert streamed_calls(events) == calls(choice)
    assert [(name, json.loads(arguments).keys()) for name, arguments in calls(choice)] == [("set_alarm", {"hour"})]
    assert events[-1]["choices"][0]["finish_reason"] == choice["finish_reason"] == "stop"
    assert len(events) > 4


def test_stop_strings_cut_neither_a_call_nor_a_constrained_answer(parsing, hf_tokenizer):
    body = {"messages": as_messages("Wake me."), "temperature": 0, "max_tokens": 80, "stop": [", ", "\n", "sl"]}
    [choice], expected = parsing.post(CHAT, **body, tools=[ALARM, WEATHER])["choices"], '{"city": "Oslo"}'
    assert (choice["finish_reason"], calls(choice)[1]) == ("tool_calls", ("get_weather", expected))
    rendered = parsing.post(f"{CHAT}/render", **body, tools=[ALARM, WEATHER])
    assert expected in hf_tokenizer.decode(
        parsing.post("/inference/v1/generate", **rendered)["choices"][0]["token_ids"]
    )

    body["stop_token_ids"] = hf_tokenizer.encode(",")
    [choice] = parsing.post(CHAT, **body, guided_json={"const": ["Oslo, Norway", 1]})["choices"]
    assert (json.loads(choice["message"]["content"]), choice["stop_reason"]) == (["Oslo, Norway", 1], None)
    [choice] = parsing.post(CHAT, **body, guided_choice=["a, b"], thinking_token_budget=0)["choices"]
    assert choice["message"]["content"] == "a, b"


@pytest.mark.parametrize(
    ("arguments", "reason"), [('{"hour": 7}}', "tool_calls"), ('{"hour": 7 8}}', "stop"), ('{"hour": 7', "stop")]
)
def test_the_reason_is_a_call_only_if_its_arguments_parse(parsing, hf_tokenizer, arguments, reason):
    ids = hf_tokenizer.encode(f'<tool_call>{{"name": "set_alarm", "arguments": {arguments}<|im_end|>')
    generated = {"request_id": "a", "choices": [{"index": 0, "token_ids": ids}]}
    request = {"messages": as_messages("Wake me."), "tools": [ALARM]}
    [choice] = parsing.post(f"{CHAT}/derender", generate_response=generated, chat_request=request)["choices"]
    assert (choice["finish_reason"], calls(choice)) == (reason, [("set_alarm", arguments.removesuffix("}"))])


def test_functions_and_function_call(parsing):
    create, functions = openai_client(parsing).chat.completions.create, [ALARM["function"], WEATHER["function"]]
    messages, options = as_messages("Wake me."), {"model": CHAT_MODEL, "temperature": 0, "max_tokens": 80}
    [choice] = create(messages=messages, functions=functions, **options).choices
    assert choice.message.function_call.to_dict() == {"name": "set_alarm", "arguments": '{"hour": 7}'}
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    chunks = [chunk.choices[0] for chunk in create(messages=messages, functions=functions, stream=True, **options)]
    pieces = [chunk.delta.function_call for chunk in chunks if chunk.delta.function_call]
    assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == ("set_alarm", '{"hour": 7}')
    assert chunks[-1].finish_reason == "function_call"
    [named] = create(messages=messages, functions=functions, function_call={"name": "get_weather"}, **options).choices
    assert (named.message.function_call.name, named.finish_reason) == ("get_weather", "stop")

    messages += [choice.message, {"role": "function", "name": "set_alarm", "content": "Say: it is 23 degrees."}]
    [answer] = create(messages=messages, functions=functions, function_call="none", **options).choices
    assert "23" in answer.message.content


def test_required_calls_keep_each_schemas_own_references(server):
    tools = {"count": with_item("count", {"enum": [1, 2]}), "paint": with_item("paint", {"enum": ["red", "blue"]})}
    reply = server.chat(
        "Count or paint.",
        tools=list(tools.values()),
        tool_choice="required",
        n=24,
        seed=1,
        temperature=2,
        max_tokens=60,
    )
    made = [call for choice in reply["choices"] if choice["finish_reason"] == "tool_calls" for call in calls(choice)]
    assert {name for name, _ in made} == tools.keys()
    for name, arguments in made:
        jsonschema.validate(json.loads(arguments), tools[name]["function"]["parameters"])


def test_allowed_tools(server):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED["tool_choice"]]}}
    options = {"tools": [WEATHER, ALARM], "tool_choice": allowed, "parallel_tool_calls": False, "temperature": 0}
    assert [name for name, _ in calls(server.chat("The weather in Oslo?", **options)["choices"][0])] == ["set_alarm"]


def test_tools_are_described_to_a_model_whose_template_ignores_them(server):
    prompt = server.post("/detokenize", tokens=server.post("/tokenize", messages=as_messages("Hi"), **NAMED)["tokens"])[
        "prompt"
    ]
    assert all(word in prompt for word in ("set_alarm", "hour"))


def test_parallel_calls_of_the_models_own_accord(parsing):
    body = {"messages": as_messages("Wake me."), "tools": [ALARM, WEATHER], "temperature": 0, "max_tokens": 80}
    expected = [("set_alarm", '{"hour": 7}'), ("get_weather", '{"city": "Oslo"}')]
    [choice], events = parsing.post(CHAT, **body)["choices"], list(parsing.stream(CHAT, **body))
    assert calls(choice) == streamed_calls(events) == expected
    assert (choice["finish_reason"], choice["message"]["content"], streamed_text(events)) == ("tool_calls", None, "")
    assert calls(parsing.post(CHAT, **body, parallel_tool_calls=False)["choices"][0]) == expected[:1]

    [cut] = parsing.post(CHAT, **body | {"max_tokens": 8})["choices"]
    assert (cut["finish_reason"], cut["message"]["content"][:13]) == ("length", "<tool_call>\n{")
    assert parsing.post(CHAT, **body | {"max_tokens": 1}, tool_choice="none")["usage"]["prompt_tokens"] < 20


@pytest.mark.parametrize("budget", [0, 6])
def test_a_grammar_applies_once_the_thinking_budget_is_spent(parsing, budget):
    body = {"messages": as_messages("Is water wet?"), "reasoning_effort": "low", "thinking_token_budget": budget}
    body |= {
        "guided_choice": [" yes", " no"],
        "temperature": 0,
        "return_token_ids": True,
        "logprobs": True,
        "max_tokens": 40,
    }
    reply, events = parsing.post(CHAT, **body), list(parsing.stream(CHAT, **body))
    [choice], usage = reply["choices"], reply["usage"]
    reasoning, answer = choice["message"]["reasoning"] or "", choice["message"]["content"]
    assert (answer in (" yes", " no"), bool(reasoning), streamed_text(events)) == (True, budget > 0, answer)
    assert "".join(event["choices"][0]["delta"].get("reasoning", "") for event in events) == reasoning
    assert usage["completion_tokens_details"] == {"reasoning_tokens": budget + 3}  # `</think>` is three tokens here

    hidden = parsing.post(CHAT, **body, include_reasoning=False)
    assert hidden["choices"][0]["message"] == choice["message"] | {"reasoning": None}
    assert hidden["choices"][0]["token_ids"] == choice["token_ids"][budget + 3 :]
    assert hidden["choices"][0]["logprobs"]["content"] == choice["logprobs"]["content"][budget + 3 :]
    assert hidden["usage"]["completion_tokens"] == usage["completion_tokens"]


def test_reasoning_options_in_the_other_apis(parsing):
    body = {"temperature": 0, "thinking_token_budget": 2, "guided_choice": ["yes"]}
    assert parsing.complete("<think>\nWell", **body)["choices"][0]["text"].partition("</think>")[2].strip() == "yes"
    body |= {"chat_template_kwargs": {"enable_thinking": True}, "include_reasoning": False}
    assert [item["type"] for item in parsing.post("/v1/responses", input="Hi", **body)["output"]] == ["message"]
    message = parsing.post("/v1/messages", messages=as_messages("Hi"), max_tokens=20, **body)
    assert message["content"] == [{"type": "text", "text": "yes"}]


def test_a_model_that_skips_its_reasoning_is_still_constrained(parsing):
    assert parsing.chat("Is water wet?", guided_regex="[0-9]{2}", temperature=0)["choices"][0]["message"][
        "content"
    ].isdigit()


def test_a_requests_own_template(parsing, server):
    body = {"messages": as_messages("Hi"), "chat_template": "{{ messages[0].content }}!"}
    assert parsing.post("/tokenize", **body, return_token_strs=True)["token_strs"] == ["Hi", "!"]
    for refused in (body, {"messages": body["messages"], "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}):
        assert server.http.post(CHAT, json=refused).json()["error"]["param"] == "chat_template"
    failed = parsing.http.post(CHAT, json=body | {"chat_template": "{{ raise_exception('no greetings') }}"})
    assert (failed.status_code, "no greetings" in failed.text) == (400, True)


def test_render_generate_derender_equals_chat_with_parsers(parsing):
    def without_ids(choice):
        return choice["message"] | {"tool_calls": calls(choice)}, choice["finish_reason"]

    plain = {"messages": as_messages("Wake me."), "temperature": 0, "max_tokens": 80}
    thinking = {"reasoning_effort": "high", "thinking_token_budget": 4}
    for options in (
        {"tools": [ALARM, WEATHER]},
        NAMED | thinking,
        {"tools": [ALARM], "tool_choice": "required"},
        thinking,
    ):
        expected = without_ids(parsing.post(CHAT, **plain, **options)["choices"][0])
        rendered = parsing.post(f"{CHAT}/render", **plain, **options)
        generated = parsing.post("/inference/v1/generate", **rendered)
        assert (
            without_ids(
                parsing.post(f"{CHAT}/derender", generate_response=generated, chat_request=plain | options)["choices"][
                    0
                ]
            )
            == expected
        )
        assert (
            without_ids(parsing.post("/inference/v1/generate", **rendered, output_mode="derender")["choices"][0])
            == expected
        )
    for path, body, param in (
        (f"{CHAT}/derender", {"generate_response": generated}, "chat_request"),
        ("/inference/v1/generate", rendered | {"output_mode": "derender", "parse_context": None}, "parse_context"),
    ):
        assert parsing.http.post(path, json=body).json()["error"]["param"] == param


def test_auto_needs_no_flag_on_a_model_whose_template_knows_no_tools(server):
    options = {"tools": [WEATHER, ALARM], "max_tokens": 60, "seed": 1}
    opened = [*as_messages("What is the weather in Oslo?")]
    example = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
    opened += [{"role": "assistant", "tool_calls": [example]}, {"role": "tool", "tool_call_id": "a", "content": "Sun"}]
    opened += [{"role": "assistant", "content": "It is sunny."}, *as_messages("What is the weather in Rome?")]
    choices = server.post(CHAT, messages=opened, n=16, temperature=1, **options)["choices"]
    made = [call for choice in choices if choice["finish_reason"] == "tool_calls" for call in calls(choice)]
    assert made
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in options["tools"]}
    for name, arguments in made:
        jsonschema.validate(json.loads(arguments), schemas[name])
    assert not any("<tool_call>" in (c["message"]["content"] or "") for c in choices if c["finish_reason"] != "length")


def test_strict_is_enforced_under_auto(parsing):
    late = tool("set_alarm", type="object", properties={"hour": {"enum": [21, 22]}}, required=["hour"])
    body = {"messages": as_messages("Wake me."), "temperature": 0, "max_tokens": 40, "parallel_tool_calls": False}
    assert calls(parsing.post(CHAT, **body, tools=[late])["choices"][0]) == [("set_alarm", '{"hour": 7}')]
    late["function"]["strict"] = True
    [(_, arguments)] = calls(parsing.post(CHAT, **body, tools=[late])["choices"][0])
    assert json.loads(arguments)["hour"] in (21, 22)

    rendered = parsing.post(f"{CHAT}/render", **body, tools=[late])
    bare = parsing.post("/inference/v1/generate", **{key: rendered[key] for key in ("token_ids", "sampling_params")})
    assert arguments in parsing.post("/detokenize", tokens=bare["choices"][0]["token_ids"])["prompt"]


def test_beside_a_schema_the_model_may_call_first(parsing):
    answer = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": {"done": True}}}}
    body = {"temperature": 0, "max_tokens": 80, "tools": [ALARM, WEATHER], "response_format": answer}
    [choice] = parsing.post(CHAT, messages=as_messages("Wake me."), **body)["choices"]
    assert (choice["finish_reason"], calls(choice)[0]) == ("tool_calls", ("set_alarm", '{"hour": 7}'))
    [choice] = parsing.post(CHAT, messages=as_messages("Wake me."), **body, tool_choice="none")["choices"]
    assert json.loads(choice["message"]["content"]) == {"done": True}


def test_an_answer_that_breaks_a_rule_which_no_grammar_holds_is_an_error(server):
    schema = {"type": "array", "prefixItems": [{"const": 1}] * 2, "items": False, "minItems": 2, "uniqueItems": True}
    body = {"messages": as_messages("Hi"), "guided_json": schema}
    refused = server.http.post(CHAT, json=body)
    assert (refused.status_code, "non-unique" in refused.json()["error"]["message"]) == (400, True)
    streamed = server.http.post(CHAT, json=body | {"stream": True}).text
    assert ('"finish_reason":"stop"' in streamed, "non-unique" in streamed) == (False, True)
    assert server.http.post("/v1/completions", json={"prompt": "Hi", "guided_json": schema}).status_code == 400


def test_a_late_system_message_reaches_the_prompt_in_every_dialect(server):
    messages = [*as_messages("Hi"), {"role": "assistant", "content": "Hello."}, *as_messages("Go on.")]
    late = [*messages, {"role": "system", "content": "Answer in French from now on."}]
    for path, key in ("/v1/responses/input_tokens", "input"), ("/v1/messages/count_tokens", "messages"):
        counts = [server.post(path, model=CHAT_MODEL, **{key: one})["input_tokens"] for one in (messages, late)]
        assert counts == [server.post("/tokenize", messages=one)["count"] for one in (messages, late)]
    before, after = (server.post("/tokenize", messages=one)["tokens"] for one in (messages, late))
    assert after[: len(before) - 4] == before[:-4]
    assert "Answer in French" in server.post("/detokenize", tokens=after)["prompt"]


def test_only_the_answer_is_checked_where_the_text_has_more(parsing):
    body = {"temperature": 0, "guided_json": {"const": [1]}, "thinking_token_budget": 3}
    text = parsing.complete("<think>\nWell", **body)["choices"][0]["text"]
    assert json.loads(text.partition("</think>")[2]) == [1]
    shown = parsing.chat("Hi", **body, include_stop_str_in_output=True, skip_special_tokens=False)
    assert shown["choices"][0]["message"]["content"].endswith("]<|im_end|>")
