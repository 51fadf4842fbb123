"""Models with an FP8 cache, against transformers with its keys and values rounded."""

import logging
import math
import re
import shutil

import pytest
import torch

from tercet.runtime.engine_args import SpeculativeConfig
from tercet.runtime.errors import StartupError
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.layers.encoder import EncoderLayer, EncoderStack, Heads
from tercet_worker.loading.loader import load
from tests.support import families_latent, fp8_cache, other_decoders, pooling_models
from tests.support.families import FAMILIES
from tests.support.models import build_model, engine_config, logprob_errors, open_engine, run, save_tiny_llama
from tests.support.quantized.checks import PROMPT, SCORED, assert_same_bits
from tests.support.quantized.files import editing
from tests.support.stages import answers, open_pipeline
from tests.worker.kv_cache.test_copier import export, go_on, opened, shared_memory

FP8 = {"kv_cache_dtype": "fp8"}
ATTENTION = "model.layers.0.self_attn"
# Every kind of cache: windows and sinks, shared ones, beside states, and latents with an indexer or none.
KINDS = "qwen3", "gpt_oss", "gemma4_text", "nemotron_h", "deepseek_v3", "glm_moe_dsa"


@pytest.fixture(autouse=True)
def _keep_torchs_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def assert_like_transformers(folder, reference, scales, latent=False, **options):
    """A last bit can send a number to the next code, so the bound is a share of what rounding does at all."""
    with open_engine(folder, max_num_batched_tokens=17, **FP8, **options) as engine:
        [answer] = run(engine, Request(0, PROMPT, SCORED))
    with fp8_cache.rounding(fp8_cache.by_layer(scales), latent):
        error = logprob_errors(reference, PROMPT, answer).mean()
    assert error < logprob_errors(reference, PROMPT, answer).mean() / 10


@pytest.mark.parametrize("name", KINDS)
def test_logprobs_match_transformers_and_keep_their_bits(tmp_path, name):
    reference, scales = FAMILIES[name](tmp_path), fp8_cache.add_scales(tmp_path)
    for kernels in ("reference", "cpu"):
        assert_like_transformers(tmp_path, reference, scales, name in families_latent.FAMILIES, kernels=kernels)
    assert_same_bits(tmp_path, **FP8)


def test_a_checkpoint_with_no_scales_has_scales_of_one(tmp_path, caplog):
    assert_like_transformers(tmp_path, save_tiny_llama(tmp_path), {})
    assert "with scales of 1" in caplog.text


def test_a_model_that_runs_through_transformers(tmp_path):
    reference = other_decoders.save_tiny(tmp_path, "gpt_neox")
    assert_like_transformers(tmp_path, reference, fp8_cache.add_scales(tmp_path))
    with editing(tmp_path) as (tensors, _):
        for name in [name for name in tensors if name.endswith("_scale")]:
            tensors[name.replace(".attention.", ".mixer.")] = tensors.pop(name)
    with pytest.raises(StartupError, match=r"but none for gpt_neox\.layers\.0\.attention"):
        build_model(tmp_path, kernels=fp8_cache.reference_kernels())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    save_tiny_llama(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture
def saved(source, tmp_path):
    """Saves the model with these tensors under its first attention module."""

    def save(parts, name="model", **settings):
        with editing(folder := shutil.copytree(source, tmp_path / name)) as (tensors, config):
            config |= {"quant_method": "compressed-tensors"} | settings
            tensors |= {f"{ATTENTION}.{part}": torch.tensor(value) for part, value in parts.items()}
        return folder

    return save


def start(folder, **options):
    return load(engine_config(folder, **{"kernels": "reference", "num_gpu_blocks_override": 16} | options))


@pytest.mark.parametrize(
    ("parts", "settings", "expected"),
    [
        ({"kv_scale": 0.25}, {"quant_method": "fp8", "kv_cache_scheme": "static"}, [0.25, 0.25]),
        ({"attn.k_scale": [0.25], "attn.v_scale": [0.5]}, {"quant_method": "fp8"}, [0.25, 0.5]),
        ({"k_proj.output_scale": 0.25, "v_proj.output_scale": 0.5}, {"kv_cache_scheme": fp8_cache.SCHEME}, [0.25, 0.5]),
        (
            {"k_proj.k_scale": 0.25, "v_proj.v_scale": 0.5},
            {"quant_method": "modelopt", "quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}},
            [0.25, 0.5],
        ),
    ],
)
def test_older_names(saved, parts, settings, expected):
    first, second = build_model(saved(parts, **settings), kernels=fp8_cache.reference_kernels()).layers
    assert first.mixer.params.cache_scales.T.tolist() == [expected] * 2
    assert second.mixer.params.cache_scales is None


@pytest.mark.parametrize(
    ("parts", "settings", "words"),
    [
        ({"k_scale": 0.0}, {}, "k_scale is not a positive number"),
        ({"k_scale": 1.0, "v_scale": math.inf}, {}, "v_scale is not a positive number"),
        ({"k_scale": [1.0] * 3}, {}, "k_scale is [3], but this layer's FP8 cache takes one scale, or one for each"),
        ({"k_scale": 1.0}, {"kv_cache_scheme": {"type": "int", "num_bits": 8}}, "a cache in int8"),
        ({"k_scale": 1.0}, {"kv_cache_scheme": fp8_cache.SCHEME | {"symmetric": False}}, "in asymmetric float8"),
        ({"k_proj.k_scale": 1.0}, {"quant_method": "modelopt", "kv_cache_scheme": "NVFP4"}, "a cache in NVFP4"),
        ({"k_proj.k_scale": 1.0, "k_proj.k_bias": 1.0}, {"quant_method": "modelopt"}, "FP8 with an offset"),
    ],
)
def test_scales_that_cannot_be_used_are_refused_only_with_the_flag(saved, parts, settings, words):
    build_model(folder := saved(parts, **settings))
    with pytest.raises(StartupError, match=re.escape(words)):
        build_model(folder, kernels=fp8_cache.reference_kernels())


def test_fingerprints_tell_caches_apart_and_the_default_ignores_scales(source, saved, caplog):
    caplog.set_level(logging.INFO)
    folders = source, *(saved({"k_scale": n}, str(n), kv_cache_scheme=fp8_cache.SCHEME) for n in (0.25, 0.5))
    plain, quantized = ([start(folder, **flags) for folder in folders] for flags in ({}, FP8))
    assert {one.engine.model.kernels.cache_dtype for one in plain} == {torch.float32}
    assert caplog.text.count("which only --kv-cache-dtype fp8 uses") == 2
    assert len({one[1:3] for one in plain}) == 1
    assert len({one.weights_fingerprint for one in quantized}) == 3
    assert quantized[0].weights_fingerprint == plain[0].weights_fingerprint
    assert quantized[0].numerics_fingerprint != plain[0].numerics_fingerprint


@pytest.mark.parametrize("name", ["llama", "deepseek_v32"])
def test_the_same_memory_holds_twice_the_tokens(tmp_path, name):
    FAMILIES[name](tmp_path)
    sizes, memory = [], {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 21 << 20}
    for flags in ({}, FP8):
        with open_engine(tmp_path, **memory, **flags) as engine:
            sizes.append(engine.scheduler.config.num_blocks)
            views = engine.model.kernels.neutral_views(engine.runner._caches[0])
    assert sizes[1] == 2 * sizes[0]
    assert {view.dtype for view in views} == {torch.float8_e4m3fn}
    assert views[0].untyped_storage().nbytes() < 1.2 * memory["kv_cache_memory_bytes"]


def test_stages_have_the_bits_and_the_fingerprints_of_one_rank(tmp_path):
    save_tiny_llama(tmp_path)
    fp8_cache.add_scales(tmp_path)
    flags = {"kernels": "cpu", "num_threads": 1, "num_gpu_blocks_override": 64, "max_model_len": 96}
    whole = load(config := engine_config(tmp_path, **flags, **FP8))
    with open_pipeline(config, 2) as split:
        assert split[1:3] == whole[1:3]
        assert answers(split.engine) == answers(whole.engine)


@pytest.mark.parametrize("name", ["gemma4_text", "glm_moe_dsa"])
def test_blocks_go_from_one_engine_to_another(tmp_path, name):
    FAMILIES[name](tmp_path)
    fp8_cache.add_scales(tmp_path)
    with shared_memory() as memory:
        with opened(tmp_path, memory, **FP8) as first:
            answer, offsets = export(*first)
        with opened(tmp_path, memory, **FP8) as (engine, copier):
            assert "float8_e4m3fn" in repr(copier.layout)
            continued = go_on(engine, copier, offsets)
    assert (continued, continued.cached_tokens) == (answer, 64)


def test_a_draft_model_has_its_own_scales(source, saved):
    draft = {"speculation": SpeculativeConfig("draft_model", 3), "draft_folder": saved({"k_scale": 0.013})}
    request = Request(0, PROMPT, SamplingParams(12, logprobs=1))
    with open_engine(source, **FP8, speculation=SpeculativeConfig("none")) as engine:
        alone = run(engine, request)
    with open_engine(source, **FP8, **draft) as engine, pytest.MonkeyPatch.context() as patch:
        patch.setattr("tercet_worker.engine.speculation.planner._SAFETY_FACTOR", 0.01)
        assert run(engine, request) == alone
        assert engine.scheduler.stats.accepted_tokens > 0
    with editing(draft["draft_folder"]) as (tensors, _):
        tensors[f"{ATTENTION}.k_scale"] *= -1
    with pytest.raises(StartupError, match="not a positive number"):
        start(source, **FP8, **draft)


def test_an_images_encoder_attends_as_it_does_without_the_flag():
    x, layer, results = torch.randn(5, 16), EncoderLayer([torch.nn.Linear(16, 48)], [], []), []
    for wanted in (False, True):
        stack = EncoderStack(fp8_cache.reference_kernels().with_fp8_cache(wanted), [layer], Heads(2, 2, 8))
        with torch.no_grad():
            list(stack.run(out := x.clone()))
        results.append(out)
    assert torch.equal(*results)
    assert not torch.equal(results[0], x)


def test_a_text_encoder_is_refused(tmp_path):
    pooling_models.save_tiny(tmp_path, "bert")
    with pytest.raises(StartupError, match="--kv-cache-dtype fp8 has no use for this model"):
        start(tmp_path, runner="pooling", **FP8)
