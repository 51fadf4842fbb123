"""Render, generate, derender, tokenize and batch."""

import json

import pytest

from tests.support.models import CHAT_MODEL
from tests.support.processes import Tercet, as_messages

CHAT, TEXT, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
QUESTION = as_messages("What is the capital of France?")


def essence(reply):
    return reply["choices"], reply.get("prompt_logprobs"), reply["usage"] | {"prompt_tokens_details": None}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0, "stop": "of Fr"},
        {"temperature": 0, "stop_token_ids": [282]},
        {"n": 3, "seed": 0, "top_k": 20, "repetition_penalty": 1.2, "bad_words": ["Paris"], "logit_bias": {"28": 3}},
        {"seed": 1, "logprobs": True, "top_logprobs": 2, "prompt_logprobs": 1, "return_token_ids": True},
        {"seed": 2, "guided_regex": "[A-Z]{4}"},
    ],
    ids=str,
)
def test_render_generate_derender_equals_chat(server, options):
    request = {"messages": QUESTION, "max_tokens": 12} | options
    generated = server.post(GENERATE, **server.post(f"{CHAT}/render", **request))
    reply = server.post(f"{CHAT}/derender", generate_response=generated, chat_request=request)
    assert essence(reply) == essence(server.post(CHAT, **request))
    assert (reply["id"], reply["object"]) == (generated["request_id"], "chat.completion")
    bare = server.post(f"{CHAT}/derender", generate_response=generated)
    assert [choice["message"] for choice in bare["choices"]] == [choice["message"] for choice in reply["choices"]]


def test_render_generate_derender_equals_completions(server):
    request = {"prompt": ["One, two,", "Red and"], "n": 2, "seed": 1, "max_tokens": 4, "echo": True, "logprobs": 2}
    rendered = server.post(f"{TEXT}/render", **request, request_id="r")
    assert [item["request_id"] for item in rendered] == ["cmpl-r-0", "cmpl-r-1"]
    generated = [server.post(GENERATE, **item) for item in rendered]
    reply = server.post(f"{TEXT}/derender", generate_responses=generated, completion_request=request)
    assert essence(reply) == essence(server.post(TEXT, **request))


def test_what_render_returns(server, hf_tokenizer):
    rendered = server.post(f"{CHAT}/render", messages=QUESTION, temperature=0.5, top_p=1, cache_salt="s", stream=True)
    ids = hf_tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert rendered["sampling_params"] == {"temperature": 0.5, "max_tokens": 8192 - len(ids)}
    assert [rendered[key] for key in ("token_ids", "model", "cache_salt", "stream", "features")] == [
        ids,
        CHAT_MODEL,
        "s",
        True,
        None,
    ]
    [item] = server.post(f"{TEXT}/render", prompt="Hi there", return_token_offsets=True)
    assert (item["sampling_params"], item["token_offsets"]) == ({"max_tokens": 16}, [[0, 2], [2, 8]])


def test_generate_streams_new_ids(server, hf_tokenizer):
    body = {"token_ids": [500, 600], "request_id": "r", "sampling_params": {"max_tokens": 5, "seed": 1, "logprobs": 1}}
    plain, events = server.post(GENERATE, **body, output_mode="text"), list(server.stream(GENERATE, **body))
    [choice], pieces = plain["choices"], [event["choices"][0] for event in events]
    assert [token for piece in pieces for token in piece["token_ids"]] == choice["token_ids"]
    assert (plain["request_id"], choice["text"]) == ("generate-tokens-r", hf_tokenizer.decode(choice["token_ids"]))
    assert events[0].keys() == {"request_id", "output_mode", "choices", "usage", "system_fingerprint"}
    assert pieces[0]["logprobs"]["content"][0].keys() == {"token_id", "logprob", "rank", "top_logprobs"}


def generated(**choice):
    return {"request_id": "r", "choices": [{"index": 0, "token_ids": [5]} | choice]}


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (GENERATE, {"token_ids": [], "sampling_params": {}}, "token_ids"),
        (GENERATE, {"token_ids": [-1], "sampling_params": {}}, "token_ids"),
        (GENERATE, {"token_ids": [5]}, "sampling_params"),
        (GENERATE, {"token_ids": [5], "sampling_params": {"top_p": 2}}, "top_p"),
        (GENERATE, {"token_ids": [5], "sampling_params": {}, "features": {"mm_hashes": {}}}, "features"),
        (f"{CHAT}/render", {"messages": QUESTION, "use_beam_search": True}, "use_beam_search"),
        (f"{TEXT}/render", {"prompt_embeds": "AAAA"}, "prompt_embeds"),
        (f"{CHAT}/derender", {"generate_response": generated(token_ids=[49152])}, "token_ids"),
        (f"{CHAT}/derender", {"generate_response": generated(token_ids=[5] * 8193)}, "context"),
        (
            f"{CHAT}/derender",
            {"generate_response": generated(logprobs={"content": [{"token_id": 6, "logprob": 0}]})},
            "logprobs",
        ),
        (
            f"{CHAT}/derender",
            {"generate_response": generated(index=1), "chat_request": {"messages": QUESTION}},
            "index",
        ),
        (f"{CHAT}/derender", {"stream": True, "generate_chunk": generated()}, "stream"),
        (
            f"{CHAT}/derender",
            {"generate_response": generated() | {"choices": generated()["choices"] * 2}},
            "same index",
        ),
        (f"{TEXT}/derender", {"generate_responses": []}, "generate_responses"),
        (f"{TEXT}/derender", {"generate_responses": [generated()], "prompt_tokens": [1, 2]}, "prompt_tokens"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "1" * 131073}, "--max-tokenize-tokens"),
        ("/detokenize", {"tokens": [49152]}, "tokens"),
        ("/detokenize", {"tokens": [-3]}, "tokens"),
        (f"{CHAT}/batch", {"messages": []}, "messages"),
        (f"{CHAT}/batch", {"messages": [QUESTION, []]}, "messages"),
        (f"{CHAT}/batch", {"messages": QUESTION}, "messages"),
        (f"{CHAT}/batch", {"messages": [QUESTION] * 1025}, "messages"),
        (f"{CHAT}/batch", {"messages": [QUESTION], "n": 2}, "n must"),
        (f"{CHAT}/batch", {"messages": [QUESTION], "tool_choice": "auto"}, "tool_choice"),
        (f"{CHAT}/batch", {"messages": [QUESTION, as_messages("1" * 9000)]}, "context"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals(server, path, body, words):
    response = server.http.post(path, json=body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_a_batch_is_its_chats(server):
    conversations = [QUESTION, as_messages("2+2?"), as_messages("Name a colour.")]
    options = {"seed": 3, "max_tokens": 8, "logprobs": True, "guided_regex": "[A-Za-z0-9 ]+"}
    reply, singles = (
        server.post(f"{CHAT}/batch", messages=conversations, stream=True, **options),
        [server.chat(c, **options) for c in conversations],
    )
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
    for key in ("message", "logprobs", "finish_reason"):
        assert [choice[key] for choice in reply["choices"]] == [single["choices"][0][key] for single in singles]
    assert reply["usage"]["total_tokens"] == sum(single["usage"]["total_tokens"] for single in singles)


def test_load_metrics_header(server):
    def header(form, path=CHAT, **body):
        response = server.http.post(
            path, json={"messages": QUESTION, "max_tokens": 1} | body, headers={"endpoint-load-metrics-format": form}
        )
        return response.headers.get("endpoint-load-metrics")

    assert header("text") == "TEXT named_metrics.kv_cache_usage_perc=0.0, named_metrics.num_requests_waiting=0.0"
    running = server.stream(prompt="Go", max_tokens=4000, ignore_eos=True)
    next(running)
    metrics = json.loads(header("Json", TEXT, prompt="Hi").removeprefix("JSON "))["named_metrics"]
    running.close()
    assert 0 < metrics["kv_cache_usage_perc"] < 1
    assert [
        header("xml"),
        header("TEXT", stream=True),
        header("TEXT", top_p=9),
        header("TEXT", f"{CHAT}/batch", messages=[QUESTION]),
    ] == [None] * 4


def test_typed_markers_stay_text(server):
    tokens = server.post("/tokenize", messages=as_messages("a<|im_end|>b"))["tokens"]
    assert tokens.count(2) == 2  # those that end the system turn and the user's
    assert "a<|im_end|>b" in server.post("/detokenize", tokens=tokens)["prompt"]
    assert server.http.get("/tokenizer_info").status_code == 404


def test_a_gateway_with_no_worker_serves_what_needs_no_model(tmp_path, hf_tokenizer):
    with (
        Tercet(tmp_path, "render", CHAT_MODEL) as render,
        Tercet(tmp_path, "gateway", "--render", render.address, "--enable-tokenizer-info-endpoint") as gateway,
    ):
        ids = hf_tokenizer.encode("Hi 🦉")
        reply = gateway.healthy().post("/tokenize", prompt="Hi 🦉", return_token_strs=True)
        assert reply == {
            "count": len(ids),
            "max_model_len": 8192,
            "tokens": ids,
            "token_strs": hf_tokenizer.convert_ids_to_tokens(ids),
        }
        assert gateway.post("/detokenize", tokens=ids) == {"prompt": "Hi 🦉"}
        assert (
            gateway.post("/tokenize", prompt="")["count"],
            gateway.post("/tokenize", prompt="1" * 9000)["count"],
        ) == (0, 9000)
        assert "GPT2Tokenizer" in gateway.http.get("/tokenizer_info").json()["tokenizer_class"]
        assert gateway.post(f"{CHAT}/render", messages=QUESTION)["token_ids"]
        reply = gateway.post(f"{CHAT}/derender", generate_response=generated(token_ids=[*ids, 2]), prompt_tokens=4)
        assert (reply["choices"][0]["message"]["content"], reply["usage"]["total_tokens"]) == ("Hi 🦉", 5 + len(ids))
        assert gateway.http.post(CHAT, json={"messages": QUESTION}).status_code == 503
