"""A folder gives what transformers gives on loading it, or is refused with the cause."""

import json
import math
import shutil
from copy import deepcopy
from functools import cache

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tercet.model import checkpoint
from tercet.runtime.errors import StartupError
from tercet_worker.loading.loader import load
from tercet_worker.loading.weights import SafetensorsWeights
from tercet_worker.models import registry
from tests.support.adapters import save_adapter
from tests.support.batches import make_batch
from tests.support.folders import WRAPPERS, edit_config, edit_weights, tiny_model
from tests.support.models import engine_config, forward_logits

PROMPT = list(range(5, 45))
HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"
model_of = cache(tiny_model)


def loaded(folder, overrides=None, **options):
    return load(engine_config(folder, overrides, **{"kernels": "reference", "num_gpu_blocks_override": 4} | options))


@torch.inference_mode()
def logits_of(folder, overrides=None, **options):
    model = loaded(folder, overrides, **options).engine.model
    batch = make_batch([(list(range(4)), 0, len(PROMPT))], token_ids=PROMPT)
    return forward_logits(model, batch)


@torch.inference_mode()
def expected_of(folder, **options):
    wrapper = "text_config" in checkpoint.read_json(folder / "config.json")
    auto_class = AutoModelForImageTextToText if wrapper else AutoModelForCausalLM
    return auto_class.from_pretrained(folder, dtype=torch.float32, **options)(torch.tensor([PROMPT])).logits[0]


def assert_as_transformers(folder, **options):
    torch.testing.assert_close(logits_of(folder, **options), expected_of(folder, **options), atol=2e-4, rtol=0)


@pytest.fixture
def folder(tmp_path):
    model_of("llama", True).save_pretrained(tmp_path)
    return tmp_path


SAVE_OPTIONS = st.fixed_dictionaries(
    {"max_shard_size": st.sampled_from(["1GB", "20KB", "50KB"]), "save_original_format": st.booleans()}
)


@settings(max_examples=40)
@given(
    kind=st.sampled_from(["llama", "qwen3", "phi3", "gemma3_text", "gpt2", "gemma3", "mistral3", "llava"]),
    tied=st.booleans(),
    own_head=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    earlier=st.none() | SAVE_OPTIONS,
    options=SAVE_OPTIONS,
    variant=st.sampled_from([None, None, "fp16"]),
)
def test_any_way_of_saving(tmp_path_factory, kind, tied, own_head, dtype, earlier, options, variant):
    folder, model = tmp_path_factory.mktemp(kind), deepcopy(model_of(kind, tied)).to(dtype)
    if earlier:
        model.save_pretrained(folder, **earlier)
    model.get_input_embeddings().weight.mul_(1.5)
    if own_head:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0), requires_grad=False)
    model.save_pretrained(folder, variant=variant, **options)
    try:
        expected = expected_of(folder)
    except OSError:
        with pytest.raises(StartupError, match=r"its variant .*fp16|is missing"):
            logits_of(folder)
    else:
        torch.testing.assert_close(logits_of(folder), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_serves_its_language_model(tmp_path, kind, original):
    model_of(kind, False).save_pretrained(tmp_path, save_original_format=original)
    assert registry.is_native(engine_config(tmp_path).model) == (
        kind in ("gemma3", "mistral3", "ministral", "llava", "llava_qwen2")
    )
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize("kind", ["gemma3", "mistral3"])
def test_stray_settings_beside_a_text_config_do_not_count(tmp_path, kind):
    model_of(kind, True).save_pretrained(tmp_path)
    edit_config(tmp_path, vocab_size=7, hidden_size=8, rms_norm_eps=0.5, rope_scaling={"type": "linear", "factor": 4})
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors | {HEAD: tensors[TABLE].flip(0)},
        lambda tensors: tensors | {HEAD: tensors[TABLE].clone()},
        lambda tensors: {HEAD if name == TABLE else name: tensor for name, tensor in tensors.items()},
        lambda tensors: {name.removeprefix("model."): tensor for name, tensor in tensors.items()},
    ],
    ids=["a head that differs", "a head that is equal", "only the head", "the body alone"],
)
def test_tied_tensors(folder, edit):
    edit_weights(folder, edit)
    assert_as_transformers(folder)


def test_one_file_wins_over_an_index_and_transformers_weights_over_both(folder):
    model_of("llama", True, seed=1).save_pretrained(folder / "sharded", max_shard_size="20KB")
    shutil.copytree(folder / "sharded", folder, dirs_exist_ok=True)
    save_file({TABLE: torch.zeros(301, 32)}, folder / "model.old.safetensors")
    assert_as_transformers(folder)
    single = logits_of(folder)
    edit_config(folder, transformers_weights="model.safetensors.index.json")
    assert_as_transformers(folder)
    assert not torch.allclose(logits_of(folder), single, atol=0.1)


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_a_variant_serves_once_it_is_chosen_as_the_refusal_says(tmp_path, shard_size):
    model_of("llama", True).save_pretrained(tmp_path, variant="fp16", max_shard_size=shard_size)
    with pytest.raises(StartupError, match="--hf-overrides") as refusal:
        logits_of(tmp_path)
    chosen = logits_of(tmp_path, json.loads(str(refusal.value).split("'")[1]))
    torch.testing.assert_close(chosen, expected_of(tmp_path, variant="fp16"), atol=2e-4, rtol=0)


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_the_stated_format_wins_over_the_stored_one(folder, key):
    edit_config(folder, **{"dtype": None} | {key: "bfloat16"})
    weights = SafetensorsWeights(folder, checkpoint.read_config(folder, {}))
    assert weights.dtype == AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("phi3", {"sliding_window": 8, "layer_types": ["full_attention"] * 2}),
        ("mistral", {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]}),
        (
            "mistral",
            {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"], "hidden_act": "gelu"},
        ),
    ],
)
def test_settings_mean_what_they_do_to_transformers(tmp_path, kind, changes):
    model_of(kind, True).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize("kind", ["llama", "olmo2", "mistral3", "gemma3"])
@pytest.mark.parametrize("change", [{"rope_theta": 50.0}, {"rope_scaling": {"type": "linear", "factor": 4.0}}], ids=str)
def test_an_override_in_the_older_spelling_wins_over_the_file(tmp_path, kind, change):
    model_of(kind, True).save_pretrained(tmp_path)
    config = checkpoint.read_json(tmp_path / "config.json")
    rope = config.get("text_config", config)["rope_parameters"]
    (rope := rope.get("full_attention", rope))["rope_theta"] = 300.0
    edit_config(tmp_path, **config)
    overridden = logits_of(tmp_path, {"text_config": change} if kind == "mistral3" else change)
    rope |= change if "rope_theta" in change else {"rope_type": "linear", "factor": 4.0}
    edit_config(tmp_path, **config)
    torch.testing.assert_close(overridden, expected_of(tmp_path), atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "olmo2"])
def test_an_override_that_only_scales_keeps_the_files_rotary_base(tmp_path, kind):
    model_of(kind, True).save_pretrained(tmp_path)
    scaling = {"rope_type": "linear", "factor": 4.0}
    edit_config(tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 300.0})
    overridden = logits_of(tmp_path, {"rope_parameters": scaling})
    edit_config(tmp_path, rope_parameters=scaling | {"rope_theta": 300.0})
    torch.testing.assert_close(overridden, expected_of(tmp_path), atol=2e-4, rtol=0)


OWN_CODE = """
from transformers import LlamaForCausalLM

class Doubled(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)
"""


@pytest.mark.parametrize("trusted", [False, True])
def test_a_native_type_runs_its_own_code_if_that_is_trusted(folder, trusted, caplog):
    (folder / "modeling_doubled.py").write_text(OWN_CODE)
    edit_config(folder, auto_map={"AutoModelForCausalLM": "modeling_doubled.Doubled"})
    assert_as_transformers(folder, trust_remote_code=trusted)
    assert ("without --trust-remote-code it gets the native llama" in caplog.text) == trusted


def drop_the_index(folder):
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")


def write_index(weight_map):
    def apply(folder):
        drop_the_index(folder)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    return apply


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ({"tie_word_embeddings": "false"}, "make it true or false"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps is '1e-5'"),
        ({"is_causal": False}, "not causal"),
        ({"transformers_weights": "../model.safetensors"}, "in the model's folder"),
        ({"transformers_weights": "other.safetensors"}, "has no other.safetensors"),
        ({"configuration_files": ["config.5.0.0.json"]}, "configuration_files"),
        ({"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "linear", "factor": 2}}, "the rope_theta"),
        (drop_the_index, "shards have no model.safetensors.index.json"),
        (write_index({TABLE: "model-00002-of-00002.safetensors"}), "00002.safetensors is missing"),
        (write_index({TABLE: "../model.safetensors"}), "weight_map"),
        (write_index(["model.safetensors"]), "weight_map"),
        (lambda folder: edit_weights(folder, lambda old: old | {"norm.weight": torch.ones(32)}), "has both"),
    ],
)
def test_a_folder_that_cannot_be_served_says_why(folder, damage, said):
    edit_config(folder, **damage) if isinstance(damage, dict) else damage(folder)
    with pytest.raises(StartupError, match=said):
        logits_of(folder)


def test_an_adapter_in_a_models_folder_is_not_ignored(folder):
    alone = expected_of(folder)
    save_adapter(model_of("llama", True), folder, 0, strength=0.2)
    assert not torch.allclose(expected_of(folder), alone, atol=0.1)
    with pytest.raises(StartupError, match=r"adapter_config\.json.*--lora-modules") as refusal:
        logits_of(folder)
    torch.testing.assert_close(
        logits_of(folder, json.loads(str(refusal.value).split("'")[-2])), alone, atol=2e-4, rtol=0
    )


def test_floats_that_json_lacks(tmp_path):
    transformers.Mamba2Config(time_step_limit=(-math.inf, math.inf)).save_pretrained(tmp_path)
    assert "__float__" in (tmp_path / "config.json").read_text()
    limits = checkpoint.read_config(tmp_path, {})["time_step_limit"]
    assert limits == list(AutoConfig.from_pretrained(tmp_path).time_step_limit) == [-math.inf, math.inf]


@pytest.mark.parametrize("kind", ["llama", "mistral3", "gpt2"])
def test_the_fingerprint_ignores_how_and_where_a_model_was_saved(tmp_path, kind):
    model_of(kind, True).save_pretrained(tmp_path / "a")
    model_of(kind, True).save_pretrained(tmp_path / "b", max_shard_size="20KB", save_original_format=False)
    notes = {"_name_or_path": "/home/ada/b", "transformers_version": "4.57.0", "use_cache": False}
    if text := checkpoint.read_json(tmp_path / "b/config.json").get("text_config"):
        notes["text_config"] = text | notes | {"attention_dropout": 0.1}
    edit_config(tmp_path / "b", **notes)
    assert loaded(tmp_path / "a").weights_fingerprint == loaded(tmp_path / "b", max_model_len=64).weights_fingerprint


def test_the_fingerprint_shows_any_change_to_the_answers(folder):
    def fingerprint(**options):
        return loaded(folder, **options).weights_fingerprint

    def swapped(first, second):
        order = list(range(301))
        order[first], order[second] = second, first
        return table[order]

    table, seen = load_file(folder / "model.safetensors")[TABLE].clone(), [fingerprint()]
    seen.append(fingerprint(overrides={"rope_theta": 50.0}))
    for changed in (swapped(100, 101), swapped(3, 250), table.index_put((torch.tensor([7]),), -table[7])):
        edit_weights(folder, lambda old, changed=changed: old | {TABLE: changed})
        seen.append(fingerprint())
    edit_weights(folder, lambda old: old | {HEAD: table})
    seen.append(fingerprint())
    edit_config(folder, auto_map={"AutoModelForCausalLM": "modeling_doubled.Doubled"})
    for code in (OWN_CODE, OWN_CODE.replace("2 *", "3 *")):
        (folder / "modeling_doubled.py").write_text(code)
        seen.append(fingerprint(trust_remote_code=True))
    assert len(set(seen)) == len(seen)
