"""Faults that other servers have had. Those about refusals are in test_bad_input, and about crashes in test_fleet."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import prose, save_tiny_llama
from tests.support.processes import as_messages, eventually, serve, streamed_text
from tests.support.tokenizers import save_sentencepiece_style

CHAT = "/v1/chat/completions"


def text(reply):
    return reply["choices"][0]["text"]


def test_no_piece_of_a_stop_string_leaks_into_a_stream(server):
    body = {"prompt": "Mon, Tue, Wed,", "temperature": 0, "max_tokens": 12}
    tokens = server.post("/v1/completions", **body, logprobs=0)["choices"][0]["logprobs"]["tokens"]
    stop, whole = "".join(tokens[4:7]), "".join(tokens)
    plain, events = server.post("/v1/completions", **body, stop=stop), list(server.stream(**body, stop=stop))
    assert streamed_text(events) == text(plain) == whole[: whole.index(stop)] != ""
    assert events[-1]["choices"][0]["finish_reason"] == plain["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("character", ["龘", "🦉"])
def test_a_character_split_across_tokens_arrives_whole(server, hf_tokenizer, character):
    ids = hf_tokenizer.encode(character)
    assert len(set(ids)) == len(ids) > 1
    body = {"prompt": character * 12, "temperature": 0, "max_tokens": 3 * len(ids), "allowed_token_ids": ids}
    pieces = [event["choices"][0]["text"] for event in server.stream(**body)]
    assert pieces == [character] * 3
    assert text(server.post("/v1/completions", **body)) == character * 3


def test_special_tokens_are_added_once(tmp_path):
    tokenizer = save_sentencepiece_style(tmp_path / "model")
    save_tiny_llama(tmp_path / "model", vocab_size=len(tokenizer))
    messages, [the] = as_messages("The baker"), tokenizer.encode("the", add_special_tokens=False)
    with serve(tmp_path, model=tmp_path / "model") as server:
        reply = server.ready().chat(messages, max_tokens=1, return_token_ids=True)
        assert (
            reply["prompt_token_ids"]
            == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
        assert (reply["prompt_token_ids"].count(1), reply["usage"]["prompt_tokens"]) == (
            1,
            len(reply["prompt_token_ids"]),
        )
        rendered = server.post(f"{CHAT}/render", messages=messages)["token_ids"]
        assert server.post("/tokenize", messages=messages)["tokens"] == rendered == reply["prompt_token_ids"]
        for add, count in ((None, 1), (False, 0)):
            [choice] = server.complete("The", add_special_tokens=add, return_token_ids=True, max_tokens=0)["choices"]
            assert choice["prompt_token_ids"].count(1) == count
        # A continuation keeps the space before its first word, and a whole text does not.
        assert text(server.complete([the], echo=True, max_tokens=1, allowed_token_ids=[the])) == "the the"


def test_streamed_usage_over_several_prefill_chunks(server):
    body = {"messages": as_messages(prose(90, seed=1)), "max_tokens": 3, "ignore_eos": True, "seed": 1}
    options = {"include_usage": True, "continuous_usage_stats": True}
    events, plain = (
        list(server.stream(CHAT, **body, stream_options=options, cache_salt="a")),
        server.post(CHAT, **body, cache_salt="b"),
    )
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert plain["usage"]["prompt_tokens"] > 2 * 512
    assert {event["usage"]["prompt_tokens"] for event in events} == {plain["usage"]["prompt_tokens"]}
    assert (counts, counts[0], counts[-2]) == (sorted(counts), 0, 3)
    assert (events[-1]["choices"], events[-1]["usage"]) == ([], plain["usage"])


def test_the_prefix_cache_does_not_break_prompt_scoring(server, hf_tokenizer):
    prompt = hf_tokenizer.encode(prose(9, seed=2))[:70]
    first, second = (server.complete(prompt, echo=True, logprobs=1, max_tokens=0) for _ in range(2))
    scores = first["choices"][0]["logprobs"]["token_logprobs"]
    assert [score is None for score in scores] == [True] + [False] * 69
    assert first["choices"] == second["choices"]
    assert (text(first), first["usage"]["completion_tokens"]) == (hf_tokenizer.decode(prompt), 0)


@pytest.mark.parametrize("limit", [{"top_k": 1}, {"allowed_token_ids": [30000]}])
def test_no_infinity_reaches_the_json(server, limit):
    tops = server.complete("Hello", logprobs=5, max_tokens=3, **limit)["choices"][0]["logprobs"]["top_logprobs"]
    assert all(-9999 <= value <= 0 for top in tops for value in top.values())
    assert [len(top) >= 5 for top in tops] == [True] * 3


def test_seed_zero_is_a_seed(server):
    def story(seed):
        return text(server.complete("Once upon a time", seed=seed, temperature=1, max_tokens=24, ignore_eos=True))

    with ThreadPoolExecutor(5) as pool:
        beside, *unseeded = pool.map(story, [0, None, None, -1, -1])
    assert story(0) == story(0) == beside
    assert len({beside, *unseeded}) == 5


@pytest.mark.parametrize(
    "tiny", [{"temperature": 1e-6}, {"temperature": 1e-40}, {"temperature": 1e-4}, {"top_p": 1e-9}, {"top_p": 5e-324}]
)
def test_a_tiny_temperature_or_top_p_is_greedy(server, tiny):
    assert text(server.complete("Monday, Tuesday, Wednesday,", max_tokens=3, **tiny)) == " Thursday, Friday"


def test_bad_token_ids_never_reach_the_worker_or_disturb_others(server):
    body = {"prompt": [11, 12, 13], "seed": 1, "max_tokens": 60, "ignore_eos": True}
    expected = text(server.post("/v1/completions", **body))
    running = server.stream(**body)
    events = [next(running)]
    for token in (49152, -3):
        for bad in ({"prompt": [token]}, {"logit_bias": {token: 1}}, {"stop_token_ids": [token]}):
            assert server.http.post("/v1/completions", json=body | bad).status_code == 400
    assert streamed_text([*events, *running]) == expected


def test_null_is_absent_and_zero_is_a_value(server):
    nulls = dict.fromkeys(
        ["temperature", "top_p", "n", "stop", "max_tokens", "stream", "tool_choice", "tools", "model", "logprobs"]
    )
    body = {"seed": 4, "max_completion_tokens": 12}
    assert server.chat("Hello", **body, **nulls)["choices"] == server.chat("Hello", **body)["choices"]
    assert server.complete("Hello", **nulls, ignore_eos=True)["usage"]["completion_tokens"] == 16
    assert server.complete("Hello", logprobs=0, max_tokens=1)["choices"][0]["logprobs"] is not None


def test_content_parts_work_for_every_role(server, hf_tokenizer):
    def prompt(make_content):
        messages = [{"role": role, "content": make_content(role)} for role in ("system", "user", "assistant")]
        return hf_tokenizer.decode(server.chat(messages, max_tokens=1, return_token_ids=True)["prompt_token_ids"])

    two_parts = prompt(lambda role: [{"type": "text", "text": f"{role} {n}"} for n in (1, 2)])
    assert two_parts == prompt(lambda role: f"{role} 1\n{role} 2")
    assert "user\nuser 1\nuser 2<|im_end|>" in two_parts
    assert prompt(lambda role: [{"type": "text", "text": role}]) == prompt(lambda role: role)


def test_a_long_prompt_is_refused_with_its_size_and_the_limit(server):
    response = server.http.post("/v1/completions", json={"prompt": [5] * 9000, "stream": True})
    assert response.status_code == 400
    assert all(number in response.json()["error"]["message"] for number in ("9000", "8192"))


def test_a_callers_request_id_is_not_a_key(server):
    body = {"messages": as_messages("Count."), "request_id": "job-7", "seed": 1, "max_tokens": 60, "ignore_eos": True}
    kept, dropped = server.stream(CHAT, **body), server.stream(CHAT, **body)
    events = [next(kept), next(kept)]
    assert next(dropped)["id"] == events[0]["id"] == "chatcmpl-job-7"
    dropped.close()
    assert streamed_text([*events, *kept]) == server.post(CHAT, **body)["choices"][0]["message"]["content"]


@pytest.mark.parametrize("stream", [False, True])
def test_work_ends_when_the_client_hangs_up(server, shared_redis, stream):
    def load():
        [report] = shared_redis.loads()
        return report

    before = eventually(lambda: load()["num_running"] == 0 and load())
    body = json.dumps({"prompt": "Go", "n": 2, "max_tokens": 4000, "ignore_eos": True, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    head += "Content-Type: application/json\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall((head + body).encode())
        assert eventually(lambda: load()["num_running"] == 2 and load())["kv_cache_usage"] > 0
        assert (server.server_load(), shared_redis.held()) == (1, 2)
    after = eventually(lambda: load()["num_running"] == 0 and load())
    assert after["generated_tokens"] - before["generated_tokens"] < 2000
    assert (after["kv_cache_usage"], server.server_load(), shared_redis.held()) == (0, 0, 0)


def test_a_request_that_can_never_fit_does_not_block_the_queue(tmp_path, redis, quick_model):
    def ask(number):
        return text(server.complete([1000 + number] * 200, max_tokens=70, ignore_eos=True, seed=number))

    with serve(
        tmp_path, "--num-gpu-blocks-override", 16, "--dtype", "half", "--redis-url", redis.url, model=quick_model
    ) as server:
        response = server.ready().http.post("/v1/completions", json={"prompt": [5] * 600})
        assert (response.status_code, "512" in response.text) == (400, True)
        assert server.complete([5] * 500, max_tokens=100, ignore_eos=True)["usage"]["completion_tokens"] == 12
        greedy = text(server.complete("Monday,", max_tokens=3, temperature=0))
        for tiny in ({"temperature": 1e-6}, {"temperature": 1e-40}, {"top_p": 1e-9}):  # in half precision too
            assert text(server.complete("Monday,", max_tokens=3, **tiny)) == greedy != ""

        with ThreadPoolExecutor(8) as pool:  # two prompts fit together, and two whole sequences do not
            crowded = list(pool.map(ask, range(8)))
        eventually(lambda: redis.loads()[0]["preemptions"] > 0)
        assert crowded == [ask(number) for number in range(8)]
