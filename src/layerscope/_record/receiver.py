"""The host's end of a step that a framework compiles: turns what arrives into the run's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from layerscope._record.census import Census
from layerscope._record.plan import Plan
from layerscope._record.session import Session
from layerscope._summary.formats import code_of
from layerscope._summary.packing import Packed
from layerscope._summary.rows import Series
from layerscope._summary.sheet import Baseline, Biased, UnitHistories, UnitHistory, readable
from layerscope._summary.team import team_of


class Resident(NamedTuple):
    """A tensor that stays on its device, from where its packed summary follows."""

    dtype: str
    shape: tuple[int, ...]
    # Is given the step, the call, what undoes a loss scale, and the units' history.
    summarise: Callable[[int, int, float, UnitHistory], None]


Value = NDArray[Any] | Packed | Biased | Resident

_FORWARD_KINDS = {"activation_grad": "activation", "input_grad": "input"}


@dataclass(eq=False)
class Port:
    """One kind of one tensor."""

    series: Series
    unit_axis: int | None
    aliases: Sequence[str]
    # Whether it gets statistics on every recorded step, whatever the kinds chosen.
    always: bool
    # Of a gradient or an update: the port of the tensor itself.
    source: "Port | None"
    histories: UnitHistories = field(default_factory=UnitHistories)
    announced: bool = False
    step: int = -1
    calls: int = 0
    # Calls whose gradients have yet to come. The backward pass takes the latest first.
    awaiting: list[int] = field(default_factory=list)
    # Of a weight: what its update is measured against, and the step that it is from.
    earlier: Baseline | NDArray[Any] | None = None
    remembered_in: int = -1


class Channel(Protocol):
    """Carries tensors from a step to a `Receiver`, in the order in which they were sent.

    All but `catch_up` are called while the step is traced, or run eagerly.
    """

    def send(self, ports: Sequence[Port], tensors: Sequence[Any]) -> None:
        """Have `Receiver.take` see each tensor as it is at this point."""

    def intercept(self, port: Port, tensor: Any) -> Any:
        """Return the same values, in a tensor whose gradient is sent to the port."""

    def send_updates(
        self, ports: Sequence[Port], weights: Sequence[Any], change: Callable[[], Sequence[Any]]
    ) -> None:
        """Call ``change`` once, which returns the new weights, and send what it did to them."""

    def signal(self, action: Callable[..., None], *scalars: Any) -> None:
        """Have the host call ``action`` with these tensors' values."""

    def catch_up(self) -> None:
        """Return once all that finished steps have sent has arrived."""


class Receiver:
    """Is called by one thread at a time, in the step's own order, from behind the boundary."""

    def __init__(self, session: Session, threads: int = 1) -> None:
        self.session = session
        self.census = Census(session.journal)
        self._ports: dict[tuple[str, str], Port] = {}
        if threads > 1:
            session.sheet.use_threads(team_of(None), threads)

    def port(
        self,
        kind: str,
        name: str,
        layer: str,
        unit_axis: int | None = None,
        aliases: Sequence[str] = (),
        always: bool = False,
    ) -> Port:
        if (kind, name) not in self._ports:
            role = "weight" if kind in ("grad", "update") else _FORWARD_KINDS.get(kind)
            source = self.port(role, name, layer, unit_axis, aliases) if role else None
            series = self.session.series(kind, name, layer)
            self._ports[kind, name] = Port(series, unit_axis, aliases, always, source)
        found = self._ports[kind, name]
        found.always |= always
        return found

    def wants(self, port: Port) -> bool:
        """Tell whether the step in progress has a use for this tensor."""
        plan = self.session.plan
        return port.series.kind in plan.wanted or (port.always and plan.recorded)

    def take(
        self, port: Port, value: Value, unscale: float = 1.0, shape: Sequence[int] | None = None
    ) -> bool:
        """Record a tensor times ``unscale``. Return False if it was found not to be finite.

        With ``shape``, the value is those rows of such a tensor that may not be zero.
        """
        if not self.wants(port):
            return True
        plan, series, sheet = self.session.plan, port.series, self.session.sheet
        call = self._count_call(port, plan.step)
        if isinstance(value, Biased):
            self._announce(port, value.values)
            seen = port.histories[call]
            finite = None if plan.taps else sheet.add_biased(plan.step, series, call, value, seen)
            if finite is not None:
                return finite
            value = value.whole()
        self._announce(port.source or port, value, shape)
        if not isinstance(value, Packed | Resident):
            self._tap(plan, series, call, value, unscale)
        if series.kind not in plan.measured and not (port.always and plan.recorded):
            return True
        if isinstance(value, Resident):
            value.summarise(plan.step, call, unscale, port.histories[call])
            return True
        if isinstance(value, Packed):
            return sheet.add_packed(plan.step, series, call, value, unscale, port.histories[call])
        array, axis = readable(value), port.unit_axis
        where = plan.step, series, call, array.ctypes.data, code_of(array.dtype), array.size
        if shape is not None:
            return sheet.add(*where, unscale, implied_zeros=prod(shape) - array.size)
        if axis is None or array.ndim < 2 or array.dtype.kind in "biu":
            return sheet.add(*where, unscale)
        stride = prod(array.shape[axis % array.ndim + 1 :])
        return sheet.add(*where, unscale, port.histories[call], array.shape[axis], stride)

    def remember(self, update: Port, weight: NDArray[Any]) -> None:
        """See a weight before the optimizer changes it."""
        plan = self.session.plan
        if "update" not in plan.wanted:
            return
        update.remembered_in = plan.step
        if "update" in plan.taps or weight.dtype.kind == "c":
            update.earlier = weight.copy()
            return
        array, baseline = readable(weight), update.earlier
        form = code_of(array.dtype), array.size
        if not isinstance(baseline, Baseline) or (baseline.code, baseline.count) != form:
            baseline = update.earlier = Baseline(*form, array.itemsize)
        baseline.remember(array.ctypes.data)

    def take_change(self, update: Port, weight: NDArray[Any]) -> bool:
        """Record how a weight differs from what `remember` saw in this step."""
        plan, earlier = self.session.plan, update.earlier
        if update.remembered_in != plan.step or earlier is None:
            return True
        if not isinstance(earlier, Baseline):
            update.earlier, narrow = None, weight.itemsize < 4
            wide = np.float32 if narrow else weight.dtype
            with np.errstate(all="ignore"):
                return self.take(update, weight.astype(wide) - earlier.astype(wide))
        array = readable(weight)
        if (code_of(array.dtype), array.size) != (earlier.code, earlier.count):
            return True
        self._announce(update.source or update, weight)
        call = self._count_call(update, plan.step)
        sheet = self.session.sheet
        return sheet.add_update(plan.step, update.series, call, array.ctypes.data, earlier)

    def _tap(self, plan: Plan, series: Series, call: int, array: NDArray[Any], by: float) -> None:
        if taps := plan.taps.get(series.kind):
            if by != 1:
                # In half precision, unscaling would round small gradients to zero.
                array = (array.astype(np.float32) if array.itemsize < 4 else array) * by
            for tap in taps:
                tap(plan.step, series, call, array)

    def _count_call(self, port: Port, step: int) -> int:
        if port.step != step:
            port.step, port.calls, port.awaiting = step, 0, []
        port.calls += 1
        source = port.source
        if port.series.kind in _FORWARD_KINDS and source and source.step == step:
            return source.awaiting.pop() if source.awaiting else source.calls - 1
        port.awaiting.append(port.calls - 1)
        return port.calls - 1

    def _announce(
        self,
        port: Port,
        value: NDArray[Any] | Packed | Resident,
        shape: Sequence[int] | None = None,
    ) -> None:
        if not port.announced:
            port.announced = True
            dtype = value.dtype if isinstance(value, Packed | Resident) else value.dtype.name
            journal, whole = self.session.journal, list(shape or value.shape)
            journal.tensor(self.session.step, port.series, whole, dtype, port.aliases)
