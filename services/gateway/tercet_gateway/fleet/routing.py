"""Which worker a request goes to. Each consideration is priced in prompt tokens, and the cheapest worker wins."""

import heapq
import random
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Generic, NamedTuple

from tercet.model import block_hashes
from tercet.model.media_items import MediaRows
from tercet.v1.media_pb2 import MediaItem
from tercet.v1.worker_pb2 import ROLE_DECODE, ROLE_PREFILL, WorkerInfo
from tercet_gateway.fleet.worker_state import BlockSource, Reservation, RoutingRequest, Worker, WorkerState

_PER_SEQUENCE, _PER_UNREAD_TOKEN, _PER_RECENT_REQUEST = 16, 0.25, 8
_NEW_ADAPTER, _NO_ADAPTER_SLOT = 64, 1024
_PER_TIER_TOKEN = 0.9
"""What a token in main memory or a folder is worth, beside one in the cache."""
_WORTH_A_TRANSFER, _PEERS_COMPARED = 128, 8
_JITTER = 8
"""So that gateways which see the same figures do not all make the same choice."""
_RECENT_DECAY = 0.98
_MAX_PREFIXES = 4096
_MAX_HIT_UTILIZATION = 2  # up to this, a cache hit can draw a request to a busy worker


class _Choice(NamedTuple, Generic[Worker]):
    worker: Worker
    matches: dict[Worker, int]  # the tokens that each would not have to compute
    prefix: int | None  # the last block of the longest of those


class Router:
    """For one model."""

    def __init__(self, *, round_robin: bool = False, remote_prefill_tokens: int = 256) -> None:
        self._round_robin, self._remote_prefill_tokens, self._turns = (
            round_robin,
            remote_prefill_tokens,
            Counter[bool](),
        )
        self._uses: OrderedDict[int, int] = OrderedDict()  # of the prefixes that were found cached, by their last block

    def route(self, routing: RoutingRequest, eligible: Sequence[Worker]) -> Reservation[Worker] | None:
        """None if the request had better wait in the gateway, where any worker can still take it."""
        # Workers that have gone silent together are lost one by one, and would use up a request's failovers.
        eligible = [worker for worker in eligible if not worker.silent] or (() if routing.is_failover else eligible)
        prefillers = [worker for worker in eligible if worker.role == ROLE_PREFILL]
        serving = [worker for worker in eligible if worker.role != ROLE_PREFILL] or prefillers
        serving = [worker for worker in serving if worker.numerics == routing.numerics] or serving
        if not (choice := self._choose(routing, serving, by_cache=len(eligible) > 1)):
            return None
        chosen, source = choice.worker, self._peer_source(routing, choice) if routing.remote_tokens else None
        had = source.cached_tokens if source else choice.matches[chosen]
        if chosen.role == ROLE_DECODE and routing.remote_tokens - had >= self._remote_prefill_tokens:
            prefillers = [worker for worker in prefillers if worker.block_format == chosen.block_format != ""]
            prefillers = [worker for worker in prefillers if worker.numerics == chosen.numerics] or prefillers
            if prefillers and not (prefill := self._choose(routing, prefillers, by_cache=True)):
                return None
            if prefillers and prefill:
                source = BlockSource(
                    prefill.worker, self._remote_prefill_tokens // 2, prefill=self._reserve(routing, prefill)
                )
        return self._reserve(routing, choice, source, by_cache=len(eligible) > 1)

    def may_wait_for_prefill(self, routing: RoutingRequest, eligible: Sequence[Worker]) -> bool:
        is_long = routing.remote_tokens >= self._remote_prefill_tokens
        return is_long and any(worker.role == ROLE_PREFILL for worker in eligible)

    def _choose(self, routing: RoutingRequest, workers: Sequence[Worker], *, by_cache: bool) -> _Choice[Worker] | None:
        busy = {worker: worker.utilization for worker in workers}
        open_ = [one for one in workers if busy[one] < _MAX_HIT_UTILIZATION or not one.has_waiting(routing)]
        if not open_:
            return None
        matches, hits = dict.fromkeys(workers, 0), dict[Worker, float].fromkeys(workers, 0.0)
        by_hashing: dict[object, Sequence[int]] = {}
        for worker in workers if by_cache and not self._round_robin else ():
            if (blocks := by_hashing.get(worker.hashing)) is None:
                blocks = by_hashing[worker.hashing] = routing.blocks(worker.info)
            size = worker.block_size
            cached = matches[worker] = worker.match(blocks) * size
            if worker.in_tiers:
                matches[worker] = worker.match(blocks, with_tiers=True) * size
            hits[worker] = cached + _PER_TIER_TOKEN * (matches[worker] - cached)
        warmest, least = max(workers, key=matches.__getitem__), min(hits.values())
        count = matches[warmest] // warmest.info.block_size
        prefix = routing.blocks(warmest.info)[count - 1] if count else None
        # The more requests want a prefix, the more of them share the cost of computing it on one more worker. So a
        # conversation stays where its history is, while a popular system prompt spreads.
        sharers = 1 if prefix is None else 1 + self._uses.get(prefix, 0)
        candidates = [worker for worker in open_ if busy[worker] < 1 or hits[worker] > least]
        # A tenant with nothing waiting at a worker may go there at once; the worker's own queue is fair too.
        candidates = candidates or [worker for worker in open_ if not worker.has_waiting(routing)]
        if not candidates:
            return None
        if self._round_robin:
            chosen = candidates[(self._turns[workers[0].role == ROLE_PREFILL] + 1) % len(candidates)]
        else:
            chosen = min(candidates, key=lambda worker: _load_cost(worker, routing) - hits[worker] / sharers)
        return _Choice(chosen, matches, prefix)

    def _peer_source(self, routing: RoutingRequest, choice: _Choice[Worker]) -> BlockSource[Worker] | None:
        """Only a worker with the same numerics will do, so that the answer stays the same."""
        own, matches = choice.worker, choice.matches
        least = matches[own] + _WORTH_A_TRANSFER
        warmer = [
            one for one, count in matches.items() if count >= least and one.block_format == own.block_format != ""
        ]
        if not (warmer := [one for one in warmer if one.numerics == own.numerics]):
            return None
        counts = {  # what is only on its way there cannot be fetched yet
            one: one.block_size * one.match(routing.blocks(one.info), with_tiers=True, with_pending=False)
            for one in heapq.nlargest(_PEERS_COMPARED, warmer, lambda one: matches[one] + _JITTER * random.random())
        }
        peer = max(counts, key=counts.__getitem__)
        return BlockSource(peer, _WORTH_A_TRANSFER, counts[peer]) if counts[peer] >= least else None

    def _reserve(
        self,
        routing: RoutingRequest,
        choice: _Choice[Worker],
        source: BlockSource[Worker] | None = None,
        *,
        by_cache: bool = True,
    ) -> Reservation[Worker]:
        chosen, workers, prefix = choice
        self._turns[chosen.role == ROLE_PREFILL] += 1
        if prefix is not None:
            self._uses[prefix] = self._uses.pop(prefix, 0) + 1
            if len(self._uses) > _MAX_PREFIXES:
                self._uses.popitem(last=False)
        for worker in workers:
            worker.recent *= _RECENT_DECAY
        chosen.recent += 1
        blocks = routing.blocks(chosen.info) if by_cache and not self._round_robin else ()
        return Reservation(chosen, routing, blocks, source)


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
            self._by_layout[key] = list(map(block_hashes.short_hash, chain.hashes(tokens, count, size)))
        return self._by_layout[key]
