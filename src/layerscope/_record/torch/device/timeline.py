"""Times the phases of a step with device events, since the host runs ahead of an accelerator."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from layerscope._frameworks.torch import device_streams
from layerscope._frameworks.torch.device_streams import DeviceStream, seconds_in
from layerscope._record.timing import Seconds
from layerscope._store.tables.recorder_scalars import RECORDER

_MOST_LAPS = 4096


class _DeviceLap(NamedTuple):
    """One phase of a step, and the event at its end."""

    phase: str
    end: Any
    # The host time that the recorder itself took during the phase.
    own_seconds: float


class DeviceTimeline:
    """The events that mark the end of each phase of the current step on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.has_events = device_streams.streams_of(device) is not None
        # None while the step cannot be timed from end to end.
        self._start: Any = None
        self._laps: list[_DeviceLap] = []

    @classmethod
    def of(cls, device: torch.device) -> "DeviceTimeline | None":
        """Return a timeline for an accelerator, or None for any other device."""
        timeline = cls(device)
        return timeline if timeline.has_events or device.type not in ("cpu", "meta") else None

    def lap(self, phase: str, own_seconds: float) -> None:
        """Mark the end of a phase, of which the recorder itself took ``own_seconds``."""
        stream, laps = DeviceStream.of(self._device), self._laps
        if not self.has_events or stream.is_capturing() or len(laps) >= _MOST_LAPS:
            self._start, self._laps = None, []
            return
        if laps and laps[-1].phase == phase:
            own_seconds += laps.pop().own_seconds
        laps.append(_DeviceLap(phase, stream.mark(enable_timing=True, blocking=True), own_seconds))

    def take(self) -> Callable[[], Seconds] | None:
        """End the step. Return a function that waits for the device and gives the phases' times.

        Returns None if the step could not be timed from end to end.
        """
        start, laps = self._start, self._laps
        if laps:
            self._start, self._laps = laps[-1].end, []
        return None if start is None else partial(_measure, start, laps)


def _measure(start: Any, laps: list[_DeviceLap]) -> Seconds:
    seconds: Seconds = defaultdict(float, {RECORDER: 0.0})
    start.synchronize()
    for phase, end, own_seconds in laps:
        # Events on different streams may finish out of order.
        elapsed = max(seconds_in([(start, end)]), 0.0)
        own = min(own_seconds, elapsed)
        seconds[phase] += elapsed - own
        seconds[RECORDER] += own
        start = end
    return seconds
