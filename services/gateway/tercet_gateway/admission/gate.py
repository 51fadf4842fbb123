"""Rules on claims: exactly, through Redis; or without it, on this gateway's share of each limit.

One task sends Redis every change and every new request, in order and in batches, and renews the leases so that only a
dead gateway's expire.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from tercet.runtime import redis_store
from tercet.runtime.errors import Unavailable
from tercet_gateway.admission.ledger import Claim, Ledger
from tercet_gateway.admission.meters import Holding, Meter, Window

_log = logging.getLogger(__name__)
_BATCH = 256

Ruling = list[Holding] | Claim
"""What was granted, or the claim that does not fit."""


class _Ask(NamedTuple):
    claims: Sequence[Claim]
    ruling: asyncio.Future[Ruling]


class Gate:
    def __init__(self, ledger: Ledger | None = None, *, fail_closed: bool = False, renew_s: float = 1) -> None:
        self.shared = ledger is not None  # Redis answered last time
        self._ledger, self._fail_closed, self._renew_s = ledger, fail_closed, renew_s
        self._meters: dict[tuple[str, ...], Meter] = {}
        self._presence = self.meter("gateways").take(1)
        self._gateways = 1
        self._registered, self._wary_until = False, 0.0
        self._changed: set[Meter] = set()
        self._asks: list[_Ask] = []
        self._wake = asyncio.Event()

    @property
    def closed(self) -> bool:
        return self._fail_closed and not self.shared

    @property
    def _rationed(self) -> bool:
        """The other gateways' parts are unknown, so this one keeps to its share."""
        return not self.shared or time.monotonic() < self._wary_until

    def meter(self, *names: str, windowed: bool = False) -> Meter:
        if names not in self._meters:
            self._meters[names] = (Window if windowed else Meter)(redis_store.key(*names))
        return self._meters[names]

    def left(self, meter: Meter, limit: int) -> int:
        """At the last look; negative if the meter is over its limit."""
        return min(limit - meter.total, self._share(limit) - meter.own if self._rationed else limit)

    def doubts(self, claims: Sequence[Claim]) -> bool:
        """Whether they would have been refused at the last look."""
        if self.closed or (self._rationed and self._beyond_share(claims)):
            return True
        return not all(claim.fits(claim.limit, lambda meter: meter.total) for claim in claims)

    async def rule(self, claims: Sequence[Claim]) -> Ruling:
        """All or none. The caller must `change` what it is granted when done."""
        if not self.shared:
            return self._rule_alone(claims)
        ask = _Ask(claims, asyncio.get_running_loop().create_future())
        self._asks.append(ask)
        self._wake.set()
        try:
            return await ask.ruling
        except asyncio.CancelledError:
            answered = not ask.ruling.cancelled() and not ask.ruling.exception()
            if answered and isinstance(held := ask.ruling.result(), list):
                for holding in held:
                    self.change(holding, 0)
            raise

    def take(self, meter: Meter, amount: int) -> Holding:
        """At once and with no ruling, for a caller that has looked at what is `left`."""
        self._note(meter)
        return meter.take(amount)

    def change(self, holding: Holding, amount: int) -> None:
        if amount != holding.amount:
            holding.meter.change(holding, amount)
            self._note(holding.meter)

    def _note(self, meter: Meter) -> None:
        self._changed.add(meter)  # even in an outage, which the call that is under way may end
        if self.shared:
            self._wake.set()

    async def publish(self) -> None:
        """Wait until the other gateways can see every change so far, or Redis is found to be down."""
        with contextlib.suppress(Unavailable):
            await self.rule(())

    async def run(self) -> None:
        if self._ledger is None:
            await asyncio.Future()
            return
        renewal = 0.0
        try:
            while True:
                if time.monotonic() >= renewal:
                    renewal = time.monotonic() + self._renew_s
                    self._restate()
                self._wake.clear()
                await self._flush(self._ledger)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(renewal - time.monotonic()):
                        await self._wake.wait()
        finally:
            self.change(self._presence, 0)
            self._changed.update(self._meters.values())  # a batch may have been cut short
            await self._flush(self._ledger)
            await self._ledger.aclose()

    def _restate(self) -> None:
        self._changed.update(meter for meter in self._meters.values() if meter.own)

    async def _flush(self, ledger: Ledger) -> None:
        asks = [ask for ask in self._asks[:_BATCH] if not ask.ruling.done()]
        del self._asks[:_BATCH]
        claimed = {meter for ask in asks for claim in ask.claims for meter in (claim.meter, claim.whole) if meter}
        meters, self._changed = [self._presence.meter, *(self._changed | claimed) - {self._presence.meter}], set()
        try:
            remembered, refusals = await ledger.apply(meters, [ask.claims for ask in asks])
        except redis_store.RedisUnavailable as error:
            self._carry_on_alone(asks, error)
            return
        if not self.shared or (self._registered and not remembered):
            _log.info("Redis is back, and admission is shared again")
            # The other gateways may not have stated their parts again yet.
            self._wary_until, self.shared = time.monotonic() + 2 * self._renew_s, True
            self._restate()
        self._registered, wary = True, self._rationed
        self._gateways = max(self._presence.meter.total, self._gateways if wary else 1)
        for ask, refusal in zip(asks, refusals, strict=True):
            misfit = refusal or (self._beyond_share(ask.claims) if wary else None)
            if not refusal and (misfit or ask.ruling.done()):
                self._changed.update(claim.meter for claim in ask.claims)  # Redis holds what nobody has taken
            if not ask.ruling.done():
                ask.ruling.set_result(misfit or _take(ask.claims))
        if self._changed or self._asks:
            self._wake.set()

    def _carry_on_alone(self, asks: list[_Ask], error: Exception) -> None:
        if self.shared:
            policy = "refusing requests" if self._fail_closed else f"admitting on 1/{self._gateways} of the limits"
            _log.warning("Cannot reach Redis, so %s: %s", policy, error)
        self.shared, waiting, self._asks = False, [*asks, *self._asks], []
        self._changed.update(self._meters.values())  # Redis may have any of them wrong when it is back
        for meter in self._meters.values():
            meter.others = 0
        for claims, ruling in waiting:
            if not ruling.done():
                ruling.set_exception(_closed()) if self._fail_closed else ruling.set_result(self._rule_alone(claims))

    def _rule_alone(self, claims: Sequence[Claim]) -> Ruling:
        if self._fail_closed:
            raise _closed()
        return self._beyond_share(claims) or _take(claims)

    def _beyond_share(self, claims: Sequence[Claim]) -> Claim | None:
        """A request that is larger than the share may still run alone."""
        for claim in claims:
            if not claim.fits(self._share(claim.limit) if claim.meter.own else claim.limit, lambda meter: meter.own):
                return claim
        return None

    def _share(self, limit: int) -> int:
        return math.ceil(limit / self._gateways)


def _take(claims: Sequence[Claim]) -> list[Holding]:
    return [claim.meter.take(claim.amount) for claim in claims]


def _closed() -> Unavailable:
    return Unavailable("Limits cannot be checked just now (--redis-fail-closed).")
