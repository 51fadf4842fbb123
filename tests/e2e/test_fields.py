"""Fields of OpenAI's, Anthropic's and vLLM's are honoured or refused by name, and every reply says what made it."""

import json
import re

import pytest

from tests.support.clients import named_events
from tests.support.processes import as_messages
from tests.support.tools import ALARM

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
BATCH, GENERATE, HI = f"{CHAT}/batch", "/inference/v1/generate", as_messages("Hi")
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
BODIES = {
    CHAT: {"messages": HI, "max_tokens": 4},
    TEXT: {"prompt": "Hi", "max_tokens": 4},
    GENERATE: {"token_ids": [5], "sampling_params": {"max_tokens": 4}},
    RESPONSES: {"input": "Hi", "max_output_tokens": 4},
    MESSAGES: {"messages": HI, "max_tokens": 4},
    BATCH: {"messages": [HI, HI], "max_tokens": 4},
}


def refusal(server, path, **fields):
    response = server.http.post(path, json=BODIES[path] | fields)
    assert response.status_code == 400, response.text[:300]
    return response.json()["error"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"modalities": ["text", "audio"]}),
        (CHAT, {"audio": {"voice": "alloy", "format": "wav"}}),
        (CHAT, {"web_search_options": {}}),
        (CHAT, {"moderation": {"model": "m"}}),
        (CHAT, {"verbosity": "low"}),
        (CHAT, {"messages": [{"role": "assistant", "audio": {"id": "a"}}]}),
        (CHAT, {"messages": [{"role": "tool", "tool_call_id": "a", "tool_calls": [CALL]}]}),
        (CHAT, {"messages": [{"role": "user", "content": "Hi", "function_call": CALL["function"]}]}),
        (CHAT, {"function_call": {"name": "f"}}),
        (CHAT, {"functions": [ALARM["function"]], "tools": [ALARM]}),
        (CHAT, {"max_tokens": 500, "n": 400, "logprobs": True, "top_logprobs": 20}),
        (BATCH, {"tools": [ALARM]}),
        (TEXT, {"best_of": 2}),
        (TEXT, {"thinking_token_budget": 2}),
        (RESPONSES, {"previous_input_messages": [{"role": "user"}]}),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(quick_server, path, fields):
    error, name = refusal(quick_server, path, **fields), next(iter(fields))
    assert (error["param"], name in error["message"]) == (name, True)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"top_p": 0, "temperature": 2}),
        (CHAT, {"n": 2}),
        (CHAT, {"modalities": ["text"], "verbosity": "medium", "stream_options": {}, "chat_template": ""}),
        (CHAT, {"stop": "", "stream_options": {"include_usage": False}, "media_io_kwargs": {"video": {"fps": 1}}}),
        (CHAT, {"repetition_detection": {"max_pattern_size": 0}, "kv_transfer_params": {"do_remote_decode": False}}),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]}),
        (TEXT, {"top_p": 0, "temperature": 2, "suffix": "", "n": 2, "best_of": 2}),
    ],
    ids=str,
)
def test_other_ways_to_ask_for_the_likeliest_tokens(quick_server, path, fields):
    body = BODIES[path] | {"temperature": 0, "return_token_ids": True}
    [greedy], choices = (quick_server.post(path, **body | more)["choices"] for more in ({}, fields))
    assert [choice["token_ids"] for choice in choices] == [greedy["token_ids"]] * fields.get("n", 1)


def test_a_constraint_that_follows_from_another_is_no_conflict(quick_server):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    for other in ({"response_format": {"type": "json_object"}}, {"structured_outputs": {"json": schema}}):
        reply = quick_server.chat("Hi", guided_json=schema, max_tokens=200, temperature=0, **other)
        assert json.loads(reply["choices"][0]["message"]["content"]) == {"a": 1}


def test_refusals_of_the_token_routes(quick_server):
    assert refusal(quick_server, GENERATE, sampling_params={"extra_args": {"a": 1}})["param"] == "extra_args"
    many = {"prompt": [[5]] * 1024, "allowed_token_ids": list(range(2000))}
    assert "would repeat" in quick_server.http.post(f"{TEXT}/render", json=many).json()["error"]["message"]


def test_an_earlier_answer_in_parts(quick_server):
    def tokens(content):
        return quick_server.post("/tokenize", messages=[*HI, {"role": "assistant", "content": content}, *HI])["tokens"]

    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    assert tokens([thinking, {"type": "output_text", "text": "No.", "annotations": []}]) == tokens("No.")
    assert tokens([{"type": "refusal", "refusal": "No."}]) == tokens("No.")


@pytest.mark.parametrize(
    "bad",
    [
        [],
        as_messages("word " * 9000),
        [{"role": "user", "content": [{"type": "file"}]}],
        [{"role": "user", "content": [{"type": "prompt_embeds", "data": "?"}]}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}],
    ],
    ids=lambda bad: str(bad)[:60],
)
def test_an_error_in_a_batch_names_its_conversation(quick_server, bad):
    assert refusal(quick_server, BATCH, messages=[HI, HI, bad, HI])["message"].startswith("messages[2]: ")


def test_every_reply_and_chunk_names_the_weights_and_numerics(quick_server):
    told = [quick_server.post(path, **body) for path, body in BODIES.items()]
    for path in (CHAT, TEXT, GENERATE):
        told += quick_server.stream(path, **BODIES[path], stream_options={"include_usage": True})
    *_, completed = named_events(quick_server, RESPONSES, **BODIES[RESPONSES])
    start, *_, ending, _ = named_events(quick_server, MESSAGES, **BODIES[MESSAGES])
    [fingerprint] = {one["system_fingerprint"] for one in (*told, completed["response"], start["message"], ending)}
    assert re.fullmatch("fp_[0-9a-f]{12}_[0-9a-f]{8}", fingerprint)


def test_cache_writes_are_counted_in_whole_blocks(quick_server):
    body = BODIES[RESPONSES] | {"input": "tide " * 70, "cache_salt": "writes"}
    first, second = (quick_server.post(RESPONSES, **body)["usage"] for _ in range(2))
    assert first["input_tokens_details"] == {"cached_tokens": 0, "cache_write_tokens": first["input_tokens"] // 32 * 32}
    assert second["input_tokens_details"]["cache_write_tokens"] == 0
    assert "cache_creation_input_tokens" not in quick_server.post(MESSAGES, **BODIES[MESSAGES])["usage"]
