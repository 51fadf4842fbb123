"""A gateway's meters in Redis."""

import secrets
import time
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import NamedTuple

import orjson

from tercet.runtime.redis_store import RedisStore
from tercet_gateway.admission.meters import WINDOW_S, Meter

_SCRIPT = files(__package__).joinpath("ledger.lua").read_text()
LEASE_LIFE_S = 10.0
_PART_PERCENT = 80
"""Of what the rest of a whole leaves. So a tenant that floods a queue cannot keep another from getting in."""


class Claim(NamedTuple):
    """It fits if the meter's total, with `room` more, is within the limit. It then takes `amount`."""

    meter: Meter
    amount: int
    room: int
    limit: int
    reason: str
    whole: Meter | None = None  # if the meter is one tenant's part of this; the limit is then the whole's

    def fits(self, limit: int, count: Callable[[Meter], int]) -> bool:
        """As in ledger.lua. An empty part takes a request of any size, which could otherwise never run."""
        held = count(self.meter)
        if self.whole:
            limit = max(self.room, (limit - max(0, count(self.whole) - held)) * _PART_PERCENT // 100)
        return held + self.room <= limit


class Ledger:
    def __init__(self, store: RedisStore, life_s: float = LEASE_LIFE_S) -> None:
        self._store, self._life_s = store, life_s
        self._id, self._script = secrets.token_hex(8), store.redis.register_script(_SCRIPT)

    async def apply(self, meters: Sequence[Meter], asks: Sequence[Sequence[Claim]]) -> tuple[bool, list[Claim | None]]:
        """State these meters, which must include all that are claimed, and learn the other gateways' parts of them.

        Returns whether Redis still had this gateway's lease on the first; and for each request, the claim that fails.
        """
        numbers = {meter: number for number, meter in enumerate([None, *meters])}
        claims = [
            [(numbers[c.meter], c.amount, c.room, c.limit, self._life_ms(c.meter), numbers[c.whole]) for c in ask]
            for ask in asks
        ]
        leases = [self._lease(meter) for meter in meters]
        arguments = self._id, orjson.dumps(leases), orjson.dumps(claims), _PART_PERCENT
        reply = await self._store.call(self._script([meter.key for meter in meters], arguments))
        others, verdicts = orjson.loads(reply)
        now = time.monotonic()
        for meter, (amount, first_ms, last_ms, _) in zip(meters, others, strict=True):
            meter.others, meter.others_span = amount, (now + first_ms / 1000, now + last_ms / 1000)
        misfits = [ask[place - 1] if place else None for ask, place in zip(asks, verdicts, strict=True)]
        return bool(others[0][3]), misfits

    async def aclose(self) -> None:
        await self._store.aclose()

    def _life_ms(self, meter: Meter) -> int:
        return round(1000 * (WINDOW_S + 1 if meter.windowed else self._life_s))

    def _lease(self, meter: Meter) -> tuple[int, int, int]:
        """A window's outlasts its gateway by just as long as its takings count."""
        if not meter.windowed:
            return meter.own, self._life_ms(meter), self._life_ms(meter)
        first, last = (max(1, round(1000 * (moment - time.monotonic()))) for moment in meter.own_span())
        return meter.own, first, last
