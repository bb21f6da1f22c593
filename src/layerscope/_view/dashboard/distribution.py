"""One tensor's percentiles and histogram over time, from a sample of each bucket's steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from layerscope._store.columns import to_arrow, to_numpy
from layerscope._store.reader import RunReader
from layerscope._store.segments import Segment
from layerscope._summary import histogram
from layerscope._view.dashboard import statistics
from layerscope._view.dashboard.buckets import Buckets
from layerscope._view.dashboard.encoding import numbers
from layerscope._view.dashboard.grid import narrow
from layerscope._view.dashboard.scanning import Subject, in_parallel, windows
from layerscope._view.dashboard.statistics import Array

PERCENTILES = (1, 7, 16, 31, 50, 69, 84, 93, 99)
_BINS = 48
_STEPS_PER_BUCKET = 4
_COLUMNS = ["step", "min", "max", "nans", "infs", "count", "sample", "histogram"]


def distribution(
    reader: RunReader, subject: Subject, files: Sequence[Segment], buckets: Buckets
) -> dict[str, Any]:
    """``min``, ``max`` and ``bad`` cover every step."""
    low, high = np.full((2, buckets.size), np.nan)
    bad = np.zeros(buckets.size, np.uint8)
    counts = np.zeros((buckets.size, histogram.BINS))
    spans = windows(files, buckets.first, buckets.last)
    for batches in in_parallel(lambda steps: list(subject.batches(reader, _COLUMNS, steps)), spans):
        for batch in batches:
            if subject.switches is not None:
                admitted = subject.admits(to_numpy(batch["step"]))
                batch = batch.take(to_arrow(np.flatnonzero(admitted)))
            steps = to_numpy(batch["step"]) - buckets.first
            columns = steps // buckets.stride
            starts = np.flatnonzero(np.diff(columns, prepend=-1))
            here = columns[starts]
            low[here] = np.fmin(low[here], np.fmin.reduceat(to_numpy(batch["min"]), starts))
            high[here] = np.fmax(high[here], np.fmax.reduceat(to_numpy(batch["max"]), starts))
            bad[columns[statistics.spoilt(batch)]] = 1

            parts = steps * _STEPS_PER_BUCKET // buckets.stride
            rows = np.flatnonzero(np.isin(steps, steps[np.diff(parts, prepend=-1) != 0]))
            cells = histogram.decode(batch["histogram"].take(to_arrow(rows)))
            rows = rows[cells.rows]
            weights = to_numpy(batch["count"])[rows] / to_numpy(batch["sample"])[rows].clip(1)
            np.add.at(counts, (columns[rows], cells.bins), cells.counts * weights)
    return {
        "buckets": buckets.describe(),
        "min": numbers(low),
        "max": numbers(high),
        "bad": bad.tolist(),
        **_shapes(counts, narrow(low).astype(np.float64), narrow(high).astype(np.float64)),
    }


def _shapes(counts: Array, low: Array, high: Array) -> dict[str, Any]:
    """Values are taken to lie evenly within each stored bin, and within the exact extremes."""
    filled = np.flatnonzero(counts.any(axis=1) & ~np.isnan(low))
    first, last = (low[filled].min(), high[filled].max()) if len(filled) else (0.0, 0.0)
    margin = 0.0 if first < last else abs(first) / 2 or 1.0
    edges = np.linspace(first - margin, last + margin, _BINS + 1)
    percentiles = np.full((len(PERCENTILES), len(counts)), np.nan)
    shares = np.zeros((len(counts), _BINS))
    levels = np.array(PERCENTILES) / 100
    for bucket in filled:
        bins = np.flatnonzero(counts[bucket])
        share = counts[bucket, bins] / counts[bucket, bins].sum()
        below = np.cumsum(share) - share
        starts, ends = (histogram.EDGES[bins + i].clip(low[bucket], high[bucket]) for i in (0, 1))
        ends[bins == histogram.ZERO_BIN] = starts[bins == histogram.ZERO_BIN]
        at = np.searchsorted(below, levels) - 1
        percentiles[:, bucket] = starts[at] + (ends - starts)[at] * (levels - below[at]) / share[at]
        inner = edges[1:-1, None]
        with np.errstate(all="ignore"):
            passed = np.where(ends > starts, (inner - starts) / (ends - starts), inner > starts)
        shares[bucket] = np.diff(passed.clip(0, 1) @ share, prepend=0, append=1).clip(0)
    return {
        "percentiles": dict(zip(map(str, PERCENTILES), map(numbers, percentiles), strict=True)),
        "edges": edges.tolist(),
        "counts": shares.round(5).tolist(),
    }
