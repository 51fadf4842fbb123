import inspect
import shutil
import subprocess
import sys
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tercet.model import checkpoint
from tercet.runtime.engine_args import SpeculativeConfig
from tercet.runtime.errors import StartupError
from tercet_worker.distributed.group import ParallelGroup
from tercet_worker.engine.messages import Embeds, Request, SamplingParams
from tercet_worker.engine.speculation.ngram import NgramProposer
from tercet_worker.kernels.cpu.backend import CpuKernels
from tercet_worker.kernels.quantized_weight import QuantizedWeight
from tercet_worker.layers.attention import Attention
from tercet_worker.layers.norm import RMSNorm
from tercet_worker.layers.rotary import rotary_table
from tercet_worker.lora.peft_format import BaseModelInfo
from tercet_worker.models import registry
from tercet_worker.models.tensor_names import is_tower_tensor
from tercet_worker.quantization.registry import ROUNDINGS
from tests.support.adapters import read, save_adapter
from tests.support.batches import make_batch
from tests.support.families import FAMILIES, VOCAB_SIZE, WINDOW
from tests.support.meta import build_on_meta
from tests.support.models import build_model, forward_logits, open_engine, run, worst_error, worst_error_but_for_ties
from tests.support.ranks import on_ranks
from tests.support.tiny import save

PROMPT = torch.randint(VOCAB_SIZE, (3 * WINDOW,), generator=torch.Generator().manual_seed(0)).tolist()
TOLERANCE = 3e-4  # in float32
TEXT_TYPES = [name for name, family in registry.DECODERS.items() if ".multimodal." not in family.__module__]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def checkpoint_of(name, **changes):
        folder = tmp_path_factory.mktemp(name)
        return folder, FAMILIES[name](folder, **changes)

    return checkpoint_of


def logits_of(model, token_ids=PROMPT, embeds=None):
    batch = make_batch([(list(range(8)), 0, len(token_ids))], token_ids=token_ids)._replace(embeds=embeds)
    return forward_logits(model, batch)


def test_every_family_has_a_checkpoint_to_compare_with_transformers():
    assert set(TEXT_TYPES) <= FAMILIES.keys()


def scored(engine, adapter=None):
    """The second prompt leaves its first window while it decodes."""
    prompts = [PROMPT, PROMPT[: WINDOW - 5][::-1]]
    sampling = SamplingParams(max_tokens=12, temperature=0, logprobs=5, prompt_logprobs=5)
    answers = run(engine, Request(0, prompts[0], sampling), Request(1, prompts[1], sampling, adapter=adapter))
    assert [len(answer.token_ids) for answer in answers] == [12, 12]
    return list(zip(prompts, answers, strict=True))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers_past_its_window_and_peft_with_an_adapter(saved, name, tmp_path):
    folder, reference = saved(name)
    room = BaseModelInfo(build_model(folder).make_adapter_slots(1, 16), 16)
    linears = [path for path, module in reference.named_modules() if type(module) is torch.nn.Linear]
    in_layers = [path for path in linears if "layers." in path and not is_tower_tensor(path)]
    targets = [path for path in in_layers if path[path.rindex("layers.") :] in room.shapes]
    targets = [path for path in targets if not path.endswith(".mixer.out_proj")]  # which PEFT refuses
    assert len(targets) > len(in_layers) / 2
    adapted = save_adapter(reference, tmp_path, 0, target_modules=targets)
    with open_engine(folder, kernels="reference", max_num_batched_tokens=29, enable_lora=True) as engine:
        plain, with_adapter = scored(engine, read(tmp_path, room))
    assert worst_error(reference, *plain) < TOLERANCE
    assert worst_error(adapted, *with_adapter) < TOLERANCE
    assert worst_error(reference, *with_adapter) > 0.1


@pytest.mark.parametrize("name", FAMILIES)
def test_on_the_cpu_it_has_the_same_bits_whatever_surrounds_a_request(saved, name):
    folder, reference = saved(name)
    sampling = SamplingParams(WINDOW + 6, temperature=0.8, logprobs=2)
    requests = [
        Request(n, PROMPT[n : n + length], sampling, seed=n) for n, length in enumerate([70, 9, 14, 12, 15, 11])
    ]
    options = {"block_size": 16, "num_threads": 1, "speculation": SpeculativeConfig("none")}
    with open_engine(folder, **options) as engine:
        assert engine.model.recordable
        alone = [run(engine, request)[0] for request in requests]
        assert worst_error_but_for_ties(reference, scored(engine)) < 0.02
        [cached] = run(engine, requests[0])
    assert cached == alone[0]
    assert cached.cached_tokens > 0

    options |= {"num_threads": 2, "speculation": SpeculativeConfig("ngram"), "max_num_batched_tokens": 13}
    with open_engine(
        folder, **options, num_gpu_blocks_override=10, max_num_seqs=4, scheduling_policy="priority"
    ) as engine:
        assert run(engine, *requests[:2], late=[replace(request, priority=-1) for request in requests[2:]]) == alone
        assert engine.scheduler.stats.preemptions > 0

        first, expected = requests[0], alone[0]
        [rest] = run(engine, replace(first, output_token_ids=expected.token_ids[:9], cache_scope=b"elsewhere"))
        assert (rest.token_ids, rest.logprobs) == (expected.token_ids[9:], expected.logprobs[9:])

        def propose(_, wanted):  # a random model repeats nothing, so drafts come from the answer, with mistakes
            drafts = [0 if index % 7 == 6 else token for index, token in enumerate(expected.token_ids)]
            return [drafts[sequence.num_output :][:count] for sequence, count in wanted.items()]

        accepted_before = engine.scheduler.stats.accepted_tokens
        with patch.multiple(NgramProposer, propose=propose, acceptance_rate=lambda *_: 0.99):
            assert run(engine, first) == [expected]
        assert engine.scheduler.stats.accepted_tokens > accepted_before + 5


@pytest.mark.parametrize("name", FAMILIES)
def test_the_ranks_together_match_transformers(saved, name):
    folder, reference = saved(name)
    expected = reference(torch.tensor([PROMPT])).logits[0]
    for logits in on_ranks(4, lambda group: build_model(folder, group=group), logits_of):
        torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_rounded_weights_give_what_their_values_do_on_two_ranks_and_on_the_cpu(saved, name, cpu_kernels):
    (folder, reference), known, roundings = saved(name), {}, dict(ROUNDINGS)

    def build(kind, finish=lambda weight: weight, **options):
        def rounded(bits, weight, device):  # once for all the models, since it takes most of the time
            if (key := (bits, weight.shape, weight.numpy().tobytes())) not in known:
                known[key] = roundings[bits](weight, device)
            return finish(known[key])

        with patch.dict(ROUNDINGS, {bits: partial(rounded, bits) for bits in roundings}):
            return build_model(folder, quantization=kind, **options)

    expected = {kind: logits_of(build(kind, QuantizedWeight.dequantize)) for kind in ("int8", "int4")}
    assert (expected["int8"] - reference(torch.tensor([PROMPT])).logits[0]).abs().max() > 10 * TOLERANCE
    for logits in on_ranks(2, lambda group: build("int4", group=group), logits_of):
        torch.testing.assert_close(logits, expected["int4"], atol=TOLERANCE, rtol=0)
    errors = logits_of(build("int8", kernels=cpu_kernels)) - expected["int8"]  # it rounds activations too
    assert errors.abs().median() < 0.1 * expected["int8"].std()


@pytest.fixture(scope="module")
def cpu_kernels():
    with closing(CpuKernels(torch.float32, threads=1)) as kernels:
        yield kernels


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "granite", "gemma4_text"])
def test_embeddings_divided_by_the_scale_are_inputs_embeds(saved, name):
    folder, reference = saved(name, hidden_size_per_layer_input=0) if name == "gemma4_text" else saved(name)
    model = build_model(folder)
    embeds = torch.randn(9, model.hidden_size)
    logits = logits_of(model, list(range(-1, -10, -1)), embeds / model.embedding_scale)
    torch.testing.assert_close(logits, reference(inputs_embeds=embeds[None]).logits[0], atol=1e-4, rtol=0)
    assert (model.lm_head.matrix is model.embedding) == (name != "granite")


def test_a_model_with_per_layer_inputs_takes_no_embeddings(saved):
    request = Request(0, [5, -1], SamplingParams(1), embeds=Embeds(bytearray(4 * 128), b""))
    with open_engine(saved("gemma4_text")[0], kernels="reference") as engine:
        assert "prompt_embeds" in run(engine, request)[0].error


@pytest.mark.parametrize(
    ("name", "extra", "overrides"),
    [
        ("gemma4_text", "model.layers.4.self_attn.k_proj.weight", {}),
        ("qwen3_5_text", "mtp.fc.weight", {}),
        ("deepseek_v3", "model.layers.2.shared_head.head.weight", {"num_nextn_predict_layers": 1}),
    ],
)
def test_what_published_checkpoints_hold_and_transformers_skips_is_skipped(saved, tmp_path, name, extra, overrides):
    def build_with(tensor_name):
        shutil.copy(folder / "config.json", tmp_path)
        save_file(
            load_file(folder / "model.safetensors") | {tensor_name: torch.ones(2)}, tmp_path / "model.safetensors"
        )
        return build_model(tmp_path, overrides)

    folder, _ = saved(name)
    assert torch.equal(logits_of(build_with(extra)), logits_of(build_model(folder)))
    with pytest.raises(StartupError, match="no use for"):
        build_with("model.layers.7.self_attn.k_proj.weight")


SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("wrapper", "name", "vision"),
    [
        ("mistral3", "ministral3", SIGLIP | {"model_type": "pixtral"}),
        ("lfm2_vl", "lfm2", SIGLIP | {"model_type": "siglip2_vision_model"}),
        ("kimi_k25", "deepseek_v3", SIGLIP),
        ("qwen3_5", "qwen3_5_text", {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}),
    ],
)
def test_a_wrapper_is_served_as_its_text_model(saved, tmp_path, wrapper, name, vision):
    config = AutoConfig.for_model(wrapper, text_config=deepcopy(saved(name)[1].config), vision_config=vision)
    expected = save(config, tmp_path, "AutoModelForImageTextToText")(torch.tensor([PROMPT])).logits[0]
    model = build_model(tmp_path, limit_mm_per_prompt={"image": 0, "video": 0})
    assert type(model) is registry.DECODERS[name]
    torch.testing.assert_close(logits_of(model), expected, atol=TOLERANCE, rtol=0)


def test_a_setting_that_neither_the_family_nor_the_fallback_can_run_is_named(saved):
    with pytest.raises(StartupError, match=r"qwen3_next cannot take hidden_act as 'gelu'.* linear_attention layers"):
        build_model(saved("qwen3_next")[0], {"hidden_act": "gelu"})


def test_a_family_is_under_100_lines_and_in_the_manual():
    manual = (Path(__file__).parents[3] / "docs/models.md").read_text()
    listed = " ".join(line for line in manual.splitlines() if line.startswith("| "))
    for model_type, family in registry.DECODERS.items():
        assert len(Path(inspect.getfile(family)).read_text().splitlines()) < 100, model_type
    assert [name for name in (*registry.DECODERS, *registry.WRAPPERS) if f"`{name}`" not in listed] == []


def describe(folder, config):
    """What the model that is built from this config.json reads, and the numbers that it computes with."""
    model, shapes = build_on_meta(folder, config, max_model_len=8)
    layers = [(one.params._replace(sinks=None), one.rotary.shape) for one in model.modules() if type(one) is Attention]
    norms = [module.eps for module in model.modules() if isinstance(module, RMSNorm)]
    tables = {kind: rotary_table(model.config, 64, 8, kind).tolist() for kind in model.rotary}
    return shapes, model.heads, model.embedding_scale, model.cache_specs, layers, norms, tables


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *((model_type, {}) for model_type in TEXT_TYPES),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"sliding_window": 9, "max_window_layers": 2}),
        ("qwen2", {"sliding_window": 9, "max_window_layers": 2, "use_sliding_window": True}),
        ("qwen3", {"use_sliding_window": True}),
        ("olmo3", {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}}),
        ("smollm3", {"sliding_window": 9, "use_sliding_window": True}),
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "num_kv_shared_layers": 8}),
        ("gemma4_text", {"num_global_key_value_heads": 2, "global_head_dim": 64, "num_hidden_layers": 8}),
        ("gemma3_text", {"sliding_window": 9, "sliding_window_pattern": 4}),
    ],
)
def test_an_old_sparse_config_means_what_transformers_makes_of_it(tmp_path, model_type, settings):
    sizes = {"vocab_size": 40000, "hidden_size": 512, "intermediate_size": 8, "num_attention_heads": 64}
    num_layers = 30 if ".dense." in registry.DECODERS[model_type].__module__ else 4  # hundreds of experts take time
    old = {"model_type": model_type, "num_hidden_layers": num_layers} | sizes | settings
    assert describe(tmp_path, old) == describe(tmp_path, AutoConfig.for_model(**deepcopy(old)).to_dict())


def test_olmo_scales_only_its_full_layers_in_either_spelling(tmp_path):
    sizes = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 2}
    sizes |= {"model_type": "olmo3", "num_hidden_layers": 4, "max_position_embeddings": 64}
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8}
    older, newer = {"rope_scaling": yarn, "rope_theta": 90.0}, {"rope_parameters": yarn | {"rope_theta": 90.0}}
    by_type = {"full_attention": newer["rope_parameters"], "sliding_attention": {"rope_theta": 90.0}}
    expected = describe(tmp_path, sizes | {"rope_parameters": by_type})
    assert describe(tmp_path, sizes | older) == describe(tmp_path, sizes | newer) == expected


def test_a_published_gemma_config_gets_its_defaults(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    published = describe(tmp_path, {"model_type": "gemma3", "text_config": text})
    config, expected = checkpoint.read_config(tmp_path, {}), AutoConfig.from_pretrained(tmp_path).text_config
    assert published == describe(tmp_path, expected.to_dict())
    assert checkpoint.context_len(config, None) == expected.max_position_embeddings


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"model_type": "gpt2"},
        {"model_type": "llama", "hidden_act": "gelu"},
        {"model_type": "llama", "rope_scaling": {"type": "unheard_of"}},
        {"model_type": "qwen3", "layer_types": ["chunked_attention"]},
        {"model_type": "gemma3_text", "attn_logit_softcapping": 50.0},
        {"model_type": "gemma4_text", "use_bidirectional_attention": "all"},
        {"model_type": "gemma4_text", "vocab_size_per_layer_input": 1000},
        {"model_type": "gemma4_text", "per_layer_config": {"00": {"head_dim": 64}}},
        {"model_type": "llava", "text_config": {"model_type": "olmo3"}},
        {"model_type": "gemma3_text", "final_logit_softcapping": 30.0},
    ],
)
def test_what_the_shared_layers_lack_is_not_native(config):
    assert registry.native_decoder(config) is None


@pytest.mark.parametrize(
    ("size", "overrides", "message"), [(3, {}, "one of: 1, 2, 4"), (2, {"hidden_act": "gelu"}, "cannot split")]
)
def test_an_impossible_split_stops_start_up(saved, size, overrides, message):
    with pytest.raises(StartupError, match=message):
        build_model(saved("llama")[0], overrides, group=ParallelGroup(0, size))


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        ({"model_type": "gpt2", "n_head": 12, "n_embd": 768}, (12, 12, 64)),
        ({"model_type": "gemma3"}, (8, 4, 256)),
        ({"num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 2880, "head_dim": 64}, (64, 8, 64)),
        ({}, (8, 8, 64)),
    ],
)
def test_estimate_heads(config, shape):
    assert registry.estimate_heads(config) == shape


def test_the_registry_does_not_import_transformers():
    code = "import sys, tercet_worker.models.registry; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
