"""Collects a light step's checks and gradient norms, and reports them once they are on the host."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.device_streams import DeviceStream, EventPair, seconds_in
from layerscope._record.adapters import check_features
from layerscope._record.light_steps import Check, OriginLog
from layerscope._record.plan import StepPlan
from layerscope._record.torch.incidents.finiteness import non_finite
from layerscope._record.torch.layers import LAYER_KINDS, CallState
from layerscope._record.torch.light.blocks import checked_modules
from layerscope._record.torch.light.checks import TensorChecks
from layerscope._record.torch.light.norms import gradient_norms
from layerscope._record.torch.parameters import ParameterProbe
from layerscope._record.torch.registry import HookRegistry
from layerscope._stats.rows import Series
from layerscope._stats.signals import GRAD_NORM

# Timing a reduction on a device costs about as much as starting it, so few steps are timed.
_TIMED_ONE_IN = 16
_MOST_WAITING = 1024

_Extremes = list[tuple[Check, Sequence[Tensor]]]


@dataclass
class _Measured:
    """What a step has measured so far. Values from a device are filled in as they arrive."""

    checks: list[Check] = field(default_factory=list)
    norms: dict[Series, float] = field(default_factory=dict)
    # The gradients whose norms are taken from their rows, which saves a device a second reading.
    from_rows: list[Series] = field(default_factory=list)
    # None unless the step is timed.
    spans: list[EventPair] | None = None


class LightRecorder:
    """Measures what a plan's ``light`` asks for, and tells the budget and the incidents of it.

    Attributes:
        has_results: Whether anything may have been measured since the last `report`.
    """

    def __init__(self, shared: CallState, registry: HookRegistry) -> None:
        self._state, self._registry = shared, registry
        self._session = session = shared.observer.session
        self._device = shared.observer.device
        self._checks = TensorChecks(shared, self._read)
        self._origins = OriginLog(session.journal, session.writer.origin.rank)
        self._structure: object = None
        self._roots: set[str] = set()
        self._measured, self.has_results = _Measured(), False
        # The checks whose extremes are still on a device, by stream and dtype.
        self._waiting: dict[tuple[DeviceStream, torch.dtype], _Extremes] = defaultdict(list)
        self._light_steps, self._device_seconds = 0, 0.0

    def start_step(self, plan: StepPlan) -> None:
        """Prepare for a step with any ``light`` kinds. Call it before the hooks are set."""
        if (structure := self._registry.structure) is not self._structure:
            self._structure = structure
            checked = {key for root in structure.roots for key in checked_modules(root)}
            probes = self._registry.layers
            for key, probe in probes.items():
                probe.is_checked = probe.chosen and key in checked
            self._checks.blocks = {
                probe.layer.path
                for probe in probes.values()
                if not probe.layer.leaf
                and checked.isdisjoint(map(id, probe.layer.module.children()))
            }
            self._roots = {probe.layer.path for probe in probes.values() if probe.is_root}
        if not plan.recorded:
            self._measured.spans = None if self._light_steps % _TIMED_ONE_IN else []
            self._light_steps += 1

    def on_call(self, plan: StepPlan) -> None:
        """Listen to an outermost call that trains, if the plan wants checks."""
        if not LAYER_KINDS.isdisjoint(plan.light):
            self.has_results = True
            self._state.listener = self._state.recomputation_listener = self._checks

    def take_gradients(self, probes: Iterable[ParameterProbe], unscale: float | Tensor) -> bool:
        """Measure the gradients' norms. Return False if a gradient is known not to be finite."""
        if not check_features(self._session, internals.NORMS):
            return True
        observer, finite = self._state.observer, True
        probes = [probe for probe in probes if observer.is_placed(probe.gradient)]
        if not probes:
            return True
        self.has_results = True
        if "grad" in self._session.plan.measured:
            held = self._device.holds
            self._measured.from_rows += [p.gradient.series for p in probes if held(p.parameter)]
            if not (probes := [probe for probe in probes if not held(probe.parameter)]):
                return True
        with torch.no_grad(), internals.unseen_by_modes(), self._timed(probes[0].parameter):
            for group, norms in gradient_norms(probes):
                if isinstance(unscale, Tensor):
                    norms *= unscale.to(norms.device)
                elif unscale != 1:
                    norms *= unscale
                series = [probe.gradient.series for probe in group]
                self._device.when_arrived(partial(_fill_norms, self._measured, series), norms)
                if not self._device.holds(norms) and not math.isfinite(norms.sum()):
                    # The norm of finite values can overflow.
                    gradients = {p: g for p in group if (g := p.parameter.grad) is not None}
                    finite = finite and not non_finite(gradients)
        return finite

    def report(self, is_scaled: bool, clipped: Sequence[Tensor]) -> None:
        """Have what was measured written. ``clipped`` holds the norms before any clipping."""
        self._send()
        measured, self._measured = self._measured, _Measured()
        self._state.recomputation_listener, self.has_results = None, False
        write = partial(self._write, self._session.step, measured, is_scaled)
        self._session.device_rows.after_rows(write, *clipped)

    def _timed(self, tensor: Tensor) -> AbstractContextManager[None]:
        if (spans := self._measured.spans) is None or not self._device.holds(tensor):
            return nullcontext()
        stream = DeviceStream.of(tensor.device)
        return nullcontext() if stream.is_capturing() else stream.timed(spans)

    def _read(self, check: Check, values: Tensor) -> None:
        self._measured.checks.append(check)
        if not self._device.holds(values):
            low, high = _extremes(check, values)
            check.low, check.high = low.item(), high.item()
            return
        with self._timed(values):
            extremes = _extremes(check, values)
        waiting = self._waiting[DeviceStream.of(values.device), values.dtype]
        waiting.append((check, extremes))
        if len(waiting) >= _MOST_WAITING:
            self._send()

    def _send(self) -> None:
        """Put the waiting extremes into the step's copy to the host."""
        waiting, self._waiting = self._waiting, defaultdict(list)
        for (stream, _), group in waiting.items():
            # Another stream could read the extremes too early, or after their memory's reuse.
            with internals.unseen_by_modes(), stream.entered():
                values = torch.stack([value for _, extremes in group for value in extremes])
                values = values.to(torch.promote_types(values.dtype, torch.float32))
                self._device.when_arrived(partial(_fill_checks, [c for c, _ in group]), values)

    def _write(self, step: int, measured: _Measured, is_scaled: bool, *clipped: float) -> None:
        """Write a step's results. If they came from a device, this runs on a background thread."""
        session, norms = self._session, measured.norms
        for series in measured.from_rows:
            seen_in, norm = self._device.gradient_norms.get(series, (None, 0.0))
            if seen_in == step:
                norms[series] = norm
        if measured.spans:
            self._device_seconds = seconds_in(measured.spans)
        if measured.checks:
            session.device_rows.charge(step, self._device_seconds)
            if self._origins.add(step, measured.checks)["forward"]:
                session.suspicion.notice()
        if norms:
            # Ranks are joined by their root mean square, which this turns into the shards' sum.
            shares = [norm * series.parts**0.5 for series, norm in norms.items()]
            session.journal.signals.add_each(step, GRAD_NORM, [s.name for s in norms], shares)
            session.suspicion.judge_norm(math.hypot(*(clipped or norms.values())))
        bad = next((series for series, norm in norms.items() if not math.isfinite(norm)), None)
        # A loss scaler overflows on purpose now and then.
        if bad and not is_scaled:
            session.suspicion.notice()
        if session.device_rows.in_use and (listener := session.device_rows.on_non_finite):
            if bad:
                listener(step, bad, math.isnan(norms[bad]))
            for check in measured.checks:
                if check.has_nan and check.of == "output" and check.passage.giver in self._roots:
                    root = str(check.passage.giver)
                    listener(step, Series(-1, "activation", root, root), True)


def _extremes(check: Check, values: Tensor) -> Sequence[Tensor]:
    """Return the least and the greatest value, or for a strided gradient the largest size twice."""
    if check.of == "gradient" and not values.is_contiguous():
        return [torch.linalg.vector_norm(values, math.inf)] * 2  # `aminmax` would make a copy.
    return torch.aminmax(values)


def _fill_norms(measured: _Measured, series: list[Series], norms: NDArray[Any]) -> None:
    measured.norms.update(zip(series, norms.tolist(), strict=True))


def _fill_checks(checks: list[Check], extremes: NDArray[np.floating[Any]]) -> None:
    for check, (low, high) in zip(checks, extremes.reshape(-1, 2).tolist(), strict=True):
        check.low, check.high = low, high
