"""The quantities that limits apply to. A gateway knows its own part of each, and hears the others' from Redis."""

import math
import time
from collections import deque
from dataclasses import dataclass

WINDOW_S = 60


class Meter:
    """Counts what requests hold now, such as sequences."""

    def __init__(self, key: str) -> None:
        self.key, self._own = key, 0
        self.others = 0
        self.spent = 0  # for good, and in no gateway's part. Only a budget has any
        self.others_span = 0.0, 0.0  # when the first and the last of theirs will be released

    @property
    def own(self) -> int:
        return self._own

    @property
    def total(self) -> int:
        return self.own + self.others + self.spent

    def take(self, amount: int) -> "Allocation":
        self._own += amount
        return Allocation(self, amount)

    def change(self, allocation: "Allocation", amount: int) -> None:
        self._own += amount - allocation.amount
        allocation.amount = amount

    def wait_s(self, excess: int) -> float:
        """About how long it will take for the total to fall by this much."""
        return 1


class BudgetMeter(Meter):
    """Counts a tenant's tokens in a day or a month, which `ends` at that Unix time."""

    def __init__(self, key: str, ends: int, spent: int) -> None:
        super().__init__(key)
        self.ends, self.spent = ends, spent


@dataclass(slots=True)
class _Bucket:
    ends: float
    amount: int = 0


class WindowMeter(Meter):
    """Counts what requests have taken in the last minute. What a second took counts until a minute after its end,
    so no 60 seconds can hold more than the limit."""

    def __init__(self, key: str) -> None:
        super().__init__(key)
        self._buckets: deque[_Bucket] = deque()

    @property
    def own(self) -> int:
        now = time.monotonic()
        while self._buckets and self._buckets[0].ends <= now:
            self._own -= self._buckets.popleft().amount
        return self._own

    def take(self, amount: int) -> "Allocation":
        ends = math.ceil(time.monotonic()) + WINDOW_S
        if not self._buckets or self._buckets[-1].ends != ends:
            self._buckets.append(_Bucket(ends))
        self._buckets[-1].amount += amount
        self._own += amount
        return Allocation(self, amount, self._buckets[-1])

    def change(self, allocation: "Allocation", amount: int) -> None:
        """Settles a reservation, once. What was used beyond it counts from now."""
        if amount > allocation.amount:
            self.take(amount - allocation.amount)
        elif allocation.bucket and allocation.bucket.ends > time.monotonic():
            allocation.bucket.amount += amount - allocation.amount
            self._own += amount - allocation.amount
        allocation.amount = amount

    def own_span(self) -> tuple[float, float]:
        ends = [bucket.ends for bucket in self._buckets if bucket.amount] if self.own else []
        return (ends[0], ends[-1]) if ends else (0.0, 0.0)

    def wait_s(self, excess: int) -> float:
        """Exact for this gateway's part. The others' is taken to be spread evenly over its span."""
        now, (first, last) = time.monotonic(), self.others_span
        releases = [(bucket.ends, float(bucket.amount)) for bucket in self._buckets] if self.own else []
        if self.others:
            steps = max(1, round(last - first))
            releases += [
                (first + (last - first) * step / steps, self.others / (steps + 1)) for step in range(steps + 1)
            ]
        moment, freed = now, 0.0
        for at, amount in sorted(releases):
            if freed >= excess - 1e-6:
                break
            moment, freed = at, freed + amount
        return max(0.0, moment - now)


@dataclass(slots=True)
class Allocation:
    """One request's part of a meter."""

    meter: Meter
    amount: int
    bucket: _Bucket | None = None
