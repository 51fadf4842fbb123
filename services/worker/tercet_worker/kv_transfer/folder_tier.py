"""The folder as the event loop uses it. A disk that fails or hangs is passed over, and tried again later."""

import asyncio
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tercet_worker.kv_cache.spec import BlockName
from tercet_worker.kv_transfer.folder import BlockFolder
from tercet_worker.kv_transfer.host_memory import HostMemory, Slot

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_LOOKUP_S, _READ_S, _RETRY_S, _WARNING_S = 1, 10, 5, 600
_MAX_KNOWN = 1 << 16


class FolderTier:
    def __init__(self, folder: BlockFolder, memory: HostMemory, errors: Counter[str]) -> None:
        self.known: OrderedDict[BlockName, None] = OrderedDict()
        """The blocks that this worker has lately met there. It is for routing; others may have added or removed any."""
        self.on_change: Callable[[BlockName], None] = lambda _: None
        self._folder, self._memory, self._errors = folder, memory, errors
        self._readers, self._writer = ThreadPoolExecutor(4), ThreadPoolExecutor(1)
        self._overdue: set[asyncio.Future[Any]] = set()
        self._write_after, self._warned = 0.0, dict[str, float]()

    @property
    def takes_writes(self) -> bool:
        return not self._overdue and time.monotonic() >= self._write_after

    async def look_up(self, search: Callable[[Callable[[BlockName], bool]], _Result]) -> _Result | None:
        """Runs `search` in a thread, with a test for whether the folder has a block."""
        deadline = time.monotonic() + _LOOKUP_S / 2  # a slow disk gives a shorter prefix

        def has(name: BlockName) -> bool:
            return time.monotonic() < deadline and self._folder.has(name)

        return await self._read_in_thread(lambda: search(has), (), _LOOKUP_S)

    async def read(self, names: Sequence[BlockName], slots: Sequence[Slot]) -> int:
        """How many it has read, up to the first that it could not."""
        done: list[BlockName] = []

        def read() -> None:
            for name, slot in zip(names, slots, strict=True):
                if not self._folder.read(name, slot.data):
                    return
                done.append(name)

        await self._read_in_thread(read, slots, _READ_S)
        count = len(done)
        for index, name in enumerate(names):
            self._note(name, is_there=index < count)
        return count

    async def touch(self, names: list[BlockName]) -> list[BlockName]:
        """Returns those that it lacks."""
        found = await asyncio.wrap_future(self._writer.submit(lambda: list(map(self._folder.touch, names))))
        for name, is_there in zip(names, found, strict=True):
            self._note(name, is_there=is_there)
        return [name for name, is_there in zip(names, found, strict=True) if not is_there]

    async def write(self, blocks: Sequence[tuple[BlockName, Slot]]) -> int:
        """How many it has written."""
        done: list[BlockName] = []

        def write() -> None:
            for name, slot in blocks:
                self._folder.write(name, slot.data)
                done.append(name)

        try:
            await self._memory.lend([slot for _, slot in blocks], asyncio.wrap_future(self._writer.submit(write)))
        except OSError as error:
            self._write_after = time.monotonic() + _RETRY_S
            self._report("write to", error.strerror)
        for name in done:
            self._note(name, is_there=True)
        return len(done)

    async def _read_in_thread(
        self, read: Callable[[], _Result], slots: Sequence[Slot], timeout_s: float
    ) -> _Result | None:
        if self._overdue:
            return None
        work = asyncio.wrap_future(self._readers.submit(read))
        try:
            async with asyncio.timeout(timeout_s):
                return await self._memory.lend(slots, work)
        except OSError as error:  # a timeout is one too
            if not work.done():
                self._overdue.add(work)
                work.add_done_callback(self._overdue.discard)
            self._report("read from", error.strerror or f"no answer in {timeout_s} s")
            return None

    def _note(self, name: BlockName, *, is_there: bool) -> None:
        was_known = self.known.pop(name, False) is None
        if is_there:
            self.known[name] = None
        if was_known != is_there:
            self.on_change(name)
        if len(self.known) > _MAX_KNOWN:
            self.on_change(self.known.popitem(last=False)[0])

    def _report(self, action: str, reason: str | None) -> None:
        self._errors["folder"] += 1
        if time.monotonic() >= self._warned.get(action, 0):
            self._warned[action] = time.monotonic() + _WARNING_S
            _log.warning("Cannot %s --kv-cache-dir %s (%s); its blocks are computed", action, self._folder.root, reason)
