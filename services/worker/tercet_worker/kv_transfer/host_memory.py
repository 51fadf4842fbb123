"""The main memory that a worker's processes share. Blocks pass through it, and the memory tier keeps them there."""

import asyncio
import contextlib
import mmap
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

from tercet_worker.kv_cache.spec import BlockName

_Result = TypeVar("_Result")


class TransferFailed(Exception):
    """Its message says why."""


@dataclass(eq=False)
class Slot:
    group: int
    offset: int
    data: memoryview
    holders: int = 0


class HostMemory:
    """Each group has addresses enough for all of it. A slot takes up memory only from its first use."""

    def __init__(self, descriptor: int, block_bytes: Sequence[int], tier_bytes: int, staging_bytes: int) -> None:
        self.tier_bytes, self._staging_bytes, self._block_bytes = tier_bytes, staging_bytes, block_bytes
        self.kept: OrderedDict[BlockName, Slot] = OrderedDict()  # the tier, least recently used first
        self.kept_bytes = self.num_held = 0  # the second counts slots, the tier's among them
        self.on_change: Callable[[BlockName], None] = lambda _: None  # of `kept`
        self._strides = [size + -size % mmap.PAGESIZE for size in block_bytes]
        counts = [(tier_bytes + staging_bytes) // size + 1 for size in block_bytes]
        edges = [0, *accumulate(count * stride for count, stride in zip(counts, self._strides, strict=True))]
        os.ftruncate(descriptor, edges[-1])
        self._map = mmap.mmap(descriptor, 0)
        self._unused = list(map(iter, map(range, edges, edges[1:], self._strides)))
        self._resident, self._returned = ([list[Slot]() for _ in block_bytes] for _ in range(2))  # the free ones

    @contextlib.contextmanager
    def holding(self) -> Iterator[list[Slot]]:
        """For the slots of `take` and `find`, which it releases."""
        slots: list[Slot] = []
        try:
            yield slots
        finally:
            self._release(slots)

    def take(self, group: int, held: list[Slot]) -> Slot:
        if free := self._resident[group] or self._returned[group]:
            return self._hold(free.pop(), held)
        if (offset := next(self._unused[group], None)) is None:
            raise TransferFailed("too many blocks are on their way")
        return self._hold(Slot(group, offset, memoryview(self._map)[offset : offset + self._block_bytes[group]]), held)

    def find(self, name: BlockName, held: list[Slot]) -> Slot | None:
        return self._hold(self.kept[name], held) if self.touch(name) else None

    def touch(self, name: BlockName) -> bool:
        if is_kept := name in self.kept:
            self.kept.move_to_end(name)
        return is_kept

    def keep(self, name: BlockName, slot: Slot) -> None:
        if len(slot.data) > self.tier_bytes or self.touch(name):
            return
        self.kept[name] = self._hold(slot, [])
        self.kept_bytes += len(slot.data)
        self.on_change(name)
        while self.kept_bytes > self.tier_bytes:
            oldest, evicted = self.kept.popitem(last=False)
            self.kept_bytes -= len(evicted.data)
            self._release([evicted])
            self.on_change(oldest)

    def lend(self, slots: Sequence[Slot], work: asyncio.Future[_Result]) -> asyncio.Future[_Result]:
        """To a thread or to the engine, which goes on with them even if the wait for it is given up."""
        held: list[Slot] = []
        for slot in slots:
            self._hold(slot, held)
        work.add_done_callback(lambda _: self._release(held))
        return asyncio.shield(work)

    def _hold(self, slot: Slot, held: list[Slot]) -> Slot:
        self.num_held += not slot.holders
        slot.holders += 1
        held.append(slot)
        return slot

    def _release(self, slots: list[Slot]) -> None:
        for slot in slots:
            slot.holders -= 1
            if slot.holders:
                continue
            self.num_held -= 1
            if len(resident := self._resident[slot.group]) * len(slot.data) < self._staging_bytes // 2:
                resident.append(slot)
            else:  # the tier has come to hold more of another group
                self._map.madvise(mmap.MADV_REMOVE, slot.offset, self._strides[slot.group])
                self._returned[slot.group].append(slot)
