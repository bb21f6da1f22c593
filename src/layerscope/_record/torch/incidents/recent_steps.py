"""Holds the captures of finished steps until an accelerator has said whether they had a NaN."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from layerscope._frameworks.torch.structure import Structure
from layerscope._record.session import Session
from layerscope._record.torch.device.summariser import Scale
from layerscope._record.torch.incidents.capture import CapturedStep, StepCapture
from layerscope._record.torch.incidents.finiteness import (
    non_finite_except_masks,
)
from layerscope._record.torch.incidents.writing import IncidentWriter
from layerscope._stats.rows import Series

# If gradients still overflow at a loss scale below this, the scale is not the cause.
MIN_USEFUL_LOSS_SCALE = 2.0**-8

# For each non-finite tensor of a step: its kind, its layer, and whether it had a NaN.
_Reports = set[tuple[str, str, bool]]


@dataclass(slots=True)
class _PendingStep:
    """A captured step whose results have not yet arrived from the device."""

    step: CapturedStep
    # The inverse of the loss scale, or None without a scaler.
    unscale: float | None = None


class RecentSteps:
    """The finished steps that wait for their results from a device, and the faults reported so far.

    On an accelerator a NaN is seen only after its step has ended, so each step's capture is kept
    until then. Reports are collected only if there is a ``writer``.
    """

    def __init__(self, session: Session, writer: IncidentWriter | None) -> None:
        self._session, self._device_rows, self._writer = session, session.device_rows, writer
        self._held: dict[int, _PendingStep] = {}
        self._reports: dict[int, _Reports] = defaultdict(set)
        self._trusts_updates = True
        self._device_rows.on_non_finite = self._note if writer else None

    def check_gradient(self, values: Tensor) -> None:
        """Have the device check a gradient, and report later if it is not finite."""
        step = self._session.step

        def note(finite: float) -> None:
            if not finite:
                self._reports[step].add(("grad", "", True))

        self._device_rows.when_known(note, values.isfinite().all())

    @property
    def size(self) -> int:
        """The bytes that the held steps take."""
        return sum(held.step.size for held in self._held.values())

    def hold(self, step: CapturedStep, unscale: Scale | None) -> None:
        """Keep the step that is ending. ``unscale`` is the inverse of any loss scale."""
        self._held[self._session.step] = held = _PendingStep(step)
        if unscale is not None:
            self._device_rows.when_known(partial(setattr, held, "unscale"), unscale)

    def review(self, structure: Structure, capture: StepCapture, wait: bool) -> None:
        """Release the steps whose results have arrived, and save those that are incidents.

        With ``wait``, this first waits for the device.
        """
        if (writer := self._writer) is None:
            return
        if wait and self._held:
            self._device_rows.catch_up()
        current = self._session.step
        last = current if wait else self._device_rows.last_step
        for step in [step for step in self._held if step <= last]:
            held, reports = self._held.pop(step), self._reports.get(step)
            is_due = reports and writer.wants_non_finite
            if is_due and reports and (cause := self._cause(structure, reports, held.unscale)):
                held.step.note(
                    "The device reported the fault only after the step, so the weights and "
                    "buffers were looked at later."
                )
                writer.save_non_finite(held.step, structure, cause, step)
            elif held.step.spikes:
                writer.save_spikes(held.step, capture.earlier, structure, step, is_late=True)
            elif not reports:
                capture.remember(held.step)
        for step in [step for step in list(self._reports) if step <= min(last, current - 1)]:
            del self._reports[step]

    def stop(self) -> None:
        """Drop the held steps, and stop collecting reports."""
        self._device_rows.on_non_finite = self._writer = None
        self._held.clear()

    def _note(self, step: int, series: Series, has_nan: bool) -> None:
        self._reports[step].add((series.kind, series.layer, has_nan))

    def _cause(self, structure: Structure, reports: _Reports, unscale: float | None) -> str | None:
        """Return what a step's reports show to be at fault, such as "loss", or else None."""
        kinds = {kind for kind, _, _ in reports}
        roots = (layer for layer in structure.layers.values() if layer.module is layer.root)
        if any(("activation", root.path, True) in reports for root in roots):
            return "output"
        if "loss" in kinds:
            return "loss"
        # A scaler skips every step whose gradients are not finite.
        if "grad" in kinds and (unscale is None or unscale * MIN_USEFUL_LOSS_SCALE > 1):
            return "gradient"
        if "update" in kinds and self._trusts_updates:
            slots = structure.parameters.items()
            if non_finite_except_masks(
                {key: slot.tensor for key, slot in slots if slot.tensor is not None}
            ):
                return "update"
            # The update of a weight that holds a mask's -inf is always NaN. Checking the weights
            # for that would mean a wait in every step.
            self._trusts_updates = False
        return None
