"""The light steps of Keras and JAX, which reduce each tensor to two numbers.

Such a pair is a *glance*. It holds a tensor's minimum and maximum, or for a parameter's gradient,
its norm in both places. It is computed where the tensor is, and `GlanceRecord` turns a step's
glances into what light_steps.py keeps.
"""

import math
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerscope._record.light_steps import Check, OriginLog, Passage
from layerscope._record.plan import StepPlan
from layerscope._record.series import TensorSeries
from layerscope._record.session import Session
from layerscope._stats import layout as at
from layerscope._stats.packing import Packed
from layerscope._stats.signals import GRAD_NORM

LIGHT_KINDS = frozenset({"grad", "activation", "activation_grad"})
# A model with more layers than this is checked down to the first depth that has enough of them.
_MOST_LAYERS, _ENOUGH_LAYERS = 32, 12


class Glance(NamedTuple):
    """A result of `glance` that has reached the host."""

    low: float
    high: float


def glance(xp: Any, target: TensorSeries, values: Any) -> Any:
    """Return the glance of float32 or float64 values as a vector. ``xp`` has NumPy's functions."""
    if target.series.kind == "grad":
        return xp.stack([xp.sqrt(xp.sum(values * values))] * 2)
    # Not every device's minimum and maximum pass a NaN on.
    any_nan = xp.sum(xp.where(xp.isnan(values), values, 0))
    return xp.stack([xp.min(values), xp.max(values)]) + any_nan


class GlanceRecord:
    """Collects a step's glances, writes them, and reports what is suspicious."""

    def __init__(self, session: Session) -> None:
        self._origins = OriginLog(session.journal, session.writer.origin.rank)
        self._deepest = math.inf
        self._norms: dict[str, float] = {}
        self._checks: list[tuple[TensorSeries, Glance]] = []

    def choose(self, layers: Iterable[str]) -> None:
        """Decide which of the recorded layers to check: all of a small model, or its blocks."""
        depths = sorted(layer.count("/") for layer in layers if layer)
        self._deepest = math.inf
        if len(depths) > _MOST_LAYERS:
            self._deepest = next(
                most for most in count() if sum(d <= most for d in depths) >= _ENOUGH_LAYERS
            )

    def covers(self, target: TensorSeries) -> bool:
        """Tell whether any step may glance at a tensor."""
        kind, layer = target.series.kind, target.series.layer
        if kind in ("activation", "activation_grad"):
            return layer.count("/") <= self._deepest
        return kind == "grad" or (kind == "input" and target.always)

    def wants(self, plan: StepPlan, target: TensorSeries) -> bool:
        """Tell whether this step glances at a tensor. The batch is checked with the activations."""
        kind = target.series.kind
        return ("activation" if kind == "input" else kind) in plan.light and self.covers(target)

    def add(
        self, target: TensorSeries, value: Glance | Packed | NDArray[Any], scale: float
    ) -> None:
        """Add a tensor's glance, or take one from its summary or its values."""
        is_norm = target.series.kind == "grad"
        if isinstance(value, Packed):
            value = _of_packed(value.vector.tolist(), is_norm)
        elif not isinstance(value, Glance):
            if value.dtype.kind in "biu" or not value.size:
                return
            value = _of_array(value, is_norm)
        if is_norm:
            self._norms[target.series.name] = value.high * scale
        elif not value.low > value.high:  # As they are for a tensor with no elements.
            self._checks.append((target, value))

    def complete_step(
        self, session: Session, flows: Mapping[str, Any], before_clipping: float | None
    ) -> None:
        """Write the step's glances. ``flows`` has the ``dataflow`` record of each output."""
        norms, self._norms, checks, self._checks = self._norms, {}, self._checks, []
        if checks:
            found = [_check(target, value, flows) for target, value in checks]
            if self._origins.add(session.step, found)["forward"]:
                session.suspicion.notice()
        if norms:
            session.journal.signals.add_each(session.step, GRAD_NORM, [*norms], [*norms.values()])
            whole = math.hypot(*norms.values())
            session.suspicion.judge_norm(before_clipping or whole)
            # A loss scaler overflows on purpose now and then, and skips that update.
            if not (math.isfinite(whole) or session.steps.skips):
                session.suspicion.notice()


def _check(target: TensorSeries, value: Glance, flows: Mapping[str, Any]) -> Check:
    kind, name, layer = target.series.kind, target.series.name, target.series.layer
    if kind == "input":
        return Check("batch", layer, Passage(), False, *value)
    passage = Passage(layer, list(flows.get(name, {}).get("into", ())))
    return Check("output" if kind == "activation" else "gradient", layer, passage, False, *value)


def _of_array(array: NDArray[Any], is_norm: bool) -> Glance:
    values = np.abs(array) if array.dtype.kind == "c" else array
    values = values if values.itemsize >= 4 else values.astype(np.float32)
    if not is_norm:
        return Glance(float(values.min()), float(values.max()))
    with np.errstate(all="ignore"):
        norm = float(np.linalg.norm(values.reshape(-1)))
    return Glance(norm, norm)


def _of_packed(vector: list[float], is_norm: bool) -> Glance:
    low, high, unit, centre, offset, square, _ = vector[: at.PACKED_COUNTS]
    digits = np.reshape(vector[at.PACKED_COUNTS : at.PACKED_FIELDS], (4, 2))
    finite, _, nans, infs = (digits @ (at.COUNT_BASE, 1)).tolist()
    if nans or infs:
        return Glance(math.nan, math.nan) if nans else Glance(-math.inf, math.inf)
    if not is_norm:
        return Glance(low, high)
    middle = centre / unit if finite else 0.0
    norm = unit * math.sqrt(finite * max(middle * middle + 4 * (middle * offset + square), 0.0))
    return Glance(norm, norm)
