"""Gathers a gateway's usage in memory, and writes it in batches, away from any request's path."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from tercet.runtime.errors import StartupError, Unavailable
from tercet.runtime.settings import HttpSettings
from tercet_gateway.usage.records import (
    Batch,
    Counts,
    LastUses,
    Period,
    Query,
    Row,
    StoreFailed,
    UsageStore,
    days_after,
    periods,
    today,
)
from tercet_gateway.usage.redis import RedisUsage
from tercet_gateway.usage.sqlite import SqliteUsage

_log = logging.getLogger(__name__)
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
WRITE_INTERVAL_S = 0.5
_ROWS_PER_BATCH = 500
_MAX_WAITING_ROWS = 100_000
"""Beyond these, new rows lose their key and model, so that a tenant's totals stay right in any outage."""


class Ledger:
    def __init__(self, settings: HttpSettings) -> None:
        self.spent: dict[Period, int] = {}  # tokens in the store, at the last look
        self.unwritten = Counter[Period]()
        self.on_change: Callable[[Period, bool], None] = lambda period, was_written: None
        self.is_failing = False
        self._retention_days = settings.usage_retention_days
        path = None if settings.usage_file in (None, "off") else Path(str(settings.usage_file)).expanduser()
        self._store: UsageStore
        if not settings.redis_url:
            self._store = database = SqliteUsage(path, self._retention_days)
            self.spent.update(database.spent_at_start)
        elif path:
            raise StartupError("--usage-file cannot go with --redis-url, which keeps usage; drop one of the two.")
        else:
            self._store = RedisUsage(settings)
        self._rows: dict[Row, Counts] = {}
        self._last_uses: LastUses = {}
        self._unanswered: Batch | None = None
        self._writer, self._numbers, self._writing = secrets.token_hex(8), itertools.count(1), asyncio.Lock()
        self._day = today()

    def record(self, row: Row, counts: Counts) -> None:
        if len(self._rows) >= _MAX_WAITING_ROWS and row not in self._rows:
            row = row._replace(key="*", model="*")
        self._rows[row] = earlier.plus(counts) if (earlier := self._rows.get(row)) else counts
        for period in periods(row.tenant, row.day):
            self.unwritten[period] += counts.tokens
            self.on_change(period, False)

    def note_use(self, tenant: str, key: str) -> None:
        self._last_uses[tenant, key] = int(time.time())

    async def read(self, query: Query, most: int) -> dict[Row, Counts]:
        """With all that this gateway has recorded."""
        first_day = max(query.first_day, days_after(today(), -self._retention_days))
        with _or_unavailable():
            await self.flush()
            return await self._store.read(query._replace(first_day=first_day), most)

    async def last_uses(self) -> LastUses:
        with _or_unavailable():
            await self.flush()
            return await self._store.last_uses()

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(WRITE_INTERVAL_S)
                await self.flush()
        finally:
            await self.flush()
            if lost := self.unwritten_tokens:
                _log.error("The usage of %d tokens could not be written before the exit, and may be lost", lost)
            await self._store.aclose()

    @property
    def unwritten_tokens(self) -> int:
        return sum(tokens for period, tokens in self.unwritten.items() if period.unit == "day")

    async def flush(self) -> None:
        """Writes what has been recorded so far. What cannot be written waits for the next time."""
        try:
            async with self._writing:
                waiting = max(len(self._rows), len(self._last_uses))
                for _ in range(bool(self._unanswered) + -(-waiting // _ROWS_PER_BATCH)):
                    await self._write_batch()
        except StoreFailed as error:
            if not self.is_failing:
                _log.warning("Usage cannot be written, and waits in memory: %s", error)
            self.is_failing = True

    async def _write_batch(self) -> None:
        batch = self._unanswered = self._unanswered or Batch(
            self._writer, next(self._numbers), _take_some(self._rows), _take_some(self._last_uses)
        )
        self.spent |= await self._store.write(batch)
        if self.is_failing:
            _log.info("Usage is being written again")
        self._unanswered, self.is_failing = None, False
        self.unwritten -= (tokens := batch.tokens())
        for period in tokens:
            self.on_change(period, True)
        if self._day != today():
            self._day, self.spent = today(), {one: spent for one, spent in self.spent.items() if not one.is_long_over}


def _take_some(waiting: dict[_Key, _Value]) -> dict[_Key, _Value]:
    return {key: waiting.pop(key) for key in list(itertools.islice(waiting, _ROWS_PER_BATCH))}


@contextlib.contextmanager
def _or_unavailable() -> Iterator[None]:
    try:
        yield
    except StoreFailed as error:
        _log.warning("Usage cannot be read: %s", error)
        raise Unavailable("The store of usage cannot be reached just now.") from error
