"""The entry point of ``watch`` for JAX parameters and Flax models."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from layerscope._errors import UnsupportedError, UsageError
from layerscope._frameworks.identify import is_a
from layerscope._frameworks.jax.trees import Leaf, ParameterLayout, leaves_of, nnx_modules
from layerscope._frameworks.layer_filter import LayerFilter
from layerscope._record.adapters import (
    InactiveWatcher,
    check_features,
    optimizer_list,
    refuse_repeats,
    refuse_skipping,
)
from layerscope._record.jax import features
from layerscope._record.jax.optax_closures import adam_settings, transformation_of
from layerscope._record.jax.receiver import JaxReceiver
from layerscope._record.jax.registry import LayerRegistry, candidate
from layerscope._record.metrics import numeric_array
from layerscope._record.options import Options
from layerscope._record.session import Session
from layerscope._record.watcher import Watcher


class JaxAdapter:
    """Checks the parameters and optimizers given to ``watch``, and starts recording them.

    The model may be a pytree of arrays, a Flax ``TrainState``, or one or more NNX modules.
    """

    def __init__(self, model: Any, optimizer: Any, options: Options) -> None:
        refuse_skipping(
            options,
            "JAX",
            "wrap the optimizer in optax.apply_if_finite",
            "use optax.MultiSteps(optimizer, 1, should_skip_update_fn=...) with "
            "optax.skip_large_updates, or optax.clip_by_global_norm",
        )
        if is_a(model, "flax.training.train_state", "TrainState"):
            model, optimizer = model.params, model.tx if optimizer is None else optimizer
        self._given, self._optimizers = optimizer, _as_optimizers(optimizer)
        leaves = leaves_of(model)
        if not leaves:
            raise UsageError("These JAX parameters hold no array of numbers.")
        self._layout, self._type = ParameterLayout(leaves), type(model).__name__
        # Weak references, so that the initial weights do not stay in memory beside trained ones.
        self._first = [leaf._replace(value=weakref.ref(leaf.value)) for leaf in leaves]
        members = model.items() if isinstance(model, Mapping) else [(None, model)]
        models = {key: member for key, member in members if is_a(member, "flax.nnx", "Module")}
        self._stateful, self._models = model if models else None, list(models.values())
        # An nnx.Optimizer is changed in place, so `rec.optimizer` is the one that was given.
        self._is_wrapped = not all(is_a(one, "flax.nnx", "Optimizer") for one in self._optimizers)
        self._modules = {
            "/".join(path if key is None else (str(key), *path)): type(module)
            for key, member in models.items()
            for path, module in nnx_modules(member)
        }
        # These identify the model. A weak reference can do so, because Python returns the same
        # one for an array for as long as it exists.
        self.roots: Sequence[object] = list(models.values()) or [self._first[0].value]
        if models and not (options.include or options.exclude):
            # Only `include_types` can be checked now, since `tap` may add layer names later.
            LayerFilter(options).check([candidate(*pair) for pair in self._modules.items()])

    def describe(self) -> dict[str, Any]:
        """Return the framework, model and optimizers, for the run's metadata."""
        return {
            "framework": "jax",
            "framework_version": jax.__version__,
            "models": {"": self._type},
            "grad": "before_clipping",
            "optimizers": list(map(_describe, self._optimizers)),
        }

    def watch(self, session: Session) -> Watcher:
        """Start recording and return the watcher, which is inactive if private API is missing.

        The wrapped optimizers become ``rec.optimizer``, in the same form in which they were given.
        """
        features.rehearse()
        if not check_features(session, features.PROGRAMS):
            return InactiveWatcher(numeric_array, self._given if self._is_wrapped else None)
        from layerscope._record.jax.watcher import JaxWatcher

        registry = LayerRegistry(self._layout, JaxReceiver(session))
        for layer, kind in self._modules.items():
            registry.add(layer, kind)
        watcher = JaxWatcher(session, registry, self._models, self._optimizers, self._current)
        if not self._is_wrapped:
            return watcher
        watcher.wrapped_optimizer = watcher.optimizers
        if _is_optimizer(self._given):
            [watcher.wrapped_optimizer] = watcher.optimizers
        elif isinstance(self._given, Mapping):
            watcher.wrapped_optimizer = dict(zip(self._given, watcher.optimizers, strict=True))
        return watcher

    def _current(self, has_stepped: bool) -> list[Leaf]:
        """Return the model's current weights, or an empty list if they cannot be reached from here.

        After a step, that is possible only for an NNX model that is updated in place.
        """
        first = [leaf._replace(value=leaf.value()) for leaf in self._first]
        if self._stateful is None:
            leaves = [] if has_stepped else first
        else:
            leaves = leaves_of(self._stateful)
            # A loop over `nnx.split`'s state leaves the model itself as it was.
            if has_stepped and all(a.value is b.value for a, b in zip(leaves, first, strict=False)):
                return []
        return leaves if all(_has_values(leaf.value) for leaf in leaves) else []


def _describe(optimizer: Any) -> dict[str, Any]:
    """Return an optimizer's class name and its Adam's settings, for the run's metadata."""
    return {"type": type(optimizer).__name__, "groups": adam_settings(transformation_of(optimizer))}


def _has_values(value: Any) -> bool:
    """Return whether an array still has its values, which a donated one does not."""
    if isinstance(value, jax.Array):
        return not value.is_deleted()
    return not isinstance(value, jax.ShapeDtypeStruct | None)


def _is_optimizer(value: Any) -> bool:
    is_optax = all(callable(getattr(value, name, None)) for name in ("init", "update"))
    return is_optax or is_a(value, "flax.nnx", "Optimizer")


def _as_optimizers(given: Any) -> list[Any]:
    """Return the ``optimizer`` argument as a list, or raise unless it holds only optimizers."""
    optimizers = optimizer_list(given)
    if not optimizers:
        raise UsageError(
            "JAX needs an optimizer: watch(params, optax_optimizer), then train with "
            "rec.optimizer. For an update of your own, pass it through optax.identity()."
        )
    for item in optimizers:
        if not _is_optimizer(item):
            raise UnsupportedError(
                "The optimizer must be optax's, an nnx.Optimizer or a list of them, not "
                f"{type(item).__name__}. Options, such as path, are given by keyword."
            )
    # An optax optimizer holds no state, so the same one may be listed for several models.
    refuse_repeats([item for item in optimizers if is_a(item, "flax.nnx", "Optimizer")])
    return optimizers
