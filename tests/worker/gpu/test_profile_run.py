"""No real step takes more memory than the profile run, or needs a kernel that warm-up left out."""

import json
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForImageTextToText

from tercet.model.media_items import MediaItem, MediaRows
from tercet.runtime.engine_args import SpeculativeConfig
from tercet.runtime.errors import StartupError
from tercet_worker.config import LoraWeights
from tercet_worker.engine.messages import Embeds, FinishReason, Request, SamplingParams
from tercet_worker.kernels.triton.backend import TritonKernels
from tercet_worker.loading import sizing
from tests.support.models import engine_config, needs_gpu, open_engine, run, save_tiny_llama

VOCAB_SIZE, HIDDEN_SIZE, TILE_SIZE, ROWS_PER_TILE = 3000, 128, 64, 64
LIMITS = {"max_num_seqs": 8, "max_num_batched_tokens": 256, "enable_lora": True, "max_lora_rank": 64}
SAMPLED = SamplingParams(3, temperature=1.0, top_p=0.9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that sees images, with a draft inside its folder."""
    folder = tmp_path_factory.mktemp("vision")
    sizes = {"hidden_size": HIDDEN_SIZE, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"model_type": "llama", "vocab_size": VOCAB_SIZE, "max_position_embeddings": 512}
    tower = sizes | {"image_size": TILE_SIZE, "patch_size": 4}
    config = AutoConfig.for_model(
        "idefics3", text_config=text, vision_config=tower, scale_factor=2, image_token_id=9, pad_token_id=0
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    save_tiny_llama(folder / "draft", vocab_size=VOCAB_SIZE, head_dim=64)
    return folder


def workloads():
    def batch(sampling=SAMPLED, prompt=None, **extras):
        prompts = [prompt or [10 + number] * (249 if number == 7 else 1) for number in range(8)]
        return [Request(number, tokens, sampling, **extras) for number, tokens in enumerate(prompts)]

    pixels = {"pixels": np.zeros((1, TILE_SIZE, TILE_SIZE, 3), np.uint8)}
    tiles = MediaRows.of([MediaItem("image", pixels, ROWS_PER_TILE, 0, bytes([number])) for number in range(40)])
    rows = [range(-1 - 5 * ROWS_PER_TILE * n, -1 - 5 * ROWS_PER_TILE * (n + 1), -1) for n in range(8)]
    embeds = Embeds(bytearray(4 * 256 * HIDDEN_SIZE), b"digest")
    return [
        [Request(n, rows[n], SAMPLED, media=tiles) for n in range(8)],
        batch(replace(SAMPLED, logprobs=20, prompt_logprobs=20)),
        batch(replace(SAMPLED, logprobs=1, logprob_token_ids=[4, 5], allowed_token_ids=range(VOCAB_SIZE))),
        batch(replace(SAMPLED, repetition_penalty=1.2, frequency_penalty=1.0), adapter=LoraWeights("adapter", {})),
        batch(prompt=range(-1, -257, -1), embeds=embeds),
        [Request(0, [5, 6], replace(SAMPLED, max_tokens=20))],
    ]


def run_all(engine):
    for requests in workloads():
        assert {answer.finish for answer in run(engine, *requests)} == {FinishReason.LENGTH}


class Allocations(TorchDispatchMode):
    """The most bytes that new tensors held at once, as a GPU's allocator would count them."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        given = {id(one.untyped_storage()) for one in tree_leaves((arguments, named)) if torch.is_tensor(one)}
        result = operation(*arguments, **named or {})
        for storage in (one.untyped_storage() for one in tree_leaves(result) if torch.is_tensor(one)):
            if id(storage) not in given and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def test_no_step_takes_more_than_the_profile_run(folder, monkeypatch):
    monkeypatch.setattr("tercet_worker.engine.encoder_cache.MAX_CACHED_BYTES", 4)  # its room is set aside apart
    with open_engine(folder, kernels="reference", **LIMITS) as engine, Allocations() as profiled:
        engine.profile_run()
    with open_engine(folder, kernels="reference", **LIMITS) as engine, Allocations() as real:
        run_all(engine)
    assert 0.8 * profiled.peak < real.peak <= 1.05 * profiled.peak


def test_the_cache_gets_what_the_model_and_its_draft_leave(folder, monkeypatch):
    """With a stand-in for the allocator's counts, so that the arithmetic is checked on any machine."""
    counts, free = Allocations(), 8 << 30
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: setattr(counts, "peak", 0))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: sum(counts.live.values()))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: counts.peak)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 2 * free))
    monkeypatch.setattr(sizing, "allowed_bytes", lambda *_: 2 * free)
    with (
        open_engine(folder, kernels="reference", **LIMITS) as engine,
        open_engine(folder / "draft", kernels="reference") as small,
        counts,
    ):
        options = engine_config(folder, enforce_eager=True)
        alone, with_draft = (
            sizing._spare_after_a_step(options, engine.model, draft, engine.scheduler.config, None)
            for draft in (None, small.model)
        )
    scored_logits = 64 * VOCAB_SIZE * 4
    assert with_draft + scored_logits < alone < free - sizing._REFERENCE_ATTENTION_BYTES - scored_logits


def test_warm_up_launches_every_triton_kernel_that_requests_do(folder, monkeypatch):
    launched = set()

    def note(self, kernel, grid, *arguments, **constants):
        """Computes nothing. Outputs come first, and are cleared so that every token is a valid one."""
        kinds = [getattr(argument, "dtype", type(argument)) for argument in arguments]
        launched.add(repr((kernel.fn.__name__, kinds, constants)))
        arguments[0].zero_()

    monkeypatch.setattr(TritonKernels, "launch", note)
    monkeypatch.setattr("tercet_worker.engine.speculation.planner._SAFETY_FACTOR", 0.01)
    monkeypatch.setattr("tercet_worker.kernels.self_check.mismatch", lambda *_, **__: None)
    draft = {"speculation": SpeculativeConfig("draft_model", 4), "draft_folder": folder / "draft"}
    with open_engine(folder, kernels="triton", dtype="float16", like_a_gpu=True, **LIMITS, **draft) as engine:
        engine.warm_up()
        warmed = launched.copy()
        launched.clear()
        run_all(engine)
        assert engine.scheduler.stats.guessed_tokens > 0
    assert launched - warmed == set()


def test_warm_up_changes_no_answer_and_explains_a_lack_of_memory(folder):
    requests = workloads()[1]
    with open_engine(folder, kernels="reference", like_a_gpu=True, **LIMITS) as engine:
        expected = run(engine, *requests)
    with open_engine(folder, kernels="reference", like_a_gpu=True, **LIMITS) as engine:
        engine.warm_up()
        assert run(engine, *requests) == expected

        def fail_when_large(_, arguments):
            if len(arguments[0].token_ids) > 200:
                raise torch.OutOfMemoryError

        engine.model.register_forward_pre_hook(fail_when_large)
        with pytest.raises(StartupError, match="lower --max-num-batched-tokens"):
            engine.warm_up()


@needs_gpu
def test_a_triton_engine_stays_within_its_share_of_the_card(folder):
    total = torch.cuda.mem_get_info()[1]
    share = min(0.9, 6e9 / total)
    draft = {"speculation": SpeculativeConfig("draft_model", 4), "draft_folder": folder / "draft"}
    sized = {"num_gpu_blocks_override": None, "gpu_memory_utilization": share}
    with open_engine(folder, kernels="triton", dtype="float16", **LIMITS, **draft, **sized) as engine:
        assert engine.model.kernels.name == "triton"
        torch.cuda.reset_peak_memory_stats()
        engine.warm_up()
        run_all(engine)
        assert torch.cuda.max_memory_reserved() <= share * total
