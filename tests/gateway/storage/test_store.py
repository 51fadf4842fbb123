"""The two stores must behave alike."""

import asyncio
from dataclasses import replace

import pytest

from tercet.runtime.errors import RequestError, StorageFull, Unavailable
from tercet.runtime.settings import HttpSettings
from tercet_gateway.storage.memory import MemoryStore
from tercet_gateway.storage.redis import RedisRecords
from tercet_gateway.storage.store import JobCancelled, Key, Lease, LeaseLost, Write
from tests.support.processes import ACL_COMMANDS

A, B, C = (Key("thing", name) for name in "abc")
ANN, BOB = "ann: é ", "bob "


@pytest.fixture(params=["memory", "redis"])
def open_store(request):
    if request.param == "memory":
        return lambda **flags: MemoryStore(HttpSettings(**flags))
    redis = request.getfixturevalue("redis")
    redis.client.execute_command("ACL", "SETUSER", "own", "on", ">secret", "~tercet:v1:*", *ACL_COMMANDS.split())
    return lambda **flags: RedisRecords(HttpSettings(redis_url=f"redis://own:secret@{redis.address}", **flags))


async def test_a_write_counts_once_however_often_it_is_made(open_store):
    store = open_store()
    for write in (Write(A, {"x": b"\0\xff", "y": b"22"}, [b"a", b"b"], owner=ANN), Write(A, {"y": b""}, [b"c"], at=2)):
        await store.write(write)
        await store.write(write)
    assert await store.read(A, ANN, "x", "y", start=1, count=9) == ({"x": b"\0\xff"}, [b"b", b"c"], 3, False, False)
    assert await store.stored_bytes() == 1024 + 2 + 3 * 17
    for stray in (
        Write(A, expects=4),
        Write(A, entries=[b"e"], at=4),
        Write(A, entries=[b"c", b"d"], at=2),
        Write(B, {"x": b"1"}),
    ):
        with pytest.raises(LeaseLost):
            await store.write(stray)


async def test_to_another_owner_a_record_does_not_exist(open_store):
    store = open_store()
    await store.write(Write(A, owner=ANN, starts="t"))
    await store.cancel(A, BOB)
    await store.delete(A, BOB)
    assert (await store.read(A, BOB), await store.page("thing", BOB, "", 9, newest_first=True)) == (None, [])
    assert await store.read(A, ANN) == ({}, [], 0, True, False)
    await store.delete(A, ANN)
    assert (await store.read(A, ANN), await store.stored_bytes(), await store.claim("thing", "u", 9)) == (None, 0, [])


async def test_pages(open_store):
    store = open_store()
    for key in (B, A, C, Key("other", "d"), B):
        await store.write(Write(key, owner=ANN))
    assert await store.page("thing", ANN, "", 2, newest_first=True) == ["c", "b"]
    assert await store.page("thing", ANN, "aa", 9, newest_first=False) == ["b", "c"]
    assert await store.page("thing", ANN, "b", 9, newest_first=True) == ["a"]


async def test_limits_hold_until_records_expire(open_store):
    store = open_store(max_stored_bytes=5000, max_stored_bytes_per_tenant=3000)
    await store.write(Write(A, {"x": bytes(1900)}, owner=ANN, ttl_s=1.5))
    with pytest.raises(StorageFull, match="--max-stored-bytes-per-tenant"):
        await store.write(Write(B, owner=ANN))
    with pytest.raises(StorageFull, match=r"--max-stored-bytes\)"):
        await store.write(large := Write(B, {"x": bytes(1500)}, owner=BOB))
    assert await store.read(B, BOB) is None
    await store.write(Write(A, entries=[bytes(999)], despite_limits=True, ttl_s=0.1))
    await asyncio.sleep(0.2)
    await store.write(large)
    assert (await store.read(A, ANN), await store.stored_bytes()) == (None, 2524)
    with pytest.raises(StorageFull, match="--store-ttl"):
        await open_store(store_ttl=0).write(large)


async def test_a_record_keeps_those_that_it_needs(open_store):
    store = open_store()
    for write in (Write(A, entries=[b"a"], owner=ANN, ttl_s=1.5), Write(C, owner=ANN, keeps=[A, B])):
        await store.write(write)
    await asyncio.sleep(1.6)
    assert (await store.read(A, ANN, count=1)).entries == [b"a"]
    assert await store.page("thing", ANN, "", 9, newest_first=False) == ["a", "c"]


async def test_only_the_holder_of_a_lease_writes(open_store):
    store, first = open_store(), Lease(A, ANN, "first")
    await store.write(Write(A, owner=ANN, starts="first"))
    assert await store.claim("thing", "second", 9) == []
    await store.renew(first, 0)
    assert await store.claim("other", "second", 9) == []
    [second] = await store.claim("thing", "second", 9)
    assert second == Lease(A, ANN, "second")
    for late in (store.renew(first, 9), store.write(Write(B, owner=ANN, lease=first))):
        with pytest.raises(LeaseLost):
            await late
    await store.cancel(A, ANN)
    assert await store.renew(second, 0)
    with pytest.raises(JobCancelled):
        await store.write(end := Write(A, entries=[b"end"], lease=second, ends=True))
    await store.write(replace(end, despite_cancel=True))
    await store.write(replace(end, despite_cancel=True))
    with pytest.raises(LeaseLost):
        await store.write(Write(A, entries=[b"more"], at=1, lease=second, despite_cancel=True))
    assert (await store.read(A, ANN), await store.claim("thing", "third", 9)) == (({}, [], 1, False, True), [])


async def test_an_owners_many_jobs_leave_room_for_anothers(open_store):
    store, last = open_store(), Key("thing", "d")
    for key, owner in ((A, ANN), (B, ANN), (C, ANN), (last, BOB)):
        await store.write(Write(key, owner=owner, starts=""))
    assert [lease.key for lease in await store.claim("thing", "t", 9, 1)] == [A, last]
    await store.cancel(C, ANN)
    assert [lease.key for lease in await store.claim("thing", "t", 9, 1)] == [C]


async def test_redis_keeps_room_for_admission_and_every_key_expires(redis):
    store = RedisRecords(HttpSettings(redis_url=redis.url))
    redis.client.config_set("maxmemory", "8mb", "maxmemory-policy", "volatile-ttl")
    redis.client.set("tercet:v1:gateways", 1, ex=100)

    async def fill():
        for number in range(200):
            await store.write(Write(Key("thing", str(number)), {"x": bytes(50_000)}, [b"e"], owner=ANN, starts="t"))

    with pytest.raises(StorageFull, match="Redis has no memory"):
        await fill()
    assert redis.client.info("stats")["evicted_keys"] == 0
    assert min(map(redis.client.ttl, redis.client.keys())) > 0
    redis.client.hset("tercet:v1:stored:thing:0", ".version", 2)
    with pytest.raises(RequestError, match="later version"):
        await store.read(Key("thing", "0"), ANN)
    redis.kill()
    with pytest.raises(Unavailable, match="out of reach"):
        await store.read(A, ANN)
