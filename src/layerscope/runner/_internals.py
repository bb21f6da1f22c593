"""The runner's every use of what TensorFlow and Keras do not export."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from keras.src.backend.common import global_state
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.data.ops import repeat_op
from tensorflow.python.eager import context
from tensorflow.python.framework import config, op_callbacks
from tensorflow.python.ops import stateful_random_ops

from layerscope._frameworks.keras.internals import ALL_REDUCE
from layerscope._frameworks.keras.optimizers import family

is_deterministic = config.is_op_determinism_enabled
stop_determinism = config.disable_op_determinism
global_seed = context.global_seed


@contextmanager
def keras_globals(**values: Any) -> Iterator[None]:
    """Set some of Keras's global state, which each thread has for itself."""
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
    before, stateful_random_ops.global_generator = stateful_random_ops.global_generator, generator
    try:
        yield
    finally:
        stateful_random_ops.global_generator = before


@contextmanager
def replacing_operations(replace: Callable[[Any], Any]) -> Iterator[None]:
    """Let a function give a tensor in place of the output of each operation that is traced."""

    def callback(*arguments: Any, graph: Any = None, **_: Any) -> Any:
        if graph is None:
            return None
        outputs = arguments[3]
        found = replace(outputs[0].op) if outputs else None
        return outputs if found is None else [found]

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def with_autograph(function: Callable[..., Any]) -> Any:
    """Let it branch on tensors, without AutoGraph rewriting the runner too."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return autograph.convert(recursive=True, conversion_ctx=enabled)(function)


def has_repeat(dataset: Any) -> bool:
    """Tell whether ``repeat`` is among the steps that make a dataset."""
    return isinstance(dataset, repeat_op._RepeatDataset) or any(map(has_repeat, dataset._inputs()))


def seed_generators(layer: Any) -> list[Any]:
    return list(getattr(layer, "_seed_generators", ()))


def take_summed_gradients(optimizer: Any) -> None:
    """Keep an optimizer from summing gradients over the replicas."""
    for member in family(optimizer):
        vars(member)[ALL_REDUCE] = lambda pairs: list(pairs)


def adopt(parent: Any, layers: list[Any]) -> None:
    """Make these a layer's children, also after it has been built."""
    parent._layers[:] = layers
