"""Draws a heatmap, with a row for each tensor, layer or head, and a column for each bucket."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import LogLocator, NullFormatter

from layerscope._diagnose.finding import Finding, is_in_loss
from layerscope._query.results import Heatmap
from layerscope._query.statistics import ESTIMATE_MARK, Array
from layerscope._render import palette
from layerscope._render.figures import DIVERGING_MAP, LITERAL, SEQUENTIAL_MAP, shorten
from layerscope._views.plots.canvas import Canvas, edges, note_estimate, onsets_of

# Few enough for each row to get a pixel or two, so that drawing drops none.
_MOST_ROWS = 300
_MOST_LABELS = 48
_SHARES = ("zero_share", "dead_share")


class HeatmapStyle(NamedTuple):
    """A heatmap's title, the label of its colours, what a row is, and the scale it asks for."""

    title: str
    label: str
    row: str
    scale: str | None


def draw_heatmap(heatmap: Heatmap, kind: str, stat: str, faults: Sequence[Finding]) -> Figure:
    """Return the figure of a statistic, with the faults' onsets marked and their layers in bold."""
    faulty = {fault.layer for fault in faults if not is_in_loss(fault)}
    marked = [row for row, layer in enumerate(heatmap.layers) if layer in faulty]
    style = HeatmapStyle(f"{kind}: {stat}", stat, "tensor", "share" if stat in _SHARES else None)
    return draw_cells(heatmap, style, marked, faults)


def draw_cells(
    heatmap: Heatmap, style: HeatmapStyle, marked: Sequence[int], faults: Sequence[Finding]
) -> Figure:
    """Return the figure of any heatmap, with the names of the ``marked`` rows in bold."""
    per_row = -(-len(heatmap.names) // _MOST_ROWS)
    starts = np.arange(0, len(heatmap.names), per_row)
    values = _furthest_from_zero(_most_unusual(heatmap), starts)
    bad = np.logical_or.reduceat(heatmap.non_finite, starts)
    values[bad] = np.nan
    colours, scale = _colouring(values, style.scale)
    zero = (values == 0) & (isinstance(scale, LogNorm) or style.scale == "from_zero")
    if isinstance(scale, LogNorm):
        # A logarithm would leave these blank, as if they had not been recorded.
        values[values < 0] = np.finfo(np.float32).tiny

    height = float(np.clip(0.17 * len(heatmap.names), 1.6, 0.17 * _MOST_LABELS))
    rows = "" if per_row == 1 else f" ({per_row} {style.row}s to a row)"
    canvas = Canvas(style.title + rows, [height], width=10)
    axes, borders = canvas.panels[0], edges(heatmap.buckets)
    extent = (borders[0], borders[-1], len(starts) * per_row - 0.5, -0.5)

    def paint(cells: Array, colours: Colormap, scale: Normalize, gid: str) -> None:
        axes.imshow(
            cells, colours, scale, aspect="auto", interpolation="nearest", extent=extent, gid=gid
        )

    paint(np.where(zero, np.nan, values), colours, scale, "values")
    for cells, colour, gid, label in (
        (bad, palette.NAN, "non_finite", "NaN or Inf"),
        (zero, palette.ZERO, "zero", "exactly 0"),
    ):
        if cells.any():
            paint(np.where(cells, 1.0, np.nan), ListedColormap([colour]), Normalize(0, 1), gid)
            canvas.add_to_legend(label, Patch(color=colour))
    if (np.isnan(values) & ~bad).any():
        hatch = Rectangle((0, 0), 1, 1, fill=False, lw=0, zorder=-1, transform=axes.transAxes)
        hatch.set(edgecolor=palette.NOT_RECORDED, hatch=palette.NOT_RECORDED_HATCH)
        canvas.add_to_legend("not recorded", axes.add_artist(hatch))
    _colour_bar(axes, values[~zero], style.label, height)
    # The frame would cover the outermost cells.
    axes.spines[:].set_visible(False)
    _name_rows(axes, heatmap, marked)
    if heatmap.estimated:
        note_estimate(axes)
    return canvas.finish(heatmap.buckets, onsets_of(faults))


@np.errstate(all="ignore")
def _most_unusual(heatmap: Heatmap) -> Array:
    """Return, for each cell, the end of its range that lies further from the tensor's usual value.

    Both a spike and a dip of one step then show.
    """
    low, high = heatmap.low, heatmap.high
    middle = np.where(low > 0, np.sqrt(low * high), (low + high) / 2)
    middle[np.isnan(middle).all(axis=1)] = 0
    usual = np.nanmedian(middle, axis=1, keepdims=True)
    by_ratio = (low >= 0) & (usual > 0)
    return np.where(np.where(by_ratio, low * high < usual**2, low + high < 2 * usual), low, high)


def _furthest_from_zero(values: Array, starts: Array) -> Array:
    """Merge the groups of rows that begin at ``starts``, keeping the value furthest from zero."""
    high, low = np.fmax.reduceat(values, starts), np.fmin.reduceat(values, starts)
    return np.where(high >= -low, high, low)


def _colouring(values: Array, wanted: str | None) -> tuple[Colormap, Normalize]:
    """Return the colour map and scale: the ``wanted`` one, centred for signed values, else log."""
    known = values[np.isfinite(values)]
    sizes = np.abs(known[known != 0])
    if wanted == "share":
        return SEQUENTIAL_MAP, Normalize(0, 1)
    if wanted == "from_zero":
        return SEQUENTIAL_MAP, Normalize(0, known.max(initial=0) or 1)
    if wanted == "log" and (high := known.max(initial=0)) > 0:
        return SEQUENTIAL_MAP, LogNorm(min(max(known.min(), 1), high / 10), high)
    if (known < 0).any():
        return DIVERGING_MAP, Normalize(-sizes.max(), sizes.max())
    least, few, most, greatest = np.percentile(sizes if len(sizes) else [1.0], [0, 10, 90, 100])
    # Rounding noise in one row, or one explosion, must not take the contrast from all the rest.
    low, high = max(least, few / 10), min(greatest, most * 100)
    return SEQUENTIAL_MAP, LogNorm(min(low, high / 10), high)


def _colour_bar(axes: Axes, values: Array, label: str, height: float) -> None:
    """Add the colour bar, with a pointed end on each side where values lie beyond the scale."""
    image = axes.images[0]
    low, high = image.get_clim()
    beyond = ("neither", "min", "max", "both")[(values < low).any() + 2 * (values > high).any()]
    bar = axes.figure.colorbar(image, pad=0.015, aspect=height * 7, extend=beyond, label=label)
    if isinstance(image.norm, LogNorm) and high < 100 * low:
        # Powers of ten alone could leave a single label.
        bar.set_ticks(LogLocator(subs=(1, 2, 5)))
        bar.ax.yaxis.set_major_formatter("{x:g}")
    bar.ax.yaxis.set_minor_formatter(NullFormatter())


def _name_rows(axes: Axes, heatmap: Heatmap, marked: Sequence[int]) -> None:
    """Label as many rows as have room, starting with the marked ones, which are bold."""
    every = -(-len(heatmap.names) // _MOST_LABELS)
    named: list[int] = []
    for row in [*marked, *range(0, len(heatmap.names), every)]:
        if all(abs(row - other) >= every for other in named):
            named.append(row)
    named.sort()
    names = [heatmap.names[row] for row in named]
    labels = [
        shorten(name, 40) + (f" {ESTIMATE_MARK}" if name in heatmap.estimated else "")
        for name in names
    ]
    axes.set_yticks(named, labels, fontsize=8, **LITERAL)
    for row, label in zip(named, axes.get_yticklabels(), strict=True):
        if row in marked:
            label.set(fontweight="bold", color=palette.TONES["error"])
    axes.tick_params(axis="y", length=0 if every == 1 else 3)
