"""The store of a gateway that has no Redis. It follows `store.lua`."""

import heapq
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tercet.runtime.settings import HttpSettings
from tercet_gateway.storage.store import ENTRY_BYTES, RECORD_BYTES, Key, Lease, Record, Store, Write, refusal


@dataclass
class _Stored:
    owner: str
    fields: dict[str, bytes] = field(default_factory=dict)
    entries: list[bytes] = field(default_factory=list)
    size: int = 0
    expires: float = 0
    token: str | None = None
    is_cancelled: bool = False


class MemoryStore(Store):
    def __init__(self, settings: HttpSettings) -> None:
        super().__init__(settings)
        self._records: dict[Key, _Stored] = {}
        self._names = defaultdict[tuple[str, str], set[str]](set)  # by kind and owner
        self._leases: dict[Key, float] = {}  # when that of each running job runs out
        self._expiries: list[tuple[float, Key]] = []  # a heap. A record may have been given longer since
        self._bytes, self._total = Counter[str](), 0

    async def _write(self, write: Write) -> None:
        self._sweep()
        if lease := write.lease:
            job = self._records.get(lease.key)
            if job is None or job.token != lease.token or not (lease.key in self._leases or write.ends):
                raise refusal("lost")
            if job.is_cancelled and not write.despite_cancel:
                raise refusal("cancelled")
        is_new = write.key not in self._records
        record = _Stored(write.owner) if is_new else self._records[write.key]
        entries = write.entries if len(record.entries) == write.at else ()
        if write.expects not in (None, len(record.entries)):
            raise refusal("lost")
        if not record.owner or (write.entries and not entries and len(record.entries) < write.at + len(write.entries)):
            raise refusal("lost")
        growth = RECORD_BYTES * is_new + sum(ENTRY_BYTES + len(entry) for entry in entries)
        growth += sum(len(value) - len(record.fields.get(name, b"")) for name, value in write.fields.items())
        if growth > 0 and not write.despite_limits:
            if self._bytes[record.owner] + growth > write.share * self.settings.max_stored_bytes_per_tenant:
                raise refusal("owner")
            if self._total + growth > write.share * self.settings.max_stored_bytes:
                raise refusal("all")

        now = time.monotonic()
        record.fields = {name: value for name, value in {**record.fields, **write.fields}.items() if value}
        record.entries += entries
        self._count(record, growth)
        expires = now + (write.ttl_s or self.settings.store_ttl)
        if is_new or expires < record.expires:
            heapq.heappush(self._expiries, (expires, write.key))
        record.expires = expires
        for kept in filter(None, map(self._records.get, write.keeps)):
            kept.expires = max(kept.expires, expires)
        if is_new:
            self._records[write.key] = record
            self._names[write.key.kind, record.owner].add(write.key.name)
            if write.starts is not None:
                record.token = write.starts
                self._leases[write.key] = now + self.settings.takeover_timeout * bool(write.starts)
        if write.ends:
            self._leases.pop(write.key, None)

    async def read(self, key: Key, owner: str, *fields: str, start: int = 0, count: int = 0) -> Record | None:
        if (record := self._own(key, owner)) is None:
            return None
        found = {name: record.fields[name] for name in fields if name in record.fields}
        entries = record.entries[start : start + count]
        return Record(found, entries, len(record.entries), key in self._leases, record.is_cancelled)

    async def delete(self, key: Key, owner: str) -> None:
        if self._own(key, owner):
            self._remove(key)

    async def cancel(self, key: Key, owner: str) -> None:
        if (record := self._own(key, owner)) and key in self._leases:
            record.is_cancelled = True

    async def page(self, kind: str, owner: str, after: str, count: int, *, newest_first: bool) -> list[str]:
        self._sweep()
        names = (
            one
            for one in self._names.get((kind, owner), ())
            if not after or (one < after if newest_first else one > after)
        )
        return (heapq.nlargest if newest_first else heapq.nsmallest)(count, names)

    async def claim(self, kind: str, token: str, count: int, most_each: int = 0) -> list[Lease]:
        self._sweep()
        now = time.monotonic()
        jobs = [(key, self._records[key], ends) for key, ends in self._leases.items() if key.kind == kind]
        held, claimed = Counter(job.owner for _, job, ends in jobs if ends > now), list[Lease]()
        for key, job, ends in jobs:
            if ends <= now and len(claimed) < count and (job.is_cancelled or not 0 < most_each <= held[job.owner]):
                job.token, self._leases[key] = token, now + self.settings.takeover_timeout
                held[job.owner] += 1
                claimed.append(Lease(key, job.owner, token))
        return claimed

    async def renew(self, lease: Lease, life_s: float) -> bool:
        if lease.key not in self._leases or (record := self._records[lease.key]).token != lease.token:
            raise refusal("lost")
        self._leases[lease.key] = time.monotonic() + life_s
        return record.is_cancelled

    async def stored_bytes(self) -> int:
        self._sweep()
        return self._total

    def _own(self, key: Key, owner: str) -> _Stored | None:
        self._sweep()
        return record if (record := self._records.get(key)) and record.owner == owner else None

    def _count(self, record: _Stored, growth: int) -> None:
        record.size += growth
        self._bytes[record.owner] += growth
        self._total += growth

    def _remove(self, key: Key) -> None:
        record = self._records.pop(key)
        self._count(record, -record.size)
        self._leases.pop(key, None)
        self._names[key.kind, record.owner].remove(key.name)

    def _sweep(self) -> None:
        now = time.monotonic()
        if len(self._expiries) > 2 * len(self._records) + 16:  # those of deleted records would pile up
            self._expiries = sorted((record.expires, key) for key, record in self._records.items())
        while self._expiries and self._expiries[0][0] <= now:
            _, key = heapq.heappop(self._expiries)
            if (record := self._records.get(key)) and record.expires <= now:
                self._remove(key)
            elif record:
                heapq.heappush(self._expiries, (record.expires, key))
