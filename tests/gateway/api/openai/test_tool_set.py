"""What Claude Code and Codex change in mid-conversation: tools, effort and instructions."""

import orjson
import pytest

from tercet.runtime.errors import InvalidRequest
from tests.gateway.api.openai.test_transcript import from_items, from_turns, text, turn

SCHEMA = {"type": "object", "properties": {"cell": {"type": "integer"}}}
HI = {"role": "user", "content": "Hi"}
SEARCH, LATE = {"name": "search", "input_schema": {}}, {"name": "late", "input_schema": SCHEMA, "defer_loading": True}
FUNCTION = {"type": "function", "name": "late", "parameters": SCHEMA, "defer_loading": True}
CLIENT_SEARCH = {"type": "tool_search", "execution": "client"}


def listed(request):
    return [tool["function"]["name"] for tool in orjson.loads(request.chat.tools_json)]


def offered(request):
    return [function["name"] for function in request.tools.functions]


def said(request, position=-1):
    return "".join(part["text"] for part in request.prompts[0].messages[position]["content"])


def found(*names):
    references = [{"type": "tool_reference", "tool_name": name} for name in names]
    return [
        turn("assistant", {"type": "tool_use", "id": "a", "name": "search", "input": {}}),
        turn("user", {"type": "tool_result", "tool_use_id": "a", "content": references}),
    ]


def change(kind, **tool):
    return turn("system", {"type": f"tool_{kind}", "tool": {"type": "tool_reference"} | tool})


@pytest.mark.parametrize(
    ("tools", "more"),
    [
        ([LATE, SEARCH], found("late")),
        ([LATE, SEARCH], [change("addition", name="late")]),
        ([SEARCH], [change("addition", type="tool_definition", definition=LATE)]),
    ],
)
def test_a_tool_that_is_loaded_is_told_of_in_place_and_the_list_stays(tools, more):
    before, after = from_turns([HI], tools=tools), from_turns([HI, *more], tools=tools)
    assert (offered(before), offered(after)) == (["search"], ["search", "late"])
    assert before.chat.tools_json == after.chat.tools_json
    assert orjson.loads(said(after).partition("\n")[2])["function"] == {"name": "late", "parameters": SCHEMA}


def test_a_definition_is_written_once():
    assert said(from_turns([HI, *found(*["late"] * 50)], tools=[LATE, SEARCH])).count("cell") == 1


def test_a_tool_that_is_removed_stays_in_the_list_and_cannot_be_called():
    tools, turns = [SEARCH, LATE | {"defer_loading": False}], [HI, change("removal", name="late")]
    request = from_turns(turns, tools=tools)
    assert (listed(request), offered(request)) == (["search", "late"], ["search"])
    assert "no longer" in said(request)
    assert offered(from_turns([*turns, change("addition", name="late")], tools=tools)) == ["search", "late"]


def test_a_deferred_tool_is_listed_if_no_client_could_load_it_or_if_it_is_chosen():
    requests = (
        from_turns([HI], tools=[LATE]),
        from_turns([HI], tools=[SEARCH, LATE, {"type": "tool_search_tool_bm25_20251119", "name": "s"}]),
        from_turns([HI], tools=[SEARCH, LATE], tool_choice={"type": "tool", "name": "late"}),
        from_items([HI], tools=[FUNCTION]),
        from_items([HI], tools=[FUNCTION, {"type": "tool_search"}]),
        from_items([HI], tools=[FUNCTION, CLIENT_SEARCH], tool_choice={"type": "function", "name": "late"}),
    )
    assert [listed(request)[-1] for request in requests] == ["late"] * 6


@pytest.mark.parametrize(
    "more",
    [
        [{"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}],
        [
            {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "cells"}},
            {"type": "tool_search_output", "call_id": "a", "tools": [FUNCTION]},
        ],
    ],
)
def test_tools_that_items_add(more):
    request = from_items([HI, *more], tools=[CLIENT_SEARCH, {"type": "web_search", "external_web_access": False}])
    assert (listed(request), offered(request)) == (["tool_search"], ["tool_search", "late"])
    assert '"cell"' in said(request)


def test_tools_that_open_the_input_are_the_list():
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: B"}}
    tools = [{"type": "namespace", "name": "functions", "tools": [patch]}]
    earlier = {"type": "custom_tool_call", "call_id": "a", "namespace": "functions", "name": "patch", "input": "B"}
    request = from_items([{"type": "additional_tools", "role": "developer", "tools": tools}, HI, earlier])
    [tool], (_, called) = orjson.loads(request.chat.tools_json), request.prompts[0].messages
    assert (tool["function"]["name"], tool["function"]["description"][-4:]) == ("patch", "a: B")
    assert called["tool_calls"][0]["function"] == {"name": "patch", "arguments": {"input": "B"}}


def test_added_tools_count_towards_the_limit():
    added = {"type": "additional_tools", "tools": [FUNCTION | {"name": f"f{number}"} for number in range(1024)]}
    with pytest.raises(InvalidRequest, match="at most 1024 tools"):
        from_items([HI, added], tools=[FUNCTION])


def test_strict_reaches_the_function():
    requests = from_turns([HI], tools=[LATE | {"strict": True}]), from_items([HI], tools=[FUNCTION | {"strict": True}])
    assert [list(request.tools.enforced) for request in requests] == [["late"]] * 2


def test_the_last_effort_counts():
    later = {"role": "system", "output_config": {"effort": "low"}}
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    for request in (
        from_turns([HI, later], output_config={"effort": "high"}),
        from_items([HI, update], reasoning={"effort": "high"}),
    ):
        assert (request.chat.reasoning_effort, request.prompts[0].messages) == ("low", [turn("user", "Hi")])


def test_a_system_message_may_last_for_one_turn():
    turns = [HI, {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]
    assert said(from_turns(turns)) == "Hurry."
    assert "Hurry." not in str(from_turns([*turns, turn("assistant", "Yes."), HI]).prompts[0].messages)


def test_verbosity_is_an_instruction():
    assert "short" in said(from_items([HI], instructions="Be kind.", text={"verbosity": "low"}), 0)


def test_documents_are_text_and_a_tools_pdf_is_a_note():
    plain = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    hit = {"type": "search_result", "title": "U", "source": "S", "content": [text("C")]}
    assert said(from_turns([turn("user", plain, hit)])) == "T\nD\nU\nS\nC"
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}}
    result = turn("user", {"type": "tool_result", "tool_use_id": "a", "content": [pdf]})
    assert "left out" in said(from_turns([HI, found()[0], result]))


def test_omitted_thinking_is_read_from_its_signature():
    thought = {"type": "thinking", "thinking": "", "signature": "tercet1:SG0u"}
    assert from_turns([HI, turn("assistant", thought, "So."), HI]).prompts[0].messages[1]["reasoning"] == "Hm."
