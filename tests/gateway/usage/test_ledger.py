"""The ledger, on a real Redis and on a file."""

import asyncio
import contextlib
import random
import sqlite3
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from tercet.runtime.errors import StartupError, Unavailable
from tercet.runtime.settings import HttpSettings
from tercet_gateway.usage import ledger as ledgers
from tercet_gateway.usage import records
from tercet_gateway.usage.ledger import Ledger
from tercet_gateway.usage.records import Counts, Period, Query, Row, StoreFailed, days_after
from tests.support.processes import ACL_COMMANDS

TODAY = records.today()
YEAR = Query(days_after(TODAY, -365), TODAY)
ROW, ONE = Row(TODAY, "t", "k", "m"), Counts(1, 2, 3, 4)


@pytest.fixture(params=["redis", "file"])
def where(request, tmp_path):
    if request.param == "file":
        return {"usage_file": str(tmp_path / "new folder" / "usage?.db")}
    redis = request.getfixturevalue("redis")
    redis.client.execute_command("ACL", "SETUSER", "own", "on", ">secret", "~tercet:v1:*", *ACL_COMMANDS.split())
    return {"redis_url": redis.url.replace("//", "//own:secret@"), "redis_timeout": 20}


@contextlib.asynccontextmanager
async def running(**flags):
    ledger = Ledger(HttpSettings(**flags))
    task = asyncio.create_task(ledger.run())
    await asyncio.sleep(0)
    try:
        yield ledger
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def test_two_writers_sums_outlive_them_whatever_calls_or_answers_are_lost(where, monkeypatch):
    monkeypatch.setattr(ledgers, "_ROWS_PER_BATCH", 7)
    choose, expected, fates = random.Random(0).choice, Counter(), Counter()

    def lossy(write):
        async def call(batch):
            fates[fate := choose(["call lost", "answer lost", "repeated", "sound"])] += 1
            for _ in range({"call lost": 0, "repeated": 2}.get(fate, 1)):
                spent = await write(batch)
            if fate.endswith("lost"):
                raise StoreFailed(fate)
            return spent

        return call

    days, names = [TODAY, days_after(TODAY, -40)], ["a", "a:b", "", "%3A é\n'"]
    async with running(**where) as one, running(**where) as other:
        with monkeypatch.context() as patch:
            for ledger in (one, other):
                patch.setattr(ledger._store, "write", lossy(ledger._store.write))
            for number in range(300):
                row, counts = Row(choose(days), choose("tu"), choose(names), choose(names)), (1, number, 2**40, 3)
                choose([one, other]).record(row, Counts(*counts))
                expected.update({(row, place): count for place, count in enumerate(counts)})
                if number % 10 == 0:
                    await choose([one, other]).flush()
        assert len(fates) == 4
        assert one.unwritten_tokens + other.unwritten_tokens  # which are written as they stop
    async with running(**where) as later:
        for filters in ({}, {"tenant": "t"}, {"key": "a", "model": ""}, {"first_day": TODAY}, {"last_day": days[1]}):
            query = YEAR._replace(**filters)
            found = await later.read(query, 1000)
            assert found
            assert {(row, place): n for row, counts in found.items() for place, n in enumerate(counts)} == {
                (row, place): count
                for (row, place), count in expected.items()
                if query.first_day <= row.day <= query.last_day
                and all(getattr(query, name) in (None, getattr(row, name)) for name in ("tenant", "key", "model"))
            }
        assert len(await later.read(YEAR, 3)) > 3
        later.record(ROW, ONE)
        await later.flush()
        tokens = 9 + sum(n for (row, place), n in expected.items() if place and row[:2] == (TODAY, "t"))
        assert later.spent[Period("t", TODAY)] == later.spent[Period("t", TODAY[:7])] == tokens


async def test_a_last_use_never_goes_back(where, monkeypatch):
    now = int(time.time())
    async with running(**where) as ledger:
        for key, moment in (("k:1", now - 5), ("k:1", now - 9), ("other", now)):
            monkeypatch.setattr(ledgers, "time", SimpleNamespace(time=lambda moment=moment: moment))
            ledger.note_use("t", key)
            await ledger.flush()
    async with running(**where) as later:
        assert await later.last_uses() == {("t", "k:1"): now - 5, ("t", "other"): now}


async def test_old_days_are_dropped(where, request):
    old, kept = (ROW._replace(day=days_after(TODAY, -days)) for days in (33, 30))
    async with running(**where, usage_retention_days=31) as ledger:
        ledger.note_use("t", "k")
        for row in (old, kept):
            ledger.record(row, ONE)
        assert await ledger.read(YEAR, 10) == {kept: ONE}
    if "redis_url" in where:
        client = request.getfixturevalue("redis").client
        assert all(life_s != -1 and life_s <= 33 * 86400 for life_s in map(client.ttl, client.keys()))
        assert client.ttl(f"tercet:v1:usage:1:day:{old.day}:t") <= 1
    else:
        with contextlib.closing(sqlite3.connect(where["usage_file"])) as database:
            assert database.execute("SELECT * FROM usage").fetchall() == [(*kept, *ONE)]


async def test_an_outage_holds_bounded_rows_and_loses_no_token(redis, monkeypatch, caplog):
    monkeypatch.setattr(ledgers, "_MAX_WAITING_ROWS", 5)
    async with running(redis_url=redis.url, redis_timeout=20) as ledger:
        redis.kill()
        for number in range(50):
            ledger.record(ROW._replace(model=f"m{number}"), ONE)
            await ledger.flush()
        with pytest.raises(Unavailable):
            await ledger.read(YEAR, 100)
        assert ledger.unwritten_tokens == 450
        assert caplog.text.count("waits in memory") == 1
        redis.start()
        found = await ledger.read(YEAR, 100)
        assert (len(found), ledger.unwritten_tokens) == (7, 0)
        assert found[Row(TODAY, "t", "*", "*")] == tuple(44 * count for count in ONE)
        redis.kill()
        ledger.record(ROW, ONE)
    assert "The usage of 9 tokens could not be written" in caplog.text


async def test_a_file_that_is_locked_is_written_later(tmp_path, monkeypatch):
    monkeypatch.setattr("tercet_gateway.usage.sqlite._LOCK_TIMEOUT_S", 0)
    async with running(usage_file=str(path := tmp_path / "usage")) as ledger:
        with contextlib.closing(sqlite3.connect(path)) as reader:
            reader.executescript("BEGIN; SELECT * FROM usage")  # which lets a write begin, but not commit
            ledger.record(ROW, ONE)
            await ledger.flush()
            assert ledger.is_failing
        assert await ledger.read(YEAR, 10) == {ROW: ONE}
    assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        ("PRAGMA user_version = 2", "version 2, and this release reads version 1"),
        ("PRAGMA application_id = 0", "another program's database"),
        (lambda content: b"day,tenant\n" * 50, "not a database"),
        (lambda content: content[:4096] + b"\xff" * (len(content) - 4096), "malformed"),
    ],
)
async def test_a_file_that_cannot_be_read_stops_the_start_and_is_left_alone(tmp_path, spoil, reason):
    async with running(usage_file=str(path := tmp_path / "usage")) as ledger:
        ledger.record(ROW, ONE)
    if callable(spoil):
        path.write_bytes(spoil(path.read_bytes()))
    else:
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute(spoil)
    before = path.read_bytes()
    with pytest.raises(StartupError, match=f"{reason}.*--usage-file"):
        Ledger(HttpSettings(usage_file=str(path)))
    assert path.read_bytes() == before


def test_a_place_that_cannot_keep_usage_is_refused(tmp_path):
    with pytest.raises(StartupError, match="Is a directory"):
        Ledger(HttpSettings(usage_file=str(tmp_path)))
    with pytest.raises(StartupError, match="cannot go with --redis-url"):
        Ledger(HttpSettings(usage_file=str(tmp_path / "usage"), redis_url=f"unix://{tmp_path}/redis"))
