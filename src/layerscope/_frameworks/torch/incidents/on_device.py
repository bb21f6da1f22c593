"""Holds on to the latest steps until the device has said whether they were sound."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from layerscope._frameworks.torch.device.summariser import Scale
from layerscope._frameworks.torch.incidents.capture import Capture
from layerscope._frameworks.torch.incidents.finiteness import spoiled
from layerscope._frameworks.torch.structure import Structure
from layerscope._record.session import Session
from layerscope._summary.rows import Series

# A gradient that overflows at this loss scale does not do so because of the scale.
HOPELESS_SCALE = 2.0**-8
# A device's queue seldom lets the host get more than a step or two ahead.
_MOST_HELD_STEPS = 4

# The kind and layer of what was not finite, and whether there was a NaN.
_News = set[tuple[str, str, bool]]


@dataclass(slots=True)
class _Step:
    capture: Capture
    # None where no loss scaler was at work.
    unscale: float | None = None


class Hindsight:
    def __init__(self, session: Session, listens: bool) -> None:
        self._session, self._late = session, session.late
        self._held: dict[int, _Step] = {}
        self._news: dict[int, _News] = defaultdict(set)
        self._trusts_updates = True
        self._late.on_non_finite = self._note if listens else None

    def check_gradient(self, values: Tensor) -> None:
        step = self._session.step

        def note(finite: float) -> None:
            if not finite:
                self._news[step].add(("grad", "", True))

        self._late.when_known(note, values.isfinite().all())

    def hold(self, capture: Capture, unscale: Scale | None) -> None:
        """Call as a step ends, in place of clearing its capture."""
        self._held[self._session.step] = held = _Step(capture.set_aside())
        if unscale is not None:
            self._late.when_known(partial(setattr, held, "unscale"), unscale)
        for old in list(self._held.values())[:-_MOST_HELD_STEPS]:
            old.capture.clear()
            old.capture.note("The device was too far behind for the step's inputs to be kept.")

    def review(self, structure: Structure, wait: bool) -> Callable[[], None] | None:
        """Return what writes the first harmful step among those held, if one is known."""
        if wait and self._held:
            self._late.catch_up()
        last = self._session.step if wait else self._late.last_step
        for step in [step for step in self._held if step <= last]:
            held, news = self._held.pop(step), self._news.get(step)
            if news and (cause := self._cause(structure, news, held.unscale)):
                self.stop()
                held.capture.note(
                    "The device reported the fault only after the step, so the weights and "
                    "buffers were looked at later."
                )
                return partial(held.capture.write, structure, cause, 1 / (held.unscale or 1), step)
            held.capture.clear()
        for step in [step for step in list(self._news) if step <= last]:
            del self._news[step]
        return None

    def stop(self) -> None:
        self._late.on_non_finite = None
        self._held.clear()

    def _note(self, step: int, series: Series, has_nan: bool) -> None:
        self._news[step].add((series.kind, series.layer, has_nan))

    def _cause(self, structure: Structure, news: _News, unscale: float | None) -> str | None:
        kinds = {kind for kind, _, _ in news}
        roots = (layer for layer in structure.layers.values() if layer.module is layer.root)
        if any(("activation", root.path, True) in news for root in roots):
            return "output"
        if "loss" in kinds:
            return "loss"
        # A scaler skips every step whose gradients are not finite.
        if "grad" in kinds and (unscale is None or unscale * HOPELESS_SCALE > 1):
            return "gradient"
        if "update" in kinds and self._trusts_updates:
            slots = structure.parameters.items()
            if spoiled({key: slot.tensor for key, slot in slots if slot.tensor is not None}):
                return "update"
            # A weight with a mask's minus infinity changes by NaN, and would cost a wait each step.
            self._trusts_updates = False
        return None
