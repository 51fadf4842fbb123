"""The messages that chat's other forms, Responses items and Anthropic blocks become."""

import orjson
import pytest

from tercet.v1.render_pb2 import DescribeResponse
from tercet_gateway.api.anthropic.request import MessagesRequest
from tercet_gateway.api.anthropic.writer import tool_input
from tercet_gateway.api.openai.chat import ChatRequest
from tercet_gateway.api.openai.responses.request import ResponsesRequest
from tercet_gateway.fleet.model import Model
from tercet_gateway.output.blocks import Block
from tercet_gateway.protocol.request import Overrides

MODEL = Model("m", "m", 100, DescribeResponse(), None)
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def turn(role, *parts, **more):
    return {"role": role, "content": [text(part) if isinstance(part, str) else part for part in parts], **more}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}


def from_items(items, **fields):
    return ResponsesRequest(input=items, **fields).to_request(Overrides())


def from_turns(turns, **fields):
    return MessagesRequest(messages=turns, max_tokens=5, **fields).to_request(Overrides(), MODEL)


def reasoning(words):
    return {"type": "reasoning", "summary": [text("In short.")], "content": [text(words, "reasoning_text")]}


def test_items():
    items = [
        {"role": "developer", "content": "Use metres."},
        {"role": "user", "content": "One"},
        turn("user", text("Two", "input_text"), {"type": "input_image", "image_url": IMAGE["image_url"]["url"]}),
        reasoning("Hm."),
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        turn("assistant", text("And:", "output_text"), type="message", status="completed"),
        {"type": "reasoning", "summary": [text("More.")]},
        {"type": "function_call", "call_id": "b", "name": "f", "arguments": '{"n": 1}'},
        {"type": "function_call_output", "call_id": "a", "name": "f", "output": "1"},
        {"type": "function_call_output", "call_id": "b", "output": [text("2", "input_text")]},
        turn("assistant", {"type": "refusal", "refusal": "No."}),
    ]
    request = from_items(items, instructions="Be brief.")
    assert request.prompts[0].messages == [
        turn("system", "Be brief.\nUse metres."),
        turn("user", "One"),
        turn("user", "Two", IMAGE),
        turn("assistant", "And:", reasoning="Hm.\nMore.", tool_calls=[call("a", "{}"), call("b", '{"n": 1}')]),
        turn("tool", "1", tool_call_id="a", name="f"),
        turn("tool", "2", tool_call_id="b"),
        turn("assistant", "No."),
    ]
    assert (request.chat.add_generation_prompt, request.chat.continue_final_message) == (True, False)


@pytest.mark.parametrize(("context", "kept"), [("auto", ["Old", "New"]), ("current_turn", ["New"])])
def test_which_reasoning_is_kept(context, kept):
    said = {"role": "user", "content": "Hi"}
    [conversation] = from_items(
        [said, reasoning("Old"), said, reasoning("New"), {"role": "assistant", "content": "So."}],
        reasoning={"context": context},
    ).prompts
    assert [message["reasoning"] for message in conversation.messages if "reasoning" in message] == kept


def test_text_that_was_cut_off_twice_is_one_text_and_cut_reasoning_starts_again():
    asked = {"role": "user", "content": "Why?"}
    cut = [{"role": "assistant", "content": words, "status": "incomplete"} for words in ("Ray", "leigh scat")]
    request = from_items([asked, *cut])
    assert request.prompts[0].messages == [turn("user", "Why?"), turn("assistant", "Rayleigh scat")]
    assert request.chat.continue_final_message
    request = from_items([asked, reasoning("Let me")])
    assert (request.prompts[0].messages, request.chat.add_generation_prompt) == ([turn("user", "Why?")], True)


def test_blocks():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    thoughts = {"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "redacted_thinking", "data": "x"}
    uses = ({"type": "tool_use", "id": name, "name": "f", "input": {"n": 1}} for name in "ab")
    turns = [
        {"role": "user", "content": "One"},
        turn("user", image, text("Two") | {"cache_control": {"type": "ephemeral"}}),
        turn("assistant", *thoughts, "So:", *uses),
        turn(
            "user",
            "Well?",
            {"type": "tool_result", "tool_use_id": "a", "content": [text("1"), image]},
            {"type": "tool_result", "tool_use_id": "b", "content": "No file.", "is_error": True},
        ),
        {"role": "system", "content": "Hurry."},
        {"role": "assistant", "content": "It is"},
    ]
    request = from_turns(
        turns, system=[text("x-anthropic-billing-header: cch=1f;"), text("Be brief."), text("Or else.")]
    )
    assert request.prompts[0].messages == [
        turn("system", "Be brief.\nOr else."),
        turn("user", "One", IMAGE, "Two"),
        turn("assistant", "So:", reasoning="Hm.", tool_calls=[call("a", {"n": 1}), call("b", {"n": 1})]),
        turn("tool", "1", IMAGE, tool_call_id="a"),
        turn("tool", "Error:\nNo file.", tool_call_id="b"),
        turn("user", "Well?"),
        turn("system", "Hurry."),
        turn("assistant", "It is"),
    ]
    assert (request.chat.add_generation_prompt, request.chat.continue_final_message) == (False, True)


@pytest.mark.parametrize(
    ("edit", "kept"),
    [({}, "c"), ({"keep": "all"}, "abc"), ({"keep": {"type": "thinking_turns", "value": 2}}, "bc")],
)
def test_clearing_thinking(edit, kept):
    answers = (turn("assistant", {"type": "thinking", "thinking": words}, "So.") for words in "abc")
    turns = [one for answer in answers for one in (answer, turn("user", "More"))]
    edits = [{"type": "clear_thinking_20251015"} | edit]
    [conversation] = from_turns(turns, context_management={"edits": edits}).prompts
    assert "".join(message.get("reasoning", "") for message in conversation.messages) == kept


def test_chats_other_forms():
    thoughts = {"type": "thinking", "thinking": "Hm."}, {"type": "thinking", "thinking": [text("More.")]}
    messages = [
        {
            "role": "user",
            "content": ["One", text("Two", "input_text") | {"refusal": None}, {"image_url": IMAGE["image_url"]}],
        },
        turn("assistant", *thoughts, text("So", "output_text"), {"type": "refusal", "refusal": "no."}),
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": "1"},
    ]
    assert ChatRequest(messages=messages).to_request(Overrides()).prompts[0].messages == [
        turn("user", "One", "Two", IMAGE),
        turn("assistant", "So", "no.", reasoning="Hm.\nMore."),
        {"role": "assistant", "content": "No."},
        {"role": "assistant", "tool_calls": [call("call00003", "{}")]},
        {"role": "tool", "name": "f", "content": "1", "tool_call_id": "call00003"},
    ]


def test_a_namespace_is_part_of_a_functions_name():
    functions = [{"type": "function", "name": name, "description": "Own."} for name in "fg"]
    named = {"call_id": "a", "namespace": "n", "name": "f"}
    items = [
        {"type": "function_call", "arguments": "{}"} | named,
        {"type": "function_call_output", "output": ""} | named,
    ]
    request = from_items(items, tools=[{"type": "namespace", "name": "n", "description": "All.", "tools": functions}])
    made, result = request.prompts[0].messages
    assert (made["tool_calls"][0]["function"]["name"], result["name"]) == ("n__f", "n__f")
    assert request.tools.functions == (
        {"name": "n__f", "description": "All.\nOwn."},
        {"name": "n__g", "description": "Own."},
    )


def test_tools_reach_the_template_in_chats_form():
    schema, hello = {"type": "object"}, [{"role": "user", "content": "Hi"}]
    requests = (
        from_items(hello, tools=[{"type": "function", "name": "f", "parameters": schema | {"examples": [{}]}}]),
        from_turns(hello, tools=[{"name": "f", "input_schema": schema, "input_examples": [{}]}]),
    )
    expected = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "examples": [{}]}}}]
    assert [orjson.loads(request.chat.tools_json) for request in requests] == [expected] * 2


@pytest.mark.parametrize(
    ("arguments", "state", "written"),
    [
        ('{"n": 123456789012345678901234567890}', "whole", b'{"n":123456789012345678901234567890}'),
        ('{"n": 1, "s": "ha', "cut", b'{"n":1}'),
        ('{"n": 1, "m": 12', "cut", b'{"n":1}'),
        ("", "cut", b"{}"),
        *((bad, "malformed", orjson.dumps({"INVALID_JSON": bad})) for bad in ('{"a": 1 "b": 2}', "[1]", '{"n": NaN}')),
        (r'{"s": "\ud800"}', "malformed", orjson.dumps({"INVALID_JSON": r'{"s": "\ud800"}'})),
    ],
)
def test_a_calls_input_is_always_an_object(arguments, state, written):
    assert orjson.dumps(tool_input(Block(0, "call", "f", [arguments], state))) == written
