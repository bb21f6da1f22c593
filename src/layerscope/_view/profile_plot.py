"""A profile's step, part by part, above its slowest layers."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from layerscope._profile.result import PARTS, Measurements
from layerscope._view.plots.canvas import BLUE, GREY, LITERAL, ORANGE, VERMILION, Plot, shorten

_COLOURS = {"data": GREY, "forward": BLUE, "backward": ORANGE, "optimizer": VERMILION}
_MOST_LAYERS = 10


def breakdown(found: Measurements, title: str) -> Figure:
    heights = [len(PARTS), max(min(len(found.layers), _MOST_LAYERS), 2)]
    figure = Plot((9, 1.8 + 0.28 * sum(heights)), dpi=110, layout="constrained")
    parts, layers = figure.subplots(2, height_ratios=heights)
    figure.suptitle(shorten(title, 100), fontsize=11, fontweight="bold", **LITERAL)
    _parts(parts, found)
    _layers(layers, found)
    for panel in (parts, layers):
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    return figure


def _parts(panel: Axes, found: Measurements) -> None:
    rows = found.timings.head(len(PARTS))
    labels = [f"{part} {share:.0%}" for part, share in zip(PARTS, rows["share"], strict=True)]
    panel.barh(labels, rows["mean_ms"], color=[_COLOURS[phase] for phase in PARTS.values()])
    panel.hlines(labels, rows["p25_ms"], rows["p75_ms"], color=panel.xaxis.label.get_color())
    panel.set_xlabel("mean milliseconds a step; lines span the middle half of the steps")


def _layers(panel: Axes, found: Measurements) -> None:
    total = found.layers["forward_ms"] + found.layers["backward_ms"]
    rows = found.layers.loc[total.nlargest(_MOST_LAYERS).index]
    places, forward = range(len(rows)), rows["forward_ms"]
    panel.barh(places, forward, color=_COLOURS["forward"], label="forward")
    if found.training:
        panel.barh(
            places, rows["backward_ms"], left=forward, color=_COLOURS["backward"], label="backward"
        )
    names = zip(rows["layer"], rows["type"], strict=True)
    labels = [f"{shorten(name, 32)} ({shorten(kind, 20)})" for name, kind in names]
    panel.set_yticks(places, labels, **LITERAL)
    panel.set_xlabel("milliseconds in the slowest layers, without their children")
    panel.legend(frameon=False, loc="lower right")
