"""Gives sequences their cache slots, and finds the prefixes that are cached. It touches no tensors."""

import sys
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tercet.model.block_hashes import BlockHasher
from tercet_worker.kv_cache.block_pool import BlockPool


class BlockTable:
    """One sequence's part of the cache. Only the manager changes it."""

    __slots__ = ("_hasher", "block_ids", "num_published", "state_slot", "token_ids")

    def __init__(self, token_ids: "array[int]", hasher: BlockHasher) -> None:
        self.token_ids, self._hasher = token_ids, hasher  # the sequence's own array, which grows
        self.block_ids = array("q")
        self.state_slot = 0
        self.num_published = 0  # leading blocks that came from the prefix cache, or were offered to it

    def block_hash(self, index: int, block_size: int) -> bytes:
        return self._hasher.hash_of_block(self.token_ids, index, block_size)


class CachedPrefix(NamedTuple):
    """Nobody holds these blocks for the finder, so they are valid only until the next allocation."""

    num_tokens: int = 0
    block_ids: Sequence[int] = ()


_NO_PREFIX = CachedPrefix()


class KVCacheManager:
    """Its callers count in tokens, and only it counts in blocks.

    Every cache group is of full attention, so a block id names a block in each, and one table serves them all.
    """

    def __init__(self, num_blocks: int, block_size: int, *, prefix_caching: bool, num_states: int = 0) -> None:
        self._has_states, self._free_states = bool(num_states), list(reversed(range(num_states)))
        self.block_pool = BlockPool(num_blocks)
        self._block_size, self._prefix_caching = block_size, prefix_caching

    @property
    def usage(self) -> float:
        """The fraction of the cache that sequences hold."""
        return 1 - self.block_pool.num_free / self.block_pool.num_blocks

    def find_cached_prefix(self, table: BlockTable, max_tokens: int) -> CachedPrefix:
        if not self._prefix_caching:
            return _NO_PREFIX
        size = self._block_size
        block_ids = self.block_pool.find(table.block_hash(index, size) for index in range(max_tokens // size))
        return CachedPrefix(len(block_ids) * size, block_ids)

    def can_allocate(self, num_tokens: int, prefix: CachedPrefix) -> bool:
        """Whether `allocate_slots` would succeed for an empty table."""
        return self.block_pool.has_room(self._num_new_blocks(num_tokens, prefix), prefix.block_ids)

    def might_allocate_after_freeing(self, num_tokens: int, prefix: CachedPrefix, tables: Iterable[BlockTable]) -> bool:
        """False is certain. True is not, since a shared block comes free only when its last holder is freed."""
        num_held = sum(len(table.block_ids) for table in tables)
        return self._num_new_blocks(num_tokens, prefix) <= self.block_pool.num_free + num_held

    def allocate_slots(self, table: BlockTable, num_tokens: int, prefix: CachedPrefix = _NO_PREFIX) -> bool:
        """Give the table slots for its first `num_tokens`, or change nothing. Only an empty table takes a `prefix`."""
        if num_tokens <= self.num_slots(table):
            return True
        num_new = self._num_new_blocks(num_tokens, prefix) - len(table.block_ids)
        if (block_ids := self.block_pool.acquire(num_new, prefix.block_ids)) is None:
            return False
        if self._has_states and not table.block_ids:
            table.state_slot = self._free_states.pop()
        table.block_ids.extend(block_ids)
        table.num_published += len(prefix.block_ids)
        return True

    def num_slots(self, table: BlockTable) -> int:
        return len(table.block_ids) * self._block_size

    def publish(self, table: BlockTable, num_tokens: int) -> None:
        """Offer the prefix cache the full blocks among the first `num_tokens`, which the next step completes.

        Each layer writes all of a step's keys before it reads any, so prompts that arrive together can share a prefix
        within the one step that computes it.
        """
        num_full = min(num_tokens, len(table.token_ids)) // self._block_size if self._prefix_caching else 0
        for index in range(table.num_published, num_full):
            self.block_pool.publish(table.block_ids[index], table.block_hash(index, self._block_size))
            table.num_published += 1

    def next_boundary(self, table: BlockTable) -> int:
        """The first position that needs `allocate_slots` or `publish`. Those before it can be computed unannounced."""
        fills_a_block = (table.num_published + 1) * self._block_size - 1 if self._prefix_caching else sys.maxsize
        return min(self.num_slots(table), fills_a_block)

    def free(self, table: BlockTable) -> None:
        self.block_pool.release(table.block_ids)
        if self._has_states and table.block_ids:
            self._free_states.append(table.state_slot)
        del table.block_ids[:]
        table.num_published = 0

    def reset_prefix_cache(self) -> None:
        self.block_pool.reset_prefix_cache()

    def take_events(self) -> tuple[list[bytes], list[bytes]]:
        """The hashes that the prefix cache has gained and lost since the last call."""
        return self.block_pool.take_events()

    def _num_new_blocks(self, num_tokens: int, prefix: CachedPrefix) -> int:
        return -(-num_tokens // self._block_size) - len(prefix.block_ids)
