"""LoRA on small random models, against PEFT."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.lora import peft_format, sources
from tercet_worker.lora.errors import BadAdapter
from tests.support.adapters import read, room_of, save_adapter
from tests.support.models import open_engine, run, save_tiny_llama, worst_error

PROMPT = list(range(5, 75))
SCORED = SamplingParams(6, temperature=1.0, logprobs=3, prompt_logprobs=3)
KINDS = [
    {},
    {"r": 3, "target_modules": ["v_proj", "up_proj"], "use_rslora": True, "dtype": torch.bfloat16},
    {"rank_pattern": {"k_proj": 16}, "alpha_pattern": {r"1\.mlp\.\w+": 40}, "dtype": torch.float16},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("base")


@pytest.fixture(scope="module")
def references(folder):
    """The base model, then each adapter."""
    base = save_tiny_llama(folder, attention_bias=True, mlp_bias=True)
    return [base, *(save_adapter(base, folder / str(n), n, strength=0.2, **kind) for n, kind in enumerate(KINDS))]


@pytest.fixture(scope="module")
def requests(folder, references):
    room = room_of(folder)
    adapters = [None, *(read(folder / str(n), room) for n in range(len(KINDS)))]
    return [Request(n, PROMPT, SCORED, adapter=adapter) for n, adapter in enumerate(adapters)]


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_adapters_and_the_base_model_in_one_step_match_peft(folder, references, requests, kernels):
    with open_engine(folder, enable_lora=True, kernels=kernels) as engine:
        for request in requests:
            engine.add(replace(request, id=10 + request.id, sampling=SamplingParams(1)))
        assert len(engine.step()) == len(requests)
        answers = run(engine, *requests)
    for own, answer in enumerate(answers):
        errors = [worst_error(reference, PROMPT, answer) for reference in references]
        assert errors.pop(own) < 0.02
        assert min(errors) > 0.2


@pytest.mark.parametrize(
    "options", [{}, {"max_loras": 1}, {"max_loras": 2, "like_a_gpu": True, "max_num_batched_tokens": 50}], ids=str
)
def test_answers_do_not_depend_on_neighbours_or_slots(folder, requests, options):
    with open_engine(folder) as engine:
        alone = run(engine, requests[0])
    with open_engine(folder, enable_lora=True) as engine:
        alone += [run(engine, request)[0] for request in requests[1:]]
    with open_engine(folder, enable_lora=True, **options) as engine:
        twice = [*reversed(requests), *(replace(request, id=10 + request.id) for request in requests)]
        assert run(engine, *twice) == [*reversed(alone), *alone]


def test_a_cached_prefix_serves_only_its_own_adapter(folder, requests):
    with open_engine(folder, enable_lora=True) as engine:
        plain = [replace(request, sampling=SamplingParams(1)) for request in requests]
        assert [answer.cached_tokens for answer in run(engine, *plain)] == [0] * 4
        assert [answer.cached_tokens for answer in run(engine, *plain)] == [64] * 4


def test_fused_projections(tmp_path):
    from transformers import Phi3Config, Phi3ForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 50, "num_attention_heads": 4, "num_key_value_heads": 2}
    rest = {"vocab_size": 99, "num_hidden_layers": 2, "pad_token_id": 0, "eos_token_id": 1, "initializer_range": 0.1}
    base = Phi3ForCausalLM(Phi3Config(**sizes, **rest, max_position_embeddings=128)).requires_grad_(False).eval()
    base.save_pretrained(tmp_path)
    reference = save_adapter(base, tmp_path / "adapter", 0, strength=0.2)
    with open_engine(tmp_path, enable_lora=True) as engine:
        [answer] = run(engine, Request(0, PROMPT, SCORED, adapter=read(tmp_path / "adapter", room_of(tmp_path))))
    assert worst_error(reference, PROMPT, answer) < 0.02 < worst_error(base, PROMPT, answer)


def test_a_config_reads_alike_with_a_bom_and_crlf_and_a_mistake_names_its_line(folder, references):
    plain = sources.from_folder(folder / "0", (room := room_of(folder)).max_bytes)
    marked = plain._replace(config=b"\xef\xbb\xbf" + plain.config.replace(b"\n", b"\r\n"))
    np.testing.assert_equal(peft_format.read(marked, room).modules, peft_format.read(plain, room).modules)
    for mistake, said in (b"True", "valid JSON"), (b'"\xe9"', "UTF-8"):
        with pytest.raises(BadAdapter, match=f"^adapter_config.json, line 2: this is not {said}"):
            peft_format.read(plain._replace(config=b'{\r\n"use_rslora": %s}' % mistake), room)


Q = "base_model.model.model.layers.0.self_attn.q_proj"


def pair_for(module, height):
    return {f"{module}.lora_A.weight": torch.ones(8, 72), f"{module}.lora_B.weight": torch.ones(height, 8)}


@pytest.mark.parametrize(
    ("config", "tensors", "said"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, {}, "task_type"),
        ({"kasa_config": {"beta": 0.1}}, {}, "kasa_config"),
        ({"use_next_years_variant": True}, {}, "use_next_years_variant"),
        ({"next_years_scale": 0}, {}, "next_years_scale"),
        ({"r": 4}, {}, "rank 8, but r or rank_pattern makes it 4"),
        ({"rank_pattern": {"v_proj": 16}}, {}, "v_proj has weights of rank 8"),
        ({"target_modules": ["c_attn"]}, {}, "target_modules names none"),
        ({"target_modules": "("}, {}, "target_modules is not valid"),
        ({"use_rslora": "false"}, {}, "use_rslora"),
        ({"init_lora_weights": False}, {f"{Q}.lora_{side}.weight": None for side in "AB"}, "make them up"),
        ({"bias": "all"}, {f"{Q}.base_layer.bias": torch.zeros(72)}, "changes the model's own .*q_proj.bias"),
        ({}, {"base_model.model.model.embed_tokens.weight": torch.zeros(302, 72)}, "changes the model's own .*embed"),
        ({}, {f"{Q}.lora_magnitude_vector": torch.zeros(72)}, "neither a LoRA matrix nor a copy"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        *(({"init_lora_weights": name}, {}, f"is '{name}'") for name in ("pissa_niter_4", "astra", "next_years")),
        ({"lora_alpha": "much"}, {}, "lora_alpha"),
        ({"lora_alpha": 1e30}, {}, "too large"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern"),
        ({"target_modules": ".*"}, pair_for("base_model.model.lm_head", 301), "'lm_head' is not one of"),
        ({"target_modules": ".*"}, pair_for(Q.replace(".0.", ".7."), 72), "layers.7"),
        ({}, {f"{Q}.lora_A.weight": torch.zeros(8, 71)}, "another model"),
        ({}, {f"{Q}.lora_A.weight": torch.zeros(8, 72, dtype=torch.int32)}, "floats"),
        ({}, {f"{Q}.lora_A.weight": torch.full((8, 72), torch.nan)}, "not a number"),
        ({}, {f"{Q}.lora_A.weight": None}, "lacks lora_A"),
        ({}, {f"{Q}.lora_A.weight": torch.zeros(17, 72), f"{Q}.lora_B.weight": torch.zeros(72, 17)}, "--max-lora-rank"),
        ({}, {"padding": torch.zeros(1 << 19)}, "more than --max-lora-rank could need"),
    ],
)
def test_what_is_not_plain_lora_for_this_model_is_refused(folder, references, tmp_path, config, tensors, said):
    saved = json.loads((folder / "0/adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(saved | config))
    tensors = load_file(folder / "0/adapter_model.safetensors") | tensors
    save_file({name: t for name, t in tensors.items() if t is not None}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(BadAdapter, match=said):
        read(tmp_path, room_of(folder))
