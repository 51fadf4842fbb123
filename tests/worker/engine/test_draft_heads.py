"""Prediction layers and EAGLE-3 heads change no bit of an answer, and draft what transformers' layers do."""

import json
from dataclasses import dataclass, replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet.runtime.engine_args import SpeculativeConfig
from tercet.runtime.errors import StartupError
from tercet_worker.config import LoraWeights
from tercet_worker.engine.messages import Embeds, Request, SamplingParams
from tercet_worker.loading.loader import load
from tercet_worker.structured_output.base import GuideSpec, ThinkingBudget
from tercet_worker.structured_output.guidance import GuideCompiler
from tests.support import fp8_cache
from tests.support.draft_heads import (
    PREDICTING_FAMILIES,
    draft_errors,
    drafting_always,
    save_eagle3,
    save_with_prediction_layer,
)
from tests.support.families import FAMILIES, VOCAB_SIZE
from tests.support.models import engine_config, open_engine, run, save_tiny_llama
from tests.support.ranks import ThreadGroup, on_ranks

OFF, MTP, EAGLE3 = SpeculativeConfig("none"), SpeculativeConfig("mtp", 3), SpeculativeConfig("eagle3", 3)
PROMPT = torch.randint(VOCAB_SIZE, (43,), generator=torch.Generator().manual_seed(0)).tolist()
SMALL = {"block_size": 16, "max_model_len": 64, "num_threads": 1, "max_num_seqs": 16, "max_num_batched_tokens": 24}
# With so few tokens to choose from, a random head is often right and often wrong.
GREEDY = SamplingParams(9, logprobs=2, allowed_token_ids=[5, 7])
SEEDED = SamplingParams(9, temperature=1.5, frequency_penalty=0.3, logprobs=0, allowed_token_ids=[5, 7, 9])
TOLERANCE = 0.01


def answers_of(engine, **extras):
    """Prompts that are read in chunks, and part at a block's very edge or within one; one that starts within the first
    block; then one that finds its prefix cached, and a reply that goes on after a failover."""
    prompts = [PROMPT, [*PROMPT[:32], 3, 4], [*PROMPT[:20], 6], PROMPT[30:], [*PROMPT[:32], 8]]
    requests = [Request(n, one, SEEDED if n % 2 else GREEDY, seed=n, **extras) for n, one in enumerate(prompts)]
    answers = run(engine, *requests[:4])
    return answers + run(engine, requests[4], replace(requests[1], output_token_ids=answers[1].token_ids[:4]))


def check(folder, reference, asked, **options):
    with open_engine(folder, speculation=OFF, **SMALL | options) as engine:
        plain = answers_of(engine)
    with open_engine(folder, **SMALL | asked | options) as engine, drafting_always() as rows:
        engine.warm_up()
        answers, stats = answers_of(engine), engine.scheduler.stats
    assert answers == plain
    assert answers[4].cached_tokens == 32
    assert 5 < stats.accepted_tokens < stats.guessed_tokens - 5
    if reference:
        errors = draft_errors(reference, rows)
        assert (errors > TOLERANCE).sum() <= 2, errors  # a router or an indexer may turn a near tie
    return stats


@pytest.mark.parametrize("name", PREDICTING_FAMILIES)
def test_a_prediction_layer(tmp_path, name):
    reference = save_with_prediction_layer(name, tmp_path)
    check(tmp_path, reference, {"speculation": MTP}, like_a_gpu=name in ("deepseek_v32", "qwen3_next"))


@pytest.mark.parametrize("name", ["deepseek_v32", "glm4_moe"])
def test_a_prediction_layer_with_an_fp8_cache(tmp_path, name):
    save_with_prediction_layer(name, tmp_path)
    *_, (own_keys, own_values) = fp8_cache.add_scales(tmp_path).values()
    check(tmp_path, None, {"speculation": MTP}, kv_cache_dtype="fp8")
    with open_engine(tmp_path, **SMALL, speculation=MTP, kv_cache_dtype="fp8") as engine:
        attention = engine.model.head.attention
    if name == "glm4_moe":
        assert attention.params.cache_scales[:, 0].tolist() == [own_keys, own_values]
    else:
        assert attention.cache_scale == max(own_keys, own_values)


def test_the_reference_is_what_transformers_loads_and_predicts(tmp_path):
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpModel

    reference, token_ids = save_with_prediction_layer("glm4_moe", tmp_path), torch.tensor([PROMPT])
    model = AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]  # it lists the published models' numbers
    hidden = model.model(token_ids[:, :-1]).last_hidden_state
    positions = torch.arange(1, len(PROMPT))[None]
    _, logits, _ = MtpModel.from_pretrained(model).eval()(token_ids[:, 1:], hidden, None, positions, None)
    torch.testing.assert_close(logits[0, 0], reference.logits(PROMPT, len(PROMPT)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "head", "options"),
    [
        ("llama", {"known": 40}, {}),
        ("granite", {"layers": [0, 1], "norm_before_fc": True}, {"like_a_gpu": True}),
        ("gemma3_text", {"layout": "speculators", "layers": [0, 1, 2], "known": 40}, {"kernels": "reference"}),
        ("gemma4_text", {"layout": "speculators", "layers": [1, 4], "norm_before_residual": False}, {}),
        ("mistral", {"layout": "speculators", "layers": [1], "kind": "qwen3", "window": 16, "fc_norm": True}, {}),
        ("lfm2", {"layers": [0, 1, 2], "norm_output": True}, {"enforce_eager": True}),
    ],
)
def test_an_eagle3_head(tmp_path, name, head, options):
    model = FAMILIES[name](tmp_path, **({"num_hidden_layers": 7} if name == "llama" else {}))
    reference = save_eagle3(model, tmp_path / "head", **head)
    inferred = {"speculation": SpeculativeConfig("draft_model", 3), "draft_folder": tmp_path / "head"}
    if options.get("kernels") == "reference":  # its sums depend on the batch, so only the drafts can be compared
        with open_engine(tmp_path, **SMALL | inferred | options) as engine, drafting_always() as rows:
            answers_of(engine)
        assert draft_errors(reference, rows).max() < 1e-3
    else:
        check(tmp_path, reference, inferred, **options)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, save_with_prediction_layer("qwen3_5_text", folder)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_eagle3(FAMILIES["llama"](folder), folder / "head", layers=[0, 1], known=40)


def test_after_preemption(llama):
    folder, reference = llama
    asked = {"speculation": EAGLE3, "draft_folder": folder / "head"}
    assert check(folder, reference, asked, num_gpu_blocks_override=6).preemptions > 0


def test_with_rounded_weights(hybrid):
    check(hybrid[0], None, {"speculation": MTP}, quantization="int8")


def test_with_an_adapter_and_with_embeddings(hybrid):
    generator = torch.Generator().manual_seed(0)
    down, up = (torch.randn(shape, generator=generator).half().float().numpy() / 8 for shape in ((8, 160), (128, 8)))
    adapter = LoraWeights("digest", {"layers.0.mlp.down_proj": (down, up)})
    embeds = Embeds(bytearray(torch.randn(2, 128, generator=generator).numpy().tobytes()), b"digest")
    found = []
    for asked in (OFF, MTP):
        with open_engine(hybrid[0], speculation=asked, enable_lora=True, **SMALL) as engine, drafting_always():
            embedded = run(engine, Request(0, [4, -1, -2, 6], SEEDED, embeds=embeds))
            found.append((answers_of(engine, adapter=adapter), answers_of(engine), embedded))
    assert found[0] == found[1]
    assert found[0][0] != found[0][1]
    assert engine.scheduler.stats.accepted_tokens > 10


@dataclass(frozen=True, kw_only=True)
class _Rank(ThreadGroup):
    def all_reduce_min(self, value, device):
        return value


@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_on_two_ranks(hybrid, llama, method):
    folder, reference = hybrid if method == "mtp" else llama

    def answers(**asked):
        config = engine_config(folder, kernels="cpu", num_gpu_blocks_override=64, **SMALL, **asked)
        return on_ranks(2, lambda group: load(config, _Rank(**vars(group))).engine, answers_of)

    plain = answers(speculation=OFF)
    asked = {"speculation": MTP} if method == "mtp" else {"speculation": EAGLE3, "draft_folder": folder / "head"}
    with drafting_always() as rows:
        assert answers(**asked) == plain
    assert draft_errors(reference, rows).max() < TOLERANCE


def test_a_head_that_is_often_right_saves_steps_at_the_usual_costs(tmp_path):
    def follow_the_last_token(model, own):
        model.get_input_embeddings().weight.mul_(200)
        own["enorm"].zero_()
        own["eh_proj"] += torch.eye(128, 256) * 10

    layer_types = ["linear_attention", "full_attention"] * 6
    save_with_prediction_layer(
        "qwen3_5_text", tmp_path, follow_the_last_token, num_hidden_layers=12, layer_types=layer_types
    )
    tensors = load_file(path := tmp_path / "model.safetensors")
    final_norm = next(one for name, one in tensors.items() if name.endswith("model.norm.weight"))
    save_file(tensors | {"mtp.norm.weight": final_norm.clone()}, path, {"format": "pt"})
    request = Request(0, PROMPT[:5], SamplingParams(58, logprobs=1))
    with open_engine(tmp_path, speculation=OFF, **SMALL) as engine:
        plain = run(engine, request)
    # The model's own folder as the draft means its prediction layer.
    with open_engine(tmp_path, speculation=SpeculativeConfig("draft_model"), draft_folder=tmp_path, **SMALL) as engine:
        assert run(engine, request) == plain
        assert engine.scheduler.stats.accepted_tokens > 15


def test_under_a_grammar_and_a_thinking_budget(tmp_path, chat_folder, hf_tokenizer):
    save_eagle3(save_tiny_llama(tmp_path, vocab_size=len(hf_tokenizer)), tmp_path / "head", layers=[0, 1], known=100)
    compiler, eos = GuideCompiler(chat_folder, len(hf_tokenizer)), hf_tokenizer.eos_token_id
    digits = hf_tokenizer.convert_tokens_to_ids([*"123"])
    specs = [
        GuideSpec("start: /([12]{2}3?){8}/", [eos], None),
        GuideSpec("start: /(1|23|31)+/", [eos], None),
        GuideSpec("", [eos], ThinkingBudget(7, "", "4", hf_tokenizer.encode("4"))),
    ]
    sampling = SamplingParams(30, logprobs=1, stop_token_ids=frozenset({eos}), min_tokens=25)
    sampling = replace(sampling, logit_bias=dict.fromkeys(digits, 30.0))
    found = []
    for asked in (OFF, EAGLE3, SpeculativeConfig("ngram", 3, 1, 2)):
        options = {"draft_folder": tmp_path / "head", "like_a_gpu": True} if asked is EAGLE3 else {}
        requests = [
            Request(n, digits, replace(sampling, temperature=n % 2), seed=n, guide=compiler.submit(spec, []).result())
            for n, spec in enumerate(specs * 2)
        ]
        with open_engine(tmp_path, speculation=asked, **SMALL | options) as engine, drafting_always():
            found.append(run(engine, *requests))
        stats = engine.scheduler.stats
        assert asked is OFF or 20 < stats.accepted_tokens < stats.guessed_tokens
    assert found[0] == found[1] == found[2]
    assert [answer.error for answer in found[0]] == [""] * 6
    assert found[0][0].token_ids[-1] == eos
    assert hf_tokenizer.decode(found[0][2].token_ids).index("4") == 7


def test_it_is_no_part_of_the_weights_fingerprint(hybrid):
    options = {"kernels": "reference", "num_gpu_blocks_override": 8, **SMALL}
    off, on = (load(engine_config(hybrid[0], speculation=asked, **options)) for asked in (OFF, MTP))
    assert off.weights_fingerprint == on.weights_fingerprint


def refusal(folder, **options):
    with pytest.raises(StartupError) as raised:
        load(engine_config(folder, kernels="reference", **SMALL, **options))
    return str(raised.value)


def test_a_model_with_no_prediction_layer_says_so_and_can_take_another_checkpoint_s(tmp_path, hybrid, llama):
    assert "A llama model has no multi-token prediction layer" in refusal(llama[0], speculation=MTP)
    FAMILIES["qwen3_5_text"](tmp_path)
    assert "has no multi-token prediction layer (no mtp.fc.weight)" in refusal(tmp_path, speculation=MTP)
    assert "--pipeline-parallel-size" in refusal(hybrid[0], speculation=MTP, pipeline_parallel_size=2)
    check(tmp_path, None, {"speculation": MTP, "draft_folder": hybrid[0]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 4}, "num_hidden_layers is 4"),
        ({"kv_lora_rank": 64}, "kv_lora_rank is 64"),
        ({"target_hidden_size": 512}, "is for a hidden_size of 512"),
        ({"vocab_size": 300}, "a vocab_size of 300"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 9]}}, "reads layers [1, 9]"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1]}}, "fc.weight is [256, 512]"),
        ({"speculators_model_type": "dflash"}, "for the method dflash"),
        ({"intermediate_size": None}, "lacks 'intermediate_size'"),
        ({"d2t": 1000}, "d2t leads outside"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(tmp_path, llama, changes, message):
    head = llama[0] / "head"
    (tmp_path / "config.json").write_text(json.dumps(json.loads((head / "config.json").read_text()) | changes))
    tensors = load_file(head / "model.safetensors")
    save_file(tensors | {"d2t": tensors["d2t"] + changes.get("d2t", 0)}, tmp_path / "model.safetensors")
    assert message in refusal(llama[0], speculation=EAGLE3, draft_folder=tmp_path)
