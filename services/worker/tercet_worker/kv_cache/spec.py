"""What a layer keeps in the cache. A model states one spec for each of its layers. Sizes are of this rank's part."""

from dataclasses import dataclass, field
from typing import NamedTuple

Shards = tuple[tuple[int, int, int], ...]
"""This rank's part of an axis: the start, the stop and the total of each piece, end to end. Empty if it has all."""


@dataclass(frozen=True)
class FullAttentionSpec:
    """A key and a value for every token."""

    num_kv_heads: int
    head_size: int
    shards: Shards = field(default=(), kw_only=True)  # of the heads


@dataclass(frozen=True)
class SlidingWindowSpec(FullAttentionSpec):
    """The same, for the last `window` tokens."""

    window: int


@dataclass(frozen=True)
class LatentSpec:
    """One compressed vector for every token, and a key for the layer's indexer if it has one."""

    width: int
    index_size: int = 0


@dataclass(frozen=True)
class StateSpec:
    """float32 tensors for each sequence, however long it is: a convolution's, and perhaps a recurrence's."""

    shapes: tuple[tuple[int, ...], ...]
    shards: tuple[Shards, ...] = ((), ())  # of the convolution's channels, and of the recurrence's heads
    is_padded: bool = False  # the recurrence's shape has room to spare, which each back end fills in its own way


@dataclass(frozen=True)
class BlockEndSpec:
    """One float32 vector for each block of tokens, which belongs to the block's last."""

    size: int


KVCacheSpec = FullAttentionSpec | LatentSpec | StateSpec | BlockEndSpec
"""Specs are values: `plan_cache` makes the cache groups from them."""


BlockName = tuple[int, bytes]
"""A cache group, and the hash of a block."""


class BlockLayout(NamedTuple):
    """Of blocks outside the cache, where they are whole, whichever ranks hold their parts."""

    block_bytes: tuple[int, ...]  # by group
    description: str  # of all that they hold, in order
    is_portable: bool  # to other back ends, and to other numbers of ranks
