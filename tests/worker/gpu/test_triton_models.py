"""Every kind of model on a real card, with graphs and overlapped steps, against transformers."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tercet.model.media_items import MediaItem, MediaRows
from tercet.runtime.engine_args import SpeculativeConfig
from tercet_worker.config import LoraWeights
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.engine.speculation.ngram import NgramProposer
from tests.support import other_decoders, pooling_models
from tests.support.families import FAMILIES, VOCAB_SIZE, WINDOW
from tests.support.models import needs_gpu, open_engine, run, save_tiny_llama, worst_error, worst_error_but_for_ties

pytestmark = needs_gpu
PROMPT = torch.randint(VOCAB_SIZE, (200,), generator=torch.Generator().manual_seed(0)).tolist()
OPTIONS = {"kernels": "triton", "dtype": "float16", "deterministic": True, "max_num_seqs": 4}


@pytest.fixture(autouse=True)
def no_fallback(caplog):
    """A kernel that failed its check would be replaced, and the answers would still be right."""
    yield
    assert [record.message for record in caplog.get_records("call") if ".kernels." in record.name] == []


def scored(engine, **extras):
    prompts, sampling = [PROMPT[:90], PROMPT[:9:-9]], SamplingParams(12, temperature=1.0, logprobs=3, prompt_logprobs=3)
    answers = run(engine, *(Request(n, prompt, sampling, **extras) for n, prompt in enumerate(prompts)))
    return list(zip(prompts, answers, strict=True))


def sampled_requests():
    sampling = SamplingParams(WINDOW + 6, temperature=0.8, logprobs=2)
    return [Request(n, PROMPT[n : n + length], sampling, seed=n) for n, length in enumerate([150, 9, 14, 12, 15, 11])]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers_and_keeps_its_bits(tmp_path, name):
    reference, requests = FAMILIES[name](tmp_path), sampled_requests()
    options = OPTIONS | {"speculation": SpeculativeConfig("ngram"), "scheduling_policy": "priority"}
    with open_engine(tmp_path, **options, max_num_batched_tokens=128) as engine:
        assert engine.model.graphable
        alone = [run(engine, request)[0] for request in requests]
        assert worst_error_but_for_ties(reference, scored(engine)) < 0.05
        first, expected = requests[0], alone[0]
        [cached] = run(engine, first)
        assert cached == expected
        assert cached.cached_tokens > 0

        late = [replace(request, priority=-1, cache_scope=b"late") for request in requests[2:]]
        assert run(engine, *(replace(one, cache_scope=b"anew") for one in requests[:2]), late=late) == alone
        assert engine.scheduler.stats.preemptions > 0

        [rest] = run(engine, replace(first, output_token_ids=expected.token_ids[:9], cache_scope=b"elsewhere"))
        assert (rest.token_ids, rest.logprobs) == (expected.token_ids[9:], expected.logprobs[9:])

        def propose(_, wanted):  # a random model repeats nothing, so drafts come from the answer, with mistakes
            drafts = [0 if index % 7 == 6 else token for index, token in enumerate(expected.token_ids)]
            return [drafts[sequence.num_output :][:count] for sequence, count in wanted.items()]

        accepted_before = engine.scheduler.stats.accepted_tokens
        with patch.multiple(NgramProposer, propose=propose, acceptance_rate=lambda *_: 0.99):
            assert run(engine, first) == [expected]
        assert engine.scheduler.stats.accepted_tokens > accepted_before + 5


def test_a_draft_model_changes_no_bit(tmp_path, monkeypatch):
    save_tiny_llama(tmp_path, head_dim=64)
    monkeypatch.setattr("tercet_worker.engine.speculation.planner._SAFETY_FACTOR", 0.01)
    with open_engine(tmp_path, **OPTIONS) as engine:
        expected = run(engine, *sampled_requests()[:2])
    with open_engine(
        tmp_path, **OPTIONS, speculation=SpeculativeConfig("draft_model", 1), draft_folder=tmp_path
    ) as engine:
        assert run(engine, *sampled_requests()[:2]) == expected
        assert engine.scheduler.stats.accepted_tokens > 5


def test_an_adapter_matches_merged_weights_and_keeps_its_bits_among_others(tmp_path):
    merged, adapters = save_tiny_llama(tmp_path, head_dim=64), []
    linears = {name[6:]: one for name, one in merged.named_modules() if name.endswith("_proj")}
    for digest in ("other", "merged"):
        shapes = {name: ((8, one.in_features), (one.out_features, 8)) for name, one in linears.items()}
        modules = {
            name: tuple((torch.randn(shape) / 8).half().float().numpy() for shape in pair)
            for name, pair in shapes.items()
        }
        adapters.append(LoraWeights(digest, modules))
    with open_engine(tmp_path, **OPTIONS, enable_lora=True, max_loras=2) as engine:
        pairs = scored(engine, adapter=adapters[1])
        assert max(worst_error(merged, *pair) for pair in pairs) > 0.2
        for name, (down, up) in modules.items():
            linears[name].weight += torch.tensor(up @ down)
        assert max(worst_error(merged, *pair) for pair in pairs) < 0.05
        mixed = [replace(one, adapter=[None, *adapters][one.id % 3]) for one in sampled_requests()]
        assert run(engine, *mixed) == [run(engine, one)[0] for one in mixed]


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen2_moe"])
def test_other_decoders_match_transformers(tmp_path, family):
    reference = other_decoders.save_tiny(tmp_path, family)
    with open_engine(tmp_path, kernels="triton", dtype="float16", max_num_batched_tokens=48) as engine:
        assert engine.model.kernels.name == "triton"
        assert worst_error_but_for_ties(reference, scored(engine)) < 0.05


@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert", "qwen3"])
def test_classifiers_match_transformers(tmp_path, family):
    model = pooling_models.save_tiny(tmp_path, family, "AutoModelForSequenceClassification", num_labels=3)
    inputs = pooling_models.prompts(70, 1, 33, 30, 5)
    with pooling_models.open_pooler(tmp_path, kernels="triton", dtype="float16") as loaded:
        assert loaded.engine.model.kernels.name == "triton"
        results = pooling_models.pool(loaded, inputs)
    pooling_models.assert_match(results, [model(torch.tensor([ids])).logits[0].softmax(-1) for ids in inputs], 0.02)


def test_an_image_matches_transformers(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"initializer_range": 0.1}
    text = sizes | {"model_type": "llama", "vocab_size": 301, "max_position_embeddings": 512}
    tower = sizes | {"image_size": 32, "patch_size": 4}
    config = AutoConfig.for_model(
        "idefics3", text_config=text, vision_config=tower, scale_factor=2, image_token_id=300, pad_token_id=0
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).requires_grad_(False).eval()
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    pixels, prompt = torch.randint(256, (32, 32, 3), dtype=torch.uint8), [5, *range(-1, -17, -1), 6]
    media = MediaRows.of([MediaItem("image", {"pixels": pixels[None].numpy()}, 16)])
    with open_engine(tmp_path, **OPTIONS) as engine:
        [answer] = run(engine, Request(0, prompt, SamplingParams(1, logprobs=10), media=media))
    input_ids = torch.tensor([[300 if token < 0 else token for token in prompt]])
    logits = model(input_ids=input_ids, pixel_values=(pixels / 127.5 - 1).permute(2, 0, 1)[None, None]).logits
    expected = logits[0, -1].log_softmax(-1)[answer.logprobs[0].token_ids]
    assert answer.logprobs[0].logprobs == pytest.approx(expected.tolist(), abs=0.05)
