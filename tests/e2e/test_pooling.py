"""The pooling routes of one server with several real models, against sentence-transformers and transformers."""

import base64
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import tiktoken
import torch
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

from tercet.model.fetch import fetch_folder
from tests.support.models import prose
from tests.support.pooling_texts import save_with_tokenizer
from tests.support.processes import Tercet, eventually

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TAGGER = "dslim/bert-base-NER"
TOKENS = "tokens"  # the embedder again, for a vector per token, as a Matryoshka model with a chat template
SAVED = "saved"  # a tiny language model that sentence-transformers saved with prompts, and whose inputs are truncated

TEXTS = ["tea", "a pot of green tea", "Ünïcode 龘 and 🦉!", " \n", prose(3), prose(12, seed=1)]
LONG = prose(32)
QUERY = "How is green tea brewed?"
DOCUMENTS = ["Gravel is crushed rock.", "Steep green tea for two minutes at 80 degrees.", "", "Tea is a drink."]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}{{ 'reply:' if add_generation_prompt }}"


def downloaded(model):
    return str(fetch_folder(model, weights=True))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    base = save_with_tokenizer(tmp_path_factory.mktemp("base"), "llama", "flat", "AutoModelForCausalLM")
    prompts = {"query": "Find: ", "document": "Text: ", "topic": "Topic: "}
    model = SentenceTransformer(
        str(base), device="cpu", prompts=prompts, default_prompt_name="topic", similarity_fn_name="euclidean"
    )
    model.save(str(folder := tmp_path_factory.mktemp("saved")), create_model_card=False)
    return model, str(folder)


@pytest.fixture(scope="module")
def pool(tmp_path_factory, saved):
    folder = tmp_path_factory.mktemp("pooling")
    source = shutil.copytree(Path(__file__).parents[2] / "examples/entities_plugin", folder / "source")
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, source], check=True)
    again = downloaded(EMBEDDER)
    own = {
        TAGGER: {"io_processor_plugin": "entities"},
        saved[1]: {"served_model_name": [SAVED], "pooler_config": {"truncate_prompt_tokens": -1}},
        again: {
            "served_model_name": [TOKENS],
            "pooler_config": {"task": "token_embed"},
            "hf_overrides": {"matryoshka_dimensions": [8, 384]},
            "chat_template": TEMPLATE,
        },
    }
    arguments = [EMBEDDER, CLASSIFIER, RERANKER, TAGGER, again, saved[1], "--per-model", json.dumps(own)]
    path = os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))
    with Tercet(folder, "serve", *arguments, environment={"PYTHONPATH": path}) as process:
        yield process.ready()
        assert "Traceback" not in process.log, process.log


@pytest.fixture(scope="module")
def embedder():
    return SentenceTransformer(downloaded(EMBEDDER), device="cpu")


@pytest.fixture(scope="module")
def reranker():
    return CrossEncoder(downloaded(RERANKER), device="cpu")


@pytest.fixture(scope="module")
def tagger():
    return pipeline("token-classification", downloaded(TAGGER), aggregation_strategy="first", device="cpu")


def test_langchain_embeds(pool, embedder):
    """Unless told not to check lengths, it would send the ids of OpenAI's own tokenizer."""
    client = OpenAIEmbeddings(model=EMBEDDER, base_url=f"{pool.url}/v1", api_key="-", check_embedding_ctx_length=False)
    np.testing.assert_allclose(client.embed_documents(TEXTS), embedder.encode(TEXTS), atol=1e-3)
    np.testing.assert_allclose(client.embed_query(QUERY), embedder.encode(QUERY), atol=1e-3)


@pytest.mark.parametrize("model", [EMBEDDER, SAVED])
def test_langchains_default_of_openais_ids_is_refused_with_the_remedy(pool, model, monkeypatch):
    """OpenAI's vocabulary would have to be downloaded, so one of single bytes stands in for it."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda _: encoding)
    client = OpenAIEmbeddings(model=model, base_url=f"{pool.url}/v1", api_key="-")
    for text in (QUERY, LONG):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            client.embed_query(text)


def embed(pool, given, **body):
    return [np.array(item["embedding"]) for item in pool.post("/v1/embeddings", input=given, **body)["data"]]


def scores(pool, **body):
    return [item["score"] for item in pool.post("/score", **body)["data"]]


def unit(vectors):
    return np.asarray(vectors) / np.linalg.norm(vectors, axis=-1, keepdims=True)


def assert_alike(found, expected):
    assert np.shape(found) == np.shape(expected)
    assert (unit(found) * unit(expected)).sum(-1).min() > 0.9999


def token_vectors(embedder, text):
    return embedder.encode(text, output_value="token_embeddings").numpy()


def test_embeddings_match_sentence_transformers(pool, embedder):
    reply = pool.post("/v1/embeddings", input=TEXTS, request_id="mine")
    vectors = [item.pop("embedding") for item in reply["data"]]
    assert_alike(vectors, embedder.encode(TEXTS))
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-4)
    count = sum(map(len, embedder.tokenizer(TEXTS)["input_ids"]))
    assert isinstance(reply.pop("created"), int)
    assert reply.pop("system_fingerprint").startswith("fp_")
    assert reply == {
        "id": "embd-mine",
        "object": "list",
        "model": EMBEDDER,
        "data": [{"index": index, "object": "embedding"} for index in range(len(TEXTS))],
        "usage": {"prompt_tokens": count, "total_tokens": count, "completion_tokens": 0},
    }


def test_the_openai_client_sends_text_or_ids(pool, embedder):
    client = openai.OpenAI(base_url=f"{pool.url}/v1", api_key="unused", max_retries=0)
    token_ids, expected = embedder.tokenizer(TEXTS)["input_ids"], embedder.encode(TEXTS)
    for given, count in ((TEXTS, len(TEXTS)), (token_ids, len(TEXTS)), (TEXTS[0], 1), (token_ids[0], 1)):
        reply = client.embeddings.create(model=EMBEDDER, input=given)
        assert_alike([item.embedding for item in reply.data], expected[:count])


@pytest.mark.parametrize("endianness", ["native", "big", "little"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("float32", torch.float32),
        ("float16", torch.float16),
        ("bfloat16", torch.bfloat16),
        ("fp8_e4m3", torch.float8_e4m3fn),
        ("fp8_e5m2", torch.float8_e5m2),
    ],
)
def test_binary_forms_are_torchs_casts_of_the_floats(pool, name, dtype, endianness):
    texts = ["tea", "a pot of green tea"]
    for path, model, key in (("/v1/embeddings", EMBEDDER, "embedding"), ("/pooling", TOKENS, "data")):
        body = {"model": model, "input": texts, "embed_dtype": name, "endianness": endianness, "request_id": "é\r\n"}
        floats = pool.post(path, **body)
        tensors = [torch.tensor(item[key]) for item in floats["data"]]
        words = [tensor.to(dtype).view(torch.uint8).reshape(-1, dtype.itemsize) for tensor in tensors]
        swap = endianness not in ("native", sys.byteorder)
        expected = [(word.flip(1) if swap else word).numpy().tobytes() for word in words]

        encoded = pool.post(path, **body, encoding_format="base64")["data"]
        assert [base64.b64decode(item[key]) for item in encoded] == expected
        bare, described = (pool.http.post(path, json=body | {"encoding_format": f}) for f in ("bytes_only", "bytes"))
        assert bare.content == described.content == b"".join(expected)
        assert bare.headers["content-type"] == "application/octet-stream"
        assert "metadata" not in bare.headers
        metadata = json.loads(described.headers["metadata"])
        assert (metadata["id"], metadata["model"]) == (floats["id"], model)
        assert metadata["usage"] | {"completion_tokens": 0} == floats["usage"]
        for item, tensor, data in zip(metadata["data"], tensors, expected, strict=True):
            assert described.content[item["start"] : item["end"]] == data
            assert (item["shape"], item["embed_dtype"], item["endianness"]) == (list(tensor.shape), name, endianness)


def test_truncation_is_the_models_own(pool, embedder):
    token_ids = embedder.tokenizer(LONG)["input_ids"]
    assert len(token_ids) > 300
    reply = pool.post("/v1/embeddings", input=LONG, truncate_prompt_tokens=-1)
    assert reply["usage"]["prompt_tokens"] == 256
    assert_alike(reply["data"][0]["embedding"], embedder.encode(LONG))
    for given in (LONG, token_ids):
        for side, kept in (("right", token_ids[1:9]), ("left", token_ids[-9:-1])):
            found = embed(pool, given, truncate_prompt_tokens=10, truncation_side=side)
            assert_alike(found, embed(pool, [token_ids[0], *kept, token_ids[-1]]))
    error = pool.http.post("/v1/embeddings", json={"input": LONG}).json()["error"]
    assert error["param"] == "input_tokens"
    assert f"{len(token_ids)} tokens, and the context holds 256" in error["message"]


def test_a_folder_of_sentence_transformers_gives_its_vectors_and_similarities(pool, saved):
    model, texts = saved[0], ["tea", QUERY, LONG]
    assert_alike(embed(pool, texts, model=SAVED), model.encode(texts))
    assert_alike(embed(pool, texts, model=SAVED, prompt_name="query"), model.encode(texts, "query"))
    assert_alike(embed(pool, texts, model=SAVED, input_type="search_document"), model.encode_document(texts))
    assert_alike(embed(pool, texts, model=SAVED, instruction="Sum up."), model.encode(texts, prompt="Sum up."))
    expected = model.similarity(model.encode_query("tea"), model.encode_document(texts))[0].tolist()
    assert scores(pool, model=SAVED, queries="tea", documents=texts) == pytest.approx(expected, abs=0.02)
    token_ids = model.preprocess(["tea"])["input_ids"].tolist()
    assert_alike(embed(pool, token_ids, model=SAVED, add_special_tokens=False), model.encode(["tea"], prompt=""))


def test_the_operator_may_have_long_inputs_truncated(pool):
    passages = ["tea"] * 217 + [LONG]
    message = refusal(pool, "/v1/embeddings", {"input": passages})["message"]
    assert message.startswith("input 217 has")
    assert """--pooler-config '{"truncate_prompt_tokens": -1}'""" in message
    assert pool.post("/v1/embeddings", model=SAVED, input=LONG)["usage"]["prompt_tokens"] == 80
    assert pool.post("/v1/embeddings", model=SAVED, input=LONG, truncate_prompt_tokens=9)["usage"]["prompt_tokens"] == 9


def test_every_reply_names_the_version_of_its_model(pool):
    def version(path, model, **body):
        return pool.post(path, model=model, **body)["system_fingerprint"]

    embedder = version("/v1/embeddings", EMBEDDER, input="a")
    assert embedder == version("/pooling", EMBEDDER, input="b") == version("/score", EMBEDDER, **PAIR)
    for encoding in ("bytes", "bytes_only"):
        response = pool.http.post("/v1/embeddings", json={"input": "a", "encoding_format": encoding})
        assert response.headers["x-system-fingerprint"] == embedder
    others = version("/classify", CLASSIFIER, input="a"), version("/rerank", RERANKER, query="a", documents="b")
    assert len({None, embedder, *others, version("/pooling", TAGGER, data={"text": "a"})}) == 5


def test_a_query_is_answered_while_its_tenants_bulk_calls_run(pool):
    body = {"model": SAVED, "input": [[3 + n % 200, 3 + n // 200] * 40 for n in range(2048)]}
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(pool.post, "/pooling", **body) for _ in range(2)]
        eventually(lambda: pool.metric("vllm:num_requests_waiting", model_name=SAVED) > 1000)
        embed(pool, "tea", model=SAVED)
        assert not all(call.done() for call in calls)
        assert [len(call.result()["data"]) for call in calls] == [2048] * 2
    assert pool.metric("vllm:request_queue_time_seconds_sum", model_name=SAVED) > 0


def test_harmless_requests_are_served(pool):
    reply = pool.post("/rerank", query="tea", documents=[])
    assert (reply["results"], reply["usage"]["total_tokens"]) == ([], 0)
    expected = pool.post("/rerank", query=QUERY, documents=DOCUMENTS)["results"]
    objects = [{"text": text, "id": 7} for text in DOCUMENTS]
    assert (
        pool.post("/rerank", query=QUERY, documents=objects, rank_fields=["text"], instruction="")["results"]
        == expected
    )
    fields = {"dimensions": 384, "input_type": "query", "chat_template_kwargs": {"enable_thinking": False}}
    np.testing.assert_array_equal(embed(pool, QUERY, **fields), embed(pool, QUERY))


def test_an_input_may_fill_the_context_or_be_padded_to_it(pool):
    assert pool.post("/v1/embeddings", input="tea " * 254)["usage"]["prompt_tokens"] == 256
    assert_alike(
        embed(pool, "tea", padding="max_length"),
        embed(pool, "[CLS] tea [SEP]" + "[PAD]" * 253, add_special_tokens=False),
    )


def test_conversations(pool):
    chats = [[{"role": "user", "content": "tea?"}], [{"role": "user", "content": [{"type": "text", "text": "[SEP]"}]}]]
    expected = embed(pool, ["user: tea?", "user: [ SEP ]"], model=TOKENS, add_special_tokens=False)
    for body in ({"input": chats}, {"messages": chats}, {"input": chats[0]}, {"messages": chats[0]}):
        items = pool.post("/v1/embeddings", model=TOKENS, **body)["data"]
        assert len(items) == (2 if chats in body.values() else 1)
        for item, matrix in zip(items, expected, strict=False):
            assert_alike(item["embedding"], matrix)
    reply = pool.post("/pooling", model=TOKENS, messages=chats[0], add_generation_prompt=True, add_special_tokens=True)
    assert_alike(reply["data"][0]["data"], embed(pool, "user: tea? reply:", model=TOKENS)[0])


def test_dimensions_cut_before_normalising(pool, embedder):
    raw = token_vectors(embedder, QUERY)[:, :8]
    assert embed(pool, QUERY, model=TOKENS, dimensions=8)[0] == pytest.approx(unit(raw), abs=0.005)
    reply = pool.post("/pooling", task="token_embed", input=QUERY, dimensions=8, use_activation=False)
    assert (reply["id"][:8], reply["data"][0]["object"]) == ("pooling-", "pooling")
    assert np.array(reply["data"][0]["data"]) == pytest.approx(raw, abs=0.01)


def test_vectors_for_every_token_of_64_long_texts(pool, embedder):
    texts = [prose(30, seed) for seed in range(64)]
    body = {"model": TOKENS, "input": texts, "truncate_prompt_tokens": -1}
    reply = pool.post("/pooling", **body, encoding_format="base64")
    matrices = np.frombuffer(b"".join(base64.b64decode(item["data"]) for item in reply["data"]), "<f4")
    matrices = matrices.reshape(64, 256, 384)
    assert_alike(matrices[-1], token_vectors(embedder, texts[-1]))
    floats = pool.post("/pooling", **body | {"input": texts[:2]})["data"]
    assert_alike([item["data"] for item in floats], matrices[:2])
    refusal = pool.http.post("/pooling", json=body | {"input": texts * 6})
    assert refusal.status_code == 400
    assert f"the most is {32 << 20}" in refusal.json()["error"]["message"]


def test_classes_match_transformers(pool):
    texts = ["Loved it", "A dull, tiresome film.", "It was a film.", prose(5)]
    expected = pipeline("text-classification", downloaded(CLASSIFIER), top_k=None, device="cpu")(texts)
    reply = pool.post("/classify", input=texts)
    assert (reply["id"][:9], reply["model"]) == ("classify-", CLASSIFIER)
    for index, (item, ranked) in enumerate(zip(reply["data"], expected, strict=True)):
        probs = pytest.approx([entry["score"] for entry in sorted(ranked, key=lambda e: e["label"])], abs=0.005)
        assert item == {"index": index, "label": ranked[0]["label"], "probs": probs, "num_classes": 2}
    logits = torch.tensor([item["probs"] for item in pool.post("/classify", input=texts, use_activation=False)["data"]])
    assert logits.min() < 0
    assert logits.softmax(-1).numpy() == pytest.approx(np.array([item["probs"] for item in reply["data"]]), abs=1e-4)


def test_token_labels_match_transformers(pool, tagger):
    texts = ["Wolfgang lives in Berlin and works for Siemens.", "Tromsø"]
    for item, text in zip(pool.post("/pooling", model=TAGGER, input=texts)["data"], texts, strict=True):
        expected = tagger.model(**tagger.tokenizer(text, return_tensors="pt")).logits[0].softmax(-1).detach().numpy()
        assert np.array(item["data"]) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_reranking_matches_cross_encoder(pool, reranker, path):
    documents = [*DOCUMENTS, DOCUMENTS[1]]
    expected = reranker.predict([(QUERY, document) for document in DOCUMENTS]).tolist()
    expected.append(expected[1])
    reply = pool.post(path, query=QUERY, documents=documents)
    count = sum(map(len, reranker.tokenizer([QUERY] * 5, documents)["input_ids"]))
    assert (reply["model"], reply["usage"]) == (RERANKER, {"prompt_tokens": count, "total_tokens": count})
    assert reply["results"] == [
        {"index": i, "document": {"text": documents[i]}, "relevance_score": pytest.approx(expected[i], abs=0.005)}
        for i in sorted(range(5), key=lambda i: -expected[i])
    ]
    [best] = pool.post(path, query=QUERY, documents=documents, top_n=1, return_documents=False)["results"]
    assert best == {"index": 1, "relevance_score": pytest.approx(expected[1], abs=0.005)}


def test_scores_under_every_name_and_pairing(pool, reranker):
    expected = pytest.approx(reranker.predict([(QUERY, DOCUMENTS[1]), ("rock", DOCUMENTS[0])]), abs=0.005)
    first, second = [QUERY, {"content": [{"type": "text", "text": "rock"}]}], DOCUMENTS[1::-1]
    for names in (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")):
        assert scores(pool, **dict(zip(names, (first, second), strict=True))) == expected
    [item] = pool.post("/v1/score", text_1=first[1], text_2=second[1])["data"]
    assert item == {"index": 0, "object": "score", "score": pytest.approx(expected.expected[1], abs=0.005)}


def test_long_pairs_are_cut_as_cross_encoder_does(pool, reranker):
    pairs = [(QUERY, prose(60)), (prose(30, 1), prose(40, 2))]
    queries, documents = zip(*pairs, strict=True)
    found = scores(pool, queries=queries, documents=documents, truncate_prompt_tokens=-1)
    assert found == pytest.approx(reranker.predict(pairs), abs=0.005)
    found = scores(pool, queries=QUERY, documents=DOCUMENTS[0], max_tokens_per_query=4, max_tokens_per_doc=2)
    assert found == pytest.approx(reranker.predict([("How is green tea", "Gravel is")]), abs=0.005)


def test_embedders_score_by_cosine_and_max_sim(pool, embedder):
    cosines = embedder.encode(DOCUMENTS) @ embedder.encode(QUERY)
    assert scores(pool, model=EMBEDDER, queries=QUERY, documents=DOCUMENTS) == pytest.approx(cosines, abs=0.005)
    query, *documents = (unit(token_vectors(embedder, text)) for text in [QUERY, *DOCUMENTS])
    sums = [(query @ document.T).max(1).sum() for document in documents]
    assert scores(pool, model=TOKENS, queries=QUERY, documents=DOCUMENTS) == pytest.approx(sums, abs=0.005)


def test_the_example_plugin_finds_entities(pool, tagger):
    text = "🦉 Angela Merkel met engineers of Siemens Energy in Tromsø, north of New York."
    reply = pool.post("/pooling", model=TAGGER, data={"text": text}, request_id="7", encoding_format="bytes")
    assert reply.keys() == {"request_id", "created_at", "system_fingerprint", "data"}
    assert reply["request_id"] == "pooling-7"
    expected = [
        {"label": e["entity_group"], "text": text[e["start"] : e["end"]], "start": e["start"], "end": e["end"]}
        | {"score": pytest.approx(e["score"], abs=0.005)}
        for e in tagger(text)
    ]
    assert len(expected) == 4
    assert reply["data"] == {"entities": expected}

    long = f"{prose(52)} {text}"
    assert len(tagger.tokenizer.tokenize(long)) > 512
    last = pool.post("/pooling", model=TAGGER, data={"text": long})["data"]["entities"][-1]
    assert (last["label"], long[last["start"] : last["end"]]) == ("LOC", "New York")
    assert pool.post("/pooling", model=TAGGER, data={"text": ""})["data"] == {"entities": []}


@pytest.mark.parametrize("model", [EMBEDDER, TAGGER])
def test_wordpiece_tokenizes_and_detokenizes(pool, embedder, tagger, model):
    tokenizer, text = (embedder if model == EMBEDDER else tagger).tokenizer, "Unbelievably, Tromsø has teapots."
    token_ids = pool.post("/tokenize", model=model, prompt=text)["tokens"]
    assert token_ids == tokenizer.encode(text)
    assert pool.post("/detokenize", model=model, tokens=token_ids)["prompt"] == tokenizer.decode(token_ids)


IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
MANY = ["a"] * 2049
PAIR = {"queries": "a", "documents": "b"}
REFUSALS = [
    *[("/pooling", {"input": "a", "task": task}, "task", "task") for task in ("classify!", "score", "encode")],
    ("/pooling", {"model": EMBEDDER, "input": "a", "task": "classify"}, "task", "embed"),
    ("/pooling", {"data": {"text": "a"}}, "task", "plugin"),
    ("/pooling", {"input": "a", "task": "plugin"}, "task", "plugin"),
    ("/pooling", {"model": TAGGER, "input": "a", "task": "plugin"}, "data", "data"),
    ("/pooling", {"model": TAGGER, "data": 5}, "data", "a string"),
    ("/pooling", {"model": TAGGER, "data": {"text": "a" * 200_001}}, "data", "200000"),
    ("/pooling", {"model": TAGGER, "data": {"text": "a b c"}, "truncate_prompt_tokens": 3}, "data", "truncate"),
    *[
        (path, body, param, word)
        for path in ("/v1/embeddings", "/pooling", "/classify")
        for body, param, word in [
            ({"input": "a", "normalize": False}, "normalize", "use_activation"),
            ({"input": MANY}, "input", "2048"),
            ({"input": [[5]] * 2049}, "input", "2048"),
            *[
                ({"input": "a", "truncate_prompt_tokens": k}, "truncate_prompt_tokens", "truncate")
                for k in (513, 2, 0, -2)
            ],
            ({"input": "a " * 600}, "input_tokens", "602 tokens"),
            ({"input": [[5], [5] * 600], "add_special_tokens": False}, "input_tokens", "input 1 has 600 tokens"),
            ({"input": "a " * 500_000}, "input_text", "context"),
            *[({"input": empty}, None, "empty") for empty in (None, "", [], [[]], ["a", ""])],
            ({"messages": []}, None, "empty"),
            ({"input": " ", "add_special_tokens": False}, None, "no tokens"),
            *[({"input": [[101, 102], [101, token_id, 102]]}, "input", "input 1 holds") for token_id in (-3, 30522)],
            *[
                ({"input": "a", name: value}, name, "would not reach the model")
                for name, value in [
                    ("instruction", "Be brief."),
                    ("chat_template", "{{ messages }}"),
                    ("chat_template_kwargs", {"topic": "tea"}),
                    ("add_generation_prompt", True),
                ]
            ],
            ({"input": "a", "prompt_name": "topic"}, "prompt_name", "query, document"),
            ({"input": "a", "messages": [{"role": "user", "content": "a"}]}, "input", "both"),
            ({"messages": [{"role": "user", "content": IMAGE}]}, "messages", "image_url"),
        ]
    ],
    ("/v1/embeddings", {"input": [[{"role": "user", "content": IMAGE}]]}, "input", "input 0: "),
    ("/v1/embeddings", {"messages": [[{"role": "user", "content": "a"}]] * 2049}, "messages", "2048"),
    ("/v1/embeddings", {"model": TOKENS, "messages": [{"role": "user", "content": LONG}]}, "input_tokens", "256"),
    ("/v1/embeddings", {"input": ["a"] * 1024, "encoding_format": "bytes"}, "encoding_format", "bytes_only"),
    (
        "/v1/embeddings",
        {"messages": [[{"role": "user", "content": "a"}]] * 1024, "chat_template_kwargs": {"a": "a" * 40_000}},
        "input_text",
        "chat_template_kwargs",
    ),
    ("/v1/embeddings", {"input": "a", "dimensions": 8}, None, "Matryoshka"),
    *[("/v1/embeddings", {"model": TOKENS, "input": "a", "dimensions": d}, None, "[8, 384]") for d in (0, 9, 385)],
    ("/pooling", {"model": CLASSIFIER, "input": "a", "dimensions": 1}, None, "dimensions"),
    ("/score", {"queries": ["a", "b"], "documents": ["a", "b", "c"]}, None, "N:N"),
    ("/score", {"queries": ["a", "b"], "documents": "a"}, None, "N:N"),
    ("/score", {"text_1": [], "text_2": "a"}, None, "text_1 is empty"),
    ("/score", {"text_1": "a", "documents": "a"}, None, "text_1 and text_2"),
    ("/score", {"text_1": "a", "text_2": MANY}, "text_2", "2048"),
    ("/score", PAIR | {"documents": {"content": IMAGE}}, "documents", "image_url"),
    ("/score", PAIR | {"documents": "a " * 600}, "input_tokens", "604 tokens"),
    ("/score", PAIR | {"max_tokens_per_doc": -1}, "max_tokens_per_doc", "range"),
    ("/score", PAIR | {"truncate_prompt_tokens": 513}, "truncate_prompt_tokens", "512"),
    ("/score", PAIR | {"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs", "--chat-template"),
    ("/score", PAIR | {"normalize": True}, "normalize", "use_activation"),
    ("/score", PAIR | {"dimensions": 8}, None, "Matryoshka"),
    ("/score", PAIR | {"max_tokens_per_doc": 513, "truncation_side": "left"}, "max_tokens_per_doc", "left"),
    ("/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "rank_fields", "text"),
    *[
        ("/rerank", {"model": model, "query": "a"} | body, param, word)
        for model, name in ((RERANKER, "Pair"), (EMBEDDER, "documents"))
        for body, param, word in [
            ({"documents": ["b"], "instruction": "Be strict."}, "instruction", "would not reach the model"),
            ({"documents": ["b", "b", "c " * 600]}, "input_tokens", f"{name} 2 has"),
            ({"documents": ["b", {"content": IMAGE}]}, "documents", "documents 1: "),
        ]
    ],
    ("/v1/embeddings", {"model": SAVED, "input": "a", "input_type": "clustering"}, "input_type", "topic"),
    ("/v1/embeddings", {"model": SAVED, "input": [5], "prompt_name": "query"}, "prompt_name", "not texts"),
    ("/pooling", {"model": TAGGER, "data": {"text": "a"}, "instruction": "b"}, "instruction", "plugin"),
    ("/rerank", {"query": "a", "documents": MANY}, "documents", "2048"),
    ("/rerank", {"query": "a", "documents": "b", "top_n": -1}, "top_n", "range"),
]


def refusal(pool, path, body):
    response = pool.http.post(path, json=body)
    assert response.status_code != 200, (path, str(body)[:200])
    error = response.json()["error"]
    assert response.status_code == error["code"]
    return error


@pytest.mark.parametrize(("path", "body", "param", "word"), REFUSALS, ids=lambda value: str(value)[:40])
def test_broken_rules(pool, path, body, param, word):
    error = refusal(pool, path, body)
    assert (error["code"], error["type"], error["param"]) == (400, "BadRequestError", param)
    assert word in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/embeddings", {"input": ["a", 1]}, "body.input.1"),
        ("/v1/embeddings", {"input": {"a": 1}}, "body.input"),
        ("/v1/embeddings", {"messages": "a"}, "body.messages"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "int8"}, "body.embed_dtype"),
        ("/classify", {"input": [{"role": "user", "content": "a"}]}, "body.input"),
        ("/rerank", {"documents": ["a"]}, "body.query"),
        ("/rerank", {"query": "a", "documents": [{"content": [{"type": "text"}]}]}, "body.documents.0"),
    ],
)
def test_wrong_shapes(pool, path, body, param):
    error = refusal(pool, path, body)
    assert (error["code"], error["type"], error["param"]) == (400, "Bad Request", param)


@pytest.mark.parametrize(
    ("path", "unfit"),
    [
        ("/v1/embeddings", [CLASSIFIER, TAGGER]),
        ("/classify", [EMBEDDER, TAGGER]),
        ("/score", [CLASSIFIER, TAGGER]),
        ("/rerank", [CLASSIFIER, TAGGER]),
        ("/pooling", []),
        ("/v1/completions", [EMBEDDER]),
    ],
)
def test_models_that_are_unknown_or_have_another_task(pool, path, unfit):
    body = PAIR | {"input": "a", "query": "a", "prompt": "a"}
    error = refusal(pool, path, body | {"model": "nobody"})
    assert (error["code"], error["type"], error["param"]) == (404, "NotFoundError", "model")
    for model in unfit:
        error = refusal(pool, path, body | {"model": model})
        assert (error["code"], error["type"], error["param"]) == (501, "NotImplementedError", None)


def test_what_is_not_built_says_so_and_the_server_goes_on(pool):
    assert refusal(pool, "/v2/embed", {"texts": ["a"]})["code"] == 501
    assert refusal(pool, "/v1/embeddings", {"messages": [{"role": "user", "content": "a"}]})["code"] == 501
    assert len(embed(pool, "tea", dimensions=None, use_activation=None, padding=None, user="u")[0]) == 384
    assert pool.server_load() == 0
