"""The names of cache blocks. Workers find blocks by them, and gateways find workers."""

import hashlib
from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import TypeVar

_Hash = TypeVar("_Hash")


def scope_hash(scope: bytes) -> bytes:
    """The start of a chain of block hashes."""
    return hashlib.blake2b(scope, digest_size=32, person=b"scope").digest()


def block_hash(parent: bytes, tokens: bytes) -> bytes:
    """Names a full block by its tokens and all that came before. Collisions would leak text, so it is cryptographic."""
    return hashlib.blake2b(parent + tokens, digest_size=32, person=b"block").digest()


def tile_digest(pixels: bytes) -> bytes:
    return hashlib.sha256(pixels).digest()


def locate_row(token_id: int, rows_per_tile: int) -> tuple[int, int]:
    """The tile's number and the row in it that a negative id stands for."""
    return divmod(-1 - token_id, rows_per_tile)


def short_hash(digest: bytes) -> int:
    """Enough to route by, where a collision costs only a cache miss."""
    return int.from_bytes(digest[:8], "little")


def group_hash(digest: bytes, group: int) -> bytes:
    """Names a block in one cache group. Its `short_hash` is the block's own, XOR the group's number."""
    return bytes([digest[0] ^ group]) + digest[1:]


def reusable_blocks(hashes: Sequence[_Hash], spans: Sequence[int], has: Sequence[Callable[[_Hash], bool]]) -> int:
    """The most leading blocks that need not be computed.

    To go on from a block's edge, each cache group must have the `span` blocks before it, or all of them if that is 0.
    """
    count, groups = len(hashes), list(zip(spans, has, strict=True))
    for span, has_block in groups:
        if not span:
            count = len(list(takewhile(has_block, hashes[:count])))
    while True:
        needed = ((index, has_block) for span, has_block in groups for index in range(max(0, count - span), count))
        if (missing := next((index for index, has_block in needed if not has_block(hashes[index])), None)) is None:
            return count
        count = missing


class BlockHasher:
    """The hashes of one sequence's blocks. Negative ids only number rows, so their content enters another way."""

    __slots__ = ("_hashes", "_rows_per_tile", "_tiles")

    def __init__(
        self,
        scope: bytes,
        adapter: str = "",
        embeds_digest: bytes = b"",
        tile_digests: Mapping[int, bytes] | None = None,
        rows_per_tile: int = 0,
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
        self._hashes, self._tiles, self._rows_per_tile = [start], tile_digests, rows_per_tile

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
        """A row of an image goes by its tile's pixels, not by the number that this request has given the tile."""
        if not self._tiles:
            return tokens.tobytes()
        digests = []
        for place, token_id in enumerate(tokens):
            if token_id < 0:
                number, row = locate_row(token_id, self._rows_per_tile)
                tokens[place] = -1 - row
                digests.append(self._tiles[number])
        return b"".join([tokens.tobytes(), *digests])
