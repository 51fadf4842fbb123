"""The limits that one HTTP request meets: its tenant's as it arrives, and the fleet's once its size is known."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tercet.runtime.errors import InvalidRequest, RateLimited, StartupError, TryLater, Unavailable
from tercet.runtime.lifecycle import first_of
from tercet.runtime.redis_store import RedisStore
from tercet.runtime.settings import HttpSettings
from tercet_gateway.admission.gate import Gate
from tercet_gateway.admission.ledger import Claim, Ledger
from tercet_gateway.admission.meters import Holding, Meter
from tercet_gateway.admission.tenants import Tenant, Tenants

_OPEN_REPLY_TOKENS = 1024
"""Reserved at first for a choice that has no `max_tokens`. The whole context would shut its tenant out."""
_FURTHER_TOKENS = 64
"""Reserved at a time after that. A gateway goes by its last look at the others, so it can overshoot by this much."""
_BULK_SEQUENCES, _SPARE_PART = 64, 16
"""A request of this many sequences leaves a sixteenth of the queue free, so that bulk work cannot shut queries out."""
FLEET_REFUSALS = {
    "max_num_queued_reqs": "The queue has no room for this request's sequences (--max-num-queued-reqs).",
    "max_num_queued_tokens": "Too many prompt tokens are waiting (--max-num-queued-tokens).",
}


class Size(NamedTuple):
    sequences: int
    prompt_tokens: int
    reply_tokens: int | None  # the most, over all its sequences; None if the caller set no limit


class Admission:
    """What all visits share."""

    def __init__(self, settings: HttpSettings) -> None:
        if settings.redis_fail_closed and not settings.redis_url:
            raise StartupError("--redis-fail-closed needs --redis-url.")
        self.settings, self.tenants = settings, Tenants(settings)
        ledger = Ledger(RedisStore(settings)) if settings.redis_url else None
        self.gate = Gate(ledger, fail_closed=settings.redis_fail_closed)
        self.fleet_refusals: Counter[tuple[str, str]] = Counter()  # by model and reason
        self.tenant_refusals: Counter[tuple[str, str]] = Counter()  # by tenant and reason
        self.tenant_tokens: Counter[str] = Counter()

    async def run(self) -> None:
        await first_of(self.gate.run(), self.tenants.follow())


class Ticket:
    """A request's hold on a model's queue, and its reservation of tokens."""

    def __init__(self, admission: Admission, tenant: Tenant, holdings: Sequence[tuple[str, Holding]]) -> None:
        self._admission, self._gate, self._tenant, self._holdings = admission, admission.gate, tenant, holdings
        self._tokens = dict(holdings).get("tokens_per_minute")  # the latest part of the reservation
        self._spent_tokens = 0  # its earlier parts
        self.reserved_tokens = self._tokens.amount if self._tokens else math.inf

    def resize(self, sequences: int, unread_tokens: int) -> None:
        amounts = {"max_num_queued_reqs": sequences, "max_num_queued_tokens": unread_tokens}
        for reason, holding in self._holdings:
            if reason in amounts:
                self._gate.change(holding, amounts[reason])

    def reserve(self, tokens: int) -> bool:
        """Raise `reserved_tokens` to at least this many, if the tenant has them left."""
        assert self._tokens is not None
        meter, reserved = self._tokens.meter, self._spent_tokens + self._tokens.amount
        left = self._gate.left(meter, self._tenant.terms.tokens_per_minute or 0)
        if reserved + left < tokens:
            return False
        more = min(left, max(tokens - reserved, _FURTHER_TOKENS))
        self._spent_tokens, self._tokens, self.reserved_tokens = reserved, self._gate.take(meter, more), reserved + more
        return True

    def settle(self, used_tokens: int) -> None:
        """Only the first call counts."""
        if self._holdings:
            self._admission.tenant_tokens[self._tenant.name] += used_tokens
            self.resize(0, 0)
            if self._tokens:
                self._gate.change(self._tokens, max(0, used_tokens - self._spent_tokens))
            self._holdings = ()


class Visit:
    def __init__(self, admission: Admission, tenant: Tenant) -> None:
        self.tenant, self.arrived = tenant, time.monotonic()
        self._admission, self._gate = admission, admission.gate
        self._slot: Holding | None = None
        self._reserved = False

    async def enter(self) -> None:
        """This needs nothing of the body, so a tenant that is over its limits costs almost nothing."""
        claims = [
            Claim(self._meter(reason), amount, 1, limit, reason)
            for reason, amount in (("max_concurrent_requests", 1), ("requests_per_minute", 1), ("tokens_per_minute", 0))
            if (limit := getattr(self.tenant.terms, reason))
        ]
        if claims:
            self._slot = dict(await self._ask("", claims)).get("max_concurrent_requests")

    def leave(self) -> None:
        if self._slot:
            self._gate.change(self._slot, 0)

    async def finish(self) -> None:
        """Before the reply's end: the client's next request may go to another gateway, and must find this one gone."""
        self.leave()
        if self._slot or self._reserved:
            await self._gate.publish()

    async def screen(self, model: str, sequences: int = 1) -> None:
        """Refuse a request before it is rendered, if the queue was full at the last look and still is."""
        claims = [claim._replace(amount=0) for claim in self._fleet_claims(model, Size(sequences, 0, 0))]
        if self._gate.doubts(claims):
            await self._ask(model, claims)

    async def hold(self, model: str, sequences: int) -> Ticket:
        """A place in the queue, for a request that is costly to prepare. It must be settled before `admit`."""
        return Ticket(
            self._admission, self.tenant, await self._ask(model, self._fleet_claims(model, Size(sequences, 0, 0)))
        )

    async def admit(self, model: str, size: Size) -> Ticket:
        """The caller must settle the ticket."""
        claims = self._fleet_claims(model, size)
        if limit := self.tenant.terms.tokens_per_minute:
            is_open = size.reply_tokens is None
            if (tokens := size.prompt_tokens + (size.sequences if is_open else size.reply_tokens or 0)) > limit:
                what = "one token for each choice" if is_open else "max_tokens"
                raise InvalidRequest(
                    f"The prompt and {what} come to {tokens} tokens; this key may use {limit} a minute."
                )
            if is_open:  # the whole of a small limit could be had only after an idle minute
                tokens = max(
                    tokens, min(limit, size.prompt_tokens + min(size.sequences * _OPEN_REPLY_TOKENS, limit // 2))
                )
            claims.insert(0, Claim(self._meter("tokens_per_minute"), tokens, tokens, limit, "tokens_per_minute"))
            self._reserved = True
        return Ticket(self._admission, self.tenant, await self._ask(model, claims))

    def headers(self) -> list[tuple[bytes, bytes]]:
        """OpenAI's, for the limits that the tenant has."""
        headers = []
        for unit in ("requests", "tokens"):
            if limit := getattr(self.tenant.terms, f"{unit}_per_minute"):
                meter = self._meter(f"{unit}_per_minute")
                left, reset = max(0, self._gate.left(meter, limit)), f"{math.ceil(meter.wait_s(meter.total))}s"
                for name, value in (("limit", limit), ("remaining", left), ("reset", reset)):
                    headers.append((f"x-ratelimit-{name}-{unit}".encode(), str(value).encode()))
        return headers

    def _meter(self, reason: str) -> Meter:
        kind = reason.removeprefix("max_").replace("_", "-")
        return self._gate.meter(kind, self.tenant.name, windowed=reason.endswith("_per_minute"))

    def _fleet_claims(self, model: str, size: Size) -> list[Claim]:
        """A prompt needs room for one token only, or one that is longer than the limit could never run."""
        claims = []
        for reason, kind, amount, room in (
            ("max_num_queued_reqs", "sequences", size.sequences, size.sequences),
            ("max_num_queued_tokens", "prompt-tokens", size.prompt_tokens, 1),
        ):
            whole, limit = self._gate.meter(kind, model), getattr(self._admission.settings, reason)
            if size.sequences >= _BULK_SEQUENCES:  # but it may always have an empty queue to itself
                room = max(room, min(limit, amount + limit // _SPARE_PART))
            claims.append(Claim(whole, amount, room, limit, reason))
            if self._admission.tenants.several:
                part = self._gate.meter(kind, model, self.tenant.name)
                claims.append(Claim(part, amount, room, limit, reason, whole))
        return claims

    async def _ask(self, model: str, claims: list[Claim]) -> list[tuple[str, Holding]]:
        if isinstance(ruling := await self._gate.rule(claims), Claim):
            raise self._refusal(model, ruling)
        return [(claim.reason, holding) for claim, holding in zip(claims, ruling, strict=True)]

    def _refusal(self, model: str, claim: Claim) -> TryLater:
        if claim.reason in FLEET_REFUSALS:
            self._admission.fleet_refusals[model, claim.reason] += 1
            return Unavailable(FLEET_REFUSALS[claim.reason])
        self._admission.tenant_refusals[self.tenant.name, claim.reason] += 1
        limit = f"its limit of {claim.limit} {claim.reason.removeprefix('max_').replace('_', ' ')}"
        left = self._gate.left(claim.meter, claim.limit)
        message = f"This key has reached {limit}."
        if 0 < left < claim.room:
            message = f"This request reserves {claim.room} tokens, and its key has {left} left of {limit}."
        return RateLimited(message, retry_after_s=claim.meter.wait_s(max(1, claim.room - left)))
