"""Draws two runs over each other, or two snapshots of a tensor side by side."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from matplotlib.figure import Figure
from numpy.typing import NDArray

from layerscope._compare.report import heatmaps
from layerscope._compare.result import Comparison
from layerscope._errors import NotRecordedError
from layerscope._query.buckets import Buckets
from layerscope._query.outline import Window
from layerscope._query.results import Curve
from layerscope._render.figures import LITERAL, NotebookFigure, shorten
from layerscope._render.palette import BLUE, ORANGE
from layerscope._util.text import layer_name
from layerscope._views.plots.canvas import Canvas
from layerscope._views.plots.curves import Style, draw_curves
from layerscope._views.plots.data import PlotData


def draw_runs(comparison: Comparison, sides: Sequence[PlotData], window: Window) -> Figure:
    """Overlay two runs' curves, and mark their first divergence. ``sides`` has the target first."""
    panels = _curves_to_compare(comparison, sides, window)
    paths = [comparison.target, comparison.reference]
    names = [PurePath(path).name for path in paths]
    if names[0] == names[1]:
        names = paths if paths[0] != paths[1] else [names[0], f"{names[1]} (again)"]
    # The wider line lies below, so that both show where they coincide.
    styles: tuple[Style, Style] = (
        {"label": names[0], "color": BLUE, "linewidth": 1.2, "zorder": 3},
        {"label": names[1], "color": ORANGE, "linewidth": 2.6},
    )
    onsets = []
    if (first := comparison.first_divergence) is None:
        title = "The runs agree" if comparison.passed else "The runs have no step in common"
    else:
        title = f"The runs first differ in {layer_name(first.name)}"
        if first.step is not None:
            onsets.append((first.step, f"first divergence, at step {first.step:,}"))
    canvas = Canvas(title, [2.3] * len(panels))
    for axes, (label, series) in zip(canvas.panels, panels.items(), strict=True):
        draw_curves(canvas, axes, label, *zip(series, styles, strict=True))
    spans = [curve.buckets for series in panels.values() for curve in series]
    firsts, lasts, strides = zip(*spans, strict=True)
    return canvas.finish(Buckets(min(firsts), max(lasts), max(strides)), onsets)


def _curves_to_compare(
    comparison: Comparison, sides: Sequence[PlotData], window: Window
) -> dict[str, list[Curve]]:
    """Return both runs' curves for each panel: the loss, and the first tensor that differs."""
    panels = {}
    if all(side.query.outline().loss_name for side in sides):
        panels["loss"] = [side.scalar("loss", window) for side in sides]
    table = comparison.table.sort_values("passed", kind="stable")
    names = {kind: sides[0].names(kind) & sides[1].names(kind) for kind in set(table["kind"])}
    tensors = zip(table["kind"], table["name"], strict=True)
    shared = next(((kind, name) for kind, name in tensors if name in names[kind]), None)
    if shared and not (panels and comparison.passed):
        kind, name = shared
        panels[f"{kind} norm of {layer_name(name)}"] = [
            side.query.series(kind, name, "norm", window) for side in sides
        ]
    if not panels:
        raise NotRecordedError(
            "The two runs share no scalar named 'loss' and no tensor. "
            "layerscope.compare lists what each one has."
        )
    return panels


def draw_snapshots(
    title: str, one: tuple[int, NDArray[Any]], other: tuple[int, NDArray[Any]]
) -> Figure:
    """Return a figure of a tensor at two steps, and its change. Each side is a step and values."""
    (step, before), (other_step, after) = one, other
    maps = heatmaps.shrink_pair(after, before)
    maps = maps._replace(cells=maps.cells[[1, 0, 2]])
    figure = NotebookFigure((12, 3.8 if maps.matrix[0] > 1 else 2.5), dpi=110, layout="constrained")
    heatmaps.compose(figure, maps, (f"step {step:,}", f"step {other_step:,}", "change"))
    figure.suptitle(
        f"{shorten(title, 80)} {before.shape}", x=0.005, ha="left", fontweight="bold", **LITERAL
    )
    return figure
