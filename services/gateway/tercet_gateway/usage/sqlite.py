"""Usage in SQLite, for a gateway with no Redis: in a file, or else in memory."""

import asyncio
import contextlib
import os
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tercet.runtime.errors import StartupError
from tercet_gateway.usage.records import (
    DAY_S,
    VERSION,
    Batch,
    Counts,
    LastUses,
    Period,
    Query,
    Row,
    StoreFailed,
    days_after,
    periods,
    today,
)

_Result = TypeVar("_Result")
_APPLICATION_ID = int.from_bytes(b"Terc")
_LOCK_TIMEOUT_S = 2
_TOKENS = "input_tokens + cached_tokens + output_tokens"
_SCHEMA = (
    """CREATE TABLE usage (
        day TEXT, tenant TEXT, key TEXT, model TEXT,
        requests INTEGER, input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
        PRIMARY KEY (tenant, day, key, model)
    ) WITHOUT ROWID""",
    "CREATE TABLE last_use (tenant TEXT, key TEXT, at INTEGER, PRIMARY KEY (tenant, key)) WITHOUT ROWID",
    "CREATE TABLE writers (writer TEXT PRIMARY KEY, batch INTEGER, at INTEGER) WITHOUT ROWID",
    f"PRAGMA application_id = {_APPLICATION_ID}",
)
_ADD_ROW = "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (tenant, day, key, model) DO UPDATE SET " + (
    ", ".join(f"{name} = {name} + excluded.{name}" for name in Counts._fields)
)
_ADD_USE = "INSERT INTO last_use VALUES (?, ?, ?) ON CONFLICT (tenant, key) DO UPDATE SET at = max(at, excluded.at)"


class SqliteUsage:
    def __init__(self, path: Path | None, retention_days: int) -> None:
        self._retention_days, self._pruned_on = retention_days, ""
        self._thread = ThreadPoolExecutor(1, "usage")
        try:
            if path:
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
                os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
            name = path.absolute() if path else ":memory:"
            self._db = sqlite3.connect(name, _LOCK_TIMEOUT_S, isolation_level=None, check_same_thread=False)
            try:
                self.spent_at_start = self._open()
            except BaseException:
                self._db.close()
                raise
        except (OSError, sqlite3.Error, StoreFailed) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            advice = "mend it, move it away, or give --usage-file another file or `off`"
            raise StartupError(f"Cannot keep usage in {path} ({reason}); {advice}.") from None

    def _open(self) -> Counter[Period]:
        """A file that is refused is left as it was."""
        with self._transaction():
            [(application,)], [(version,)] = map(self._db.execute, ("PRAGMA application_id", "PRAGMA user_version"))
            if not (application or self._db.execute("SELECT 1 FROM sqlite_master").fetchall()):
                for statement in _SCHEMA:
                    self._db.execute(statement)
            elif application != _APPLICATION_ID:
                raise StoreFailed("it is another program's database")
            elif version != VERSION:
                raise StoreFailed(f"its format is version {version}, and this release reads version {VERSION}")
            self._db.execute(f"PRAGMA user_version = {VERSION}")  # which also shows that it can be written
            spent = Counter[Period]()
            sums = f"SELECT tenant, day, sum({_TOKENS}) FROM usage WHERE day >= ? GROUP BY tenant, day"
            for tenant, day, tokens in self._db.execute(sums, [today()[:7]]):
                spent.update(dict.fromkeys(periods(tenant, day), tokens))
            return spent

    async def write(self, batch: Batch) -> dict[Period, int]:
        return await self._call(lambda: self._write(batch))

    def _write(self, batch: Batch) -> dict[Period, int]:
        db, now, day = self._db, int(time.time()), today()
        with self._transaction():
            if not db.execute("SELECT 1 FROM writers WHERE writer = ? AND batch >= ?", batch[:2]).fetchall():
                db.execute("REPLACE INTO writers VALUES (?, ?, ?)", (batch.writer, batch.number, now))
                db.executemany(_ADD_ROW, [(*row, *counts) for row, counts in batch.rows.items()])
                db.executemany(_ADD_USE, [(*names, moment) for names, moment in batch.last_uses.items()])
            if self._pruned_on != day:
                db.execute("DELETE FROM usage WHERE day < ?", [days_after(day, -self._retention_days)])
                for table in ("last_use", "writers"):
                    db.execute(f"DELETE FROM {table} WHERE at < ?", [now - self._retention_days * DAY_S])
            total = f"SELECT coalesce(sum({_TOKENS}), 0) FROM usage WHERE tenant = ?1 AND day BETWEEN ?2 AND ?2 || '~'"
            spent = {period: db.execute(total, tuple(period)).fetchall()[0][0] for period in batch.tokens()}
        self._pruned_on = day
        return spent

    async def read(self, query: Query, most: int) -> dict[Row, Counts]:
        filters = {name: value for name in ("tenant", "key", "model") if (value := getattr(query, name)) is not None}
        select = (
            f"SELECT * FROM usage WHERE day BETWEEN ? AND ?{''.join(f' AND {name} = ?' for name in filters)} LIMIT ?"
        )
        values = query.first_day, query.last_day, *filters.values(), most + 1
        return await self._call(lambda: {Row(*one[:4]): Counts(*one[4:]) for one in self._db.execute(select, values)})

    async def last_uses(self) -> LastUses:
        select = "SELECT tenant, key, at FROM last_use"
        return await self._call(lambda: {(tenant, key): at for tenant, key, at in self._db.execute(select)})

    async def aclose(self) -> None:
        await self._call(self._db.close)
        self._thread.shutdown(wait=False)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield
            self._db.commit()
        finally:
            self._db.rollback()

    async def _call(self, work: Callable[[], _Result]) -> _Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except sqlite3.Error as error:
            raise StoreFailed(str(error)) from error
