"""Who holds which cache block, and which blocks can be found again by their content."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def scope_hash(scope: bytes) -> bytes:
    """The start of a chain of block hashes."""
    return hashlib.blake2b(scope, digest_size=32, person=b"scope").digest()


def block_hash(parent: bytes, tokens: bytes) -> bytes:
    """Names a full block by its tokens and all that came before. Collisions would leak text, so it is cryptographic."""
    return hashlib.blake2b(parent + tokens, digest_size=32, person=b"block").digest()


class BlockPool:
    """Reference-counted blocks. A published block that nobody holds keeps its content until the space is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders = [0] * num_blocks
        self._blank = list(reversed(range(num_blocks)))  # a stack, so that memory already touched is used first
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix that is cached. They are not held until `acquire`."""
        blocks = []
        for digest in hashes:
            if (block := self._by_hash.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def acquire(self, num_new: int, cached: Sequence[int] = ()) -> list[int] | None:
        """Hold the cached blocks and some new ones; or, if there is no room for all, none."""
        if num_new + sum(block in self._evictable for block in cached) > self.num_free:
            return None
        for block in cached:
            self._evictable.pop(block, None)
        blocks = [*cached, *(self._blank.pop() if self._blank else self._evict() for _ in range(num_new))]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._by_hash[self._hash_of.pop(block)]
        return block

    def publish(self, block: int, digest: bytes) -> None:
        """Let others find a held block, whose holder must not write to it after the current step."""
        if self._by_hash.setdefault(digest, block) == block:
            self._hash_of[block] = digest

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix outlives its continuations, which are useless without it
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._hash_of:
                    self._evictable[block] = None
                else:
                    self._blank.append(block)

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._blank += self._evictable
        self._evictable.clear()
        self._by_hash.clear()
        self._hash_of.clear()
