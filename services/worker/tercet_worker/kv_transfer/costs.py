"""Whether fetching a prefix from another worker is quicker than computing it, by what each has lately taken here."""

import time

_DECAY = 0.9
_MIN_PREFILL_ROWS = 64
_RETRY_S = 60
"""After this long without a fetch, one is made anyway, since the last may only have been unlucky."""


class _Rate:
    def __init__(self) -> None:
        self._amount = self._seconds = 0.0

    def observe(self, amount: float, seconds: float) -> None:
        self._amount, self._seconds = _DECAY * self._amount + amount, _DECAY * self._seconds + seconds

    def seconds_for(self, amount: float) -> float | None:
        return amount * self._seconds / self._amount if self._amount else None


class FetchCosts:
    def __init__(self) -> None:
        self._tokens, self._bytes, self._fetched_at = _Rate(), _Rate(), 0.0

    def observe_step(self, num_rows: int, seconds: float) -> None:
        if num_rows >= _MIN_PREFILL_ROWS:
            self._tokens.observe(num_rows, seconds)

    def observe_fetch(self, num_bytes: int, seconds: float) -> None:
        self._bytes.observe(num_bytes, seconds)
        self._fetched_at = time.monotonic()

    def favours_fetching(self, num_bytes: int, num_tokens: int) -> bool:
        fetching, computing = self._bytes.seconds_for(num_bytes), self._tokens.seconds_for(num_tokens)
        is_unknown = time.monotonic() > self._fetched_at + _RETRY_S
        return fetching is None or computing is None or is_unknown or fetching < computing
