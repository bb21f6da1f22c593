"""Acts in Python on the signals that a Keras step sends, and reports its steps to the counter.

A step may be compiled, so the wrappers cannot act directly. They send signals through a channel,
which calls the methods here in the step's own order.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import keras
from numpy.typing import NDArray

from layerscope._errors import NonFiniteError
from layerscope._record.live import first_nan
from layerscope._record.receiver import Receiver, Value
from layerscope._record.series import TensorSeries, storable
from layerscope._record.session import Session
from layerscope._record.steps import COMPLETE, OPEN
from layerscope._record.traced_passes import TracedPass
from layerscope._store.tables.recorder_scalars import DATA, UNSPLIT

# These are sent with each micro-batch, and recorded with the first.
_STATE_KINDS = frozenset({"weight", "buffer", "optimizer_state"})
_SCALED_KINDS = frozenset({"activation_grad", "input_grad"})


class ModelDescription(NamedTuple):
    """The models' layers and parameter states, as they were when a step was traced."""

    layers: list[dict[str, Any]]
    states: dict[str, dict[str, Any]]


class KerasStepHandler(Receiver):
    """The `Receiver` for Keras, which also turns a step's signals into steps, scalars and errors.

    ``fit`` sends `begin_batch` and `end_batch`. A hand-written loop sends `begin_call` and
    `end_update`. In both, each optimizer sends `begin_update`.

    Attributes:
        has_updated: Whether any optimizer has been applied.
        tapped_layers: By name, the records of the layers that only `layerscope.tap` knows.
    """

    def __init__(self, session: Session, threads: int) -> None:
        super().__init__(session, threads)
        self.has_updated = False
        self.tapped_layers: dict[str, dict[str, Any]] = {}
        # The reason for a NonFiniteError that is yet to be raised, and its step.
        self._error: str | None = None
        self._error_step = 0
        self._described: ModelDescription | None = None
        # Whether the optimizer at work only accumulates, and whether all have in this batch.
        self._accumulating = False
        self._only_accumulated: bool | None = None
        self._loss_scale: float | None = None
        self._skipped = False
        # Whether the gradients of a skipped update still have the loss scale in them.
        self._skipped_are_scaled = True
        # The optimizers, by number, whose learning rate has been written in this step.
        self._rated: set[int] = set()
        self._tracked: dict[str, float] = {}
        self._logs: dict[str, list[float]] = {}
        self._in_batch = False
        # A digest of the weights, as the step's latest pass found them before any training.
        self._digest: float | None = None

    def wants(self, target: TensorSeries) -> bool:
        """Tell whether to record a tensor. Gradients wait for the last micro-batch of a step."""
        kind = target.series.kind
        if kind in _STATE_KINDS:
            return target.step != self.session.plan.step and super().wants(target)
        if target.site and not target.source and self.session.steps.state is COMPLETE:
            return False  # Another thread's pass has outlasted the step.
        return not (self._accumulating and kind in ("grad", "update")) and super().wants(target)

    def take(
        self, target: TensorSeries, value: Value, unscale: float = 1.0, shape: Any = None
    ) -> bool:
        """Record a tensor, undoing the loss scale where it has one."""
        kind = target.series.kind
        is_rejected = self._skipped and self._skipped_are_scaled and kind == "grad"
        if self._loss_scale and (kind in _SCALED_KINDS or is_rejected):
            unscale = 1 / self._loss_scale
        return super().take(target, value, unscale, shape)

    def take_change(self, update: TensorSeries, weight: NDArray[Any]) -> bool:
        return self._accumulating or super().take_change(update, weight)

    def take_attention(self, layer: str, site: TracedPass, summary: NDArray[Any]) -> None:
        if self.session.steps.state is not COMPLETE:
            super().take_attention(layer, site, summary)

    def take_adam(self, weights: Sequence[tuple[str, int]], ratios: NDArray[Any]) -> None:
        if not self._accumulating:
            super().take_adam(weights, ratios)

    def take_clipping(self, weights: Hashable, squares: NDArray[Any]) -> None:
        if not self._accumulating:
            super().take_clipping(weights, squares)

    def lap(self, phase: str) -> None:
        """Charge the time since the last lap to a phase, where the signals' timing can be trusted.

        That needs signals that mark both ends of the batch's work.
        """
        session, backend = self.session, keras.backend.backend()
        options = session.options
        # XLA may delay any work that no signal depends on.
        sends_all = "update" in options.kinds and not (
            options.include or options.exclude or options.include_types
        )
        if not (session.device_rows.in_use or self.is_behind) and (
            backend == "torch" or (backend == "jax" and sends_all)
        ):
            session.timer.lap(phase)

    def begin_batch(self) -> None:
        """Open the step, as a batch of ``fit`` or ``train_on_batch`` begins."""
        self.lap(DATA)
        self._begin()
        self._in_batch = True
        if self._digest is not None:
            self.forget_state()
        self._digest = None

    def begin_call(self, digest: Any) -> None:
        """Open the step, as a hand-written loop calls a model.

        ``digest`` is a number that changes if the model's weights are swapped for others.
        """
        session = self.session
        if self._in_batch:  # Another thread calls the model while `fit` runs.
            return
        session.steps.complete_call()
        is_first = session.steps.state is not OPEN
        self._begin()
        if is_first:
            self._digest = float(digest)
        elif self._digest not in (None, float(digest)) and not self.passes.any_was_reached():
            # The earlier passes were a validation on other weights, such as an average.
            self._digest = float(digest)
            self.forget_state()

    def scale_loss(self, scale: Any) -> None:
        """Note the factor that the loss has been multiplied by."""
        self._loss_scale = float(scale)

    def begin_update(self, number: int, among: int, due: Any, rate: Any, scale: Any) -> None:
        """Note that an optimizer is about to be applied, and write its learning rate.

        Args:
            number: Its position among the optimizers.
            among: How many optimizers there are.
            due: Whether it changes the weights now, rather than only accumulating gradients.
            rate: Its learning rate, or NaN if that is unknown.
            scale: The loss scale, or 0 for none.
        """
        session = self.session
        # After the last listed optimizer, the others may still take their turn in its step.
        if session.steps.state is not COMPLETE or number in self._rated:
            self._open()
        self._accumulating, self._skipped, self.has_updated = not due, False, True
        self._digest = None
        self._only_accumulated = self._accumulating and self._only_accumulated is not False
        self._loss_scale = float(scale) or None
        if self._accumulating or number in self._rated:
            return
        self._rated.add(number)
        scalars = {"lr": rate} if number == 0 else {}
        if among > 1:
            scalars[f"lr/{number}/0"] = rate
        for name, value in scalars.items():
            if not math.isnan(value):
                session.journal.scalar(session.steps.number, name, float(value))

    def skip_update(self, are_scaled: bool) -> None:
        """Note that a loss scaler has withheld the update, and whether its gradients are scaled."""
        self._skipped_are_scaled = are_scaled
        self._skipped, self._accumulating, self._only_accumulated = True, False, False
        self.session.steps.skip_update()

    def end_update(self) -> None:
        """Complete the step of a hand-written loop, once its last optimizer has been applied."""
        self._in_batch = False
        if not self._accumulating:
            self._complete()

    def track(self, name: str, value: Any) -> None:
        """Note this batch's own value of a metric, of which Keras logs only the running mean."""
        self._tracked[name] = float(value)

    def end_batch(
        self, describe: Callable[[], None], sources: Mapping[str, str | None], *values: Any
    ) -> None:
        """Write a batch's logs and complete the step, unless gradients were only accumulated.

        Args:
            describe: Writes the description of the models.
            sources: For each name in the logs, the metric whose running mean it is, if any.
            *values: The logs' values, in the same order.
        """
        session, self._in_batch = self.session, False
        self.lap(UNSPLIT)
        describe()
        for (name, source), value in zip(sources.items(), values, strict=True):
            if source in self._tracked:
                self._logs.setdefault(name, []).append(self._tracked[source])
            else:
                self._logs[name] = [float(value)]
        loss = self._logs.get("loss", [0.0])[-1]
        if not math.isfinite(loss) and not self._skipped:
            session.steps.note_bad_loss()
            self._schedule_error(f"the loss is {loss}")
        if self._only_accumulated and not self._error:
            return
        for name, seen in self._logs.items():
            mean = fmean(seen) if all(map(math.isfinite, seen)) else sum(seen)
            session.journal.scalar(session.steps.number, storable(name), mean, "user")
            if name == "loss":
                session.judge_loss(mean)
        self._complete()

    def describe(
        self, description: ModelDescription, modes: Mapping[str, bool], flows: Mapping[str, Any]
    ) -> None:
        """Write the events for the layers, parameters, modes and dataflow that have changed."""
        step = self.session.steps.number
        if description is not self._described:
            self._described = description
            self.model_events.layers(step, description.layers)
            self.model_events.parameter_state(step, description.states)
        self.model_events.modes(step, modes)
        self.model_events.dataflow(step, flows)

    def check_weights(self, names: Sequence[str], at_once: bool, first_bad: Any) -> None:
        """Raise or schedule `NonFiniteError` if an update would have made a weight non-finite.

        ``first_bad`` is that weight's index in ``names``, or negative if there is none.
        """
        if first_bad >= 0:
            self._schedule_error(f"the update would have spoiled {names[int(first_bad)]}")
            if at_once:
                self.raise_alarm()

    def _schedule_error(self, what: str) -> None:
        if self._error is None and self.session.options.on_non_finite == "raise":
            self._error, self._error_step = what, self.session.steps.number

    @property
    def is_alarmed(self) -> bool:
        """Whether a `NonFiniteError` is waiting to be raised."""
        return self._error is not None

    def raise_alarm(self) -> None:
        """Complete and write the step, then raise the waiting `NonFiniteError`."""
        session, guard, step = self.session, self.session.boundary.guard, self._error_step
        what, self._error = self._error, None
        self._complete()
        guard("statistics", session.flusher.flush)()
        first = guard("the check for NaN", first_nan)(session.writer.folder, step)
        raise NonFiniteError(
            f"At step {step}, {what}. The weights are still finite."
            + (f" The first NaN that was seen is in {first}." if first else "")
            + f" For the cause, run: layerscope diagnose {session.writer.path}"
        )

    def count_lost_steps(self, count: int) -> None:
        """Count steps whose messages were lost, so that later steps keep their numbers."""
        session, was_paused = self.session, self.session.paused
        self._in_batch = False
        for _ in range(count):
            if session.steps.state is not OPEN:
                session.set_paused(True)
                self._open()
            session.steps.complete()
            if session.steps.counts_calls:
                session.set_paused(True)
                self._open()
        session.set_paused(was_paused)

    def _begin(self) -> None:
        self._only_accumulated, self._skipped, self._tracked = None, False, {}
        self._open()

    def _open(self) -> None:
        if self.session.steps.state is not OPEN:
            self._rated, self._logs = set(), {}
        self.session.steps.open()

    def _complete(self) -> None:
        session = self.session
        if self.tapped_layers:
            self.model_events.layers(session.steps.number, list(self.tapped_layers.values()))
        if self._loss_scale is not None and session.steps.state is not COMPLETE:
            session.journal.scalar(session.steps.number, "loss_scale", self._loss_scale)
        session.steps.complete()
