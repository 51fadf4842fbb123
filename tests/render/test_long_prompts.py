"""The work on a prompt follows what can be used of it, and ends with its caller."""

import json
import threading
from concurrent.futures import CancelledError

import pytest

from tercet.model.fetch import fetch_model
from tercet.runtime.errors import InvalidRequest
from tercet.runtime.settings import RenderSettings
from tercet.v1 import render_pb2 as pb
from tercet_render.renderer import Renderer
from tests.render.chats import user
from tests.support.models import prose

TEXT = (prose(500) * 200)[:2_000_000]


@pytest.fixture(scope="module")
def renderer(chat_folder):
    settings = RenderSettings(model=str(chat_folder))
    return Renderer(fetch_model(settings, weights=False), settings)


@pytest.fixture
def tokenized(renderer, monkeypatch):
    """The length of each text that reaches the tokenizer."""
    lengths, one, many = [], renderer.tokenizer.encode, renderer.tokenizer.encode_batch
    monkeypatch.setattr(renderer.tokenizer, "encode", lambda text, **o: lengths.append(len(text)) or one(text, **o))
    monkeypatch.setattr(
        renderer.tokenizer, "encode_batch", lambda texts: lengths.extend(map(len, texts)) or many(texts)
    )
    return lengths


def as_text(text):
    return pb.Input(text=text)


def as_chat(text):
    return pb.Input(messages_json=json.dumps([user(text)]).encode())


def request(renderer, *inputs, **limits):
    fingerprint = renderer.description.model.tokenizer_fingerprint
    return pb.EncodeRequest(tokenizer_fingerprint=fingerprint, inputs=inputs, limits={"context_len": 32768} | limits)


@pytest.mark.parametrize("given", [as_text, as_chat])
@pytest.mark.parametrize("only_tokenizing", [False, True])
def test_a_hopeless_prompt_is_read_only_as_far_as_the_limit(renderer, tokenized, given, only_tokenizing):
    with pytest.raises(InvalidRequest, match="more than 32768 tokens"):
        renderer.encode(request(renderer, given(TEXT), only_tokenizing=only_tokenizing))
    assert 0 < sum(tokenized) < 32768 * 8


@pytest.mark.parametrize("given", [as_text, as_chat])
@pytest.mark.parametrize("keep_start", [False, True])
def test_truncation_costs_what_it_keeps(renderer, tokenized, given, keep_start):
    [prompt] = renderer.encode(request(renderer, given(TEXT), keep_tokens=4000, keep_start=keep_start)).prompts
    assert 0 < sum(tokenized) < 4000 * 30
    [whole] = renderer.encode(request(renderer, given(TEXT[:50_000] if keep_start else TEXT[-50_000:]))).prompts
    assert prompt.token_ids == (whole.token_ids[:4000] if keep_start else whole.token_ids[-4000:])


def test_a_cancelled_request_stops_before_its_next_prompt(renderer, tokenized, monkeypatch):
    cancelled, encode = threading.Event(), renderer.tokenizer.encode
    monkeypatch.setattr(renderer.tokenizer, "encode", lambda text, **o: cancelled.set() or encode(text, **o))
    with pytest.raises(CancelledError):
        renderer.encode(request(renderer, *[as_text("word")] * 100), cancelled)
    assert tokenized == [4]


@pytest.mark.parametrize(("given", "field"), [(as_text, "prompt"), (as_chat, "messages")])
def test_a_refusal_in_a_batch_gives_the_index(renderer, given, field):
    with pytest.raises(InvalidRequest) as caught:
        renderer.encode(request(renderer, given("a"), given("b"), given("word " * 200), context_len=100))
    assert caught.value.message.startswith(f"{field}[2]: ")
