"""The store that all of a fleet's gateways share."""

import logging
from collections.abc import Iterable
from importlib.resources import files
from typing import Any
from urllib.parse import quote, unquote

import orjson

from tercet.runtime import redis_store
from tercet.runtime.errors import Unavailable
from tercet.runtime.settings import HttpSettings
from tercet_gateway.storage.store import ENTRY_BYTES, RECORD_BYTES, VERSION, Key, Lease, Record, Store, Write, refusal

_log = logging.getLogger(__name__)
_SCRIPT = files(__package__).joinpath("store.lua").read_text()
_LEAST_TIMEOUT_S = 2  # a record is far larger than what admission sends


class RedisRecords(Store):
    """It has connections of its own, so that admission never waits behind a large record."""

    def __init__(self, settings: HttpSettings) -> None:
        super().__init__(settings)
        timeout = {"redis_timeout": max(_LEAST_TIMEOUT_S, settings.redis_timeout)}
        self._redis = redis_store.RedisStore(settings.model_copy(update=timeout))
        self._script, self._life_ms = self._redis.redis.register_script(_SCRIPT), _ms(settings.takeover_timeout)

    async def _write(self, write: Write) -> None:
        settings = self.settings
        await self._call(
            "write",
            (*write.fields.values(), *write.entries),
            key=str(write.key),
            owner=quote(write.owner),
            fields=list(write.fields),
            keeps=list(map(str, write.keeps)),
            job=write.lease and str(write.lease.key),
            token=write.lease and write.lease.token,
            **{
                name: getattr(write, name)
                for name in ("at", "expects", "starts", "ends", "despite_cancel", "despite_limits")
            },
            ttl=_ms(write.ttl_s or settings.store_ttl),
            life=self._life_ms,
            most=write.share * settings.max_stored_bytes,
            most_each=write.share * settings.max_stored_bytes_per_tenant,
            record_bytes=RECORD_BYTES,
            entry_bytes=ENTRY_BYTES,
        )

    async def read(self, key: Key, owner: str, *fields: str, start: int = 0, count: int = 0) -> Record | None:
        reply = await self._call("read", key=str(key), owner=quote(owner), fields=fields, start=start, count=count)
        if not reply:
            return None
        values, entries, length, is_running, is_cancelled = reply
        found = {name: value for name, value in zip(fields, values, strict=True) if value}
        return Record(found, entries, length, bool(is_running), bool(is_cancelled))

    async def delete(self, key: Key, owner: str) -> None:
        await self._call("delete", key=str(key), owner=quote(owner))

    async def cancel(self, key: Key, owner: str) -> None:
        await self._call("cancel", key=str(key), owner=quote(owner))

    async def page(self, kind: str, owner: str, after: str, count: int, *, newest_first: bool) -> list[str]:
        last = str(Key(kind, after)) if after else None
        reply = await self._call(
            "page", kind=kind, owner=quote(owner), after=last, count=count, newest_first=newest_first
        )
        return [_key(key).name for key in reply]

    async def claim(self, kind: str, token: str, count: int, most_each: int = 0) -> list[Lease]:
        reply = await self._call("claim", kind=kind, token=token, count=count, most_each=most_each, life=self._life_ms)
        return [Lease(_key(key), unquote(owner), token) for key, owner in reply]

    async def renew(self, lease: Lease, life_s: float) -> bool:
        return bool((await self._call("renew", key=str(lease.key), token=lease.token, life=_ms(life_s)))[0])

    async def stored_bytes(self) -> int:
        return int((await self._call("stored_bytes"))[0])

    async def _call(self, call: str, values: Iterable[bytes] = (), **arguments: Any) -> list[Any]:
        stated = {name: value for name, value in arguments.items() if value is not None}
        header = orjson.dumps({"call": call, "version": VERSION, **stated})
        try:
            reply = await self._redis.call(self._script((), (redis_store.key(""), header, *values)))
        except redis_store.RedisUnavailable as error:
            if self.is_up:
                _log.warning("Responses, files and batches cannot be stored or read for now: %s", error)
            self.is_up = False
            raise Unavailable("Redis, which holds stored responses, files and batches, is out of reach.") from None
        self.is_up = True
        if isinstance(reply, bytes):
            raise refusal(reply.decode())
        return list(reply)


def _key(text: bytes) -> Key:
    return Key(*text.decode().split(":"))


def _ms(seconds: float) -> int:
    return round(1000 * seconds)
