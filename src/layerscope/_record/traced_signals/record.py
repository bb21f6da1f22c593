"""`SignalRecord`, which turns the summaries that a Keras or JAX step sends into signals."""

from collections.abc import Hashable, Sequence
from functools import partial
from math import sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerscope._record.journal import Journal
from layerscope._record.plan import StepPlan
from layerscope._record.traced_passes import PassLog, TracedPass
from layerscope._stats.signals import ADAM_RMS, ATTENTION_ENTROPY, LOGIT_MAX, NORM_BEFORE_CLIP


class SignalRecord:
    """The host's side of the signals. Under `vmap`, a summary has more axes in front."""

    def __init__(self, journal: Journal, passes: PassLog) -> None:
        self._journal, self._passes = journal, passes
        # By step, the squared norm of each set of gradients that was clipped.
        self._squares: dict[int, dict[Hashable, float]] = {}

    def add_attention(
        self, plan: StepPlan, layer: str, site: TracedPass, summary: NDArray[Any]
    ) -> None:
        """Add one call of attention, unless its pass turns out to have trained nothing."""
        if not plan.recorded:
            return
        parts = summary.reshape(-1, *summary.shape[-2:])
        peaks, (entropies, rows) = parts[:, 0].max(0), parts[:, 1:].sum(0)
        if rows.any():
            # A head whose rows are all masked has no figures.
            rows = np.where(rows > 0, rows, np.nan)
            figures = np.where(rows > 0, peaks, np.nan), entropies / rows
            write = partial(self._write_attention, plan.step, layer, float(np.nanmean(rows)))
            self._passes.unless_withdrawn(plan.step, site, partial(write, *figures))

    def add_adam(
        self, plan: StepPlan, weights: Sequence[tuple[str, int]], ratios: NDArray[Any]
    ) -> None:
        """Add Adam's mean ratios, given the layer and the size of each one's weight."""
        if not plan.recorded:
            return
        sums: dict[str, tuple[float, int]] = {}
        means = ratios.reshape(-1, len(weights)).mean(0).tolist()
        for (layer, size), mean in zip(weights, means, strict=True):
            total, count = sums.get(layer, (0.0, 0))
            sums[layer] = total + mean * size, count + size
        for layer, (total, count) in sums.items():
            self._journal.signals.add(plan.step, ADAM_RMS, layer, sqrt(total / count), count)

    def add_clipping(self, plan: StepPlan, weights: Hashable, squares: NDArray[Any]) -> None:
        """Add the squared norms of some gradients. If they are clipped again, the first stay."""
        if plan.recorded or plan.light:
            own = self._squares.setdefault(plan.step, {})
            own.setdefault(weights, float(squares.sum(dtype=np.float64)))

    def complete_step(self, step: int) -> float | None:
        """Write and return the norm of all that the step has clipped."""
        squares, self._squares = self._squares.get(step), {}
        if not squares:
            return None
        self._journal.scalar(step, NORM_BEFORE_CLIP, norm := sqrt(sum(squares.values())))
        return norm

    def _write_attention(
        self, step: int, layer: str, rows: float, peaks: NDArray[Any], entropies: NDArray[Any]
    ) -> None:
        self._journal.signals.add(step, LOGIT_MAX, layer, peaks, rows)
        self._journal.signals.add(step, ATTENTION_ENTROPY, layer, entropies, rows)
