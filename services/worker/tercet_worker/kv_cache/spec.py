"""What a layer keeps in the cache. A model states one spec for each of its layers. Sizes are of this rank's part."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FullAttentionSpec:
    """A key and a value for every token."""

    num_kv_heads: int
    head_size: int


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
    """Some float32 tensors for each sequence, however long it is."""

    shapes: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class BlockEndSpec:
    """One float32 vector for each block of tokens, which belongs to the block's last."""

    size: int


KVCacheSpec = FullAttentionSpec | LatentSpec | StateSpec | BlockEndSpec
"""Specs are values: `plan_cache` makes the cache groups from them."""
