"""What share of each tensor a narrower number format would lose, from the stored histograms."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from layerscope._errors import UsageError
from layerscope._stats import histogram
from layerscope._stats.histogram import BINS, EDGES, ZERO_BIN
from layerscope._stats.schema import KINDS
from layerscope._util.arrow import label_ranks, to_numpy

Floats = NDArray[np.float64]

_FIGURES = ("step", "count", "nans", "infs", "min", "max", "sample")
COLUMNS = ("kind", "name", "layer", "dtype", "histogram", *_FIGURES)
# Decoding takes some fifty times the stored bytes, and each tensor a dense histogram.
_ROWS_AT_ONCE = 4096


class _FormatLimits(NamedTuple):
    """The magnitudes at which a number format underflows, turns subnormal and overflows."""

    smallest: float
    smallest_normal: float
    # Halfway from the largest value to the next; just past that, where a tie rounds down.
    overflows_from: float


FORMATS = {
    "float16": _FormatLimits(2.0**-24, 2.0**-14, 65520),
    "float8_e4m3fn": _FormatLimits(2.0**-9, 2.0**-6, math.nextafter(464, math.inf)),
    "float8_e5m2": _FormatLimits(2.0**-16, 2.0**-14, 61440),
    "float8_e4m3fnuz": _FormatLimits(2.0**-10, 2.0**-7, 248),
    "float8_e5m2fnuz": _FormatLimits(2.0**-17, 2.0**-15, 61440),
}
_SHARES = ("underflow", "subnormal", "overflow", "error")
_TYPES = {
    **dict.fromkeys(("kind", "name", "layer", "format"), "str"),
    **dict.fromkeys((*_SHARES, "abs_max"), "float64"),
    "first_overflow_step": "Int64",
    "count": "int64",
    "sampled": "bool",
}


class _LossTotals:
    """One tensor's totals over all steps. ``lost`` counts elements by format and kind of loss."""

    def __init__(self) -> None:
        self.count, self.abs_max, self.sampled = 0, math.nan, False
        self.lost = np.zeros((len(FORMATS), len(_SHARES)))
        self.first_overflow = np.full(len(FORMATS), np.inf)


def precision_report(batches: Iterable[pa.RecordBatch], scale: float) -> pd.DataFrame:
    """Return one row for each floating-point tensor and format."""
    if isinstance(scale, bool) or not (isinstance(scale, Real) and 1e-30 <= scale <= 1e30):
        raise UsageError(f"scale must be a number from 1e-30 to 1e30, not {scale!r:.40}.")
    by_tensor: dict[tuple[str, str, str], _LossTotals] = {}
    for batch in batches:
        wanted = ["float" in dtype for dtype in batch["dtype"].dictionary.to_pylist()]
        floats = batch.filter(np.array(wanted, np.bool_)[to_numpy(batch["dtype"].indices)])
        for start in range(0, len(floats), _ROWS_AT_ONCE):
            _add(by_tensor, floats.slice(start, _ROWS_AT_ONCE), float(scale))
    rows = [
        (
            *key,
            name,
            *(lost / (totals.count or np.nan)),
            totals.abs_max,
            int(step) if step < np.inf else None,
            totals.count,
            totals.sampled,
        )
        for key, totals in sorted(by_tensor.items(), key=lambda t: (KINDS.index(t[0][0]), t[0]))
        for name, lost, step in zip(FORMATS, totals.lost, totals.first_overflow, strict=True)
    ]
    return pd.DataFrame(rows, columns=list(_TYPES)).astype(_TYPES)


def _add(
    by_tensor: dict[tuple[str, str, str], _LossTotals], batch: pa.RecordBatch, scale: float
) -> None:
    """Add a batch of rows, with their values multiplied by ``scale``, to each tensor's totals."""
    step, count, nans, infs, low, high, sample = (to_numpy(batch[name]) for name in _FIGURES)
    changes = np.diff(label_ranks(batch, ["kind", "name"]), prepend=-1) != 0
    starts, tensors = np.flatnonzero(changes), np.cumsum(changes) - 1
    rows, bins, counts = histogram.decode(batch["histogram"])
    finite = count - nans - infs
    # Each sampled element stands for its share of the whole tensor.
    weights = counts * finite[rows] / np.bincount(rows, counts, len(batch))[rows]
    dense = np.bincount(tensors[rows] * BINS + bins, weights, len(starts) * BINS).reshape(-1, BINS)
    abs_max = np.fmax(-low, high)

    lost = np.zeros((len(starts), len(FORMATS), len(_SHARES)))
    first_overflow = np.full((len(starts), len(FORMATS)), np.inf)
    for index, limits in enumerate(FORMATS.values()):
        zeroed = _share_below(limits.smallest / 2 / scale)
        faint = _share_below(limits.smallest_normal / scale)
        doubts = [dense[:, (share > 0) & (share < 1)].sum(1) for share in (zeroed, faint)]

        limit = limits.overflows_from / scale
        over = abs_max >= limit
        cells = np.flatnonzero(over[rows])
        at = rows[cells]
        share = _share_from(limit, bins[cells], low[at], high[at])
        # The extremes are exact, so they count even where the sample missed them.
        certain = (high >= limit).astype(np.int64) + (low <= -limit)
        beyond = np.maximum(np.bincount(at, weights[cells] * share, len(batch)), certain)
        doubt = np.bincount(tensors[at], weights[cells] * ((share > 0) & (share < 1)), len(starts))

        lost[:, index] = np.column_stack(
            [
                (dense * zeroed).sum(1),
                (dense * (faint - zeroed)).sum(1),
                np.add.reduceat(beyond, starts),
                np.maximum(doubts[0] + doubts[1], doubt),
            ]
        )
        first_overflow[:, index] = np.minimum.reduceat(np.where(over, step, np.inf), starts)

    heads = batch.select(["kind", "name", "layer"]).take(starts).to_pylist()
    for tensor, (head, start, stop) in enumerate(
        zip(heads, starts, [*starts[1:], len(batch)], strict=True)
    ):
        totals = by_tensor.setdefault(
            (head["kind"], head["name"], head["layer"] or ""), _LossTotals()
        )
        totals.count += int(finite[start:stop].sum())
        totals.abs_max = np.fmax.reduce(abs_max[start:stop], initial=totals.abs_max)
        totals.sampled |= bool((sample[start:stop] < count[start:stop]).any())
        totals.lost += lost[tensor]
        totals.first_overflow = np.minimum(totals.first_overflow, first_overflow[tensor])


def _share_below(limit: float) -> Floats:
    """Return the share of each bin that is not zero, and is smaller in size than the limit."""
    inner, outer = np.sort(np.abs([EDGES[:-1], EDGES[1:]]), 0)
    share: Floats = (np.clip(limit, inner, outer) - inner) / (outer - inner)
    share[ZERO_BIN] = 0
    return share


def _share_from(limit: float, bins: NDArray[Any], low: Floats, high: Floats) -> Floats:
    """Return the share of each bin, narrowed to its row's range, at or past the limit in size."""
    inner, outer = np.sort(np.abs(np.clip([EDGES[bins], EDGES[bins + 1]], low, high)), 0)
    share: Floats = (inner >= limit).astype(np.float64)
    split = (inner < limit) & (outer >= limit)
    # Never quite 0, so that a bin which ends at the limit still counts as doubtful.
    share[split] = np.maximum((outer[split] - limit) / (outer - inner)[split], 1e-12)
    return share
