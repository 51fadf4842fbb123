"""One model's leases in Redis."""

import secrets
from collections.abc import Sequence
from enum import IntEnum
from importlib.resources import files
from typing import NamedTuple

from redis.asyncio import Redis

from tercet import store

_SCRIPT = files(__package__).joinpath("ledger.lua").read_text()


class Limits(NamedTuple):
    sequences: int
    tokens: int


class Verdict(IntEnum):
    ADMITTED = 0
    TOO_MANY_SEQUENCES = 1
    TOO_MANY_TOKENS = 2


class Entry(NamedTuple):
    lease_id: str
    sequences: int
    tokens: int
    asking: bool


class Ledger:
    def __init__(self, redis: Redis, model: str, limits: Limits, life_s: float) -> None:
        self._script = redis.register_script(_SCRIPT)
        self._keys = [store.key(kind, model) for kind in ("leases", "lease-sizes", "gateways")]
        self._header = [secrets.token_hex(8), round(1000 * life_s), *limits]

    async def apply(self, entries: Sequence[Entry]) -> tuple[int, list[Verdict]]:
        """Returns the number of gateways that serve the model, and a verdict on each entry. Safe to repeat."""
        values = [value for entry in entries for value in (*entry[:3], int(entry.asking))]
        gateways, *verdicts = await store.call(self._script(self._keys, [*self._header, *values]))  # type: ignore[list-item]
        return gateways, [Verdict(verdict) for verdict in verdicts]
