"""What a layer keeps in the cache. A model states one spec for each of its layers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FullAttentionSpec:
    """A key and a value for every token."""

    num_kv_heads: int  # on this rank
    head_size: int

    def values_per_block(self, block_size: int) -> int:
        return 2 * self.num_kv_heads * self.head_size * block_size


KVCacheSpec = FullAttentionSpec
"""Any kind of spec. Specs are values: layers whose specs are equal form a cache group."""
