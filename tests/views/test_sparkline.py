import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from layerscope._query.buckets import Buckets, StatRows
from layerscope._query.summaries import SummaryBuilder
from layerscope._util.text import number
from layerscope._views.sparkline import sparkline


def summary_of(values, order=None, every=1):
    values = np.asarray(values, np.float64)
    steps = np.arange(len(values)) * every
    builder = SummaryBuilder(Buckets.over(0, int(steps[-1]), 400, every), "mean")
    for part in map(np.sort, np.array_split(np.arange(len(values)) if order is None else order, 3)):
        bad = ~np.isfinite(values[part])
        finite = {"mean": np.where(bad, np.nan, values[part])}
        builder.add(StatRows(["x"], np.zeros_like(part), steps[part], bad, finite), values[part])
    return builder.finish()["x"]


def curve_of(values):
    return summary_of(values).curve


@given(st.integers(0, 19_999), st.sampled_from([0.5, 1.5, 1e6]), st.integers(6, 60))
def test_a_one_step_spike_survives(step, height, width):
    values = np.random.default_rng(0).normal(1, 0.01, 20_000)
    values[step] = height
    line = sparkline(curve_of(values), width)
    mark = "█" if height > 1 else "▁"
    assert line.count(mark) == 1
    assert abs(line.index(mark) - step * width // 20_000) <= 1


@given(st.lists(st.floats(), min_size=1, max_size=400), st.integers(1, 9), st.integers(1, 60))
def test_any_series_in_any_order_keeps_its_facts(values, every, width):
    summary = summary_of(values, np.random.default_rng(0).permutation(len(values)), every)
    finite = [value for value in values if math.isfinite(value)]
    spoilt = [index * every for index, value in enumerate(values) if not math.isfinite(value)]
    np.testing.assert_equal(summary.last, values[-1])
    assert summary.first_non_finite == min(spoilt, default=None)
    if finite:
        assert summary.curve.extremes() == (min(finite), max(finite))
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        line = sparkline(summary.curve, width)
    assert len(line) == min(width, len(values))
    assert ("!" in line) == bool(spoilt)
    assert "·" not in line


def test_a_steady_series_is_flat_and_a_ramp_climbs():
    assert set(sparkline(curve_of(1 + 1e-4 * np.arange(8)), 8)) == {"▄"}
    assert sparkline(curve_of(np.arange(1, 9)), 8) == "▁▂▃▄▅▆▇█"
    assert sparkline(curve_of(10.0 ** np.arange(8)), 8) == "▁▂▃▄▅▆▇█"


@given(st.floats(-1e308, 1e308, allow_subnormal=False))
def test_numbers_keep_three_digits(value):
    assert math.isclose(float(number(value)), value, rel_tol=0.005)
