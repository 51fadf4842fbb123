from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from tercet import __version__
from tests.support.models import CHAT_MODEL, prose
from tests.support.processes import as_messages, streamed_text

PATH = "/v1/chat/completions"
QUESTION = as_messages("What is the capital of France?")


def content(reply, index=0):
    return reply["choices"][index]["message"]["content"]


def test_the_openai_client_gets_the_answer_of_transformers(client, hf_model, hf_tokenizer):
    prompt = hf_tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    expected = hf_model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=100)[0, len(prompt) :].tolist()
    assert expected[-1] == hf_tokenizer.eos_token_id

    reply = client.chat.completions.create(model=CHAT_MODEL, messages=QUESTION, temperature=0)
    [choice] = reply.choices
    assert "Paris" in choice.message.content
    assert (choice.message.content, choice.finish_reason) == (hf_tokenizer.decode(expected[:-1]), "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(expected))

    options = {"temperature": 0, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(model=CHAT_MODEL, messages=QUESTION, **options) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == choice.message.content
    assert streamed.usage.total_tokens == reply.usage.total_tokens


def test_the_openai_client_sees_models_and_errors(client):
    [model] = client.models.list().data
    assert (model.id, model.root, model.owned_by, model.max_model_len) == (CHAT_MODEL, CHAT_MODEL, "tercet", 8192)
    with pytest.raises(openai.NotFoundError) as refusal:
        client.chat.completions.create(model="gpt-4", messages=QUESTION)
    assert (refusal.value.type, refusal.value.param) == ("NotFoundError", "model")


def test_service_routes(server):
    replies = [server.http.request(*route) for route in (("GET", "/health"), ("GET", "/ping"), ("POST", "/ping"))]
    assert [(reply.status_code, reply.text) for reply in replies] == [(200, "")] * 3
    assert server.http.get("/version").json() == {"version": __version__}
    assert "messages" in server.http.get("/openapi.json").json()["components"]["schemas"]["ChatRequest"]["required"]


def test_the_shape_of_a_reply(server):
    reply = server.chat(QUESTION, max_tokens=50, max_completion_tokens=2, temperature=0, cache_salt="shape", unknown=1)
    openai.types.chat.ChatCompletion.model_validate(reply)
    assert len(reply.pop("id").removeprefix("chatcmpl-")) == 16
    assert reply.pop("created") > 1.7e9
    assert reply.pop("system_fingerprint").startswith("fp_")
    message = {"role": "assistant", "content": "The capital", "reasoning": None, "refusal": None}
    unused = dict.fromkeys(["service_tier", "prompt_logprobs", "prompt_token_ids", "kv_transfer_params"])
    assert reply == unused | {
        "object": "chat.completion",
        "model": CHAT_MODEL,
        "choices": [
            {
                "index": 0,
                "message": message,
                "logprobs": None,
                "finish_reason": "length",
                "stop_reason": None,
                "token_ids": None,
            }
        ],
        "usage": {
            "prompt_tokens": 37,
            "completion_tokens": 2,
            "total_tokens": 39,
            "prompt_tokens_details": {"cached_tokens": 0},
        },
    }


def test_a_stream_is_the_plain_reply_in_pieces(server, hf_tokenizer):
    body = {"messages": as_messages("Tell me a story."), "n": 3, "seed": 5, "max_tokens": 20}
    body |= {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    plain, events = server.post(PATH, **body), list(server.stream(PATH, **body))
    assert len({content(plain, index) for index in range(3)}) == 3
    assert len({(event["id"], event["created"], event["model"], event["object"]) for event in events}) == 1
    for event in events:
        openai.types.chat.ChatCompletionChunk.model_validate(event)
    for index, whole in enumerate(plain["choices"]):
        opening, *rest = [event for event in events if event["choices"][0]["index"] == index]
        assert opening["choices"][0]["delta"] == {"role": "assistant", "content": ""}
        assert opening["prompt_token_ids"] == plain["prompt_token_ids"]
        pieces = [event["choices"][0] for event in rest]
        assert streamed_text(events, index) == content(plain, index) == hf_tokenizer.decode(whole["token_ids"], True)
        assert [token for piece in pieces for token in piece["token_ids"]] == whole["token_ids"]
        assert [entry for piece in pieces for entry in piece["logprobs"]["content"]] == whole["logprobs"]["content"]
        assert [piece["finish_reason"] for piece in pieces] == [None] * (len(pieces) - 1) + [whole["finish_reason"]]
    assert plain["usage"]["prompt_tokens"] == len(plain["prompt_token_ids"])
    assert plain["usage"]["completion_tokens"] == sum(len(choice["token_ids"]) for choice in plain["choices"])


def test_logprobs_are_those_of_transformers_before_any_adjustment(server, hf_model, hf_tokenizer):
    adjustments = {"temperature": 0.5, "logit_bias": {"500": 30}, "repetition_penalty": 1.2}
    reply = server.chat(
        QUESTION, max_tokens=4, logprobs=True, top_logprobs=3, prompt_logprobs=2, return_token_ids=True, **adjustments
    )
    prompt, [choice] = reply["prompt_token_ids"], reply["choices"]
    assert choice["token_ids"][0] == 500
    expected = hf_model(torch.tensor([prompt + choice["token_ids"]])).logits[0].log_softmax(-1)

    assert reply["prompt_logprobs"][0] is None
    for row, token, entry in zip(expected[: len(prompt) - 1], prompt[1:], reply["prompt_logprobs"][1:], strict=True):
        assert {1, 2} <= {value["rank"] for value in entry.values()}
        assert entry[str(token)]["decoded_token"] == hf_tokenizer.decode([token])
        for key, value in entry.items():
            assert value["logprob"] == pytest.approx(row[int(key)].item(), abs=0.05)
            assert (row > row[int(key)] + 0.05).sum() < value["rank"] <= (row > row[int(key)] - 0.05).sum()
    for row, token, entry in zip(
        expected[len(prompt) - 1 : -1], choice["token_ids"], choice["logprobs"]["content"], strict=True
    ):
        assert entry["token"] == bytes(entry["bytes"]).decode() == hf_tokenizer.decode([token])
        assert entry["logprob"] == pytest.approx(row[token].item(), abs=0.05)
        assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(row.topk(3).values.tolist(), abs=0.05)


def test_named_tokens_in_place_of_the_likeliest(server):
    reply = server.chat(
        QUESTION, max_tokens=1, logprobs=True, logprob_token_ids=[9, 40000], return_tokens_as_token_ids=True
    )
    [entry] = reply["choices"][0]["logprobs"]["content"]
    assert [top["token"] for top in entry["top_logprobs"]] == ["token_id:9", "token_id:40000"]


def test_the_same_answer_among_others_and_from_the_cache(server):
    def ask(seed):
        return server.chat(prose(6, seed), seed=seed, max_tokens=24, logprobs=True, top_logprobs=3, cache_salt="same")

    alone = ask(0)
    with ThreadPoolExecutor(16) as pool:
        crowded = list(pool.map(ask, [*range(1, 9), 0, *range(9, 16)]))[8]
    assert crowded["choices"] == alone["choices"]
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (alone, crowded)]
    assert cached == [0, (alone["usage"]["prompt_tokens"] - 1) // 32 * 32]


def test_a_cache_is_shared_only_under_one_salt(server):
    replies = [server.chat(prose(5), max_tokens=1, cache_salt=salt) for salt in ("one", "two", "one")]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies] == [False, False, True]


def test_continuing_a_message(server, hf_tokenizer):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    body = {
        "messages": messages,
        "continue_final_message": True,
        "add_generation_prompt": False,
        "temperature": 0,
        "max_tokens": 1,
    }
    assert content(server.post(PATH, **body)) == " Paris"
    assert content(server.post(PATH, **body, echo=True)) == "The capital of France is Paris"
    assert streamed_text(server.stream(PATH, **body, echo=True)) == "The capital of France is Paris"


def test_bad_words_and_special_tokens(server):
    assert "Paris" not in content(server.chat(QUESTION, temperature=0, max_tokens=20, bad_words=["Paris"]))
    forced = {"max_tokens": 2, "allowed_token_ids": [2], "ignore_eos": True}
    assert content(server.chat(QUESTION, **forced)) == ""
    assert content(server.chat(QUESTION, **forced, skip_special_tokens=False)) == "<|im_end|>" * 2


def test_min_tokens(server):
    reply = server.chat(QUESTION, logit_bias={"2": 100}, min_tokens=5)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (6, "stop")


def test_request_ids(server):
    body = {"messages": QUESTION, "max_tokens": 1, "request_id": 'body "id"\n'}
    reply = server.http.post(PATH, json=body)
    assert (reply.json()["id"], len(reply.headers["x-request-id"])) == ('chatcmpl-body "id"\n', 32)
    reply = server.http.post(PATH, json=body, headers={"X-Request-Id": "header-id"})
    assert (reply.json()["id"], reply.headers["x-request-id"]) == ("chatcmpl-header-id", "header-id")
    assert server.http.get("/nowhere", headers={"X-Request-Id": "lost"}).headers["x-request-id"] == "lost"
