import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_gateway.api.openai.chat import CHAT_UNSUPPORTED, ChatRequest
from tercet_gateway.api.openai.completions import COMPLETION_UNSUPPORTED, CompletionRequest
from tests.support.processes import as_messages

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
BASE = {CHAT: {"messages": as_messages("Hi"), "max_tokens": 2}, TEXT: {"prompt": "Hi", "max_tokens": 2}}
CHAT_FIELDS = {*ChatRequest.model_fields, *CHAT_UNSUPPORTED}
COMPLETION_FIELDS = {*CompletionRequest.model_fields, *COMPLETION_UNSUPPORTED}
JSON = {"Content-Type": "application/json"}

BAD_SCHEMAS = [
    {"type": "strnig"},
    {"enum": []},
    {"$ref": "#/$defs/Nothing"},
    {"$ref": "#"},
    False,
    {"type": "arary", "x-guidance": {"lenient": True}},
    {"const": "a" * 300_000},
]

# The field at fault comes first. NAMED ones are the error's `param`; the others are named by its message alone.
NAMED = [
    {"temperature": -0.1},
    {"temperature": 2.1},
    {"top_p": -0.1},
    {"max_tokens": -1},
    {"max_tokens": 8193},
    {"truncate_prompt_tokens": -2},
    {"truncate_prompt_tokens": 0},
    {"truncate_prompt_tokens": 8193},
    {"prompt_logprobs": 21},
    {"prompt_logprobs": -1},
    {"logprob_token_ids": [1]},
    {"logprob_token_ids": [49152], "logprobs": True},
    {"logprob_token_ids": list(range(257)), "logprobs": True},
    {"cache_salt": ""},
    {"cache_salt": "a/b"},
    {"cache_salt": "a" * 129},
    {"response_format": {"type": "structural_tag"}},
    {"use_beam_search": True},
    {"kv_transfer_params": {"remote": 1}},
    {"repetition_detection": {"max_pattern_size": 3}},
    {"response_format": {"type": "json_schema"}},
    *({"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": bad}}} for bad in BAD_SCHEMAS),
]
UNNAMED = [
    {"structured_outputs": {}},
    {"structured_outputs": {"regex": "a", "choice": ["a"]}},
    {"structured_outputs": {"regex": "(a"}},
    {"structured_outputs": {"regex": "[^\\s\\S]"}},
    {"structured_outputs": {"choice": []}},
    {"structured_outputs": {"grammar": "start: nothing"}},
    {"structured_outputs": {"grammar": "not a grammar"}},
    {"structured_outputs": {"json": "{oops"}},
    {"structured_outputs": {"json": '{"items":' * 900 + "{}" + "}" * 900}},
    {"structured_outputs": {"structural_tag": "{}"}},
    {"guided_json": 5},
    {"guided_regex": "a", "response_format": {"type": "json_object"}},
    {"top_k": -2},
    {"min_p": 1.1},
    {"min_p": "nan"},
    {"presence_penalty": 2.1},
    {"frequency_penalty": -2.1},
    {"repetition_penalty": 0},
    {"repetition_penalty": "inf"},
    {"n": 0},
    {"n": 16385},
    {"seed": 2**63},
    {"priority": 2**31},
    {"min_tokens": 3},
    {"stop": [""]},
    {"bad_words": [""]},
    {"bad_words": ["1" * 65]},
    {"bad_words": ["11"], "allowed_token_ids": [33]},  # the token of "1"
    {"stop_token_ids": [49152]},
    {"stop_token_ids": [-3]},
    {"logit_bias": {"49152": 1}},
    {"logit_bias": {"-3": 1}},
    {"logit_bias": {"cat": 1}},
    {"allowed_token_ids": []},
    {"allowed_token_ids": [49152]},
    {"allowed_token_ids": [2], "min_tokens": 1},
]
ONE_ROUTE = [
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "messages"),
    (CHAT, {"messages": as_messages("word " * 9000)}, "input_tokens"),
    (CHAT, {"messages": as_messages("word " * 400_000)}, "input_text"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_completion_tokens": 9000}, "max_completion_tokens"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
    (CHAT, {"continue_final_message": True}, None),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"tool_choice": {"function": {"name": "g"}}, "tools": [{"function": {"name": "f"}}]}, "tool_choice"),
    (
        CHAT,
        {"tool_choice": {"function": {"name": "f"}}, "tools": [{"function": {"name": "f"}}], "guided_regex": "a"},
        "tool_choice",
    ),
    (
        CHAT,
        {"tools": [{"function": {"name": "f", "parameters": {"type": "strnig"}}}], "tool_choice": "required"},
        "tools",
    ),
    (CHAT, {"thinking_token_budget": 5}, "thinking_token_budget"),
    (TEXT, {"prompt_embeds": "AAAA"}, "prompt_embeds"),  # the flag is off
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    *((TEXT, {"prompt": empty}, "prompt") for empty in (None, "", [], [[]], [""], ["a", ""])),
    (TEXT, {"prompt": "\x04"}, "prompt"),  # this tokenizer has no token for it
    (TEXT, {"prompt": [49152]}, "prompt"),
    (TEXT, {"prompt": [[5], [-3]]}, "prompt"),
    (TEXT, {"prompt": ["a"] * 1025}, "prompt"),
    (TEXT, {"prompt": [5] * 9000}, "input_tokens"),
    (TEXT, {"prompt": [5] * 8192}, None),
    (TEXT, {"n": 9000, "prompt": ["a", "b"]}, None),
    (TEXT, {"return_token_ids": True, "n": 16384, "prompt": [5] * 8000}, None),
    (CHAT, {"echo": True, "n": 999, "messages": as_messages("a " * 9999), "truncate_prompt_tokens": 8}, None),
    (TEXT, {"logprobs": 21}, "logprobs"),
    (TEXT, {"logprobs": 20, "echo": True, "prompt": [[5] * 8000] * 7}, "logprobs"),
    (TEXT, {"suffix": "end"}, "suffix"),
    (TEXT, {"max_completion_tokens": -1}, "max_completion_tokens"),
    (TEXT, {"logprob_token_ids": [1], "logprobs": 1, "echo": True, "max_tokens": 0}, "logprob_token_ids"),
]
RULES = [(path, body, next(iter(body))) for path in BASE for body in NAMED]
RULES += [(path, body, None) for path in BASE for body in UNNAMED] + ONE_ROUTE


def refusal(response, status=400):
    assert response.status_code == status, response.text[:500]
    error = response.json()["error"]
    assert error["code"] == status
    return error


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body", "param"), RULES, ids=lambda value: str(value)[:50])
def test_a_broken_rule_is_refused_before_any_event(server, path, body, param, stream):
    error = refusal(server.http.post(path, json=BASE[path] | body | {"stream": stream}))
    assert (error["type"], error["param"]) == ("BadRequestError", param)
    assert next(iter(body)) in error["message"]


@pytest.mark.parametrize("body", [{"stream_options": {"include_usage": True}}, {"prompt_logprobs": 1, "stream": True}])
def test_rules_about_streaming(server, body):
    assert refusal(server.http.post(CHAT, json=BASE[CHAT] | body))["param"] == next(iter(body))


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {"messages": None}, "body.messages"),
        (CHAT, {"messages": "Hi"}, "body.messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": "Hi"}]}, "body.messages.0.role"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "body.messages.0.content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "body.messages.0.content.0"),
        (CHAT, {"messages": as_messages("a") * 16385}, "body.messages"),
        (CHAT, {"temperature": "warm"}, "body.temperature"),
        (CHAT, {"stop": list("abcde")}, "body.stop"),
        (CHAT, {"stop": "a" * 1025}, "body.stop.0"),
        (CHAT, {"stop_token_ids": list(range(129))}, "body.stop_token_ids"),
        (CHAT, {"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "body.logit_bias"),
        (TEXT, {"prompt": [1, "a"]}, "body.prompt.1"),
        (TEXT, {"prompt": [1.5] * 100_000}, "body.prompt.0"),
        (TEXT, {"prompt": [True]}, "body.prompt.0"),
        (TEXT, {"prompt": {"text": "a"}}, "body.prompt"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_schema_errors(server, path, body, param):
    error = refusal(server.http.post(path, json=BASE[path] | body))
    assert (error["type"], error["param"]) == ("Bad Request", param)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud80"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b"[]", "body"),
        (b"null", "body"),
        (b'{"prompt": "a", "x": ' + b"[" * 64 + b"]" * 64 + b"}", "64 levels"),
        (b"[" * 1_000_000, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_bodies(server, content, words):
    error = refusal(server.http.post(TEXT, content=content, headers=JSON))
    assert (error["type"], error["param"]) == ("Bad Request", "body")
    assert words in error["message"]


def test_bodies_at_the_edge_are_taken(server):
    deepest = b'\xef\xbb\xbf{"prompt": "' + b"[" * 99 + b'", "max_tokens": 0, "x": ' + b"[" * 63 + b"]" * 63 + b"}"
    assert server.http.post(
        TEXT, content=deepest, headers={"Content-Type": "Application/JSON; charset=utf-8"}
    ).is_success


def test_bad_headers_routes_and_methods(server):
    assert "Content-Type" in refusal(server.http.post(TEXT, content=json.dumps(BASE[TEXT])))["message"]
    for header, value in {"X-Vllm-Priority": "high", "X-Request-Id": "a" * 257}.items():
        assert header in refusal(server.http.post(TEXT, json=BASE[TEXT], headers={header: value}))["message"]
    assert refusal(server.http.get("/v1/nothing"), 404)["type"] == "Not Found"
    assert refusal(server.http.get(CHAT), 405)["type"] == "Method Not Allowed"


odd_values = st.recursive(
    st.sampled_from(
        [
            None,
            True,
            False,
            0,
            1,
            -1,
            2,
            2**31,
            2**63,
            2**64,
            -(2**70),
            1e308,
            5e-324,
            0.5,
            "",
            "a",
            "1",
            "\0",
            "text",
            "user",
        ]
    ),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["1", "type", "role", "content", "text"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize(
    ("path", "fields"), [(CHAT, CHAT_FIELDS), (TEXT, COMPLETION_FIELDS), (f"{CHAT}/render", CHAT_FIELDS)]
)
@settings(max_examples=600)
@given(data=st.data())
def test_no_value_of_any_field_is_a_server_error(quick_server, path, fields, data):
    names = sorted(fields - {"max_tokens"})
    body = data.draw(st.dictionaries(st.sampled_from(names), odd_values, min_size=1, max_size=2))
    response = quick_server.http.post(path, json=BASE[path.removesuffix("/render")] | body)
    assert response.status_code in (200, 400, 404), response.text
    assert 'data: {"error"' not in response.text
