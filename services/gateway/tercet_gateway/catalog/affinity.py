"""Remembers which version has answered each conversation: in this gateway, and in Redis for all of them.

Keys are kept in two generations. When the newer is full the older is dropped, which bounds the memory at no cost to a
lookup. One task sends Redis every write and lookup, in order and in batches.
"""

import asyncio
import itertools
import logging
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import cast

from tercet.runtime import redis_store
from tercet.runtime.settings import HttpSettings
from tercet_gateway.catalog.conversations import KEYS_PER_TURN

_log = logging.getLogger(__name__)
_SCRIPT = files(__package__).joinpath("affinity.lua").read_text()
_KEYS = redis_store.key("conversations", "0"), redis_store.key("conversations", "1")
_LIFE_MS = 7 * 86400 * 1000  # after a generation's last write
_BATCH, _RETRY_S = 1024, 1


class Affinity:
    def __init__(self, settings: HttpSettings) -> None:
        self._settings, self._most = settings, KEYS_PER_TURN * settings.max_tracked_turns
        self.is_complete = True  # or else Redis is down, and other gateways' conversations are unknown
        self._newer, self._older, self._unsent = dict[bytes, str](), dict[bytes, str](), dict[bytes, str]()
        self._lookups: list[tuple[Sequence[bytes], asyncio.Future[Sequence[bytes]]]] = []
        self._wake = asyncio.Event()

    def remember(self, keys: Iterable[bytes], version: str) -> None:
        if len(self._newer) >= self._most:
            self._newer, self._older = {}, self._newer
        self._newer.update(entries := dict.fromkeys(keys, version))
        if self._settings.redis_url and len(self._unsent) < self._most:
            self._unsent |= entries
            self._wake.set()

    async def recall(self, keys: Sequence[bytes]) -> str | None:
        """The version of the first key that has one."""
        shared: Sequence[bytes] = ()
        if keys and self._settings.redis_url and self.is_complete:
            self._lookups.append((keys, answer := asyncio.Future[Sequence[bytes]]()))
            self._wake.set()
            shared = await answer
        for key, version in itertools.zip_longest(keys, shared):
            if found := version.decode() if version else self._newer.get(key) or self._older.get(key):
                return found
        return None

    async def run(self) -> None:
        """A fleet with no versions never connects."""
        await self._wake.wait()
        store = redis_store.RedisStore(self._settings)
        script = redis_store.FrequentScript(store, _SCRIPT)
        try:
            while await self._wake.wait():
                self._wake.clear()
                await self._flush(store, script)
                if not self.is_complete:
                    await asyncio.sleep(_RETRY_S)
                if self._unsent or self._lookups or not self.is_complete:
                    self._wake.set()
        finally:
            await self._flush(store, script)
            await store.aclose()

    async def _flush(self, store: redis_store.RedisStore, script: redis_store.FrequentScript) -> None:
        writes, lookups = dict(itertools.islice(self._unsent.items(), _BATCH)), self._lookups[:_BATCH]
        pairs = itertools.chain.from_iterable(writes.items())
        wanted = (key for keys, _ in lookups for key in keys)
        arguments = cast(list[bytes | str | int], [self._most, _LIFE_MS, len(writes), *pairs, *wanted])
        try:
            found, self.is_complete = iter(await store.call(script(_KEYS, arguments))), True
        except redis_store.RedisUnavailable as error:
            if self.is_complete:
                _log.warning("Cannot reach Redis, so only this gateway's conversations are known: %s", error)
            found, self.is_complete, writes, lookups = iter(()), False, {}, self._lookups[:]
        for key, version in writes.items():
            if self._unsent[key] == version:
                del self._unsent[key]
        del self._lookups[: len(lookups)]
        for keys, answer in lookups:
            versions = list(itertools.islice(found, len(keys)))
            if not answer.done():
                answer.set_result(versions)
