"""Tells a spike in the loss or the gradient's norm from its usual noise, as each value comes.

`_diagnose.rules.losses` judges a spike afterwards, knowing what followed it. This has only the
past, so it errs towards silence.
"""

import math
from collections import deque
from itertools import pairwise
from statistics import median
from typing import NamedTuple

LOSS, GRADIENT = "loss", "gradient"
WARM_UP = 20
_WINDOW, _LEVEL_WINDOW = 300, 9
# The latest values may be the foot of the spike, so they do not count as its rivals.
_FOOT = 3
_SIGMAS = 7.0
# A rise must be this share of the level, and of all that the loss has fallen since the start.
_LEAST_RISE = 0.1
_TIMES_RIVAL = 2.0
_TIMES_USUAL_NORM, _TIMES_RIVAL_NORM = 6.0, 3.0
# After this many spikes in a row that were trained on, their level is the usual one.
_NEW_LEVEL = 5


class Spike(NamedTuple):
    """A ``value`` of the loss or the gradient's norm that is above the ``limit`` of its noise."""

    of: str
    value: float
    usual: float
    limit: float

    @property
    def height(self) -> float:
        """How far the value is above the usual, as a multiple of how far it may be."""
        return (self.value - self.usual) / (self.limit - self.usual)


class _Curve:
    """The latest ordinary values of one number.

    Attributes:
        rises: How far each value was above the level before it.
        level: The median of the last few values.
        start: The median of the warm-up, and until then NaN, with which every comparison fails.
    """

    def __init__(self) -> None:
        self.values: list[float] = []
        self.rises: list[float] = []
        self.level, self.start = math.inf, math.nan

    def add(self, value: float) -> None:
        values = self.values
        values.append(value)
        self.rises.append(value - self.level)
        latest = sorted(values[-_LEVEL_WINDOW:])
        self.level = latest[len(latest) // 2]
        if len(values) > _WINDOW:
            del values[0], self.rises[0]
        elif len(values) == WARM_UP:
            self.start = median(values)

    def rival(self) -> float:
        return max(self.rises[:-_FOOT])


class SpikeDetector:
    """Judges the updates of one optimizer. With ``skips``, a spike never becomes the new level."""

    def __init__(self, skips: bool) -> None:
        self._skips = skips
        self._losses, self._norms = _Curve(), _Curve()
        self._sizes: deque[float] = deque(maxlen=_LEVEL_WINDOW)
        self._in_a_row = 0

    def judge(self, loss: float, norm: float, samples: float) -> Spike | None:
        """Take an update's loss, gradient's norm and number of samples, and return its spike.

        A number that is unknown is NaN, and one that is not finite is left out.
        """
        self._sizes.append(samples)
        # The last batch of an epoch may be small, and its mean is then noisier.
        slack = math.sqrt(max(self._sizes) / samples) if samples else 1.0
        spike = self._judge_loss(loss, slack) or self._judge_norm(norm, slack)
        self._in_a_row = self._in_a_row + 1 if spike else 0
        if spike is None or (self._in_a_row > _NEW_LEVEL and not self._skips):
            if math.isfinite(loss):
                self._losses.add(loss)
            if math.isfinite(norm):
                self._norms.add(norm)
        return spike

    def _judge_loss(self, value: float, slack: float) -> Spike | None:
        curve, level = self._losses, self._losses.level
        # Near zero any hard batch multiplies the loss, so a ratio to the level alone would not do.
        room = _LEAST_RISE * max(curve.start - level, abs(level))
        if not level + room < value < math.inf:
            return None
        room = max(room, _TIMES_RIVAL * curve.rival())
        if value > level + room:
            steps = pairwise(curve.values[-2 * WARM_UP :])
            room = max(room, _SIGMAS * 1.05 * median(abs(b - a) for a, b in steps))
        limit = level + slack * room
        return Spike(LOSS, value, level, limit) if value > limit > level else None

    def _judge_norm(self, value: float, slack: float) -> Spike | None:
        curve, level = self._norms, self._norms.level
        least = _TIMES_USUAL_NORM * max(curve.start, level)
        if not least < value < math.inf:
            return None
        limit = slack * max(least, level + _TIMES_RIVAL_NORM * curve.rival())
        return Spike(GRADIENT, value, level, limit) if value > limit > level else None
