"""The runner's uses of private names in TensorFlow and Keras.

Each `Feature` lists the names that it needs. If a release drops one, only that feature is turned
off.
"""

import threading
import warnings
from collections import UserList
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from layerscope._errors import LayerscopeWarning
from layerscope._frameworks.keras.internals import ALL_REDUCE
from layerscope._frameworks.private_names import Feature, find
from layerscope._frameworks.tensorflow.internals import OPERATIONS
from layerscope._record.keras.optimizers import nested_optimizers

_RANDOM_OPS = "tensorflow.python.ops.stateful_random_ops"
_GLOBAL_STATE = "keras.src.backend.common.global_state"

_SETTINGS = Feature(
    "TensorFlow",
    "putting TensorFlow's seed and determinism back",
    "tensorflow.python.eager.context:global_seed",
    "tensorflow.python.framework.config:is_op_determinism_enabled",
    "tensorflow.python.framework.config:disable_op_determinism",
)
_KERAS_GLOBALS = Feature(
    "Keras",
    "numbering layers from the start, and resuming Keras's global seed exactly",
    f"{_GLOBAL_STATE}:get_global_attribute",
    f"{_GLOBAL_STATE}:set_global_attribute",
)
_LAYER_SEEDS = Feature(
    "Keras",
    "resuming the layers' seeds exactly",
    "_seed_generators",
    sample=lambda: keras.Layer(name="layerscope"),
)
_GENERATOR = Feature(
    "TensorFlow", "resuming its global generator exactly", f"{_RANDOM_OPS}:global_generator"
)
_OP_CALLBACKS = Feature("TensorFlow", "resuming its random operations exactly", *OPERATIONS.names)
_AUTOGRAPH = Feature(
    "TensorFlow",
    "AutoGraph in the model's methods",
    "tensorflow.python.autograph.core.ag_ctx:ControlStatusCtx",
    "tensorflow.python.autograph.core.ag_ctx:Status.ENABLED",
    "tensorflow.python.autograph.impl.api:convert",
)
_REPEATS = Feature(
    "TensorFlow",
    "the check for `repeat` in a dataset",
    "tensorflow.python.data.ops.repeat_op:_RepeatDataset",
    "tensorflow:data.Dataset._inputs",
)
_REPLICAS = Feature(
    "Keras", "training on several replicas", f"keras.optimizers:Optimizer.{ALL_REDUCE}"
)
_ADDED_LOSSES = Feature(
    "Keras",
    "training on several replicas",
    "_losses",
    sample=lambda: keras.Layer(name="layerscope"),
)
_SUMMARY_STATE = "tensorflow.python.ops.summary_ops_v2:_summary_state"
_SUMMARIES = Feature(
    "TensorFlow",
    "`tf.summary.record_if` for the run's scalars",
    f"{_SUMMARY_STATE}.is_recording",
    f"{_SUMMARY_STATE}.writer",
)


def warn_of_missing_names() -> None:
    """Warn of each optional feature that the installed versions do not support."""
    optional = (
        _SETTINGS,
        _KERAS_GLOBALS,
        _LAYER_SEEDS,
        _GENERATOR,
        _OP_CALLBACKS,
        _AUTOGRAPH,
        _REPEATS,
        _SUMMARIES,
    )
    for feature in optional:
        if not feature.works:
            message = f"The runner goes on without {feature.what}, since {feature.reason}."
            warnings.warn(message, LayerscopeWarning, stacklevel=2)


@contextmanager
def restoring_seed_and_determinism() -> Iterator[None]:
    """Restore TensorFlow's global seed and determinism setting when the context ends."""
    with ExitStack() as undo:
        if _SETTINGS.works:
            seed, is_deterministic, stop_determinism = map(find, _SETTINGS.names)
            undo.callback(tf.random.set_seed, seed())
            if not is_deterministic():
                undo.callback(stop_determinism)
        yield


@contextmanager
def keras_globals(**values: Any) -> Iterator[None]:
    """Set attributes of Keras's thread-local global state inside the context."""
    global_state, values = find(_GLOBAL_STATE), values if _KERAS_GLOBALS.works else {}
    before = {name: global_state.get_global_attribute(name) for name in values}
    for name, value in values.items():
        global_state.set_global_attribute(name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            global_state.set_global_attribute(name, value)


@contextmanager
def global_generator(generator: Any) -> Iterator[None]:
    """Replace TensorFlow's global random generator inside the context."""
    if not _GENERATOR.works:
        yield
        return
    stateful_random_ops = find(_RANDOM_OPS)
    before, stateful_random_ops.global_generator = stateful_random_ops.global_generator, generator
    try:
        yield
    finally:
        stateful_random_ops.global_generator = before


@contextmanager
def replacing_operations(replace: Callable[[Any], Any]) -> Iterator[None]:
    """Pass each traced operation to ``replace``, which returns new outputs for it or None.

    This uses ``add_op_callback`` in tensorflow/python/framework/op_callbacks.py.
    """

    def callback(*arguments: Any, graph: Any = None, **_: Any) -> Any:
        if graph is None:
            return None
        outputs = arguments[3]
        found = replace(outputs[0].op) if outputs else None
        return outputs if found is None else found

    with ExitStack() as undo:
        if _OP_CALLBACKS.works:
            add, remove = map(find, _OP_CALLBACKS.names)
            add(callback)
            undo.callback(remove, callback)
        yield


def with_autograph(function: Callable[..., Any]) -> Any:
    """Return a function converted by AutoGraph, so that it can branch on tensors.

    The runner traces with AutoGraph off, so that only the user's code is rewritten.
    """
    if not _AUTOGRAPH.works:
        return function
    context, enabled, convert = map(find, _AUTOGRAPH.names)
    return convert(recursive=True, conversion_ctx=context(enabled))(function)


def has_repeat(dataset: Any) -> bool:
    """Tell whether ``repeat`` is among the transformations that make up a dataset."""
    if not _REPEATS.works:
        return False
    return isinstance(dataset, find(_REPEATS.names[0])) or any(map(has_repeat, dataset._inputs()))


def seed_generators(layer: Any) -> list[Any]:
    """Return the seed generators that a Keras layer owns."""
    return list(getattr(layer, "_seed_generators", ()))  # A tf.Module has none.


def skip_gradient_all_reduce(optimizer: Any, replicas: int) -> None:
    """Keep an optimizer from summing gradients over replicas, since the runner has done so."""
    if replicas > 1:
        _REPLICAS.require()  # They would be summed twice.
    for member in nested_optimizers(optimizer):
        vars(member)[ALL_REDUCE] = lambda pairs: list(pairs)


class _ListByThread(threading.local, UserList[Any]):
    """A list of which each thread has its own."""

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]


@contextmanager
def losses_by_thread(layers: Iterable[Any]) -> Iterator[None]:
    """Keep each replica's ``add_loss`` terms apart inside the context.

    A layer has one list of them (``Layer.add_loss`` in keras/src/layers/layer.py), and the
    replicas' threads take turns within a forward pass, as at a synchronised batch norm.
    """
    _ADDED_LOSSES.require()
    attributes = [vars(layer) for layer in layers]
    for each in attributes:
        each["_losses"] = _ListByThread()
    try:
        yield
    finally:
        for each in attributes:
            each["_losses"] = []


def has_summary_writer() -> bool:
    """Tell whether the user's code may have set a default writer for ``tf.summary``."""
    return not _SUMMARIES.works or find(_SUMMARY_STATE).writer is not None


def summary_condition() -> Any:
    """Return the condition of the innermost ``tf.summary.record_if``, or else True."""
    condition = find(_SUMMARY_STATE).is_recording if _SUMMARIES.works else None
    condition = condition() if callable(condition) else condition
    return True if condition is None else condition


def set_child_layers(parent: Any, layers: list[Any]) -> None:
    """Set a Keras layer's sublayers, which Keras forbids once the layer is built."""
    parent._layers[:] = layers
