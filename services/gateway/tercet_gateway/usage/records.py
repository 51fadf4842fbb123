"""What is kept of usage, and what a store of it must do. Days are UTC's, written as 2026-01-31."""

import time
from collections import Counter
from datetime import date, timedelta
from typing import NamedTuple, Protocol

DAY_S = 86400
VERSION = 1


def today() -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(time.time()))


def days_after(day: str, days: int) -> str:
    return (date.fromisoformat(day) + timedelta(days)).isoformat()


def start_of(day: str) -> int:
    """In Unix seconds."""
    return (date.fromisoformat(day) - date(1970, 1, 1)).days * DAY_S


class Period(NamedTuple):
    """A tenant's day or month, over which a budget runs."""

    tenant: str
    name: str  # 2026-01-31, or 2026-01

    @property
    def unit(self) -> str:
        return "day" if self.name.count("-") == 2 else "month"

    @property
    def ends(self) -> int:
        if self.unit == "day":
            return start_of(self.name) + DAY_S
        return start_of(days_after(f"{self.name}-01", 31)[:7] + "-01")

    @property
    def is_long_over(self) -> bool:
        return self.ends + DAY_S < time.time()


def periods(tenant: str, day: str) -> tuple[Period, Period]:
    return Period(tenant, day), Period(tenant, day[:7])


class Row(NamedTuple):
    day: str
    tenant: str
    key: str  # its name
    model: str


class Counts(NamedTuple):
    requests: int = 0
    input_tokens: int = 0  # without the cached ones
    cached_tokens: int = 0
    output_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.cached_tokens + self.output_tokens

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(int.__add__, self, other))


LastUses = dict[tuple[str, str], int]
"""Unix seconds, by tenant and key's name."""


class Batch(NamedTuple):
    """A writer numbers its batches, and sends each unchanged until it is answered."""

    writer: str
    number: int
    rows: dict[Row, Counts]
    last_uses: LastUses

    def tokens(self) -> Counter[Period]:
        tokens = Counter[Period]()
        for row, counts in self.rows.items():
            for period in periods(row.tenant, row.day):
                tokens[period] += counts.tokens
        return tokens


class Query(NamedTuple):
    first_day: str
    last_day: str
    tenant: str | None = None
    key: str | None = None
    model: str | None = None


class StoreFailed(Exception):
    """The call may or may not have had its effect."""


class UsageStore(Protocol):
    async def write(self, batch: Batch) -> dict[Period, int]:
        """Adds it, unless it has been added. Returns all the tokens of each period that it has a part in."""

    async def read(self, query: Query, most: int) -> dict[Row, Counts]:
        """It may stop once it has more than `most` rows."""

    async def last_uses(self) -> LastUses: ...

    async def aclose(self) -> None: ...
