"""A model's admitted requests that have no worker yet. They wait here rather than on a worker, so that whichever has
room first takes them, a new one included, and so that tenants take turns."""

import asyncio
import heapq
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic

from tercet.runtime import fairness
from tercet.runtime.errors import Unavailable
from tercet_gateway.fleet.model import ModelKey
from tercet_gateway.fleet.routing import Router
from tercet_gateway.fleet.worker_state import Reservation, RoutingRequest, Worker


@dataclass
class _Lane(Generic[Worker]):
    """One tenant's requests of one size class, for the same workers. If the first must wait, so must the rest."""

    heap: list[tuple[int, bool, int]] = field(default_factory=list)  # priority, whether it is new, and arrival
    # By arrival.
    waiting: dict[int, tuple[RoutingRequest, asyncio.Future[Reservation[Worker]]]] = field(default_factory=dict)
    stranded_since: float | None = None

    def first(self) -> tuple[int, bool, int] | None:
        while self.heap and ((entry := self.waiting.get(self.heap[0][2])) is None or entry[1].done()):
            heapq.heappop(self.heap)
        return self.heap[0] if self.heap else None


class Backlog(Generic[Worker]):
    def __init__(self, eligible: Callable[[ModelKey], Sequence[Worker]], router: Router, timeout_s: float) -> None:
        self.sequences = self.prompt_tokens = 0
        self._eligible, self._router, self._timeout_s = eligible, router, timeout_s
        self._lanes: dict[tuple[str, ModelKey, int, bool], _Lane[Worker]] = {}
        self._clock, self._arrivals = fairness.VirtualClock(), itertools.count()
        self._due = False

    async def place(self, routing: RoutingRequest) -> Reservation[Worker]:
        """Waits for as long as some worker could serve the request, and otherwise for `timeout_s`."""
        eligible = self._eligible(routing.model_key)
        if not self._lanes and eligible and (reservation := self._router.route(routing, eligible)):
            return reservation
        loop, arrival = asyncio.get_running_loop(), next(self._arrivals)
        since, placed = loop.time(), asyncio.Future[Reservation[Worker]]()
        kind = routing.size_class, self._router.may_wait_for_prefill(routing, eligible)
        lane = self._lanes.setdefault((routing.tenant, routing.model_key, *kind), _Lane())
        lane.waiting[arrival] = routing, placed
        by_priority = all(worker.info.by_priority for worker in eligible)
        heapq.heappush(
            lane.heap,
            (fairness.effective_priority(routing.priority, by_priority=by_priority), not routing.is_failover, arrival),
        )
        self._count(routing, 1)
        self.review()
        try:
            while not placed.done():
                now = loop.time()
                stranded_s = 0 if lane.stranded_since is None else now - max(since, lane.stranded_since)
                if lane.stranded_since is not None and stranded_s >= self._timeout_s:
                    raise Unavailable(_no_worker(routing, self._timeout_s))
                await asyncio.wait([placed], timeout=max(0.1, self._timeout_s - stranded_s))
            return placed.result()
        except BaseException:
            if not placed.cancel():
                placed.result().close()
            raise
        finally:
            del lane.waiting[arrival]
            self._count(routing, -1)
            if len(lane.heap) > 2 * len(lane.waiting) + 16:  # those that gave up would pile up behind the first
                lane.heap = sorted(entry for entry in lane.heap if entry[2] in lane.waiting)
            self.review()

    def review(self) -> None:
        """Something has changed. However often this is called, the lanes are looked at once."""
        if self._lanes and not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._due, moving = False, dict(self._lanes)
        while moving:
            ranks = {}
            for key, lane in list(moving.items()):
                if first := lane.first():
                    ranks[key] = first[0], first[1], self._clock.next_start_tag(key[0]), first[2]
                else:
                    del moving[key], self._lanes[key]
            for key in sorted(ranks, key=ranks.__getitem__):
                if self._place_first(moving[key], ranks[key][-1]):
                    break
                del moving[key]
        if not self._lanes:
            self._clock = fairness.VirtualClock()

    def _place_first(self, lane: _Lane[Worker], arrival: int) -> bool:
        routing, placed = lane.waiting[arrival]
        if not (eligible := self._eligible(routing.model_key)):
            lane.stranded_since = lane.stranded_since or asyncio.get_running_loop().time()
            return False
        lane.stranded_since = None
        if reservation := self._router.route(routing, eligible):
            cost = fairness.cost(routing.prompt_tokens, routing.max_tokens, routing.sequences, routing.weight)
            self._clock.advance(self._clock.assign_start_tag(routing.tenant, cost))
            placed.set_result(reservation)
        return reservation is not None

    def _count(self, routing: RoutingRequest, sign: int) -> None:
        self.sequences += sign * routing.sequences
        self.prompt_tokens += sign * routing.prompt_tokens


def _no_worker(routing: RoutingRequest, waited_s: float) -> str:
    which = "with the weights that began this reply " if routing.model_key.weights else ""
    return f"No worker {which}has been ready for {waited_s:g} s (--failover-timeout)."
