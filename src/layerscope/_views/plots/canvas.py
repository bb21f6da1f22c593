"""The frame that all plots over steps share: panels, step axis, legend and the faults' onsets."""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from layerscope._diagnose.finding import Finding, is_in_loss
from layerscope._query.buckets import Buckets
from layerscope._query.statistics import ESTIMATE_MARK, ESTIMATE_MEANING, Array
from layerscope._render.figures import LITERAL, NotebookFigure, shorten

# A step to mark with a vertical line, and that line's label.
Onset = tuple[int, str]

_DASHES = ("--", ":", "-.")


class Canvas:
    """A figure of panels above each other, which share one axis of steps and one legend.

    Draw on ``panels``, one for each of ``heights`` (in inches), and then call ``finish``.
    """

    def __init__(self, title: str, heights: Sequence[float], width: float = 9) -> None:
        self.figure = NotebookFigure((width, sum(heights) + 1.2), dpi=110, layout="constrained")
        grid = self.figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)
        self.panels: list[Axes] = list(grid[:, 0])
        self.panels[0].set_title(shorten(title, 80), loc="left", fontweight="bold", **LITERAL)
        for panel in self.panels:
            panel.spines[["top", "right"]].set_visible(False)
        self._legend_entries: dict[str, Artist] = {}

    def add_to_legend(self, label: str, artist: Artist) -> None:
        """Add an entry to the legend, unless it already has one with this label."""
        self._legend_entries.setdefault(label, artist)

    def finish(self, buckets: Buckets, onsets: Sequence[Onset] = (), columns: int = 3) -> Figure:
        """Mark the first three onsets in view, add the axis and legend, and return the figure.

        ``columns`` is the most columns that the legend may have.
        """
        first, last, stride = buckets
        shown = [(step, label) for step, label in onsets if first <= step <= last]
        for (step, label), dashes in zip(shown, _DASHES, strict=False):
            for panel in self.panels:
                # In two colours, so that it shows on a heatmap's dark cells too.
                ink, paper = panel.xaxis.label.get_color(), panel.get_facecolor()
                line = panel.axvline(step, c=ink, gapcolor=paper, ls=dashes, lw=1.1, gid="onset")
                self.add_to_legend(label, line)
        bottom = self.panels[-1]
        bottom.set_xlabel("step" if stride == 1 else f"step (in groups of {stride:,})")
        bottom.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
        bottom.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        self.figure.align_ylabels(self.panels)
        if self._legend_entries:
            self._legend(columns)
        return self.figure

    def _legend(self, columns: int) -> None:
        labels = [shorten(label, 70) for label in self._legend_entries]
        # Labels are set afterwards, since matplotlib hides those that begin with an underscore.
        legend = self.figure.legend(
            list(self._legend_entries.values()),
            ["-"] * len(labels),
            loc="outside lower center",
            ncols=max(1, min(columns, 120 // (max(map(len, labels)) + 6))),
            frameon=False,
            fontsize=9,
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, **LITERAL)


def note_estimate(panel: Axes) -> None:
    """Say above a panel that its values are estimated from a sample."""
    panel.set_title(f"{ESTIMATE_MARK} {ESTIMATE_MEANING}", loc="right", fontsize=9, **LITERAL)


def onsets_of(faults: Sequence[Finding]) -> list[Onset]:
    """Return the first step of each fault that has one, with a label that describes the fault."""
    onsets = []
    for fault in faults:
        if fault.step is not None:
            where = f" in {fault.layer}" if fault.layer else ""
            where = " in the loss" if is_in_loss(fault) else where
            onsets.append((fault.step, f"{fault.kind}{where}, from step {fault.step:,}"))
    return onsets


def pauses(gaps: Array, slack: float) -> Array:
    """Return which of the gaps between recorded points are longer than both their neighbours.

    Buckets of several steps can put evenly spaced points ``slack`` further apart.
    """
    before, after = np.append(0, gaps)[:-1], np.append(gaps, 0)[1:]
    longer: Array = (gaps > np.maximum(before, after) + slack) & (len(gaps) > 1)
    return longer


def edges(buckets: Buckets) -> Array:
    """Return the borders between buckets, half a step before each one's first step."""
    return buckets.first + buckets.stride * np.arange(buckets.size + 1) - 0.5
