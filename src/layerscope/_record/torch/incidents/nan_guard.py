"""Checks each PyTorch step for a harmful NaN or infinity, and saves the incident or raises.

It owns the capture of each step, and so also saves the spikes that `SpikeGuard` finds.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from layerscope._errors import NonFiniteError
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.memory import locate_plain
from layerscope._frameworks.torch.quantised import quantised
from layerscope._frameworks.torch.trees import tensor_leaves
from layerscope._record.live import first_nan
from layerscope._record.metrics import as_number
from layerscope._record.plan import StepPlan
from layerscope._record.spike_detector import Spike
from layerscope._record.torch.incidents.capture import StepCapture
from layerscope._record.torch.incidents.finiteness import (
    float_values,
    non_finite,
    non_finite_except_masks,
)
from layerscope._record.torch.incidents.recent_steps import MIN_USEFUL_LOSS_SCALE, RecentSteps
from layerscope._record.torch.incidents.writing import IncidentWriter
from layerscope._record.torch.layers import CallState, LayerProbe
from layerscope._record.torch.optimizers import OptimizerProbe
from layerscope._record.torch.registry import HookRegistry
from layerscope._store import incidents

_SMALLEST_FLOAT16 = 2.0**-24
# A gradient with at most this many elements costs next to nothing to check.
_CHEAP_ELEMENTS = 1 << 16


class NanGuard:
    """Looks for the first harmful NaN or infinity in a PyTorch run, and acts on it.

    The watcher calls it at each stage of a step. On a non-finite output, loss, gradient or update,
    it saves the step as an incident, once. With ``on_non_finite="raise"`` it also raises
    `NonFiniteError`, before the weights change if it can. A gradient overflow that a loss scaler
    skips is not harmful.
    """

    def __init__(
        self,
        registry: HookRegistry,
        optimizers: Sequence[OptimizerProbe],
        shared: CallState,
        undo: ExitStack,
    ) -> None:
        self._session = session = shared.observer.session
        self._registry, self._optimizers, self._state = registry, optimizers, shared
        options, guard = session.options, session.boundary.guard
        self._raises = options.on_non_finite == "raise"
        self._filtered = bool(options.include or options.exclude or options.include_types)
        self._writer = IncidentWriter(session, undo)
        # None once no more incidents are wanted.
        self._capture: StepCapture | None = None
        if options.incident_bytes != 0:
            self._capture = StepCapture(session, self._has_bad_gradients, self._free_earlier_steps)
        if options.incident_bytes is None:
            guard("the incident", incidents.prune_private_files)()
        self._recent_steps = RecentSteps(session, self._writer if self._capture else None)
        self._output_is_bad = self._has_updated = self.is_scaled = False
        # Optimizers whose gradients may be left over from a step that raised.
        self._may_have_stale_gradients: set[OptimizerProbe] = set()
        # For each optimizer, the one parameter whose gradient `_has_bad_gradient` checks.
        self._sentinels: dict[OptimizerProbe, Tensor] = {}
        # The weights that were non-finite before each optimizer's first step, so not through it.
        self._initially_bad: dict[OptimizerProbe, set[Tensor]] = {}
        self._backups: list[tuple[Tensor, Tensor]] = []
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self.on_call = guard("the incident", self._on_call)
        self._on_output = guard("the incident", self._add_output)
        self.keep_non_finite = guard("the incident", self._write_incident)
        self._keep_spike = guard("the incident", self._write_spike)
        self._review_recent_steps = guard("the incident", self._write_earlier_incident)
        self.on_call_failed = guard("the incident", self._drop_failed_call)
        weakly = session.boundary.guard_weakly
        self._on_accumulated = weakly("the check for NaN", self._check_accumulated)
        self.on_backward = guard("the incident", self._on_backward)
        self.start_step()

    @property
    def wants_spikes(self) -> bool:
        """Whether a spike in this step could be kept."""
        return self._capture is not None and self._writer.wants_spikes and not self._session.paused

    @property
    def _wants_nan(self) -> bool:
        return self._capture is not None and self._writer.wants_non_finite

    def spike_listener(self, is_late: bool) -> Callable[[Spike, bool], None]:
        """Return what to call with a spike of the coming update, and whether that is skipped.

        With ``is_late``, any thread may call it, until the step's results have all arrived.
        """
        if self._capture is None or not self.wants_spikes:
            return lambda *_: None
        spikes, update = self._capture.step.spikes, self._capture.end_update()

        def report(spike: Spike, is_skipped: bool) -> None:
            spikes.append((update, spike, is_skipped))
            if not is_late:
                self._keep_spike()

        return report

    def start_step(self) -> None:
        """With no optimizer, hook any new parameters, so that ``backward()`` can raise."""
        if self._raises and not self._optimizers:
            for root in self._registry.structure.roots:
                for parameter in root.parameters():
                    ready = parameter.is_leaf and not torch.nn.parameter.is_lazy(parameter)
                    if ready and parameter.requires_grad and parameter not in self._hooks:
                        self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(
                            self._on_accumulated
                        )

    def end_step(self) -> None:
        """Save the incident if this step or a held one proved bad, and else drop the capture."""
        self._keep_if_forward_was_bad()
        self._finish_capture()
        self._review_recent_steps(False)
        self._output_is_bad = self._has_updated = self.is_scaled = False

    def forget(self, optimizer: OptimizerProbe) -> None:
        """Drop all that is known of an optimizer that is no longer watched."""
        self._sentinels.pop(optimizer, None)
        self._initially_bad.pop(optimizer, None)
        self._may_have_stale_gradients.discard(optimizer)

    def unhook(self) -> None:
        """Remove the hooks that `start_step` put on parameters."""
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def detach(self) -> None:
        """Remove all hooks, and make a last check, waiting for the device if necessary."""
        self.unhook()
        self._keep_if_forward_was_bad()
        self._finish_capture()
        self._review_recent_steps(True)
        self._capture = None

    def notice_scaler(self) -> None:
        """Note that a loss scaler is in use in this step."""
        self.is_scaled = True

    def notice_non_finite_output(self, output: Any) -> None:
        """Blame the latest call if its output has a NaN. An infinity alone may be a mask."""
        if self._capture is not None and self._wants_nan and not self._output_is_bad:
            values = (float_values(tensor) for _, tensor in tensor_leaves(output))
            with internals.unseen_by_modes():
                self._output_is_bad = any(v is not None and v.isnan().any() for v in values)
                if self._output_is_bad:
                    self._capture.blame_output()

    def notice_non_finite_gradient(self) -> None:
        """Save the incident for a non-finite gradient in a loop with no optimizer.

        Under a loss scaler nothing is saved, since without an optimizer its skips cannot be seen.
        """
        if not self.is_scaled:
            self.keep_non_finite("gradient")

    def before_hooked_update(self, parameter: Tensor) -> None:
        """Check a gradient that a hook is about to apply, if the options ask to raise."""
        if self._raises:
            self._check_accumulated(parameter)

    def before_update(self, optimizer: OptimizerProbe) -> None:
        """Check the output, the loss and the gradients just before an optimizer steps."""
        self._keep_if_forward_was_bad()
        if optimizer.skipped:
            return
        if optimizer not in self._initially_bad and (self._raises or self._wants_nan):
            self._check_first_weights(optimizer)
        if self._raises:
            self._check_gradients(optimizer)
            self._back_up_float16_weights(optimizer)
        elif self._wants_nan and self._has_bad_gradient(optimizer):
            self.keep_non_finite("gradient")

    def after_update(self, optimizer: OptimizerProbe) -> None:
        """Check the weights just after an update, or after a scaler has skipped it."""
        backups, self._backups = self._backups, []
        if optimizer.skipped:
            is_late = self._session.device_rows.holds(self._state.gradients.unscale)
            if not is_late and self._loss_scale() < MIN_USEFUL_LOSS_SCALE:
                self.keep_non_finite("gradient")
            if self._raises and self._is_on_device(optimizer):
                self._check_weights(optimizer)
            return
        # On a device this check would be a second wait, so the next step's gradients show it there.
        at_once = self._raises and (backups or not self._is_on_device(optimizer))
        if at_once or (self._wants_nan and not optimizer.updates_finite):
            self._check_weights(optimizer, backups)
        self._has_updated = True

    def _is_on_device(self, optimizer: OptimizerProbe) -> bool:
        return any(map(self._session.device_rows.holds, _parameters(optimizer)))

    def _check_first_weights(self, optimizer: OptimizerProbe) -> None:
        """Note the weights that are non-finite before the first update, and raise if asked to."""
        # Skipped on a device, where it would mean waiting.
        weights = () if self._is_on_device(optimizer) else _parameters(optimizer)
        bad = non_finite_except_masks({p: p for p in weights})
        self._initially_bad[optimizer] = set(bad)
        if bad and self._raises:
            self._raise(
                f"{self._name(bad)} was not finite before the first update, which was not made. "
                "Check the checkpoint or the initialiser."
            )

    def _check_weights(
        self, optimizer: OptimizerProbe, backups: Sequence[tuple[Tensor, Tensor]] = ()
    ) -> None:
        """Check the updated weights. If one is bad, restore backups and save the incident."""
        known = self._initially_bad.get(optimizer, ())
        weights = (p for p in _parameters(optimizer) if p.requires_grad or not quantised(p))
        if bad := non_finite_except_masks({p: p for p in weights if p not in known}):
            for parameter, backup in backups:
                parameter.detach().copy_(backup)
            self.keep_non_finite("update")
            if self._raises:
                self._raise_for_update(bad)

    def _finish_capture(self) -> None:
        """End the step's capture, and hold it if its results are still on an accelerator."""
        if self._capture is None:
            return
        if not (self._writer.wants_non_finite or self._writer.wants_spikes):
            self._capture.end_step()
            self._capture = None
            self._recent_steps.stop()
        elif self._session.device_rows.in_use and not self._session.paused:
            unscale = self._state.gradients.unscale if self.is_scaled else None
            self._recent_steps.hold(self._capture.end_step(is_held=True), unscale)
        elif (step := self._capture.end_step()).is_ordinary and not self._session.steps.skips:
            self._capture.remember(step)

    def _free_earlier_steps(self, room: int) -> int:
        """Release the held steps if they exceed ``room`` bytes, and return their new size."""
        if self._recent_steps.size > max(room, 0):
            self._write_earlier_incident(wait=True)
        return self._recent_steps.size

    def _on_backward(
        self, roots: Any, retains: bool, accumulates: bool, failed: bool | None
    ) -> None:
        if self._capture is not None and failed is not None:
            self._capture.end_backward(roots, retains, failed, self._state.gradients.unscale)
        elif self._capture is not None and accumulates:
            self._capture.add_losses(roots)

    def _drop_failed_call(self) -> None:
        if self._capture is not None:
            self._capture.drop_unfinished_call()

    def _has_bad_gradients(self) -> bool:
        """Return whether any weight has a non-finite gradient that a loss scaler will not skip."""
        if self.is_scaled and self._loss_scale() >= MIN_USEFUL_LOSS_SCALE:
            return False
        weights = (slot.tensor for slot in self._registry.structure.parameters.values())
        leaves = (weight for weight in weights if weight is not None and weight.is_leaf)
        return bool(non_finite({leaf: leaf.grad for leaf in leaves if leaf.grad is not None}))

    def _write_earlier_incident(self, wait: bool) -> None:
        """Save each held step that the device has reported as bad."""
        if self._capture is not None:
            self._recent_steps.review(self._registry.structure, self._capture, wait)

    def _on_call(self, probe: LayerProbe, args: Any, kwargs: dict[str, Any]) -> None:
        if self._session.paused:
            self.start_step()
        elif self._capture and self._capture.add_call(
            self._registry.structure, probe, args, kwargs
        ):
            self._state.on_output = self._on_output

    def _add_output(self, output: Any) -> None:
        if self._capture is not None:
            self._capture.add_output(output)

    def _keep_if_forward_was_bad(self) -> None:
        if self._output_is_bad or self._session.steps.loss_is_bad:
            self.keep_non_finite("output" if self._output_is_bad else "loss")

    def _write_incident(self, cause: str) -> None:
        """Save the current step as the incident, unless an earlier step was the first bad one."""
        if (capture := self._capture) is None:
            return
        capture.step.is_ordinary = False
        if self._wants_nan:
            self._write_earlier_incident(wait=True)
        if not self._wants_nan or self._session.paused:
            return
        step = capture.step
        if self._has_updated:
            step.note("An optimizer had already changed the weights in this step.")
        try:
            capture.blame_logged_loss()
            self._writer.save_non_finite(step, self._registry.structure, cause, self._session.step)
        finally:
            capture.end_step()
            capture.step.is_ordinary = False

    def _write_spike(self) -> None:
        if (capture := self._capture) is not None:
            structure, number = self._registry.structure, self._session.step
            self._writer.save_spikes(capture.step, capture.earlier, structure, number)

    def _loss_scale(self) -> float:
        return 1 / as_number(self._state.gradients.unscale)

    def _has_bad_gradient(self, optimizer: OptimizerProbe) -> bool:
        """Return whether an optimizer's gradients are non-finite, as cheaply as possible.

        If the gradients were not all summarised in this step, only one early, small gradient is
        checked.
        """
        if not optimizer.gradients_finite:
            return True
        plan = self._session.plan
        is_read = "grad" in plan.measured or ("grad" in plan.light and optimizer.call == 0)
        if self._session.paused or (is_read and not self._filtered):
            return False
        # A NaN flows back to the first layers, so one gradient there reveals nearly every case.
        sentinel = self._sentinels.get(optimizer)
        if sentinel is None or sentinel.grad is None:
            first = [p for p in _parameters(optimizer) if p.grad is not None][:8]
            if not first:
                return False
            sentinel = min(first, key=lambda parameter: max(parameter.numel(), _CHEAP_ELEMENTS))
            self._sentinels[optimizer] = sentinel
        values = sentinel.grad
        if values is not None and locate_plain(values) is None:
            values = float_values(values)
        if values is not None and self._session.device_rows.holds(values):
            self._recent_steps.check_gradient(values)
            return False
        return not (values is None or math.isfinite(values.sum().item()) or values.isfinite().all())

    def _check_gradients(self, optimizer: OptimizerProbe) -> None:
        """Raise `NonFiniteError` before an update if any gradient is not finite."""
        if self._session.device_rows.holds(getattr(optimizer.optimizer, "found_inf", None)):
            return  # The scaler has checked them, and that was already one wait.
        # Optimizers that have yet to step are checked too, so that a bad step changes no weight.
        waiting = [
            other
            for other in self._optimizers
            if not (self.is_scaled or other.has_begun or other in self._may_have_stale_gradients)
        ]
        gradients = {
            parameter: parameter.grad
            for other in (optimizer, *waiting)
            for parameter in _parameters(other)
            if parameter.grad is not None
        }
        if bad := non_finite(gradients):
            self._may_have_stale_gradients = set(self._optimizers)
            if self._is_on_device(optimizer):
                self._check_weights(optimizer)
            self._raise_for_gradients(bad, gradients, [p.parameter for p in optimizer.parameters])
        self._may_have_stale_gradients.discard(optimizer)

    def _check_accumulated(self, parameter: Tensor) -> None:
        """The hook that raises inside ``backward()`` if a parameter's gradient is not finite."""
        if parameter.grad is not None and not self.is_scaled:
            gradients = {parameter: parameter.grad}
            if non_finite(gradients):
                self._raise_for_gradients(
                    [parameter], gradients, [p.parameter for p in self._registry.loose]
                )

    def _back_up_float16_weights(self, optimizer: OptimizerProbe) -> None:
        """Copy the float16 weights whose optimizer has an ``eps`` that rounds to zero.

        Such an update makes a NaN although every gradient is finite, and the copies let it be
        undone.
        """
        self._backups = self._backups or [
            (parameter, parameter.detach().clone())
            for group in optimizer.optimizer.param_groups
            if isinstance(eps := group.get("eps"), int | float) and eps < _SMALLEST_FLOAT16
            for parameter in group["params"]
            if parameter.dtype is torch.float16 and parameter.grad is not None
        ]

    def _raise_for_gradients(
        self, bad: list[Tensor], gradients: dict[Tensor, Tensor], probed: list[Tensor]
    ) -> NoReturn:
        self._backups = []
        self.keep_non_finite("gradient")
        recorded = set(probed) if "grad" in self._session.plan.measured else set()
        self._record({p: g for p, g in gradients.items() if p not in recorded})
        self._raise(
            f"the gradient of {self._name(bad)} is not finite. The update was not made. To go on, "
            "clear the gradients and skip this batch."
        )

    def _raise_for_update(self, bad: list[Tensor]) -> NoReturn:
        still_bad = non_finite_except_masks({parameter: parameter for parameter in bad})
        self._raise(
            f"the gradients were finite, but the update of {self._name(bad)} was not. Check the "
            "learning rate and eps, and keep the weights in float32. "
            + ("Restore a checkpoint." if still_bad else "The float16 weights were put back.")
        )

    def _record(self, gradients: dict[Tensor, Tensor]) -> None:
        """Record these gradients in the run as evidence, even if the options leave them out."""
        observer = self._state.observer
        plan = StepPlan(self._session.step, True, frozenset({"grad"}))
        observe = self._session.boundary.guard("gradients", observer.observe)
        for parameter, tensor in gradients.items():
            if slot := self._registry.structure.parameters.get(id(parameter)):
                observe(
                    plan, observer.new_series("grad", slot.names[0], slot.layers[0].path), 0, tensor
                )

    def _name(self, bad: list[Tensor]) -> str:
        """Return the last of these parameters' names for a message, and how many others there are.

        The last is the nearest to the cause, since gradients flow backwards.
        """
        slot = self._registry.structure.parameters.get(id(bad[-1]))
        name = repr(slot.names[0]) if slot else "a parameter outside the watched model"
        return name + (f" (and {len(bad) - 1} more)" if len(bad) > 1 else "")

    def _raise(self, what: str) -> NoReturn:
        """End the step, flush the run so that it can be diagnosed, and raise `NonFiniteError`."""
        session, guard = self._session, self._session.boundary.guard
        for optimizer in self._optimizers:
            optimizer.abandon_step()
        session.steps.complete()
        guard("statistics", session.flusher.flush)()
        rank = session.writer.origin.rank if session.writer.world_size > 1 else None
        first = guard("the check for NaN", first_nan)(session.writer.folder, session.step, rank)
        where = "" if rank is None else f" on rank {rank}"
        raise NonFiniteError(
            f"At step {session.step}{where}, {what}"
            + (f" The first NaN that was seen is in {first}." if first else "")
            + f" For the cause, run: layerscope diagnose {session.writer.path}"
        )


def _parameters(optimizer: OptimizerProbe) -> Iterable[Tensor]:
    return (
        parameter for group in optimizer.optimizer.param_groups for parameter in group["params"]
    )
