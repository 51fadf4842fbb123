"""An adapter's folder gives what PEFT gives on loading it, or is refused with the cause."""

import asyncio
import json
import shutil
from copy import deepcopy
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model

from tercet.model.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tercet.runtime.settings import WorkerSettings
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.lora.errors import BadAdapter
from tercet_worker.server.lora_registry import LoraRegistry
from tests.support.adapters import read, room_of, save_adapter
from tests.support.folders import edit_config, edit_weights, tiny_model
from tests.support.models import open_engine, run, save_tiny_llama, worst_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's remarks on unusual settings
PROMPT = list(range(5, 25))


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    @cache
    def save(kind, tied=True, dtype=torch.float32):
        folder, model = tmp_path_factory.mktemp(kind), tiny_model(kind, tied).to(dtype)
        model.save_pretrained(folder)
        return folder, model.float(), room_of(folder)

    return save


def error_against(reference, base_folder, adapter):
    with open_engine(base_folder, enable_lora=True, kernels="reference", num_gpu_blocks_override=16) as engine:
        [answer] = run(engine, Request(0, PROMPT, SamplingParams(1, logprobs=3, prompt_logprobs=3), adapter=adapter))
    with torch.inference_mode():
        return worst_error(reference, PROMPT, answer)


def assert_as_peft(base, folder):
    base_folder, model, room = base
    adapter = read(folder, room)
    assert error_against(PeftModel.from_pretrained(deepcopy(model), folder).eval(), base_folder, adapter) < 1e-3


@pytest.mark.parametrize("task_type", ["CASUAL_LM", "text-generation", ""])
def test_a_task_type_that_only_an_older_peft_would_save_changes_nothing(base_of, tmp_path, task_type):
    base_folder, model, room = base_of("llama")
    save_adapter(model, tmp_path, 0)
    reference = PeftModel.from_pretrained(deepcopy(model), tmp_path).eval()
    (path := tmp_path / ADAPTER_CONFIG).write_text(json.dumps(json.loads(path.read_text()) | {"task_type": task_type}))
    assert error_against(reference, base_folder, read(tmp_path, room)) < 1e-3


TARGETS = st.sampled_from(
    [
        {"target_modules": "all-linear"},
        {"target_modules": None},
        {"target_modules": ["q_proj", "mlp.down_proj"]},
        {"target_modules": r".*\.1\.self_attn\.[qk]_proj"},
        {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": 1},
        {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [0], "layers_pattern": "layers"},
        {"target_modules": ["q_proj", "v_proj", "o_proj"], "exclude_modules": ["0.self_attn.q_proj"]},
        {"target_modules": ["q_proj", "gate_proj"], "exclude_modules": ".*mlp.*"},
    ]
)
PLAIN = st.fixed_dictionaries(
    {"r": st.sampled_from([2, 4]), "lora_alpha": st.sampled_from([1, 6.5]), "use_rslora": st.booleans()},
    optional={
        "init_lora_weights": st.sampled_from(["gaussian", "orthogonal", "mica", "nora"]),
        "rank_pattern": st.just({r"1\.self_attn\.q_proj": 6}),
        "alpha_pattern": st.just({"^model.layers.0.*": 3, "q_proj": 2}),
        "bias": st.sampled_from(["all", "lora_only"]),
        "fan_in_fan_out": st.just(True),
        "modules_to_save": st.sampled_from([["lm_head"], ["input_layernorm", "embed_tokens"], ["classifier"]]),
        "task_type": st.just("CAUSAL_LM"),
    },
)


@settings(max_examples=40)
@given(
    kind=st.sampled_from(["llama", "qwen2", "mistral3"]),
    tied=st.booleans(),
    targets=TARGETS,
    targets_on_loading=st.none() | TARGETS,
    config=PLAIN,
    save_embedding_layers=st.booleans(),
)
def test_any_plain_adapter(
    base_of, tmp_path_factory, kind, tied, targets, targets_on_loading, config, save_embedding_layers
):
    base, folder = base_of(kind, tied), tmp_path_factory.mktemp("adapter")
    if kind == "mistral3":  # PEFT has no usual targets for it
        targets, targets_on_loading = (
            {"target_modules": ["q_proj", "v_proj"]} | {k: v for k, v in targets.items() if v},
            None,
        )
    torch.manual_seed(0)
    model = get_peft_model(deepcopy(base[1]), LoraConfig(**targets, **config))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    if targets_on_loading:
        unset = dict.fromkeys(["layers_to_transform", "layers_pattern", "exclude_modules"])
        edit_config(folder, ADAPTER_CONFIG, **unset | targets_on_loading)
    try:
        assert_as_peft(base, folder)
    except BadAdapter as refusal:
        if not (targets_on_loading and "target_modules names none" in str(refusal)):
            raise


@pytest.mark.parametrize(
    ("config", "said"),
    [
        *(({"init_lora_weights": name}, name) for name in ("pissa", "olora")),
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens' is not one of"),
        ({"modules_to_save": ["norm"]}, "changes the model's own .*norm"),
        ({"bias": "all"}, "changes the model's own .*bias"),
    ],
)
def test_a_trained_variant_is_refused_by_name(base_of, tmp_path, config, said):
    _, base, room = base_of("qwen2")
    model = get_peft_model(deepcopy(base), LoraConfig(**config))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1
    model.save_pretrained(tmp_path)
    with pytest.raises(BadAdapter, match=said):
        read(tmp_path, room)


def test_target_modules_that_lists_less_than_the_weights_leaves_the_rest_out(base_of, tmp_path, caplog):
    whole = save_adapter((base := base_of("llama"))[1], tmp_path, 0, strength=0.2)
    edit_config(tmp_path, ADAPTER_CONFIG, target_modules=["q_proj"], next_years_variant=None)
    assert_as_peft(base, tmp_path)
    assert error_against(whole, base[0], read(tmp_path, base[2])) > 0.1
    assert "target_modules leaves out" in caplog.text


def test_lora_that_was_never_trained_may_be_anywhere(base_of, tmp_path):
    base = base_of("llama", tied=False)
    model = get_peft_model(deepcopy(base[1]), LoraConfig(target_modules=["q_proj", "embed_tokens", "lm_head"]))
    model.get_submodule("base_model.model.model.layers.0.self_attn.q_proj.lora_B.default").weight.data += 0.3
    model.save_pretrained(tmp_path)
    assert_as_peft(base, tmp_path)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("copied", [torch.float32, torch.bfloat16, torch.float16])
def test_a_copy_in_any_format_is_unchanged_until_one_value_is(base_of, tmp_path, stored, copied):
    _, base, room = base_of("llama", dtype=stored)
    save_adapter(base, tmp_path, 0)
    table, name = base.lm_head.weight.to(copied, copy=True), "base_model.model.model.embed_tokens.weight"
    edit_weights(tmp_path, lambda old: old | {name: table}, ADAPTER_WEIGHTS)
    assert len(read(tmp_path, room).modules) == 14
    table[-1, -1] *= 1.02
    edit_weights(tmp_path, lambda old: old | {name: table}, ADAPTER_WEIGHTS)
    with pytest.raises(BadAdapter, match="changes the model's own"):
        read(tmp_path, room)


@pytest.mark.parametrize("model", ["tiny", "other"])
def test_a_manifest_of_version_1_opens_whole(tmp_path, model):
    """The fixture is `.tercet` as the worker of release 0.1.0 wrote it."""
    record = shutil.copytree(Path(__file__).with_name("manifest_v1"), tmp_path / "loras/.tercet")
    base, sent = save_tiny_llama(tmp_path / "tiny"), []
    engine = SimpleNamespace(send=sent.append)
    registry = LoraRegistry(WorkerSettings(model=model, lora_dir=tmp_path / "loras"))
    room = room_of(tmp_path / "tiny")
    asyncio.run(registry.start(engine, room.shapes, room.weights))

    recorded = json.loads((record / "manifest.json").read_bytes())["models"][model]
    assert {one.name: {"path": one.path, "digest": one.digest} for one in registry.listing.adapters} == recorded
    loaded = dict(pair for message in sent for pair in message.adapters)
    for entry in recorded.values():
        reference = PeftModel.from_pretrained(deepcopy(base), record / entry["digest"]).eval()
        assert error_against(reference, tmp_path / "tiny", loaded[entry["digest"]]) < 1e-3
