"""A `TorchFunctionMode` that reports each call of PyTorch, and that changes no result.

Two things behave differently under any such mode, so it turns itself off for both: the attention
layers leave their fused kernels, and compiled code is compiled again.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from threading import get_ident
from types import FrameType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from layerscope._frameworks.patches import substitute, without_listeners
from layerscope._frameworks.private_names import Feature, find
from layerscope._record.torch.compiled.internals import COMPILER

_STACK = "torch.overrides:_get_current_function_mode_stack"
_PUSH, _POP = "torch.overrides:_push_mode", "torch.overrides:_pop_mode"
_DEFAULT_DEVICE = "torch.utils._device:CURRENT_DEVICE"
# A compiled function calls this as it is entered, before any guard is checked.
_FRAMES, _ENTER = f"{COMPILER}.eval_frame", "_callback_from_stance"
_ENTER_COMPILED = f"{_FRAMES}:{_ENTER}"
MODES = Feature(
    "PyTorch", "the operations of the loss", _STACK, _PUSH, _POP, _DEFAULT_DEVICE, _ENTER_COMPILED
)
# Each of these asks `has_torch_function` before it takes its fused kernel.
_FUSING = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

_stack, _push, _pop = map(MODES.need, (_STACK, _PUSH, _POP))

Listener = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], object]


def may_fuse(module: nn.Module) -> bool:
    """Tell whether a layer has a fused kernel for eval mode."""
    return isinstance(module, _FUSING)


def would_fuse(module: nn.Module) -> bool:
    """Tell whether a layer may take a fused kernel, which the mode would turn off.

    A call that has begun cannot be patched to avoid that, so it must not be traced.
    """
    return may_fuse(module) and not module.training


def _is_inside_compiled() -> bool:
    """Tell whether a compiled function is running, whose hooks run as written at a graph break."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if (
            "callback" in frame.f_code.co_freevars
            and frame.f_globals.get("__name__") == _FRAMES
            and find(_ENTER_COMPILED)(frame.f_locals["callback"]) is not None
        ):
            return True
        frame = frame.f_back
    return False


class ReportingMode(TorchFunctionMode):
    """Calls ``listener`` with each function, its arguments and its result, while it is on.

    Attributes:
        is_on: Whether it is reporting.
        keeps_fusion: Whether it is off in the attention layers that may take a fused kernel.
        met_compiled: Whether it has turned itself off for good, because compiled code was called.
    """

    def __init__(self, listener: Listener, keeps_fusion: bool = True) -> None:
        super().__init__()
        self.met_compiled = False
        self._listener, self.keeps_fusion = listener, keeps_fusion
        self.is_on = False
        self._thread = get_ident()
        self._patches = ExitStack()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # PyTorch hands over a function by its name, so a patch on it has already run.
        result = without_listeners(func)(*args, **(kwargs or {}))
        if not is_dynamo_compiling() and self.is_on and get_ident() == self._thread:
            self._listener(func, args, kwargs or {}, result)
        return result

    def turn_on(self) -> bool:
        """Start reporting, and tell whether that is possible."""
        if self.is_on or self.met_compiled or get_ident() != self._thread:
            return self.is_on
        self._remove()
        if _is_inside_compiled():
            self.met_compiled = True
            return False
        for layer in _FUSING if self.keeps_fusion else ():
            self._patches.callback(substitute(layer, "forward", self._without_mode(layer.forward)))
        if frames := sys.modules.get(_FRAMES):
            leaving = self._leaving_compiled(getattr(frames, _ENTER))
            self._patches.callback(substitute(frames, _ENTER, leaving))
        self._insert()
        self.is_on = True
        return True

    def turn_off(self) -> None:
        self.is_on = False
        self._patches.close()
        self._remove()

    def _insert(self) -> None:
        # The end of a `with` block removes the topmost mode, whichever that is, so ours goes below
        # the others. Only the mode of `set_default_device` insists on the lowest place.
        count = len(_stack())
        count -= bool(count) and find(_DEFAULT_DEVICE) is not None
        for mode in reversed([*(_pop() for _ in range(count)), self]):
            _push(mode)

    def _remove(self) -> None:
        """Take the mode off this thread's stack, wherever it is."""
        stack = _stack() if MODES.works else ()
        if self not in stack:
            return
        above = [_pop() for _ in stack[stack.index(self) :]][:-1]
        for mode in reversed(above):
            _push(mode)

    def _without_mode(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap an attention layer's ``forward``, to run it without the mode in eval mode."""

        @wraps(forward)
        def patched(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if layer.training or is_dynamo_compiling() or self not in _stack():
                return forward(layer, *args, **kwargs)
            self._remove()
            try:
                result = forward(layer, *args, **kwargs)
                self._listener(forward, (*args, *layer.parameters()), kwargs, result)
                return result
            finally:
                if self.is_on:
                    self._insert()

        return patched

    def _leaving_compiled(self, enter: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def patched(callback: Any) -> Any:
            chosen = enter(callback)
            if chosen is not None and get_ident() == self._thread:
                self.met_compiled = True
                self.turn_off()
            return chosen

        return patched
