"""Summarises all ordinary parameters in one call of the kernel.

A call costs more than reading a small tensor does. A parameter that is not a contiguous CPU tensor,
or that a tap wants, goes through its `ParameterProbe` instead.
"""

from array import array
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import count
from operator import attrgetter, eq
from typing import Any

from torch import Tensor

from layerscope._record.plan import StepPlan
from layerscope._record.torch.observer import Observer
from layerscope._record.torch.parameters import BufferProbe, ParameterProbe
from layerscope._stats.layout import JOB_ADDRESS, JOB_FIELDS, JOB_MEMORY
from layerscope._stats.updates.stratified import DenseMemory

# The properties of a weight that must be unchanged for its job to be used again.
_PROPERTIES: tuple[Callable[[Tensor], object], ...] = (
    type,
    Tensor.data_ptr,
    Tensor.numel,
    Tensor.is_contiguous,
    attrgetter("dtype"),
    attrgetter("requires_grad"),
)


class _KernelJobs:
    """The addresses and sizes of a list of parameters, in the form that the kernel reads.

    If no parameter was left out of it, later steps can use it again for as long as it fits.
    """

    def __init__(self, probes: list[ParameterProbe], fields: list[int]) -> None:
        self.fields = array("q", fields)
        self._probes = probes
        # For each sampled update: its series, how far back its row lies, and the weight's memory.
        self.sampled = [
            (
                probe.update,
                len(probes) - index,
                DenseMemory(*fields[at + JOB_ADDRESS : at + JOB_MEMORY]),
            )
            for index, (probe, at) in enumerate(zip(probes, count(0, JOB_FIELDS), strict=False))
            if probe.update.check is not None and fields[at + JOB_MEMORY]
        ]
        self._weights = [probe.parameter for probe in probes]
        self.trained = [probe.update for probe in probes if probe.parameter.requires_grad]
        self._state: list[list[Any]] = []

    def for_reuse(self) -> "_KernelJobs":
        """Note the parameters' present state, for `fit` to compare with, and return these jobs."""
        self._state = list(self._read_state())
        return self

    def fit(self, probes: Collection[ParameterProbe]) -> bool:
        """Tell whether these are the same parameters, with the same memory, as when it was made."""
        try:
            return list(probes) == self._probes and all(map(eq, self._read_state(), self._state))
        except RuntimeError:  # A weight has no memory of its own any more.
            return False

    def _read_state(self) -> Iterator[list[Any]]:
        yield [probe.table or probe.update.baseline for probe in self._probes]
        for read in _PROPERTIES:
            yield list(map(read, self._weights))


class ParameterBatcher:
    """Records the weights, gradients and updates of many parameters at once.

    The methods for gradients and updates return False if one was found not to be finite.
    """

    def __init__(self, observer: Observer) -> None:
        self._observer, self._buffer = observer, observer.session.row_buffer
        self._values: _KernelJobs | None = None
        self._updates: _KernelJobs | None = None
        self._listed: list[ParameterProbe] = []
        self._large: list[ParameterProbe] = []
        # Whether the gradients that were just recorded were all dense, and on the host.
        self._were_plain = False

    def take_values(self, probes: Collection[ParameterProbe], plan: StepPlan) -> None:
        """Record the weights, and remember them for their updates."""
        jobs = self._values
        if not (plan.is_usual and jobs and jobs.fit(probes)):
            fields: list[int] = []
            plain, others = [], []
            for probe in probes:
                if job := plan.is_usual and probe.job(probe.weight):
                    fields += job
                    plain.append(probe)
                    if not probe.parameter.requires_grad:
                        fields[-1] = 0  # No baseline is taken.
                else:
                    others.append(probe)
            jobs = _KernelJobs(plain, fields)
            self._values = None if others else jobs.for_reuse()
            if others:
                with self._observer.device.batch():
                    for probe in others:
                        probe.take_value(plan)
        for update in jobs.trained:
            update.remembered_in = plan.step
        self._buffer.add_batch(plan.step, 0, jobs.fields)
        for update, _, weight in jobs.sampled:
            if update.check is not None:
                update.check.begin(weight)

    def take_buffers(self, probes: Sequence[BufferProbe], plan: StepPlan) -> None:
        """Record the buffers."""
        is_usual = not plan.taps and all(probe.target.announced for probe in probes)
        tensors = [probe.slot.tensor if is_usual else None for probe in probes]
        jobs: list[int] = []
        others = []
        for probe, place in zip(probes, self._observer.locate_each(tensors), strict=True):
            if place:
                jobs += probe.target.series.index, *place, 0
            else:
                others.append(probe)
        if others:
            with self._observer.device.batch():
                for probe in others:
                    probe.take_value(plan)
        self._buffer.add_batch(plan.step, 0, array("q", jobs))

    def take_gradients(
        self, probes: Collection[ParameterProbe], plan: StepPlan, call: int, scale: Any
    ) -> bool:
        """Record the gradients times ``scale``."""
        due = [probe for probe in probes if probe.parameter.grad is not None]
        gradients = [probe.parameter.grad if plan.is_usual else None for probe in due]
        jobs: list[int] = []
        plain, others, finite = [], [], True
        for probe, place in zip(due, self._observer.locate_each(gradients), strict=True):
            if place:
                jobs += probe.gradient.series.index, *place, 0
                plain.append(probe)
            else:
                others.append(probe)
        self._were_plain = not others
        if others:
            with self._observer.device.batch():
                for probe in others:
                    finite &= probe.observe_gradient(plan, call, scale)
        with self._buffer.lock:
            finite &= self._buffer.add_batch(plan.step, call, array("q", jobs), scale)
            for back, probe in enumerate(reversed(plain), 1):
                if probe.update.check is not None:
                    probe.update.check.evenness.note_gradient(self._buffer.latest(back))
        return finite

    def prepare_updates(
        self, probes: list[ParameterProbe], plan: StepPlan, states: Mapping[Tensor, Any]
    ) -> None:
        """Note where the large weights are about to change.

        Call it just before the optimizer changes them, also on steps that are not recorded.
        """
        if probes is not self._listed:
            self._listed, self._large = probes, [probe for probe in probes if probe.is_large]
        were_plain, self._were_plain = self._were_plain, False
        for probe in self._large:
            check = probe.update.check
            if not were_plain or check is None or check.evenness.is_uneven or probe.table:
                probe.prepare_update(plan, states)

    def take_updates(self, probes: Collection[ParameterProbe], plan: StepPlan, call: int) -> bool:
        """Record the change of each weight that was remembered in this step."""
        due = [probe for probe in probes if probe.update.remembered_in == plan.step]
        jobs, finite = self._updates, True
        if not (jobs and jobs.fit(due)):
            fields: list[int] = []
            plain = []
            with self._observer.device.batch():
                for probe in due:
                    if job := probe.job(probe.update):
                        fields += job
                        plain.append(probe)
                    else:
                        finite &= probe.take_update(plan, call)
            jobs = _KernelJobs(plain, fields)
            self._updates = jobs.for_reuse() if len(plain) == len(due) else None
        with self._buffer.lock:
            finite &= self._buffer.add_batch(plan.step, call, jobs.fields, updates=True)
            rows = [self._buffer.latest(back) for _, back, _ in jobs.sampled]
        for (update, _, weight), row in zip(jobs.sampled, rows, strict=True):
            if update.check is not None:
                finite &= update.check.review(self._buffer, update.series, row, weight)
        return finite
