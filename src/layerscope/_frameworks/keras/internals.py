"""Every use of what Keras does not export."""

from typing import Any

import keras
from keras.src import backend
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

__all__ = ["in_symbolic_scope"]

# Is given the gradients once they are unscaled, accumulated and clipped, and then the variables.
UPDATE_STEP = "_backend_update_step"
# Under TensorFlow, returns pairs of a gradient that is summed over the replicas and its variable.
ALL_REDUCE = "_all_reduce_sum_gradients"
# A LossScaleOptimizer runs one of these in place of an update.
SKIP_STEP = ("_stateful_handle_non_finite_grads", "_stateless_handle_non_finite_grads")
# The keyword with which `fit` calls `evaluate`.
VALIDATING = "_use_cached_eval_dataset"


def children(layer: Any) -> list[Any]:
    found = layer.layers if isinstance(layer, keras.Sequential) else layer._layers
    return [child for child in found if not isinstance(child, keras.layers.InputLayer)]


def own_weights(layer: Any) -> list[Any]:
    """Return the variables that can be trained, frozen or not."""
    return list(layer._trainable_variables)


def own_buffers(layer: Any) -> list[Any]:
    return list(layer._non_trainable_variables)


def extent(layer: Any) -> tuple[int, int, int]:
    """Return what changes when a layer is built."""
    return len(layer._layers), len(layer._trainable_variables), len(layer._non_trainable_variables)


def stored_value(variable: Any) -> Any:
    """Return the backend's tensor, never autocast. It is None while JAX's `fit` holds it."""
    return variable._value


def scoped_value(variable: Any) -> Any:
    """Return the variable's value in the stateless call in progress, or None."""
    scope = get_stateless_scope()
    return None if scope is None else scope.get_current_value(variable)


def copy_mask(source: Any, target: Any) -> None:
    if (mask := get_keras_mask(source)) is not None:
        set_keras_mask(target, mask)


def functional_uses(layer: Any) -> list[str]:
    """Name the `keras.ops` that a functional model applies to the layer's output."""
    users = [node.operation for node in layer._outbound_nodes]
    return [type(user).__name__ for user in users if not isinstance(user, keras.Layer)]


def nonlinearities() -> list[tuple[Any, str]]:
    """Return the backend's functions, by module and name, that `keras.ops` calls for these."""
    home = getattr(backend, "ops", backend)
    names = "relu", "gelu", "silu", "sigmoid", "tanh"
    return [(home.numpy, "tanh"), *((home.nn, name) for name in names)]


def cross_entropies() -> list[tuple[Any, str]]:
    """Return the backend's functions that take a target, an output and ``from_logits``."""
    home = getattr(backend, "ops", backend)
    kinds = "binary", "categorical", "sparse_categorical"
    return [(home.nn, f"{kind}_crossentropy") for kind in kinds]


def trained_by(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


def micro_batches(optimizer: Any) -> Any:
    """Return the variable that counts calls of `apply`, also those that only accumulate."""
    return optimizer._iterations


def sync_state(model: Any) -> None:
    """Give the variables back the values that JAX's `fit` has taken from them."""
    if sync := getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None):
        sync()


def keep_state(model: Any, state: Any) -> None:
    """Do with the result of JAX's train function what `fit` would have done."""
    parts = "trainable", "non_trainable", "optimizer", "metrics"
    model._jax_state = {f"{part}_variables": s for part, s in zip(parts, state, strict=True)}
    sync_state(model)
