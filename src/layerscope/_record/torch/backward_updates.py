"""Observes updates that hooks make within the backward pass, as LOMO and layerwise GaLore do.

Such a hook uses a gradient and clears it, so no optimizer's ``step`` ever sees it. A parameter that
has someone else's hook is therefore put on trial: it gets a hook of ours that runs first, and keeps
that only if its gradient turns out to be gone by the time that the next one arrives.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from layerscope._frameworks.torch import internals, lomo
from layerscope._record.plan import StepPlan
from layerscope._record.steps import OPEN
from layerscope._record.torch.global_hooks import listen, listen_to_steps
from layerscope._record.torch.incidents.backward import listen_to_backward
from layerscope._record.torch.optimizers import OptimizerProbe
from layerscope._record.torch.parameters import ParameterProbe
from layerscope._record.torch.weight_marks import WeightMarks
from layerscope._record.torch.wrappers import parameters_of

if TYPE_CHECKING:
    from layerscope._record.torch.watcher import TorchWatcher

# The hooks of these packages may take a gradient away, but they make no update.
_NO_UPDATERS = ("layerscope.", "deepspeed.", "torch.distributed.")
_LONGEST_TRIAL = 64
_STEPS_BETWEEN_LOOKS = 64


class _Arrival(NamedTuple):
    """A gradient whose fate is not known yet, with its version, and a copy if that is needed."""

    probe: ParameterProbe
    version: int
    copy: Tensor | None


class BackwardUpdates:
    """Records the gradients that hooks use up, and completes the steps that nothing else does.

    Attributes:
        is_active: Whether any update has been made within a backward pass.
        is_pending: Whether the current step has had one.
        on_trial: The hooked parameters whose gradients have not been used up so far.
        taken: The parameters whose gradients of the latest update are recorded already.
        optimizers: The optimizers that have stepped within a backward pass, and get no probe.
        next_look: The step at which to call `look` again.
    """

    def __init__(self, watcher: "TorchWatcher") -> None:
        self._watcher, self._session = watcher, watcher.session
        self.is_active = self.is_pending = False
        self.on_trial: set[ParameterProbe] = set()
        self.taken: set[ParameterProbe] = set()
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.next_look = 0
        self._hooks: dict[ParameterProbe, RemovableHandle] = {}
        self._tried: weakref.WeakSet[ParameterProbe] = weakref.WeakSet()
        # Parameters whose gradient has outlasted a backward pass, as it does in accumulation.
        self._accumulating: set[ParameterProbe] = set()
        # By thread, since each device's backward pass has its own.
        self._latest: dict[int, _Arrival] = {}
        self._passes = self._call = self._losses_before = 0
        self._used = self._kept = 0
        self._has_updated = self._has_overflowed = False
        # The optimizer that runs the backward passes, and its loss scaler in the latest of them.
        self._fused: Optimizer | None = None
        self._scaler: Any = None
        self._marks: WeightMarks | None = None
        self._rate: Any = None
        self._missed_step: int | None = None
        self._guard = self._session.boundary.guard_weakly
        self._on_arrival = self._guard("gradients", self._note_arrival)
        self._listening = ExitStack()

    def detach(self) -> None:
        self._unhook(self._hooks)

    def look(self, tries_all: bool = False) -> None:
        """Put the parameters on trial that have got someone else's hook since the last look."""
        steps, registry = self._session.steps, self._watcher.registry
        self.next_look = steps.number + min(steps.number - steps.first, _STEPS_BETWEEN_LOOKS)
        if self._hooks:
            self._unhook(self._hooks.keys() - set(registry.parameters.values()))
        found = [
            probe
            for probe in registry.parameters.values()
            if (tries_all or _has_foreign_hook(probe.parameter))
            and probe.parameter.requires_grad
            and probe not in self._tried
        ]
        if not (found and internals.PHASES.works):
            return
        if not self._hooks:
            self._listen()
        for probe in found:
            hook = partial(self._on_arrival, weakref.ref(probe))
            self._hooks[probe] = probe.parameter.register_post_accumulate_grad_hook(hook)
            _move_to_front(self._hooks[probe])
        self._fused = lomo.fused_optimizer(probe.parameter for probe in self._hooks)
        self._tried.update(found)
        self.on_trial.update(found)
        self._passes = 0
        registry.count_as_trained(self._hooks)

    def review(self, optimizer: OptimizerProbe) -> None:
        """End the trial as an optimizer steps, or begin one if it finds no gradient at all."""
        watcher = self._watcher
        if self._hooks:
            self._unhook([p for p in self.on_trial if p.parameter.grad is not None])
        elif type(optimizer) is OptimizerProbe and watcher.passes.any_was_reached:
            # A hook on the node that accumulates a gradient cannot be seen from Python.
            probes = watcher.registry.parameters.values()
            is_alone = self._session.writer.world_size == 1
            if is_alone and all(probe.parameter.grad is None for probe in probes):
                self._missed_step = self._session.step
                self.look(tries_all=True)

    def is_idle(self, optimizer: OptimizerProbe) -> bool:
        """Tell whether the hooks have left an optimizer no gradient to apply."""
        return all(probe.parameter.grad is None for probe in self.untaken(optimizer.parameters))

    def untaken(self, probes: list[ParameterProbe]) -> list[ParameterProbe]:
        """Return those of some parameters whose gradients are not recorded yet."""
        return [probe for probe in probes if probe not in self.taken] if self.taken else probes

    def claims(self, probe: ParameterProbe) -> bool:
        """Tell whether a gradient that has just arrived is ours to record, and not the caller's."""
        if probe not in self._hooks:
            return False
        arrival = self._latest.get(get_ident())
        if self.is_active or (arrival and _is_used_up(arrival)):
            return True
        self.taken.add(probe)
        return False

    def complete_step(self) -> None:
        """Complete a step whose update is made, unless an optimizer's ``step`` is yet to do that.

        This waits for what follows the backward pass, since LOMO updates its last weight after it.
        """
        optimizers, steps = self._watcher.optimizers, self._session.steps
        if self.is_pending and steps.state is OPEN and not any(x.was_called for x in optimizers):
            self.is_pending = False
            for optimizer in optimizers:
                optimizer.finish_uncalled(self._has_overflowed)
            if steps.state is OPEN:
                steps.complete()

    def end_step(self, plan: StepPlan) -> None:
        """Observe the updates of the optimizers that had no turn, and start on the next step."""
        if self.is_pending and "update" in plan.wanted:
            for optimizer in self._watcher.optimizers:
                for probe in () if optimizer.has_begun else optimizer.parameters:
                    if probe in self._hooks:
                        probe.take_update(plan, 0)
        self.taken.clear()
        self._call = 0
        self.is_pending = self._has_updated = self._has_overflowed = False

    def _listen(self) -> None:
        listening, guard = self._listening, self._guard
        listening.callback(listen_to_backward(guard("gradients", self._on_backward)))
        listen(torch.autograd, "backward", guard("the loss", self._before_loss), listening)
        listen_to_steps(guard("an optimizer", self._on_any_step), listening)

    def _unhook(self, probes: Iterable[ParameterProbe]) -> None:
        for probe in list(probes):
            self._hooks.pop(probe).remove()
            self.on_trial.discard(probe)
            self._accumulating.discard(probe)
        self._watcher.registry.count_as_trained(self._hooks)
        if not self._hooks:
            self._listening.close()
            self._fused = self._scaler = None

    def _before_loss(self, *_: Any) -> None:
        """Note the factor by which an optimizer that runs the backward pass has scaled the loss."""
        if internals.in_backward_pass():
            return
        watcher = self._watcher
        self._losses_before = len(watcher.loss.unused) if watcher.loss else 0
        uncalled = (probe.optimizer for probe in watcher.optimizers if not probe.was_called)
        for optimizer in uncalled if self._fused is None else [self._fused]:
            if scale := lomo.loss_scale_of(optimizer):
                self._scaler = lomo.scaler_of(optimizer)
                watcher.unscale_by(scale, skips_overflows=self._scaler is not None)

    def _on_backward(self, _: Any, retains: bool, accumulates: bool, failed: bool | None) -> None:
        if not accumulates:
            return
        if failed is None:
            if not self._watcher.has_seen_call:
                self.complete_step()
            if self._has_updated:
                self._call, self._has_updated = self._call + 1, False
                self.taken.clear()
            self._used = self._kept = 0
            self._rate, self._marks = None, WeightMarks(self._hooks) if retains else None
            return
        for thread in list(self._latest):
            self._settle(thread, is_last=True)
        self._passes += 1
        if self.on_trial and self._passes > _LONGEST_TRIAL:
            self._unhook(self.on_trial)
        if self._used and not failed:
            self._end_pass()

    def _end_pass(self) -> None:
        """Act on a backward pass in which hooks have used up gradients."""
        watcher, session = self._watcher, self._session
        if self._missed_step is not None:
            step, self._missed_step = self._missed_step, None
            session.journal.gap(step, step, "gradients", "a hook had cleared them")
        watcher.note_backward_update(
            [x for x in watcher.optimizers if x.optimizer in self.optimizers]
        )
        if self._scaler is not None:
            self._drop_infinite_losses()
            if lomo.has_overflowed(self._scaler, (probe.parameter for probe in self._hooks)):
                if self._has_overflowed:
                    self._drop_losses()  # The pass for the norm has overflowed, with the same loss.
                self.is_pending = self._has_overflowed = True
                session.steps.skip_update()
                return
        if self._marks and self._rate is None and not self._marks.have_moved():
            # It only measured the gradient's norm, for the pass that follows to clip by.
            self._drop_losses()
            return
        self.is_pending = self._has_updated = True
        if self._call == 0 and all(map(self.is_idle, watcher.optimizers)):
            # LOMO is given its rate with each pass, and leaves that of its group as it was.
            rates = [self._rate, *(vars(x.optimizer).get("lr") for x in watcher.optimizers)]
            if (rate := next((rate for rate in rates if rate is not None), None)) is not None:
                session.scalar("lr", rate)

    def _drop_losses(self) -> None:
        """Take back the losses of the latest backward pass."""
        if loss := self._watcher.loss:
            del loss.unused[self._losses_before :]

    def _drop_infinite_losses(self) -> None:
        """Take them back if they are infinite, as a finite loss times its scale can be."""
        loss = self._watcher.loss
        if loss and any(value.isinf() for value, *_ in loss.unused[self._losses_before :]):
            self._drop_losses()
            reason = "it overflowed when the optimizer multiplied it by the loss scale"
            self._session.journal.unobserved(self._session.step, "the loss of some steps", reason)

    def _note_arrival(self, reference: Callable[[], Any], parameter: Tensor) -> None:
        """Record a gradient now if it is sure to be used up, and else keep it until that shows."""
        self._settle(get_ident())
        if (probe := reference()) is None or (gradient := parameter.grad) is None:
            return
        if self.is_active and not self._watcher.has_seen_call:
            self._session.steps.open()  # No forward pass was seen, as in a scripted model.
        plan, copy = self._session.plan, None
        if probe not in self.on_trial and probe not in self._accumulating:
            self._record(probe)
        elif probe not in self.taken and ("grad" in plan.wanted or "grad" in plan.light):
            with internals.unseen_by_modes():
                copy = gradient.detach().clone()
        probe.prepare_update(plan, {})
        self._latest[get_ident()] = _Arrival(probe, internals.version(gradient), copy)

    def _on_any_step(self, optimizer: Optimizer, _: bool) -> None:
        """Take an optimizer that steps on the gradient that has just arrived for such a hook's."""
        arrival = self._latest.get(get_ident())
        if arrival is None or id(arrival.probe.parameter) not in parameters_of(optimizer):
            return
        if self._rate is None:
            self._rate = optimizer.param_groups[0].get("lr")
        if optimizer not in self.optimizers:
            self.optimizers.add(optimizer)
            for probe in self._watcher.probes_of(optimizer):
                probe.detach()
        self._settle(get_ident(), is_used=True)

    def _settle(self, thread: int, is_last: bool = False, is_used: bool = False) -> None:
        """Decide whether the latest gradient of a thread was used up, and if so record it."""
        if (arrival := self._latest.pop(thread, None)) is None:
            return
        probe, parameter = arrival.probe, arrival.probe.parameter
        # LOMO uses each gradient as the next arrives, and the last one after the pass.
        if not (is_used or _is_used_up(arrival) or (is_last and self._used and not self._kept)):
            self._kept += 1
            self._accumulating.add(probe)
            return
        self._used += 1
        self.is_active = True
        self.on_trial.discard(probe)
        if arrival.copy is not None:
            left, parameter.grad = parameter.grad, arrival.copy
            try:
                self._record(probe)
            finally:
                parameter.grad = left

    def _record(self, probe: ParameterProbe) -> None:
        if probe not in self.taken:
            self.taken.add(probe)
            self._watcher.gradient_hooks.take_used(probe, self._call)


def _is_used_up(arrival: _Arrival) -> bool:
    """Tell whether a gradient has been removed or zeroed since it arrived."""
    gradient = arrival.probe.parameter.grad
    if gradient is None or internals.version(gradient) == arrival.version:
        return gradient is None
    with internals.unseen_by_modes():
        return not gradient.any()


def _has_foreign_hook(parameter: Tensor) -> bool:
    hooks = internals.gradient_hooks(parameter)
    homes = (str(getattr(getattr(hook, "func", hook), "__module__", "")) for hook in hooks)
    is_foreign = bool(hooks) and not all(home.startswith(_NO_UPDATERS) for home in homes)
    return is_foreign or internals.has_optimizer_in_backward(parameter)


def _move_to_front(handle: RemovableHandle) -> None:
    """Have a hook run first. Autograd ignores ``move_to_end``, and goes by order of insertion."""
    table: Any = handle.hooks_dict_ref()
    for key in [key for key in table if key != handle.id]:
        table[key] = table.pop(key)
