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
from tercet_gateway.fleet.occupancy import Fit, Need, Seat, Worker
from tercet_gateway.fleet.routing import Router


@dataclass
class _Lane(Generic[Worker]):
    """One tenant's requests of one scale that the same workers can serve. If its first must wait, so must the rest."""

    heap: list[tuple[int, bool, int]] = field(default_factory=list)  # priority, whether it is new, and arrival
    waiting: dict[int, tuple[Need, asyncio.Future[Seat[Worker]]]] = field(default_factory=dict)  # by arrival
    stranded_since: float | None = None

    def first(self) -> tuple[int, bool, int] | None:
        while self.heap and ((entry := self.waiting.get(self.heap[0][2])) is None or entry[1].done()):
            heapq.heappop(self.heap)
        return self.heap[0] if self.heap else None


class Backlog(Generic[Worker]):
    def __init__(self, able: Callable[[Fit], Sequence[Worker]], router: Router, patience_s: float) -> None:
        self.sequences = self.prompt_tokens = 0
        self._able, self._router, self._patience_s = able, router, patience_s
        self._lanes: dict[tuple[str, Fit, int], _Lane[Worker]] = {}
        self._clock, self._arrivals = fairness.VirtualClock(), itertools.count()
        self._due = False

    async def place(self, need: Need) -> Seat[Worker]:
        """Waits for as long as some worker could serve the request, and otherwise until its patience ends."""
        able = self._able(need.fit)
        if not self._lanes and able and (seat := self._router.seat(need, able)):
            return seat
        loop, arrival = asyncio.get_running_loop(), next(self._arrivals)
        since, seated = loop.time(), asyncio.Future[Seat[Worker]]()
        lane = self._lanes.setdefault((need.tenant, need.fit, need.scale), _Lane())
        lane.waiting[arrival] = need, seated
        by_priority = all(worker.info.by_priority for worker in able)
        heapq.heappush(lane.heap, (need.priority if by_priority else 0, not need.again, arrival))
        self._count(need, 1)
        self.review()
        try:
            while not seated.done():
                now = loop.time()
                stranded_s = 0 if lane.stranded_since is None else now - max(since, lane.stranded_since)
                if lane.stranded_since is not None and stranded_s >= self._patience_s:
                    raise Unavailable(_no_worker(need, self._patience_s))
                await asyncio.wait([seated], timeout=max(0.1, self._patience_s - stranded_s))
            return seated.result()
        except BaseException:
            if not seated.cancel():
                seated.result().close()
            raise
        finally:
            del lane.waiting[arrival]
            self._count(need, -1)
            if (
                len(lane.heap) > 2 * len(lane.waiting) + 16
            ):  # those that gave up would pile up behind a first that waits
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
                if self._seat_first(moving[key], ranks[key][-1]):
                    break
                del moving[key]
        if not self._lanes:
            self._clock = fairness.VirtualClock()

    def _seat_first(self, lane: _Lane[Worker], arrival: int) -> bool:
        need, seated = lane.waiting[arrival]
        if not (able := self._able(need.fit)):
            lane.stranded_since = lane.stranded_since or asyncio.get_running_loop().time()
            return False
        lane.stranded_since = None
        if seat := self._router.seat(need, able):
            cost = fairness.cost(need.prompt_tokens, need.max_tokens, need.sequences, need.weight)
            self._clock.advance(self._clock.assign_start_tag(need.tenant, cost))
            seated.set_result(seat)
        return seat is not None

    def _count(self, need: Need, sign: int) -> None:
        self.sequences += sign * need.sequences
        self.prompt_tokens += sign * need.prompt_tokens


def _no_worker(need: Need, waited_s: float) -> str:
    which = "with the weights that began this reply " if need.fit.weights else ""
    return f"No worker {which}has been ready for {waited_s:g} s (--failover-timeout)."
