"""Which worker a request goes to. Each consideration is priced in prompt tokens, and the cheapest worker wins."""

import random
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from tercet.model import block_hashes
from tercet.model.media_items import MediaRows
from tercet.v1.media_pb2 import MediaItem
from tercet.v1.worker_pb2 import WorkerInfo
from tercet_gateway.fleet.worker_state import Reservation, RoutingRequest, Worker, WorkerState

_PER_SEQUENCE, _PER_UNREAD_TOKEN, _PER_RECENT_REQUEST = 16, 0.25, 8
_NEW_ADAPTER, _NO_ADAPTER_SLOT = 64, 1024
_JITTER = 8
"""So that gateways which see the same figures do not all make the same choice."""
_RECENT_DECAY = 0.98
_MAX_PREFIXES = 4096
_MAX_HIT_UTILIZATION = 2  # up to this, a cache hit can draw a request to a busy worker


class Router:
    """For one model."""

    def __init__(self, *, round_robin: bool = False) -> None:
        self._round_robin, self._turns = round_robin, 0
        self._uses: OrderedDict[int, int] = OrderedDict()  # of the prefixes that were found cached, by their last block

    def route(self, routing: RoutingRequest, eligible: Sequence[Worker]) -> Reservation[Worker] | None:
        """None if the request had better wait in the gateway, where any worker can still take it."""
        # Workers that have gone silent together are lost one by one, and would use up a request's failovers.
        eligible = [worker for worker in eligible if not worker.silent] or (() if routing.is_failover else eligible)
        eligible = [worker for worker in eligible if worker.info.numerics_fingerprint == routing.numerics] or eligible
        open_ = [one for one in eligible if one.utilization < _MAX_HIT_UTILIZATION or not one.has_waiting(routing)]
        if not open_:
            return None
        by_cache = len(eligible) > 1 and not self._round_robin
        blocks = {worker: routing.blocks(worker.info) if by_cache else () for worker in eligible}
        matches = {worker: worker.match(blocks[worker]) for worker in eligible}
        hits = {worker: matches[worker] * worker.info.block_size for worker in eligible}
        warmest, least = max(eligible, key=hits.__getitem__), min(hits.values())
        prefix = blocks[warmest][matches[warmest] - 1] if hits[warmest] else None
        # The more requests want a prefix, the more of them share the cost of computing it on one more worker. So a
        # conversation stays where its history is, while a popular system prompt spreads.
        sharers = 1 if prefix is None else 1 + self._uses.get(prefix, 0)
        candidates = [worker for worker in open_ if worker.utilization < 1 or hits[worker] > least]
        # A tenant with nothing waiting at a worker may go there at once; the worker's own queue is fair too.
        candidates = candidates or [worker for worker in open_ if not worker.has_waiting(routing)]
        if not candidates:
            return None
        self._turns += 1
        if self._round_robin:
            chosen = candidates[self._turns % len(candidates)]
        else:
            chosen = min(candidates, key=lambda worker: _load_cost(worker, routing) - hits[worker] / sharers)
        if prefix is not None:
            self._uses[prefix] = sharers
            self._uses.move_to_end(prefix)
            if len(self._uses) > _MAX_PREFIXES:
                self._uses.popitem(last=False)
        for worker in eligible:
            worker.recent *= _RECENT_DECAY
        chosen.recent += 1
        return Reservation(chosen, routing, blocks[chosen])


def _load_cost(worker: WorkerState, routing: RoutingRequest) -> float:
    cost = _PER_SEQUENCE * worker.sequences + _PER_UNREAD_TOKEN * worker.unread_tokens
    if routing.model_key.adapter and routing.model_key.adapter not in (running := worker.load.running_adapters):
        cost += _NEW_ADAPTER if len(running) < worker.info.max_loras else _NO_ADAPTER_SLOT
    return cost + _PER_RECENT_REQUEST * worker.recent + _JITTER * random.random()


class PromptBlocks:
    """A prompt's cache blocks, hashed as a worker would hash them. A router asks only if it has several workers."""

    def __init__(
        self, token_ids: Sequence[int], scope: bytes, adapter: str, media: MediaRows[MediaItem] | None
    ) -> None:
        self._token_ids, self._start = token_ids, (scope, adapter, b"", media)
        self._by_layout: dict[tuple[int, bool], list[int]] = {}

    def __call__(self, worker: WorkerInfo) -> Sequence[int]:
        if not worker.prefix_caching:
            return ()
        size, short = key = worker.block_size, len(self._token_ids) <= worker.short_rotary_len
        if key not in self._by_layout:
            chain = block_hashes.BlockHasher(*self._start, short_rotary=short)
            tokens = array("q", self._token_ids[:])
            count = (len(tokens) - 1) // size  # the last token is always computed
            self._by_layout[key] = [
                block_hashes.short_hash(chain.hash_of_block(tokens, index, size)) for index in range(count)
            ]
        return self._by_layout[key]
