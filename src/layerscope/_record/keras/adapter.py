"""The entry point of ``watch`` for Keras models."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from layerscope._errors import UnsupportedError
from layerscope._frameworks.keras import internals, keras_2
from layerscope._frameworks.keras.structure import ModelStructure, optimizers_in
from layerscope._frameworks.layer_filter import LayerFilter
from layerscope._frameworks.private_names import Feature
from layerscope._record.adapters import (
    InactiveWatcher,
    check_features,
    optimizer_list,
    refuse_repeats,
    refuse_skipping,
)
from layerscope._record.keras.backends import current_backend
from layerscope._record.keras.context import KerasContext
from layerscope._record.keras.optimizer_settings import numeric_settings
from layerscope._record.keras.watcher import KerasWatcher
from layerscope._record.options import Options
from layerscope._record.session import Session
from layerscope._record.watcher import Watcher


class KerasAdapter:
    """Checks the Keras models and optimizers given to ``watch``, and starts recording them.

    ``needs`` are further private features without which nothing can be recorded.
    """

    def __init__(
        self, models: Mapping[str, Any], optimizer: Any, options: Options, *needs: Feature
    ) -> None:
        refuse_skipping(
            options,
            "Keras",
            "keras.optimizers.LossScaleOptimizer skips an update whose gradients are not finite",
            "give the optimizer a global_clipnorm, which bounds what one batch can do",
        )
        self._is_keras_2 = any(map(keras_2.is_layer, models.values()))
        if self._is_keras_2:
            require_tensorflow("A model of Keras 2")
            needs = (*needs, keras_2.PARTS)
        self._models, self._backend = models, current_backend()
        self._given = _as_optimizers(optimizer)
        self.roots: Sequence[object] = list(models.values())
        self._needs = [internals.PARTS, *self._backend.needs(), *needs]
        self._optimizers = self._given
        if all(feature.works for feature in self._needs):
            structure = ModelStructure(models)
            self._optimizers = self._given or optimizers_in(structure)
            entries = structure.layers.values()
            # Check patterns only on built models, since building may add the layers they name.
            if all(entry.layer.built for entry in entries if entry.is_root):
                LayerFilter(options).check([entry.candidate() for entry in entries])

    def describe(self) -> dict[str, Any]:
        """Return the framework, backend, models and optimizers, for the run's metadata."""
        package = sys.modules[keras_2.PACKAGE] if self._is_keras_2 else keras
        return {
            "framework": "keras",
            "framework_version": str(package.__version__),
            "backend": keras.backend.backend(),
            "models": {name: type(model).__name__ for name, model in self._models.items()},
            "grad": "after_clipping",
            "optimizers": list(map(_describe, self._optimizers)),
        }

    def watch(self, session: Session) -> Watcher:
        """Start recording and return the watcher, which is inactive if private API is missing."""
        if not check_features(session, *self._needs):
            return InactiveWatcher(self._backend.to_array)
        return KerasWatcher(session, self._models, self._given, self._backend, self._attach)

    def _attach(self, context: KerasContext) -> None:
        """Install what is needed beyond the probes on layers, optimizers and ``fit``."""
        self._backend.attach(context)


def require_tensorflow(model: str) -> None:
    """Raise unless Keras 3, whose operations the probes use, runs on TensorFlow."""
    if (backend := keras.backend.backend()) != "tensorflow":
        raise UnsupportedError(
            f"{model} is watched with the help of Keras, whose backend is {backend!r}. "
            "Set KERAS_BACKEND=tensorflow."
        )


def _as_optimizers(given: Any) -> list[Any]:
    """Return the ``optimizer`` argument as a list, or raise if it holds anything else."""
    optimizers = optimizer_list(given)
    for item in optimizers:
        if not internals.is_keras(item, "optimizers.Optimizer"):
            raise UnsupportedError(
                "The optimizer of a Keras model must be a keras.optimizers.Optimizer or a list of "
                f"them, not {type(item).__module__}.{type(item).__name__}. "
                "Options, such as path, are given by keyword."
            )
    refuse_repeats(optimizers)
    return optimizers


def _describe(optimizer: Any) -> dict[str, Any]:
    """Return an optimizer's class name and numeric settings, for the run's metadata."""
    worker = getattr(optimizer, "inner_optimizer", optimizer)
    return {"type": type(worker).__name__, "groups": [numeric_settings(worker)]}
