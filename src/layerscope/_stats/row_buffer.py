"""The in-memory buffer into which summary rows are written until the writer thread collects
them.
"""

import os
import threading
import weakref
from array import array
from collections import deque
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerscope._stats import layout as at
from layerscope._stats.dtypes import CODES, UNKNOWN, code_of
from layerscope._stats.kernel import entries
from layerscope._stats.kernel.sampled import MOST_HISTOGRAM_BYTES
from layerscope._stats.kernel.second_process import second_half
from layerscope._stats.packing import Packed
from layerscope._stats.rows import RawRows, Series
from layerscope._stats.schema import CALLS_PER_REPLICA, LAST_CALL, MOST_UNITS
from layerscope._stats.threads import KernelThreads

_PAGE_ROWS = 2048
_WITHDRAWN = -2


class _Page:
    """A preallocated block of rows and their histograms.

    Rows are only ever appended, so those already written can be read without a lock.
    """

    def __init__(self, first: int) -> None:
        self.first = first
        self.rows = np.empty((_PAGE_ROWS, at.ROW_FIELDS))
        # Sized for the worst case; the part that is never touched takes no memory.
        self.histograms = np.empty(_PAGE_ROWS * MOST_HISTOGRAM_BYTES, np.uint8)

    def histogram_start(self, index: int) -> int:
        """Return the offset of the histogram of the row with this index on the page."""
        return int(self.rows[index - 1, at.HISTOGRAM_END]) if index else 0

    def between(self, start: int, stop: int) -> RawRows:
        """Return this page's rows with numbers from ``start`` up to ``stop``, except withdrawn
        ones.
        """
        low, high = max(start - self.first, 0), min(stop - self.first, _PAGE_ROWS)
        ends = self.rows[max(low - 1, 0) : high, at.HISTOGRAM_END].astype(np.int64)
        ends = ends if low else np.concatenate([[0], ends])
        rows, sizes, data = self.rows[low:high], np.diff(ends), self.histograms[ends[0] : ends[-1]]
        return RawRows(rows, sizes, data).where(rows[:, at.SERIES] != _WITHDRAWN)


def withdraw(row: NDArray[np.float64]) -> None:
    """Mark a row that has just been added, so that it is never stored."""
    row[at.SERIES] = _WITHDRAWN


@dataclass(slots=True)
class UnitHistory:
    """For each tracked unit of one tensor, the number of calls in a row in which it was all
    zero.
    """

    streaks: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(MOST_UNITS, np.uint8))
    address: int = field(init=False)

    def __post_init__(self) -> None:
        self.address = self.streaks.ctypes.data


class UnitHistories(dict[int, UnitHistory]):
    """A layer's `UnitHistory` objects by call number, made on demand.

    Calls from `LAST_CALL` on share a row, and so share a history.
    """

    def __missing__(self, call: int) -> UnitHistory:
        beyond = call % CALLS_PER_REPLICA - LAST_CALL
        return self[call - beyond] if beyond > 0 else self.setdefault(call, UnitHistory())


class UpdateBaseline:
    """A copy of a weight's sampled elements, from which its next update is measured."""

    __slots__ = ("_memory", "address", "code", "count")

    def __init__(self, code: int, count: int, item_size: int) -> None:
        self.code, self.count = code, count
        self._memory = np.empty(min(count, at.UPDATE_SAMPLE) * item_size, np.uint8)
        self.address: int = self._memory.ctypes.data

    def remember(self, address: int) -> None:
        """Copy the sample from the weight at this address."""
        entries.remember(address, self.code, self.count, self.address)


@dataclass(slots=True)
class KeptRow:
    """A copy of a row's fields and histogram, for a tensor that is not going to be read again."""

    fields: NDArray[np.float64]
    histogram: NDArray[np.uint8]


class RowBuffer:
    """Summarises tensors in host memory into rows, and holds the rows until they are collected.

    Any thread may call it. Callers pass the address of contiguous elements, and keep them alive
    during the call. The `add` methods return whether all elements were finite.
    """

    def __init__(self) -> None:
        self.length = 0
        self.collected = 0
        self._lock = threading.RLock()
        self._pages: deque[_Page] = deque()
        self._page_end = 0
        self._scratch = np.empty(2 * at.UPDATE_SAMPLE)
        self._header = np.zeros(at.HEADER_FIELDS, np.int64)
        self._header[at.SCRATCH] = self._scratch.ctypes.data
        filling = second_half()
        self._unpack = filling.unpack
        self._header[at.WORKER] = filling.worker.address
        self._header[at.FILLER] = filling.filler.address
        self._address: int = self._header.ctypes.data
        _BUFFERS.add(self)

    @property
    def lock(self) -> AbstractContextManager[Any]:
        """The buffer's lock. Hold it around an `add` call in order to read or change the `latest`
        row.
        """
        return self._lock

    def use_threads(self, team: KernelThreads, threads: int) -> None:
        """Let the kernel read large tensors on this many threads of a pool."""
        self._header[at.LAUNCHER] = team.launcher
        self._header[at.THREADED_FROM] = team.worthwhile_from
        self._header[at.THREADS] = threads

    def add(
        self,
        step: int,
        series: Series,
        call: int,
        address: int,
        code: int,
        count: int,
        scale: float = 1.0,
        history: UnitHistory | None = None,
        units: int = 0,
        unit_stride: int = 0,
        implied_zeros: int = 0,
    ) -> bool:
        """Add the row for ``count`` elements times ``scale``. Return whether all were finite."""
        with self._lock:
            finite: bool = entries.summarize(
                self._address,
                self.length % _PAGE_ROWS or self._next_row(),
                step,
                series.index,
                call,
                address,
                code,
                count,
                count + implied_zeros,
                scale,
                units if history else 0,
                unit_stride,
                history.address if history else 0,
                series.kind == "activation",
            )
            self.length += 1
        return finite

    def add_batch(
        self, step: int, call: int, jobs: "array[int]", scale: float = 1.0, updates: bool = False
    ) -> bool:
        """Add the rows of many tensors with one call of the kernel.

        ``jobs`` holds `layout.JOB_FIELDS` integers for each tensor. With ``updates``, each row is
        that of `add_update` rather than `add`.
        """
        address, left, finite = jobs.buffer_info()[0], len(jobs) // at.JOB_FIELDS, True
        with self._lock:
            while left:
                index = self._next_row()
                length = min(left, _PAGE_ROWS - index)
                finite &= entries.summarize_batch(
                    self._address, index, step, call, address, length, scale, updates
                )
                self.length += length
                address, left = address + 8 * at.JOB_FIELDS * length, left - length
        return finite

    def add_array(
        self,
        step: int,
        series: Series,
        call: int,
        array: NDArray[np.generic],
        implied_zeros: int = 0,
    ) -> bool:
        """Add the row for a NumPy array, and for ``implied_zeros`` more zeros that it leaves
        out.
        """
        array = readable(array)
        elements = array.ctypes.data, code_of(array.dtype), array.size
        return self.add(step, series, call, *elements, implied_zeros=implied_zeros)

    def measure(self, array: NDArray[np.generic]) -> list[float]:
        """Return the fields of an array's row, without adding it to the buffer."""
        array = readable(array)
        elements = array.ctypes.data, code_of(array.dtype), array.size, array.size
        with self._lock:
            index = self._next_row()
            entries.summarize(self._address, index, 0, 0, 0, *elements, 1.0, 0, 0, 0, False)
            fields: list[float] = self._pages[-1].rows[index].tolist()
        return fields

    def latest(self, back: int = 1) -> NDArray[np.float64]:
        """Return a writable view of a row that was added since `lock` was taken; 1 is the last."""
        pages_back, index = divmod(self.length - back - self._pages[-1].first, _PAGE_ROWS)
        row: NDArray[np.float64] = self._pages[pages_back - 1].rows[index]
        return row

    def latest_of(self, step: int, series: Series) -> NDArray[np.float64] | None:
        """Return the last row if it belongs to this step and series, and otherwise None."""
        with self._lock:
            row = self.latest() if self.length > self.collected else None
        is_own = row is not None and (row[at.STEP], row[at.SERIES]) == (step, series.index)
        return row if is_own else None

    def last_rows(self, step: int, most: int) -> list[NDArray[np.float64]]:
        """Return copies of a step's uncollected last rows, newest first, without a long wait."""
        if not self._lock.acquire(timeout=1.0):
            return []
        try:
            count = min(most, self.length - self.collected)
            rows = [self.latest(back + 1).copy() for back in range(count)]
        finally:
            self._lock.release()
        return [row for row in rows if row[at.STEP] == step and row[at.SERIES] >= 0]

    def add_packed(
        self, step: int, series: Series, call: int, packed: Packed, scale: float, seen: UnitHistory
    ) -> bool:
        """Add the row for a tensor that `packing.pack` has already summarised."""
        vector = np.ascontiguousarray(packed.vector, np.float64)
        with self._lock:
            finite: bool = self._unpack(
                self._address,
                self._next_row(),
                step,
                series.index,
                call,
                vector.ctypes.data,
                CODES[packed.dtype],
                packed.stands_for,
                scale,
                packed.units,
                seen.address,
                series.kind == "activation",
            )
            self.length += 1
        return finite

    def add_update(
        self, step: int, series: Series, call: int, address: int, baseline: UpdateBaseline
    ) -> bool:
        """Add the row for a weight's change since its baseline, and refresh the baseline."""
        with self._lock:
            finite: bool = entries.summarize_update(
                self._address,
                self._next_row(),
                step,
                series.index,
                call,
                address,
                baseline.code,
                baseline.count,
                baseline.address,
            )
            self.length += 1
        return finite

    def repeat(self, step: int, series: Series, call: int, row: int) -> bool:
        """Copy row number ``row`` for another series, so that a shared tensor is read only once.

        Return False, and add nothing, if that row is not on the current page.
        """
        with self._lock:
            index = row - (self._page_end - _PAGE_ROWS)
            if index < 0 or row >= self.length or self.length == self._page_end:
                return False
            entries.repeat(self._address, self.length % _PAGE_ROWS, step, series.index, call, index)
            self.length += 1
        return True

    def keep_latest(self, step: int, series: Series) -> KeptRow | None:
        """Return a copy of the last row if it belongs to this step and series, for `add_kept`."""
        with self._lock:
            if (row := self.latest_of(step, series)) is None:
                return None
            page = self._pages[-1 if self.length > self._pages[-1].first else -2]
            start = page.histogram_start(self.length - 1 - page.first)
            return KeptRow(row.copy(), page.histograms[start : int(row[at.HISTOGRAM_END])].copy())

    def add_kept(self, step: int, series: Series, kept: KeptRow) -> None:
        """Add a kept row again, as that of another step."""
        with self._lock:
            index, page = self._next_row(), self._pages[-1]
            start, row = page.histogram_start(index), page.rows[index]
            end = start + len(kept.histogram)
            row[:], page.histograms[start:end] = kept.fields, kept.histogram
            row[at.STEP], row[at.SERIES], row[at.HISTOGRAM_END] = step, series.index, end
            self.length += 1

    def collect(self, stop: int) -> list[RawRows]:
        """Remove and return the rows before number ``stop`` that have not been collected yet."""
        with self._lock:
            stop = min(stop, self.length)
            start, self.collected = self.collected, max(stop, self.collected)
            pages = [page for page in self._pages if page.first < stop] if start < stop else []
            while self._pages and self._pages[0].first + _PAGE_ROWS <= stop:
                self._pages.popleft()
        return [page.between(start, stop) for page in pages]

    def _next_row(self) -> int:
        """Return the next row's index on the current page, starting a new page if needed."""
        if self.length == self._page_end:
            page = _Page(self.length)
            self._header[at.ROWS] = page.rows.ctypes.data
            self._header[at.HISTOGRAMS] = page.histograms.ctypes.data
            self._pages.append(page)
            self._page_end = self.length + _PAGE_ROWS
        return self.length % _PAGE_ROWS

    def _forget_other_threads(self) -> None:
        """Make the buffer usable in a forked child, where the parent's other threads do not exist.

        The child would otherwise wait for ever for the lock's holder, or for OpenMP's threads.
        """
        self._lock = threading.RLock()
        self._header[at.THREADS] = 1


def readable(array: NDArray[Any]) -> NDArray[Any]:
    """Return an array in a form that the kernel reads: contiguous, aligned and of a known type.

    Complex numbers become their magnitudes.
    """
    array = np.asarray(np.abs(array)) if array.dtype.kind == "c" else array
    if code_of(array.dtype) == UNKNOWN:
        array = array.astype(np.float64)
    if array.dtype.isnative and array.flags.c_contiguous and array.flags.aligned:
        return array
    return np.require(array, array.dtype.newbyteorder("="), ["C", "A"])


_BUFFERS: weakref.WeakSet[RowBuffer] = weakref.WeakSet()


def _after_fork() -> None:
    for sheet in _BUFFERS:
        sheet._forget_other_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
