"""Admission for one model: each request holds a lease on its sequences, and on its prompt tokens until they are read.

A gateway always knows its own leases. With Redis, one task sends it every change, in order and in batches, and renews
the leases so that only a dead gateway's expire. While Redis is away the gateway applies its share of the limits alone.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from dataclasses import dataclass, field
from itertools import islice

from tercet import store
from tercet.errors import Unavailable
from tercet_gateway.admission.ledger import Entry, Ledger, Limits, Verdict

_log = logging.getLogger(__name__)
LEASE_LIFE_S = 10.0
_BATCH = 1000
_REFUSALS = {
    Verdict.TOO_MANY_SEQUENCES: "The queue has no room for this request's sequences (--max-num-queued-reqs).",
    Verdict.TOO_MANY_TOKENS: "Too many prompt tokens are waiting (--max-num-queued-tokens).",
}


@dataclass(eq=False)
class Lease:
    sequences: int = 0
    tokens: int = 0
    id: str = field(default_factory=lambda: secrets.token_hex(12))


class Gate:
    def __init__(self, limits: Limits, ledger: Ledger | None = None, renew_s: float = LEASE_LIFE_S / 4) -> None:
        self._limits, self._ledger, self._renew_s = limits, ledger, renew_s
        self._held: set[Lease] = set()
        self._sequences = self._tokens = 0
        self._shared = ledger is not None  # Redis answered last time
        self._gateways = 1
        self._changed: dict[Lease, None] = {}
        self._asking: dict[Lease, tuple[Entry, asyncio.Future[Verdict]]] = {}
        self._wake = asyncio.Event()

    async def admit(self, sequences: int, tokens: int) -> Lease:
        """The caller must `resize` the lease to no sequences when done."""
        lease = Lease()
        entry = Entry(lease.id, sequences, tokens, asking=True)
        if self._shared:
            ruling = asyncio.get_running_loop().create_future()
            self._asking[lease] = entry, ruling
            self._wake.set()
            try:
                verdict = await ruling
            except asyncio.CancelledError:
                self.resize(lease, 0, 0)
                raise
        else:
            verdict = self._rule_alone(lease, entry)
        if verdict != Verdict.ADMITTED:
            raise Unavailable(_REFUSALS[verdict])
        return lease

    def resize(self, lease: Lease, sequences: int, tokens: int) -> None:
        self._record(lease, sequences, tokens)
        if self._shared:
            self._changed[lease] = None
            self._wake.set()

    async def run(self) -> None:
        """Only with a ledger."""
        renewal = 0.0
        while True:
            if time.monotonic() >= renewal:
                renewal = time.monotonic() + self._renew_s
                self._changed |= dict.fromkeys(self._held)
            await self.flush()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(renewal - time.monotonic()):
                    await self._wake.wait()
            self._wake.clear()

    async def flush(self) -> None:
        """Send Redis one batch of changes, and then of requests, which so never overtake a release."""
        assert self._ledger is not None
        changed = list(islice(self._changed, _BATCH))
        for lease in changed:
            del self._changed[lease]
        asking = {} if self._changed else dict(islice(self._asking.items(), _BATCH))
        entries = [Entry(lease.id, lease.sequences, lease.tokens, asking=False) for lease in changed]
        try:
            self._gateways, verdicts = await self._ledger.apply(entries + [entry for entry, _ in asking.values()])
        except store.StoreDown as error:
            self._carry_on_alone(error)
            return
        if not self._shared:
            _log.info("Redis is back, and admission is shared again")
            self._shared = True
            self._changed |= dict.fromkeys([*changed, *self._held])  # as they are now, after the wait
        for (lease, (entry, ruling)), verdict in zip(asking.items(), verdicts[len(entries) :], strict=True):
            del self._asking[lease]
            if ruling.cancelled():
                self._changed[lease] = None  # Redis may hold what nobody wants any more
                continue
            if verdict == Verdict.ADMITTED:
                self._record(lease, entry.sequences, entry.tokens)
            ruling.set_result(verdict)
        if self._changed or self._asking:
            self._wake.set()

    def _carry_on_alone(self, error: Exception) -> None:
        if self._shared:
            _log.warning("Cannot reach Redis, so admitting on 1/%d of the limits: %s", self._gateways, error)
        self._shared = False
        self._changed.clear()  # what Redis still holds expires, and what is held here is renewed
        asking, self._asking = self._asking, {}
        for lease, (entry, ruling) in asking.items():
            if not ruling.cancelled():
                ruling.set_result(self._rule_alone(lease, entry))

    def _rule_alone(self, lease: Lease, entry: Entry) -> Verdict:
        max_sequences, max_tokens = (math.ceil(limit / self._gateways) for limit in self._limits)
        if self._sequences + entry.sequences > max_sequences:
            return Verdict.TOO_MANY_SEQUENCES
        if self._tokens >= max_tokens:
            return Verdict.TOO_MANY_TOKENS
        self._record(lease, entry.sequences, entry.tokens)
        return Verdict.ADMITTED

    def _record(self, lease: Lease, sequences: int, tokens: int) -> None:
        self._sequences += sequences - lease.sequences
        self._tokens += tokens - lease.tokens
        lease.sequences, lease.tokens = sequences, tokens
        (self._held.add if sequences else self._held.discard)(lease)
