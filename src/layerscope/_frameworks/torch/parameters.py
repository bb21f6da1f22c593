"""Observes parameters and buffers: their values, gradients, updates and optimizer state."""

from collections.abc import Mapping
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
from layerscope._summary.sheet import Baseline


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
        self.weight = observer.track("weight", self.name, self._layer)
        self.gradient = observer.track("grad", self.name, self._layer)
        self.update = observer.track("update", self.name, self._layer)
        self._states: dict[str, Track] = {}
        # The step in which the weight was last remembered, as a sample or as a whole copy.
        self.remembered_in = -1
        self.baseline: Baseline | None = None
        self._on_device: DeviceBaseline | None = None
        self._copy: Tensor | None = None
        observer.announce(step, self.weight, parameter, slot.names[1:])

    def job(self, track: Track) -> tuple[int, ...] | None:
        """Return the fields of a batch's job, if the weight is plain and fits its baseline."""
        baseline, plain = self.baseline, locate_plain(self.parameter)
        if plain and baseline and baseline.code == plain[1] and baseline.count == plain[2]:
            return track.series.index, plain[0], plain[1], baseline.count, baseline.address
        return None

    def take_value(self, plan: Plan) -> None:
        if "weight" in plan.wanted:
            self._observer.observe(plan, self.weight, 0, self.parameter)
        if "update" in plan.wanted and self.parameter.requires_grad:
            self._remember(plan)

    def notice_thaw(self, plan: Plan) -> None:
        """Catch up with a frozen parameter just before its optimizer steps."""
        self.thawed = self.parameter.grad is not None
        if self.thawed and "update" in plan.wanted and self.remembered_in != plan.step:
            self._remember(plan)

    def take_gradient(self, plan: Plan, call: int, scale: Scale) -> bool:
        """This and `take_update` return False if what they took was found not to be finite."""
        grad = self.parameter.grad
        return grad is None or self._observer.observe(plan, self.gradient, call, grad, scale)

    def take_returned_gradient(self, plan: Plan, gradient: Tensor) -> None:
        self._observer.observe(plan, self.gradient, 0, gradient)

    def take_update(self, plan: Plan, call: int) -> bool:
        if self.remembered_in != plan.step:
            return True
        if self._copy is not None:
            return self._take_whole_update(plan, call, self._copy)
        if self._on_device is not None:
            device, series = self._observer.device, self.update.series
            weight = local_values(self.parameter)
            device.observe_update(plan.step, series, call, weight, self._on_device)
        elif (baseline := self.baseline) is not None:
            _held, address, code, count = locate(local_values(self.parameter))
            if code == baseline.code and count == baseline.count:
                series = self.update.series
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
        self._copy, self.remembered_in = None, -1

    def _remember(self, plan: Plan) -> None:
        parameter, device = local_values(self.parameter), self._observer.device
        on_device, self._on_device = device.holds(parameter), None
        lossy = is_sparse(parameter) or (parameter.is_complex() and not on_device)
        try:
            if lossy or "update" in plan.taps:
                check_readable(parameter)
                self._copy, self.baseline = self.parameter.detach().clone(), None
            elif on_device:
                self._copy, self.baseline, self._on_device = None, None, device.remember(parameter)
            else:
                _held, address, code, count = locate(parameter)
                baseline, self._copy = self.baseline, None
                if baseline is None or baseline.code != code or baseline.count != count:
                    baseline = self.baseline = Baseline(code, count, parameter.element_size())
                baseline.remember(address)
        except UnreadableError as error:
            self._observer.cannot_observe(plan, self.update.series, str(error))
        else:
            self.remembered_in = plan.step

    def _take_whole_update(self, plan: Plan, call: int, before: Tensor) -> bool:
        after, finite = self.parameter.detach(), True
        if before.shape == after.shape:
            wide = torch.promote_types(after.dtype, torch.float32)
            change = after.to(wide) - before.to(after.device, wide)
            finite = self._observer.observe(plan, self.update, call, change)
        self._copy = after.clone()
        return finite
