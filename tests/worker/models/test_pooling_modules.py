"""Models that sentence-transformers saved, against sentence-transformers."""

import json

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import nn
from transformers import BertTokenizer

from tests.support.pooling_models import assert_match, open_pooler, pool, prompts, save_tiny

INPUTS = prompts(40, 1, 33, 5)
MODES = ("lasttoken", "cls", "weightedmean", "max", "mean_sqrt_len_tokens", "mean")


@pytest.fixture(scope="module")
def body(tmp_path_factory):
    folder = tmp_path_factory.mktemp("body")
    save_tiny(folder, "bert")
    BertTokenizer().save_pretrained(folder)
    return Transformer(str(folder), max_seq_length=40)


@torch.no_grad()
def outputs(model, key="sentence_embedding"):
    given = [torch.tensor([ids]) for ids in INPUTS]
    return [model.eval()({"input_ids": ids, "attention_mask": torch.ones_like(ids)})[key] for ids in given]


def save(folder, modules, kind=SentenceTransformer, **settings):
    model = kind(modules=modules, device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return model


@pytest.mark.parametrize(
    "modules",
    [
        lambda: [Pooling(48, MODES)],
        lambda: [Pooling(48), Dense(48, 21), Normalize()],
        lambda: [Pooling(48, ("cls", "max")), Normalize(), Dense(96, 30, False, nn.GELU()), Dense(30, 9, True, None)],
        lambda: [Pooling(48), Dense(48, 48, True, nn.SiLU(), use_residual=True), Dense(48, 7, use_residual=True)],
    ],
    ids=["modes", "dense", "normalize within", "residual"],
)
def test_modules(tmp_path, body, modules):
    expected = outputs(save(tmp_path, [body, *modules()]))
    with open_pooler(tmp_path) as loaded:
        packed = pool(loaded, INPUTS)
        assert_match(packed, expected, 0.002)
        assert all(torch.equal(pool(loaded, [ids])[0], own) for ids, own in zip(INPUTS, packed, strict=True))


def test_the_older_form_of_pooling(tmp_path, body):
    save(tmp_path, [body, Pooling(48)])
    flags = {f"pooling_mode_{flag}": True for flag in ("lasttoken", "mean_tokens", "max_tokens", "cls_token")}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 48} | flags))
    with open_pooler(tmp_path) as loaded:
        assert_match(pool(loaded, INPUTS), outputs(SentenceTransformer(str(tmp_path), device="cpu")))


def test_modules_on_each_token(tmp_path, body):
    key = "token_embeddings"
    model = save(tmp_path, [body, Dense(48, 8, module_input_name=key), Normalize(key)])
    with open_pooler(tmp_path) as loaded:
        assert_match(pool(loaded, INPUTS), outputs(model, key))


def test_a_cross_encoder_made_of_modules(tmp_path, body):
    modules = [body, Pooling(48, "cls"), Dense(48, 1, True, None, module_output_name="scores")]
    model = save(tmp_path, modules, CrossEncoder, activation_fn=nn.Tanh())
    with open_pooler(tmp_path) as loaded:
        assert_match(pool(loaded, INPUTS), [score.tanh() for score in outputs(model, "scores")])


def test_dense_weights_are_in_the_fingerprint(tmp_path, body):
    def fingerprint(name, seed):
        torch.manual_seed(seed)
        save(tmp_path / name, [body, Pooling(48), Dense(48, 8)])
        with open_pooler(tmp_path / name) as loaded:
            return loaded.weights_fingerprint

    assert fingerprint("a", 0) == fingerprint("b", 0) != fingerprint("c", 1)
