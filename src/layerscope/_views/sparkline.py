"""Draws a curve as a sparkline: one line of characters, in which a spike or a NaN still shows."""

from typing import NamedTuple

import numpy as np

from layerscope._query.results import Curve
from layerscope._query.statistics import Array


class Glyphs(NamedTuple):
    """The characters of a sparkline: its heights from lowest to highest, and three marks."""

    levels: str
    zero: str
    non_finite: str
    missing: str


UNICODE = Glyphs("▁▂▃▄▅▆▇█", "0", "!", "·")
ASCII = Glyphs("_,-~=+*#", "0", "!", ".")

# A series that moves by less than this share of its size does not fill the height.
_LEAST_SPAN = 0.1
# Positive values that span more than this factor get a logarithmic scale.
_LOG_RANGE = 100


def sparkline(curve: Curve, width: int, glyphs: Glyphs = UNICODE, linear: bool = False) -> str:
    """Return a character for each bucket of a curve, joining buckets to fit in ``width``."""
    low, mean, high, non_finite = _joined_to_fit(curve, width)
    marks = np.full(len(mean), glyphs.missing)
    zero = (low == 0) & (high == 0)
    drawn = np.isfinite(mean) & ~zero & ~non_finite
    if drawn.any():
        values = _representatives(low[drawn], mean[drawn], high[drawn])
        levels = np.minimum(_heights(values, linear) * len(glyphs.levels), len(glyphs.levels) - 1)
        marks[drawn] = np.array(list(glyphs.levels))[levels.astype(int)]
    marks[zero] = glyphs.zero
    marks[non_finite] = glyphs.non_finite
    return "".join(marks)


@np.errstate(all="ignore")
def _joined_to_fit(curve: Curve, width: int) -> tuple[Array, Array, Array, Array]:
    """Return a curve's four arrays, with neighbours joined so that none is longer than this."""
    size = min(width, len(curve.mean))
    starts = np.arange(size) * len(curve.mean) // size
    filled = ~np.isnan(curve.mean)
    low, high = np.fmin.reduceat(curve.low, starts), np.fmax.reduceat(curve.high, starts)
    total = np.nan_to_num(np.add.reduceat(np.where(filled, curve.mean, 0), starts))
    mean = np.clip(total / np.add.reduceat(filled, starts), low, high)
    return low, mean, high, np.logical_or.reduceat(curve.non_finite, starts)


def _representatives(low: Array, mean: Array, high: Array) -> Array:
    """Return the value to draw for each bucket, scaled to a magnitude of at most 1.

    That is the bucket's mean, or its extreme if it spreads far more than most do, so that a spike
    of one step shows.
    """
    size = max(np.abs(low).max(), np.abs(high).max())
    low, mean, high = np.nan_to_num([low, mean, high]) / min(size, np.finfo(float).max)
    spread, middle = high - low, np.quantile(mean, 0.5, method="lower")
    extreme = np.where(high - middle >= middle - low, high, low)
    usual = np.quantile(spread, 0.5, method="lower")
    chosen: Array = np.where(spread > 2 * usual, extreme, mean)
    return chosen


def _heights(values: Array, linear: bool) -> Array:
    """Return each value's height from 0 to 1, on a logarithmic scale if the values span much."""
    if not linear and values.min() > 0 and values.max() > _LOG_RANGE * values.min():
        values = np.log(values) - np.log(values.min())
    low, high = values.min(), values.max()
    span = max(high - low, _LEAST_SPAN * np.abs(values).max()) or 1.0
    # Centred just below the middle, so that a flat line does not flicker between two levels.
    floor = low - (span - (high - low)) * 7 / 16
    heights: Array = (values - floor) / span
    return heights
