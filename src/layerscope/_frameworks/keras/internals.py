"""Every use of Keras's private API.

Each `Feature` here lists the private names that one part of recording needs, so a version of Keras
that lacks one loses only that part. For an object of Keras 2, the functions turn to `keras_2`.
"""

import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from operator import attrgetter
from traceback import walk_stack
from types import SimpleNamespace
from typing import Any

import keras

from layerscope._frameworks.keras import keras_2
from layerscope._frameworks.private_names import Feature, find

_VERSION = tuple(map(int, keras.__version__.split(".")[:2]))
# How the names of Keras's own modules begin.
OWN_MODULES = "keras.", f"{keras_2.PACKAGE}."
_COMMON = "keras.src.backend.common"
_STATELESS_SCOPE = f"{_COMMON}.stateless_scope:get_stateless_scope"
_SYMBOLIC_SCOPE = f"{_COMMON}.symbolic_scope:in_symbolic_scope"
_WALK = "keras.src.saving.saving_lib:_walk_saveable"
_SAVEABLE = "keras.src.saving.keras_saveable:KerasSaveable"
_GET_MASK, _SET_MASK = (f"{_COMMON}.masking:{verb}_keras_mask" for verb in ("get", "set"))
# The prefix of the backend's own functions, which newer versions keep under `ops`.
_OPERATIONS = "keras.src.backend:" + ("ops." if find("keras.src.backend:ops.nn") else "")
_NONLINEARITIES = "numpy.tanh", "nn.relu", "nn.gelu", "nn.silu", "nn.sigmoid", "nn.tanh"
_CROSS_ENTROPIES = tuple(
    f"nn.{kind}_crossentropy" for kind in ("binary", "categorical", "sparse_categorical")
)
_ATTENTION = ("nn.softmax", "numpy.matmul", "numpy.einsum") + (
    ("nn.dot_product_attention",) if hasattr(keras.ops, "dot_product_attention") else ()
)
_MICRO_BATCHES = "_iterations" if _VERSION >= (3, 5) else "iterations"

# In older versions, `keras.Variable` is a subclass of the one that layers use.
Variable = find("keras.src.backend:Variable", keras.Variable)
# The optimizer method that gets the unscaled, accumulated and clipped gradients, and the variables.
UPDATE_STEP = "_backend_update_step"
# On TensorFlow, the method that returns (gradient summed over the replicas, variable) pairs.
ALL_REDUCE = "_all_reduce_sum_gradients"
# Whichever of those two methods sees the final gradients on this backend.
APPLY_STEP = ALL_REDUCE if keras.backend.backend() == "tensorflow" else UPDATE_STEP
# The optimizer method that gets the unscaled and accumulated gradients, and returns them clipped.
CLIP = "_clip_gradients"
# A LossScaleOptimizer calls one of these methods when it skips an update.
SKIP_STEP = ("_stateful_handle_non_finite_grads", "_stateless_handle_non_finite_grads")
# The keyword that `evaluate` gets only when `fit` calls it for validation.
VALIDATING = "_use_cached_eval_dataset"


@cache
def _sample_objects() -> SimpleNamespace:
    """Return a layer, a variable, an optimizer and a loss on which to look for private attributes.

    They have explicit names, so that Keras numbers the user's own objects as it would without them.
    """
    adam = keras.optimizers.Adam(name="layerscope")
    adam.build([])
    return SimpleNamespace(
        Adam=adam,
        Layer=keras.layers.Layer(name="layerscope"),
        Variable=keras.Variable(0.0, name="layerscope"),
        Optimizer=keras.optimizers.SGD(name="layerscope"),
        Loss=keras.losses.MeanSquaredError(name="layerscope"),
    )


def _names_in(method: str) -> SimpleNamespace:
    """Return an object with an attribute for each name and string in a ``keras.Model`` method.

    This checks for a private keyword or attribute that exists only while the method runs.
    """
    code = inspect.unwrap(getattr(keras.Model, method)).__code__
    names = [*code.co_names, *(name for name in code.co_consts if isinstance(name, str))]
    return SimpleNamespace(**dict.fromkeys(names))


def _feature(what: str, *names: str) -> Feature:
    return Feature("Keras", what, *names, sample=_sample_objects)


PARTS = _feature(
    "the model's layers and weights",
    _STATELESS_SCOPE,
    "Layer._layers",
    "Layer._trainable_variables",
    "Layer._non_trainable_variables",
    "Variable._value",
)
CALLS = _feature("inputs and activations", *[_SYMBOLIC_SCOPE] * (_VERSION >= (3, 5)))
MASKS = _feature(
    "the gradients of inputs and activations", *[_GET_MASK, _SET_MASK] * (_VERSION >= (3, 6))
)
FUNCTIONS = _feature(
    "the functions between layers",
    "Layer._outbound_nodes",
    *(_OPERATIONS + name for name in (*_NONLINEARITIES, *_CROSS_ENTROPIES)),
)
OPTIMIZERS = _feature(
    "gradients and updates",
    *(f"Optimizer.{name}" for name in ("_trainable_variables", _MICRO_BATCHES, APPLY_STEP)),
)
ATTENTION = _feature("the signals of attention", *(_OPERATIONS + name for name in _ATTENTION))
OPTIMIZER_SIGNALS = _feature(
    "Adam's RMS and the norm before clipping",
    *(f"Adam.{name}" for name in ("_velocities", "_get_variable_index", CLIP, UPDATE_STEP)),
)
LOSS_SCALING = _feature(
    "the gradients and updates of a LossScaleOptimizer",
    *(f"keras.optimizers:LossScaleOptimizer.{name}" for name in SKIP_STEP),
)
WIRING = _feature(
    "the loss, the data and the loop", "Loss.fn", "Loss._fn_kwargs", "Optimizer._learning_rate"
)
VALIDATION = Feature(
    "Keras", "the validation's logs", VALIDATING, sample=lambda: _names_in("evaluate")
)
JAX_STATE = Feature(
    "Keras", "the stop at a NaN in `fit`", "_jax_state", sample=lambda: _names_in("fit")
)

SAVING = _feature("the places of a model's variables in its file", _WALK, _SAVEABLE)

_get_stateless_scope = PARTS.need(_STATELESS_SCOPE)
_get_mask, _set_mask = MASKS.need(_GET_MASK), MASKS.need(_SET_MASK)
_walk_saveable, _Saveable = SAVING.need(_WALK), find(_SAVEABLE, ())
_in_symbolic_scope = find(_SYMBOLIC_SCOPE, bool)


def classes(name: str) -> tuple[Any, ...]:
    """Return a public class of Keras 3, such as "layers.RNN", and its counterparts in Keras 2."""
    return attrgetter(name)(keras), *keras_2.classes(name)


def is_keras(value: Any, *names: str) -> bool:
    """Tell whether a value is an instance of one of these public classes, in Keras 3 or 2."""
    return any(isinstance(value, classes(name)) for name in names)


def in_symbolic_scope() -> bool:
    """Return whether Keras is calling layers only to infer their output shapes."""
    if keras_2.infers_shapes():
        return True
    if _VERSION >= (3, 5):
        return bool(_in_symbolic_scope())
    return _get_stateless_scope() is not None and any(
        frame.f_code.co_name == "compute_output_spec" for frame, _ in walk_stack(sys._getframe())
    )


def children(layer: Any) -> list[Any]:
    """Return the layers directly inside a layer, apart from input layers."""
    if keras_2.is_layer(layer):
        found = keras_2.children(layer)
    else:
        found = layer.layers if isinstance(layer, keras.Sequential) else layer._layers
    inputs = classes("layers.InputLayer")
    return [child for child in found if not isinstance(child, inputs)]


def own_weights(layer: Any) -> list[Any]:
    """Return the layer's own weights, including frozen ones but not those of its children."""
    if keras_2.is_layer(layer):
        return keras_2.own_variables(layer, trainable=True)
    return list(layer._trainable_variables)


def own_buffers(layer: Any) -> list[Any]:
    """Return the layer's own non-trainable variables, such as moving averages."""
    if keras_2.is_layer(layer):
        return keras_2.own_variables(layer, trainable=False)
    return list(layer._non_trainable_variables)


def variable_name(variable: Any) -> str:
    """Return a variable's name within its layer, such as "kernel"."""
    return keras_2.variable_name(variable) if keras_2.is_variable(variable) else variable.name


def is_saveable(value: Any) -> bool:
    """Return whether Keras gives a value a group in a file, as it does a layer or an optimizer."""
    return SAVING.works and isinstance(value, _Saveable)


def saved_attributes(saveable: Any) -> list[tuple[str, Any]]:
    """Return the attributes, with their names, in which Keras looks for more to save."""
    return list(_walk_saveable(saveable))


def part_counts(layer: Any) -> tuple[int, int, int]:
    """Return the numbers of a layer's children, weights and buffers, which building it changes."""
    if keras_2.is_layer(layer):
        return keras_2.part_counts(layer)
    return len(layer._layers), len(layer._trainable_variables), len(layer._non_trainable_variables)


def stored_value(variable: Any) -> Any:
    """Return the backend's tensor behind a variable, without autocasting.

    It is None during ``fit`` on JAX, which takes the values out of the variables (see
    ``keras/src/backend/jax/trainer.py``).
    """
    return keras_2.uncast(variable) if keras_2.is_variable(variable) else variable._value


def scoped_value(variable: Any) -> Any:
    """Return the variable's value in the current ``StatelessScope``, or None."""
    scope = _get_stateless_scope()
    return None if scope is None else scope.get_current_value(variable)


def copy_mask(source: Any, target: Any) -> None:
    """Give ``target`` the Keras mask that is attached to ``source``, if there is one."""
    if _VERSION >= (3, 6):
        if (mask := _get_mask(source)) is not None:
            _set_mask(target, mask)
    elif (mask := getattr(source, "_keras_mask", None)) is not None:
        with suppress(AttributeError):  # As Keras does, for tensors that take no attributes.
            target._keras_mask = mask


def has_mask(tensor: Any) -> bool:
    """Return whether a Keras mask is attached to a tensor."""
    is_kept_aside = _VERSION >= (3, 6) and MASKS.works
    return (
        _get_mask(tensor) if is_kept_aside else getattr(tensor, "_keras_mask", None)
    ) is not None


def loss_function(loss: Any) -> tuple[Any, dict[str, Any]]:
    """Return the function that computes a loss object's values, and its settings."""
    if type(loss).call.__module__.startswith(OWN_MODULES) and hasattr(loss, "fn"):
        return loss.fn, loss._fn_kwargs
    return type(loss).call, {}


def rate_of(optimizer: Any) -> Any:
    """Return an optimizer's learning rate as it was given, which may be a schedule."""
    if keras_2.is_legacy(optimizer):
        return keras_2.settings_of(optimizer).get("learning_rate")
    return optimizer._learning_rate


def functional_uses(layer: Any) -> list[str]:
    """Return the names of the ``keras.ops`` that a functional model applies to the layer's
    output.
    """
    has_operations = FUNCTIONS.works and not keras_2.is_layer(layer)
    users = [node.operation for node in layer._outbound_nodes] if has_operations else []
    return [type(user).__name__ for user in users if not isinstance(user, keras.Layer)]


def nonlinearities() -> list[tuple[Any, str]]:
    """Return the module and name of each backend function behind a common activation function."""
    return list(map(_operation, _NONLINEARITIES))


def cross_entropies() -> list[tuple[Any, str]]:
    """Return the module and name of each of the backend's cross-entropy functions.

    Each takes a target, an output and ``from_logits``.
    """
    return [*map(_operation, _CROSS_ENTROPIES), *_in_keras_2(_CROSS_ENTROPIES)]


def attention_operations() -> list[tuple[Any, str]]:
    """Return the module and name of each backend function that attention is made of."""
    return [*map(_operation, _ATTENTION), *_in_keras_2(["nn.softmax"])]


def _in_keras_2(paths: Iterable[str]) -> list[tuple[Any, str]]:
    module, names = keras_2.backend(), [path.partition(".")[2] for path in paths]
    return [(module, name) for name in names if hasattr(module, name)]


def _operation(path: str) -> tuple[Any, str]:
    module, name = path.split(".")
    return find(_OPERATIONS + module), name


def trained_by(optimizer: Any) -> list[Any]:
    """Return the variables that an optimizer was built for.

    In older versions of Keras, only the inner optimizer of a LossScaleOptimizer has the list.
    """
    worker = getattr(optimizer, "inner_optimizer", optimizer)
    return list(optimizer._trainable_variables or worker._trainable_variables)


def second_moment(adam: Any, variable: Any) -> Any:
    """Return the variable in which Adam, Nadam or Lamb averages a weight's squared gradients."""
    if keras_2.is_optimizer(adam):
        return dict(keras_2.state_of(adam, variable))["velocity"]
    return adam._velocities[adam._get_variable_index(variable)]


def updates_with_this(optimizer: Any) -> Any:
    """Return the count of updates, with the one whose step has just changed the weights."""
    # Keras 2 counts within that step, and Keras 3 after it.
    done = keras.ops.convert_to_tensor(optimizer.iterations)
    return done + (0 if keras_2.is_optimizer(optimizer) else 1)


def micro_batches(optimizer: Any) -> Any:
    """Return the variable that counts calls of ``apply``, including those that only accumulate."""
    return getattr(optimizer, _MICRO_BATCHES)


def sync_state(model: Any) -> None:
    """Write the state that ``fit`` holds on JAX back into the model's variables."""
    if sync := getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None):
        sync()


def keep_state(model: Any, state: Any) -> None:
    """Store the state that JAX's train function returned in the model, as ``fit`` would have."""
    parts = "trainable", "non_trainable", "optimizer", "metrics"
    model._jax_state = {f"{part}_variables": s for part, s in zip(parts, state, strict=True)}
    sync_state(model)


def quantised_weight(layer: Any) -> Any:
    """Return Keras's view of a layer's codes and scales, or None if this version has none."""
    method = find("keras.layers:Layer._quantized_weight")
    return None if method is None else layer._quantized_weight()
