"""Brings rows and numbers from an accelerator to the host, without making the training wait.

On an accelerator, a tensor is summarised where it is. The training thread (`PendingDeviceRows`)
starts one copy of a step's results to the host. A background thread (`DeviceRowCollector`) waits
for it, makes the rows, and puts them among the host's own rows in the order of observation.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, Protocol

from layerscope._record.boundary import ErrorBoundary
from layerscope._record.metrics import as_number
from layerscope._stats.row_buffer import RowBuffer
from layerscope._stats.rows import RawRows, Series

# Training waits once this many transfers are under way, so that memory stays bounded.
_MOST_TRANSFERS = 32
_PATIENCE_SECONDS = 600.0


class DeviceReader(Protocol):
    """What a framework provides to get values off its device without waiting for it."""

    def holds(self, value: object) -> bool:
        """Tell whether a value is on a device, so that reading it now would mean waiting."""

    def defer(self, action: Callable[..., None], values: Sequence[Any]) -> None:
        """Have the background thread call ``action`` with the values as floats.

        The call comes once the rows that were observed before it have been made.
        """

    def add_number(self, step: int, series: Series, call: int, value: Any) -> None:
        """Add the row of a single number that is on the device."""

    def ship(self) -> None:
        """Start copying all that has been observed to the host."""


@dataclass
class _RowPositions:
    """Where a transfer's rows belong among the rows that were made on the host."""

    # How many rows the host's buffer had as the transfer was opened, and as each row was observed.
    floor: int
    places: list[int] = field(default_factory=list)
    has_rows: bool = False


@dataclass
class RowTransfer:
    """One copy from a device to the host: some rows of a step, and actions to run after them."""

    step: int
    positions: _RowPositions
    actions: list[Callable[[], None]] = field(default_factory=list)

    @property
    def places(self) -> list[int]:
        """For each of its rows, how many rows the host had when it was observed."""
        return self.positions.places


class PendingDeviceRows:
    """The training thread's handle on the rows and numbers that are still on a device.

    Without a device, every action is simply run at once.
    """

    def __init__(self, host: RowBuffer, boundary: ErrorBoundary) -> None:
        self.reader: DeviceReader | None = None
        # Whether anything has come from a device.
        self.in_use = False
        # What the recorder's work has cost the device since `take_device_seconds`.
        self._device_seconds = 0.0
        # The latest step that was timed by the device's own clock, and its time.
        self.timed_step = -1, 0.0
        # Called for a row that is not finite, with its step, its series and whether it has a NaN.
        self.on_non_finite: Callable[[int, Series, bool], None] | None = None
        # Whether a gradient or an update has arrived that is not finite. The session resets it.
        self.has_nan = False
        # The latest step of which everything has arrived.
        self.last_step = -1
        self._boundary = boundary.sibling()
        self.arrivals = DeviceRowCollector(host, self._boundary)
        self.arrivals.ship = self._boundary.guard_weakly("statistics", self.ship)

    def holds(self, value: object) -> bool:
        """Tell whether a value is on a device, so that reading it now would mean waiting."""
        return self.reader is not None and self.reader.holds(value)

    def when_known(self, action: Callable[..., None], *values: Any) -> None:
        """Call ``action`` with the values as floats: now if none is on a device, and else later."""
        if any(map(self.holds, values)):
            self.after_rows(action, *values)
        else:
            action(*map(as_number, values))

    def after_rows(self, action: Callable[..., None], *values: Any) -> None:
        """As `when_known`, but always after the rows that have been observed so far are made."""
        if self.reader and (self.in_use or any(map(self.holds, values))):
            self.reader.defer(action, values)
        else:
            action(*map(as_number, values))

    def end_step(self, step: int) -> None:
        """Start the step's last transfer. `last_step` moves on once it has arrived."""
        if self.reader and self.in_use:
            self.after_rows(partial(setattr, self, "last_step", step))
            self.reader.ship()

    def charge(self, step: int, device_seconds: float) -> None:
        """Add to the time that a step's summaries have cost the device."""
        self._device_seconds += device_seconds

    def take_device_seconds(self) -> float:
        """Return what has been charged since the last call. Call it from `after_rows`."""
        seconds, self._device_seconds = self._device_seconds, 0.0
        return seconds

    def open(self, step: int) -> RowTransfer:
        """Begin a transfer. Until it arrives, the host's later rows are held back from the run."""
        self.in_use = True
        return RowTransfer(step, self.arrivals.expect())

    def send(self, transfer: RowTransfer, make_rows: Callable[[RowBuffer], None]) -> None:
        """Hand a transfer whose copy has started to the background thread.

        ``make_rows`` waits for the copy, and appends to the transfer's ``places`` for each row that
        it adds.
        """
        self.arrivals.add(transfer, make_rows)

    def ship(self) -> None:
        """Start copying all that has been observed to the host."""
        if self.reader and self.in_use:
            self.reader.ship()

    def catch_up(self) -> None:
        """Wait until all that has been observed has reached the host."""
        self._boundary.guard("statistics", self.ship)()
        self.arrivals.catch_up()

    def detach(self) -> None:
        """Send what is left on the device, and drop the references to the framework."""
        self._boundary.guard("statistics", self.ship)()
        self.reader = self.on_non_finite = None


class DeviceRowCollector:
    """Makes the rows of arrived transfers on a thread, and merges them with the host's rows.

    Background threads hold it, so it refers to the model only while a transfer is under way.
    """

    def __init__(self, host: RowBuffer, boundary: ErrorBoundary) -> None:
        self.cpu_seconds = 0.0
        self.ship: Callable[[], object] = lambda: None
        self._host, self._boundary = host, boundary
        # None until something has come from a device.
        self._buffer: RowBuffer | None = None
        self._positions: deque[_RowPositions] = deque()
        self._transfers: deque[tuple[RowTransfer, Callable[[RowBuffer], None]]] = deque()
        self._changed = threading.Condition()
        self._stopping = False

    @property
    def waiting(self) -> int:
        """The number of rows that have arrived and have not been collected."""
        return self._buffer.length - self._buffer.collected if self._buffer else 0

    def expect(self) -> _RowPositions:
        """Reserve the place of a new transfer's rows. The first call starts the thread."""
        if self._buffer is None:
            self._buffer = RowBuffer()
            name, arguments = "layerscope-device", (self._buffer,)
            threading.Thread(target=self._run, name=name, args=arguments, daemon=True).start()
        self._positions.append(positions := _RowPositions(self._host.length))
        return positions

    def add(self, transfer: RowTransfer, make_rows: Callable[[RowBuffer], None]) -> None:
        """Queue a transfer for the thread, first waiting if too many are under way."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._transfers) < _MOST_TRANSFERS)
            self._transfers.append((transfer, make_rows))
            self._changed.notify_all()

    def catch_up(self) -> None:
        """Copy the pending rows from the device and wait. On a timeout they are reported lost."""
        if self._buffer is None:
            return
        self.ship()
        self.wait()

    def wait(self) -> None:
        """Wait for the transfers under way, and report them as lost if the device is stuck."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._transfers, _PATIENCE_SECONDS):
                steps = self._transfers[0][0].step, self._transfers[-1][0].step
                self._boundary.lose("statistics", TimeoutError("the device is stuck"), steps)

    def collect(self, released: int) -> list[RawRows]:
        """Return the rows that have arrived, in order with the host's up to number ``released``."""
        batches: list[RawRows] = []
        while self._buffer and self._positions and self._positions[0].has_rows:
            for place, rows in groupby(self._positions.popleft().places):
                batches += self._host.collect(place)
                batches += self._buffer.collect(self._buffer.collected + len(list(rows)))
        if self._positions:
            released = min(released, self._positions[0].floor)
        return batches + self._host.collect(released)

    def close(self) -> None:
        """Have the thread end once no transfer is left."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()

    def _run(self, buffer: RowBuffer) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._transfers or self._stopping)
                if not self._transfers:
                    return
            self._deliver(*self._transfers[0], buffer)
            self.cpu_seconds = time.thread_time()
            with self._changed:
                self._transfers.popleft()
                self._changed.notify_all()

    def _deliver(
        self, transfer: RowTransfer, make_rows: Callable[[RowBuffer], None], buffer: RowBuffer
    ) -> None:
        boundary = self._boundary.sibling(lambda: transfer.step)
        boundary.guard("statistics", make_rows)(buffer)
        transfer.positions.has_rows = True
        actions, transfer.actions = transfer.actions, []
        for action in actions:
            boundary.guard("scalars", action)()


def is_device_path_forced() -> bool:
    """Tell whether CPU tensors are to be treated as if on an accelerator, which tests ask for."""
    return os.environ.get("LAYERSCOPE_DEVICE_PATH") == "1"
