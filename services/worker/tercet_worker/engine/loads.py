"""Sequences that wait for blocks from outside the cache: from main memory, a folder or another worker.

Such a sequence is admitted as any other is, and holds room for its whole prompt, but computes nothing. Its blocks enter
the prefix cache as they come. When its load ends, whole or not, it is queued again and finds them there.
"""

import sys
from dataclasses import dataclass
from itertools import count, product

from tercet_worker.engine.messages import LoadRequest
from tercet_worker.engine.sequence import Sequence
from tercet_worker.kv_cache.manager import KVCacheManager
from tercet_worker.kv_cache.spec import BlockName

_MAX_LOADS = 3
"""Of one sequence. In a full cache, what it has loaded may be evicted before it runs."""


@dataclass
class _Load:
    sequence: Sequence
    pending: dict[BlockName, int]  # the blocks that are to be filled
    num_found: int  # tokens that the cache had


class Loads:
    def __init__(self, cache: KVCacheManager, block_size: int) -> None:
        self._cache, self._block_size = cache, block_size
        self._loads: dict[int, _Load] = {}
        self._ids, self._begun, self._dropped = count(1), list[LoadRequest](), list[int]()

    def __bool__(self) -> bool:
        return bool(self._loads)

    def take_events(self) -> tuple[list[LoadRequest], list[int]]:
        """The loads that have begun since the last call, and the ids of those that are no longer wanted."""
        events, self._begun, self._dropped = (self._begun, self._dropped), [], []
        return events

    def begin(self, sequence: Sequence, num_found: int) -> bool:
        """If it can load more than that many tokens, and there is room."""
        most = 0 if sequence.unscored else min(sequence.request.loadable_tokens, len(sequence.token_ids) - 1)
        if (num_tokens := most - most % self._block_size) <= num_found or sequence.num_loads >= _MAX_LOADS:
            return False
        if not (missing := self._cache.admit_to_load(sequence.block_table, sequence.length, num_tokens)):
            return False
        sequence.load_id, sequence.num_loads = next(self._ids), sequence.num_loads + 1
        self._loads[sequence.load_id] = _Load(sequence, {name: block for _, name, block in missing}, num_found)
        self._begun.append(LoadRequest(sequence.load_id, sequence.request.id, [one[:2] for one in missing]))
        return True

    def bring_blocks_of(self, sequence: Sequence) -> bool:
        """Then it waits, to find them cached. It does not wait for a sequence of a lower priority."""
        if sequence.awaited and (load := self._loads.get(sequence.awaited[0])) and sequence.awaited[1] in load.pending:
            return True
        size, priority = self._block_size, sequence.sort_key.priority
        hashes = sequence.block_table.hasher.hashes(sequence.token_ids, (len(sequence.token_ids) - 1) // size, size)
        names = set(product(range(len(self._cache.pools)), () if sequence.unscored else hashes))
        for load_id, load in self._loads.items():
            if load.sequence.sort_key.priority <= priority and not load.pending.keys().isdisjoint(names):
                sequence.awaited = load_id, next(filter(names.__contains__, reversed(load.pending)))
                return True
        return False

    def claim(self, load_id: int, name: BlockName) -> int | None:
        """The block to fill before the next step, unless the load has been dropped."""
        if (load := self._loads.get(load_id)) is None or (block := load.pending.pop(name, None)) is None:
            return None
        self._cache.publish_loaded(name, block)
        return block

    def end(self, load_id: int, cached_tokens: int | None) -> Sequence | None:
        """If a worker has computed the blocks for it, `cached_tokens` is how many tokens it did not have to."""
        if (load := self._loads.pop(load_id, None)) is None:
            return None
        sequence = load.sequence
        sequence.load_id = 0
        limit = sys.maxsize if cached_tokens is None else max(load.num_found, cached_tokens)
        sequence.max_cached_tokens = min(sequence.max_cached_tokens, limit)
        if load.pending:
            sequence.num_loads = _MAX_LOADS
        return sequence

    def drop(self, sequence: Sequence) -> None:
        sequence.max_cached_tokens = min(sequence.max_cached_tokens, self._loads.pop(sequence.load_id).num_found)
        self._dropped.append(sequence.load_id)
        sequence.load_id = 0
