"""Whatever sentence-transformers saves gives its vectors and scores, from text to output, or is refused by name."""

import contextlib
import json

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Router, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling as PoolingModule
from torch import nn

from tercet.runtime.errors import InvalidRequest, StartupError
from tercet.v1 import pooling_pb2 as pb
from tercet_worker.config import PoolingParams
from tests.support.models import prose
from tests.support.pooling_models import assert_match, open_pooler, pool
from tests.support.pooling_texts import TEMPLATES, Prepared, save_with_tokenizer

TEXTS = ["Green TEA", " ΟΔΟΣ, the Road \n", prose(1), prose(12, seed=1)]
PAIRS = [(TEXTS[0], TEXTS[2]), (TEXTS[1], ""), (TEXTS[0], TEXTS[3]), (TEXTS[3], TEXTS[1])]
PROMPTS = {"query": "Query: ", "document": "A passage:", "topic": "Name the TOPIC. "}
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
SEARCH = settings(max_examples=20, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Makes the folder of a model that transformers saved."""
    folders = {}

    def made(*recipe):
        if recipe not in folders:
            folders[recipe] = save_with_tokenizer(tmp_path_factory.mktemp("base"), *recipe)
        return str(folders[recipe])

    return made


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def outputs(loaded, inputs):
    settings = [PoolingParams(type_ids=given.type_ids, num_unpooled=given.num_unpooled) for given in inputs]
    return pool(loaded, [given.token_ids[:] for given in inputs], settings)


@contextlib.contextmanager
def served(folder):
    prepared = Prepared(folder)
    fitting = {"context_len": (length := prepared.files.max_model_len), "keep_tokens": length}
    fitting["keep_start"] = prepared.files.pooling.truncation_side == "right"
    with open_pooler(folder, kernels="reference") as loaded:
        yield lambda special=True, **batch: outputs(
            loaded, prepared.prepare(batch, add_special_tokens=special, **fitting)
        )


def sources(texts, **fields):
    return pb.Sources(sources=[pb.Source(text=text) for text in texts], **fields)


def scoring(pairs, **variables):
    passages = [pb.Passage(text=text, input_type=kind) for pair in pairs for text, kind in zip(pair, PROMPTS)]  # noqa: B905
    numbers = [pb.Pair(query=2 * index, document=2 * index + 1) for index in range(len(pairs))]
    return pb.Scoring(passages=passages, pairs=numbers, variables_json=json.dumps(variables).encode())


def some(**choices):
    return st.fixed_dictionaries({}, optional={name: st.sampled_from(values) for name, values in choices.items()})


PROMPTING = st.one_of(
    st.just({}),
    st.builds(dict, prompts=st.just(PROMPTS), default_prompt_name=st.sampled_from([None, "query", "topic"])),
)
PROCESSING = [
    {"text": {"max_length": 61}},
    {"common": {"max_length": 66}, "image": {"size": 8}},
    {"text": {"padding": "max_length"}},
    {"chat_template": {"add_generation_prompt": True, "tone": "calm"}},
]
LOADING = some(processing_kwargs=PROCESSING, processor_kwargs=[{"model_max_length": 70}, {"truncation_side": "left"}])
EDITS = some(do_lower_case=[True], max_seq_length=[64], tokenizer_args=[{"model_max_length": 68}])


@SEARCH
@given(
    body=st.sampled_from([("bert", None), ("llama", None), *(("llama", name) for name in TEMPLATES)]),
    loading=LOADING,
    prompting=PROMPTING,
    modes=st.lists(st.sampled_from(MODES), min_size=1, max_size=2, unique=True),
    include_prompt=st.booleans(),
    steps=st.lists(st.sampled_from(["dense", "normalize"]), max_size=2),
    truncate_dim=st.sampled_from([None, 16, 500]),
    edits=EDITS,
)
@example(("llama", "flat"), {}, {}, ["lasttoken"], True, [], None, {})
@example(("bert", None), {}, {"prompts": PROMPTS}, list(MODES), False, ["normalize"], 250, {"do_lower_case": True})
def test_an_embedder(
    base, tmp_path_factory, body, loading, prompting, modes, include_prompt, steps, truncate_dim, edits
):
    folder, width = tmp_path_factory.mktemp("saved"), 48 * len(modes)
    modules = [Transformer(base(*body), **loading), PoolingModule(48, modes, include_prompt)]
    modules += [Dense(width, width) if step == "dense" else Normalize() for step in steps]
    model = SentenceTransformer(modules=modules, device="cpu", truncate_dim=truncate_dim, **prompting)
    model.save(str(folder), create_model_card=False)
    edit(folder / "sentence_bert_config.json", **edits)

    model, options = SentenceTransformer(str(folder), device="cpu"), {"convert_to_tensor": True}
    with served(folder) as run:
        assert_match(run(sources=sources(TEXTS)), model.encode(TEXTS, **options), 1e-3)
        assert_match(run(sources=sources(TEXTS, input_type="query")), model.encode_query(TEXTS, **options), 1e-3)
        assert_match(run(sources=sources(TEXTS), prompt_name=""), model.encode(TEXTS, prompt="", **options), 1e-3)
        if prompting:
            assert_match(
                run(sources=sources(TEXTS), prompt_name="topic"), model.encode(TEXTS, "topic", **options), 1e-3
            )
            documents = pb.Scoring(passages=[pb.Passage(text=text, input_type="document") for text in TEXTS])
            assert_match(run(scoring=documents), model.encode_document(TEXTS, **options), 1e-3)
        if body[1]:
            chat = [
                {"role": role, "content": text} for role, text in zip(("user", "assistant"), TEXTS[2:], strict=True)
            ]
            if body[1] == "parts":
                chat = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in chat]
            found = run(False, sources=pb.Sources(sources=[pb.Source(messages_json=json.dumps(chat).encode())]))
            assert_match(found, model.encode([chat], **options), 1e-3)


CLASSIFIER, LANGUAGE_MODEL = "AutoModelForSequenceClassification", "AutoModelForCausalLM"


@SEARCH
@given(
    body=st.sampled_from(
        [("bert", None, CLASSIFIER)]
        + [("llama", name, head) for name in (None, *TEMPLATES) for head in (CLASSIFIER, LANGUAGE_MODEL)]
    ),
    loading=LOADING,
    prompting=PROMPTING,
    activation=st.sampled_from([None, nn.Identity(), nn.Tanh()]),
    edits=EDITS,
)
@example(("llama", "flat", CLASSIFIER), {}, {}, None, {})
def test_a_reranker(base, tmp_path_factory, body, loading, prompting, activation, edits):
    folder = tmp_path_factory.mktemp("saved")
    model = CrossEncoder(
        base(*body),
        device="cpu",
        activation_fn=activation,
        processor_kwargs=loading.get("processor_kwargs"),
        **prompting,
    )
    model[0].processing_kwargs = loading.get("processing_kwargs", {})
    model.save(str(folder), create_model_card=False)
    edit(folder / "sentence_bert_config.json", **edits)

    model = CrossEncoder(str(folder), device="cpu")
    with served(folder) as run:
        np.testing.assert_allclose(torch.cat(run(scoring=scoring(PAIRS))), model.predict(PAIRS), atol=1e-3)
        if body[1]:
            found = torch.cat(run(scoring=scoring(PAIRS, instruction="Be strict.")))
            np.testing.assert_allclose(found, model.predict(PAIRS, prompt="Be strict."), atol=1e-3)
        else:
            with pytest.raises(InvalidRequest, match="instruction would not reach the model"):
                run(scoring=scoring(PAIRS, instruction="Be strict."))


def test_a_prompt_may_hold_control_tokens_and_a_document_may_not(base, tmp_path):
    model = SentenceTransformer(base("bert", None), device="cpu", prompts={"document": "[SEP] "})
    model.save(str(tmp_path), create_model_card=False)
    documents = pb.Scoring(passages=[pb.Passage(text=text, input_type="document") for text in ("tea", "[SEP] tea")])
    with served(tmp_path) as run:
        assert_match(run(scoring=documents), model.encode_document(["tea", "[ SEP ] tea"], convert_to_tensor=True))


def text_modality(output):
    return {"text": {"method": "forward", "method_output_name": output}}


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        (lambda path: [Router.for_query_document(*([Transformer(path), PoolingModule(48)] for _ in "qd"))], "Router"),
        (lambda path: [Transformer(path, query_length=8), PoolingModule(48)], "query_length"),
        (lambda path: [Transformer(path, transformer_task="fill-mask"), PoolingModule(301)], "fill-mask"),
        (lambda path: [Transformer(path), PoolingModule(48), Normalize("token_embeddings")], "reads token_embeddings"),
        (lambda path: [Transformer(path), PoolingModule(48), Dense(48, 8, module_output_name="x")], "gives x"),
        (
            lambda path: [
                Transformer(
                    path, modality_config=text_modality("pooler_output"), module_output_name="sentence_embedding"
                )
            ],
            "pooler_output",
        ),
        *[
            (
                lambda path, own={key: value}: [Transformer(path, processing_kwargs={"text": own}), PoolingModule(48)],
                key,
            )
            for key, value in (("add_special_tokens", False), ("truncation", "only_second"), ("stride", 2))
        ],
    ],
)
def test_what_is_not_followed_is_refused_by_name(base, tmp_path, modules, cause):
    model = SentenceTransformer(modules=modules(base("bert", None)), device="cpu")
    model.save(str(tmp_path), create_model_card=False)
    with pytest.raises(StartupError, match=cause):
        Prepared(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("sentence_bert_config.json", {"config_args": {"is_causal": False}}, "config_kwargs.is_causal"),
        ("sentence_bert_config.json", {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        ("sentence_bert_config.json", {"processing_kwargs": {"chat_template": {"restore_suffix": False}}}, "restore"),
        ("config_sentence_transformers.json", {"default_prompt_name": "absent"}, "'absent'"),
        ("config_sentence_transformers.json", {"truncate_dim": "16"}, "truncate_dim"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"prompts": {"query": "</s>"}}, "--trust-control-tokens"),
    ],
)
def test_edited_settings_are_refused_by_name(base, tmp_path, name, changes, cause):
    SentenceTransformer(base("llama", "flat"), device="cpu").save(str(tmp_path), create_model_card=False)
    edit(tmp_path / name, **changes)
    with pytest.raises(StartupError, match=cause):
        Prepared(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("sentence_bert_config.json", {"model_args": {"safe_serialization": True, "low_cpu_mem_usage": True}}),
        ("tokenizer_config.json", {"model_max_length": float("inf")}),
    ],
)
def test_settings_that_change_no_vector_are_taken(base, tmp_path, name, changes):
    model = SentenceTransformer(base("bert", None), device="cpu")
    model.save(str(tmp_path), create_model_card=False)
    edit(tmp_path / name, **changes)
    with served(tmp_path) as run:
        assert_match(run(sources=sources(["tea"])), model.encode(["tea"], convert_to_tensor=True))


def test_a_template_that_drops_a_document_stops_start_up(base, tmp_path):
    CrossEncoder(base("llama", "flat", CLASSIFIER), device="cpu").save(str(tmp_path), create_model_card=False)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(StartupError, match=r"role document.*--chat-template"):
        Prepared(tmp_path)
