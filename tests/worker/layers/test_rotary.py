from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig
from transformers.models.gemma3.modeling_gemma3 import Gemma3RotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding

from tercet.runtime.errors import StartupError
from tercet_worker.layers.rotary import rotary_table
from tercet_worker.models.registry import DECODERS

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64, "max_position_embeddings": 1024}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}


def assert_matches(module, model_type, settings, positions=1024, *layer_type):
    """In the spelling given, and in the one that transformers saves."""
    config = AutoConfig.for_model(model_type, **deepcopy(SIZES | settings))
    waves = module(config)(torch.zeros(1), torch.arange(positions)[None], *layer_type)
    expected = torch.cat([wave[0].chunk(2, dim=1)[0] for wave in waves], dim=1)
    for spelling in (SIZES | settings, config.to_dict()):
        table = rotary_table(DECODERS[model_type].with_defaults(spelling), 64, positions, *layer_type)
        torch.testing.assert_close(table, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 2.0},
        {"type": "dynamic", "factor": 2.0},
        {"rope_type": "llama3", **LLAMA3},
        YARN,
        {"type": "yarn", "factor": 4.0},
        YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"attention_factor": 0.8},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    ],
)
def test_scalings_match_transformers(scaling):
    assert_matches(LlamaRotaryEmbedding, "llama", {"rope_theta": 500000.0, "rope_scaling": scaling})


@pytest.mark.parametrize("positions", [256, 257])
@pytest.mark.parametrize("name", ["longrope", "su", "yarn"])
def test_the_context_picks_longrope_factors(name, positions):
    scaling = {"type": name, "short_factor": [1.5] * 24, "long_factor": [1.0 + index for index in range(24)]}
    settings = {"rope_scaling": scaling, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 256}
    assert_matches(Phi3RotaryEmbedding, "phi3", settings, positions)


@pytest.mark.parametrize("layer_type", ["full_attention", "sliding_attention"])
@pytest.mark.parametrize("bases", [{}, {"rope_theta": 7000.0, "rope_local_base_freq": 300.0}])
def test_gemma_scales_only_its_global_layers(bases, layer_type):
    settings = bases | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    assert_matches(Gemma3RotaryEmbedding, "gemma3_text", settings, 1024, layer_type)


def test_an_override_in_the_old_spelling_applies_to_the_new():
    mixed = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}, "rope_scaling": YARN}
    assert rotary_table(mixed, 64, 99).equal(rotary_table({"rope_theta": 300.0, "rope_scaling": YARN}, 64, 99))


def test_an_unknown_scaling_is_refused():
    with pytest.raises(StartupError, match="'spiral' is not supported"):
        rotary_table({"rope_scaling": {"type": "spiral"}}, 64, 8)
