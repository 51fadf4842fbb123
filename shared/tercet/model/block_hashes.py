"""The names of cache blocks. Workers find blocks by them, and gateways find workers."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, TypeVar

from tercet.model.media_items import MediaRows

_Hash = TypeVar("_Hash")


def scope_hash(scope: bytes) -> bytes:
    """The start of a chain of block hashes."""
    return hashlib.blake2b(scope, digest_size=32, person=b"scope").digest()


def block_hash(parent: bytes, tokens: bytes) -> bytes:
    """Names a full block by its tokens and all that came before. Collisions would leak text, so it is cryptographic."""
    return hashlib.blake2b(parent + tokens, digest_size=32, person=b"block").digest()


def short_hash(digest: bytes) -> int:
    """Enough to route by, where a collision costs only a cache miss."""
    return int.from_bytes(digest[:8], "little")


def group_hash(digest: bytes, group: int) -> bytes:
    """Names a block in one cache group. Its `short_hash` is the block's own, XOR the group's number."""
    return bytes([digest[0] ^ group]) + digest[1:]


def reusable_blocks(
    hashes: Sequence[_Hash], spans: Sequence[int], has: Sequence[Callable[[_Hash], bool]], *, has_gaps: bool = True
) -> int:
    """The most leading blocks that need not be computed.

    To go on from a block's edge, each cache group must have the `span` blocks before it, or all of them if that is 0.
    A prefix outlives its continuations, so an estimate can take such a group to have no gaps, and look at far fewer.
    """
    count, groups = len(hashes), list(zip(spans, has, strict=True))
    for span, has_block in groups:
        if not span and has_gaps:
            count = len(list(takewhile(has_block, hashes[:count])))
        elif not span:
            count = bisect_left(hashes, True, hi=count, key=lambda one: not has_block(one))
    while True:
        needed = ((index, has_block) for span, has_block in groups for index in range(max(0, count - span), count))
        if (missing := next((index for index, has_block in needed if not has_block(hashes[index])), None)) is None:
            return count
        count = missing


class BlockHasher:
    """The hashes of one sequence's blocks. Negative ids only number rows, so their content enters another way."""

    __slots__ = ("_hashes", "_media")

    def __init__(
        self,
        scope: bytes,
        adapter: str = "",
        embeds_digest: bytes = b"",
        media: MediaRows[Any] | None = None,
        *,
        short_rotary: bool = False,
    ) -> None:
        start = scope_hash(scope)
        if short_rotary:  # the same tokens have other keys under the long factors
            start = block_hash(start, b"short rotary factors")
        if embeds_digest:
            start = block_hash(start, embeds_digest)
        if adapter:
            start = block_hash(start, adapter.encode() + b" adapter")
        self._hashes, self._media = [start], media

    def hash_of_block(self, token_ids: "array[int]", index: int, block_size: int) -> bytes:
        while (known := len(self._hashes) - 1) <= index:
            tokens = token_ids[known * block_size : (known + 1) * block_size]
            self._hashes.append(block_hash(self._hashes[-1], self._content(tokens)))
        return self._hashes[index + 1]

    def hashes(self, token_ids: "array[int]", count: int, block_size: int) -> list[bytes]:
        """Of the first `count` blocks."""
        self.hash_of_block(token_ids, count - 1, block_size)
        return self._hashes[1 : count + 1]

    def _content(self, tokens: "array[int]") -> bytes:
        """A row goes by its item's digest, not by the number that this request has given it."""
        if not self._media or min(tokens) >= 0:
            return tokens.tobytes()
        digests = []
        for place, token_id in enumerate(tokens):
            if token_id < 0:
                item, row = self._media.locate(token_id)
                tokens[place] = -1 - row
                digests.append(item.digest)
        return b"".join([tokens.tobytes(), *digests])
