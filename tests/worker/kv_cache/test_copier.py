"""Blocks that leave one engine and enter another."""

import contextlib
import os
from dataclasses import replace
from functools import cache
from itertools import accumulate, chain, pairwise

import pytest
import torch

from tercet.runtime.engine_args import SpeculativeConfig
from tercet.runtime.errors import StartupError
from tercet.runtime.resources import memory_file
from tercet_worker.distributed.group import SINGLE_RANK
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.kernels.base import NO_STATE, Batch
from tercet_worker.kv_cache.copier import BlockCopier
from tercet_worker.kv_cache.plan import plan_cache
from tercet_worker.kv_cache.tensors import allocate_kv_cache
from tercet_worker.loading.loader import load
from tests.support.draft_heads import save_with_prediction_layer
from tests.support.families import FAMILIES, VOCAB_SIZE
from tests.support.models import build_model, engine_config, needs_gpu, run
from tests.support.ranks import on_ranks

KINDS = ["llama", "gemma4_text", "qwen3_5_text", "nemotron_h", "lfm2", "glm_moe_dsa"]
TOKENS = torch.randint(VOCAB_SIZE, (70,), generator=torch.Generator().manual_seed(0)).tolist()
REQUEST = Request(0, TOKENS, SamplingParams(3, logprobs=5))
OPTIONS = {"block_size": 16, "num_threads": 1, "num_gpu_blocks_override": 16, "max_model_len": 128}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @cache
    def save(name):
        FAMILIES[name](path := tmp_path_factory.mktemp("model"))
        return path

    return save


@contextlib.contextmanager
def shared_memory():
    with open(memory_file("blocks"), "r+b") as file:
        file.truncate(64 << 20)
        yield file


@contextlib.contextmanager
def opened(folder, memory, **options):
    options = OPTIONS | {"kernels": "cpu", "speculation": SpeculativeConfig("none")} | options
    loaded = load(engine_config(folder, **options), SINGLE_RANK, memory.fileno())
    with contextlib.closing(loaded.engine.model.kernels):
        yield loaded.engine, loaded.copier


def export(engine, copier):
    """The answer, and where each block that was worth keeping lies."""
    manager = engine.scheduler.kv_cache_manager
    manager.offers = []
    [answer] = run(engine, REQUEST)
    offsets = {name: index * max(copier.layout.block_bytes) for index, name in enumerate(dict.fromkeys(manager.offers))}
    copier.copy([(name[0], manager.find_block(name), at) for name, at in offsets.items()], out=True).result()
    return answer, offsets


def go_on(engine, copier, offsets):
    scheduler = engine.scheduler
    engine.add(replace(REQUEST, loadable_tokens=64))
    assert (engine.step(), engine.is_blocked) == ([], True)
    [wanted], _ = scheduler.loads.take_events()
    copier.copy(
        [(name[0], scheduler.loads.claim(wanted.id, name), offsets[name]) for _, name in wanted.blocks], out=False
    )
    engine.abort(0)
    [answer] = run(engine, REQUEST)
    assert answer.cached_tokens == 64
    return answer


def first_gap(one, other):
    first, second = one.logprobs[0], other.logprobs[0]
    return max(abs(a - b) for a, b in zip(sorted(first.logprobs), sorted(second.logprobs), strict=True))


@pytest.mark.parametrize("name", KINDS)
def test_an_engine_goes_on_with_the_same_bits(folder, name):
    with shared_memory() as memory:
        with opened(folder(name), memory, like_a_gpu=True, max_num_seqs=2) as first:
            expected, offsets = export(*first)
        with opened(folder(name), memory) as second:
            assert go_on(*second, offsets) == expected
            assert second[1].layout == first[1].layout


@pytest.mark.parametrize(
    ("name", "kernels"),
    [*((name, "reference") for name in KINDS), ("qwen3_5_text", "triton")],
)
def test_blocks_pass_between_back_ends(folder, name, kernels):
    with shared_memory() as memory:
        with opened(folder(name), memory, dtype="float16") as first:
            expected, offsets = export(*first)
        with opened(folder(name), memory, kernels=kernels, dtype="float16", enforce_eager=True) as second:
            assert second[1].layout == first[1].layout
            assert first_gap(go_on(*second, offsets), expected) < 0.03
        memory.truncate(0), memory.truncate(64 << 20)
        with opened(folder(name), memory, dtype="float16") as zeroed:
            assert first_gap(go_on(*zeroed, offsets), expected) > 0.1, "the blocks do matter"


def test_a_draft_heads_part_goes_with_the_block(tmp_path):
    save_with_prediction_layer("qwen3_next", tmp_path)
    options = {"speculation": SpeculativeConfig("mtp", 2)}
    with shared_memory() as memory:
        with opened(tmp_path, memory, **options) as first:
            expected, offsets = export(*first)
        with opened(tmp_path, memory, **options) as second:
            assert go_on(*second, offsets) == expected
            assert second[1].layout.description.count("BlockEndSpec") == 1


@needs_gpu
@pytest.mark.parametrize("name", KINDS)
def test_blocks_leave_and_enter_a_cuda_cache(folder, name):
    options = {"kernels": "triton", "dtype": "float16", "deterministic": True, "max_num_seqs": 2}
    with shared_memory() as memory:
        with opened(folder(name), memory, **options) as first:
            expected, offsets = export(*first)
        with opened(folder(name), memory, **options | {"enforce_eager": True}) as second:
            assert go_on(*second, offsets) == expected
        with opened(folder(name), memory, kernels="reference", dtype="float16") as plain:
            assert first_gap(go_on(*plain, offsets), expected) < 0.03


def test_start_up_finds_a_copy_that_loses_blocks(folder, monkeypatch):
    monkeypatch.setattr(BlockCopier, "_download", lambda *_: None)
    with shared_memory() as memory, pytest.raises(StartupError, match="--kv-transfer off"):
        opened(folder("llama"), memory, like_a_gpu=True, max_num_seqs=1).__enter__()


@pytest.mark.parametrize(("name", "ranks"), [*((name, 2) for name in KINDS), ("llama", 4), ("qwen3_5_text", 4)])
def test_ranks_write_the_block_that_one_would(folder, name, ranks):
    def block_of(size):
        def fill(model):
            plan = plan_cache([model.cache_specs], 16, 4, 16)
            caches = allocate_kv_cache(model.kernels, model.cache_specs, plan, len(plan.groups))
            blocks = [page * group.blocks_per_page for page, group in enumerate(plan.groups)]
            model(first_block(plan, blocks), caches)
            copier = BlockCopier(model.kernels, model.cache_specs, caches, memory.fileno())
            copier.copy([(group, block, group << 24) for group, block in enumerate(blocks)], out=True)
            return copier.layout

        with shared_memory() as memory:
            layout, *others = on_ranks(size, lambda group: build_model(folder(name), group=group), fill)
            assert others == [layout] * len(others)
            data = b"".join(os.pread(memory.fileno(), n, group << 24) for group, n in enumerate(layout.block_bytes))
        return layout, torch.frombuffer(bytearray(data), dtype=torch.float32)

    (whole_layout, whole), (layout, joined) = block_of(1), block_of(ranks)
    assert layout == whole_layout
    assert whole.count_nonzero() > 0.9 * len(whole)
    torch.testing.assert_close(joined, whole, atol=1e-3, rtol=1e-3)


def first_block(plan, blocks):
    tables = [
        [NO_STATE, 16] if group.holds_states else [block] for group, block in zip(plan.groups, blocks, strict=True)
    ]
    slots = [
        [*[NO_STATE] * 15, block] if group.holds_states else range(16 * block, 16 * block + 16)
        for group, block in zip(plan.groups, blocks, strict=True)
    ]
    edges = [0, *accumulate(map(len, tables))]
    parts = TOKENS[:16], range(16), [*chain(*slots)], [0, 16], [*chain(*pairwise(edges))], [*chain(*tables)]
    return Batch(*map(torch.tensor, parts), max_query_len=16)
