"""What a model's files and the flags say that it is served for."""

import json

import pytest

from tercet.model.card import model_card
from tercet.model.fetch import fetch_model
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import ModelSettings
from tercet.v1.model_pb2 import Task

BERT = {"model_type": "bert", "vocab_size": 99, "hidden_size": 48, "max_position_embeddings": 512}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
CLASSIFIER = {"architectures": ["BertForSequenceClassification"]}
TAGGER = {"architectures": ["BertForTokenClassification"]}


def fetch(folder, config=None, files=None, **flags):
    for name, content in ({"config.json": BERT | (config or {})} | (files or {})).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return fetch_model(ModelSettings(model=str(folder), **flags), weights=False)


def modules(*listed):
    """From each module's class and settings."""
    entries = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    entries += [{"type": f"sentence_transformers.models.{kind}", "path": f"1_{kind}"} for kind, _ in listed]
    return {"modules.json": entries} | {f"1_{kind}/config.json": settings for kind, settings in listed}


@pytest.mark.parametrize(
    ("config", "flags", "task", "causal"),
    [
        (LLAMA, {}, "GENERATE", None),
        ({"model_type": "llama"}, {}, "GENERATE", None),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, {}, "GENERATE", None),
        (LLAMA | {"architectures": ["LlamaModel"]}, {"runner": "generate"}, "GENERATE", None),
        (LLAMA | {"architectures": ["LlamaModel"]}, {}, "EMBED", True),
        (LLAMA, {"runner": "pooling"}, "EMBED", True),
        (LLAMA, {"convert": "classify"}, "CLASSIFY", True),
        ({}, {}, "EMBED", False),
        ({"model_type": "novel", "architectures": ["NovelForMaskedLM"]}, {}, "EMBED", False),
        (CLASSIFIER, {}, "CLASSIFY", False),
        (CLASSIFIER, {"convert": "embed"}, "EMBED", False),
        (TAGGER, {}, "TOKEN_CLASSIFY", False),
        (TAGGER, {"pooler_config": {"task": "token_embed", "step_tag_id": None}}, "TOKEN_EMBED", False),
    ],
)
def test_tasks(tmp_path, config, flags, task, causal):
    files = fetch(tmp_path, config, **flags)
    assert Task.Name(model_card(files).task) == f"TASK_{task}"
    assert (files.pooling and files.pooling.causal) == causal


def test_a_language_model_with_modules_is_an_embedder(tmp_path):
    assert (
        model_card(fetch(tmp_path, LLAMA, modules(("Pooling", {"pooling_mode": ["mean", "max"]})))).pooling.output_size
        == 96
    )


def test_labels_are_in_the_order_of_their_classes(tmp_path):
    card = model_card(fetch(tmp_path, CLASSIFIER | {"id2label": {"2": "c", "0": "a", "1": "b"}})).pooling
    assert (card.output_size, card.labels) == (3, ["a", "b", "c"])


def test_dimensions_narrow_what_is_served(tmp_path):
    card = model_card(fetch(tmp_path, {"matryoshka_dimensions": [8, 16, 48]}, pooler_config={"dimensions": 16})).pooling
    assert (card.output_size, card.matryoshka, card.matryoshka_dimensions) == (16, True, [8, 16])


@pytest.mark.parametrize(
    ("files", "requested", "expected"),
    [
        ({}, None, 510),
        ({"sentence_bert_config.json": {"max_seq_length": 128}}, None, 128),
        ({"sentence_bert_config.json": {"max_seq_length": 128}}, 510, 510),
        ({"sentence_bert_config.json": {"max_seq_length": 512}}, None, 510),
        ({"tokenizer_config.json": {"model_max_length": 64}}, None, 64),
        ({"tokenizer_config.json": {"model_max_length": 10**30}}, None, 510),
    ],
)
def test_context_length(tmp_path, files, requested, expected):
    config = {"model_type": "roberta", "pad_token_id": 1}
    assert model_card(fetch(tmp_path, config, modules() | files, max_model_len=requested)).context_len == expected


def test_lower_case(tmp_path):
    assert not fetch(tmp_path, files=modules()).pooling.lowercase
    assert fetch(tmp_path, files={"sentence_bert_config.json": {"do_lower_case": True}}).pooling.lowercase


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({}, {"pooling_type": "STEP"}, "'STEP' as pooling_type"),
        ({}, {"step_tag_id": 4}, "does not support step_tag_id"),
        ({}, {"enable_chunked_processing": True}, "does not support enable_chunked_processing"),
        ({}, {"use_activation": "yes"}, "true or false"),
        ({}, {"seq_pooling_type": "CLS", "pooling_type": "MEAN"}, "twice"),
        ({}, {"task": "classify"}, "no head"),
        ({}, {"truncate_prompt_tokens": 0}, "-1 or a length"),
        ({}, {"truncate_prompt_tokens": 513}, "more than the context of 512"),
        ({}, {"logit_sigma": 2}, "for classifiers"),
        ({}, {"dimensions": 8}, "Matryoshka"),
        ({"is_matryoshka": True}, {"dimensions": 49}, "at most 48"),
        (CLASSIFIER, {"dimensions": 1}, "for embedding models"),
        (LLAMA, {"pooling_type": "MEAN"}, "--runner pooling"),
        (CLASSIFIER | {"classifier_from_token": ["no", "yes"]}, {}, "needs a method"),
        (CLASSIFIER | {"sbert_ce_default_activation_function": "own.Sigmoid"}, {}, "own.Sigmoid is not supported"),
    ],
)
def test_refused_settings(tmp_path, config, settings, message):
    with pytest.raises(StartupError, match=message):
        fetch(tmp_path, config, pooler_config=settings)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (modules(("LSTM", {})), "sentence_transformers.models.LSTM"),
        (modules(("Pooling", {"pooling_mode": "median"})), "'median'"),
        (modules(("Pooling", {}), ("Dense", {"in_features": 5, "out_features": 5})), "takes 5 values but would get 48"),
        (modules(("Pooling", {}), ("Dense", {})), "in_features"),
        ({"modules.json": [{"type": "sentence_transformers.Pooling", "path": "../other"}]}, "outside"),
        ({"modules.json": {"type": 1}}, "malformed"),
    ],
)
def test_refused_modules(tmp_path, files, message):
    with pytest.raises(StartupError, match=message):
        fetch(tmp_path, files=files)
