"""Usage in Redis, where all of a fleet's gateways add to it."""

import time
from collections.abc import Awaitable, Iterator, Sequence
from datetime import date
from importlib.resources import files
from typing import Any
from urllib.parse import quote, unquote

import orjson

from tercet.runtime import redis_store
from tercet.runtime.settings import HttpSettings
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
    start_of,
)

_SCRIPT = files(__package__).joinpath("write.lua").read_text()
_MARK_LIFE_S = 7 * DAY_S
_KEYS_PER_READ = 32


def period_key(period: Period) -> str:
    """Admission's leases on a budget are in the same hash, so that one step sees both."""
    return redis_store.key(f"tokens-per-{period.unit}", *period)


def _key(*names: str) -> str:
    return redis_store.key("usage", str(VERSION), *names)


def _joined(*names: str) -> str:
    return ":".join(map(quote, names))


def _split(joined: bytes) -> list[str]:
    return [unquote(name) for name in joined.split(b":")]


class RedisUsage:
    def __init__(self, settings: HttpSettings) -> None:
        self._store, self._retention_s = redis_store.RedisStore(settings), settings.usage_retention_days * DAY_S
        self._script = self._store.redis.register_script(_SCRIPT)

    async def write(self, batch: Batch) -> dict[Period, int]:
        tokens = batch.tokens()
        numbers = {key: n for n, key in enumerate([_key("writer", batch.writer), *map(period_key, tokens)], 1)}
        commands = [
            (name, numbers.setdefault(key, len(numbers) + 1), *map(str, arguments))
            for name, key, *arguments in self._commands(batch)
        ]
        arguments = batch.number, 1000 * _MARK_LIFE_S, len(tokens), orjson.dumps(commands)
        return dict(zip(tokens, map(int, await self._call(self._script(list(numbers), arguments))), strict=True))

    def _commands(self, batch: Batch) -> Iterator[tuple[Any, ...]]:
        now, ends = int(time.time()), dict[str, int]()
        for period, tokens in batch.tokens().items():
            yield "HINCRBY", (key := period_key(period)), "spent", tokens
            ends[key] = period.ends + DAY_S
        for row, counts in batch.rows.items():
            yield "HSET", (index := _key("tenants", row.day)), row.tenant, 1
            key = _key("day", row.day, row.tenant)
            for kind, count in zip(Counts._fields, counts, strict=True):
                yield "HINCRBY", key, _joined(row.key, row.model, kind), count
            ends[key] = ends[index] = start_of(row.day) + DAY_S + self._retention_s
        if batch.last_uses:
            key = _key("last-use")
            for names, moment in batch.last_uses.items():
                yield "ZADD", key, "GT", moment, _joined(*names)
            yield "ZREMRANGEBYSCORE", key, "-inf", now - self._retention_s
            ends[key] = now + self._retention_s
        for key, moment in ends.items():
            yield "PEXPIRE", key, 1000 * max(1, moment - now)

    async def read(self, query: Query, most: int) -> dict[Row, Counts]:
        length = (date.fromisoformat(query.last_day) - date.fromisoformat(query.first_day)).days + 1
        days = [days_after(query.first_day, number) for number in range(length)]
        found: dict[Row, dict[str, int]] = {}
        for some_days in _parts(days):
            if query.tenant is None:
                indexes = await self._hashes([_key("tenants", day) for day in some_days])
                wanted = [(day, name.decode()) for day, names in zip(some_days, indexes, strict=True) for name in names]
            else:
                wanted = [(day, query.tenant) for day in some_days]
            for part in _parts(wanted):
                hashes = await self._hashes([_key("day", *names) for names in part])
                for (day, tenant), fields in zip(part, hashes, strict=True):
                    for field, count in fields.items():
                        key, model, kind = _split(field)
                        if query.key in (None, key) and query.model in (None, model):
                            found.setdefault(Row(day, tenant, key, model), {})[kind] = int(count)
                if len(found) > most:
                    break
            if len(found) > most:
                break
        return {row: Counts(**counts) for row, counts in found.items()}

    async def last_uses(self) -> LastUses:
        members = await self._call(self._store.redis.zrange(_key("last-use"), 0, -1, withscores=True))
        return {(tenant, key): int(moment) for member, moment in members for tenant, key in [_split(member)]}

    async def aclose(self) -> None:
        await self._store.aclose()

    async def _hashes(self, keys: Sequence[str]) -> list[dict[bytes, bytes]]:
        pipeline = self._store.redis.pipeline(transaction=False)
        for key in keys:
            pipeline.hgetall(key)
        return list(await self._call(pipeline.execute()))

    async def _call(self, command: Awaitable[Any]) -> Any:
        try:
            return await self._store.call(command)
        except redis_store.RedisUnavailable as error:
            raise StoreFailed(str(error)) from error


def _parts(items: list[Any]) -> Iterator[list[Any]]:
    """Each takes little of Redis's time, and of the event loop's."""
    return (items[start : start + _KEYS_PER_READ] for start in range(0, len(items), _KEYS_PER_READ))
