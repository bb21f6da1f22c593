"""Finds the Keras models that a program trains, for ``track``, and starts a run for each."""

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

from layerscope._frameworks.patches import call_before
from layerscope._record import lifetime
from layerscope._record.session import Session
from layerscope._record.tracking import Tracking

_OWN_CALLBACK = "layerscope.callbacks._keras"


def discover(tracking: Tracking, undo: ExitStack, package: str) -> None:
    """Patch a package's ``Model.fit`` and ``Model.train_on_batch``, until ``undo`` is closed."""
    # By the model's identity, which lasts since an open run holds its model.
    sessions: dict[int, Session] = {}

    def on_batch(model: Any, /, *_: Any, **__: Any) -> None:
        # Not earlier, since it imports Keras 3, for which this module is needed too.
        from layerscope._record.keras.adapter import KerasAdapter

        session = sessions.get(id(model))
        if not ((session and session.is_open) or tracking.is_taken([model])):
            sessions[id(model)] = tracking.begin(partial(KerasAdapter, {"": model}, None))

    def on_fit(model: Any, /, *args: Any, **kwargs: Any) -> None:
        # A search that fits many models in turn must not keep them all in memory.
        for other in [other for other in sessions if other != id(model)]:
            lifetime.close(sessions.pop(other))
        if not _has_own_callback(kwargs.get("callbacks", args[5] if len(args) > 5 else None)):
            on_batch(model)

    model_class = sys.modules[package].Model
    undo.callback(call_before(model_class, "fit", tracking.guard(on_fit)))
    undo.callback(call_before(model_class, "train_on_batch", tracking.guard(on_batch)))


def _has_own_callback(callbacks: Any) -> bool:
    """Tell whether the ``callbacks`` argument of ``fit`` holds a `KerasCallback`."""
    callbacks = getattr(callbacks, "callbacks", callbacks)
    return any(
        base.__module__ == _OWN_CALLBACK
        for callback in (callbacks if isinstance(callbacks, list | tuple) else [callbacks])
        for base in type(callback).__mro__
    )
