"""Bounds the bytes of the batches that are on their way for one purpose."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine


class Window:
    """Callers get their parts in the order in which they ask."""

    def __init__(self, size: int) -> None:
        self._size, self._taken = size, dict[int, int]()  # the ends of the parts, by their starts
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    @contextlib.asynccontextmanager
    async def part(self, size: int) -> AsyncIterator[int]:
        """Gives its start."""
        async with self._turn:
            while (start := self._first_fit(size)) is None:
                self._freed.clear()
                await self._freed.wait()
        self._taken[start] = start + size
        try:
            yield start
        finally:
            del self._taken[start]
            self._freed.set()

    def _first_fit(self, size: int) -> int | None:
        gaps = zip([0, *sorted(self._taken.values())], [*sorted(self._taken), self._size], strict=True)
        return next((start for start, end in gaps if end - start >= size), None)


async def side_by_side(count: int, work: Callable[[], Coroutine[None, None, None]]) -> None:
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(count):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
