"""Loads under the real scheduler, in the toy memory that shows any block which is misplaced or used too soon."""

import random

import pytest

from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.kv_cache.plan import CacheGroup
from tests.worker.engine.simulation import Simulation, next_token

GROUPS = {
    "full": (CacheGroup(),),
    "windows": (CacheGroup(0, False, 3), CacheGroup(2)),
    "states": (CacheGroup(0, False, 2), CacheGroup(1, True)),
    "only states": (CacheGroup(1, True),),
}
BLOCK = 4


class WithTier(Simulation):
    """Keeps what the manager offers, and answers a load a block at a time."""

    def __init__(self, tier, **config):
        super().__init__(**config)
        self.tier, self.loads, self.manager = tier, {}, self.scheduler.kv_cache_manager
        self.manager.offers, self.num_loaded = [], 0

    def places(self, group, block):
        return [block] if self.config.cache_groups[group].holds_states else range(block * BLOCK, (block + 1) * BLOCK)

    def turn(self, fails=lambda: False):
        scheduler = self.scheduler
        chunks = self.step(may_wait=bool(scheduler.loads or scheduler.waiting or scheduler.running))
        begun, dropped = scheduler.loads.take_events()
        self.loads |= {load.id: [name for _, name in load.blocks] for load in begun}
        scheduler.settle()
        offers, self.manager.offers, self.memory.users = self.manager.offers, [], {}
        for name in offers:
            if (block := self.manager.find_block(name)) is not None:
                page = self.memory.page(name[0], block, writing=False)
                self.tier[name] = [page[place] for place in self.places(name[0], block)]
        for load_id, names in list(self.loads.items()):
            if names and names[0] in self.tier and not fails():
                name, self.memory.users = names.pop(0), {}
                block = scheduler.loads.claim(load_id, name)
                assert block is None or load_id not in dropped
                if block is not None:
                    self.memory.page(name[0], block, writing=True).update(
                        zip(self.places(name[0], block), self.tier[name], strict=True)
                    )
                    self.num_loaded += 1
            else:
                scheduler.end_load(load_id, None)
                del self.loads[load_id]
        return chunks

    def finish_all(self, fails=lambda: False):
        for _ in range(3000):
            self.turn(fails)
            if self.scheduler.idle:
                assert (self.manager.usage, self.manager.pages.num_free) == (0, self.config.num_pages)
                assert not self.scheduler.loads
                return
        raise AssertionError("the scheduler makes no progress")


def reply(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def request(number, prompt, count=3, **fields):
    return Request(number, prompt, SamplingParams(count), **{"loadable_tokens": len(prompt)} | fields)


@pytest.mark.parametrize("groups", GROUPS)
def test_a_new_cache_goes_on_from_what_another_offered(groups):
    tier, prompt, options = {}, [1, 2, 0] * 9, {"cache_groups": GROUPS[groups], "context_len": 64}
    first, second, third = (WithTier(tier, **options) for _ in range(3))
    first.scheduler.add(request(0, prompt, 14, loadable_tokens=0))
    first.finish_all()
    for number in range(3):
        second.scheduler.add(request(number, prompt))
    second.finish_all()
    assert list(second.cached_tokens.values()) == [24] * 3
    assert second.num_loaded == sum(span or 6 for span, _, _ in GROUPS[groups]), "they shared one load"
    turn = [*prompt, *first.tokens[0], 1, 1]
    third.scheduler.add(request(0, turn))
    third.finish_all()
    assert (third.cached_tokens[0], third.tokens[0]) == (40, reply(turn, 3))


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("mode", [{}, {"async_scheduling": True}, {"speculate": True}], ids=str)
def test_loads_that_are_cut_preempted_or_aborted_change_no_answer_and_leak_no_block(groups, mode):
    loaded = 0
    for seed in range(25):
        rng = random.Random(seed)
        options = {"cache_groups": GROUPS[groups], "context_len": 40, "by_priority": True, "max_num_seqs": 4}
        simulation = WithTier({}, **options, **mode, num_pages=rng.choice([10, 14]), max_num_batched_tokens=9)
        stems, expected = [rng.choices(range(3), k=28) for _ in range(5)], {}
        for number in range(30):
            prompt, count = rng.choice(stems)[: rng.choice([3, 13, 21, 28])], rng.randint(1, 10)
            simulation.scheduler.add(request(number, prompt, count, priority=rng.randint(0, 1)))
            expected[number] = reply(prompt, count)
            for _ in range(rng.randrange(8)):
                simulation.turn(lambda rng=rng: rng.random() < 0.1)
            if rng.random() < 0.15:
                simulation.scheduler.abort(number)
                del expected[number]
        simulation.finish_all(lambda rng=rng: rng.random() < 0.1)
        assert {number: simulation.tokens[number] for number in expected} == expected
        loaded += simulation.num_loaded
    assert loaded > 25


def test_what_another_worker_computed_does_not_count_as_cached():
    simulation = WithTier({})
    simulation.scheduler.add(request(0, [1] * 18, loadable_tokens=0))
    simulation.finish_all()
    other = WithTier(simulation.tier)
    end_load = other.scheduler.end_load
    other.scheduler.end_load = lambda load_id, _: end_load(load_id, 4)
    other.scheduler.add(request(0, [1] * 18))
    other.finish_all()
    assert (other.cached_tokens[0], other.computed) == (4, 2 + 2)


def test_a_prompt_that_is_read_for_another_worker_keeps_its_blocks_until_it_is_aborted():
    simulation = WithTier({}, max_num_batched_tokens=8)
    simulation.scheduler.add(Request(0, [1] * 18, SamplingParams(0), prefill_only=True))
    assert [len(simulation.turn()) for _ in range(5)] == [1, 1, 1, 0, 0]
    assert (simulation.manager.usage, simulation.finish) == (5 / 64, {})
    simulation.scheduler.abort(0)
    assert simulation.manager.usage == 0
