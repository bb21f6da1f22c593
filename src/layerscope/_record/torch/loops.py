"""The kinds of PyTorch training loop: one policy each, which says where that loop's steps end.

`TorchWatcher` does the observing for every loop, and asks its policy what makes a step.

    LoopPolicy    `watch`: a step is complete when the last optimizer in the list has stepped.
    TrainerLoop   The Lightning and Transformers callbacks: each optimizer step is a step.
    RoundsLoop    `track` and `layerscope run`: optimizers are found as the program runs, and a
                  step is a round in which each of them steps at most once.
    AdoptingLoop  `compat.torchember`: rounds too, but the model is given.

To add a kind of loop:

1. Subclass `LoopPolicy` in this file. Override `completes_step`, and whichever other methods and
   class attributes differ. To open or end a step at another moment, call ``self.steps``, which
   is the `StepCounter` of `_record/steps.py`. Do not subclass `TorchWatcher`.
2. Start the recording with ``start_session(TorchAdapter(models, optimizers, options, YourLoop),
   options)``, from `_record/startup.py`.
   For a trainer, do that in a new `callbacks/_<name>.py`, as `callbacks/_trainer.py`
   does for `TrainerLoop`, and list its ``<Name>Callback`` in `callbacks/__init__.py`. Any other
   loop needs a public function in `_api` that starts it, since users pick no policy. Code that
   learns of steps from outside reaches its policy with ``YourLoop.of(session)``.
3. Test it as `tests/record/torch/test_loop_policies.py` does.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import nn
from torch.optim import Optimizer

from layerscope._frameworks.torch.distributed_internals import sharded_inner
from layerscope._record.session import Session
from layerscope._record.steps import COMPLETE, IDLE, OPEN
from layerscope._record.torch.global_hooks import (
    AutogradGradHook,
    NewOptimizers,
    listen_to_optimizers,
)
from layerscope._record.torch.heap_scan import HeapScan
from layerscope._record.torch.layers import LayerProbe
from layerscope._record.torch.optimizers import OptimizerProbe
from layerscope._record.torch.parameters import ParameterProbe
from layerscope._record.torch.passes import ForwardPass
from layerscope._record.torch.wrappers import parameters_of, parts_of, unwrap_optimizer

if TYPE_CHECKING:
    from layerscope._record.torch.watcher import TorchWatcher

# A trainer's optimizer that has not stepped for this many steps is taken to have stopped.
_LONGEST_ROUND = 16


class LoopPolicy:
    """The policy for a loop that the user passed to ``watch``, and the base class of the others.

    A step is complete when the last optimizer in the user's list has stepped.

    Attributes:
        reads_loss: Whether the loss is taken from ``backward``, since nobody logs it.
        records_inference: Whether calls without gradients are steps, while nothing is trained.
        marks_validation: Whether tags that are set after a step name the validation that follows.
        shares_parameters: Whether a parameter that two optimizers hold is observed with each.
        ends_at_once: Whether each update ends the step too. Otherwise a step ends at the next
            forward pass, and other optimizers that step before then still join it.
    """

    reads_loss = False
    records_inference = True
    marks_validation = False
    shares_parameters = False
    ends_at_once = False

    def __init__(self, watcher: "TorchWatcher", undo: ExitStack) -> None:
        """Take the watcher, which is fully set up, and a stack that it closes when it detaches."""
        self.watcher, self.session, self.steps = watcher, watcher.session, watcher.steps

    @classmethod
    def of(cls, session: Session) -> Self:
        """Return the policy of an open session that was started with this class."""
        return cast(Self, cast("TorchWatcher", session.watcher).policy)

    @staticmethod
    def find_optimizers(models: Iterable[nn.Module]) -> list[Optimizer]:
        """Return optimizers to watch from the start, besides those that were given."""
        return []

    def completes_step(self, optimizer: OptimizerProbe) -> bool:
        """Tell whether this optimizer's update is the last of the current step.

        It is asked both before and after the update, so it must change nothing.
        """
        return optimizer is self.watcher.optimizers[-1]

    def also_records(self, step: int) -> bool:
        """Tell whether to record a step that the stride would leave out."""
        return False

    def before_call(self, probe: LayerProbe) -> None:
        """Act before each outermost call of a model or layer, with or without gradients."""
        if self.watcher.backward.is_pending:
            self.watcher.backward.complete_step()

    def on_pass(self, forward: ForwardPass) -> None:
        """Act on a forward pass that has just begun, and that may be trained on."""

    def before_scaler_step(self, optimizer: Optimizer) -> None:
        """Act before ``GradScaler.step``, which does not call the optimizer on overflow."""

    def on_update(self, optimizer: OptimizerProbe) -> None:
        """Act once an optimizer has stepped or been skipped, before that completes the step."""

    def end_step(self) -> None:
        """Act as the current step ends."""

    def forget(self, optimizer: OptimizerProbe) -> None:
        """Drop what is kept about an optimizer that is no longer watched."""


class TrainerLoop(LoopPolicy):
    """The policy for Lightning and Transformers, which count each optimizer step as a step."""

    reads_loss = True
    records_inference = False
    shares_parameters = True

    def __init__(self, watcher: "TorchWatcher", undo: ExitStack) -> None:
        super().__init__(watcher, undo)
        self.ends_at_once = len(watcher.optimizers) > 1
        # By optimizer: its latest recorded step, and its latest step if that was not recorded.
        self._recorded_at: dict[OptimizerProbe, int] = {}
        self._missed_at: dict[OptimizerProbe, int] = {}

    def completes_step(self, optimizer: OptimizerProbe) -> bool:
        return True

    def before_call(self, probe: LayerProbe) -> None:
        """Leave it to the trainer's count to end a step that was updated in its backward passes."""

    def also_records(self, step: int) -> bool:
        """Add steps for an optimizer that the stride keeps missing, as 2 does one of a GAN's."""
        if not self._missed_at:
            return False
        stride, count = self.session.stride, len(self.watcher.optimizers)
        # Without a common factor, the stride comes to each of them in turn.
        patience, start = stride * count, self.steps.first
        if math.gcd(stride, count) > 1:
            patience, start = stride, -stride
        return any(
            step - self._recorded_at.get(optimizer, start) >= patience
            and step - latest <= _LONGEST_ROUND
            for optimizer, latest in self._missed_at.items()
        )

    def on_update(self, optimizer: OptimizerProbe) -> None:
        if len(self.watcher.optimizers) == 1:
            return
        if self.session.plan.recorded:
            self._recorded_at[optimizer] = self.steps.number
            self._missed_at.pop(optimizer, None)
        else:
            self._missed_at[optimizer] = self.steps.number

    def skip_to(self, step: int) -> None:
        """Complete the steps before ``step``, as skipped if a watched optimizer sat them out."""
        if self.steps.upcoming < step:
            self.watcher.backward.complete_step()
        while self.steps.upcoming < step:
            self.steps.open()
            if loss := self.watcher.loss:
                loss.use()
            if self.watcher.optimizers:
                self.steps.skip_update()
            self.steps.complete()


class RoundsLoop(LoopPolicy):
    """The policy for a program whose optimizers are found as it runs, in no known order.

    A step is a round in which each optimizer steps at most once. It waits for the regular
    optimizers, which have stepped in every round so far, as the two of a GAN do. One that misses
    a round is not waited for again.
    """

    reads_loss = True
    records_inference = False
    shares_parameters = True

    def __init__(self, watcher: "TorchWatcher", undo: ExitStack) -> None:
        super().__init__(watcher, undo)
        self._regular = set(watcher.optimizers)
        # Optimizers admitted after the step was complete, which stay regular despite missing it.
        self._newcomers: set[OptimizerProbe] = set()
        # While a round is half done, the optimizers that it waits for.
        self._awaited: list[OptimizerProbe] = []
        # The passes during that wait. They are the next step's if an awaited optimizer sits out.
        self._passes_in_wait: list[ForwardPass] = []
        # The ids of the models that have been called in this round.
        self._called_roots: set[int] = set()
        self._autograd_grad = AutogradGradHook(self.session, self._on_autograd_grad, undo)

    def follows(self, optimizer: Optimizer) -> bool:
        """Tell whether an optimizer is watched, or does a share of the work of one that is."""
        return bool(self.watcher.probes_of(optimizer)) or any(
            optimizer is sharded_inner(probe.optimizer)
            or (probe.is_stepping and optimizer in parts_of(probe.optimizer))
            for probe in self.watcher.optimizers
        )

    def admit(self, optimizer: Optimizer) -> None:
        """Start watching an optimizer, if it is new and trains any of the watched models."""
        parameters = parameters_of(optimizer).values()
        if self.follows(optimizer) or not any(map(self.watcher.holds, parameters)):
            return
        if optimizer in self.watcher.backward.optimizers:
            return
        probe = self.watcher.add_optimizer(optimizer)
        if self.steps.state is not OPEN:
            self._regular = {other for other in self._regular if not other.has_stepped}
        self._regular.add(probe)
        if self.steps.state is COMPLETE:
            self._newcomers.add(probe)

    def before_step(self, optimizer: Optimizer, has_closure: bool = False) -> None:
        """Start a new round if an optimizer is about to step for the second time in this one."""
        for probe in self.watcher.probes_of(optimizer):
            if probe.is_stepping:
                return
            if probe.has_begun and self.steps.state is OPEN:
                self._withdraw_passes_in_wait()
                self._complete_round()
            if not probe.has_stepped:
                self._remove_replaced_by(probe)
            if has_closure:
                # Its forward pass is yet to come, so it cannot belong to a step that is complete.
                self.steps.open()

    def completes_step(self, optimizer: OptimizerProbe) -> bool:
        return all(probe.has_begun for probe in self._regular)

    def before_call(self, probe: LayerProbe) -> None:
        """Stop waiting if a new pass begins and the awaited optimizers' models have not run."""
        super().before_call(probe)
        self._called_roots.add(id(probe.layer.root))
        if self._awaited and torch.is_grad_enabled() and not self._awaited_models_ran():
            self._complete_round()

    def on_pass(self, forward: ForwardPass) -> None:
        if self._awaited:
            self._passes_in_wait.append(forward)

    def before_scaler_step(self, optimizer: Optimizer) -> None:
        self.before_step(optimizer)

    def on_update(self, optimizer: OptimizerProbe) -> None:
        self._awaited = [probe for probe in self._regular if not probe.has_begun]
        self._passes_in_wait = []
        if not self._awaited:
            self._called_roots.clear()

    def end_step(self) -> None:
        self._regular = {p for p in self._regular if p.has_begun or p in self._newcomers}
        self._newcomers, self._awaited, self._passes_in_wait = set(), [], []
        self._autograd_grad.release()

    def forget(self, optimizer: OptimizerProbe) -> None:
        self._regular.discard(optimizer)

    def _complete_round(self) -> None:
        self._awaited = []
        self._called_roots.clear()
        self.steps.complete()

    def _awaited_models_ran(self) -> bool:
        slots = self.watcher.registry.structure.parameters
        return any(
            key in slots and id(slots[key].layers[0].root) in self._called_roots
            for probe in self._awaited
            for key in parameters_of(probe.optimizer)
        )

    def _withdraw_passes_in_wait(self) -> None:
        """Take out the passes that turned out to be the next step's, which gets a gap for them."""
        if any(forward.calls for forward in self._passes_in_wait):
            step = self.steps.number + 1
            reason = "its passes ran while the step before still waited for another optimizer"
            self.session.journal.gap(step, step, "activations", reason)
        for forward in self._passes_in_wait:
            self.watcher.passes.withdraw(forward)

    def _remove_replaced_by(self, successor: OptimizerProbe) -> None:
        """Stop watching the optimizers whose parameters a new one has taken over.

        Their state can then be freed. One that does step again is admitted again.
        """
        held = parameters_of(successor.optimizer).keys()
        for probe in list(self.watcher.optimizers):
            busy = probe is successor or (probe.has_begun and self.steps.state is OPEN)
            if not busy and parameters_of(probe.optimizer).keys() <= held:
                self.watcher.remove_optimizer(probe)

    def _on_autograd_grad(self, loss: Any, inputs: Any) -> list[ParameterProbe]:
        """Return the parameters to observe in ``torch.autograd.grad``, if it drives the updates."""
        watcher = self.watcher
        listed = inputs if isinstance(inputs, list | tuple) else [inputs]
        if watcher.optimizers:
            return []
        # An iterator, such as `model.parameters()`, cannot be looked into without using it up.
        if not (isinstance(inputs, Iterator) or any(map(watcher.holds, listed))):
            return []
        if watcher.loss:
            watcher.loss.note_backward(loss, None)
        return watcher.registry.loose


class AdoptingLoop(RoundsLoop):
    """The policy for a model that was given without its optimizers, which it finds by itself.

    It admits an optimizer before its first step, in order to tell micro-batches from steps.
    """

    records_inference = True
    marks_validation = True

    def __init__(self, watcher: "TorchWatcher", undo: ExitStack) -> None:
        super().__init__(watcher, undo)
        self._new_optimizers = NewOptimizers()
        on_step = self.session.boundary.guard_weakly("an optimizer", self._on_any_step)
        listen_to_optimizers(self._new_optimizers.note, on_step, undo)

    @staticmethod
    def find_optimizers(models: Iterable[nn.Module]) -> list[Optimizer]:
        return HeapScan(None).optimizers_of(models)

    def before_call(self, probe: LayerProbe) -> None:
        for optimizer in self._new_optimizers.take() if self._new_optimizers else ():
            self.admit(optimizer)
        super().before_call(probe)

    def count_step(self) -> None:
        """Complete the step unless an optimizer will, for torchember's ``log_model``.

        Before any call of the model, it opens the step instead, which records the weights. A step
        that ran during a pause gets its weights and gradients now.
        """
        session, watcher, state = self.session, self.watcher, self.steps.state
        ends_here = state is OPEN and watcher.has_seen_call and not watcher.optimizers
        was_missed = not (session.paused or session.plan.recorded)
        if was_missed and (ends_here or state is COMPLETE):
            plan = session.record_late({"weight", "buffer", "grad"})
            watcher.take_state(plan)
            for probe in watcher.registry.parameters.values():
                probe.take_gradient(plan, 0, 1.0)
        if state is IDLE:
            self.steps.open()
        elif ends_here:
            session.count_by_hand()

    def end_complete_step(self) -> None:
        """End a complete step now, since the next forward pass may never come."""
        if self.steps.state is COMPLETE:
            self.steps.end()

    def _on_any_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if unwrap_optimizer(optimizer) is optimizer:
            self.admit(optimizer)
        self.before_step(optimizer, has_closure)
