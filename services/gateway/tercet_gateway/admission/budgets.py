"""A tenant's tokens for a day and for a month.

A budget's meter has what the ledger has written, as `spent`. A gateway's own part of it is what its requests have
reserved, and what they have used that is not written yet. A token is thus never in neither.
"""

import time
from collections.abc import Iterator

from tercet.runtime.errors import RateLimited
from tercet_gateway.admission.leases import QuotaRequest
from tercet_gateway.admission.limiter import Limiter
from tercet_gateway.admission.meters import Allocation, BudgetMeter
from tercet_gateway.admission.tenants import Tenant
from tercet_gateway.usage.ledger import Ledger
from tercet_gateway.usage.records import Period, periods
from tercet_gateway.usage.redis import period_key

BUDGETS = ("tokens_per_day", "tokens_per_month")


class BudgetSpent(RateLimited):
    """Trying again cannot help before the day or the month is over."""

    type = "insufficient_quota"


class Budgets:
    def __init__(self, limiter: Limiter, ledger: Ledger) -> None:
        self._limiter, self._ledger, self._day = limiter, ledger, ""
        self._unwritten: dict[Period, Allocation] = {}
        ledger.on_change = self._follow_ledger

    def quotas(self, tenant: Tenant, day: str, tokens: int) -> Iterator[QuotaRequest]:
        """The month's comes first: if both are spent, it is the one to wait for."""
        config = tenant.config
        if config.tokens_per_day or config.tokens_per_month:
            for reason, period in reversed(list(zip(BUDGETS, periods(tenant.name, day), strict=True))):
                if limit := getattr(config, reason):
                    yield QuotaRequest(self._meter(period, day), tokens, tokens, limit, reason)

    async def catch_up(self, tenant: Tenant, day: str) -> None:
        """So that what this gateway's requests have used counts as spent, and only once."""
        if self._ledger.unwritten[Period(tenant.name, day[:7])] and not self._ledger.is_failing:
            await self._ledger.flush()

    def _meter(self, period: Period, day: str) -> BudgetMeter:
        if day > self._day:
            self._day = day
            for old in [one for one, part in self._unwritten.items() if one.is_long_over and not part.meter.own]:
                self._limiter.remove(self._unwritten.pop(old).meter)
        if period not in self._unwritten:
            self._limiter.add(new := BudgetMeter(period_key(period), period.ends, self._ledger.spent.get(period, 0)))
            self._unwritten[period] = self._limiter.take(new, self._ledger.unwritten[period])
        meter = self._unwritten[period].meter
        assert isinstance(meter, BudgetMeter)
        return meter

    def _follow_ledger(self, period: Period, was_written: bool) -> None:
        if part := self._unwritten.get(period):
            if was_written:
                part.meter.spent = self._ledger.spent[period]
            self._limiter.change(part, self._ledger.unwritten[period])


def is_spent(quota: QuotaRequest) -> bool:
    return quota.meter.spent + quota.room > quota.limit


def refusal(quota: QuotaRequest, longest_wait_s: float) -> RateLimited:
    assert isinstance(quota.meter, BudgetMeter)
    budget = f"its budget of {quota.limit} {quota.reason.replace('_', ' ')}"
    if not is_spent(quota):
        return RateLimited(f"Other requests of this key's tenant have reserved what is left of {budget}.")
    message = f"This key's tenant has spent {budget}"
    if (left := quota.limit - quota.meter.spent) > 0:
        message = f"This request reserves {quota.room} tokens, and its tenant has {left} left of {budget}"
    renewal = time.strftime("%Y-%m-%d", time.gmtime(quota.meter.ends))
    wait_s = min(longest_wait_s, quota.meter.ends - time.time())
    return BudgetSpent(f"{message}. It is renewed on {renewal} at 00:00 UTC.", retry_after_s=wait_s)
