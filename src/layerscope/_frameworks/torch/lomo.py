"""Finds the optimizers that run the backward pass themselves, as LOMO and AdaLomo do.

They scale the loss, and clip and apply each gradient in a hook: see lomo_optim/lomo.py.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from layerscope._frameworks.torch import internals


def fused_optimizer(parameters: Iterable[Tensor | None]) -> Optimizer | None:
    """Return the optimizer with a ``fused_backward`` that has hooked these parameters, if any."""
    hooks = (hook for x in parameters if x is not None for hook in internals.gradient_hooks(x))
    for held in (held for hook in hooks for held in _held_by(hook)):
        if issubclass(type(held), Optimizer) and hasattr(type(held), "fused_backward"):
            found: Optimizer = held
            return found
    return None


def loss_scale_of(optimizer: Optimizer) -> float | None:
    """Return AdaLomo's fixed loss scale, or that of the scaler which LOMO has in float16."""
    scale = getattr(scaler_of(optimizer) or optimizer, "loss_scale", None)
    return scale if isinstance(scale, int | float) and scale > 0 else None


def scaler_of(optimizer: Optimizer) -> Any:
    """Return the optimizer's own loss scaler, or None."""
    return vars(optimizer).get("loss_scaler")


def has_overflowed(scaler: Any, parameters: Iterable[Tensor]) -> bool:
    """Tell whether a scaler drops the backward pass that has just ended."""
    if getattr(scaler, "has_overflow_serial", False):
        return True
    # It looks at the last gradient only after the pass.
    with internals.unseen_by_modes():
        return not all(x.grad is None or x.grad.isfinite().all() for x in parameters)


def _held_by(hook: Any) -> Iterator[Any]:
    """Yield the object that a hook is a method of, and the variables of its closure."""
    yield getattr(hook, "__self__", None)
    for cell in getattr(hook, "__closure__", None) or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
