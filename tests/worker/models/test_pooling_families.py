"""Encoders and decoders as pooling models, against transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.nn.functional import normalize

from tercet.runtime.errors import StartupError
from tercet_worker.config import PoolingParams
from tests.support.pooling_models import assert_match, open_pooler, pool, prompts, save_tiny

INPUTS = prompts(70, 1, 33, 30, 5)
RAW = [PoolingParams(use_activation=False)] * len(INPUTS)
SEQUENCE, TOKEN = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"
NATIVE = ["bert", "roberta", "xlm-roberta", "camembert", "distilbert"]


def states(model, inputs=INPUTS):
    return [model.base_model(torch.tensor([ids])).last_hidden_state[0] for ids in inputs]


def logits(model, inputs=INPUTS):
    return [model(torch.tensor([ids])).logits[0] for ids in inputs]


@pytest.mark.parametrize(
    ("family", "auto_class"),
    [
        *((family, "AutoModelForMaskedLM") for family in [*NATIVE, "mpnet", "modernbert"]),
        *((family, "AutoModel") for family in ["bert", "roberta", "mpnet", "llama", "gemma3_text", "gpt2"]),
        ("t5", "AutoModelForTextEncoding"),
    ],
)
def test_every_tokens_state(tmp_path, family, auto_class):
    model = save_tiny(tmp_path, family, auto_class)
    with open_pooler(tmp_path, pooler_config={"task": "token_embed"}) as loaded:
        assert_match(pool(loaded, INPUTS), [normalize(rows) for rows in states(model)])
        assert loaded.engine.model.recordable == (family in [*NATIVE, "llama", "gemma3_text"])


@pytest.mark.parametrize("auto_class", [SEQUENCE, TOKEN])
@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "distilbert", "modernbert", "deberta-v2", "qwen3", "gpt2"])
def test_classifiers(tmp_path, family, auto_class):
    expected = logits(save_tiny(tmp_path, family, auto_class, num_labels=3))
    with open_pooler(tmp_path) as loaded:
        assert_match(pool(loaded, INPUTS, RAW), expected)
        assert_match(pool(loaded, INPUTS), [row.softmax(-1) for row in expected])


@pytest.mark.parametrize("kernels", ["reference", "triton"])
def test_other_kernels(tmp_path, kernels):
    model, inputs = save_tiny(tmp_path, "bert", SEQUENCE, num_labels=1, num_hidden_layers=1), prompts(35, 3)
    with open_pooler(tmp_path, kernels=kernels, dtype="float32") as loaded:
        assert_match(pool(loaded, inputs), [row.sigmoid() for row in logits(model, inputs)])


@pytest.mark.parametrize("family", ["bert", "deberta-v2"])
def test_pairs_share_a_step_with_single_texts(tmp_path, family):
    model = save_tiny(tmp_path, family, SEQUENCE)
    types = [[int(place >= 9 and len(ids) != 33) for place in range(len(ids))] for ids in INPUTS]
    expected = [
        model(torch.tensor([ids]), token_type_ids=torch.tensor([own])).logits
        for ids, own in zip(INPUTS, types, strict=True)
    ]
    with open_pooler(tmp_path) as loaded:
        assert_match(pool(loaded, INPUTS, [PoolingParams(0, False, bytes(own) * any(own)) for own in types]), expected)


def test_roberta_fills_its_positions_and_does_not_count_padding(tmp_path):
    model, inputs = save_tiny(tmp_path, "roberta"), [[5, 1, 6], *prompts(78), [1, 1, 7, 1, 8]]
    with open_pooler(tmp_path, pooler_config={"task": "token_embed", "use_activation": False}) as loaded:
        assert_match(pool(loaded, inputs), states(model, inputs))


def test_old_names_of_norms(tmp_path):
    model, path = save_tiny(tmp_path, "bert", "AutoModelForPreTraining"), tmp_path / "model.safetensors"
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(path).items()
    }
    save_file(renamed, path)
    with open_pooler(tmp_path) as loaded:
        assert_match(pool(loaded, INPUTS, RAW), [rows[0] for rows in states(model)])


@pytest.mark.parametrize(
    ("changes", "settings", "activation"),
    [
        ({"problem_type": "multi_label_classification"}, {}, torch.sigmoid),
        ({"problem_type": "regression"}, {}, torch.clone),
        ({"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}, {}, torch.tanh),
        ({"num_labels": 1}, {"logit_bias": 0.5, "logit_sigma": 2}, lambda x: ((x - 0.5) / 2).sigmoid()),
    ],
)
def test_activations_of_classifiers(tmp_path, changes, settings, activation):
    expected = logits(save_tiny(tmp_path, "bert", SEQUENCE, **changes))
    with open_pooler(tmp_path, pooler_config=settings) as loaded:
        assert_match(pool(loaded, INPUTS), [activation(row) for row in expected])


def test_each_input_has_its_own_dimensions_and_activation(tmp_path):
    means = [rows.mean(0) for rows in states(save_tiny(tmp_path, "bert", SEQUENCE, is_matryoshka=True))]
    with open_pooler(tmp_path, convert="embed", pooler_config={"pooling_type": "MEAN", "dimensions": 20}) as loaded:
        results = pool(
            loaded,
            INPUTS,
            [PoolingParams(), PoolingParams(7), PoolingParams(7), PoolingParams(7, False), PoolingParams(0, False)],
        )
    unit = [normalize(mean[:size], dim=0) for mean, size in zip(means, (20, 7, 7), strict=False)]
    assert_match(results, [*unit, means[3][:7], means[4][:20]])


@pytest.mark.parametrize(
    ("family", "auto_class", "settings"),
    [
        ("bert", "AutoModel", {"pooling_type": "MEAN"}),
        ("bert", SEQUENCE, {}),
        ("roberta", TOKEN, {}),
        ("qwen3", SEQUENCE, {}),
    ],
)
@pytest.mark.parametrize("problem", ["single_label_classification", "multi_label_classification"])
def test_packing_changes_no_bit(tmp_path, family, auto_class, settings, problem):
    save_tiny(tmp_path, family, auto_class, num_labels=5, problem_type=problem)
    inputs = prompts(*range(1, 70, 3))
    with open_pooler(tmp_path, pooler_config=settings) as loaded:
        for ids, packed in zip(inputs, pool(loaded, inputs), strict=True):
            assert torch.equal(pool(loaded, [ids])[0], packed)


def test_a_language_models_last_token_may_come_in_a_later_step(tmp_path):
    expected = [normalize(rows[-1:]) for rows in states(save_tiny(tmp_path, "llama", "AutoModelForCausalLM"))]
    with open_pooler(tmp_path, convert="embed", max_num_batched_tokens=24) as loaded:
        assert_match(pool(loaded, INPUTS), expected)
        assert_match(pool(loaded, INPUTS), expected)
        assert loaded.engine.scheduler.stats.cached_tokens > 0


def test_a_decoder_that_looks_ahead(tmp_path):
    model = save_tiny(tmp_path, "gemma3_text", use_bidirectional_attention=True)
    with open_pooler(tmp_path, pooler_config={"pooling_type": "MEAN"}) as loaded:
        assert_match(pool(loaded, INPUTS, RAW), [rows.mean(0) for rows in states(model)])


@pytest.mark.parametrize("tied", [True, False])
def test_scores_from_tokens(tmp_path, tied):
    last = [rows[-1] for rows in logits(save_tiny(tmp_path, "qwen3", "AutoModelForCausalLM", tie_word_embeddings=tied))]
    Tokenizer(WordLevel({"no": 7, "yes": 200}, "no")).save(str(tmp_path / "tokenizer.json"))
    overrides = {"classifier_from_token": ["no", "yes"], "method": "from_2_way_softmax"}
    with open_pooler(tmp_path, convert="classify", overrides=overrides) as loaded:
        assert_match(pool(loaded, INPUTS), [row[[7, 200]].softmax(0)[1:] for row in last])
    with open_pooler(tmp_path, convert="classify", overrides=overrides | {"method": "no_post_processing"}) as loaded:
        assert_match(pool(loaded, INPUTS, RAW), [row[[7, 200]] for row in last])


def test_a_logit_score_module(tmp_path):
    expected = [rows[-1, 200] - rows[-1, 7] for rows in logits(save_tiny(tmp_path, "llama", "AutoModelForCausalLM"))]
    listed = [{"type": f"sentence_transformers.{kind}", "path": ""} for kind in ("Transformer", "LogitScore")]
    listed[1]["path"] = "1_LogitScore"
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "sentence_bert_config.json").write_text('{"transformer_task": "text-generation"}')
    (tmp_path / "config_sentence_transformers.json").write_text('{"model_type": "CrossEncoder"}')
    (tmp_path / "1_LogitScore").mkdir()
    (tmp_path / "1_LogitScore/config.json").write_text('{"true_token_id": 200, "false_token_id": 7}')
    with open_pooler(tmp_path) as loaded:
        assert_match(pool(loaded, INPUTS, RAW), expected)


def test_random_weights(tmp_path):
    save_tiny(tmp_path, "bert", SEQUENCE)
    (tmp_path / "model.safetensors").unlink()
    with open_pooler(tmp_path, load_format="dummy") as loaded:
        assert pool(loaded, INPUTS)[0].sum().item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("family", "auto_class", "options", "message"),
    [
        ("llama", "AutoModelForCausalLM", {"convert": "classify"}, "no score.weight"),
        ("bert", "AutoModel", {"convert": "classify"}, "lacks classifier.weight"),
        ("mpnet", "AutoModel", {"convert": "classify"}, "lacks classifier"),
        ("bert", "AutoModel", {"overrides": {"num_hidden_layers": 1}}, "no use for encoder.layer.1"),
        ("mpnet", "AutoModelForMaskedLM", {"overrides": {"num_hidden_layers": 1}}, "no use for .*encoder.layer.1"),
        ("bert", "AutoModel", {"overrides": {"position_embedding_type": "alibi"}}, "'alibi' is not supported"),
        ("mpnet", SEQUENCE, {"pooler_config": {"pooling_type": "MEAN"}}, "its own pooling"),
    ],
)
def test_refusals(tmp_path, family, auto_class, options, message):
    save_tiny(tmp_path, family, auto_class)
    with pytest.raises(StartupError, match=message), open_pooler(tmp_path, **options):
        pass
