"""Who holds which cache block, and which blocks can be found again by their content."""

from collections import OrderedDict
from collections.abc import Sequence


class PagePool:
    """The memory that all groups share. A page is empty, or in use by one group, or idle with some of its blocks."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.empty: list[int] = []  # used before any page that has never been touched
        self.idle: OrderedDict[int, BlockPool] = OrderedDict()  # least recently used first, with its group's pool
        self._num_touched = 0

    @property
    def num_free(self) -> int:
        return self.num_pages - self._num_touched + len(self.empty) + len(self.idle)

    def take(self) -> int:
        if self.empty:
            return self.empty.pop()
        if self._num_touched < self.num_pages:
            self._num_touched += 1
            return self._num_touched - 1
        page, owner = self.idle.popitem(last=False)
        owner.evict(page)
        return page


class BlockPool:
    """One group's reference-counted blocks, each a whole page. One that is published and that nobody holds keeps its
    content until the space is needed.

    To acquire blocks of several groups, check `pages_needed`, then call `hold` on all, then `reserve`, then `take`,
    first on those whose blocks are whole pages.
    """

    blocks_per_page = 1

    def __init__(self, pages: PagePool) -> None:
        self.by_hash: dict[bytes, int] = {}
        self._pages = pages
        self._ref_counts: dict[int, int] = {}  # of the blocks that are held
        self._hash_of: dict[int, bytes] = {}
        self._events: dict[bytes, bool] = {}  # True if added. It is bounded even if nobody takes it

    @property
    def num_held(self) -> int:
        return len(self._ref_counts)

    def pages_needed(self, num_new: int, cached: Sequence[int] = ()) -> int:
        """Of those that are free. A cached block takes room only if nobody holds it yet."""
        return num_new + len(cached) - sum(map(self._ref_counts.__contains__, cached)) if cached else num_new

    def hold(self, cached: Sequence[int]) -> None:
        for block in cached:
            if not (count := self._ref_counts.get(block, 0)):
                self._revive(block)
            self._ref_counts[block] = count + 1

    def reserve(self, num_new: int) -> None:
        """Claim the pages that `take` cannot do without, before another group takes some that it only prefers."""

    def take(self) -> int:
        """Hold a new block."""
        self._ref_counts[block := self._pages.take()] = 1
        return block

    def release(self, blocks: Sequence[int], *, evict_first: bool = False) -> None:
        counts = self._ref_counts
        for block in reversed(blocks):  # a prefix outlives its continuations, which are useless without it
            if (count := counts.pop(block)) > 1:
                counts[block] = count - 1
            else:
                self._retire(block, evict_first)

    def publish(self, block: int, digest: bytes) -> bool:
        """Let others find a held block, whose holder must not write to it after the current step. True if the hash is
        new. An older copy that nobody holds gives way, since it would be evicted before the blocks that follow."""
        if not (is_new := digest not in self.by_hash):
            self.discard(digest)
        if digest not in self.by_hash:
            self.by_hash[digest], self._hash_of[block] = block, digest
            self._record_event(digest, added=True)
        return is_new

    def discard(self, digest: bytes) -> None:
        """Empty the block of that hash, unless somebody holds it."""
        if (block := self.by_hash.get(digest)) is not None and block not in self._ref_counts:
            self._empty_out([block])

    def evict(self, page: int) -> None:
        self._unpublish(page)

    def reset_prefix_cache(self) -> None:
        self._empty_out(list(self._hash_of))

    def take_events(self) -> dict[bytes, bool]:
        """The hashes that have been added (True) and removed since the last call."""
        events, self._events = self._events, {}
        return events

    def _empty_out(self, published: list[int]) -> None:
        self.hold(published)
        for block in published:
            self._unpublish(block)
        self.release(published)

    def _revive(self, block: int) -> None:
        del self._pages.idle[block]

    def _retire(self, block: int, evict_first: bool) -> None:
        if block in self._hash_of:
            self._pages.idle[block] = self
            if evict_first:
                self._pages.idle.move_to_end(block, last=False)
        else:
            self._pages.empty.append(block)

    def _unpublish(self, block: int) -> None:
        if (digest := self._hash_of.pop(block, None)) is not None:
            del self.by_hash[digest]
            self._record_event(digest, added=False)

    def _record_event(self, digest: bytes, *, added: bool) -> None:
        if self._events.pop(digest, None) is None:  # else the two cancel
            self._events[digest] = added


class SplitBlockPool(BlockPool):
    """Its blocks are smaller than a page. One held block keeps its whole page from the other groups."""

    def __init__(self, pages: PagePool, blocks_per_page: int) -> None:
        super().__init__(pages)
        self.blocks_per_page = blocks_per_page
        self._num_held: dict[int, int] = {}  # by page, of the pages in use
        # The other blocks of those pages.
        self._empty: dict[int, None] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._valued: set[int] = set()  # pages with some block that is not to be evicted first

    def pages_needed(self, num_new: int, cached: Sequence[int] = ()) -> int:
        size, revived = self.blocks_per_page, [block for block in cached if block not in self._ref_counts]
        num_idle = len({block // size for block in revived} - self._num_held.keys()) if revived else 0
        num_spare = (len(self._num_held) + num_idle) * size - self.num_held - len(revived)
        return num_idle + max(0, -(-(num_new - num_spare) // size))

    def reserve(self, num_new: int) -> None:
        for _ in range(self.pages_needed(num_new)):
            self._open(self._pages.take())

    def take(self) -> int:
        """A free page spares the cached blocks in the pages that are in use, but is lost to the other groups. So it is
        taken only while the free pages have the more room."""
        if not self._empty and self._pages.num_free * self.blocks_per_page > len(self._evictable):
            self._open(self._pages.take())
        block, _ = self._empty.popitem() if self._empty else self._evictable.popitem(last=False)
        self._unpublish(block)
        self._ref_counts[block] = 1
        self._num_held[block // self.blocks_per_page] += 1
        return block

    def evict(self, page: int) -> None:
        self._valued.discard(page)
        for block in self._blocks_of(page):
            self._unpublish(block)

    def _revive(self, block: int) -> None:
        if (page := block // self.blocks_per_page) not in self._num_held:
            del self._pages.idle[page]
            self._open(page)
        del self._evictable[block]
        self._num_held[page] += 1

    def _retire(self, block: int, evict_first: bool) -> None:
        page = block // self.blocks_per_page
        if block not in self._hash_of:
            self._empty[block] = None
        else:
            self._evictable[block] = None
            if evict_first:
                self._evictable.move_to_end(block, last=False)
            else:
                self._valued.add(page)
        self._num_held[page] -= 1
        if not self._num_held[page]:
            self._close(page)

    def _open(self, page: int) -> None:
        self._num_held[page] = 0
        for block in reversed(self._blocks_of(page)):
            (self._evictable if block in self._hash_of else self._empty)[block] = None

    def _close(self, page: int) -> None:
        del self._num_held[page]
        for block in (blocks := self._blocks_of(page)):
            del (self._evictable if block in self._hash_of else self._empty)[block]
        if self._hash_of.keys().isdisjoint(blocks):
            self._valued.discard(page)
            self._pages.empty.append(page)
        else:
            self._pages.idle[page] = self
            self._pages.idle.move_to_end(page, last=page in self._valued)

    def _blocks_of(self, page: int) -> range:
        return range(page * self.blocks_per_page, (page + 1) * self.blocks_per_page)
