"""Grants quota: exactly, through Redis; or without it, on this gateway's share of each limit.

One task sends Redis every change and every new request, in order and in batches, and renews the leases so that only a
dead gateway's expire.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from tercet.runtime import redis_store
from tercet.runtime.errors import Unavailable
from tercet_gateway.admission.leases import LeaseStore, QuotaRequest
from tercet_gateway.admission.meters import Allocation, BudgetMeter, Meter, WindowMeter

_log = logging.getLogger(__name__)
_BATCH = 256
_RENEWALS_PER_LOOK = 10
"""At a budget that this gateway holds none of, so that an outage finds it knowing about how much is left."""

AcquireResult = list[Allocation] | QuotaRequest
"""What was granted, or the quota request that does not fit."""


class _PendingAcquire(NamedTuple):
    quotas: Sequence[QuotaRequest]
    result: asyncio.Future[AcquireResult]


class Limiter:
    def __init__(self, leases: LeaseStore | None = None, *, fail_closed: bool = False, renew_s: float = 1) -> None:
        self.shared = leases is not None  # Redis answered last time
        self._leases, self._fail_closed, self._renew_s = leases, fail_closed, renew_s
        self._meters: dict[tuple[str, ...], Meter] = {}
        self._presence = self.meter("gateways").take(1)
        self.gateways = 1
        self._registered, self._share_until = False, 0.0
        self._changed: set[Meter] = set()
        self._pending: list[_PendingAcquire] = []
        self._wake = asyncio.Event()

    @property
    def closed(self) -> bool:
        return self._fail_closed and not self.shared

    @property
    def _limited_to_share(self) -> bool:
        """The other gateways' parts are unknown, so this one keeps to its share."""
        return not self.shared or time.monotonic() < self._share_until

    def meter(self, *names: str, windowed: bool = False) -> Meter:
        if names not in self._meters:
            self._meters[names] = (WindowMeter if windowed else Meter)(redis_store.key(*names))
        return self._meters[names]

    def add(self, meter: Meter) -> None:
        self._meters[meter.key,] = meter

    def remove(self, meter: Meter) -> None:
        del self._meters[meter.key,]
        self._changed.discard(meter)

    def left(self, meter: Meter, limit: int) -> int:
        """At the last look; negative if the meter is over its limit."""
        return min(limit - meter.total, self._share(meter, limit) - meter.own if self._limited_to_share else limit)

    def would_refuse(self, quotas: Sequence[QuotaRequest]) -> bool:
        """Whether they would have been refused at the last look."""
        if self.closed or (self._limited_to_share and self._beyond_share(quotas)):
            return True
        return not all(quota.fits(quota.limit, lambda meter: meter.total) for quota in quotas)

    async def acquire(self, quotas: Sequence[QuotaRequest]) -> AcquireResult:
        """All or none. The caller must `change` what it is granted when done."""
        if not self.shared:
            return self._acquire_locally(quotas)
        request = _PendingAcquire(quotas, asyncio.get_running_loop().create_future())
        self._pending.append(request)
        self._wake.set()
        try:
            return await request.result
        except asyncio.CancelledError:
            answered = not request.result.cancelled() and not request.result.exception()
            if answered and isinstance(held := request.result.result(), list):
                for allocation in held:
                    self.change(allocation, 0)
            raise

    def take(self, meter: Meter, amount: int) -> Allocation:
        """At once and with no ruling, for a caller that has looked at what is `left`."""
        self._mark_changed(meter)
        return meter.take(amount)

    def change(self, allocation: Allocation, amount: int) -> None:
        if amount != allocation.amount:
            allocation.meter.change(allocation, amount)
            self._mark_changed(allocation.meter)

    def _mark_changed(self, meter: Meter) -> None:
        self._changed.add(meter)  # even in an outage, which the call that is under way may end
        if self.shared:
            self._wake.set()

    async def publish(self) -> None:
        """Wait until the other gateways can see every change so far, or Redis is found to be down."""
        with contextlib.suppress(Unavailable):
            await self.acquire(())

    async def run(self) -> None:
        if self._leases is None:
            await asyncio.Future()
            return
        renewing = asyncio.create_task(self._keep_renewing())
        try:
            while await self._wake.wait():
                self._wake.clear()
                await self._flush(self._leases)
        finally:
            renewing.cancel()
            self.change(self._presence, 0)
            self._changed.update(self._meters.values())  # a batch may have been cut short
            await self._flush(self._leases)
            await self._leases.aclose()

    async def _keep_renewing(self) -> None:
        for turn in itertools.count(1):
            self._renew()
            if turn % _RENEWALS_PER_LOOK == 0:
                self._changed.update(meter for meter in self._meters.values() if isinstance(meter, BudgetMeter))
            self._wake.set()
            await asyncio.sleep(self._renew_s)

    def _renew(self) -> None:
        self._changed.update(meter for meter in self._meters.values() if meter.own)

    async def _flush(self, leases: LeaseStore) -> None:
        requests = [request for request in self._pending[:_BATCH] if not request.result.done()]
        del self._pending[:_BATCH]
        requested = {
            meter for request in requests for quota in request.quotas for meter in (quota.meter, quota.whole) if meter
        }
        meters, self._changed = [self._presence.meter, *(self._changed | requested) - {self._presence.meter}], set()
        try:
            remembered, refusals = await leases.apply(meters, [request.quotas for request in requests])
        except redis_store.RedisUnavailable as error:
            self._fall_back(requests, error)
            return
        if not self.shared or (self._registered and not remembered):
            _log.info("Redis is back, and admission is shared again")
            # The other gateways may not have stated their parts again yet.
            self._share_until, self.shared = time.monotonic() + 2 * self._renew_s, True
            self._renew()
        self._registered, limited = True, self._limited_to_share
        self.gateways = max(self._presence.meter.total, self.gateways if limited else 1)
        for request, refusal in zip(requests, refusals, strict=True):
            exceeded = refusal or (self._beyond_share(request.quotas) if limited else None)
            if not refusal and (exceeded or request.result.done()):
                self._changed.update(quota.meter for quota in request.quotas)  # Redis holds what nobody has taken
            if not request.result.done():
                request.result.set_result(exceeded or _take(request.quotas))
        if self._changed or self._pending:
            self._wake.set()

    def _fall_back(self, requests: list[_PendingAcquire], error: Exception) -> None:
        if self.shared:
            policy = "refusing requests" if self._fail_closed else f"admitting on 1/{self.gateways} of the limits"
            _log.warning("Cannot reach Redis, so %s: %s", policy, error)
        self.shared, waiting, self._pending = False, [*requests, *self._pending], []
        self._changed.update(self._meters.values())  # Redis may have any of them wrong when it is back
        for meter in self._meters.values():
            meter.others = 0
        for quotas, result in waiting:
            if result.done():
                continue
            try:
                result.set_result(self._acquire_locally(quotas))
            except Unavailable as refusal:
                result.set_exception(refusal)

    def _acquire_locally(self, quotas: Sequence[QuotaRequest]) -> AcquireResult:
        if self._fail_closed:
            raise Unavailable("Limits cannot be checked just now (--redis-fail-closed).")
        return self._beyond_share(quotas) or _take(quotas)

    def _beyond_share(self, quotas: Sequence[QuotaRequest]) -> QuotaRequest | None:
        """A request that is larger than the share may still run alone."""
        for quota in quotas:
            limit = self._share(quota.meter, quota.limit) if quota.meter.own else quota.limit - quota.meter.spent
            if not quota.fits(limit, lambda meter: meter.own):
                return quota
        return None

    def _share(self, meter: Meter, limit: int) -> int:
        return math.ceil((limit - meter.spent) / self.gateways)


def _take(quotas: Sequence[QuotaRequest]) -> list[Allocation]:
    return [quota.meter.take(quota.amount) for quota in quotas]
