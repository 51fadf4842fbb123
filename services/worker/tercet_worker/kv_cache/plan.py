"""How layers share the cache's memory. It is arithmetic on specs, so it needs neither weights nor a device.

Layers that keep the same positions form a group, and a sequence has a block table for each group. All groups draw on
one pool of equal pages. A page belongs to one group at a time, which splits it into blocks of its own size.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tercet_worker.kv_cache.spec import BlockEndSpec, KVCacheSpec, LatentSpec, SlidingWindowSpec, StateSpec

_ALIGNMENT = 128  # bytes
_ACCEPTED_WASTE, _MAX_LARGEST_PER_PAGE = 1.05, 4


class CacheGroup(NamedTuple):
    span: int = 0  # to go on from a block's edge, a sequence needs this many of the blocks before it. 0 is all
    holds_states: bool = False  # then a block is one state of each layer
    blocks_per_page: int = 1


@dataclass(frozen=True)
class CachePlan:
    block_size: int
    groups: tuple[CacheGroup, ...] = (CacheGroup(),)  # any that keeps every token comes first, and any of states last
    whole_prompts: bool = False  # a prompt is one chunk, so a window saves nothing until it has been read
    max_whole_rows: int = 0  # of a media item that is one chunk, for which a window must have room too

    @property
    def spans(self) -> list[int]:
        return [group.span for group in self.groups]

    @property
    def has_states(self) -> bool:
        return self.groups[-1].holds_states

    @property
    def blocks_ahead(self) -> int:
        """That a window holds, from the one that it is filling on."""
        return 1 + -(-self.max_whole_rows // self.block_size)

    def group_of(self, spec: KVCacheSpec) -> int:
        own = _own_group(spec, self.block_size)
        return next((index for index, group in enumerate(self.groups) if group[:2] == own[:2]), 0)

    def block_bytes(self, specs: Sequence[KVCacheSpec], itemsize: int) -> list[int]:
        """Of each group, for the layers of one stage."""
        sizes = [0] * len(self.groups)
        for spec in specs:
            sizes[self.group_of(spec)] += sum(tensor_bytes(spec, self.block_size, itemsize))
        if len(sizes) == 1:
            return sizes
        # Blocks that lay a large power of two apart would compete for the same sets of a processor's cache.
        return [size + _aligned(min(size // 64, 4096) + 1) if size >= 32768 else size for size in sizes]

    def page_bytes(self, specs: Sequence[KVCacheSpec], itemsize: int) -> int:
        """On the stage that has these layers. `itemsize` is that of a key's values."""
        return _page_bytes(self.block_bytes(specs, itemsize), [group.blocks_per_page for group in self.groups])

    def pages_holding(self, num_blocks: int, num_states: int) -> int:
        """That many blocks in each group of tokens, and that many states."""
        return sum(-(-(num_states if states else num_blocks) // per_page) for _, states, per_page in self.groups)

    def pages_for(self, length: int) -> int:
        """The fewest with which one sequence can grow to `length`. It starts a step from a snapshot of its state."""
        counts = self._blocks_held(length, 2, length if self.whole_prompts else self.blocks_ahead)
        return sum(-(-count // group.blocks_per_page) for count, group in zip(counts, self.groups, strict=True))

    def longest(self, num_pages: int, context_len: int) -> int:
        """The length that one sequence can reach, up to `context_len`."""
        return bisect_right(range(1, context_len + 1), num_pages, key=self.pages_for)

    def num_tokens(self, num_pages: int, context_len: int) -> int:
        """What the pool holds when every sequence is as long as the context."""
        scale, counts = math.lcm(*(group.blocks_per_page for group in self.groups)), self._blocks_held(context_len, 1)
        shares = sum(count * scale // group.blocks_per_page for count, group in zip(counts, self.groups, strict=True))
        return num_pages * scale * -(-context_len // self.block_size) // shares * self.block_size

    def _blocks_held(self, length: int, num_states: int, ahead: int = 1) -> list[int]:
        every = -(-length // self.block_size)
        return [
            num_states if holds_states else min(every, span + ahead) if span else every
            for span, holds_states, _ in self.groups
        ]


def plan_cache(
    stage_specs: Sequence[Sequence[KVCacheSpec]],
    block_size: int,
    itemsize: int,
    context_len: int,
    *,
    whole_prompts: bool = False,
) -> CachePlan:
    """One plan for all the stages of a pipeline, so that a block id means the same on each."""
    own = {_own_group(spec, block_size) for specs in stage_specs for spec in specs}
    # A window that no sequence outgrows frees nothing.
    groups = {one if one.holds_states or (one.span + 1) * block_size < context_len else CacheGroup() for one in own}
    ordered = sorted(groups or [CacheGroup()], key=lambda group: (group.holds_states, group.span))
    plan = CachePlan(block_size, tuple(ordered), whole_prompts)
    by_group = zip(*(plan.block_bytes(specs, itemsize) for specs in stage_specs), strict=True)
    counts = _blocks_per_page([max(_ALIGNMENT, *sizes) for sizes in by_group])
    return replace(plan, groups=tuple(one._replace(blocks_per_page=n) for one, n in zip(ordered, counts, strict=True)))


def tensor_bytes(spec: KVCacheSpec, block_size: int, itemsize: int) -> list[int]:
    """What each of a layer's tensors takes of a block. Keys and values count as one."""
    if isinstance(spec, StateSpec):
        return [_aligned(4 * math.prod(shape)) for shape in spec.shapes]
    if isinstance(spec, BlockEndSpec):
        return [_aligned(4 * spec.size)]
    if isinstance(spec, LatentSpec):
        return [_aligned(block_size * width * itemsize) for width in (spec.width, spec.index_size) if width]
    return [_aligned(2 * spec.num_kv_heads * spec.head_size * block_size * itemsize)]


def _own_group(spec: KVCacheSpec, block_size: int) -> CacheGroup:
    if isinstance(spec, SlidingWindowSpec):
        return CacheGroup(max(1, -(-(spec.window - 1) // block_size)))
    return CacheGroup(1, holds_states=True) if isinstance(spec, StateSpec) else CacheGroup()


def _blocks_per_page(sizes: list[int]) -> list[int]:
    """For the smallest page that every group nearly fills."""

    def waste(counts: list[int]) -> float:
        least_used = min(count * size for count, size in zip(counts, sizes, strict=True))
        return max(_ACCEPTED_WASTE, _page_bytes(sizes, counts) / least_used)

    pages = {-(-n * max(sizes) // size) * size for size in sizes for n in range(1, _MAX_LARGEST_PER_PAGE + 1)}
    return min(([page // size for size in sizes] for page in sorted(pages)), key=waste)


def _page_bytes(sizes: list[int], counts: list[int]) -> int:
    """Every count divides it, so that a group's blocks lie evenly apart from page to page."""
    needed = max(count * size for count, size in zip(counts, sizes, strict=True))
    return _aligned(max(1, needed), _ALIGNMENT * math.lcm(*counts))


def _aligned(size: int, unit: int = _ALIGNMENT) -> int:
    return size + -size % unit
