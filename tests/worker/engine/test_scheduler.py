"""The scheduler and the cache manager, on a model of the memory."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet.model.media_items import MediaItem, MediaRows
from tercet_worker.config import LoraWeights
from tercet_worker.engine.messages import FinishReason, Request, SamplingParams
from tercet_worker.engine.scheduler import Scheduler, SchedulerConfig
from tercet_worker.engine.sequence import ChunkResult
from tercet_worker.kv_cache.plan import CacheGroup, CachePlan
from tests.worker.engine.simulation import Simulation, next_token


@st.composite
def configs(draw):
    block_size, chunked = draw(st.integers(1, 5)), draw(st.booleans())
    kinds = draw(st.sets(st.sampled_from([(0, False), (1, False), (3, False), (1, True)]), min_size=1))
    groups = tuple(
        CacheGroup(*kind, draw(st.sampled_from([1, 1, 2, 5]))) for kind in sorted(kinds, key=lambda kind: kind[::-1])
    )
    spare_pages = draw(st.sampled_from([0, 0, 1, 2, 4, 6, 12, 40]))
    return {
        "block_size": block_size,
        "cache_groups": groups,
        "num_pages": CachePlan(block_size, groups, whole_prompts=not chunked).pages_for(24) + spare_pages,
        "max_num_seqs": draw(st.integers(1, 8)),
        "max_num_batched_tokens": draw(st.integers(1 if chunked else 24, 40)),
        "chunked_prefill": chunked,
        "prefix_caching": draw(st.sampled_from([True, True, False])),
        "by_priority": draw(st.booleans()),
        "async_scheduling": draw(st.booleans()),
        "speculate": draw(st.booleans()),
        "max_prefill_tokens_with_decodes": draw(st.integers(0, 5)) if chunked else 0,
        "short_rotary_len": draw(st.sampled_from([0, 0, 8, 13])),
    }


requests = st.builds(
    dict,
    prompt_token_ids=st.builds(
        lambda n, end: [1] * n + end, st.integers(1, 12), st.lists(st.integers(0, 1), max_size=8)
    ),
    sampling=st.builds(
        SamplingParams,
        max_tokens=st.sampled_from([0, 1, 5, 30, 30]),
        stop_token_ids=st.sampled_from([frozenset(), frozenset(), frozenset({2})]),
        prompt_logprobs=st.sampled_from([None, None, 0]),
    ),
    priority=st.integers(-1, 1),
    cache_scope=st.sampled_from([b"", b"", b"salt"]),
)
actions = st.lists(
    requests | st.sampled_from(["step", "step", "step", "reset"]) | st.integers(0, 20), min_size=8, max_size=40
)


@settings(max_examples=800)
@given(configs(), actions)
def test_every_request_gets_the_answer_it_would_get_alone(config, script):
    simulation, live = Simulation(**config), {}
    for number, action in enumerate(script):
        if isinstance(action, dict):
            live[number] = Request(number, **action)
            simulation.scheduler.add(live[number])
        elif isinstance(action, int):
            simulation.scheduler.abort(action)
            if action not in simulation.finish:
                live.pop(action, None)
        elif action == "reset":
            simulation.finish_in_flight()
            simulation.scheduler.reset_cache()
            simulation.memory.pages.clear()
        else:
            simulation.step()
    simulation.drain()

    assert simulation.finish.keys() == live.keys()
    for number, request in live.items():
        prompt, sampling, output = request.prompt_token_ids, request.sampling, []
        while len(output) < min(sampling.max_tokens, 24 - len(prompt)) and not sampling.stop_token_ids & set(output):
            output.append(next_token(prompt + output))
        assert simulation.tokens[number] == output
        assert simulation.finish[number] == (
            FinishReason.STOP if sampling.stop_token_ids & set(output) else FinishReason.LENGTH
        )
        assert simulation.scores[number] == ([] if sampling.prompt_logprobs is None else list(range(len(prompt) - 1)))


@pytest.mark.parametrize("budget", [3, 10, 64])
def test_requests_that_arrive_together_compute_their_prefix_once(budget):
    simulation = Simulation(max_num_batched_tokens=budget)
    simulation.drain(*(Request(number, [1] * 16 + [number], SamplingParams(1)) for number in range(5)))
    assert simulation.computed == 16 + 5


def test_salts_do_not_share_a_prefix():
    simulation = Simulation()
    simulation.drain(
        *(Request(n, [1] * 17, SamplingParams(1), cache_scope=salt) for n, salt in enumerate([b"a", b"b", b"a"]))
    )
    assert simulation.computed == 17 + 17 + 1


def test_a_long_prompt_does_not_stop_running_sequences():
    simulation = Simulation(max_num_batched_tokens=4)
    simulation.scheduler.add(Request(0, [0], SamplingParams(20)))
    simulation.step()
    simulation.scheduler.add(Request(1, [1] * 18, SamplingParams(1)))
    assert [[end - start for _, start, end, _ in simulation.step()] for _ in range(6)] == [[1, 3]] * 6


@pytest.mark.parametrize(("by_priority", "order"), [(True, [2, 1, 3, 0]), (False, [0, 1, 2, 3])])
def test_order_of_service(by_priority, order):
    simulation = Simulation(max_num_seqs=1, by_priority=by_priority)
    simulation.drain(
        *(Request(n, [n], SamplingParams(2), priority=priority) for n, priority in enumerate([5, 0, -1, 0]))
    )
    assert list(simulation.finish) == order


def test_the_lowest_priority_is_preempted():
    simulation = Simulation(num_pages=6, by_priority=True)
    simulation.scheduler.add(Request(0, [0], SamplingParams(20), priority=1))
    simulation.step()
    simulation.drain(Request(1, [1], SamplingParams(20), priority=0))
    assert simulation.scheduler.stats.preemptions > 0
    assert list(simulation.finish) == [1, 0]


def test_a_cache_smaller_than_the_context_is_refused():
    with pytest.raises(ValueError, match="smaller than the context"):
        Simulation(num_pages=5)


@pytest.mark.parametrize("scarce", [{"max_num_seqs": 1}, {"num_pages": 6}])
def test_a_higher_priority_does_not_wait_for_a_lower(scarce):
    simulation = Simulation(by_priority=True, **scarce)
    simulation.scheduler.add(Request(0, [0] * 14, SamplingParams(9)))
    simulation.step()
    simulation.scheduler.add(Request(1, [1] * 14, SamplingParams(1), priority=-1))
    simulation.step()
    assert list(simulation.finish) == [1]


@pytest.mark.parametrize("scale", [1, 10])
def test_a_higher_priority_evicts_only_for_what_is_not_cached(scale):
    """The prompt is 9 blocks to scale, all but the last held by a running sequence, and the cache is full."""
    shared = [1] * (36 * scale - 4)
    simulation = Simulation(
        by_priority=True, context_len=40 * scale, num_pages=19 * scale, max_num_seqs=200, max_num_batched_tokens=999
    )
    simulation.scheduler.add(Request(0, [*shared, 2], SamplingParams(3), priority=-1))
    for number in range(1, 10 * scale + 1):
        simulation.scheduler.add(Request(number, [number + 2], SamplingParams(3)))
    simulation.step()
    assert simulation.scheduler.kv_cache_manager.pages.num_free == 0
    simulation.scheduler.add(Request(999, [*shared, 0, 0], SamplingParams(1), priority=-1))
    simulation.step()
    assert (list(simulation.finish), simulation.scheduler.stats.preemptions) == ([999], 1)


def test_nothing_is_evicted_for_a_sequence_that_still_would_not_fit():
    simulation = Simulation(by_priority=True, num_pages=6)
    simulation.scheduler.add(Request(0, [0] * 13, SamplingParams(3), priority=-1))
    simulation.scheduler.add(Request(1, [2], SamplingParams(3)))
    simulation.step()
    simulation.drain(Request(2, [1] * 13, SamplingParams(1), priority=-1))
    assert (list(simulation.finish), simulation.scheduler.stats.preemptions) == ([0, 1, 2], 0)


def test_a_batch_gives_way_to_a_prompt_under_any_policy():
    scheduler = Scheduler(SchedulerConfig(400, 400, 4, 8, 100))

    def step():
        chunks = scheduler.schedule()
        scheduler.update_from_output(chunks, [ChunkResult(1 if chunk.samples else None) for chunk in chunks])
        return [(chunk.sequence.request.id, chunk.end - chunk.start) for chunk in chunks]

    for number, length in enumerate((3, 300)):
        scheduler.add(Request(number, [number] * length, SamplingParams(9), priority=2**31 - 1))
    assert step() == [(0, 3), (1, 97)]
    scheduler.add(Request(2, [2] * 120, SamplingParams(2), priority=5))
    assert [step() for _ in range(4)] == [[(2, 100)], [(2, 20)], [(2, 1), (0, 1), (1, 17)], [(0, 1), (1, 17)]]


def steps_with_items(config, prompts):
    """Each prompt has three items of eight rows, under numbers of its own. One item is encoded between two steps."""
    encoded, scheduled = set(), []
    scheduler = Scheduler(config, lambda request, item: item.digest in encoded)
    for number, (before, digests) in enumerate(prompts):
        media = MediaRows(
            [MediaItem("image", {}, 8, 0, bytes([one])) for one in digests], range(number, number + 24, 8)
        )
        prompt = [*[7] * before, *range(-1 - number, -25 - number, -1), 9, 9, number]
        scheduler.add(Request(number, prompt, SamplingParams(1), media=media))
    while not scheduler.idle:
        chunks = scheduler.schedule()
        scheduled.append([(chunk.sequence.request.id, chunk.start, chunk.end) for chunk in chunks])
        scheduler.update_from_output(chunks, [ChunkResult(1 if chunk.samples else None) for chunk in chunks])
        encoded.update([items[0].digest for items in scheduler.wanted_items.values()][:1])
    return scheduled


def test_a_prompt_waits_for_its_items_and_one_with_the_same_waits_to_share_them():
    scheduled = steps_with_items(SchedulerConfig(200, 100, 4, 8, 100), [(2, b"abc"), (2, b"abc"), (5, b"xxx")])
    assert scheduled == [[(0, 0, 2), (2, 0, 5)], [(0, 2, 10)], [(0, 10, 18)], [(0, 18, 29), (1, 28, 29)], [(2, 5, 32)]]


def test_a_step_passes_its_budget_for_one_whole_item_only():
    config = SchedulerConfig(200, 100, 4, 8, 5, whole_kinds=("image",), max_whole_rows=8)
    scheduled = steps_with_items(config, [(2, b"aaa"), (1, b"bbb")])
    assert max(sum(end - start for _, start, end in step) for step in scheduled) <= config.max_rows
    ends = [[end for step in scheduled for own, _, end in step if own == number] for number in range(2)]
    assert ends == [[2, 10, 18, 26, 29], [1, 9, 17, 25, 28]]


def test_tenants_are_served_by_weight_and_a_newcomer_is_next():
    scheduler, served = Scheduler(SchedulerConfig(200, 100, 4, 1, 100)), []

    def add(tenant, count, weight=1):
        for _ in range(count):
            names.append(tenant)
            scheduler.add(Request(len(names) - 1, [len(names)], SamplingParams(1), tenant=tenant, weight=weight))

    def serve(count):
        served.clear()
        for _ in range(count):
            served.extend(
                names[output.id] for output in scheduler.update_from_output(scheduler.schedule(), [ChunkResult(1)])
            )
        return "".join(served)

    names = []
    add("a", 20)
    add("b", 20, weight=2)
    assert serve(9) == "abbabbabb"
    add("c", 2)
    assert serve(5) == "cabbc"


def test_a_prompt_takes_small_steps_only_while_a_decode_waits_for_them():
    simulation = Simulation(context_len=200, max_prefill_tokens_with_decodes=10)
    simulation.scheduler.add(Request(0, [0] * 30, SamplingParams(4)))
    assert [chunk.end for chunk in simulation.step()] == [30]
    simulation.scheduler.add(Request(1, [1] * 150, SamplingParams(1)))
    assert [simulation.step()[-1].end for _ in range(5)] == [10, 21, 32, 96, 150]


def test_waiting_for_an_adapters_slot_holds_up_and_preempts_only_other_adapters():
    simulation = Simulation(max_loras=1, by_priority=True)

    def running_after(number, adapter=None, priority=0):
        simulation.scheduler.add(
            Request(
                number, [number], SamplingParams(20), priority=priority, adapter=adapter and LoraWeights(adapter, {})
            )
        )
        return sorted(chunk.sequence.request.id for chunk in simulation.step())

    assert [running_after(*step) for step in enumerate(["sql", "law", "sql", None])][-1] == [0, 3]
    assert running_after(4, "law", priority=-1) == [3, 4]
