"""What the latent families have beyond the checks that all families share."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from transformers import AutoConfig

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.reference import ReferenceKernels
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.lora.errors import BadAdapter
from tercet_worker.models import registry
from tests.support.adapters import read, room_of, save_adapter
from tests.support.families_latent import FAMILIES, SIZES
from tests.support.folders import edit_config
from tests.support.meta import MetaWeights
from tests.support.models import build_model, weightless_config
from tests.support.quantized import compressed_tensors
from tests.support.quantized.checks import PROMPT, rank_errors
from tests.support.quantized.experts import with_weights
from tests.support.quantized.files import editing, load_source
from tests.worker.models.test_families import TOLERANCE, logits_of


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Formats' groups divide its inputs. As in the published models, blocks of 128 do not divide all its outputs."""
    folder, sizes = (
        tmp_path_factory.mktemp("source"),
        {"q_lora_rank": 128, "kv_lora_rank": 128, "intermediate_size": 128},
    )
    return folder, FAMILIES["deepseek_v32"](folder, **sizes, first_k_dense_replace=2)


def write_fp8(source, folder, **settings):
    """transformers quantizes whole blocks only, so each matrix is padded for it."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    quantizer, decoded = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings)), {}
    with editing(shutil.copytree(source, folder)) as (tensors, config):
        config |= quantizer.quantization_config.to_dict()
        for name, weight in list(tensors.items()):
            if "layers." in name and weight.ndim == 2 and "weights_proj" not in name:
                made = Fp8Quantize(quantizer).convert({name: functional.pad(weight, (0, 0, 0, -len(weight) % 128))})
                tensors |= made | {name: made[name][: len(weight)]}
                scales = torch.kron(made[f"{name}_scale_inv"].float(), torch.ones(128, 128))
                decoded[name] = (made[name].float() * scales)[: len(weight)]
    return decoded


@pytest.mark.parametrize("format", ["fp8", "ue8m0", "ct-nvfp4", "w4a16"])
def test_a_quantized_checkpoint_gives_what_its_values_do(source, format, tmp_path, caplog):
    folder = tmp_path / format
    if format in compressed_tensors.FORMATS:
        decoded = compressed_tensors.write(source[0], folder, compressed_tensors.FORMATS[format])
        plain = tmp_path / "plain"
        load_source(source[0], torch.bfloat16).save_pretrained(plain)
    else:
        decoded = write_fp8(source[0], folder, **{"scale_fmt": format} if format == "ue8m0" else {})
        plain = shutil.copytree(source[0], tmp_path / "plain")
    assert {"kv_b_proj", "kv_a_proj_with_mqa", "wq_b", "wk"} <= {name.split(".")[-2] for name in decoded}
    error, [model, _] = rank_errors(folder, with_weights(plain, decoded))
    exact = all(weight.dtype == torch.float32 for weight in decoded.values())  # NVFP4's library decodes to bfloat16
    assert error < (TOLERANCE if exact else 0.1)
    assert model.layers[0].mixer.down_proj.matrix.nbytes < 2 * (128 + 128 + 16) * 256
    assert "Widened" not in caplog.text


def test_an_adapter_of_the_absorbed_matrix_is_refused_by_name(source, tmp_path):
    save_adapter(source[1], tmp_path, 0, target_modules=["q_b_proj", "kv_b_proj"])
    with pytest.raises(BadAdapter, match="kv_b_proj"):
        read(tmp_path, room_of(source[0]))


def test_a_folder_as_its_makers_publish_it(tmp_path):
    """It has older keys, a layer that predicts further tokens, and an indexer that a shared layer does not use."""
    yarn = {"factor": 8, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
    reference = FAMILIES["glm_moe_dsa"](tmp_path, rope_parameters={"rope_type": "yarn", "rope_theta": 900.0} | yarn)
    with editing(tmp_path) as (tensors, _):
        for name in [name for name in tensors if ".layers.2." in name]:
            tensors[name.replace(".layers.2.", ".layers.3.")] = tensors[name].clone()
            if ".indexer." in name:
                tensors[name.replace(".layers.2.", ".layers.1.")] = tensors[name].clone()
        tensors["model.layers.3.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    absent = dict.fromkeys(("rope_parameters", "layer_types", "mlp_layer_types", "indexer_types"))
    edit_config(tmp_path, **absent, rope_theta=900, rope_scaling={"type": "yarn"} | yarn, num_nextn_predict_layers=1)
    expected = reference(torch.tensor([PROMPT])).logits[0]
    torch.testing.assert_close(logits_of(build_model(tmp_path), PROMPT), expected, atol=TOLERANCE, rtol=0)


def on_meta(folder, **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 9, "num_attention_heads": 4}
    config = weightless_config(folder, {"model_type": "glm_moe_dsa"} | sizes | SIZES | settings).model
    return registry.build(config, WeightLoader(MetaWeights(), ReferenceKernels(torch.device("meta"), torch.float32)))


@pytest.mark.parametrize(
    "settings",
    [
        {"index_topk_freq": 4},
        {"index_topk_freq": 3, "index_skip_topk_offset": 3},
        {"index_topk_freq": 2, "index_topk_pattern": "FSSFFSFSS"},
        {"index_topk_pattern": "FFFFFFFFF", "indexer_types": ["full", "shared", "shared"] * 3},
    ],
)
def test_only_a_layer_with_an_indexer_caches_its_keys_or_starts_a_stage(tmp_path, settings):
    kinds = AutoConfig.for_model("glm_moe_dsa", num_hidden_layers=9, **settings).indexer_types
    model = on_meta(tmp_path, **settings)
    assert [spec.index_size for spec in model.cache_specs] == [128 * (kind == "full") for kind in kinds]
    assert list(map(model.can_start_stage, range(9))) == [kind == "full" for kind in kinds]


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_lora_rank": "512"},
        {"q_lora_rank": None},
        {"qk_rope_head_dim": 15},
        {"index_topk": 0},
        {"index_head_dim": 8},
        {"first_k_dense_replace": None},
        {"mlp_layer_types": ["dense"]},
        {"indexer_types": ["shared"] * 9},
        {"index_topk_pattern": "FSX" * 3},
        {"index_skip_topk_offset": 0, "index_topk_freq": 2},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_bad_setting_is_named(tmp_path, settings):
    with pytest.raises(StartupError, match=f"^{next(iter(settings))} is "):
        on_meta(tmp_path, **settings)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "deepseek_v3", "scoring_func": "softmax"},
        {"model_type": "deepseek_v32", "rope_interleave": False},
        {"model_type": "glm_moe_dsa", "indexer_rope_interleave": False},
        {"model_type": "glm4_moe_lite", "partial_rotary_factor": 0.5},
    ],
)
def test_a_setting_that_would_be_ignored_is_not_native(config):
    assert registry.native_decoder({"model_type": config["model_type"]})
    assert registry.native_decoder(config) is None
