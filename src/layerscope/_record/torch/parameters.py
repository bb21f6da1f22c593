"""Records parameters and buffers one by one: values, gradients, updates and optimizer state.

In most steps, batched_stats.py does the same for all ordinary parameters at once.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from layerscope._frameworks.torch import internals, memory
from layerscope._frameworks.torch.quantised import (
    Quantised,
    decoded_state,
    quantised,
    real_count,
    real_form,
    real_values,
)
from layerscope._frameworks.torch.sharding import local_values
from layerscope._frameworks.torch.structure import Slot
from layerscope._frameworks.torch.trees import tensor_leaves
from layerscope._record.plan import StepPlan
from layerscope._record.series import TensorSeries
from layerscope._record.torch.device.baselines import DeviceBaseline
from layerscope._record.torch.device.summariser import Scale
from layerscope._record.torch.observer import Observer
from layerscope._record.torch.quantised_values import QuantisedReader
from layerscope._record.torch.sparse_tables import SparseTable, rows_named, runs_of
from layerscope._stats.layout import UPDATE_SAMPLE
from layerscope._stats.updates.evenness import Evenness
from layerscope._stats.updates.stratified import DenseMemory

# What PyTorch's optimizers, and those modelled on them, call the average of earlier gradients.
_MOMENTA = ("exp_avg", "momentum_buffer")
_AS_USUAL = nullcontext()


class BufferProbe:
    """Records the value of one buffer."""

    def __init__(self, slot: Slot, observer: Observer) -> None:
        self.slot, self._observer = slot, observer
        self.target = observer.new_series(
            "buffer", slot.names[0], slot.layers[0].path, aliases=slot.names[1:]
        )

    def take_value(self, plan: StepPlan) -> None:
        tensor = self.slot.tensor
        if tensor is None or is_lazy(tensor):
            return
        if not self.target.announced:
            self._observer.announce_tensor(plan.step, self.target, tensor)
        self._observer.observe(plan, self.target, 0, tensor)


class ParameterProbe:
    """Records one parameter's weight, gradient, update and optimizer state.

    In a step, `take_value` comes first and remembers the weight. `take_gradient` comes just before
    the optimizer changes it, and `take_update` just after. These two return False for a NaN or an
    infinity.
    """

    def __init__(self, slot: Slot, parameter: Tensor, observer: Observer, step: int) -> None:
        self.parameter = parameter
        self.name, self.layer = slot.names[0], slot.layers[0].path
        # Whether it was frozen as the step began, and then unfrozen and trained, as in many GANs.
        self.thawed = False
        self._observer = observer
        self.weight = observer.new_series("weight", self.name, self.layer, aliases=slot.names[1:])
        self.gradient = observer.new_series("grad", self.name, self.layer)
        self.update = observer.new_series("update", self.name, self.layer)
        self._states: dict[str, TensorSeries] = {}
        # Stands in for the update's baseline while the weight is on an accelerator.
        self._on_device: DeviceBaseline | None = None
        self._owner = slot.layers[0].module
        # Set if it is quantised, or may yet quantise itself as it is moved, as in bitsandbytes.
        self._reader: QuantisedReader | None = None
        is_subclass = type(parameter) not in memory.PLAIN and not internals.has_own_dispatch(
            parameter
        )
        if is_subclass or quantised(parameter, self._owner):
            self._reader = QuantisedReader(observer, self.weight)
        # Whether its update is measured on a sample, which may need to be checked.
        self.is_large = real_count(parameter, self._owner) > UPDATE_SAMPLE
        self._is_embedding = isinstance(slot.layers[0].module, nn.Embedding | nn.EmbeddingBag)
        # Set while its gradients are sparse.
        self.table: SparseTable | None = None
        # A sparse table's version when it was remembered, and whether it changed before its
        # gradient came.
        self._version: int | None = None
        self._changed_early = False
        if self._quantised():
            shape, dtype = real_form(parameter, self._owner)
            observer.announce(step, self.weight, list(shape), memory.dtype_name(dtype))
        else:
            observer.announce_tensor(step, self.weight, parameter)

    def job(self, target: TensorSeries) -> tuple[int, ...] | None:
        """Return the kernel's job for the weight or its update, or None if it cannot be batched.

        It can be if it is a contiguous CPU tensor of the dtype and size that its baseline has.
        """
        plain = self.table is None and self._reader is None and memory.locate_plain(self.parameter)
        if plain and (baseline := self.update.baseline_for(plain[1], plain[2])):
            return target.series.index, plain[0], plain[1], baseline.count, baseline.address
        return None

    def take_value(self, plan: StepPlan) -> None:
        """Record the weight, and remember it for its update, as far as the plan wants either."""
        if "weight" in plan.wanted and self._reader and (found := self._quantised()):
            self._reader.take(plan, found, not self.parameter.requires_grad)
        elif "weight" in plan.wanted and self.table is not None:
            self.table.take_value(plan, self.weight, self.parameter)
        elif "weight" in plan.wanted:
            self._observer.observe(plan, self.weight, 0, self.parameter)
        if "update" in plan.wanted and self.parameter.requires_grad:
            self._remember(plan)

    def notice_thaw(self, plan: StepPlan) -> None:
        """Remember a frozen parameter just before the optimizer steps, if it has a gradient."""
        self.thawed = self.parameter.grad is not None
        if self.thawed and "update" in plan.wanted and self.update.remembered_in != plan.step:
            self._remember(plan)

    def take_gradient(self, plan: StepPlan, call: int, scale: Scale) -> bool:
        """Record the gradient times ``scale``, and return False if it is not finite.

        It also notes where a large weight will change, so that the update can be sampled there.
        """
        finite = self.observe_gradient(plan, call, scale)
        self.prepare_update(plan, {})
        return finite

    def observe_gradient(self, plan: StepPlan, call: int, scale: Scale) -> bool:
        """Record only the gradient, for a caller that calls `prepare_update` itself."""
        grad = self.parameter.grad
        return grad is None or self._observe_gradient(plan, call, grad, scale)

    def prepare_update(self, plan: StepPlan, states: Mapping[Tensor, Any]) -> None:
        """Note where a large weight is about to change. ``states`` is the optimizer's state."""
        if self.is_large and (gradient := self.parameter.grad) is not None:
            self._see_gradient(plan, gradient, states)

    def take_returned_gradient(self, plan: StepPlan, gradient: Tensor) -> None:
        """Record a gradient that `torch.autograd.grad` returned, and that is not in ``.grad``."""
        self._observe_gradient(plan, 0, gradient, 1.0)
        if self.is_large:
            self._see_gradient(plan, gradient, {})

    def take_update(self, plan: StepPlan, call: int) -> bool:
        """Record how the weight has changed since it was remembered in this step."""
        if self.update.remembered_in != plan.step:
            return True
        if self.update.copy is not None:
            return self._take_whole_update(plan, call, self.update.copy)
        if self._changed_early:
            reason = "its rows are also changed before the gradient is known, as by max_norm"
            self._observer.cannot_observe(plan, self.update, reason)
        elif self._on_device is not None:
            device, series = self._observer.device, self.update.series
            with self._one_at_a_time():
                weight = local_values(self._values())
                device.observe_update(plan.step, series, call, weight, self._on_device)
        elif self.update.baseline is not None:
            _held, address, code, count = memory.locate(local_values(self._values()))
            if baseline := self.update.baseline_for(code, count):
                values = DenseMemory(address, code, count)
                return self._observer.add_update(plan.step, self.update, call, values, baseline)
        return True

    def take_optimizer_state(self, plan: StepPlan, state: Mapping[str, Any]) -> None:
        """Record each tensor that the optimizer keeps for this parameter."""
        observer = self._observer
        usual, moments = decoded_state(state)
        for suffix, tensor in tensor_leaves(usual):
            if not (target := self._state_series(suffix)).announced:
                observer.announce_tensor(plan.step, target, tensor)
            observer.observe(plan, target, 0, tensor)
        for key, moment in moments.items():
            if not (target := self._state_series(f"[{key}]")).announced:
                observer.announce(plan.step, target, list(moment.parts[0].shape), "float32")
            QuantisedReader(observer, target).take(plan, moment, is_frozen=False)

    def forget(self) -> None:
        """Drop the remembered weight, so that no update is measured against it."""
        self.update.copy, self.update.remembered_in = None, -1

    def _state_series(self, suffix: str) -> TensorSeries:
        if suffix not in self._states:
            name = self.name + suffix
            self._states[suffix] = self._observer.new_series("optimizer_state", name, self.layer)
        return self._states[suffix]

    def _quantised(self) -> Quantised | None:
        return quantised(self.parameter, self._owner) if self._reader else None

    def _values(self) -> Tensor:
        """Return the parameter or, if it is quantised, a decoded copy."""
        return found.values() if (found := self._quantised()) else self.parameter

    def _one_at_a_time(self) -> AbstractContextManager[None]:
        """Return a context in which a device does not keep a decoded copy until its batch ends."""
        return self._observer.device.unbatched() if self._quantised() else _AS_USUAL

    def _observe_gradient(self, plan: StepPlan, call: int, gradient: Tensor, scale: Scale) -> bool:
        finite = self._observer.observe(plan, self.gradient, call, gradient, scale)
        if self.update.check is not None:
            self._observer.note_gradient(plan.step, self.gradient, self.update.check)
        return finite

    def _see_gradient(self, plan: StepPlan, gradient: Tensor, states: Mapping[Tensor, Any]) -> None:
        """Show a large weight's gradient and momentum to its `UpdateCheck`, if that needs them.

        It does where the change lies in so few elements that a fixed sample would miss it.
        """
        is_due = self.update.remembered_in == plan.step
        if gradient.is_sparse:
            weight, state = self.parameter, states.get(self.parameter, {})
            if gradient.sparse_dim() and memory.is_dense(weight) and weight.is_contiguous():
                self._see_rows(rows_named(gradient, state.values()), is_due)
            return
        self.table, evenness = None, self._evenness()
        if not is_due or evenness is None:
            return
        if self._on_device is not None and self._is_embedding and evenness.needs_sketch:
            evenness.is_uneven = True  # The device would tell only after the step.
        if not evenness.is_uneven:
            return
        state, weight = states.get(self.parameter, {}), local_values(self._values())
        found = [each for each in (gradient, *map(state.get, _MOMENTA)) if isinstance(each, Tensor)]
        decoded = (real_values(local_values(each)) for each in found)
        drivers = [v for v in decoded if memory.is_dense(v) and v.shape == weight.shape]
        if drivers and self._on_device is not None:
            self._observer.device.see_gradient(weight, self._on_device, *drivers)
        elif drivers and self.update.check is not None:
            held = [memory.locate(each) for each in (weight, *drivers)]
            self.update.check.see_gradient(*(DenseMemory(*elements[1:]) for elements in held))

    def _evenness(self) -> Evenness | None:
        check = self.update.check if self._on_device is None else self._on_device.check
        return None if check is None else check.evenness

    def _see_rows(self, rows: Tensor, is_due: bool) -> None:
        """Note the rows that a sparse gradient is about to change.

        ``is_due`` says whether this step records the update.
        """
        weight = self.parameter
        self.table = self.table or SparseTable(self._observer)
        self.table.touch(rows)
        if not is_due:
            return
        version, self._version = self._version, None
        self._changed_early |= version not in (None, internals.version(weight))
        if self._changed_early:
            # A sketch would read the whole table in every step, to no purpose.
            if evenness := self._evenness():
                evenness.needs_sketch = False
        elif self._on_device is not None:
            self._observer.device.see_rows(weight, self._on_device, rows)
        elif self.update.check is not None and (plain := memory.locate_plain(weight)):
            self.update.check.see_runs(DenseMemory(*plain[:3]), runs_of(weight, rows))

    def _remember(self, plan: StepPlan) -> None:
        """Keep a sample of the weight, or if need be a copy, to measure its update against."""
        parameter, device = local_values(self.parameter), self._observer.device
        on_device, self._on_device = device.holds(parameter), None
        lossy = memory.is_sparse(parameter) or (parameter.is_complex() and not on_device)
        self._version = None if self.table is None else internals.version(parameter)
        self._changed_early = False
        try:
            if (whole := self._values()) is not self.parameter:
                parameter = whole
            if lossy or "update" in plan.taps:
                memory.check_readable(parameter)
                self.update.keep_copy(whole.detach().clone())
            elif on_device:
                self.update.keep_copy(None)
                with self._one_at_a_time():
                    self._on_device = device.remember(parameter, self.update.series)
            else:
                _held, address, code, count = memory.locate(parameter)
                values = DenseMemory(address, code, count)
                self._observer.take_baseline(plan.step, self.update, values, parameter.itemsize)
                if self.update.check is not None:
                    self.update.check.begin(values)
        except memory.UnreadableError as error:
            self._observer.cannot_observe(plan, self.update, str(error))
        else:
            self.update.remembered_in = plan.step

    def _take_whole_update(self, plan: StepPlan, call: int, before: Tensor) -> bool:
        """Record the exact difference from a whole copy, and renew the copy."""
        after, finite = self._values().detach(), True
        if before.shape == after.shape:
            wide = torch.promote_types(after.dtype, torch.float32)
            change = after.to(wide) - before.to(after.device, wide)
            finite = self._observer.observe(plan, self.update, call, change)
        self.update.copy = after.clone()
        return finite
