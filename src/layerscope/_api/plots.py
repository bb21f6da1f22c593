"""``run.plot``: the public methods that draw a run with Matplotlib."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from layerscope._compare.runs.engine import compare_runs
from layerscope._errors import UsageError
from layerscope._query.signals import look_of
from layerscope._query.source import RunSource
from layerscope._query.statistics import RATIO
from layerscope._stats.signals import NORM_BEFORE_CLIP
from layerscope._util.text import layer_name
from layerscope._views.plots import comparisons, curves, signals
from layerscope._views.plots.canvas import Canvas, onsets_of
from layerscope._views.plots.data import PlotData, step_window
from layerscope._views.plots.heatmap import draw_heatmap

if TYPE_CHECKING:
    from layerscope._api.run import Run


class Plots:
    """Draws a run as Matplotlib figures. Get it as ``run.plot``.

    Each method returns a new ``Figure``, which shows in a notebook and saves without a screen.
    Pyplot does not know of it, so ``plt.show()`` does not show it. Steps are joined into at most
    400 groups that keep their extremes, so a spike of one step still shows. Asking for something
    that the run lacks raises ``NotRecordedError``.

    Examples:
        >>> run = layerscope.open_run(example_run)
        >>> run.plot.heatmap("grad", "norm", findings=False).savefig("gradients.png")
    """

    def __init__(self, source: RunSource, open_other: Callable[[object], RunSource]) -> None:
        """``open_other`` turns the argument of ``compare_runs`` into that run's source."""
        self._data, self._open_other = PlotData(source), open_other

    def loss(
        self,
        name: str = "loss",
        *,
        first: int | None = None,
        last: int | None = None,
        findings: bool = True,
    ) -> Figure:
        """Plot the loss, or another logged scalar.

        Args:
            name: The name under which the scalar was logged. ``"loss"`` also finds a loss that
                has another usual name, such as ``train/loss``.
            first: The first step to show. By default, the run's first.
            last: The last step to show, which is included. By default, the run's last.
            findings: Whether to diagnose the run, and mark where its faults begin.

        Returns:
            A figure with a line for the scalar, in a band between its extremes.
        """
        curve = self._data.scalar(name, step_window(first, last))
        return curves.draw_line(curve, name, name, self._data.faults(findings))

    def weight_evolution(
        self, name: str, *, first: int | None = None, last: int | None = None, findings: bool = True
    ) -> Figure:
        """Plot how one weight changes during training.

        Args:
            name: The weight's name, or an alias of a tied weight.
            first: The first step to show. By default, the run's first.
            last: The last step to show, which is included. By default, the run's last.
            findings: Whether to diagnose the run, and mark where its faults begin.

        Returns:
            A figure with a panel for the weight's percentiles and one for its norm. If updates were
            recorded, a third has each update's norm divided by the weight's.
        """
        stored, window = self._data.stored_name("weight", name), step_window(first, last)
        stats = [("weight", "norm", "norm")]
        if stored in self._data.names("update"):
            stats.append(("update", RATIO, "update / weight"))
        canvas = Canvas(name, [2.4, *[1.4] * len(stats)])
        spread = self._data.distribution("weight", stored, window)
        curves.draw_percentiles(canvas, canvas.panels[0], spread)
        for panel, (kind, stat, label) in zip(canvas.panels[1:], stats, strict=True):
            curve = self._data.query.series(kind, stored, stat, window)
            curves.draw_curves(canvas, panel, label, (curve, {}))
        return canvas.finish(spread.buckets, onsets_of(self._data.faults(findings)))

    def distribution(
        self,
        name: str,
        kind: str = "weight",
        *,
        first: int | None = None,
        last: int | None = None,
        findings: bool = True,
    ) -> Figure:
        """Plot the spread of one tensor's elements over time.

        The percentiles come from histograms with two bins to each power of two, so they are rough
        for a narrow spread far from zero.

        Args:
            name: The tensor's name, or an alias.
            kind: The tensor's kind, such as ``"weight"``, ``"grad"`` or ``"activation"``.
            first: The first step to show. By default, the run's first.
            last: The last step to show, which is included. By default, the run's last.
            findings: Whether to diagnose the run, and mark where its faults begin.

        Returns:
            A figure with the median and bands of percentiles, between the exact extremes.
        """
        stored = self._data.stored_name(kind, name)
        spread = self._data.distribution(kind, stored, step_window(first, last))
        canvas = Canvas(f"{kind}: {layer_name(name)}", [3.2])
        curves.draw_percentiles(canvas, canvas.panels[0], spread)
        return canvas.finish(spread.buckets, onsets_of(self._data.faults(findings)))

    def gradient_norms(
        self,
        *,
        layer: str | None = None,
        first: int | None = None,
        last: int | None = None,
        findings: bool = True,
    ) -> Figure:
        """Plot each layer's gradient norm over time.

        Args:
            layer: Show only this layer and those within it. By default, all that have weights.
            first: The first step to show. By default, the run's first.
            last: The last step to show, which is included. By default, the run's last.
            findings: Whether to diagnose the run, and mark its faults' first steps and layers.

        Returns:
            A figure with a line for each layer: the L2 norm of all its gradients together.
        """
        norms = self._data.heatmap("grad", "norm", layer, step_window(first, last))
        return curves.draw_layer_norms(norms, self._data.faults(findings))

    def heatmap(
        self,
        kind: str = "grad",
        stat: str = "norm",
        *,
        layer: str | None = None,
        first: int | None = None,
        last: int | None = None,
        findings: bool = True,
    ) -> Figure:
        """Plot one statistic of every tensor of a kind, as colours.

        Args:
            kind: The tensors' kind, such as ``"grad"``, ``"activation"`` or ``"update"``.
            stat: One of ``norm``, ``rms``, ``mean``, ``std``, ``min``, ``max``, ``abs_max``,
                ``abs_mean``, ``zero_share``, ``dead_share``, ``non_finite``, ``count``, ``zeros``,
                ``nans``, ``infs``, ``idle_units`` and ``dead_units``. Updates also have ``ratio``,
                their norm divided by their weight's.
            layer: Show only the tensors of this layer and of those within it.
            first: The first step to show. By default, the run's first.
            last: The last step to show, which is included. By default, the run's last.
            findings: Whether to diagnose the run, and mark its faults' first steps and layers.

        Returns:
            A figure with a row for each tensor, in order of execution, and a column for each step
            or group of steps.
        """
        values = self._data.heatmap(kind, stat, layer, step_window(first, last))
        return draw_heatmap(values, kind, stat, self._data.faults(findings))

    def signal(
        self,
        name: str,
        layer: str | None = None,
        *,
        first: int | None = None,
        last: int | None = None,
        findings: bool = True,
    ) -> Figure:
        """Plot one signal, such as the largest attention logit or each expert's share.

        Args:
            name: A name from ``run.signals()``, or ``"grad_norm_before_clip"``.
            layer: The layer whose heads or experts to show. By default, each layer is one row,
                which has its head or expert that is nearest to trouble.
            first: The first step to show. By default, the run's first.
            last: The last step to show, which is included. By default, the run's last.
            findings: Whether to diagnose the run, and mark its faults' first steps and rows.

        Returns:
            A figure with a heatmap of layers, heads or experts by steps, or with a line if there
            is only one value at each step.

        Examples:
            >>> run = layerscope.open_run(example_run)
            >>> run.plot.signal("adam_rms", findings=False).savefig("adam.png")
        """
        window = step_window(first, last)
        if name == NORM_BEFORE_CLIP:
            curve = self._data.norm_before_clip(layer, window)
            return curves.draw_line(curve, look_of(name).title, name, self._data.faults(findings))
        found = self._data.signal(name, layer, window)
        return signals.draw_signal(found, name, layer, self._data.faults(findings))

    def timing(
        self, *, first: int | None = None, last: int | None = None, findings: bool = True
    ) -> Figure:
        """Plot where the time of each step goes.

        Args:
            first: The first step to show. By default, the run's first.
            last: The last step to show, which is included. By default, the run's last.
            findings: Whether to diagnose the run, and mark where its faults begin.

        Returns:
            A figure with each step's length, above the share of it that each phase takes.
        """
        timings = self._data.timings(step_window(first, last))
        return curves.draw_timing(timings, self._data.faults(findings))

    def compare_runs(
        self,
        other: "Run | str | os.PathLike[str]",
        *,
        first: int | None = None,
        last: int | None = None,
    ) -> Figure:
        """Plot this run over another, and mark the step at which they first differ.

        Args:
            other: The other run, or its path.
            first: The first step to show. By default, each run's first.
            last: The last step to show, which is included. By default, each run's last.

        Returns:
            A figure with both losses, and both norms of the tensor in which the runs first differ.
        """
        sides = self._data, PlotData(self._open_other(other))
        window = step_window(first, last)
        comparison = compare_runs(sides[0].source, sides[1].source)
        return comparisons.draw_runs(comparison, sides, window)

    def compare_snapshots(
        self, name: str, step: int, other_step: int, *, kind: str = "weight"
    ) -> Figure:
        """Show how a stored tensor changed between two snapshots.

        A large tensor is shrunk to blocks, each of which shows its value furthest from zero.

        Args:
            name: The tensor's name, or an alias.
            step: The step of the first snapshot.
            other_step: The step of the second snapshot.
            kind: The tensor's kind.

        Returns:
            A figure with the tensor at both steps, and its change from the first to the second.
        """
        stored = self._data.source.snapshots.query(name, kind, 0)
        before, after = (stored.read(at, None) for at in (step, other_step))
        if before.shape != after.shape or not before.size:
            raise UsageError(
                f"{kind} {name!r} has the shape {before.shape} at step {step} and {after.shape} at "
                f"step {other_step}. A picture needs one shape, and at least one element."
            )
        title = f"{kind}: {layer_name(name)}"
        return comparisons.draw_snapshots(title, (step, before), (other_step, after))
