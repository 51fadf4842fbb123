"""`--quantization int8` and `int4`: how near they come, and that models compute with those very weights."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch import nn

from tercet.cli import main
from tercet.runtime.engine_args import SpeculativeConfig
from tercet.runtime.errors import StartupError
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.loading.loader import load
from tercet_worker.quantization import int4, int8
from tercet_worker.quantization.registry import ROUNDINGS
from tests.support import other_decoders, pooling_models
from tests.support.families import FAMILIES
from tests.support.models import engine_config, open_engine, prose, run, save_tiny_llama
from tests.support.quantized import SHAPE, checks, compressed_tensors

CPU = torch.device("cpu")


def rounded(model, kinds=(nn.Linear, nn.Embedding), kind="int8"):
    model = deepcopy(model)
    head = getattr(model.get_output_embeddings(), "weight", None)
    for weight in {module.weight for module in model.modules() if isinstance(module, kinds)}:
        weight.data = ROUNDINGS["int8" if weight is head else kind](weight, CPU).dequantize()
    return model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """No group divides its rows."""
    folder, extras = tmp_path_factory.mktemp("tiny"), ("attention_bias", "mlp_bias", "tie_word_embeddings")
    return folder, save_tiny_llama(folder, torch.bfloat16, initializer_range=0.05, **dict.fromkeys(extras, True))


@pytest.mark.parametrize(("columns", "size"), [(384, 128), (192, 64), (96, 32), (300, 300)])
def test_each_int8_value_is_within_half_a_step_of_its_own_group(columns, size):
    weight = torch.randn(900, columns, generator=torch.manual_seed(0)) * torch.logspace(-20, 20, 900)[:, None]
    weight[5] = 0
    original, steps = weight.clone(), weight.view(900, -1, size).abs().amax(2, keepdim=True) / 127
    errors = (int8.quantize(weight, CPU).dequantize() - weight).view(900, -1, size)
    assert torch.equal(weight, original)
    assert (errors.abs() <= 0.505 * steps).all()


def test_int4_comes_nearer_than_q4_0_in_as_many_bits():
    from gguf import GGMLQuantizationType, quants

    weight = 0.02 * torch.randn(300, 1024, generator=torch.manual_seed(0))
    blocks = quants.quantize(weight.numpy(), GGMLQuantizationType.Q4_0)
    theirs, ours = torch.tensor(quants.dequantize(blocks, GGMLQuantizationType.Q4_0)), int4.quantize(weight, CPU)
    assert (ours.dequantize() - weight).square().sum() < 0.97 * (theirs - weight).square().sum()
    assert ours.codes.max() == 15
    assert ours.codes.numel() // 2 + sum(values.nbytes for values, _ in (*ours.scales, *ours.offsets)) <= blocks.nbytes


def test_int4_keeps_groups_that_are_blank_or_constant():
    weight = torch.tensor([0, 0.25, -3, 1e-30])[:, None].repeat(1, 70)
    torch.testing.assert_close(int4.quantize(weight, CPU).dequantize(), weight, rtol=1e-3, atol=1e-6)


def test_int4_is_finer_in_columns_whose_weights_are_small():
    weight = torch.randn(300, 128, generator=torch.manual_seed(0))
    weight[:, 7] /= 30
    errors = (int4.quantize(weight, CPU).dequantize() - weight).square().mean(0)
    assert errors[7] < 0.1 * errors.mean()


@pytest.mark.parametrize("kind", ROUNDINGS)
@pytest.mark.parametrize("name", ["llama", "qwen2", "phi3", "gemma3_text"])
def test_a_family_matches_transformers_on_rounded_weights(tmp_path, name, kind):
    reference, options = FAMILIES[name](tmp_path), {"kernels": "reference", "quantization": kind}
    error = checks.logprob_error(tmp_path, rounded(reference, kind=kind), **options)
    assert error < 1e-4 < checks.logprob_error(tmp_path, reference, **options)


@pytest.mark.parametrize("kind", ROUNDINGS)
def test_answers_have_the_same_bits_whatever_surrounds_them(tiny, kind):
    checks.assert_same_bits(tiny[0], quantization=kind)


@pytest.mark.parametrize("kind", ROUNDINGS)
@pytest.mark.parametrize(("kernels", "bound"), [("reference", 1e-3), ("cpu", 0.05)])
def test_an_adapter_adds_to_the_rounded_weights(tiny, kernels, bound, kind):
    assert max(checks.adapter_errors(tiny[0], rounded(tiny[1], kind=kind), kernels=kernels, quantization=kind)) < bound


@pytest.mark.parametrize("kind", ROUNDINGS)
def test_ranks_hold_the_weights_of_one(tiny, kind):
    assert checks.rank_errors(tiny[0], rounded(tiny[1], kind=kind), quantization=kind)[0] < 1e-4


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_draft_model_may_be_quantized_on_disk(tmp_path, quantization):
    model = save_tiny_llama(tmp_path / "model", num_hidden_layers=8, **SHAPE | {"initializer_range": 0.01})
    model.lm_head.weight *= 100
    model.model.embed_tokens.weight *= 20
    model.save_pretrained(tmp_path / "model")
    model.model.layers, model.config.num_hidden_layers = model.model.layers[:1], 1
    model.save_pretrained(tmp_path / "near")
    compressed_tensors.write(tmp_path / "near", tmp_path / "draft", compressed_tensors.FORMATS["w4a16"])
    request, options = Request(0, checks.PROMPT, replace(checks.SCORED, max_tokens=30)), {"quantization": quantization}
    with open_engine(tmp_path / "model", speculation=SpeculativeConfig("none"), **options) as engine:
        plain = run(engine, request)
    options |= {"speculation": SpeculativeConfig("draft_model", 4), "draft_folder": tmp_path / "draft"}
    with open_engine(tmp_path / "model", **options) as engine:
        assert run(engine, request) == plain
        assert engine.scheduler.stats.accepted_tokens > 5


@pytest.mark.parametrize(("family", "kinds"), [("bert", nn.Linear), ("llama", (nn.Linear, nn.Embedding))])
def test_pooling_models_are_rounded_too(tmp_path, family, kinds):
    reference, [prompt] = rounded(pooling_models.save_tiny(tmp_path, family), kinds), pooling_models.prompts(30)
    settings = {"convert": "embed", "pooler_config": {"pooling_type": "LAST"}, "kernels": "reference"}
    with pooling_models.open_pooler(tmp_path, quantization="int8", **settings) as loaded:
        [vector] = pooling_models.pool(loaded, [prompt])
    expected = reference(torch.tensor([prompt])).last_hidden_state[0, -1]
    pooling_models.assert_match([vector / vector.norm()], [expected / expected.norm()], 1e-4)


def test_the_cache_gets_the_bytes_saved_and_the_fingerprint_changes(tmp_path, monkeypatch):
    model = save_tiny_llama(tmp_path, torch.bfloat16, vocab_size=40_000, hidden_size=384, tie_word_embeddings=True)
    values = sum(weight.numel() for weight in model.parameters())

    def start(memory, **options):
        monkeypatch.setattr("tercet.runtime.resources.memory_bytes", lambda: memory)
        loaded = load(engine_config(tmp_path, kernels="cpu", gpu_memory_utilization=1, **options))
        loaded.engine.model.kernels.close()
        model, limits = loaded.engine.model, loaded.engine.scheduler.config
        page_bytes = limits.cache_plan.page_bytes(model.cache_specs, model.kernels.cache_dtype.itemsize)
        return loaded.weights_fingerprint, memory - 2 * limits.num_pages * page_bytes

    threads = torch.get_num_threads()
    (stored, stored_bytes), (small, small_bytes) = start(3 * values), start(3 * values, quantization="int8")
    assert stored != small == start(3 * values // 2, quantization="int8")[0]
    assert stored_bytes == pytest.approx(2 * values, rel=0.01)
    assert values + 2 * 40_000 < small_bytes < 1.1 * values
    with pytest.raises(StartupError, match="The weights need"):
        start(3 * values // 2)
    torch.set_num_threads(threads)


def test_a_model_that_runs_through_transformers_is_refused(tmp_path):
    other_decoders.save_tiny(tmp_path, "gpt2")
    with pytest.raises(StartupError, match="--quantization int8 needs one of the native"):
        load(engine_config(tmp_path, quantization="int8"))


def test_the_short_flag_takes_only_what_can_be_served():
    assert main.parse(["serve", "org/model", "-q", "int4"])[1].quantization == "int4"
    with pytest.raises(StartupError, match="--quantization is refused"):
        main.parse(["serve", "org/model", "-q", "bitsandbytes"])


def test_a_real_model_keeps_its_probabilities(chat_folder, hf_tokenizer):
    request, scores = Request(0, hf_tokenizer.encode(prose(12)), SamplingParams(1, prompt_logprobs=0)), []
    for quantization in (None, "int8"):
        with open_engine(chat_folder, quantization=quantization) as engine:
            scores.append(torch.tensor([place.logprobs[0] for place in run(engine, request)[0].prompt_logprobs]))
    assert 0 < (scores[1] - scores[0]).abs().mean() < 0.1
