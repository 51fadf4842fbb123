"""A limit on the memory that threads hold together."""

import contextlib
import ctypes
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError

_CANCEL_POLL_S = 0.25
_M_MMAP_THRESHOLD = -3


def return_freed_memory() -> None:
    """glibc would keep each thread's freed buffers for that thread, where no budget counts them."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 512 << 10)


class MemoryBudget:
    """Threads are served in the order they came, so that small needs cannot starve a large one."""

    def __init__(self, num_bytes: int) -> None:
        self._total = self._free = num_bytes
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()

    @contextlib.contextmanager
    def reserve(self, num_bytes: int, cancelled: threading.Event) -> Iterator[None]:
        """Waits until that much is free. A need beyond the whole budget is met alone."""
        if num_bytes := min(num_bytes, self._total):
            self._take(num_bytes, cancelled)
        try:
            yield
        finally:
            self._give_back(num_bytes)

    @contextlib.contextmanager
    def reserve_now(self, num_bytes: int) -> Iterator[bool]:
        """For memory that is in use already, and so gains nothing by waiting. False if it is too much."""
        with self._changed:
            taken = num_bytes if (fits := num_bytes <= self._free) else 0
            self._free -= taken
        try:
            yield fits
        finally:
            self._give_back(taken)

    def _give_back(self, num_bytes: int) -> None:
        with self._changed:
            self._free += num_bytes
            self._changed.notify_all()

    def _take(self, num_bytes: int, cancelled: threading.Event) -> None:
        with self._changed:
            self._waiting.append(waiter := object())
            try:
                while self._waiting[0] is not waiter or self._free < num_bytes:
                    if cancelled.is_set():
                        raise CancelledError
                    self._changed.wait(_CANCEL_POLL_S)
                self._free -= num_bytes
            finally:
                self._waiting.remove(waiter)
                self._changed.notify_all()
