"""Which worker a request goes to. Each consideration is priced in prompt tokens, and the cheapest worker wins."""

import random
from collections import OrderedDict
from collections.abc import Sequence

from tercet_gateway.fleet.occupancy import Need, Occupancy, Seat, Worker

_PER_SEQUENCE, _PER_UNREAD_TOKEN, _PER_RECENT_REQUEST = 16, 0.25, 8
_NEW_ADAPTER, _NO_ADAPTER_SLOT = 64, 1024
_JITTER = 8
"""So that gateways which see the same figures do not all make the same choice."""
_FADING = 0.98
_PREFIXES_REMEMBERED = 4096
_FULLNESS_FOR_A_HIT = 2


class Router:
    """For one model."""

    def __init__(self, *, round_robin: bool = False) -> None:
        self._round_robin, self._turns = round_robin, 0
        self._uses: OrderedDict[int, int] = OrderedDict()  # of the prefixes that were found cached, by their last block

    def seat(self, need: Need, able: Sequence[Worker]) -> Seat[Worker] | None:
        """None if the request had better wait in the gateway, where any worker can still take it."""
        # Workers that have gone silent together are lost one by one, and would use up a request's failovers.
        able = [worker for worker in able if not worker.quiet] or (() if need.again else able)
        able = [worker for worker in able if worker.info.numerics_fingerprint == need.numerics] or able
        if not (open_ := [worker for worker in able if _may_take(worker, need, _FULLNESS_FOR_A_HIT)]):
            return None
        by_cache = len(able) > 1 and not self._round_robin
        blocks = {worker: need.blocks(worker.info) if by_cache else () for worker in able}
        matches = {worker: worker.match(blocks[worker]) for worker in able}
        hits = {worker: matches[worker] * worker.info.block_size for worker in able}
        warmest, least = max(able, key=hits.__getitem__), min(hits.values())
        prefix = blocks[warmest][matches[warmest] - 1] if hits[warmest] else None
        # The more requests want a prefix, the more of them share the cost of computing it on one more worker. So a
        # conversation stays where its history is, while a popular system prompt spreads.
        sharers = 1 if prefix is None else 1 + self._uses.get(prefix, 0)
        candidates = [worker for worker in open_ if worker.fullness < 1 or hits[worker] > least]
        # A tenant with nothing waiting at a worker may go there at once; the worker's own queue is fair too.
        candidates = candidates or [worker for worker in open_ if not worker.has_waiting(need)]
        if not candidates:
            return None
        self._turns += 1
        if self._round_robin:
            chosen = candidates[self._turns % len(candidates)]
        else:
            chosen = min(candidates, key=lambda worker: _burden(worker, need) - hits[worker] / sharers)
        if prefix is not None:
            self._uses[prefix] = sharers
            self._uses.move_to_end(prefix)
            if len(self._uses) > _PREFIXES_REMEMBERED:
                self._uses.popitem(last=False)
        for worker in able:
            worker.recent *= _FADING
        chosen.recent += 1
        return Seat(chosen, need, blocks[chosen])


def _may_take(worker: Occupancy, need: Need, fullness: float) -> bool:
    return worker.fullness < fullness or not worker.has_waiting(need)


def _burden(worker: Occupancy, need: Need) -> float:
    cost = _PER_SEQUENCE * worker.sequences + _PER_UNREAD_TOKEN * worker.unread_tokens
    if need.fit.adapter and need.fit.adapter not in (running := worker.load.running_adapters):
        cost += _NEW_ADAPTER if len(running) < worker.info.max_loras else _NO_ADAPTER_SLOT
    return cost + _PER_RECENT_REQUEST * worker.recent + _JITTER * random.random()
