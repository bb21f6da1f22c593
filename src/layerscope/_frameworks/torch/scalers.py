"""Finds loss scalers by wrapping ``GradScaler``'s methods while a recorder is open."""

from collections.abc import Callable
from typing import Any

from torch.amp.grad_scaler import GradScaler

from layerscope._frameworks.patches import Patches, Undo

_OnStep = Callable[[GradScaler, Any], None]


def listen(scaled: Callable[[GradScaler], None], before_step: _OnStep, after_step: _OnStep) -> Undo:
    """Each is called with an enabled scaler; the last two also with the optimizer."""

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
    return patches.undo
