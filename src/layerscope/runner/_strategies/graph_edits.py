"""Changes to a graph that is being traced, for which TensorFlow has only private names.

Source files that are named below are under ``tensorflow/python/``.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from layerscope._frameworks.private_names import Feature

GRAPH_EDITS = Feature(
    "TensorFlow",
    "an execution strategy",
    "tensorflow:Operation._set_device",
    "tensorflow:Operation._set_attr",
    "tensorflow:Operation._update_input",
    "tensorflow:Operation._add_control_inputs",
    "tensorflow:Operation._is_stateful",
    "tensorflow:Graph._colocate_with_for_gradient",
)


def set_device(operation: Any, device: str) -> None:
    operation._set_device(device)


def set_input(operation: Any, index: int, tensor: Any) -> None:
    operation._update_input(index, tensor)


def run_after(operation: Any, earlier: Sequence[Any]) -> None:
    operation._add_control_inputs(list(earlier))


def is_stateful(operation: Any) -> bool:
    return bool(operation._is_stateful)


def loop_invariants(operation: Any) -> dict[Any, Any]:
    """Return the inputs that a loop passes on unchanged, by the references of those outputs.

    Its backward loop uses the outputs (``_resolve_grad_captures`` in ops/while_v2.py).
    """
    if (body := getattr(operation, "_body_graph", None)) is None:
        return {}
    slots = zip(operation.inputs, body.inputs, body.outputs, operation.outputs, strict=False)
    return {output.ref(): given for given, before, after, output in slots if before is after}


def keep_as_it_is(operation: Any) -> None:
    """Keep the graph optimizer from removing an operation, or merging it with an equal one.

    See ``GrapplerItem::NodesToPreserve`` in tensorflow/core/grappler/grappler_item.cc.
    """
    operation._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))


def pinned_gradients(loss: Any, variables: Sequence[Any], seed: Any) -> list[Any]:
    """Return the gradients, with each backward operation on the device of its forward operation.

    A ``GradientTape`` would put them all on one device. ``tf.gradients`` can colocate them
    (``_maybe_colocate_with`` in ops/gradients_util.py), but that would also bind the recorder's
    callbacks, which must stay on the host. So a plain device scope takes the place of colocation.
    """
    graph = loss.graph
    graph._colocate_with_for_gradient = lambda op, *_, **__: tf.device(op.device or None)
    try:
        return list(tf.compat.v1.gradients(loss, variables, seed, colocate_gradients_with_ops=True))
    finally:
        del graph._colocate_with_for_gradient


@contextmanager
def read_once(variables: Sequence[Any]) -> Iterator[None]:
    """Read these variables now, and have the code in the context use those values.

    See ``BaseResourceVariable.value`` in ops/resource_variable_ops.py.
    """
    for variable in variables:
        variable._cached_value = variable.value()
    try:
        yield
    finally:
        for variable in variables:
            variable._cached_value = None
