"""Process-wide hooks for PyTorch calls that no hook on a model or an optimizer can see.

They report ``GradScaler``'s methods, every optimizer's creation and step, and
``torch.autograd.grad``. Each is in place only while a recording needs it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.amp.grad_scaler import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from layerscope._frameworks.identify import loaded_class
from layerscope._frameworks.patches import Patches, Undo, call_before
from layerscope._record.session import Session
from layerscope._record.torch.compiled.support import admit_global_hooks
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
