"""What the manager keeps and finds again. The scheduler's tests run it under random requests."""

import random
from array import array

import pytest

from tercet.model.block_hashes import BlockHasher
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.kv_cache.block_table import BlockTable
from tercet_worker.kv_cache.manager import CachedPrefix, KVCacheManager
from tercet_worker.kv_cache.plan import CacheGroup, CachePlan
from tests.worker.engine.simulation import Simulation

FULL, WINDOW, STATES = CacheGroup(blocks_per_page=3), CacheGroup(2), CacheGroup(1, holds_states=True)
MIXES = {"window": (FULL, WINDOW), "hybrid": (FULL, STATES), "states": (STATES,), "all": (FULL, WINDOW, STATES)}
each_mix = pytest.mark.parametrize("groups", MIXES.values(), ids=MIXES)
SIZES = {"context_len": 600, "block_size": 16, "num_pages": 100}


def prompt(length, end=()):
    return [number % 200 for number in range(length)] + list(end)


def test_a_freed_prefix_is_found_in_whole_blocks_and_only_in_its_scope():
    manager = KVCacheManager(CachePlan(4), 8, prefix_caching=True)
    first, same, salted = (BlockTable(array("q", range(11)), BlockHasher(scope), 11) for scope in (b"", b"", b"salt"))
    assert manager.admit(first, 11, manager.find_cached_prefix(first, 10))
    manager.schedule(first, 0, 11)
    manager.free(first, 11)
    assert [manager.find_cached_prefix(same, limit).num_tokens for limit in (3, 7, 8, 11)] == [0, 4, 8, 8]
    assert manager.find_cached_prefix(salted, 11).num_tokens == 0


@each_mix
@pytest.mark.parametrize("options", [{}, {"async_scheduling": True}, {"speculate": True}], ids=str)
def test_a_second_turn_goes_on_from_the_reply_or_else_from_the_prompt(groups, options):
    """Wherever the reply ends, and even if the next turn spells the last tokens of either in another way."""
    for length in range(62, 82, 3):
        simulation, first = Simulation(cache_groups=groups, **SIZES, **options), prompt(length + 20)
        simulation.drain(Request(0, first, SamplingParams(length)))
        whole = first + simulation.tokens[0]
        for number, history in enumerate([whole, whole[:-6], first[:-6]], 1):
            simulation.drain(Request(number, [*history, 9, 9, 9, 9, 9, 9, 9], SamplingParams(1)))
            assert len(history) - 24 < simulation.cached_tokens[number] <= len(history)


def test_a_long_reply_leaves_only_the_snapshots_at_its_ends():
    simulation = Simulation(cache_groups=MIXES["hybrid"], **SIZES)
    simulation.drain(Request(0, prompt(140), SamplingParams(300 + 8)))
    assert len(simulation.scheduler.kv_cache_manager.pools[-1].by_hash) == 2


@pytest.mark.parametrize("groups", [MIXES["hybrid"], MIXES["states"]], ids=["hybrid", "states"])
def test_prompts_that_arrive_together_compute_a_shared_prefix_twice_and_an_equal_prompt_once(groups):
    simulation = Simulation(cache_groups=groups, **SIZES, max_num_batched_tokens=600)
    simulation.drain(*(Request(number, prompt(64, [number] * 45), SamplingParams(1)) for number in range(5)))
    assert [simulation.cached_tokens[number] for number in range(5)] == [0, 0, 64, 64, 64]
    simulation.drain(*(Request(number, [7] * 45, SamplingParams(1)) for number in range(5, 9)))
    assert [simulation.cached_tokens[number] for number in range(5, 9)] == [0, 32, 32, 32]


def test_a_long_prompt_needs_one_window_and_does_not_flush_the_windows_of_others():
    simulation = Simulation(cache_groups=(WINDOW,), **SIZES | {"num_pages": 14}, max_num_batched_tokens=32)
    simulation.drain(Request(0, [7] * 100, SamplingParams(1)))
    simulation.drain(Request(1, prompt(590), SamplingParams(1)))
    simulation.drain(Request(2, [7] * 120, SamplingParams(1)))
    assert (simulation.cached_tokens[2], simulation.scheduler.stats.preemptions) == (96, 0)


@each_mix
def test_a_preempted_sequence_goes_on_from_its_last_block(groups):
    simulation = Simulation(cache_groups=groups, **SIZES, max_num_seqs=1, by_priority=True)
    simulation.scheduler.add(Request(0, prompt(20), SamplingParams(200)))
    for _ in range(100):
        simulation.step()
    simulation.drain(Request(1, [7], SamplingParams(1), priority=-1))
    assert simulation.scheduler.stats.preemptions == 1
    assert simulation.computed < 220 + 16


@each_mix
def test_it_never_denies_that_freeing_would_make_room(groups):
    rng, verdicts = random.Random(0), set()
    for _ in range(100):
        manager = KVCacheManager(CachePlan(4, groups), 7, prefix_caching=True)
        *tables, last = (BlockTable(array("q", prompt(n)), BlockHasher(b""), n) for n in rng.choices(range(1, 40), k=9))
        for table in tables:
            length, prefix = table.num_prompt, manager.find_cached_prefix(table, table.num_prompt - 1)
            if manager.admit(table, length, prefix):
                manager.schedule(table, prefix.num_tokens, manager.extend(table, length))
        freed, prefix = (
            [table for table in tables if table.held and rng.random() < 0.3],
            CachedPrefix(0, [()] * len(groups)),
        )
        verdicts.add(might := manager.might_admit_after_freeing(last.num_prompt, prefix, freed))
        for table in freed:
            manager.free(table, 0)
        assert might or not manager.can_admit(last.num_prompt, prefix)
    assert verdicts == {True, False}
