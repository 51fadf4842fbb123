"""The calls in progress on one service. A frozen service never fails them, so they are ended from outside."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Waits:
    def __init__(self) -> None:
        self._timeouts: set[asyncio.Timeout] = set()

    def __len__(self) -> int:
        return len(self._timeouts)

    @contextlib.asynccontextmanager
    async def one(self) -> AsyncIterator[None]:
        """Raises `TimeoutError` if it is cut short."""
        async with asyncio.timeout(None) as timeout:
            self._timeouts.add(timeout)
            try:
                yield
            finally:
                self._timeouts.discard(timeout)

    def cut_short(self) -> None:
        for timeout in self._timeouts:
            if not timeout.expired():
                timeout.reschedule(0)
