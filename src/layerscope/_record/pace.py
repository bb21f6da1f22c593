"""Measures what a full step costs where the recorder's work is inside a compiled program.

No clock of the host's can be put around that work. But now and then the host learns that the device
has finished some steps, and so how long they took together. Stretches with no full step give the
time of a light one, and whatever another stretch takes beyond that is the cost of its full steps.
"""

from collections import deque
from statistics import median
from time import perf_counter

from layerscope._record.boundary import ErrorBoundary
from layerscope._record.budget import Budget, StepCost

# If this many steps pass with no stretch of light steps, a few are left out to have one.
_STALE_AFTER, _FEWEST_COMPARED = 256, 4


class Pace:
    """Times stretches of steps, and gives the budget each step's share."""

    def __init__(self, budget: Budget, boundary: ErrorBoundary, every: int) -> None:
        self._budget, self._boundary, self._every = budget, boundary, every
        # For each step since the last mark, whether it was full. None stands for a pause.
        self._steps: dict[int, bool | None] = {}
        self._marked_at: float | None = None
        self._spent, self._ended_full = 0.0, False
        # The latest light steps' seconds, in all and in the recorder, and the waits between steps.
        self._light: deque[tuple[float, float]] = deque(maxlen=3)
        self._gaps: deque[float] = deque(maxlen=5)
        self._compared_in: int | None = None

    def note_open(self, is_full: bool) -> None:
        """Note that a step begins. Between two full steps, the host sees how long the wait is."""
        if is_full and self._ended_full and not self._steps and self._marked_at is not None:
            self._gaps.append(perf_counter() - self._marked_at)

    def note_complete(self, step: int, is_full: bool | None) -> None:
        self._steps[step] = is_full

    def mark(self, has_next_begun: bool = False) -> None:
        """Note that the device has just finished the complete steps, or just begun the next."""
        if not self._steps:
            return
        steps, self._steps = self._steps, {}
        # The wait for its batch belongs to the next step, which would look cheap without it.
        now = perf_counter() - (median(self._gaps) if has_next_begun and self._gaps else 0.0)
        began, spent = self._marked_at, self._boundary.seconds - self._spent
        self._marked_at, self._spent = now, self._boundary.seconds
        last = max(steps)
        self._ended_full = bool(steps[last])
        # The first stretch holds the compilation.
        if began is not None and now > began and None not in steps.values():
            self._account(steps, now - began, spent)
        if self._compared_in is None or last - self._compared_in >= _STALE_AFTER * self._every:
            count = max(_FEWEST_COMPARED * self._every, len(steps))
            self._budget.leave_out(range(last + 1, last + 1 + count))

    def _account(self, steps: dict[int, bool | None], seconds: float, spent: float) -> None:
        count, fulls = len(steps), sum(map(bool, steps.values()))
        if not fulls:
            self._light.append((seconds / count, spent / count))
            self._compared_in = max(steps)
        if self._light:
            light = StepCost(False, *map(median, zip(*self._light, strict=True)))
            extra = max(seconds - count * light.seconds, 0.0) / max(fulls, 1)
            full = StepCost(True, light.seconds + extra, 0.0, device=extra + light.host)
        else:  # So far, only the host's part of the cost is known.
            light = StepCost(False, seconds / count, 0.0)
            full = StepCost(True, seconds / count, spent / fulls)
        for step, is_full in steps.items():
            self._budget.account(step, full if is_full else light)
