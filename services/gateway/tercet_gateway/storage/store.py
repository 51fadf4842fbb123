"""Records of a few named fields and a list of entries that only grows. Each has an owner, and expires.

A record may be a job, which one gateway at a time holds a lease on. Every call is atomic, and safe to repeat.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tercet.runtime.errors import RequestError, StorageFull
from tercet.runtime.settings import HttpSettings

VERSION = 1
RECORD_BYTES, ENTRY_BYTES = 1024, 16
"""What each counts for beside its content."""
FULL = {
    "owner": "This key has stored all that it may (--max-stored-bytes-per-tenant); delete some responses or files.",
    "all": "The server has stored all that it may (--max-stored-bytes).",
    "redis": "Redis has no memory to spare for storing.",
}


class Key(NamedTuple):
    kind: str
    name: str  # letters and digits that a gateway chose

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}"


class Lease(NamedTuple):
    key: Key
    owner: str
    token: str


class Record(NamedTuple):
    fields: dict[str, bytes]  # those that were asked for, and that it has
    entries: list[bytes]
    length: int  # of its whole list
    is_running: bool  # it is a job that has not ended
    is_cancelled: bool


@dataclass(frozen=True)
class Write:
    key: Key
    fields: Mapping[str, bytes] = field(default_factory=dict)  # an empty value removes its field
    entries: Sequence[bytes] = ()
    at: int = 0  # the number of the first of `entries`
    expects: int | None = None  # the length that its list must have
    share: float = 1  # of the limits on bytes, that it may fill
    owner: str = ""  # with one, the record is made if there is none
    starts: str | None = None  # it is made as a job, with this token for its lease. Empty leaves it for anyone to claim
    lease: Lease | None = None  # which must still be held, on this record or another
    ends: bool = False  # the job
    despite_cancel: bool = False
    despite_limits: bool = False  # for the last words of a job that has met them
    keeps: Sequence[Key] = ()  # other records, which are to last as long as this one
    ttl_s: float = 0  # from now; by default --store-ttl


class LeaseLost(Exception):
    """Another gateway has the job, or the record is gone, or is not as its writer left it."""


class JobCancelled(Exception):
    pass


def refusal(outcome: str) -> Exception:
    if outcome == "version":
        return RequestError("It was stored by a later version of Tercet; upgrade this gateway.")
    return StorageFull(FULL[outcome]) if outcome in FULL else {"lost": LeaseLost, "cancelled": JobCancelled}[outcome]()


class Store(ABC):
    """Any call may raise `Unavailable`. A record of another owner is as good as absent."""

    def __init__(self, settings: HttpSettings) -> None:
        self.settings = settings
        self.is_up = True  # at the latest call

    async def write(self, write: Write) -> None:
        """Raises `StorageFull`, `LeaseLost` or `JobCancelled`, and has then changed nothing."""
        if not self.settings.store_ttl:
            raise StorageFull("This server stores nothing (--store-ttl).")
        await self._write(write)

    @abstractmethod
    async def _write(self, write: Write) -> None: ...

    @abstractmethod
    async def read(self, key: Key, owner: str, *fields: str, start: int = 0, count: int = 0) -> Record | None:
        """With up to `count` entries."""

    @abstractmethod
    async def delete(self, key: Key, owner: str) -> None: ...

    @abstractmethod
    async def cancel(self, key: Key, owner: str) -> None:
        """If it is a running job, its holder's writes are refused from now on, until it has taken note."""

    @abstractmethod
    async def page(self, kind: str, owner: str, after: str, count: int, *, newest_first: bool) -> list[str]:
        """Names, in order. `after` may be empty, and need not be any record's."""

    @abstractmethod
    async def claim(self, kind: str, token: str, count: int, most_each: int = 0) -> list[Lease]:
        """Jobs whose leases have run out. With `most_each`, an owner's others wait while that many of them are held."""

    @abstractmethod
    async def renew(self, lease: Lease, life_s: float) -> bool:
        """Returns whether the job is cancelled. Raises `LeaseLost`."""

    @abstractmethod
    async def stored_bytes(self) -> int: ...
