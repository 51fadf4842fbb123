"""The tiers below the cache: main memory, and then the folder.

A block is copied to them soon after it is computed, rather than when it is evicted. So no step waits for a copy before
it reuses a block, and a worker that is killed loses only its last moments.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import islice, takewhile

from tercet.model.block_hashes import reusable_blocks, short_hash
from tercet_worker.executor.engine_client import EngineClient
from tercet_worker.kv_cache.spec import BlockName
from tercet_worker.kv_transfer.block_format import BlockFormat
from tercet_worker.kv_transfer.folder import BlockFolder
from tercet_worker.kv_transfer.folder_tier import FolderTier
from tercet_worker.kv_transfer.host_memory import HostMemory, Slot, TransferFailed
from tercet_worker.kv_transfer.window import side_by_side

_MAX_OFFERS, _OFFERS_AT_ONCE = 1 << 16, 512


def short_name(name: BlockName) -> int:
    """As in `CacheChange`."""
    return short_hash(name[1]) ^ name[0]


class Tiers:
    def __init__(
        self,
        engine: EngineClient,
        block_format: BlockFormat,
        memory: HostMemory,
        folder: BlockFolder | None,
        cached: Container[int],
    ) -> None:
        """`cached` has the `short_name`s of what the cache holds."""
        self.format, self.memory = block_format, memory
        self.stored, self.errors = Counter[str](), Counter[str]()  # blocks by tier, and failures by source
        self._engine, self._cached = engine, cached
        self._folder = FolderTier(folder, memory, self.errors) if folder else None
        self._offers: dict[BlockName, None] = {}
        self._has_offers, self.is_flushed = asyncio.Event(), asyncio.Event()
        self._distrusted: set[BlockName] = set()
        self._changed: set[BlockName] = set()
        memory.on_change = self._changed.add
        if self._folder:
            self._folder.on_change = self._changed.add

    @property
    def exist(self) -> bool:
        return bool(self._folder or self.memory.tier_bytes)

    def listing(self) -> list[int]:
        return list(map(short_name, {*self.memory.kept, *(self._folder.known if self._folder else ())}))

    def take_changes(self) -> tuple[list[int], list[int]]:
        """What has been added to `listing` since the last call, and what has been removed."""
        added, removed, known = list[int](), list[int](), self._folder.known if self._folder else ()
        while self._changed:
            name = self._changed.pop()
            (added if name in self.memory.kept or name in known else removed).append(short_name(name))
        return added, removed

    async def look_up(self, hashes: list[bytes]) -> int:
        """How many leading blocks need not be computed. Those that they rest on count as used."""
        spans, kept = self.format.spans, self.memory.kept

        def search(in_folder: Callable[[BlockName], bool]) -> int:
            def has(group: int) -> Callable[[bytes], bool]:
                return lambda one: short_name(name := (group, one)) in self._cached or name in kept or in_folder(name)

            return reusable_blocks(hashes, spans, list(map(has, range(len(spans)))), has_gaps=False)

        count = search(lambda _: False)
        if self._folder and count < len(hashes):
            count = await self._folder.look_up(search) or count
        # From the end, so that a prefix outlives its continuations, which are useless without it.
        last_first = list(enumerate(reversed(hashes[:count])))
        names = [(group, one) for group, span in enumerate(spans) for at, one in last_first if not span or at < span]
        for name in names:
            self.memory.touch(name)
        self.offer(names)
        return count

    async def gather(self, names: list[BlockName], held: list[Slot]) -> list[tuple[Slot, str]]:
        """One batch, up to the first block that no tier has. Each comes with the tier's name."""
        found = {name: (slot, "memory") for name in names if (slot := self.memory.find(name, held))}
        if self._folder and (rest := [name for name in names if name not in found]):
            slots = [self.memory.take(group, held) for group, _ in rest]
            for name, slot in zip(rest, slots[: await self._folder.read(rest, slots)], strict=False):
                found[name] = slot, "folder"
                self.memory.keep(name, slot)
        return [found[name] for name in takewhile(found.__contains__, names)]

    async def export(self, names: Sequence[BlockName], held: list[Slot]) -> dict[BlockName, Slot]:
        """Those of one batch that the memory tier or the cache has."""
        found = {name: slot for name in names if (slot := self.memory.find(name, held))}
        if wanted := {name: self.memory.take(name[0], held) for name in names if name not in found}:
            copying = self._engine.copy_blocks([(name, slot.offset) for name, slot in wanted.items()])
            copied = await self.memory.lend([*wanted.values()], copying)
            found |= {name: slot for (name, slot), is_copied in zip(wanted.items(), copied, strict=True) if is_copied}
        return found

    def offer(self, names: Iterable[BlockName]) -> None:
        """What comes faster than the tiers can take it is left out."""
        if self.exist and len(self._offers) < _MAX_OFFERS and (new := dict.fromkeys(names)):
            self._offers |= new
            self._has_offers.set()
            self.is_flushed.clear()

    def distrust(self, names: Iterable[BlockName]) -> None:
        """They follow one that could not be loaded. Their files are written anew, as they may be damaged too."""
        if self._folder:
            self._distrusted = {*names, *(self._distrusted if len(self._distrusted) < _MAX_OFFERS else ())}

    async def run(self) -> None:
        while True:
            if not self._offers:
                self.is_flushed.set()
                self._has_offers.clear()
                await self._has_offers.wait()
            names = list(islice(self._offers, _OFFERS_AT_ONCE))
            for name in names:
                del self._offers[name]
            with contextlib.suppress(TransferFailed):
                await self._store(names)

    async def _store(self, names: list[BlockName]) -> None:
        folder, memory = self._folder if self._folder and self._folder.takes_writes else None, self.memory
        unwritten = {*await folder.touch(names), *self._distrusted.intersection(names)} if folder else set()
        self._distrusted -= unwritten
        wanted = [name for name in names if name in unwritten or (memory.tier_bytes and name not in memory.kept)]
        wanted = [name for name in wanted if name in memory.kept or short_name(name) in self._cached]
        batches = iter(self.format.batches(wanted))

        async def work() -> None:
            for batch in batches:
                with memory.holding() as held:
                    found = await self.export(batch, held)
                    for name, slot in found.items():
                        self.stored["memory"] += bool(memory.tier_bytes) and name not in memory.kept
                        memory.keep(name, slot)
                    if folder and folder.takes_writes:
                        count = await folder.write([one for one in found.items() if one[0] in unwritten])
                        self.stored["folder"] += count

        await side_by_side(self.format.batches_at_once, work)
