"""A gateway's meters in Redis."""

import secrets
import time
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import NamedTuple

import orjson

from tercet.runtime.redis_store import FrequentScript, RedisStore
from tercet_gateway.admission.meters import WINDOW_S, Meter, WindowMeter

_SCRIPT = files(__package__).joinpath("leases.lua").read_text()
LEASE_LIFE_S = 10.0
_TENANT_PERCENT = 80
"""Of what the rest of a whole leaves. So a tenant that floods a queue cannot keep another from getting in."""


class QuotaRequest(NamedTuple):
    """It fits if the meter's total, with `room` more, is within the limit. It then takes `amount`."""

    meter: Meter
    amount: int
    room: int
    limit: int
    reason: str
    whole: Meter | None = None  # if the meter is one tenant's part of this; the limit is then the whole's

    def fits(self, limit: int, count: Callable[[Meter], int]) -> bool:
        """As in leases.lua. An empty part takes a request of any size, which could otherwise never run."""
        held = count(self.meter)
        if self.whole:
            limit = max(self.room, (limit - max(0, count(self.whole) - held)) * _TENANT_PERCENT // 100)
        return held + self.room <= limit


class LeaseStore:
    def __init__(self, store: RedisStore, life_s: float = LEASE_LIFE_S) -> None:
        self._store, self._life_s = store, life_s
        self._id, self._script = secrets.token_hex(8), FrequentScript(store, _SCRIPT)

    async def apply(
        self, meters: Sequence[Meter], requests: Sequence[Sequence[QuotaRequest]]
    ) -> tuple[bool, list[QuotaRequest | None]]:
        """State these meters, which must include all that are asked for, and learn the other gateways' parts of them.

        Returns whether Redis still had this gateway's lease on the first; and for each request, what it exceeds.
        """
        numbers = {meter: number for number, meter in enumerate([None, *meters])}
        quotas = [
            [(numbers[c.meter], c.amount, c.room, c.limit, self._life_ms(c.meter), numbers[c.whole]) for c in request]
            for request in requests
        ]
        own = [self._lease(meter) for meter in meters]
        arguments = self._id, orjson.dumps(own), orjson.dumps(quotas), _TENANT_PERCENT
        reply = await self._store.call(self._script([meter.key for meter in meters], arguments))
        others, outcomes = orjson.loads(reply)
        now = time.monotonic()
        for meter, (amount, first_ms, last_ms, _, spent) in zip(meters, others, strict=True):
            meter.others, meter.others_span = amount, (now + first_ms / 1000, now + last_ms / 1000)
            meter.spent = spent
        exceeded = [
            request[position - 1] if position else None for request, position in zip(requests, outcomes, strict=True)
        ]
        return bool(others[0][3]), exceeded

    async def aclose(self) -> None:
        await self._store.aclose()

    def _life_ms(self, meter: Meter) -> int:
        return round(1000 * (WINDOW_S + 1 if isinstance(meter, WindowMeter) else self._life_s))

    def _lease(self, meter: Meter) -> tuple[int, int, int]:
        """A window's lease outlasts its gateway for just as long as what it took still counts."""
        if not isinstance(meter, WindowMeter):
            return meter.own, self._life_ms(meter), self._life_ms(meter)
        first, last = (max(1, round(1000 * (moment - time.monotonic()))) for moment in meter.own_span())
        return meter.own, first, last
