"""Where the steps' time goes: their length, and each phase's share of it."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from layerscope._store.timings import PHASES, STEP, UNSPLIT, short_name
from layerscope._view.plots import curves
from layerscope._view.plots.canvas import BLUE, GREY, ORANGE, Answer, Canvas, Onset, edges, floats

_COLOURS = dict(zip(PHASES, (ORANGE, "#56b4e9", BLUE, "#009e73", "#cc79a7", GREY), strict=True))
_COLOURS[UNSPLIT] = "#d4d4d4"


def breakdown(series: Mapping[str, Answer], onsets: list[Onset]) -> Figure:
    canvas = Canvas("Where a step's time goes", [1.5, 2.6])
    length, stack = canvas.panels
    whole = series[STEP]
    curves.curves(canvas, length, "seconds a step", (whole, {}))
    parts = {name: np.nan_to_num(floats(series[name]["mean"])) for name in PHASES if name in series}
    known = np.sum(list(parts.values()), axis=0)
    # Each figure of a job is its slowest rank's, so together they can exceed the step.
    total = np.maximum(floats(whole["mean"]), known)
    parts[UNSPLIT] = total - known
    floor, borders = np.zeros(len(total)), edges(whole["buckets"])
    for name, seconds in parts.items():
        share = seconds / np.where(total > 0, total, np.nan)
        if (share > 1e-6).any():
            style: Answer = {"color": _COLOURS[name], "lw": 0, "label": short_name(name)}
            band = stack.stairs(floor + share, borders, baseline=floor, fill=True, **style)
            canvas.explain(short_name(name), band)
            floor = floor + share
    stack.set(ylim=(0, 1), xlim=borders[[0, -1]], ylabel="share of the step")
    stack.yaxis.set_major_formatter(PercentFormatter(1))
    return canvas.finish(whole["buckets"], onsets, columns=7)
