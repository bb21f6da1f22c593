"""Observes parameters and buffers: their values, gradients, updates and optimizer state."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from layerscope._frameworks.torch.device.summariser import DeviceBaseline, Scale
from layerscope._frameworks.torch.leaves import tensor_leaves
from layerscope._frameworks.torch.memory import (
    UnreadableError,
    check_readable,
    is_sparse,
    locate,
    locate_plain,
)
from layerscope._frameworks.torch.observer import Observer, Track
from layerscope._frameworks.torch.ranks.shards import local_values
from layerscope._frameworks.torch.structure import Slot
from layerscope._record.plan import Plan
from layerscope._summary.sheet import Baseline, Sheet


class BufferProbe:
    def __init__(self, slot: Slot, observer: Observer) -> None:
        self._slot, self._observer = slot, observer
        self._track = observer.track("buffer", slot.names[0], slot.layers[0].path)
        self._announced = False

    def take_value(self, plan: Plan) -> None:
        tensor = self._slot.tensor
        if tensor is None or is_lazy(tensor):
            return
        if not self._announced:
            self._announced = True
            self._observer.announce(plan.step, self._track, tensor, self._slot.names[1:])
        self._observer.observe(plan, self._track, 0, tensor)


class ParameterProbe:
    def __init__(self, slot: Slot, parameter: Tensor, observer: Observer, step: int) -> None:
        self.parameter = parameter
        self.name, self._layer = slot.names[0], slot.layers[0].path
        # Whether it was frozen as the step began and yet was trained in it, as in many GANs.
        self.thawed = False
        self._observer, self._sheet = observer, observer.session.sheet
        self._weight = observer.track("weight", self.name, self._layer)
        self._gradient = observer.track("grad", self.name, self._layer)
        self._update = observer.track("update", self.name, self._layer)
        self._states: dict[str, Track] = {}
        # The step in which the weight was last remembered, as a sample or as a whole copy.
        self._remembered_in = -1
        self._baseline: Baseline | None = None
        self._on_device: DeviceBaseline | None = None
        self._copy: Tensor | None = None
        observer.announce(step, self._weight, parameter, slot.names[1:])

    # The next three hand plain tensors to the kernel in one batch, since for a small tensor the
    # call costs more than the work. Any other tensor takes the general way.

    @staticmethod
    def take_values(probes: Iterable["ParameterProbe"], plan: Plan, sheet: Sheet) -> None:
        jobs: list[int] = []
        others = []
        for probe in probes:
            if job := plan.is_usual and probe._job(probe._weight):
                jobs += job
                if probe.parameter.requires_grad:
                    probe._remembered_in = plan.step
                else:
                    jobs[-1] = 0  # No baseline is taken.
            else:
                others.append(probe)
        if others:
            with others[0]._observer.device.batch():
                for probe in others:
                    probe.take_value(plan)
        sheet.add_batch(plan.step, 0, jobs)

    @staticmethod
    def take_gradients(
        probes: Iterable["ParameterProbe"], plan: Plan, sheet: Sheet, call: int, scale: Any
    ) -> bool:
        jobs: list[int] = []
        others, finite = [], True
        for probe in probes:
            grad = probe.parameter.grad
            if plain := plan.is_usual and grad is not None and probe._observer.locate_plain(grad):
                jobs += probe._gradient.series.index, plain[0], plain[1], plain[2], 0
            else:
                others.append(probe)
        if others:
            with others[0]._observer.device.batch():
                for probe in others:
                    finite &= probe.take_gradient(plan, call, scale)
        return sheet.add_batch(plan.step, call, jobs, scale) and finite

    @staticmethod
    def take_updates(
        probes: Iterable["ParameterProbe"], plan: Plan, sheet: Sheet, call: int
    ) -> bool:
        jobs: list[int] = []
        finite = True
        for probe in probes:
            if job := probe._remembered_in == plan.step and probe._job(probe._update):
                jobs += job
            else:
                finite &= probe.take_update(plan, call)
        return sheet.add_batch(plan.step, call, jobs, updates=True) and finite

    def _job(self, track: Track) -> tuple[int, ...] | None:
        """Return the fields of a batch's job, if the weight is plain and fits its baseline."""
        baseline, plain = self._baseline, locate_plain(self.parameter)
        if plain and baseline and baseline.code == plain[1] and baseline.count == plain[2]:
            return track.series.index, plain[0], plain[1], baseline.count, baseline.address
        return None

    def take_value(self, plan: Plan) -> None:
        if "weight" in plan.wanted:
            self._observer.observe(plan, self._weight, 0, self.parameter)
        if "update" in plan.wanted and self.parameter.requires_grad:
            self._remember(plan)

    def notice_thaw(self, plan: Plan) -> None:
        """Catch up with a frozen parameter just before its optimizer steps."""
        self.thawed = self.parameter.grad is not None
        if self.thawed and "update" in plan.wanted and self._remembered_in != plan.step:
            self._remember(plan)

    def take_gradient(self, plan: Plan, call: int, scale: Scale) -> bool:
        """This and `take_update` return False if what they took was found not to be finite."""
        grad = self.parameter.grad
        return grad is None or self._observer.observe(plan, self._gradient, call, grad, scale)

    def take_returned_gradient(self, plan: Plan, gradient: Tensor) -> None:
        self._observer.observe(plan, self._gradient, 0, gradient)

    def take_update(self, plan: Plan, call: int) -> bool:
        if self._remembered_in != plan.step:
            return True
        if self._copy is not None:
            return self._take_whole_update(plan, call, self._copy)
        if self._on_device is not None:
            device, series = self._observer.device, self._update.series
            weight = local_values(self.parameter)
            device.observe_update(plan.step, series, call, weight, self._on_device)
        elif (baseline := self._baseline) is not None:
            _held, address, code, count = locate(local_values(self.parameter))
            if code == baseline.code and count == baseline.count:
                series = self._update.series
                return self._sheet.add_update(plan.step, series, call, address, baseline)
        return True

    def take_optimizer_state(self, plan: Plan, state: Mapping[str, Any]) -> None:
        for suffix, tensor in tensor_leaves(state):
            track = self._states.get(suffix)
            if track is None:
                track = self._observer.track("optimizer_state", self.name + suffix, self._layer)
                self._states[suffix] = track
                self._observer.announce(plan.step, track, tensor)
            self._observer.observe(plan, track, 0, tensor)

    def forget(self) -> None:
        self._copy, self._remembered_in = None, -1

    def _remember(self, plan: Plan) -> None:
        parameter, device = local_values(self.parameter), self._observer.device
        on_device, self._on_device = device.holds(parameter), None
        lossy = is_sparse(parameter) or (parameter.is_complex() and not on_device)
        try:
            if lossy or "update" in plan.taps:
                check_readable(parameter)
                self._copy, self._baseline = self.parameter.detach().clone(), None
            elif on_device:
                self._copy, self._baseline, self._on_device = None, None, device.remember(parameter)
            else:
                _held, address, code, count = locate(parameter)
                baseline, self._copy = self._baseline, None
                if baseline is None or baseline.code != code or baseline.count != count:
                    baseline = self._baseline = Baseline(code, count, parameter.element_size())
                baseline.remember(address)
        except UnreadableError as error:
            self._observer.cannot_observe(plan, self._update.series, str(error))
        else:
            self._remembered_in = plan.step

    def _take_whole_update(self, plan: Plan, call: int, before: Tensor) -> bool:
        after, finite = self.parameter.detach(), True
        if before.shape == after.shape:
            wide = torch.promote_types(after.dtype, torch.float32)
            change = after.to(wide) - before.to(after.device, wide)
            finite = self._observer.observe(plan, self._update, call, change)
        self._copy = after.clone()
        return finite
