"""The folder as the event loop uses it. A disk that fails or hangs is passed over, and tried again later."""

import asyncio
import errno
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
_LOOKUP_S, _BATCH_S, _RETRY_S, _WARNING_S = 2, 10, 5, 600
_MAX_KNOWN = 1 << 16


class _Access:
    """Reading or writing. It pauses while a call is overdue, and for a while after a failure."""

    def __init__(self, action: str, num_threads: int) -> None:
        self.action, self.threads = action, ThreadPoolExecutor(num_threads)
        self.overdue: set[asyncio.Future[Any]] = set()
        self.paused_until = self.quiet_until = 0.0

    @property
    def is_open(self) -> bool:
        return not self.overdue and time.monotonic() >= self.paused_until


class FolderTier:
    def __init__(self, folder: BlockFolder, memory: HostMemory, errors: Counter[str]) -> None:
        self.known: OrderedDict[BlockName, None] = OrderedDict()
        """The blocks that this worker has lately met there. It is for routing; others may have added or removed any."""
        self.on_change: Callable[[BlockName], None] = lambda _: None
        self._folder, self._memory, self._errors = folder, memory, errors
        self._reading, self._writing = _Access("read from", 4), _Access("write to", 1)

    @property
    def takes_writes(self) -> bool:
        return self._writing.is_open

    async def look_up(self, search: Callable[[Callable[[BlockName], bool]], _Result]) -> _Result | None:
        """Runs `search` in a thread, with a test for whether the folder has a block."""
        return await self._call(self._reading, lambda: search(self._folder.has), (), _LOOKUP_S)

    async def read(self, names: Sequence[BlockName], slots: Sequence[Slot]) -> int:
        """How many it has read, up to the first that it could not."""
        done: list[BlockName] = []

        def read() -> None:
            for name, slot in zip(names, slots, strict=True):
                if not self._folder.read(name, slot.data):
                    return
                done.append(name)

        await self._call(self._reading, read, slots, _BATCH_S)
        count = len(done)
        for index, name in enumerate(names):
            self._note(name, is_there=index < count)
        return count

    async def touch(self, names: list[BlockName]) -> list[BlockName]:
        """Returns those that it lacks."""
        found = await self._call(self._writing, lambda: list(map(self._folder.touch, names)), (), _BATCH_S) or []
        for name, is_there in zip(names, found, strict=False):
            self._note(name, is_there=is_there)
        return [name for name, is_there in zip(names, found, strict=False) if not is_there]

    async def write(self, blocks: Sequence[tuple[BlockName, Slot]]) -> int:
        """How many it has written."""
        done: list[BlockName] = []

        def write() -> None:
            for name, slot in blocks:
                self._folder.write(name, slot.data)
                done.append(name)

        await self._call(self._writing, write, [slot for _, slot in blocks], _BATCH_S)
        for name in (written := done[:]):
            self._note(name, is_there=True)
        return len(written)

    async def _call(
        self, access: _Access, function: Callable[[], _Result], slots: Sequence[Slot], timeout_s: float
    ) -> _Result | None:
        if not access.is_open:
            return None
        work = asyncio.wrap_future(access.threads.submit(function))
        try:
            async with asyncio.timeout(timeout_s):
                return await self._memory.lend(slots, work)
        except OSError as error:  # a timeout is one too
            if not work.done():
                access.overdue.add(work)
                work.add_done_callback(access.overdue.discard)
            if error.errno != errno.EBADMSG:  # that file is gone, and the others may be sound
                access.paused_until = time.monotonic() + _RETRY_S
            self._report(access, error.strerror or f"no answer in {timeout_s} s")
            return None

    def _note(self, name: BlockName, *, is_there: bool) -> None:
        was_known = self.known.pop(name, False) is None
        if is_there:
            self.known[name] = None
        if was_known != is_there:
            self.on_change(name)
        if len(self.known) > _MAX_KNOWN:
            self.on_change(self.known.popitem(last=False)[0])

    def _report(self, access: _Access, reason: str) -> None:
        self._errors["folder"] += 1
        if time.monotonic() >= access.quiet_until:
            access.quiet_until = time.monotonic() + _WARNING_S
            _log.warning(
                "Cannot %s --kv-cache-dir %s (%s), so more is computed", access.action, self._folder.root, reason
            )
