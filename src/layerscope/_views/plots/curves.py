"""Draws lines and bands over steps: curves, percentiles, gradient norms and step timing.

Steps with a NaN, or with a zero on a logarithmic axis, get marks. Unrecorded steps leave holes.
"""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from layerscope._diagnose.finding import Finding, is_in_loss
from layerscope._query.results import Curve, Distribution, Heatmap, join_rows
from layerscope._query.statistics import Array
from layerscope._render import palette
from layerscope._render.figures import LITERAL, shorten
from layerscope._render.palette import BLUE, GREEN, GREY, ORANGE, VERMILION
from layerscope._store.tables.recorder_scalars import PHASES, STEP, UNSPLIT, short_name
from layerscope._views.plots.canvas import Canvas, edges, note_estimate, onsets_of, pauses

# Keywords for Matplotlib's `plot`.
Style = dict[str, Any]

# Positive values that span more than this factor get a logarithmic axis.
_LOG_RANGE = 50
_MOST_LABELS = 22
_LINE_COLOURS = (BLUE, ORANGE, GREEN, "#cc79a7", "#56b4e9", GREY)
# Without its palest yellow, which a thin line cannot carry.
_DEPTH_COLOURS = ListedColormap(colormaps["viridis"](np.linspace(0, 0.9, 256)))
# The lower and upper percentile, the label, and how dark the band is.
_BANDS = (
    (0, 100, "min to max", 0.12),
    (1, 99, "1st to 99th percentile", 0.2),
    (7, 93, "7th to 93rd", 0.3),
    (16, 84, "16th to 84th", 0.42),
    (31, 69, "31st to 69th", 0.56),
)


def draw_curves(
    canvas: Canvas, axes: Axes, label: str, *series: tuple[Curve, Style], linear: bool = False
) -> None:
    """Draw each curve in its style: a line for its mean, and a band between its extremes."""
    ends = np.concatenate([(c.low, c.high) for c, _ in series], axis=None)
    log = not linear and _choose_scale(axes, ends)
    for place, (curve, style) in enumerate(series):
        steps, bad = curve.buckets.starts.astype(float), curve.non_finite
        low, mean, high = curve.low, curve.mean, curve.high
        style = {"color": BLUE, "linewidth": 1.4, **style}
        line = _line(axes, steps, mean, bad, log, style)
        if "label" in style:
            canvas.add_to_legend(style["label"], line)
        if (low < high).any():
            x, lows, highs = _with_holes(steps, bad, np.where(log & (low == 0), mean, low), high)
            axes.fill_between(x, lows, highs, color=style["color"], alpha=0.3, lw=0.8)
        _mark_non_finite(canvas, axes, steps[bad], place, style if len(series) > 1 else {})
        if log:
            _mark_zeros(canvas, axes, steps[low == 0])
        if curve.estimated:
            note_estimate(axes)
    _label(axes, label)


def draw_line(
    curve: Curve, title: str, label: str, faults: Sequence[Finding], linear: bool = False
) -> Figure:
    """Return a figure of one curve."""
    canvas = Canvas(title, [2.8])
    draw_curves(canvas, canvas.panels[0], label, (curve, {}), linear=linear)
    return canvas.finish(curve.buckets, onsets_of(faults))


def draw_percentiles(canvas: Canvas, axes: Axes, spread: Distribution) -> None:
    """Draw a distribution's median as a line, within nested bands of percentiles."""
    steps, bad = spread.buckets.starts.astype(float), spread.non_finite
    levels = {0: spread.low, 100: spread.high, **spread.percentiles}
    for lower, upper, name, depth in _BANDS:
        x, low, high = _with_holes(steps, bad, levels[lower], levels[upper])
        # With an outline, a band of one step still shows.
        band = axes.fill_between(x, low, high, color=colormaps["Blues"](depth + 0.08), lw=1)
        canvas.add_to_legend(name, band)
    median = _line(axes, steps, levels[50], bad, False, {"color": "#08306b", "lw": 1.2})
    canvas.add_to_legend("median", median)
    _mark_non_finite(canvas, axes, steps[bad])
    if spread.estimated:
        note_estimate(axes)
    _label(axes, "value")


def draw_layer_norms(norms: Heatmap, faults: Sequence[Finding] = ()) -> Figure:
    """Return a figure with a line for each layer: the norm of all its tensors together.

    A few layers each get a colour and a legend entry. Many are coloured by depth, and those that
    ``faults`` name stand out.
    """
    canvas = Canvas("Gradient norm by layer", [3.6])
    axes, steps = canvas.panels[0], norms.buckets.starts.astype(float)
    faulty = {fault.layer for fault in faults if not is_in_loss(fault)}
    rows: dict[str, list[int]] = {}
    for row, layer in enumerate(norms.layers):
        rows.setdefault(layer, []).append(row)
    high, low = (
        np.array([join_rows(side[r], np.hypot) for r in rows.values()])
        for side in (norms.high, norms.low)
    )
    bad = np.array([norms.non_finite[r].any(axis=0) for r in rows.values()])
    # A norm of the finite elements alone would make a layer that holds NaN look healthy.
    high[bad] = low[bad] = np.nan
    log = _choose_scale(axes, high, 10)
    few = len(rows) <= len(_LINE_COLOURS)
    for place, layer in enumerate(rows):
        colour = _LINE_COLOURS[place] if few else _DEPTH_COLOURS(place / (len(rows) - 1))
        style: Style = {"color": colour, "lw": 1.4 if few else 0.9, "label": layer}
        if not few and layer in faulty:
            style |= {"color": VERMILION, "lw": 2.2, "zorder": 3}
        line = _line(axes, steps, high[place], bad[place], log, style)
        if few or layer in faulty:
            canvas.add_to_legend(layer, line)
    if not few:
        _depth_bar(axes, list(rows))
    _mark_non_finite(canvas, axes, steps[bad.any(axis=0)])
    if log:
        _mark_zeros(canvas, axes, steps[(low == 0).any(axis=0)])
    _label(axes, "L2 norm" if norms.buckets.stride == 1 else "highest L2 norm")
    return canvas.finish(norms.buckets, onsets_of(faults), columns=5)


def _depth_bar(axes: Axes, layers: list[str]) -> None:
    """Add a colour bar that says which colour belongs to which layer."""
    scale = ScalarMappable(Normalize(0, len(layers) - 1), _DEPTH_COLOURS)
    bar = axes.figure.colorbar(scale, ax=axes, pad=0.02, aspect=30)
    named = range(0, len(layers), -(-len(layers) // _MOST_LABELS))
    bar.ax.set_yticks(named, [shorten(layers[at], 32) for at in named], fontsize=8, **LITERAL)
    bar.ax.invert_yaxis()
    bar.outline.set_linewidth(0)


def _choose_scale(axes: Axes, values: Array, factor: float = _LOG_RANGE) -> bool:
    """Make the axis logarithmic if no value is negative and they span ``factor``. Return if so."""
    positive = values[values > 0]
    if (values < 0).any() or not len(positive) or positive.max() / factor <= positive.min():
        return False
    axes.set_yscale("log", nonpositive="mask")
    return True


def _with_holes(steps: Array, bad: Array, *columns: Array) -> list[Array]:
    """Return the steps and columns of the recorded buckets, with a NaN at each pause.

    Matplotlib then joins points that were recorded at a regular stride, and leaves a hole at a
    longer pause.
    """
    kept = ~np.isnan(columns[0]) | bad
    slack = stride if (stride := np.diff(steps[:2]).sum()) > 1 else 0
    holes = np.flatnonzero(pauses(np.diff(steps[kept]), slack)) + 1
    return [np.insert(column[kept], holes, np.nan) for column in (steps, *columns)]


def _line(axes: Axes, steps: Array, values: Array, bad: Array, log: bool, style: Style) -> Line2D:
    """Draw one line, with a dot on each point that has no neighbour to be joined to."""
    x, y = _with_holes(steps, bad, values)
    drawn = np.pad(y > 0 if log else ~np.isnan(y), 1)
    lone = drawn[1:-1] & ~drawn[:-2] & ~drawn[2:]
    dots: Style = {"marker": "o", "ms": 3, "markevery": lone.tolist()} if lone.any() else {}
    return axes.plot(x, y, **dots, **style)[0]


def _mark_non_finite(
    canvas: Canvas, axes: Axes, steps: Array, place: int = 0, style: Style | None = None
) -> None:
    """Draw a cross at the top for each of these steps.

    Of several curves, each has its own row of crosses (``place``), in the colour of its ``style``.
    """
    colour = style["color"] if style else palette.NAN
    label = f"NaN or Inf in {style['label']}" if style else "NaN or Inf"
    _mark_steps(
        canvas, axes, steps, 0.98 - 0.04 * place, label, marker="x", c=colour, gid="non_finite"
    )


def _mark_zeros(canvas: Canvas, axes: Axes, steps: Array) -> None:
    """Draw a grey dot at the bottom for each step with a zero, which a log axis cannot show."""
    _mark_steps(
        canvas, axes, steps, 0.02, "exactly 0", marker="o", mfc=palette.ZERO, c=GREY, gid="zero"
    )


def _mark_steps(
    canvas: Canvas, axes: Axes, steps: Array, height: float, key: str, **style: Any
) -> None:
    """Draw a row of markers at a fixed share of the panel's height, and add it to the legend."""
    if len(steps):
        heights, where = np.full(len(steps), height), axes.get_xaxis_transform()
        canvas.add_to_legend(
            key, axes.plot(steps, heights, ls="", ms=5, transform=where, **style)[0]
        )


def _label(axes: Axes, label: str) -> None:
    axes.set_ylabel(textwrap.fill(shorten(label, 48), 24), **LITERAL)
    axes.margins(x=0.01, y=0.1)
    axes.set_axisbelow(True)
    axes.grid(axis="y", color=GREY, alpha=0.2)


def draw_timing(series: Mapping[str, Curve], faults: Sequence[Finding]) -> Figure:
    """Return a figure of each step's length, above a stack of each phase's share of it."""
    canvas = Canvas("Where a step's time goes", [1.5, 2.6])
    length, stack = canvas.panels
    whole = series[STEP]
    draw_curves(canvas, length, "seconds a step", (whole, {}))
    parts = {name: np.nan_to_num(series[name].mean) for name in PHASES if name in series}
    known = np.sum(list(parts.values()), axis=0)
    # Each timing of a job is its slowest rank's, so together they can exceed the step.
    total = np.maximum(whole.mean, known)
    parts[UNSPLIT] = total - known
    floor, borders = np.zeros(len(total)), edges(whole.buckets)
    for name, seconds in parts.items():
        share = seconds / np.where(total > 0, total, np.nan)
        if (share > 1e-6).any():
            phase = short_name(name)
            style: Style = {"color": palette.PHASES[phase], "lw": 0, "label": phase}
            band = stack.stairs(floor + share, borders, baseline=floor, fill=True, **style)
            canvas.add_to_legend(phase, band)
            floor = floor + share
    stack.set(ylim=(0, 1), xlim=borders[[0, -1]], ylabel="share of the step")
    stack.yaxis.set_major_formatter(PercentFormatter(1))
    return canvas.finish(whole.buckets, onsets_of(faults), columns=7)
