"""Times the forward and backward passes of the user's own loop, with no recording."""

from collections.abc import Iterable
from time import perf_counter
from typing import Any

from torch import nn
from torch.jit import ScriptModule
from torch.utils.hooks import RemovableHandle

from layerscope._errors import UnsupportedError
from layerscope._frameworks.torch.compiled.internals import leave_uncompiled
from layerscope._frameworks.torch.internals import in_backward_pass
from layerscope._frameworks.torch.leaves import tensor_leaves
from layerscope._frameworks.torch.profiling.feeding import device_of, synchronize
from layerscope._frameworks.torch.ranks.internals import after_averaging


class PassTimer:
    """Keeps the seconds of each pass that ends well, and waits for the device to know them."""

    def __init__(self, model: nn.Module) -> None:
        self.forward: list[float] = []
        self.backward: list[float] = []
        self._model = model
        self._handles: list[RemovableHandle] = []
        self._depth, self._forward_began = 0, 0.0
        self._backward_began: float | None = None

    def attach(self, modules: Iterable[nn.Module]) -> None:
        """A call of one of these inside another belongs to the outer one."""
        modules = list(modules)
        if any(isinstance(module, ScriptModule) for module in modules):
            raise UnsupportedError("TorchScript takes no hooks. Wrap the model in nn.Sequential.")
        self.detach()
        for hook in (PassTimer._enter, PassTimer._succeed, PassTimer._leave):
            leave_uncompiled(hook)
        for module in modules:
            self._handles += [
                module.register_forward_pre_hook(self._enter, prepend=True),
                module.register_forward_hook(self._succeed),
                module.register_forward_hook(self._leave, always_call=True),
            ]

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._depth = 0

    def follow(self, result: Any) -> None:
        """Time a backward pass from the moment that it reaches one of these tensors."""
        for _, tensor in tensor_leaves(result) if self._handles else ():
            if tensor.grad_fn is not None:
                tensor.register_hook(self._begin_backward)

    def _now(self) -> float:
        synchronize(device_of(self._model))
        return perf_counter()

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        self._depth += 1
        if self._depth == 1 and not in_backward_pass():
            # A backward pass that raised has never ended.
            self._forward_began, self._backward_began = self._now(), None

    def _succeed(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._depth == 1 and not in_backward_pass():
            self.forward.append(self._now() - self._forward_began)
            self.follow(output)

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._depth = max(self._depth - 1, 0)

    def _begin_backward(self, gradient: Any) -> None:
        if self._handles and self._backward_began is None:
            self._backward_began = self._now()
            after_averaging(self._end_backward)

    def _end_backward(self) -> None:
        began, self._backward_began = self._backward_began, None
        if began is not None:
            self.backward.append(self._now() - began)
