"""Records the tensors that a Keras or JAX step sends to the host.

Such a step is usually traced once and compiled, so no Python hook runs in it. While it is traced, a
framework's `Channel` adds operations that send its tensors. As it runs, they arrive at the
`Receiver`, which numbers the calls and records what the step's plan wants.
"""

import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from layerscope._record.glances import Glance, GlanceRecord
from layerscope._record.journal import ModelEvents
from layerscope._record.plan import StepPlan
from layerscope._record.series import TensorSeries
from layerscope._record.session import Session
from layerscope._record.sink import TensorSink
from layerscope._record.traced_passes import PassLog, TracedPass
from layerscope._record.traced_signals.record import SignalRecord
from layerscope._stats.packing import Packed
from layerscope._stats.row_buffer import UnitHistory, readable
from layerscope._stats.threads import threads_of
from layerscope._stats.updates.stratified import DenseMemory


class DeviceTensor(NamedTuple):
    """A tensor that stays on its accelerator, and is summarised there."""

    dtype: str
    shape: tuple[int, ...]
    # Has the device summarise it, given the step, the call, the scale and the units' history.
    summarise: Callable[[int, int, float, UnitHistory], None]


# What can arrive: the whole tensor, a summary that a device has made, the promise of one, or a
# light step's glance.
_Figures = NDArray[Any] | Packed | DeviceTensor
Value = _Figures | Glance

_FORWARD_KINDS = {"activation_grad": "activation", "input_grad": "input"}
# How long a running step waits for `Receiver.renew`.
_RENEWAL_SECONDS = 5.0


class Channel(Protocol):
    """Carries tensors from a step to a `Receiver`, in the order in which they were sent.

    All but `catch_up` are called while the step is traced, or run eagerly.
    """

    def send(self, targets: Sequence[TensorSeries], tensors: Sequence[Any]) -> None:
        """Have `Receiver.take` see each tensor as it is at this point."""

    def intercept(self, target: TensorSeries, tensor: Any) -> Any:
        """Return the same values, in a tensor whose gradient is sent to ``target``."""

    def send_updates(
        self,
        targets: Sequence[TensorSeries],
        weights: Sequence[Any],
        gradients: Sequence[Any],
        change: Callable[[], Sequence[Any]],
    ) -> None:
        """Call ``change`` once, which returns the new weights, and send what it did to them.

        The gradients, some of which may be None, show where a large weight is about to change.
        """

    def signal(self, action: Callable[..., None], *scalars: Any) -> None:
        """Have the host call ``action`` with these tensors' values."""

    def show(self, action: Callable[..., None], *tensors: Any) -> None:
        """Have the host call ``action`` with these arrays, which it may not keep.

        Unlike a signal, they may be dropped where a buffer is full.
        """

    def summarise(
        self,
        action: Callable[..., None],
        compute: Callable[..., Any],
        *tensors: Any,
        is_light: bool = False,
    ) -> None:
        """Have the host call ``action`` with the small array that ``compute(*tensors)`` returns.

        No gradient passes through it, and a step that is not recorded may leave it out. With
        ``is_light``, the budget's light steps have it too.
        """

    def catch_up(self) -> None:
        """Return once all that finished steps have sent has arrived."""


class Receiver(TensorSink):
    """The `TensorSink` of Keras and JAX, which is given NumPy arrays or finished summaries.

    It is called by one thread at a time, in the step's own order, inside the error boundary.
    Compiled programs hold it, where the garbage collector cannot look. So it holds no model, and
    its session only weakly.

    Attributes:
        is_behind: Whether some steps' messages arrive only after those steps have run.
    """

    is_behind = False

    def __init__(self, session: Session, threads: int = 1) -> None:
        self.renew(session)
        self.boundary, self.journal = session.boundary, session.journal
        self.passes = PassLog()
        self._signals = SignalRecord(session.journal, self.passes)
        self.glances = GlanceRecord(session)
        self.model_events = ModelEvents(session.journal)
        self._targets: dict[tuple[str, str], TensorSeries] = {}
        if threads > 1:
            session.row_buffer.use_threads(threads_of(None), threads)

    def renew(self, session: Session) -> None:
        """Take a new weak reference to the session.

        The garbage collector clears the old one before an abandoned recorder ends its last step.
        """
        self.session = weakref.proxy(session)
        self._reference = weakref.ref(session)

    def hold_session(self) -> Session | None:
        """Return the session for a running step to hold, waiting for `renew` if need be."""
        deadline = None
        while (session := self._reference()) is None and self.boundary.open:
            deadline = deadline or time.monotonic() + _RENEWAL_SECONDS
            if time.monotonic() > deadline:
                break
            time.sleep(0.001)
        return session

    def settle(self) -> None:
        """Withdraw the rows of this step's forward passes that trained nothing. Write the rest."""
        self.passes.settle(self.session.withdraw, "activation_grad" in self.session.plan.wanted)
        before_clipping = self._signals.complete_step(self.session.step)
        self.glances.complete_step(self.session, self.model_events.flows, before_clipping)

    def take_attention(self, layer: str, site: TracedPass, summary: NDArray[Any]) -> None:
        self._signals.add_attention(self.session.plan, layer, site, summary)

    def take_adam(self, weights: Sequence[tuple[str, int]], ratios: NDArray[Any]) -> None:
        self._signals.add_adam(self.session.plan, weights, ratios)

    def take_clipping(self, weights: Hashable, squares: NDArray[Any]) -> None:
        self._signals.add_clipping(self.session.plan, weights, squares)

    def forget_state(self) -> None:
        """Let the weights and buffers be recorded again in this step, since others were seen."""
        for target in list(self._targets.values()):
            if target.series.kind in ("weight", "buffer"):
                target.step = -1

    def tensor_series(
        self,
        kind: str,
        name: str,
        layer: str,
        unit_axis: int | None = None,
        aliases: Sequence[str] = (),
        always: bool = False,
    ) -> TensorSeries:
        """Return the one `TensorSeries` for this kind and name, making it on first use."""
        if (kind, name) not in self._targets:
            role = "weight" if kind in ("grad", "update") else _FORWARD_KINDS.get(kind)
            source = self.tensor_series(role, name, layer, unit_axis, aliases) if role else None
            made = self.new_series(kind, name, layer, unit_axis, aliases)
            made.source, self._targets[kind, name] = source, made
        found = self._targets[kind, name]
        found.always |= always
        return found

    def wants(self, target: TensorSeries) -> bool:
        """Tell whether the step in progress measures, taps or glances at this tensor."""
        return self.needs_more_than_glance(target) or self.glances.wants(self.session.plan, target)

    def needs_more_than_glance(self, target: TensorSeries) -> bool:
        """Tell whether the plan measures or taps a tensor, given that it is wanted at all."""
        plan = self.session.plan
        return target.series.kind in plan.wanted or (target.always and plan.recorded)

    def take_glances(self, targets: Sequence[TensorSeries], vectors: Any) -> None:
        """Record each tensor's result of `glances.glance`."""
        for target, vector in zip(targets, vectors, strict=True):
            self.take(target, Glance(*vector.tolist()))

    def awaits(self, target: TensorSeries) -> bool:
        """Tell whether the step should hear of a gradient, if only to learn that there is one."""
        return self.session.plan.recorded or self.wants(target)

    def note_backward(self, target: TensorSeries) -> bool:
        """Note that a backward pass is being traced or run. Tell whether to send its gradient."""
        if target.site is not None:
            target.site.reached.add(target.series.layer)
        return self.session.may_want(target.series.kind)

    def take(
        self,
        target: TensorSeries,
        value: Value,
        unscale: float = 1.0,
        shape: Sequence[int] | None = None,
    ) -> bool:
        """Record a tensor times ``unscale``, if wanted. Return False if it is not finite.

        With ``shape``, the value is the rows of a sparse tensor of that shape that may not be zero.
        """
        if not self.wants(target):
            return True
        plan, site, base, layer = self.session.plan, target.site, target.base, target.series.layer
        if not isinstance(value, DeviceTensor) and self.glances.wants(plan, target):
            self.glances.add(target, value, unscale)
        if isinstance(value, Glance) or not self.needs_more_than_glance(target):
            return True
        if site is None or base is None:
            call = self._count_call(target, plan.step)
            return self._noted(target, self._record(plan, target, call, value, unscale, shape))
        if target.source:
            within, call = self.passes.backward(plan.step, site, base, target.source, layer)
        else:
            within, call = self.passes.forward(plan.step, site, base, layer)
        is_finite = self._record(plan, base, call, value, unscale, shape)
        within.is_finite &= is_finite
        return is_finite

    def _record(
        self,
        plan: StepPlan,
        target: TensorSeries,
        call: int,
        value: _Figures,
        unscale: float,
        shape: Sequence[int] | None,
    ) -> bool:
        series, buffer = target.series, self.session.row_buffer
        self._announce(target.source or target, value, shape)
        if isinstance(value, Packed | DeviceTensor):
            # Only a summary has come, which is of no use to a tap.
            if not self.is_measured(plan, target):
                return True
            history = target.histories[call]
            if isinstance(value, Packed):
                return buffer.add_packed(plan.step, series, call, value, unscale, history)
            value.summarise(plan.step, call, unscale, history)
            return True
        if plan.taps and not self.run_taps(plan, target, call, value, unscale):
            return True
        finite = self.add_array(plan.step, target, call, value, unscale, shape)
        update = self._targets.get(("update", series.name)) if series.kind == "grad" else None
        if update and update.check:
            self.note_gradient(plan.step, target, update.check)
        return finite

    def remember(
        self,
        update: TensorSeries,
        weight: NDArray[Any],
        gradient: NDArray[Any] | None = None,
        rows: NDArray[Any] | None = None,
    ) -> None:
        """Remember a weight before it changes, so that `take_change` can record the update.

        A dense ``gradient``, or the ``rows`` of a sparse one, shows where a large weight will
        change.
        """
        plan = self.session.plan
        if "update" not in plan.wanted:
            return
        update.remembered_in = plan.step
        if "update" in plan.taps or weight.dtype.kind == "c":
            update.keep_copy(weight.copy())
            return
        array = readable(weight)
        self.take_baseline(plan.step, update, DenseMemory.of(array), array.itemsize)
        if update.check is not None:
            update.check.begin_with(self.session.row_buffer, array, gradient, rows)

    def take_change(self, update: TensorSeries, weight: NDArray[Any]) -> bool:
        """Record how a weight differs from what `remember` saw in this step."""
        step = self.session.plan.step
        if update.remembered_in != step:
            return True
        if update.copy is not None:
            before, update.copy = update.copy, None
            wide = np.float32 if weight.itemsize < 4 else weight.dtype
            with np.errstate(all="ignore"):
                return self.take(update, weight.astype(wide) - before.astype(wide))
        array = readable(weight)
        memory = DenseMemory.of(array)
        if (baseline := update.baseline_for(memory.code, memory.count)) is None:
            return True
        self._announce(update.source or update, weight)
        call = self._count_call(update, step)
        return self._noted(update, self.add_update(step, update, call, memory, baseline))

    def _noted(self, target: TensorSeries, is_finite: bool) -> bool:
        """Tell the session of a gradient or an update that is not finite. Return ``is_finite``."""
        if not is_finite and target.series.kind in ("grad", "update"):
            self.session.note_nan()
        return is_finite

    def _count_call(self, target: TensorSeries, step: int) -> int:
        """Return how often a tensor has already arrived in this step, and count this time."""
        if target.step != step:
            target.step, target.calls = step, 0
        target.calls += 1
        return target.calls - 1

    def _announce(
        self, target: TensorSeries, value: _Figures, shape: Sequence[int] | None = None
    ) -> None:
        if not target.announced:
            dtype = value.dtype if isinstance(value, Packed | DeviceTensor) else value.dtype.name
            self.announce(self.session.step, target, list(shape or value.shape), dtype)
