"""Routing, the backlog and failover's bookkeeping, on workers that are only their gateway's picture of them."""

import asyncio
import contextlib
import random
from collections import Counter
from dataclasses import replace
from unittest.mock import AsyncMock

import pytest

from tercet.runtime.errors import RequestError, Unavailable
from tercet.v1 import worker_pb2 as pb
from tercet.v1.media_pb2 import MediaItem, Tensor
from tercet.v1.model_pb2 import ModelCard
from tercet_gateway.fleet.backlog import Backlog
from tercet_gateway.fleet.model import ModelKey, pairing_key
from tercet_gateway.fleet.placement import MultimodalPayload, Placement
from tercet_gateway.fleet.routing import Router
from tercet_gateway.fleet.worker_state import BlockSource, RoutingRequest, WorkerState, size_class_of
from tercet_gateway.fleet.worker_stream import StagedPayload

CARD = ModelCard(names=["m"], context_len=1000)
KEY = ModelKey("m", pairing_key(CARD), 1000)


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def worker(cached=(), load=None, others=0, **info):
    info = {"max_num_seqs": 256, "max_num_batched_tokens": 512, "block_size": 32, "max_loras": 1} | info
    return WorkerState(
        pb.GenerateResponse(
            info=pb.WorkerInfo(model=CARD, **info),
            load=load,
            others=pb.Demand(sequences=others),
            adapters=pb.Adapters(adapters=[pb.Adapter(digest="sql")]),
            cache_changes=[pb.CacheChange(added=cached)],
        )
    )


def routing(tenant="a", blocks=(), weight=1, priority=0, **model_key):
    return RoutingRequest(
        KEY._replace(**model_key), tenant, weight, priority, 1, 32 * len(blocks) + 10, 10, lambda _: blocks
    )


def one_by_one(router, workers, routings):
    """The number of the worker that each request goes to, when each ends before the next."""
    chosen = []
    for each in routings:
        reservation = router.route(each, workers)
        reservation.worker.cached.update(each.blocks(None))
        reservation.close()
        chosen.append(workers.index(reservation.worker))
    return chosen


def test_a_conversation_returns_to_its_worker_even_when_that_is_busier():
    workers = [worker(), worker(range(20), others=10)]
    assert one_by_one(Router(), workers, [routing(blocks=range(20 + turn)) for turn in range(1, 9)]) == [1] * 8


def test_a_prefix_counts_only_as_far_as_every_cache_group_can_go_on_from():
    blocks = [100 * number for number in range(1, 21)]
    snapshots, windows = [blocks[4] ^ 2, blocks[11] ^ 2], [block ^ 1 for block in blocks[2:5] + blocks[10:]]
    assert worker([*blocks, *windows], cache_spans=[0, 3]).match(blocks) == 20
    assert worker([*blocks[:12], *windows], cache_spans=[0, 3]).match(blocks) == 5
    assert worker([*blocks, *windows, *snapshots], cache_spans=[0, 3, 1]).match(blocks) == 5
    assert worker([*blocks, *windows, *snapshots], cache_spans=[0, 2, 1]).match(blocks) == 12
    assert worker([blocks[7]], cache_spans=[1]).match(blocks) == 8


def test_a_hybrid_goes_to_its_snapshot_or_to_one_that_is_on_its_way():
    blocks = [100 * number for number in range(1, 21)]
    workers = [worker(blocks, cache_spans=[0, 1]), worker([*blocks[:9], blocks[8] ^ 1], cache_spans=[0, 1], others=5)]
    reservation = Router().route(routing(blocks=blocks), workers)
    assert reservation.worker is workers[1]
    assert [workers[1].match(blocks[:count]) for count in (19, 20)] == [9, 20]
    reservation.close()
    assert not workers[1].pending_blocks


def test_a_popular_prefix_spreads():
    workers = [worker(range(60)), worker(), worker()]
    chosen = one_by_one(Router(), workers, [routing(blocks=[*range(60), 100 + n]) for n in range(150)])
    assert chosen[:5] == [0] * 5
    assert min(Counter(chosen[-60:])[number] for number in range(3)) >= 15


def test_a_burst_spreads_before_any_worker_has_reported_it():
    router, workers = Router(), [worker(), worker(), worker(others=40)]
    for _ in range(60):
        router.route(routing(), workers)
    assert abs(workers[0].own_sequences - workers[1].own_sequences) <= 1
    assert workers[2].own_sequences < 10


def test_gateways_with_one_view_do_not_all_choose_alike():
    assert {one_by_one(Router(), [worker(), worker()], [routing()])[0] for _ in range(20)} == {0, 1}


def test_a_prefix_that_is_on_its_way_counts_as_cached_and_leaves_nothing_behind():
    router, workers = Router(), [worker(), worker()]
    first, second = (router.route(routing(blocks=[*range(30), own]), workers) for own in (100, 101))
    assert (second.worker, second.unread_tokens) == (first.worker, 32 + 10)
    for reservation in (first, second, first):
        reservation.close()
    assert (
        first.worker.pending_blocks,
        first.worker.reservations,
        first.worker.own_unread,
        first.worker.own_sequences,
    ) == (
        {},
        {},
        0,
        0,
    )


def test_an_adapter_goes_where_it_is_running_and_not_where_the_slots_are_taken():
    workers = [worker(load=pb.Load(running_adapters=names)) for names in (["law"], [], ["sql"])]
    assert one_by_one(Router(), workers, [routing(adapter="sql")] * 5) == [2] * 5
    assert one_by_one(Router(), workers[:2], [routing(adapter="sql")] * 20) == [1] * 20


def test_a_silent_worker_is_the_last_resort_and_equal_numerics_the_first_choice():
    silent, busy, twin = worker(), worker(others=100), worker(others=200, numerics_fingerprint="same")
    silent.silent = True
    assert one_by_one(Router(), [silent, busy, twin], [routing(), replace(routing(), numerics="same")]) == [1, 2]
    assert one_by_one(Router(), [silent], [routing()]) == [0]
    assert Router().route(replace(routing(), is_failover=True), [silent]) is None
    twin.silent = True
    assert one_by_one(Router(), [twin, busy], [replace(routing(), numerics="same")]) == [1]


class Queue:
    """A backlog before a worker that holds five sequences."""

    def __init__(self, timeout_s=60, **info):
        self.workers, self.placed = [], []
        self.backlog = Backlog(
            lambda model_key: [w for w in self.workers if w.accepting and w.serves(model_key)], Router(), timeout_s
        )
        self.join(max_num_seqs=1, **info)

    def join(self, **info):
        self.workers.append(worker(**info))
        self.workers[-1].on_change = self.backlog.review
        self.backlog.review()

    async def send(self, *routings):
        async def place(each):
            self.placed.append(await self.backlog.place(each))

        tasks = [asyncio.create_task(place(each)) for each in routings]
        await settle()
        return tasks

    async def finish(self, count):
        """The next requests to end, in the order in which they were placed."""
        ended = []
        for _ in range(count):
            (reservation := self.placed.pop(0)).close()
            ended.append(reservation.routing)
            await settle()
        return ended


async def settle():
    for _ in range(6):
        await asyncio.sleep(0)


async def test_a_flood_waits_in_the_gateway_where_a_new_worker_can_take_it():
    queue = Queue()
    await queue.send(*[routing()] * 50)
    assert (len(queue.placed), queue.backlog.sequences, queue.backlog.prompt_tokens) == (5, 45, 450)
    queue.join()
    await settle()
    assert (queue.workers[1].own_sequences, queue.backlog.sequences, queue.backlog.prompt_tokens) == (45, 0, 0)


async def test_a_light_tenant_passes_a_flood_and_busy_tenants_share_by_weight():
    queue = Queue()
    await queue.send(*[routing("flood")] * 100)
    await queue.send(routing("light"))
    assert queue.placed[-1].routing.tenant == "light"
    await queue.send(*[routing("heavy", weight=3)] * 100)
    await queue.finish(7)
    shares = Counter(each.tenant for each in await queue.finish(80))
    assert shares["heavy"] == pytest.approx(60, abs=2)


async def test_small_requests_pass_their_own_tenants_large_ones_and_do_not_starve_them():
    queue = Queue()
    payload = replace(routing(), prompt_tokens=100_000, size_class=size_class_of(1024))
    await queue.send(*[payload] * 4, *[routing()] * 100)
    assert [reservation.routing.size_class for reservation in queue.placed] == [3] + [
        0
    ] * 52  # a step's worth, of 10 tokens each
    assert [each.size_class for each in await queue.finish(104)].count(3) == 4


@pytest.mark.parametrize(("by_priority", "order"), [(True, [-1, 3, 5]), (False, [5, 3, -1])])
async def test_priority_counts_only_under_the_workers_policy(by_priority, order):
    queue = Queue(by_priority=by_priority)
    await queue.send(*[routing()] * 5, *(routing(priority=priority) for priority in (5, 3, -1)))
    assert len(queue.placed) == 5 + by_priority  # the urgent one goes ahead, to preempt
    assert [each.priority for each in await queue.finish(8)][5:] == order


async def test_a_request_that_gives_up_holds_nothing():
    queue = Queue()
    tasks = await queue.send(*[routing()] * 100)
    queue.placed.pop().close()
    await asyncio.sleep(0)  # the next has been given a worker, and does not know it yet
    for task in tasks[5:]:
        task.cancel()
    await settle()
    assert (queue.workers[0].own_sequences, queue.backlog.sequences) == (len(queue.placed), 0)
    await queue.finish(len(queue.placed))
    await queue.send(routing())
    assert len(queue.placed) == 1


async def test_the_timeout_runs_only_while_no_worker_could_serve():
    queue = Queue(timeout_s=0.2, weights_fingerprint="new")
    stranded, *_, queued = await queue.send(routing(weights="old"), *[routing()] * 6)
    assert len(queue.placed) == 5
    with pytest.raises(Unavailable, match="weights that began this reply"):
        await stranded
    await asyncio.sleep(0.3)
    assert not queued.done()
    queue.workers[0].broken = True
    queue.backlog.review()
    with pytest.raises(Unavailable, match="failover-timeout"):
        await queued


async def test_crashes_are_capped_and_drains_are_not():
    queue = Queue()
    placement = Placement(queue.backlog.place, routing(), MultimodalPayload(), 1, lambda *_: None)
    for draining in (True, True, True, False, False):
        lost = (await placement.take()).worker
        lost.load.draining, lost.broken = draining, True
        placement.lose()
        queue.join()
    with pytest.raises(RequestError, match="2 workers were lost"):
        await placement.take()


@pytest.mark.parametrize("begun", [False, True])
async def test_a_worker_with_no_room_for_images_ends_only_a_request_that_has_not_begun(begun):
    queue, answers = Queue(), [Unavailable("full"), StagedPayload("", 7, [], lambda: None)]
    queue.workers[0].stage = AsyncMock(side_effect=answers)
    payload = MultimodalPayload(media=[MediaItem(tensors={"pixels": Tensor(dtype="uint8", shape=[1 << 20])})] * 100)
    placement = Placement(queue.backlog.place, replace(routing(), is_failover=begun), payload, 0, lambda *_: None)
    with contextlib.nullcontext() if begun else pytest.raises(Unavailable):
        await placement.take()
    assert (placement.staged, placement.max_parallel) == (answers[1] if begun else None, 10)


def long_prompt(count=100, **fields):
    return replace(routing(blocks=range(count)), **{"remote_tokens": 32 * count + 10} | fields)


def test_a_tier_draws_a_request_but_less_than_the_cache_does():
    cold, stored, cached = worker(), worker(), worker(range(100))
    stored.update(pb.GenerateResponse(tier_changes=[pb.CacheChange(added=range(100))]))
    assert Router().route(long_prompt(), [cold, stored, cached]).worker is cached
    reservation = Router().route(long_prompt(), [cold, stored])
    assert (reservation.worker, reservation.unread_tokens) == (stored, 10)
    reservation.close()
    stored.update(pb.GenerateResponse(tier_changes=[pb.CacheChange(removed=range(40, 100))]))
    assert stored.match(range(100), with_tiers=True) == 40


@pytest.mark.parametrize(
    ("theirs", "is_source"),
    [({}, True), ({"numerics_fingerprint": "other"}, False), ({"block_format": "other"}, False)],
    ids=str,
)
def test_a_busy_worker_is_a_source_only_of_the_same_bits(theirs, is_source):
    idle, busy = worker(block_format="f"), worker(range(60), others=300, **{"block_format": "f"} | theirs)
    reservation = Router().route(long_prompt(), [idle, busy])
    assert reservation.worker is idle
    assert reservation.source == (BlockSource(busy, 128, 60 * 32) if is_source else None)


def test_long_prompts_go_to_prefill_workers_and_wait_in_the_gateway_while_those_are_full():
    decode, *prefill = (worker(role=role, block_format="f") for role in (pb.ROLE_DECODE, *[pb.ROLE_PREFILL] * 2))
    router, fleet = Router(), [*prefill, decode]
    for unsent in (long_prompt(7), long_prompt(remote_tokens=0)):
        reservation = router.route(unsent, fleet)
        assert (reservation.worker, reservation.source) == (decode, None)
        reservation.close()
    prompts = [replace(long_prompt(200), blocks=lambda _, n=n: range(n, n + 200)) for n in (1000, 2000, 3000)]
    first, second, third = (router.route(one, fleet) for one in prompts)
    assert ({first.source.worker, second.source.worker}, third) == (set(prefill), None)
    assert (decode.unread_tokens, prefill[0].unread_tokens) == (2 * 32, 6410)
    first.answered()
    assert router.route(prompts[2], fleet).source.worker is first.source.worker


def test_either_role_serves_alone_and_unlike_blocks_are_not_sent():
    decode, prefill = worker(role=pb.ROLE_DECODE, block_format="f"), worker(role=pb.ROLE_PREFILL, block_format="g")
    for fleet, expected in (([decode], decode), ([prefill], prefill), ([prefill, decode], decode)):
        reservation = Router().route(long_prompt(), fleet)
        assert (reservation.worker, reservation.source) == (expected, None)
        reservation.close()


def test_a_prefill_worker_with_the_same_numerics_is_preferred_and_blocks_on_their_way_are_no_source():
    busy, decode = (worker(role=pb.ROLE_DECODE, block_format="f", others=count) for count in (400, 0))
    unlike, like = (worker(role=pb.ROLE_PREFILL, block_format="f", numerics_fingerprint=own) for own in ("other", ""))
    busy.pending_blocks.update(range(100))
    unlike.cached.update(range(100))
    reservation = Router().route(long_prompt(), [busy, decode, unlike, like])
    assert (reservation.worker, reservation.source.prefill.worker) == (decode, like)


async def test_a_short_prompt_passes_one_that_waits_for_a_prefill_worker():
    fleet = [worker(role=role, block_format="f") for role in (pb.ROLE_DECODE, pb.ROLE_PREFILL)]
    backlog = Backlog(lambda _: fleet, Router(), 60)
    await backlog.place(long_prompt(200))
    waiting = asyncio.create_task(backlog.place(replace(long_prompt(200), blocks=lambda _: range(900, 1100))))
    await asyncio.sleep(0)
    async with asyncio.timeout(30):
        assert (await backlog.place(routing())).worker is fleet[0]
    assert waiting.cancel()
