"""Sorts out the updates that a loss scaler or the optimizer itself has withheld.

Those that layerscope's own options skip are listed in the catalog, and are not among them.
"""

from functools import reduce

import numpy as np

from layerscope._diagnose.grid import Steps
from layerscope._diagnose.history import RunHistory

# A series of this many skips is no accident.
LONG = 10
# The halvings that a loss scaler may need to find its first scale.
_FIRST_SEARCH = 32
_TINY_SCALE = 2.0**-8


class Withheld:
    """A run's steps that a NaN, an infinity or a guard kept from training.

    Attributes:
        non_finite: The skipped steps in a series in which a NaN or infinity was seen or scaled for.
        other: The rest of the skipped steps, such as those whose gradient was too large.
        repaired: The steps whose gradient was not finite, but whose update was.
        unexplained: Those of ``non_finite`` that are not a loss scaler's search for its scale.
        bad_losses: The steps whose loss was not finite.
        last: The run's last step.
    """

    def __init__(self, history: RunHistory) -> None:
        self._scale = scale = history.facts.get("loss_scale")
        found, (at, norms) = history.non_finite_steps, history.gradient_norm
        loss, flags = history.logged_loss, history.facts.get("skipped")
        self._first, self.last = map(int, flags.steps[[0, -1]]) if flags else (0, 0)
        self.bad_losses = loss.steps[~np.isfinite(loss.values)] if loss else at[:0]
        bad = np.union1d(found["grad"], at[np.isnan(norms)])
        seen = reduce(np.union1d, (bad, at[np.isinf(norms)], self.bad_losses))

        skipped = np.setdiff1d(history.skipped_steps, list(history.catalog.skips)).astype(np.int64)
        # A series shares its cause, though only some of its steps may have been recorded.
        series = np.cumsum(np.diff(skipped, prepend=-2) > 1)
        is_bad = np.isin(series, series[np.isin(skipped, seen)]) | (scale is not None)
        self.non_finite, self.other = skipped[is_bad], skipped[~is_bad]
        self.unexplained = steps = self.non_finite
        if scale:
            # Some scalers wait for a second overflow before they lower the scale.
            is_stuck = scale.at(steps + 2) >= scale.at(steps - 1)
            self.unexplained = steps[is_stuck | (scale.at(steps) <= 1)]
        self.repaired = np.setdiff1d(bad[bad <= _last_sound_update(history)], history.skipped_steps)

    @property
    def caught(self) -> Steps:
        """The steps whose NaN or infinity a guard other than a loss scaler has made harmless."""
        return self.repaired if self._scale else np.union1d(self.repaired, self.non_finite)

    def long_series(self) -> Steps:
        """Return the first long series of skips for a NaN or infinity, or no steps."""
        for series in series_of(self.non_finite):
            if self._scale and self._scale.at(series).min() < _TINY_SCALE:
                return series
            is_long = len(series) >= LONG and np.isin(series, self.unexplained).sum() >= LONG
            if is_long and not self.may_be_first_search(series):
                return series
        return self.non_finite[:0]

    def may_be_first_search(self, series: Steps) -> bool:
        """Tell whether a series looks like the start of a loss scaler that was not recorded."""
        is_early = series[0] == self._first and len(series) <= _FIRST_SEARCH
        is_over = series[-1] < self.last and not np.isin(series, self.bad_losses).any()
        return bool(is_early and is_over and not self._scale)


def series_of(steps: Steps) -> list[Steps]:
    """Split ascending steps into series of consecutive ones."""
    return np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1) if len(steps) else []


def _last_sound_update(history: RunHistory) -> int:
    """Return the last step known to have left the weights finite, if ``grad`` can be repaired."""
    sound = history.recorded_steps[history.recorded_steps < history.end]
    if history.meta.get("grad") != "before_clipping" or not len(sound):
        return -1
    if len(history.grid("update")):
        return int(sound[-1])
    return int(sound[-1]) - 1 if len(history.grid("weight")) else -1
