"""Who holds which cache block, and which blocks can be found again by their content."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """Reference-counted blocks. A published block that nobody holds keeps its content until the space is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))  # a stack, so that memory already touched is used first
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._events: dict[bytes, bool] = {}  # True if added. It is bounded even if nobody takes it

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix that is cached. They are not held until `acquire`."""
        blocks = []
        for digest in hashes:
            if (block := self._by_hash.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def has_room(self, num_new: int, cached: Sequence[int] = ()) -> bool:
        """A cached block takes room only if nobody holds it yet."""
        return num_new + sum(block in self._evictable for block in cached) <= self.num_free

    def acquire(self, num_new: int, cached: Sequence[int] = ()) -> list[int] | None:
        """Hold the cached blocks and some new ones; or, if there is no room for all, none."""
        if not self.has_room(num_new, cached):
            return None
        for block in cached:
            self._evictable.pop(block, None)
        blocks = [*cached, *(self._empty.pop() if self._empty else self._evict() for _ in range(num_new))]
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._by_hash[digest := self._hash_of.pop(block)]
        self._record_event(digest, added=False)
        return block

    def _record_event(self, digest: bytes, *, added: bool) -> None:
        if self._events.pop(digest, None) is None:  # else the two cancel
            self._events[digest] = added

    def take_events(self) -> tuple[list[bytes], list[bytes]]:
        """The hashes that have been added and removed since the last call."""
        events, self._events = self._events.items(), {}
        return [digest for digest, added in events if added], [digest for digest, added in events if not added]

    def publish(self, block: int, digest: bytes) -> None:
        """Let others find a held block, whose holder must not write to it after the current step."""
        if digest not in self._by_hash:
            self._by_hash[digest], self._hash_of[block] = block, digest
            self._record_event(digest, added=True)

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix outlives its continuations, which are useless without it
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                if block in self._hash_of:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)

    def reset_prefix_cache(self) -> None:
        self._empty += self._evictable
        self._evictable.clear()
        for digest in self._by_hash:
            self._record_event(digest, added=False)
        self._by_hash.clear()
        self._hash_of.clear()
