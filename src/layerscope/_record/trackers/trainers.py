"""Intercepts the metrics that trainers log, and tells when a tracker is only being handed those."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from layerscope._frameworks import private_names
from layerscope._frameworks.patches import Patches
from layerscope._record.boundary import ErrorBoundary
from layerscope._record.trackers.calls import on_import

_IsRepeat = Callable[[str, Any], bool]
_CONNECTOR = "trainer.connectors.logger_connector.logger_connector"


class TrainerCalls:
    """The patches on Lightning, Transformers and Keras. Closing ``undo`` removes them.

    ``on_metrics`` is given each set of metrics that a trainer logs. Those of Keras are not among
    them, since its watcher records them.
    """

    def __init__(
        self,
        on_metrics: Callable[[Mapping[str, Any]], object],
        boundary: ErrorBoundary,
        undo: ExitStack,
    ) -> None:
        self._on_metrics, self._guard = on_metrics, partial(boundary.guard, "the trainer's metrics")
        self._patches, self._thread = Patches(), threading.local()
        undo.callback(self._patches.undo)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            on_import(f"{package}.{_CONNECTOR}", self._patch_lightning, boundary, undo)
        on_import("transformers.trainer_callback", self._patch_transformers, boundary, undo)
        for package in ("keras", "tf_keras"):
            on_import(package, self._patch_keras, boundary, undo)

    def is_repeat(self, name: str, value: Any) -> bool:
        """Tell whether a value is one that a trainer is passing on to its trackers just now."""
        is_repeat: _IsRepeat | None = getattr(self._thread, "is_repeat", None)
        return is_repeat is not None and is_repeat(name, value)

    @contextmanager
    def _passing_on(self, is_repeat: _IsRepeat) -> Iterator[None]:
        outer, self._thread.is_repeat = getattr(self._thread, "is_repeat", None), is_repeat
        try:
            yield
        finally:
            self._thread.is_repeat = outer

    def _patch_lightning(self, module: Any) -> None:
        # The loggers see only every 50th step, and the public `logged_metrics` mixes all steps.
        methods = ("on_batch_end", "on_epoch_end", "log_metrics")
        names = (f"{module.__name__}:_LoggerConnector.{method}" for method in methods)
        private_names.Feature("Lightning", "the trainer's metrics", *names).require()
        look = self._guard(lambda connector: dict(connector._logged_metrics))

        @self._guard
        def report(connector: Any, before: dict[str, Any]) -> None:
            if not connector.trainer.sanity_checking:
                now = look(connector).items()
                self._on_metrics({name: x for name, x in now if x is not before.get(name)})

        def collect(original: Any, connector: Any, /, *args: Any, **kwargs: Any) -> Any:
            before = look(connector)
            result = original(connector, *args, **kwargs)
            if before is not None:
                report(connector, before)
            return result

        def pass_on(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._passing_on(lambda name, value: True):
                return original(*args, **kwargs)

        for method, around in zip(methods, (collect, collect, pass_on), strict=True):
            self._patches.wrap(module._LoggerConnector, method, around)

    def _patch_transformers(self, module: Any) -> None:
        report = self._guard(self._on_metrics)

        def on_log(
            original: Any, handler: Any, args: Any, state: Any, control: Any, logs: Any, **rest: Any
        ) -> Any:
            report(logs)
            with self._passing_on(lambda k, x: k.endswith("global_step") or _is_among(logs, k, x)):
                return original(handler, args, state, control, logs, **rest)

        self._patches.wrap(module.CallbackHandler, "on_log", on_log)

    def _patch_keras(self, keras: Any) -> None:
        def pass_on(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._passing_on(partial(_is_among, kwargs.get("logs", args[-1]))):
                return original(*args, **kwargs)

        for method in ("on_epoch_end", "on_test_end"):
            self._patches.wrap(keras.callbacks.CallbackList, method, pass_on)


def _is_among(logs: Any, name: str, value: Any) -> bool:
    """Tell whether a value is one of a trainer's logs, and not what a user's callback has added.

    Integrations change how a name begins, as in ``eval/loss`` for ``eval_loss``.
    """
    if not (isinstance(logs, Mapping) and isinstance(value, int | float)):
        return False
    named = (x for key, x in logs.items() if str(key).rpartition("_")[2] in name)
    # Keras's may be tensors, which it has read by now.
    numbers = (x for x in named if isinstance(x, int | float) or getattr(x, "ndim", None) == 0)
    # As text, so that NaN equals itself.
    return any(str(float(x)) == str(float(value)) for x in numbers)
