"""Real models with windows and states, in a cache whose unwritten memory is NaN."""

import logging
import math
from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from tercet.runtime.engine_args import SpeculativeConfig
from tercet.runtime.errors import StartupError
from tercet_worker.config import PoolingParams
from tercet_worker.engine.messages import FinishReason, Request, SamplingParams
from tercet_worker.engine.model_runner import ModelRunner
from tercet_worker.kernels.cpu.backend import CpuKernels
from tests.support.families import FAMILIES, VOCAB_SIZE
from tests.support.models import open_engine, run
from tests.support.tiny import text_model

WINDOW, OFF = 64, SpeculativeConfig("none")
SMALL = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 32}
SIX_LAYERS = partial(text_model, "gemma3_text", **SMALL, num_hidden_layers=6, max_position_embeddings=16 * WINDOW)
MODELS = {
    "hybrid": FAMILIES["qwen3_5_text"],
    "only states": partial(FAMILIES["lfm2"], full_attn_idxs=[]),
    "only windows": partial(text_model, "mistral", **SMALL, sliding_window=20),
    "five windows in six": partial(SIX_LAYERS, sliding_window=WINDOW),
    "six full layers": partial(SIX_LAYERS, layer_types=["full_attention"] * 6),
}
MIXES = ["hybrid", "only states", "only windows", "five windows in six"]
TOKENS = torch.randint(VOCAB_SIZE, (1000,), generator=torch.Generator().manual_seed(0)).tolist()
SAMPLING = SamplingParams(40, temperature=0.8, logprobs=1)
REQUESTS = [Request(n, TOKENS[:length], SAMPLING, seed=n) for n, length in enumerate([90, 5, 48, 91, 33])]


@pytest.fixture(scope="module", autouse=True)
def unwritten_memory_is_nan():
    real = CpuKernels.new_cache_memory
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuKernels, "new_cache_memory", lambda self, size: real(self, size).fill_(255))
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @cache
    def save(name):
        MODELS[name](path := tmp_path_factory.mktemp("model"))
        return path

    return save


@pytest.fixture(scope="module")
def engine_for(folder):
    options = {"block_size": 16, "num_threads": 1, "speculation": OFF, "num_gpu_blocks_override": 64}
    return lambda name, **changes: open_engine(folder(name), **options | changes)


@pytest.fixture(scope="module")
def alone(engine_for):
    @cache
    def answers(name):
        with engine_for(name, enable_prefix_caching=False) as engine:
            found = [run(engine, request)[0] for request in REQUESTS]
        assert all(math.isfinite(one.logprobs[0]) for answer in found for one in answer.logprobs)
        assert [len(answer.token_ids) for answer in found] == [40] * len(REQUESTS)
        return found

    return answers


@pytest.mark.parametrize("name", MIXES)
def test_overlapped_and_padded_steps_in_a_tight_cache_change_no_bit(engine_for, alone, name):
    num_blocks = {"only states": 3, "only windows": 4}.get(name, 9)
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 40, "max_model_len": 140}
    with engine_for(name, like_a_gpu=True, num_gpu_blocks_override=num_blocks, **options) as engine:
        engine.warm_up()
        assert run(engine, *REQUESTS) == alone(name)


@pytest.mark.parametrize(
    ("name", "draft", "options"),
    [
        ("hybrid", "hybrid", {"like_a_gpu": True, "max_num_seqs": 12}),
        ("hybrid", "hybrid", {"num_gpu_blocks_override": 12, "max_num_batched_tokens": 30}),
        ("only windows", "only windows", {"num_gpu_blocks_override": 12, "max_num_batched_tokens": 30}),
        ("only states", "five windows in six", {}),
        ("only windows", "hybrid", {}),
    ],
    ids=str,
)
def test_a_draft_model_may_have_any_groups(engine_for, folder, alone, monkeypatch, name, draft, options):
    """A draft that is the model itself is never wrong unless its cache is."""
    monkeypatch.setattr("tercet_worker.engine.speculation.planner._SAFETY_FACTOR", 0.001)
    asked = {"speculation": SpeculativeConfig("draft_model", 3), "draft_folder": folder(draft)}
    with engine_for(name, **asked, **options) as engine:
        assert run(engine, *REQUESTS[:4]) == alone(name)[:4]
        stats = engine.scheduler.stats
    assert stats.guessed_tokens > 40
    assert (stats.accepted_tokens == stats.guessed_tokens) == (name == draft)


def test_a_draft_with_states_takes_back_its_wrong_tokens(engine_for, folder, alone, monkeypatch):
    """Each of its drafts is spoiled after the first token, which stays right only if its state does."""
    execute, firsts = ModelRunner.execute, []

    def spoil(runner, chunks):
        [(draft, _, end, _)], [result] = chunks, execute(runner, chunks)
        if end == len(draft.parent.token_ids):
            firsts.append(result.token_id == alone("hybrid")[0].token_ids[draft.parent.num_output])
        return [result._replace(token_id=0) if end - len(draft.parent.token_ids) == end % 3 + 1 else result]

    monkeypatch.setattr("tercet_worker.engine.speculation.planner._SAFETY_FACTOR", 0.001)
    expected = alone("hybrid")[:1]
    with engine_for("hybrid", speculation=SpeculativeConfig("draft_model", 4), draft_folder=folder("hybrid")) as engine:
        monkeypatch.setattr(ModelRunner, "execute", spoil)
        assert run(engine, REQUESTS[0]) == expected
        assert 0 < engine.scheduler.stats.accepted_tokens < engine.scheduler.stats.guessed_tokens
    assert firsts.count(True) == len(firsts) > 5


@pytest.mark.parametrize("like_a_gpu", [False, True])
@pytest.mark.parametrize("name", ["hybrid", "five windows in six"])
@pytest.mark.parametrize("fault", ["one step", "every batch", "one sequence"])
def test_a_step_that_fails_after_writing_ends_at_most_the_sequence_at_fault(
    engine_for, alone, monkeypatch, caplog, name, fault, like_a_gpu
):
    forward, rows, expected = ModelRunner.forward, [], alone(name)[:3]

    def failing(runner, chunks, previous=None):
        hidden = forward(runner, chunks, previous)
        rows.append(len(hidden))
        at_fault = any(chunk.sequence.request.id == 1 and chunk.end > 20 for chunk in chunks)
        if {"one step": len(rows) == 9, "every batch": len(chunks) > 1, "one sequence": at_fault}[fault]:
            raise RuntimeError("a fault of the test's")
        return hidden

    with engine_for(name, like_a_gpu=like_a_gpu, max_num_seqs=4) as engine, caplog.at_level(logging.CRITICAL):
        monkeypatch.setattr(ModelRunner, "forward", failing)
        answers = run(engine, *REQUESTS[:3])
    assert answers[::2] == expected[::2]
    assert answers[1].finish == FinishReason.ERROR if fault == "one sequence" else answers[1] == expected[1]
    assert sum(rows) < 10 * (143 + 120)


def test_a_hybrids_second_turn_recomputes_less_than_two_blocks_of_the_first(engine_for):
    with engine_for("hybrid", block_size=32) as engine:
        [reply] = run(engine, Request(0, TOKENS[:200], replace(SAMPLING, max_tokens=120)))
        second = Request(1, [*TOKENS[:200], *reply.token_ids, *TOKENS[500:530]], SAMPLING)
        warm, cold = run(engine, second)[0], run(engine, replace(second, cache_scope=b"other"))[0]
    assert (warm == cold, cold.cached_tokens) == (True, 0)
    assert warm.cached_tokens > 320 - 2 * 32


def test_five_sliding_layers_in_six_hold_three_times_the_tokens_at_sixteen_windows(engine_for):
    def at_once(name):
        """The sequences that reach the end of the context together, and the tokens that start-up reports."""
        memory = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 2 * 16 * WINDOW * 768}
        with engine_for(name, **memory, max_num_batched_tokens=1024) as engine:
            for number in range(9):
                engine.add(Request(number, [number, *TOKENS], SamplingParams(22)))
            most = 0
            while not engine.idle and not engine.scheduler.stats.preemptions:
                engine.step()
                most = max(most, sum(one.num_output > 0 for one in engine.scheduler.running))
            return most, engine.scheduler.config.num_blocks * 16

    assert at_once("six full layers") == (2, 2 * 16 * WINDOW)
    most, reported = at_once("five windows in six")
    assert 3 * 2 <= most <= reported // (16 * WINDOW) <= most + 1


@pytest.mark.parametrize("name", ["hybrid", "only windows"])
@pytest.mark.parametrize("pooling_type", ["LAST", "MEAN"])
def test_a_pooling_model_gives_the_same_bits_alone_and_among_others(engine_for, name, pooling_type):
    requests = [replace(one, sampling=SamplingParams(0), pooling=PoolingParams()) for one in REQUESTS]

    def vectors(engine, batch):
        for request in batch:
            engine.add(request)
        found = {}
        while not engine.idle:
            found |= {output.id: output.pooled for output in engine.step()}
        return [found[request.id] for request in batch]

    options = {"runner": "pooling", "convert": "embed", "pooler_config": {"pooling_type": pooling_type}}
    with engine_for(name, **options, max_model_len=128, max_num_batched_tokens=128) as engine:
        each = [vectors(engine, [replace(one, cache_scope=bytes([one.id]))])[0] for one in requests]
        assert vectors(engine, requests) == each == vectors(engine, requests)
        assert (engine.scheduler.stats.cached_tokens > 0) == (pooling_type == "LAST")
    assert all(torch.frombuffer(bytearray(one), dtype=torch.float32).norm() == pytest.approx(1) for one in each)


def test_a_cache_too_small_for_a_state_is_refused(engine_for):
    small = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 30_000}
    with pytest.raises(StartupError, match="The cache holds 0 tokens"), engine_for("hybrid", **small):
        pass
