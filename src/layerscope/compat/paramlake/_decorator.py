"""The ``@paramlake`` decorator. It does not load Keras, but waits until the user's code does."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from layerscope import LayerscopeWarning
from layerscope.compat._bridge import errors, layouts, manifest, when_imported
from layerscope.compat.paramlake._config import ParamLakeConfig, parse_config

if TYPE_CHECKING:
    from layerscope.compat.paramlake._recording import FitInterceptor

_NOTHING_FIT = (
    "@paramlake saw no call of a Keras model's fit, so it recorded no training. For a loop of "
    "your own, use layerscope.watch."
)


def paramlake(
    func: Callable[..., Any] | None = None,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Decorate a function so that each Keras model that it fits is recorded, epoch by epoch.

    Each model gets a run of its own in the folder ``output_path``.

    Args:
        func: The function, when the decorator is used without arguments.
        config: A dict or a YAML file of ParamLake's options. A file is read again at each call.
        **options: ParamLake's options, which override those in ``config``. The main ones are
            ``output_path``, ``run_id``, ``capture_frequency``, ``capture_gradients``,
            ``capture_activations``, ``include_layers``, ``exclude_layers`` and ``storage_backend``.

    Returns:
        The decorated function, or the decorator if ``func`` is not given.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> from layerscope.compat.paramlake import paramlake
        >>> @paramlake(output_path="store", run_id="first")
        ... def train():
        ...     model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, name="dense")])
        ...     model.compile("sgd", "mse")
        ...     model.fit(np.ones((4, 3)), np.ones((4, 1)), epochs=2, verbose=0)
        >>> train()
        >>> layerscope.open_run("store/first").meta["status"]
        'finished'
    """
    # Check the options now. A missing file is no error yet, since each call reads it again.
    is_missing = isinstance(config, str | os.PathLike) and not os.path.exists(config)
    parse_config(None if is_missing else config, options)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function):
            raise errors.UnsupportedError(
                f"paramlake decorates a function, not {type(function).__name__}. Options are "
                "given by keyword, as in @paramlake(config='config.yaml')."
            )

        @functools.wraps(function)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            work = functools.partial(function, *args, **kwargs)
            return _run_recorded(work, parse_config(config, options))

        return recorded

    return decorate if func is None else decorate(func)


def _run_recorded(work: Callable[[], Any], config: ParamLakeConfig) -> Any:
    """Call the user's function, and record every ``fit`` that happens inside it."""
    store = config.open_store()
    if store.is_file() or manifest.MANIFEST in layouts.entries_of(store, ""):
        raise errors.RunExistsError(
            f"{store.path} is a file or a single run. Give output_path a folder to hold runs."
        )
    interceptors: list[FitInterceptor] = []
    with ExitStack() as undo:

        def intercept(package: str) -> None:
            # Keras 2 is recorded with the help of Keras 3, whose import may call this again.
            importlib.import_module("keras")
            from layerscope.compat.paramlake._recording import FitInterceptor

            if not interceptors:
                interceptors.append(undo.enter_context(FitInterceptor(config, store)))
            interceptors[0].intercept(importlib.import_module(package).Model)

        for package in ("keras", "tf_keras"):
            undo.callback(when_imported(package, functools.partial(intercept, package)))
        result = work()
        if not any(interceptor.have_begun for interceptor in interceptors):
            warnings.warn(_NOTHING_FIT, LayerscopeWarning, stacklevel=3)
            for interceptor in interceptors:
                interceptor.keep_weights(result)
    return result
