import base64
import io
import math
import zipfile

import pytest
import torch

from tests.support.models import prose
from tests.support.processes import serve

OPTIONS = {"seed": 1, "max_tokens": 8, "logprobs": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("embeds"), "--enable-prompt-embeds", "--max-num-batched-tokens", 50) as process:
        yield process.ready()
        assert "Traceback" not in process.log, process.log


@pytest.fixture(scope="module")
def embed(hf_model, hf_tokenizer):
    return lambda text: hf_model.get_input_embeddings()(torch.tensor(hf_tokenizer.encode(text)))


def saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return base64.b64encode(buffer.getvalue()).decode()


def answers(reply):
    return [choice | {"index": None} for choice in reply["choices"]], reply["usage"]["prompt_tokens"]


def test_a_prompts_own_embeddings_give_its_answer(server, embed):
    texts = [prose(6, seed=1), prose(6, seed=2), "Hi", "Plain text"]
    tensors = [embed(texts[0]), embed(texts[1])[None].bfloat16(), embed(texts[2]).double().to_sparse()]
    reply = server.complete(texts[3], prompt_embeds=[saved(tensor) for tensor in tensors], n=2, **OPTIONS)
    assert answers(reply) == answers(server.complete(texts, n=2, **OPTIONS))


def test_the_prefix_cache_goes_by_their_content(server, embed):
    first, second = (embed(prose(9, seed=seed))[:70] for seed in (3, 4))
    replies = [server.complete(None, prompt_embeds=saved(tensor), **OPTIONS) for tensor in (first, second, first)]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 64]
    assert answers(replies[0]) == answers(replies[2]) != answers(replies[1])


def test_as_a_part_of_a_message(server, embed):
    parts = [
        {"type": "text", "text": "What is"},
        {"type": "prompt_embeds", "data": saved(embed(" the capital of"))},
        {"type": "text", "text": " France?"},
    ]
    assert answers(server.chat([{"role": "user", "content": parts}], **OPTIONS)) == answers(
        server.chat("What is the capital of France?", **OPTIONS)
    )


def zip_bomb():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("archive/data/0", bytes(257 << 20))
    return base64.b64encode(buffer.getvalue()).decode()


class NotATensor:
    pass


class HugeBytes:
    def __reduce__(self):
        return bytearray, (1 << 40,)


BAD = {
    "not base64": lambda: "a b",
    "not a tensor file": lambda: "AAAA",
    "cut off": lambda: saved(torch.ones(2, 576))[:2000],
    "the old format": lambda: saved(torch.ones(2, 576), _use_new_zipfile_serialization=False),
    "an object": lambda: saved(NotATensor()),
    "a huge bytearray": lambda: saved(HugeBytes()),
    "a list": lambda: saved([torch.ones(2, 576)]),
    "integers": lambda: saved(torch.ones(2, 576, dtype=torch.int32)),
    "the wrong width": lambda: saved(torch.ones(2, 575)),
    "the wrong rank": lambda: saved(torch.ones(2, 2, 576)),
    "a scalar": lambda: saved(torch.tensor(1.0)),
    "no rows": lambda: saved(torch.ones(0, 576)),
    "no values": lambda: saved(torch.ones(2, 576, device="meta")),
    "NaN": lambda: saved(torch.full((2, 576), math.nan)),
    "broadcast": lambda: saved(torch.ones(1, 1).expand(10**9, 576)),
    "sparse out of bounds": lambda: saved(
        torch.sparse_coo_tensor([[9999], [9999]], [1.0], (2, 576), check_invariants=False)
    ),
    "a zip bomb": zip_bomb,
}


@pytest.mark.parametrize("kind", BAD)
def test_an_unreadable_tensor_is_refused_before_any_event(server, kind):
    response = server.http.post("/v1/completions", json={"prompt_embeds": BAD[kind](), "stream": True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt_embeds")


@pytest.mark.parametrize(
    ("rows", "options"), [(2, {"echo": True}), (2, {"prompt_logprobs": 0}), (2, {"n": 1025}), (9000, {})]
)
def test_other_refusals(server, rows, options):
    body = {"prompt_embeds": saved(torch.ones(1, 576).expand(rows, 576))} | options
    assert server.http.post("/v1/completions", json=body).status_code == 400


def test_embeddings_are_released(server):
    """Ten of these would pass the limit on what a worker holds."""
    body = {
        "prompt_embeds": saved(torch.ones(1, 576).expand(100_000, 576)),
        "truncate_prompt_tokens": 1,
        "max_tokens": 0,
    }
    assert {server.http.post("/v1/completions", json=body).status_code for _ in range(11)} == {200}
