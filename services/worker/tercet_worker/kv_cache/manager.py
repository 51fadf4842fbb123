"""Gives sequences their cache slots, and finds the prefixes that are cached. It touches no tensors."""

import sys
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import partial
from operator import add
from typing import NamedTuple

from tercet.model.block_hashes import group_hash, reusable_blocks
from tercet_worker.kv_cache.block_pool import BlockPool, PagePool, SplitBlockPool
from tercet_worker.kv_cache.block_table import REWRITTEN_TOKENS, BlockTable
from tercet_worker.kv_cache.plan import CachePlan
from tercet_worker.kv_cache.spec import BlockName
from tercet_worker.kv_cache.states import StateKeeper

_MAX_SEEN_BLOCKS = 1 << 16


class CachedPrefix(NamedTuple):
    """Nobody holds these blocks for the finder, so they are valid only until the manager is next changed."""

    num_tokens: int
    block_ids: Sequence[Sequence[int]]  # for each group, those that it needs to go on
    grows: bool = False  # a longer one can be found after the step that is being scheduled


class KVCacheManager:
    """Its callers count in tokens, and only it knows of blocks and groups.

    A table is given to `admit`. For each chunk it then goes to `allocate_slots`, `extend` and `schedule`, and once that
    step is on its way, to `settle`. In the end it goes to `free`.
    """

    def __init__(self, plan: CachePlan, num_pages: int, *, prefix_caching: bool) -> None:
        self.offers: list[BlockName] | None = None
        """Once this is a list, it gets the published blocks that are worth keeping in a lower tier."""
        self._plan, self._block_size, self._prefix_caching = plan, plan.block_size, prefix_caching
        self.pages = pages = PagePool(num_pages)
        self.pools = [BlockPool(pages) if n == 1 else SplitBlockPool(pages, n) for _, _, n in plan.groups]
        self._largest_first = sorted(enumerate(self.pools), key=lambda pair: pair[1].blocks_per_page)
        self._spans = [group.span for group in plan.groups if not group.holds_states]  # of the groups of tokens
        self._states = None
        if plan.has_states:
            offer = partial(self._offer, len(self.pools) - 1)
            self._states = StateKeeper(self.pools[-1], pages, plan.block_size, offer, prefix_caching=prefix_caching)
        self.keeps_everything = not any(plan.spans)
        """Then a sequence can go on from any block, and `settle` has nothing to release."""
        self._seen: OrderedDict[bytes, None] = OrderedDict()  # the blocks of recent prompts, to tell where they part

    @property
    def usage(self) -> float:
        """The fraction of the cache that sequences hold."""
        return sum(pool.num_held / pool.blocks_per_page for pool in self.pools) / self.pages.num_pages

    def find_cached_prefix(self, table: BlockTable, max_tokens: int) -> CachedPrefix:
        size, spans, nothing = self._block_size, self._plan.spans, CachedPrefix(0, [()] * len(self.pools))
        if not self._prefix_caching:
            return nothing
        hashes = table.hasher.hashes(table.token_ids, max_tokens // size, size)
        has = [pool.by_hash.__contains__ for pool in self.pools]
        count = later = reusable_blocks(hashes, spans, has)
        if (states := self._states) and states.planned:
            later = reusable_blocks(hashes, spans, [*has[:-1], states.planned.__contains__])
        block_ids = [
            list(map(pool.by_hash.__getitem__, hashes[_first_needed(span, count) : count]))
            for pool, span in zip(self.pools, spans, strict=True)
        ]
        prefix = CachedPrefix(count * size, block_ids, later > count)
        # Cached blocks may lie in more pages than new ones would, and then leave too few even in an idle cache.
        idle = self.pages.num_free == self.pages.num_pages
        return nothing if idle and not self.can_admit(len(table.token_ids), prefix) else prefix

    def can_admit(self, length: int, prefix: CachedPrefix) -> bool:
        return self._has_room(self._counts_to_admit(length, prefix), prefix.block_ids)

    def might_admit_after_freeing(self, length: int, prefix: CachedPrefix, tables: Iterable[BlockTable]) -> bool:
        """False is certain. True is not, since a shared block comes free only when its last holder is freed."""
        counts = [
            num_new + pool.num_held
            for num_new, pool in zip(self._counts_to_admit(length, prefix), self.pools, strict=True)
        ]
        for table in tables:
            counts = [max(0, count - len(held)) for count, held in zip(counts, self._held(table), strict=True)]
        pages = (-(-count // pool.blocks_per_page) for count, pool in zip(counts, self.pools, strict=True))
        return sum(pages) <= self.pages.num_pages

    def admit(self, table: BlockTable, length: int, prefix: CachedPrefix) -> bool:
        """Take all that it must have to reach `length`, so that it is never begun only to be preempted, or nothing."""
        if not self._has_room(counts := self._counts_to_admit(length, prefix), prefix.block_ids):
            return False
        for pool, cached in zip(self.pools, prefix.block_ids, strict=True):
            pool.hold(cached)
        table.held, table.slid_to = True, prefix.num_tokens // self._block_size
        table.num_published = table.slid_to
        for cached in prefix.block_ids[: len(self._spans)]:
            table.block_ids.append(array("q", [0] * (table.slid_to - len(cached)) + [*cached]))
        if self._states and prefix.num_tokens:
            table.states[prefix.num_tokens] = prefix.block_ids[-1][0]
        self._take(table, counts)
        if self._prefix_caching and not self.keeps_everything:
            table.reuse_points = self._reuse_points(table, prefix)
        return True

    def admit_to_load(self, table: BlockTable, length: int, num_tokens: int) -> list[tuple[int, BlockName, int]]:
        """Hold what `admit` would if that many tokens were cached. All that the table can then do is go to `free`.

        Returns the blocks that are to be filled, in order, each after its index and its name; or none, for no room.
        """
        edge = num_tokens // self._block_size
        hashes = table.hasher.hashes(table.token_ids, edge, self._block_size)
        needed = [range(_first_needed(span, edge), edge) for span in self._plan.spans]
        found = [
            {index: pool.by_hash[hashes[index]] for index in indices if hashes[index] in pool.by_hash}
            for pool, indices in zip(self.pools, needed, strict=True)
        ]
        lacking = [len(indices) - len(blocks) for indices, blocks in zip(needed, found, strict=True)]
        counts = list(map(add, lacking, self._counts_to_admit(length, CachedPrefix(num_tokens, ()))))
        if not (any(lacking) and self._has_room(counts, cached := [[*blocks.values()] for blocks in found])):
            return []
        for pool, blocks in zip(self.pools, cached, strict=True):
            pool.hold(blocks)
        table.held, missing = True, []
        for group, (indices, own, new) in enumerate(zip(needed, found, self._acquire(counts), strict=True)):
            missing += [(at, (group, hashes[at]), own.setdefault(at, new.pop())) for at in indices if at not in own]
            table.reserved.append([*map(own.__getitem__, indices), *new])
        return sorted(missing)

    def publish_loaded(self, name: BlockName, block: int) -> None:
        self.pools[name[0]].publish(block, name[1])
        self._offer(*name)

    def find_block(self, name: BlockName) -> int | None:
        """Between two steps, whatever is published is computed, or will be before any work that is queued later."""
        return self.pools[name[0]].by_hash.get(name[1])

    def allocate_slots(self, table: BlockTable, start: int, length: int) -> bool:
        """As `admit`, for a table that has computed `start` tokens. At least the next one can then be computed."""
        if length <= table.num_slots:
            return True
        if not self.keeps_everything:
            self.settle(table, start)
        return self._grow(table, self._blocks_to_reach(start, length))

    def extend(self, table: BlockTable, end: int) -> int:
        """How far a chunk can go towards `end` with the room that is free."""
        while end > table.num_slots and not self._grow(table, [-(-end // self._block_size)] * len(self._spans)):
            end = (table.num_slots + end) // 2
        return end

    def allocate_draft_slots(self, table: BlockTable, start: int, end: int, *, grow: bool) -> int:
        """As `extend`, for tokens from `start` on that `settle` can take back. They get new blocks only with `grow`."""
        end = self.extend(table, end) if grow else min(end, table.num_slots)
        if self._states:
            return next((at for at in range(start, end) if not self._states.keep(table, at + 1)), end)
        return end

    def spare_blocks(self, count: int) -> list[int]:
        """Up to that many of the first group's, which nobody holds or can find until the manager is next changed."""
        pool, blocks = self.pools[0], list[int]()
        while len(blocks) < count and pool.pages_needed(1) <= self.pages.num_free:
            blocks.append(pool.take())
        pool.release(blocks)
        return blocks

    def schedule(self, table: BlockTable, start: int, end: int) -> None:
        """The next step computes these tokens, so offer the prefix cache the blocks that they fill.

        Each layer writes all of a step's keys before it reads any, so prompts that arrive together can share a prefix
        within the one step that computes it. That is not so of states, which wait for `settle`.
        """
        if self._prefix_caching:
            self._publish(table, end)
            if self._states:
                self._states.plan_snapshots(table, start, end)

    def settle(self, table: BlockTable, num_computed: int) -> bool:
        """The steps so far have computed that many tokens, and the next goes on from there. Releases what it will not
        read. False if that should be done again after the next step."""
        if self._prefix_caching:
            self._publish(table, num_computed)
        if (edge := num_computed // self._block_size) > table.slid_to:
            for pool, span, block_ids in zip(self.pools, self._spans, table.block_ids, strict=False):
                for index in range(_first_needed(span, table.slid_to), _first_needed(span, edge)):
                    pool.release([block_ids[index]], evict_first=not self._is_valued(table, index, span))
            table.slid_to = edge
        if self._states:
            self._states.settle(table, num_computed)
        return not table.states and len(table.snapshots) < 2

    def next_boundary(self, table: BlockTable) -> int:
        """The first position that needs `allocate_slots` or `schedule`. Those before it can be computed unannounced."""
        fills_a_block = (table.num_published + 1) * self._block_size - 1 if self._prefix_caching else sys.maxsize
        return min(table.num_slots, fills_a_block)

    def free(self, table: BlockTable, num_computed: int) -> None:
        if not table.held:
            return
        if not (self.keeps_everything or table.reserved):
            # A step that failed may have left out the row of a sequence's last token.
            self.settle(table, min(num_computed, len(table.token_ids) - 1))
            if self._states:
                self._states.offer_last(table)
        for pool, blocks in zip(self.pools, self._held(table), strict=True):
            pool.release(blocks)
        table.clear()

    def reset_prefix_cache(self) -> None:
        for pool in self.pools:
            pool.reset_prefix_cache()

    def take_events(self) -> tuple[list[bytes], list[bytes]]:
        """The `group_hash`es that the prefix cache has gained and lost since the last call."""
        added, removed = list[bytes](), list[bytes]()
        for group, pool in enumerate(self.pools):
            for digest, is_added in pool.take_events().items():
                (added if is_added else removed).append(group_hash(digest, group) if group else digest)
        return added, removed

    def _blocks_to_reach(self, start: int, length: int) -> list[int]:
        """How long each table must be. A window holds its own length, and slides along the prompt."""
        every, current = -(-length // self._block_size), start // self._block_size
        ahead = every if self._plan.whole_prompts else self._plan.blocks_ahead
        return [min(every, max(current, span) + ahead) if span else every for span in self._spans]

    def _counts_to_admit(self, length: int, prefix: CachedPrefix) -> list[int]:
        num_cached = prefix.num_tokens // self._block_size
        counts = [total - num_cached for total in self._blocks_to_reach(prefix.num_tokens, length)]
        return [*counts, 1] if self._states else counts

    def _has_room(self, counts: list[int], cached: Sequence[Sequence[int]]) -> bool:
        wanted = zip(self.pools, counts, cached, strict=True)
        return sum(pool.pages_needed(count, blocks) for pool, count, blocks in wanted) <= self.pages.num_free

    def _grow(self, table: BlockTable, totals: list[int]) -> bool:
        counts, needed = [0] * len(self.pools), 0
        for group, total in enumerate(totals):
            if (count := total - len(table.block_ids[group])) > 0:
                counts[group] = count
                needed += self.pools[group].pages_needed(count)
        if fits := needed <= self.pages.num_free:
            self._take(table, counts)
        return fits

    def _acquire(self, counts: list[int]) -> list[list[int]]:
        for group, pool in self._largest_first:
            pool.reserve(counts[group])
        blocks: list[list[int]] = [[]] * len(counts)
        for group, pool in self._largest_first:
            blocks[group] = [pool.take() for _ in range(counts[group])]
        return blocks

    def _take(self, table: BlockTable, counts: list[int]) -> None:
        for group, blocks in enumerate(self._acquire(counts)):
            if group < len(table.block_ids):
                table.block_ids[group].fromlist(blocks)
            elif blocks:
                [table.state_slot] = blocks
        table.num_slots = min(map(len, table.block_ids)) * self._block_size if table.block_ids else sys.maxsize

    def _held(self, table: BlockTable) -> Sequence[Sequence[int]]:
        if table.reserved:
            return table.reserved
        held: list[Sequence[int]] = [
            block_ids[_first_needed(span, table.slid_to) :]
            for span, block_ids in zip(self._spans, table.block_ids, strict=True)
        ]
        return [*held, [*table.states.values(), table.state_slot]] if self._states else held

    def _publish(self, table: BlockTable, num_tokens: int) -> None:
        size, token_ids = self._block_size, table.token_ids
        for index in range(table.num_published, min(num_tokens, len(token_ids)) // size):
            digest = table.hasher.hash_of_block(token_ids, index, size)
            for group, block_ids in enumerate(table.block_ids):
                self.pools[group].publish(block_ids[index], digest)
            if self.offers is not None:  # a reply may end anywhere, so any of its blocks may be in the last window
                for group, span in enumerate(self._spans):
                    if not span or (index + 1) * size >= table.num_prompt or self._is_valued(table, index, span):
                        self.offers.append((group, digest))
            table.num_published += 1

    def _offer(self, group: int, digest: bytes) -> None:
        if self.offers is not None:
            self.offers.append((group, digest))

    def _is_valued(self, table: BlockTable, index: int, span: int) -> bool:
        """Within twice its window of a reuse point, so that a prompt which parts a little earlier finds its own."""
        return any(0 < point // self._block_size - index <= 2 * span for point in table.reuse_points)

    def _reuse_points(self, table: BlockTable, prefix: CachedPrefix) -> tuple[int, ...]:
        """Where it was found, where it parts from the prompts before it, and where its own prompt ends."""
        size, seen, last = self._block_size, self._seen, table.num_prompt - 1
        hashes = table.hasher.hashes(table.token_ids, last // size, size)
        parting = next((count for count in range(len(hashes), 0, -1) if hashes[count - 1] in seen), 0) * size
        for digest in reversed(hashes):
            seen[digest] = None
            seen.move_to_end(digest)
        while len(seen) > _MAX_SEEN_BLOCKS:
            seen.popitem(last=False)
        points = {point - point % size for point in (prefix.num_tokens, parting, last - REWRITTEN_TOKENS, last)}
        return tuple(sorted(point for point in points if point >= max(1, prefix.num_tokens)))


def _first_needed(span: int, edge: int) -> int:
    """The first block that a group needs to go on from the start of block `edge`."""
    return max(0, edge - span) if span else 0
