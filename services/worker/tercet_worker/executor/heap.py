"""Tunes glibc's allocator for loading, where each tensor is made, packed and dropped in turn."""

import contextlib
import ctypes
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_LARGEST_MMAP_THRESHOLD = 32 << 20


@contextlib.contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Within it, freed memory is kept, since fresh pages cost more than filling them. At its end, all is given back."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):  # another C library
        yield
        return
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
    libc.mallopt(_TRIM_THRESHOLD, 1 << 30)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_MMAP_THRESHOLD)  # where glibc's own tuning would have ended
        libc.malloc_trim(0)
