"""Memory for the cpu kernels: huge pages for what is streamed, and reusable buffers for a recorded step."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from torch import Tensor

_SLAB_BYTES = 256 << 20
_LINE_BYTES = 64
_TOUCH_BYTES = 2 << 20  # a huge page


def huge_pages(size: int) -> Tensor:
    """Zeroed bytes that take up memory only once touched. Huge pages spare a stream of weights its TLB misses."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # the system has none
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Arena:
    """Lays tensors end to end on huge pages, which most matrices are too small to fill alone."""

    def __init__(self) -> None:
        self._free = self._untouched = torch.empty(0, dtype=torch.uint8)
        self._touches = deque[tuple[int, Future[Tensor]]]()  # each with its page's address
        self._toucher = ThreadPoolExecutor(1)

    def expect(self, size: int) -> None:
        """Have a thread touch this many bytes ahead. On a virtual machine that takes longer than filling them."""
        self._free = huge_pages(size + _SLAB_BYTES)
        self._untouched = self._free[:size]
        self._touch_ahead()

    def _touch_ahead(self) -> None:
        """By a slab at most, which bounds what a high estimate wastes, and how long a failed start takes to exit."""
        start = self._free.data_ptr()
        while len(self._untouched) and (address := self._untouched.data_ptr()) < start + _SLAB_BYTES:
            page, self._untouched = self._untouched[:_TOUCH_BYTES], self._untouched[_TOUCH_BYTES:]
            if address >= start:
                self._touches.append((address, self._toucher.submit(page[:: mmap.PAGESIZE].zero_)))

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        touches = []
        while self._touches and self._touches[0][0] < self._free.data_ptr() + size:
            touches.append(self._touches.popleft()[1])
        wait([touch for touch in touches if not touch.cancel()])  # none may write once the block is given out
        if size > len(self._free):
            self._free, self._untouched = huge_pages(max(size, _SLAB_BYTES)), self._untouched[:0]
        block, self._free = self._free[:size], self._free[size + -size % _LINE_BYTES :]
        self._touch_ahead()
        return block.view(dtype).view(shape)


class ActivationPool:
    """Buffers for a step that is being recorded. One is used again once the model has dropped its last reference."""

    def __init__(self) -> None:
        self._arena = Arena()
        self._idle: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)

    def allocate(self, rows: int, width: int) -> Tensor:
        idle = self._idle[rows, width]
        # Rows an odd number of cache lines apart never compete for the same sets of the cache.
        line = _LINE_BYTES // 4
        stride = (math.ceil(width / line) | 1) * line
        buffer = idle.pop() if idle else self._arena.allocate((rows, stride), torch.float32)
        view = buffer[:, :width]
        weakref.finalize(view, idle.append, buffer)
        return view
