"""The limits that one request meets: its tenant's as it arrives, and the fleet's once its size is known."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVarTuple

from tercet.runtime.errors import InvalidRequest, RateLimited, StartupError, TryLater, Unavailable
from tercet.runtime.lifecycle import first_of
from tercet.runtime.redis_store import RedisStore
from tercet.runtime.settings import HttpSettings
from tercet_gateway.admission import budgets
from tercet_gateway.admission.budgets import BUDGETS, Budgets
from tercet_gateway.admission.leases import LEASE_LIFE_S, LeaseStore, QuotaRequest
from tercet_gateway.admission.limiter import Limiter
from tercet_gateway.admission.meters import Allocation, Meter
from tercet_gateway.admission.tenants import Tenant, Tenants
from tercet_gateway.usage.ledger import Ledger
from tercet_gateway.usage.records import Counts, Row, today

_Usage = TypeVarTuple("_Usage")
_OPEN_REPLY_TOKENS = 1024
"""Reserved at first for a choice that has no `max_tokens`. The whole context would shut its tenant out."""
_FURTHER_TOKENS = 64
"""Reserved at a time after that. A gateway goes by its last look at the others, so it can overshoot by this much."""
_OPEN_REPLY_PART = 16
"""Such a request reserves at first no more than a sixteenth of what is left of a budget, so that others get in."""
_BATCH_WAIT_S = 30
"""After which a batch's line tries a spent budget again, since the budget may have been raised."""
_LARGE_REQUEST_SEQUENCES, _SPARE_PART = 64, 16
"""A request of this many sequences leaves a sixteenth of the queue free, so that bulk work cannot shut queries out."""
FLEET_REFUSALS = {
    "max_num_queued_reqs": "The queue has no room for this request's sequences (--max-num-queued-reqs).",
    "max_num_queued_tokens": "Too many prompt tokens are waiting (--max-num-queued-tokens).",
}


class RequestSize(NamedTuple):
    sequences: int
    prompt_tokens: int
    reply_tokens: int | None  # the most, over all its sequences; None if the caller set no limit


def check_settings(settings: HttpSettings) -> None:
    if settings.redis_fail_closed and not settings.redis_url:
        raise StartupError("--redis-fail-closed needs --redis-url.")


class AdmissionController:
    """What all requests' admissions share."""

    def __init__(self, settings: HttpSettings, limiter: Limiter | None = None) -> None:
        check_settings(settings)
        self.settings, self.tenants = settings, Tenants(settings)
        self.limiter = limiter or Limiter(
            LeaseStore(RedisStore(settings)) if settings.redis_url else None, fail_closed=settings.redis_fail_closed
        )
        self.ledger = Ledger(settings)
        self.budgets = Budgets(self.limiter, self.ledger)
        self.fleet_refusals: Counter[tuple[str, str]] = Counter()  # by model and reason
        self.tenant_refusals: Counter[tuple[str, str]] = Counter()  # by tenant and reason
        self.tenant_tokens: Counter[str] = Counter()

    def count_tokens(self, tenant: str, tokens: int) -> None:
        self.tenant_tokens[tenant] += tokens

    async def run(self) -> None:
        """The limiter stops last, so that it leaves no lease on what the ledger's last write has made spent."""
        limiting = asyncio.create_task(self.limiter.run())
        try:
            await first_of(asyncio.shield(limiting), self.ledger.run(), self.tenants.follow())
        finally:
            limiting.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await limiting


class Permit:
    """A request's hold on a model's queue, and its reservation of tokens."""

    def __init__(
        self,
        controller: AdmissionController,
        admission: "RequestAdmission",
        allocations: Sequence[tuple[str, Allocation]],
    ) -> None:
        self._controller, self._limiter, self._admission = controller, controller.limiter, admission
        self._tenant, self._allocations = admission.tenant, allocations
        # The latest part of the reservation under each limit on tokens, and what the minute's earlier parts come to.
        self._tokens = {reason: part for reason, part in allocations if reason.startswith("tokens_per_")}
        self._spent_tokens = 0
        self.reserved_tokens = min(map(self._reserved, self._tokens), default=math.inf)

    def resize(self, sequences: int, unread_tokens: int) -> None:
        amounts = {"max_num_queued_reqs": sequences, "max_num_queued_tokens": unread_tokens}
        for reason, allocation in self._allocations:
            if reason in amounts:
                self._limiter.change(allocation, amounts[reason])

    def reserve(self, tokens: int) -> bool:
        """Raise `reserved_tokens` to at least this many, if the tenant has them left."""
        further = {}
        for reason, part in self._tokens.items():
            if (lacking := tokens - self._reserved(reason)) > 0:
                further[reason] = max(lacking, _FURTHER_TOKENS)
                if not self._admission.overdraws:
                    if (left := self._limiter.left(part.meter, getattr(self._tenant.config, reason))) < lacking:
                        return False
                    further[reason] = min(left, further[reason])
        for reason, more in further.items():
            part = self._tokens[reason]
            if reason in BUDGETS:
                self._limiter.change(part, part.amount + more)
            else:
                self._spent_tokens += part.amount
                self._tokens[reason] = self._limiter.take(part.meter, more)
        self.reserved_tokens = min(map(self._reserved, self._tokens))
        return True

    def release(self, used_tokens: int) -> None:
        """Only the first call counts."""
        if self._allocations:
            self._admission.charge(self._controller.count_tokens, self._tenant.name, used_tokens)
            self.resize(0, 0)
            for reason, part in self._tokens.items():
                if reason in BUDGETS:
                    self._hold_until_billed(part, used_tokens)
                else:
                    self._limiter.change(part, max(0, used_tokens - self._spent_tokens))
            self._allocations = ()

    def _reserved(self, reason: str) -> int:
        return self._tokens[reason].amount + (0 if reason in BUDGETS else self._spent_tokens)

    def _hold_until_billed(self, part: Allocation, used_tokens: int) -> None:
        """Deferred work is billed once its result is stored, or never if another gateway does it again."""
        self._limiter.change(part, used_tokens)
        self._admission.charge(self._limiter.change, part, 0)
        if part.amount:
            asyncio.get_running_loop().call_later(LEASE_LIFE_S, self._limiter.change, part, 0)


class RequestAdmission:
    def __init__(
        self, controller: AdmissionController, tenant: Tenant, *, defers: bool = False, overdraws: bool = False
    ) -> None:
        """With `defers`, usage is charged only by `settle`. That is for work which another gateway may do again."""
        self.overdraws = overdraws  # its reply goes on beyond its tenant's tokens, and later requests wait the longer
        self._charges: list[Callable[[], None]] | None = [] if defers else None
        self.tenant, self.arrived = tenant, time.monotonic()
        self._controller, self._limiter = controller, controller.limiter
        self._day = today()  # whose budget it draws on and whose usage it is, whenever it ends
        self._slot: Allocation | None = None
        self._reserved = self._is_recorded = False
        if tenant.key_name and not defers:
            controller.ledger.note_use(tenant.name, tenant.key_name)

    def detached(self) -> "RequestAdmission":
        """For work that outlasts this request. It takes the request's slot with it, and defers."""
        own = RequestAdmission(self._controller, self.tenant, defers=True)
        own._slot, self._slot = self._slot, None
        return own

    def later_part(self) -> "RequestAdmission":
        """For more work of this request, which is admitted and timed apart. In usage it adds only its tokens."""
        part = RequestAdmission(self._controller, self.tenant)
        part._day, part._is_recorded = self._day, True
        return part

    def charge(self, count: Callable[[*_Usage], None], *usage: *_Usage) -> None:
        if self._charges is None:
            count(*usage)
        else:
            self._charges.append(lambda: count(*usage))

    def record(self, model: str, input_tokens: int, cached_tokens: int, output_tokens: int) -> None:
        """A request counts as one however often it goes to a worker, and as none if it uses no token."""
        if (counts := Counts(int(not self._is_recorded), input_tokens, cached_tokens, output_tokens)).tokens:
            self._controller.ledger.record(Row(self._day, self.tenant.name, self.tenant.key_name, model), counts)
            self._is_recorded = True

    def settle(self) -> None:
        """And from now on, charge at once."""
        charges, self._charges = self._charges or [], None
        for charge in charges:
            charge()

    async def enter(self) -> None:
        """This needs nothing of the body, so a tenant that is over its limits costs almost nothing."""
        quotas = [
            QuotaRequest(self._meter(reason), amount, 1, limit, reason)
            for reason, amount in (("max_concurrent_requests", 1), ("requests_per_minute", 1), ("tokens_per_minute", 0))
            if (limit := getattr(self.tenant.config, reason))
        ]
        if quotas:
            self._slot = dict(await self._acquire("", quotas)).get("max_concurrent_requests")

    def leave(self) -> None:
        if self._slot:
            self._limiter.change(self._slot, 0)

    async def finish(self) -> None:
        """Before the reply's end: the client's next request may go to another gateway, and must find this one gone."""
        self.leave()
        if self._slot or self._reserved:
            await self._limiter.publish()

    async def precheck(self, model: str, sequences: int = 1) -> None:
        """Refuse a request before it is rendered, if at the last look and still now a budget or the queue is full."""
        await self._check_budgets()
        quotas = [quota._replace(amount=0) for quota in self._queue_quotas(model, RequestSize(sequences, 0, 0))]
        if self._limiter.would_refuse(quotas):
            await self._acquire(model, quotas)

    async def hold(self, model: str, sequences: int) -> Permit:
        """A place in the queue, for a request that is costly to prepare. It must be released before `admit`."""
        await self._check_budgets()
        quotas = self._queue_quotas(model, RequestSize(sequences, 0, 0))
        return Permit(self._controller, self, await self._acquire(model, quotas))

    async def admit(self, model: str, size: RequestSize) -> Permit:
        """The caller must release the permit."""
        quotas, is_open = self._queue_quotas(model, size), size.reply_tokens is None
        tokens = least = size.prompt_tokens + (size.sequences if is_open else size.reply_tokens or 0)
        for unit in ("minute", "day", "month"):
            if (limit := getattr(self.tenant.config, f"tokens_per_{unit}")) and least > limit:
                what = "one token for each choice" if is_open else "max_tokens"
                raise InvalidRequest(
                    f"The prompt and {what} come to {least} tokens; this key may use {limit} a {unit}."
                )
        if limit := self.tenant.config.tokens_per_minute:
            if is_open:  # the whole of a small limit could be had only after an idle minute
                reply_tokens = min(size.sequences * _OPEN_REPLY_TOKENS, limit // 2)
                tokens = max(tokens, min(limit, size.prompt_tokens + reply_tokens))
            quotas.insert(0, QuotaRequest(self._meter("tokens_per_minute"), tokens, tokens, limit, "tokens_per_minute"))
            self._reserved = True
        if needed := list(self._controller.budgets.quotas(self.tenant, self._day, least)):
            self._reserved = True
            wanted = [self._with_open_reply(quota, size.sequences) for quota in needed] if is_open else needed
            return Permit(self._controller, self, await self._acquire(model, wanted + quotas, needed + quotas))
        return Permit(self._controller, self, await self._acquire(model, quotas))

    def _with_open_reply(self, budget: QuotaRequest, sequences: int) -> QuotaRequest:
        part = self._limiter.left(budget.meter, budget.limit) // _OPEN_REPLY_PART
        tokens = budget.amount + max(0, min(sequences * (_OPEN_REPLY_TOKENS - 1), part))
        return budget._replace(amount=tokens, room=tokens)

    async def _check_budgets(self) -> None:
        """Not in `enter`, or a spent budget would refuse for weeks what takes no tokens, such as cancelling a batch."""
        quotas = self._controller.budgets.quotas(self.tenant, self._day, 1)
        if spent := [quota._replace(amount=0) for quota in quotas if budgets.is_spent(quota)]:
            await self._acquire("", spent)

    def rate_limits(self) -> Iterator[tuple[str, str]]:
        """Where the tenant stands with each of its limits for a minute, by OpenAI's names."""
        for unit in ("requests", "tokens"):
            if limit := getattr(self.tenant.config, f"{unit}_per_minute"):
                meter = self._meter(f"{unit}_per_minute")
                yield f"limit-{unit}", str(limit)
                yield f"remaining-{unit}", str(max(0, self._limiter.left(meter, limit)))
                yield f"reset-{unit}", f"{math.ceil(meter.wait_s(meter.total))}s"

    def _meter(self, reason: str) -> Meter:
        kind = reason.removeprefix("max_").replace("_", "-")
        return self._limiter.meter(kind, self.tenant.name, windowed=reason.endswith("_per_minute"))

    def _queue_quotas(self, model: str, size: RequestSize) -> list[QuotaRequest]:
        """A prompt needs room for one token only, or one that is longer than the limit could never run."""
        quotas = []
        for reason, kind, amount, room in (
            ("max_num_queued_reqs", "sequences", size.sequences, size.sequences),
            ("max_num_queued_tokens", "prompt-tokens", size.prompt_tokens, 1),
        ):
            whole, limit = self._limiter.meter(kind, model), getattr(self._controller.settings, reason)
            if size.sequences >= _LARGE_REQUEST_SEQUENCES:  # but it may always have an empty queue to itself
                room = max(room, min(limit, amount + limit // _SPARE_PART))
            quotas.append(QuotaRequest(whole, amount, room, limit, reason))
            if self._controller.tenants.several:
                part = self._limiter.meter(kind, model, self.tenant.name)
                quotas.append(QuotaRequest(part, amount, room, limit, reason, whole))
        return quotas

    async def _acquire(
        self, model: str, quotas: list[QuotaRequest], least: list[QuotaRequest] | None = None
    ) -> list[tuple[str, Allocation]]:
        """`least` is tried if a budget has no room."""
        result = await self._limiter.acquire(quotas)
        if least and isinstance(result, QuotaRequest) and result.reason in BUDGETS:
            await self._controller.budgets.catch_up(self.tenant, self._day)
            result = await self._limiter.acquire(quotas := least)
        if isinstance(result, QuotaRequest):
            raise self._refusal(model, result)
        return [(quota.reason, allocation) for quota, allocation in zip(quotas, result, strict=True)]

    def _refusal(self, model: str, quota: QuotaRequest) -> TryLater:
        if quota.reason in FLEET_REFUSALS:
            self._controller.fleet_refusals[model, quota.reason] += 1
            return Unavailable(FLEET_REFUSALS[quota.reason])
        self._controller.tenant_refusals[self.tenant.name, quota.reason] += 1
        if quota.reason in BUDGETS:
            return budgets.refusal(quota, _BATCH_WAIT_S if self.overdraws else math.inf)
        limit = f"its limit of {quota.limit} {quota.reason.removeprefix('max_').replace('_', ' ')}"
        left = self._limiter.left(quota.meter, quota.limit)
        message = f"This key has reached {limit}."
        if 0 < left < quota.room:
            message = f"This request reserves {quota.room} tokens, and its key has {left} left of {limit}."
        return RateLimited(message, retry_after_s=quota.meter.wait_s(max(1, quota.room - left)))
