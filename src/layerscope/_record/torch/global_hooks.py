"""Process-wide hooks for PyTorch calls that no hook on a model or an optimizer can see.

They report ``GradScaler``'s methods, every optimizer's creation and step, ``torch.autograd.grad``
and ``torch.autograd.backward``. Each is in place only while a recording needs it.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from layerscope._frameworks.identify import loaded_class
from layerscope._frameworks.patches import Patches, Undo, call_before
from layerscope._frameworks.torch import internals
from layerscope._record.session import Session
from layerscope._record.torch.compiled.support import admit_global_hooks
from layerscope._record.torch.layers import CallState
from layerscope._record.torch.optimizers import OptimizerProbe
from layerscope._record.torch.parameters import ParameterProbe
from layerscope._record.torch.wrappers import is_built, unwrap_optimizer

_OnStep = Callable[[GradScaler, Any], None]


def listen(owner: Any, name: str, listener: Callable[..., object], undo: ExitStack) -> None:
    """Give a listener the positional arguments of each eager call of a function, if that exists."""

    def notify(*args: Any, **_: Any) -> None:
        if not torch.compiler.is_compiling():
            listener(*args)

    if hasattr(owner, name):
        undo.callback(call_before(owner, name, notify))


def listen_to_scalers(
    scaled: Callable[[GradScaler], None], before_step: _OnStep, after_step: _OnStep
) -> Undo:
    """Wrap ``GradScaler.scale`` and ``GradScaler.step``, and return the function that undoes it.

    Each callback is given the scaler, and only if it is enabled. The last two also get the
    optimizer.
    """

    def scale(original: Any, scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            scaled(scaler)
        return result

    def step(
        original: Any, scaler: GradScaler, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        before_step(scaler, optimizer)
        result = original(scaler, optimizer, *args, **kwargs)
        after_step(scaler, optimizer)
        return result

    patches = Patches()
    patches.wrap(GradScaler, "scale", scale)
    patches.wrap(GradScaler, "step", step)
    # FSDP1's scaler has a `scale` of its own.
    if sharded := loaded_class("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler"):
        patches.wrap(sharded, "scale", scale)
    return patches.undo


class NewOptimizers(WeakValueDictionary[int, Optimizer]):
    """A weak collection of the optimizers that have been created and not yet looked at."""

    def note(self, optimizer: Optimizer, /, *_: Any, **__: Any) -> None:
        """Add an optimizer, given the arguments of ``Optimizer.__init__``."""
        self[id(optimizer)] = optimizer

    def take(self) -> list[Optimizer]:
        """Remove all the optimizers, and return those that were fully built, without wrappers."""
        whole = [unwrap_optimizer(each) for each in self.values() if is_built(each)]
        self.clear()
        return whole


def listen_to_optimizers(
    on_creation: Callable[..., object],
    on_step: Callable[[Optimizer, bool], object],
    undo: ExitStack,
) -> None:
    """Report each optimizer of the process as it is created, and before each of its steps.

    ``on_step`` is also told whether the step has a closure. Closing ``undo`` removes the hooks.
    """
    listen_to_steps(on_step, undo)
    undo.callback(call_before(Optimizer, "__init__", on_creation))


def listen_to_steps(on_step: Callable[[Optimizer, bool], object], undo: ExitStack) -> None:
    """Report each optimizer of the process before each of its steps, and if it has a closure."""

    def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_dynamo_compiling():
            on_step(optimizer, any(map(callable, (*args[1:2], kwargs.get("closure")))))

    admit_global_hooks([before_step], undo)
    undo.enter_context(register_optimizer_step_pre_hook(before_step))


class AutogradGradHook:
    """Observes the gradients that ``torch.autograd.grad`` returns, which never reach ``.grad``.

    ``choose`` is given each call's outputs and inputs, and returns the parameters to observe.
    """

    def __init__(
        self, session: Session, choose: Callable[[Any, Any], list[ParameterProbe]], undo: ExitStack
    ) -> None:
        self._session, self._choose = session, choose
        self._handles: list[RemovableHandle] = []
        self._take = session.boundary.guard("gradients", ParameterProbe.take_returned_gradient)
        hook = session.boundary.guard_weakly("gradients", self._hook)

        def listen(outputs: Any = None, inputs: Any = None, *_: Any, **__: Any) -> None:
            if not torch.compiler.is_compiling():
                hook(outputs, inputs)

        undo.callback(call_before(torch.autograd, "grad", listen))
        undo.callback(self.release)

    def release(self) -> None:
        """Remove the hooks that the latest call put on parameters."""
        while self._handles:
            self._handles.pop().remove()

    def _hook(self, outputs: Any, inputs: Any) -> None:
        self.release()
        plan = self._session.plan
        for probe in self._choose(outputs, inputs):
            if "grad" in plan.wanted and probe.parameter.requires_grad:
                self._handles.append(
                    probe.parameter.register_hook(partial(self._take, probe, plan))
                )


class BackwardLoss:
    """Logs as a step's loss the sum of the numbers that ``backward`` was called on.

    It is for loops in which nobody calls ``rec.log(loss=...)``. With several optimizers it also
    writes each one's part of that sum, as ``loss/0``, ``loss/1`` and so on.
    """

    def __init__(self, call_state: CallState, optimizers: Sequence[OptimizerProbe]) -> None:
        self._call_state, self._optimizers = call_state, optimizers
        self._session = call_state.observer.session
        self.has_seen_backward = False
        # Each loss waits here, with its unscaling factor, until an optimizer uses its gradients.
        # The list names the optimizers whose gradients its backward pass has changed.
        self.unused: list[tuple[Tensor, float | Tensor, list[OptimizerProbe]]] = []
        self._used: list[float | Tensor] = []
        self._parts: dict[int, list[float | Tensor]] = {}
        # The latest pass's list, and each optimizer's gradients as that pass began.
        self._reached: list[OptimizerProbe] = []
        self._before: dict[OptimizerProbe, list[tuple[int, int] | None]] = {}
        on_backward = self._session.boundary.guard_weakly("the loss", self.note_backward)

        def listen(tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> None:
            if not torch.compiler.is_compiling():
                on_backward(tensors, grad_tensors)

        self.detach = call_before(torch.autograd, "backward", listen)

    def note_backward(self, tensors: Any, gradients: Any) -> None:
        """Keep the losses of one call of ``backward``, given its first two arguments."""
        # A reentrant checkpoint calls `backward` too: see `CheckpointFunction.backward` in
        # torch/utils/checkpoint.py.
        if internals.in_backward_pass():
            return
        self.has_seen_backward = True
        if any(optimizer.is_evaluating_again for optimizer in self._optimizers):
            return
        losses = tensors if isinstance(tensors, list | tuple) else [tensors]
        if gradients is None and all(isinstance(x, Tensor) and x.numel() == 1 for x in losses):
            unscale = self._call_state.gradients.unscale
            if len(self._optimizers) > 1:
                self._note_reached()
                self._reached, self._before = [], {x: _gradients_of(x) for x in self._optimizers}
            # Copied, since a loop may go on to change its loss in place.
            self.unused += [(loss.detach().clone(), unscale, self._reached) for loss in losses]
        else:
            reason = "backward was given a gradient, not a single number"
            self._session.journal.unobserved(self._session.step, "the loss", reason)

    def use(self, optimizer: OptimizerProbe | None = None) -> None:
        """Count the waiting losses towards the current step, whose update uses their gradients."""
        unused, self.unused = self.unused, []
        device = self._call_state.observer.device
        if self._before:
            self._note_reached()
        for loss, unscale, reached in unused:
            value = device.copy_number(loss) if device.holds(loss) else loss.item()
            self._used.append(value * unscale)
            if len(self._optimizers) > 1:
                # All the backward passes may come before all the updates.
                owner = optimizer if optimizer in reached or not reached else reached[0]
                if owner in self._optimizers:
                    self._parts.setdefault(self._optimizers.index(owner), []).append(self._used[-1])
        if not math.isfinite(sum(loss for loss in self._used if not isinstance(loss, Tensor))):
            self._session.steps.note_bad_loss()

    def log(self) -> None:
        """Write the sum of the losses that were counted towards the current step."""
        losses, self._used = self._used, []
        if losses:
            self._session.log(self._session.steps.number, "loss", *losses)
        if self._parts:
            parts, self._parts = self._parts, {}
            is_shared = len(parts) == 1 and all(probe.has_begun for probe in self._optimizers)
            for number, terms in () if is_shared else sorted(parts.items()):
                self._session.log(self._session.steps.number, f"loss/{number}", *terms)

    def _note_reached(self) -> None:
        """List the optimizers that have got a new gradient since the latest backward pass began."""
        earlier, self._before = self._before, {}
        for optimizer, before in earlier.items():
            pairs = zip(_gradients_of(optimizer), before, strict=False)
            if any(now not in (None, then) for now, then in pairs):
                self._reached.append(optimizer)


def _gradients_of(optimizer: OptimizerProbe) -> list[tuple[int, int] | None]:
    """Return the identity and version of an optimizer's first and last few gradients."""
    probes = optimizer.parameters[:2] + optimizer.parameters[-2:]
    gradients = (probe.parameter.grad for probe in probes)
    return [None if x is None else (id(x), internals.version(x)) for x in gradients]
