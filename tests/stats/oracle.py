"""What a row should hold, worked out with NumPy in float64, and ways to get the real row."""

import math
import sys

import numpy as np
import pyarrow as pa
from pytest import approx

from layerscope._stats import histogram
from layerscope._stats.dtypes import CODES
from layerscope._stats.row_buffer import RowBuffer
from layerscope._stats.rows import RowTableBuilder, Series

SERIES = [
    Series(0, "weight", "fc.weight", "fc"),
    Series(1, "activation", "act", "act"),
    Series(2, "update", "größe.weight", "größe", part=1, parts=2),
]
WEIGHT, ACTIVATION, UPDATE = SERIES
FIGURES = ("mean", "std", "min", "max", "abs_mean", "norm")
# Adding one value to a float32 sum many times rounds the same way each time.
SINGLE_TOLERANCE = 2e-5


def add(sheet, array, series=WEIGHT, step=0, call=0, **options):
    code = CODES[array.dtype.name]
    return sheet.add(step, series, call, array.ctypes.data, code, array.size, **options)


def table_of(sheet):
    table = RowTableBuilder(SERIES).table(sheet.collect(sheet.length))
    table.validate(full=True)
    return table


def rows_of(sheet):
    return table_of(sheet).to_pylist()


def row_of(array, series=WEIGHT, **options):
    sheet = RowBuffer()
    finite = add(sheet, array, series, **options)
    [row] = rows_of(sheet)
    assert finite == (row["nans"] + row["infs"] == 0)
    return row


def doubles(array):
    with np.errstate(invalid="ignore"):  # Signalling NaNs.
        return array.astype(np.float64).ravel()


def assert_figures(row, array, tolerance=SINGLE_TOLERANCE):
    values = doubles(array)
    finite = values[np.isfinite(values)]
    counts = len(values), (values == 0).sum(), np.isnan(values).sum(), np.isinf(values).sum()
    assert (row["count"], row["zeros"], row["nans"], row["infs"]) == counts
    if not len(finite):
        assert all(math.isnan(row[name]) for name in FIGURES[:-1])
        assert row["norm"] == 0
        return
    assert (row["min"], row["max"]) == (finite.min(), finite.max())

    # Dividing by a power of two is exact, and keeps NumPy's own squares in range.
    unit = 2.0 ** (math.frexp(np.abs(finite).max())[1] - 1)
    scaled = finite / unit
    std = float((scaled - scaled[0]).std()) * unit
    abs_mean = float(np.abs(scaled).mean()) * unit
    grain = 1e-321  # Subnormal results have few digits.
    # A mean far from zero has to be good to a small part of the spread, not just of itself.
    mean_error = tolerance * min(abs_mean, 32 * std) + 1e-14 * abs_mean + grain
    assert row["mean"] == approx(float(scaled.mean()) * unit, rel=0, abs=mean_error)
    # At the top of float64's range, one rounding decides whether a deviation or a norm is infinite.
    found, std = np.minimum([row["std"], std], sys.float_info.max)
    assert found == approx(std, rel=5 * tolerance, abs=1e-15 * abs_mean * (std > 0) + grain)
    assert row["abs_mean"] == approx(abs_mean, rel=tolerance, abs=grain)
    found, norm = np.minimum(
        [row["norm"], float(np.linalg.norm(scaled)) * unit], sys.float_info.max
    )
    assert found == approx(norm, rel=tolerance, abs=grain * len(finite) ** 0.5)


def stored_bins(row):
    cells = histogram.decode(pa.array([row["histogram"]], pa.binary()))
    return np.bincount(cells.bins, cells.counts, histogram.BINS)


def true_bins(array):
    values = doubles(array)
    finite = values[np.isfinite(values)].clip(histogram.EDGES[0], histogram.EDGES[-1])
    return np.histogram(finite, histogram.EDGES)[0]


def assert_histogram(row, array):
    stored, true = stored_bins(row), true_bins(array)
    if array.size <= 2048:
        assert row["sample"] == array.size
        np.testing.assert_array_equal(stored, true)
    else:
        assert row["sample"] >= 1024
        assert not stored[true == 0].any()
        # Kolmogorov's distance: 1,024 fair draws pass 0.08 about once in 250,000 tries.
        assert np.abs(np.cumsum(stored / row["sample"] - true / array.size)).max() < 0.08
