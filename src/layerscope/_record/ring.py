"""A fixed block of memory, lent out in spans that come back in the order in which they left."""

import mmap
import sys
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 64
# Linux's MADV_POPULATE_WRITE, which maps many pages for the price of one fault.
_POPULATE = 23


class Ring:
    """Only pages that were used take memory, and using them again spares the page faults."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity // _ALIGNMENT * _ALIGNMENT
        # NumPy would ask for huge pages, whose first use is several times slower on some machines.
        self._memory = mmap.mmap(-1, self._capacity, access=mmap.ACCESS_COPY)
        self._spans: deque[tuple[int, int]] = deque()
        self.mapped = 0

    def could_hold(self, size: int) -> bool:
        return size <= self._capacity

    def has_room(self, size: int) -> bool:
        return self._free_start(size) is not None

    def take(self, size: int) -> NDArray[np.uint8]:
        start = self._free_start(size)
        if start is None:
            raise MemoryError(f"there is no room for {size} bytes")
        end = start + _padded(size)
        self._spans.append((start, end))
        if end > self.mapped and sys.platform == "linux":
            first, self.mapped = self.mapped // mmap.PAGESIZE * mmap.PAGESIZE, end
            with suppress(OSError):
                self._memory.madvise(_POPULATE, first, end - first)
        return np.frombuffer(self._memory, np.uint8, size, start)

    def give_back_oldest(self) -> None:
        self._spans.popleft()

    def _free_start(self, size: int) -> int | None:
        if not self._spans:
            return 0
        size, oldest, end = _padded(size), self._spans[0][0], self._spans[-1][1]
        if end <= oldest:
            return end if end + size <= oldest else None
        if end + size <= self._capacity:
            return end
        return 0 if size <= oldest else None


def _padded(size: int) -> int:
    return -(-max(size, 1) // _ALIGNMENT) * _ALIGNMENT
