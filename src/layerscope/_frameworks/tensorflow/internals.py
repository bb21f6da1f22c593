"""Every use of TensorFlow's private API. tests/frameworks/test_tensorflow*.py exercise each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.eager import context, record
from tensorflow.python.ops import control_flow_util, resource_variable_ops, script_ops
from tensorflow.python.saved_model import save_context


def untaped() -> AbstractContextManager[None]:
    manager: AbstractContextManager[None] = record.stop_recording()
    return manager


def eagerly() -> AbstractContextManager[None]:
    manager: AbstractContextManager[None] = context.eager_mode()
    return manager


def is_taped() -> bool:
    return bool(record.could_possibly_record())


def is_saving() -> bool:
    return bool(save_context.in_save_context())


def is_under_xla() -> bool:
    graph = tf.compat.v1.get_default_graph()
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(graph)


def function_in_trace() -> Any:
    """Return the graph of the innermost ``tf.function`` that is being traced, or None."""
    if not tf.inside_function() or tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False) and graph.outer_graph.building_function:
        graph = graph.outer_graph
    return graph


def view(tensor: Any) -> NDArray[Any]:
    """Return an eager tensor's values; on the CPU, in its own memory."""
    array: NDArray[Any] = tensor._numpy()[...]
    return array


def lone_variable(initial: Callable[[], Any], shape: Sequence[int | None]) -> Any:
    """Make a variable that neither a strategy nor a ``tf.function`` gets to know of."""
    with tf.init_scope():
        return resource_variable_ops.ResourceVariable(
            initial(), trainable=False, shape=shape, name="layerscope"
        )


def call_host(function: Callable[..., list[Any]], tensors: Sequence[Any]) -> Any:
    """Add an operation that hands eager tensors to a function, which must return ``[]``.

    ``tf.numpy_function`` copies its arguments, and ``tf.py_function`` costs twice as much a call.
    """
    graph = tf.compat.v1.get_default_graph()
    # The registry's own reference is weak.
    graph._py_funcs_used_in_graph = [*getattr(graph, "_py_funcs_used_in_graph", ()), function]
    token = script_ops._py_funcs.insert(function)
    with tf.device("CPU:0"):
        return tf.raw_ops.EagerPyFunc(input=tensors, token=token, Tout=[], name="layerscope")


def before_each_call(provide: Callable[[], Any], spec: Any, key: object) -> Any:
    """Return a tensor that ``provide`` gives anew, in Python, before each run of this graph."""
    graph = function_in_trace()
    with graph.as_default():
        return graph.capture_call_time_value(provide, spec, key=key)


def traces_of(function: Any) -> Iterator[Any]:
    """Yield a ``tf.function``'s concrete functions, without tracing any."""
    yield from function._function_cache.values()


def forget_traces(function: Any) -> None:
    function._function_cache.clear()
