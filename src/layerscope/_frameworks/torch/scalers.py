"""Finds loss scalers by wrapping ``GradScaler``'s methods while any recorder is open."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.amp.grad_scaler import GradScaler


class Listener(NamedTuple):
    """Each is called with the scaler; the last two also with the optimizer."""

    scaled: Callable[[GradScaler], None]
    before_step: Callable[[GradScaler, Any], None]
    after_step: Callable[[GradScaler, Any], None]


_listeners: list[Listener] = []
# By method name: the original, and our wrapper of it.
_patches: dict[str, tuple[Any, Any]] = {}


def listen(listener: Listener) -> None:
    _listeners.append(listener)
    for name, wrap in (("scale", _wrap_scale), ("step", _wrap_step)):
        if name not in _patches:
            original = getattr(GradScaler, name)
            _patches[name] = original, functools.wraps(original)(wrap(original))
            setattr(GradScaler, name, _patches[name][1])


def stop_listening(listener: Listener) -> None:
    _listeners.remove(listener)
    for name, (original, wrapper) in list(_patches.items()):
        # A wrapper that someone else has wrapped in turn must stay; it then does nothing.
        if not _listeners and getattr(GradScaler, name) is wrapper:
            setattr(GradScaler, name, original)
            del _patches[name]


def _wrap_scale(original: Callable[..., Any]) -> Callable[..., Any]:
    def scale(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            for listener in _listeners:
                listener.scaled(scaler)
        return result

    return scale


def _wrap_step(original: Callable[..., Any]) -> Callable[..., Any]:
    def step(scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        listeners = list(_listeners) if scaler.is_enabled() else []
        for listener in listeners:
            listener.before_step(scaler, optimizer)
        result = original(scaler, optimizer, *args, **kwargs)
        for listener in listeners:
            listener.after_step(scaler, optimizer)
        return result

    return step
