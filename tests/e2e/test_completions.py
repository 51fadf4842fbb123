from itertools import accumulate

import pytest
import torch

from tests.support.models import CHAT_MODEL, prose
from tests.support.processes import streamed_text

DAYS = "Monday, Tuesday, Wednesday,"


def only(reply):
    [choice] = reply["choices"]
    return choice


def test_the_openai_client(client):
    reply = client.completions.create(model=CHAT_MODEL, prompt=DAYS, temperature=0)
    assert reply.choices[0].text.startswith(" Thursday, Friday")
    assert (reply.id[:5], reply.object, reply.usage.completion_tokens) == ("cmpl-", "text_completion", 16)
    chunks = client.completions.create(model=CHAT_MODEL, prompt=DAYS, temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text


def test_the_four_forms_of_a_prompt(server, hf_tokenizer):
    texts, options = [DAYS, "Once upon"], {"seed": 3, "max_tokens": 6, "n": 2, "ignore_eos": True}
    ids = [hf_tokenizer.encode(text) for text in texts]
    one_by_one = [
        choice["text"] for prompt in (texts[0], ids[1]) for choice in server.complete(prompt, **options)["choices"]
    ]
    for prompts in (texts, ids):
        reply = server.complete(prompts, **options)
        assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(one_by_one))
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (sum(map(len, ids)), 24)


def test_more_choices_than_fit_in_a_step(server):
    choices = server.complete("A", n=300, max_tokens=1, seed=1)["choices"]
    assert [choice["index"] for choice in choices] == list(range(300))
    assert server.complete("A", n=5, max_tokens=1, seed=1)["choices"] == choices[:5]


def test_echo_scores_the_prompt_as_transformers_does(server, hf_model, hf_tokenizer):
    body = {"prompt": DAYS, "echo": True, "logprobs": 2, "max_tokens": 3, "seed": 1}
    choice = only(server.post("/v1/completions", **body))
    scores, ids = choice["logprobs"], hf_tokenizer.encode(choice["text"])
    expected = hf_model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert choice["text"].startswith(DAYS)
    assert "".join(scores["tokens"]) == choice["text"]
    assert scores["text_offset"] == [0, *accumulate(map(len, scores["tokens"][:-1]))]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    assert scores["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=0.05)
    for token, logprob, top in list(
        zip(scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True)
    )[1:]:
        assert top[token] == logprob
        assert len(top) in (2, 3)

    pieces = [only(event) for event in server.stream(**body)]
    assert pieces[0]["text"].startswith(DAYS)
    assert {name: [value for piece in pieces for value in piece["logprobs"][name]] for name in scores} == scores


def test_text_offset_indexes_the_text(server, hf_tokenizer):
    text = "Ebb 🦉 and flood"
    expected = [start for start, _ in hf_tokenizer(text, return_offsets_mapping=True)["offset_mapping"]]
    for prompt in (text, hf_tokenizer.encode(text)):
        body = {"prompt": prompt, "echo": True, "logprobs": 0, "guided_regex": "🦉 ebb", "seed": 1}
        choice = only(server.post("/v1/completions", **body))
        tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
        assert (offsets[: len(expected)], offsets[-1]) == (expected, len(choice["text"]))
        whole = [(token, at) for token, at in zip(tokens[:-1], offsets, strict=False) if "\ufffd" not in token]
        assert all(choice["text"].startswith(token, at) for token, at in whole)
        assert [at for event in server.stream(**body) for at in only(event)["logprobs"]["text_offset"]] == offsets


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_samples_share_their_prompts_scores(quick_server, max_tokens):
    prompts = [list(range(100 + max_tokens, 420)), list(range(500 + max_tokens, 820))]
    body = {"prompt": prompts, "n": 10, "max_tokens": max_tokens, "echo": True, "logprobs": 1, "seed": 1}
    choices = quick_server.post("/v1/completions", **body, prompt_logprobs=1)["choices"]
    alone = quick_server.post("/v1/completions", **body | {"n": 1}, prompt_logprobs=1)["choices"]
    assert [choice["prompt_logprobs"] for choice in choices] == [
        one["prompt_logprobs"] for one in alone for _ in range(10)
    ]
    streamed = [[] for _ in choices]
    for piece in map(only, quick_server.stream(**body)):
        streamed[piece["index"]] += piece["logprobs"]["token_logprobs"]
    assert streamed == [choice["logprobs"]["token_logprobs"] for choice in choices]


def test_logprobs_and_prompt_logprobs_keep_their_own_sizes(server):
    choice = only(server.complete(DAYS, echo=True, logprobs=0, prompt_logprobs=4, max_tokens=1))
    assert {len(top) for top in choice["logprobs"]["top_logprobs"][1:]} == {1}
    assert {len(entry) for entry in choice["prompt_logprobs"][1:]} <= {4, 5}


def test_echo_with_ids(server, hf_tokenizer):
    ids = hf_tokenizer.encode(DAYS)
    assert only(server.complete(ids, echo=True, max_tokens=1, temperature=0))["text"] == f"{DAYS} Thursday"
    choice = only(server.complete(DAYS, echo=True, max_tokens=1, temperature=0, return_token_ids=True))
    assert (choice["text"], choice["prompt_token_ids"], choice["token_ids"]) == (
        " Thursday",
        ids,
        hf_tokenizer.encode(" Thursday"),
    )


def test_stops(server, hf_tokenizer):
    def stopped(**options):
        reply = server.complete(DAYS, temperature=0, **options)
        return (
            only(reply)["text"],
            only(reply)["finish_reason"],
            only(reply)["stop_reason"],
            reply["usage"]["completion_tokens"],
        )

    [friday] = hf_tokenizer.encode(" Friday")
    assert stopped(stop="rid") == (" Thursday, F", "stop", "rid", 3)
    assert stopped(stop=["never", "y, F"], include_stop_str_in_output=True) == (" Thursday, F", "stop", "y, F", 3)
    assert stopped(stop_token_ids=[friday]) == (" Thursday,", "stop", friday, 3)
    assert stopped(stop=", Friday night", max_tokens=3) == (" Thursday, Friday", "length", None, 3)


@pytest.mark.parametrize("as_ids", [False, True])
def test_truncation(server, hf_tokenizer, as_ids):
    text = prose(800)
    ids = hf_tokenizer.encode(text)

    def kept(**options):
        return only(server.complete(ids if as_ids else text, return_token_ids=True, **options))["prompt_token_ids"]

    assert kept(truncate_prompt_tokens=9, max_tokens=1) == ids[-9:]
    assert kept(truncate_prompt_tokens=9, max_tokens=1, truncation_side="right") == ids[:9]
    assert kept(truncate_prompt_tokens=-1, max_tokens=8180, stop_token_ids=[7], allowed_token_ids=[7]) == ids[-12:]
    assert only(server.complete(text, truncate_prompt_tokens=4, max_tokens=0, echo=True))[
        "text"
    ] == hf_tokenizer.decode(ids[-4:])


def test_stream_interval(server):
    events = list(server.stream(prompt=DAYS, temperature=0, max_tokens=7, stream_interval=3, return_token_ids=True))
    assert [len(only(event)["token_ids"]) for event in events] == [3, 3, 1]


def test_what_ktransformers_clients_expect(server):
    events = list(server.stream(prompt=DAYS, model=CHAT_MODEL, max_completion_tokens=2, temperature=0))
    assert streamed_text(events) == "".join(only(event)["text"] for event in events) == " Thursday,"
    assert server.complete(DAYS, max_tokens=1, max_completion_tokens=5)["usage"]["completion_tokens"] == 1

    nothing = server.complete(DAYS, max_tokens=0)
    assert (only(nothing)["text"], only(nothing)["finish_reason"], nothing["usage"]["completion_tokens"]) == (
        "",
        "length",
        0,
    )

    error = server.http.post("/v1/completions", json={"prompt": DAYS, "top_p": 1.5}).json()
    fields = {
        "message": "top_p is 1.5; the allowed range is [0, 1].",
        "type": "BadRequestError",
        "param": "top_p",
        "code": 400,
    }
    assert error == {"error": fields, "object": "error", **fields}
