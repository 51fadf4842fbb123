"""Runs the jobs that this gateway holds, and takes those over that no gateway does."""

import asyncio
import contextlib
import contextvars
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from tercet.runtime.errors import Unavailable
from tercet.runtime.lifecycle import first_of
from tercet_gateway.storage.store import JobCancelled, Key, Lease, LeaseLost, Record, Store, Write

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_POLL_S, _RETRY_S, _CLAIMS_AT_ONCE, _MAX_ORPHANS = 0.5, 0.5, 32, 4096


class Job:
    """Its calls wait while the store is out of reach. They raise `LeaseLost` once the job is not this gateway's."""

    def __init__(self, store: Store, lease: Lease, *, is_stored: bool = True) -> None:
        self.store, self.lease, self.key, self.owner = store, lease, lease.key, lease.owner
        self.cancelled = asyncio.Event()
        self._is_stored, self._has_ended = is_stored, False

    async def create(self, jobs: "Jobs", write: Write) -> None:
        """Makes its record, for a job that `Jobs.begin` gave."""
        await jobs.create(replace(write, owner=self.owner, starts=self.lease.token))
        self._is_stored = True

    async def write(self, write: Write) -> None:
        self._has_ended = write.ends
        own = replace(write, lease=self.lease)
        try:
            await _retried(lambda: self.store.write(own))
        except JobCancelled:
            self.cancelled.set()
            raise

    async def read(self, key: Key, *fields: str, start: int = 0, count: int = 0) -> Record | None:
        record = await _retried(lambda: self.store.read(key, self.owner, *fields, start=start, count=count))
        if record and record.is_cancelled and key == self.key:
            self.cancelled.set()
        return record

    async def keep_lease(self) -> None:
        life_s = self.store.settings.takeover_timeout
        while True:
            await asyncio.sleep(min(1, life_s / 4))
            try:
                if self._is_stored and await _retried(lambda: self.store.renew(self.lease, life_s)):
                    self.cancelled.set()
            except LeaseLost:
                if not self._has_ended:  # or else that write will tell
                    raise


async def _retried(call: Callable[[], Awaitable[_Result]]) -> _Result:
    while True:
        try:
            return await call()
        except Unavailable:
            await asyncio.sleep(_RETRY_S)


Work = Callable[[Job], Awaitable[None]]


class _Kind(NamedTuple):
    take_over: Work
    most: int  # beyond which this gateway claims no more
    most_each: int  # of one owner's that are held in the whole fleet, unless it is 0


class Jobs:
    def __init__(self, store: Store) -> None:
        self.held, self.claimed = Counter[str](), Counter[str]()  # by kind
        self.stored_bytes = 0  # at the latest look
        self._store, self.kinds, self._tasks = store, dict[str, _Kind](), set[asyncio.Task[None]]()
        self._wakeup, self._orphans = asyncio.Event(), list[tuple[Key, str]]()

    def register(self, kind: str, take_over: Work, most: int, most_each: int = 0) -> None:
        self.kinds[kind] = _Kind(take_over, most, most_each)

    def begin(self, key: Key, owner: str, work: Work) -> None:
        """`work` makes the job's record, with `Job.create`."""
        job = Job(self._store, Lease(key, owner, secrets.token_hex(8)), is_stored=False)
        self._spawn(job, work, contextvars.copy_context())

    async def create(self, write: Write) -> None:
        """A write that had no answer may still have been made. Its caller is refused, so the job must not run."""
        try:
            await self._store.write(write)
        except Unavailable:
            if len(self._orphans) < _MAX_ORPHANS:
                self._orphans.append((write.key, write.owner))
            raise

    def look_now(self) -> None:
        self._wakeup.set()

    async def run(self, is_ready: Callable[[], bool]) -> None:
        """When this is cancelled, the jobs in hand are left for other gateways to take at once."""
        try:
            while True:
                self._wakeup.clear()
                with contextlib.suppress(Unavailable):
                    while self._orphans:
                        await self._store.delete(*self._orphans[0])
                        del self._orphans[0]
                    self.stored_bytes = await self._store.stored_bytes()
                    if self.stored_bytes and is_ready():
                        await self._claim()
                await first_of(self._wakeup.wait(), asyncio.sleep(_POLL_S))
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _claim(self) -> None:
        for kind, (take_over, most, most_each) in self.kinds.items():
            if (room := min(_CLAIMS_AT_ONCE, most - self.held[kind])) > 0:
                for lease in await self._store.claim(kind, secrets.token_hex(8), room, most_each):
                    self.claimed[kind] += 1
                    self._spawn(Job(self._store, lease), take_over, contextvars.Context())

    def _spawn(self, job: Job, work: Work, context: contextvars.Context) -> None:
        self.held[job.key.kind] += 1
        self._tasks.add(task := asyncio.create_task(self._hold(job, work), context=context))
        task.add_done_callback(self._tasks.remove)

    async def _hold(self, job: Job, work: Work) -> None:
        try:
            await first_of(work(job), job.keep_lease())
        except LeaseLost:
            _log.info("The job %s has been taken over or deleted", job.key)
        except asyncio.CancelledError:
            with contextlib.suppress(Unavailable, LeaseLost):
                await self._store.renew(job.lease, 0)
            raise
        except Exception:
            _log.exception("The job %s failed unexpectedly, and is left to be taken over", job.key)
        finally:
            self.held[job.key.kind] -= 1
