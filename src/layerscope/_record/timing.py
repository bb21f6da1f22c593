"""Measures each step's wall time, split into phases and the recorder's own share."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter

from layerscope._record.boundary import ErrorBoundary
from layerscope._record.device_rows import PendingDeviceRows
from layerscope._record.journal import Journal
from layerscope._store.tables.recorder_scalars import (
    DATA,
    LOADER,
    RECORDER,
    STEP,
    UNSPLIT,
    VALIDATION,
)

Seconds = dict[str, float]


class StepTimer:
    """A lap timer that adds up a step's time by phase, and writes it as scalars.

    A step's time runs from the last lap of the step before to its own last lap. Without laps of the
    framework's, only the total and the recorder's share are written.

    Attributes:
        lapped_at: When the latest lap was taken.
        knows_phases: Whether it has a `phase`.
    """

    knows_phases = False

    def __init__(
        self, boundary: ErrorBoundary, journal: Journal, device_rows: PendingDeviceRows
    ) -> None:
        self._boundary, self._journal, self._device_rows = boundary, journal, device_rows
        self.lapped_at, self._spent = perf_counter(), boundary.seconds
        self._seconds: Seconds = {RECORDER: 0.0}
        # Inside `sharing`, the steps that are complete.
        self._shared: list[int] | None = None

    @property
    def phase(self) -> str | None:
        """What hooks have shown to be running: "forward", "backward" or "optimizer"."""
        return None

    def lap(self, phase: str) -> float:
        """Charge the time since the last lap to a phase, less the recorder's share.

        That share is returned. Call this early in a guarded function, whose own time is only known
        once it returns.
        """
        now, spent, seconds = perf_counter(), self._boundary.seconds, self._seconds
        elapsed, own = now - self.lapped_at, spent - self._spent
        if not 0 <= own <= elapsed:
            own = min(max(own, 0.0), elapsed)
        self.lapped_at, self._spent = now, spent
        seconds[phase] = seconds.get(phase, 0.0) + elapsed - own
        seconds[RECORDER] += own
        return own

    def finish(self, step: int) -> None:
        """Write the times of a step that is complete, and start on the next."""
        if self._shared is not None:
            self._shared.append(step)
            return
        self.lap(UNSPLIT)
        self._send(step, self._take())

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """Give equal times to the steps of a block, since the host hears of them all at once."""
        self._shared = steps = list[int]()
        try:
            yield
        finally:
            self._shared = None
            if steps:
                self.lap(UNSPLIT)
                seconds = self._take()
                own = seconds.pop(RECORDER) / len(steps)
                for step in steps:
                    self._send(step, {RECORDER: own, UNSPLIT: sum(seconds.values()) / len(steps)})

    def _take(self) -> Seconds:
        seconds, self._seconds = self._seconds, {RECORDER: 0.0}
        return seconds

    def _send(self, step: int, seconds: Seconds, loader: float | None = None) -> None:
        """Write a step's times now, or after its rows if those come from a device."""
        if self._device_rows.in_use:
            # Written sooner, they would list a step whose rows are still on a device.
            self._device_rows.after_rows(partial(self._write, step, seconds, loader))
        else:
            self._write(step, seconds, loader)

    def _write(self, step: int, seconds: Seconds, loader: float | None) -> None:
        seconds[STEP] = sum(seconds.values())
        seconds.pop(UNSPLIT, None)
        if DATA in seconds:
            seconds.setdefault(VALIDATION, 0.0)
            if loader is not None:
                # While a device has work queued, waiting for the loader costs nothing.
                seconds[LOADER] = min(loader, seconds[DATA])
        for name, value in seconds.items():
            self._journal.scalar(step, name, value)
