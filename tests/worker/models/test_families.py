import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from threading import Barrier

import pytest
import torch
from transformers import AutoConfig

from tercet.model import checkpoint
from tercet.model.config import ModelConfig
from tercet.runtime.errors import StartupError
from tercet_worker.distributed.group import ParallelGroup
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.kernels.reference import ReferenceKernels
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models import registry
from tests.support.batches import make_batch
from tests.support.families import FAMILIES, VOCAB_SIZE, WINDOW
from tests.support.models import build_model, forward_logits, open_engine, run, worst_error

PROMPT = torch.randint(VOCAB_SIZE, (3 * WINDOW,), generator=torch.Generator().manual_seed(0)).tolist()
TEXT_TYPES = [name for name, family in registry.DECODERS.items() if ".multimodal." not in family.__module__]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, FAMILIES[name](folder)

    return save


def logits_of(model, token_ids=PROMPT, embeds=None):
    batch = make_batch([(list(range(8)), 0, len(token_ids))], token_ids=token_ids)._replace(embeds=embeds)
    return forward_logits(model, batch)


def test_every_family_has_a_checkpoint_to_compare_with_transformers():
    assert set(TEXT_TYPES) <= FAMILIES.keys()


@pytest.mark.parametrize(("kernels", "tolerance"), [("reference", 1e-4), ("cpu", 0.01)])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers_past_its_window(saved, name, kernels, tolerance):
    folder, reference = saved(name)
    prompts = [PROMPT, PROMPT[: WINDOW - 5][::-1]]  # the second leaves its first window while it decodes
    sampling = SamplingParams(max_tokens=12, temperature=0, logprobs=5, prompt_logprobs=5)
    with open_engine(folder, kernels=kernels, max_num_batched_tokens=29) as engine:
        answers = run(engine, *(Request(index, prompt, sampling) for index, prompt in enumerate(prompts)))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer.token_ids) == 12
        assert worst_error(reference, prompt, answer) < tolerance


@dataclass(frozen=True)
class ThreadGroup(ParallelGroup):
    parts: list
    barrier: Barrier

    def gather(self, x):
        self.parts[self.rank] = x
        self.barrier.wait()
        parts = list(self.parts)
        self.barrier.wait()
        return parts

    def all_reduce(self, x):
        return sum(self.gather(x))

    def all_gather(self, x):
        return torch.cat(self.gather(x), dim=-1)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_ranks_together_match_transformers(saved, name, size):
    folder, reference = saved(name)
    parts, barrier = [None] * size, Barrier(size, timeout=30)
    models = [build_model(folder, group=ThreadGroup(rank, size, parts, barrier)) for rank in range(size)]
    expected = reference(torch.tensor([PROMPT])).logits[0]
    with ThreadPoolExecutor(size) as threads:
        for logits in threads.map(logits_of, models):
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_embeddings_divided_by_the_scale_are_inputs_embeds(saved, name):
    folder, reference = saved(name)
    model = build_model(folder)
    embeds = torch.randn(9, model.hidden_size)
    logits = logits_of(model, list(range(-1, -10, -1)), embeds / model.embedding_scale)
    torch.testing.assert_close(logits, reference(inputs_embeds=embeds[None]).logits[0], atol=1e-4, rtol=0)
    assert model.lm_head.matrix is model.embedding


class MetaWeights(dict):
    """Notes the shape of each tensor that is taken, and holds no values."""

    names = ()

    def take(self, name, *shape):
        self[name] = shape
        return torch.empty(shape, device="meta")

    take_weight = take

    def discard(self, *suffixes):
        pass


def describe(folder, config):
    """What the model that is built from this config.json reads, and the numbers that it computes with."""
    (folder / "config.json").write_text(json.dumps(config))
    shapes, kernels = MetaWeights(), ReferenceKernels(torch.device("meta"), torch.float32)
    model = registry.build(ModelConfig.from_folder(folder, max_model_len=8), WeightLoader(shapes, kernels))
    layers = [(layer.mixer.params, layer.mixer_norm.eps) for layer in model.layers]
    return shapes, model.heads, model.embedding_scale, layers


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *((model_type, {}) for model_type in TEXT_TYPES),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"sliding_window": 9, "max_window_layers": 2}),
        ("qwen2", {"sliding_window": 9, "max_window_layers": 2, "use_sliding_window": True}),
        ("qwen3", {"use_sliding_window": True}),
        ("gemma3_text", {"sliding_window": 9, "sliding_window_pattern": 4}),
    ],
)
def test_an_old_sparse_config_means_what_transformers_makes_of_it(tmp_path, model_type, settings):
    sizes = {"vocab_size": 40000, "hidden_size": 512, "intermediate_size": 8, "num_attention_heads": 64}
    old = {"model_type": model_type, "num_hidden_layers": 30} | sizes | settings
    assert describe(tmp_path, old) == describe(tmp_path, AutoConfig.for_model(**deepcopy(old)).to_dict())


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
