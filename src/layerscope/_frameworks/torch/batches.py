"""Hands plain parameters to the kernel together, since a call costs more than a small tensor.

Any other parameter takes its probe's general way.
"""

from array import array
from collections.abc import Callable, Collection, Iterator
from operator import attrgetter, eq
from typing import Any

from torch import Tensor

from layerscope._frameworks.torch.observer import Observer
from layerscope._frameworks.torch.parameters import ParameterProbe
from layerscope._record.plan import Plan

_QUESTIONS: tuple[Callable[[Tensor], object], ...] = (
    type,
    Tensor.data_ptr,
    Tensor.numel,
    Tensor.is_contiguous,
    attrgetter("dtype"),
    attrgetter("requires_grad"),
)


class _Jobs:
    """The jobs of a batch that left no parameter out. Most steps can use them again."""

    def __init__(self, probes: Collection[ParameterProbe], fields: list[int]) -> None:
        self.fields = array("q", fields)
        self._probes = list(probes)
        self._weights = [probe.parameter for probe in probes]
        self.trained = [probe for probe in probes if probe.parameter.requires_grad]
        self._state = list(self._read_state())

    def fit(self, probes: Collection[ParameterProbe]) -> bool:
        try:
            return list(probes) == self._probes and all(map(eq, self._read_state(), self._state))
        except RuntimeError:  # A weight has no memory of its own any more.
            return False

    def _read_state(self) -> Iterator[list[Any]]:
        yield [probe.baseline for probe in self._probes]
        for ask in _QUESTIONS:
            yield list(map(ask, self._weights))


class Batches:
    """The methods for gradients and updates return False if one was found not to be finite."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._sheet = observer, observer.session.sheet
        self._values: _Jobs | None = None
        self._updates: _Jobs | None = None

    def take_values(self, probes: Collection[ParameterProbe], plan: Plan) -> None:
        if plan.is_usual and (kept := self._values) and kept.fit(probes):
            for probe in kept.trained:
                probe.remembered_in = plan.step
            self._sheet.add_batch(plan.step, 0, kept.fields)
            return
        jobs: list[int] = []
        others = []
        for probe in probes:
            if job := plan.is_usual and probe.job(probe.weight):
                jobs += job
                if probe.parameter.requires_grad:
                    probe.remembered_in = plan.step
                else:
                    jobs[-1] = 0  # No baseline is taken.
            else:
                others.append(probe)
        self._values = None if others else _Jobs(probes, jobs)
        if others:
            with self._observer.device.batch():
                for probe in others:
                    probe.take_value(plan)
        self._sheet.add_batch(plan.step, 0, array("q", jobs))

    def take_gradients(
        self, probes: Collection[ParameterProbe], plan: Plan, call: int, scale: Any
    ) -> bool:
        jobs: list[int] = []
        others, finite, locate_plain = [], True, self._observer.locate_plain
        for probe in probes:
            grad = probe.parameter.grad
            if plain := plan.is_usual and grad is not None and locate_plain(grad):
                jobs += probe.gradient.series.index, plain[0], plain[1], plain[2], 0
            else:
                others.append(probe)
        if others:
            with self._observer.device.batch():
                for probe in others:
                    finite &= probe.take_gradient(plan, call, scale)
        return self._sheet.add_batch(plan.step, call, array("q", jobs), scale) and finite

    def take_updates(self, probes: Collection[ParameterProbe], plan: Plan, call: int) -> bool:
        due = [probe for probe in probes if probe.remembered_in == plan.step]
        if (kept := self._updates) and kept.fit(due):
            return self._sheet.add_batch(plan.step, call, kept.fields, updates=True)
        jobs: list[int] = []
        finite = is_whole = True
        for probe in due:
            if job := probe.job(probe.update):
                jobs += job
            else:
                finite, is_whole = probe.take_update(plan, call) and finite, False
        self._updates = _Jobs(due, jobs) if is_whole else None
        return self._sheet.add_batch(plan.step, call, array("q", jobs), updates=True) and finite
