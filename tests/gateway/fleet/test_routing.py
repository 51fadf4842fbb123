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
from tercet.v1.model_pb2 import ModelCard
from tercet_gateway.fleet.backlog import Backlog
from tercet_gateway.fleet.model import kind
from tercet_gateway.fleet.occupancy import Fit, Need, Occupancy, scale_of
from tercet_gateway.fleet.placement import Bulk, Placement
from tercet_gateway.fleet.routing import Router
from tercet_gateway.fleet.worker_stream import Staged

CARD = ModelCard(names=["m"], context_len=1000)
FIT = Fit("m", kind(CARD), 1000)


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def worker(cached=(), load=None, others=0, **info):
    info = {"max_num_seqs": 256, "max_num_batched_tokens": 512, "block_size": 32, "max_loras": 1} | info
    return Occupancy(
        pb.GenerateResponse(
            info=pb.WorkerInfo(model=CARD, **info),
            load=load,
            others=pb.Demand(sequences=others),
            adapters=pb.Adapters(adapters=[pb.Adapter(digest="sql")]),
            cache_changes=[pb.CacheChange(added=cached)],
        )
    )


def need(tenant="a", blocks=(), weight=1, priority=0, **fit):
    return Need(FIT._replace(**fit), tenant, weight, priority, 1, 32 * len(blocks) + 10, 10, lambda _: blocks)


def one_by_one(router, workers, needs):
    """The number of the worker that each request goes to, when each ends before the next."""
    chosen = []
    for each in needs:
        seat = router.seat(each, workers)
        seat.worker.cached.update(each.blocks(None))
        seat.close()
        chosen.append(workers.index(seat.worker))
    return chosen


def test_a_conversation_returns_to_its_worker_even_when_that_is_busier():
    workers = [worker(), worker(range(20), others=10)]
    assert one_by_one(Router(), workers, [need(blocks=range(20 + turn)) for turn in range(1, 9)]) == [1] * 8


def test_a_popular_prefix_spreads():
    workers = [worker(range(60)), worker(), worker()]
    chosen = one_by_one(Router(), workers, [need(blocks=[*range(60), 100 + n]) for n in range(150)])
    assert chosen[:5] == [0] * 5
    assert min(Counter(chosen[-60:])[number] for number in range(3)) >= 15


def test_a_burst_spreads_before_any_worker_has_reported_it():
    router, workers = Router(), [worker(), worker(), worker(others=40)]
    for _ in range(60):
        router.seat(need(), workers)
    assert abs(workers[0].own_sequences - workers[1].own_sequences) <= 1
    assert workers[2].own_sequences < 10


def test_gateways_with_one_view_do_not_all_choose_alike():
    assert {one_by_one(Router(), [worker(), worker()], [need()])[0] for _ in range(20)} == {0, 1}


def test_a_prefix_that_is_on_its_way_counts_as_cached_and_leaves_nothing_behind():
    router, workers = Router(), [worker(), worker()]
    first, second = (router.seat(need(blocks=[*range(30), own]), workers) for own in (100, 101))
    assert (second.worker, second.unread_tokens) == (first.worker, 32 + 10)
    for seat in (first, second, first):
        seat.close()
    assert (first.worker.promised, first.worker.seats, first.worker.own_unread, first.worker.own_sequences) == (
        {},
        {},
        0,
        0,
    )


def test_an_adapter_goes_where_it_is_running_and_not_where_the_slots_are_taken():
    workers = [worker(load=pb.Load(running_adapters=names)) for names in (["law"], [], ["sql"])]
    assert one_by_one(Router(), workers, [need(adapter="sql")] * 5) == [2] * 5
    assert one_by_one(Router(), workers[:2], [need(adapter="sql")] * 20) == [1] * 20


def test_a_silent_worker_is_the_last_resort_and_equal_numerics_the_first_choice():
    silent, busy, twin = worker(), worker(others=100), worker(others=200, numerics_fingerprint="same")
    silent.quiet = True
    assert one_by_one(Router(), [silent, busy, twin], [need(), replace(need(), numerics="same")]) == [1, 2]
    assert one_by_one(Router(), [silent], [need()]) == [0]
    assert Router().seat(replace(need(), again=True), [silent]) is None
    twin.quiet = True
    assert one_by_one(Router(), [twin, busy], [replace(need(), numerics="same")]) == [1]


class Queue:
    """A backlog before a worker that holds five sequences."""

    def __init__(self, patience_s=60, **info):
        self.workers, self.seated = [], []
        self.backlog = Backlog(
            lambda fit: [w for w in self.workers if w.accepting and w.serves(fit)], Router(), patience_s
        )
        self.join(max_num_seqs=1, **info)

    def join(self, **info):
        self.workers.append(worker(**info))
        self.workers[-1].on_change = self.backlog.review
        self.backlog.review()

    async def send(self, *needs):
        async def place(each):
            self.seated.append(await self.backlog.place(each))

        tasks = [asyncio.create_task(place(each)) for each in needs]
        await settle()
        return tasks

    async def finish(self, count):
        """The needs of the next requests to end, in the order that they got their seats."""
        ended = []
        for _ in range(count):
            (seat := self.seated.pop(0)).close()
            ended.append(seat.need)
            await settle()
        return ended


async def settle():
    for _ in range(6):
        await asyncio.sleep(0)


async def test_a_flood_waits_in_the_gateway_where_a_new_worker_can_take_it():
    queue = Queue()
    await queue.send(*[need()] * 50)
    assert (len(queue.seated), queue.backlog.sequences, queue.backlog.prompt_tokens) == (5, 45, 450)
    queue.join()
    await settle()
    assert (queue.workers[1].own_sequences, queue.backlog.sequences, queue.backlog.prompt_tokens) == (45, 0, 0)


async def test_a_light_tenant_passes_a_flood_and_busy_tenants_share_by_weight():
    queue = Queue()
    await queue.send(*[need("flood")] * 100)
    await queue.send(need("light"))
    assert queue.seated[-1].need.tenant == "light"
    await queue.send(*[need("heavy", weight=3)] * 100)
    await queue.finish(7)
    shares = Counter(each.tenant for each in await queue.finish(80))
    assert shares["heavy"] == pytest.approx(60, abs=2)


async def test_small_requests_pass_their_own_tenants_bulk_and_do_not_starve_it():
    queue = Queue()
    bulk = replace(need(), prompt_tokens=100_000, scale=scale_of(1024))
    await queue.send(*[bulk] * 4, *[need()] * 100)
    assert [seat.need.scale for seat in queue.seated] == [3] + [0] * 52  # a step's worth, of 10 tokens each
    assert [each.scale for each in await queue.finish(104)].count(3) == 4


@pytest.mark.parametrize(("by_priority", "order"), [(True, [-1, 3, 5]), (False, [5, 3, -1])])
async def test_priority_counts_only_under_the_workers_policy(by_priority, order):
    queue = Queue(by_priority=by_priority)
    await queue.send(*[need()] * 5, *(need(priority=priority) for priority in (5, 3, -1)))
    assert len(queue.seated) == 5 + by_priority  # the urgent one goes ahead, to preempt
    assert [each.priority for each in await queue.finish(8)][5:] == order


async def test_a_request_that_gives_up_holds_nothing():
    queue = Queue()
    tasks = await queue.send(*[need()] * 100)
    queue.seated.pop().close()
    await asyncio.sleep(0)  # the next has been given a seat, and does not know it yet
    for task in tasks[5:]:
        task.cancel()
    await settle()
    assert (queue.workers[0].own_sequences, queue.backlog.sequences) == (len(queue.seated), 0)
    await queue.finish(len(queue.seated))
    await queue.send(need())
    assert len(queue.seated) == 1


async def test_patience_runs_out_only_while_no_worker_could_serve():
    queue = Queue(patience_s=0.2, weights_fingerprint="new")
    stranded, *_, queued = await queue.send(need(weights="old"), *[need()] * 6)
    assert len(queue.seated) == 5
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
    placement = Placement(queue.backlog.place, need(), Bulk(), 1, lambda *_: None)
    for draining in (True, True, True, False, False):
        lost = (await placement.take()).worker
        lost.load.draining, lost.broken = draining, True
        placement.lose()
        queue.join()
    with pytest.raises(RequestError, match="2 workers were lost"):
        await placement.take()


@pytest.mark.parametrize("begun", [False, True])
async def test_a_worker_with_no_room_for_images_ends_only_a_request_that_has_not_begun(begun):
    queue, answers = Queue(), [Unavailable("full"), Staged("", 7, [], lambda: None)]
    queue.workers[0].stage = AsyncMock(side_effect=answers)
    bulk = Bulk(tiles=[bytes(1 << 20)] * 100)
    placement = Placement(queue.backlog.place, replace(need(), again=begun), bulk, 0, lambda *_: None)
    with contextlib.nullcontext() if begun else pytest.raises(Unavailable):
        await placement.take()
    assert (placement.staged, placement.most_at_once) == (answers[1] if begun else None, 10)
