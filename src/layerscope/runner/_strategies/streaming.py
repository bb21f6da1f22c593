"""Weight streaming: the weights live on the host, and visit the compute device layer by layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from layerscope._frameworks.keras.internals import stored_value
from layerscope._frameworks.keras.structure import is_loop
from layerscope._util.text import listed
from layerscope.runner._built_model import BuiltModel
from layerscope.runner._strategies import graph_edits
from layerscope.runner._strategies.placement import PlacedGraph, Placement, has_body


class WeightStreaming(Placement):
    """The strategy that keeps every variable on the host, and computes on one other device."""

    def create_variable(self, create: Callable[..., Any], **arguments: Any) -> Any:
        with tf.device(self.host):
            return create(**arguments)

    def device_for(self, operation: Any, graph: PlacedGraph) -> str:
        return self.devices[0]

    def describe(self, network: BuiltModel) -> str:
        return f"Streaming the weights from {self.host} to {self.devices[0]}"

    @contextmanager
    def updating(self, graph: PlacedGraph) -> Iterator[None]:
        with tf.device(self.host):
            yield

    @contextmanager
    def tracing(self, network: BuiltModel, batch: Any) -> Iterator[PlacedGraph]:
        # A loop that read its weights itself would fetch them for each time step, and would keep
        # every copy for the backward pass.
        loops = filter(is_loop, network.layers.values())
        weights = {id(v): stored_value(v) for layer in loops for v in layer.trainable_weights}
        with super().tracing(network, batch) as graph, graph_edits.read_once([*weights.values()]):
            yield graph
        self._send_in_turn(graph)

    def _send_in_turn(self, graph: PlacedGraph) -> None:
        """Let a layer's weights leave the host only once those before them have been used.

        TensorFlow sends a tensor as soon as it exists, and keeps it until its last use, which is in
        the backward pass. So each turn of a layer gets a tensor of its own on the host, which waits
        for the turn before. The turns are in the order of tracing, so they cannot form a cycle.
        """
        needed, unbounded = _needed(graph), set[str]()
        layers, copies = frozenset[str](), dict[Any, Any]()
        passed_on: dict[Any, Any] = {}
        earlier: list[Any] = []
        users: list[Any] = []
        for operation in graph.operations:
            computes = operation in graph.from_batch and operation.device == self.devices[0]
            if not (computes and operation in needed):
                continue
            inputs = [passed_on.get(tensor.ref(), tensor) for tensor in operation.inputs]
            passed_on |= graph_edits.loop_invariants(operation)
            weights = {
                index: tensor
                for index, tensor in enumerate(inputs)
                if tensor.op in graph.from_weights and _is_streamed(tensor, operation)
            }
            if not weights:
                continue
            owners = frozenset().union(*(graph.from_weights[t.op] for t in weights.values()))
            if owners != layers:
                layers, copies, earlier, users = owners, {}, users, []
            users.append(operation)
            for index, tensor in weights.items():
                if tensor.dtype == tf.resource:
                    unbounded |= graph.from_weights[tensor.op]
                    graph_edits.run_after(operation, earlier)
                    continue
                if tensor.ref() not in copies:
                    with tf.control_dependencies(earlier):
                        copies[tensor.ref()] = _copy_on(self.host, tensor)
                copy = copies[tensor.ref()]
                # A loop leaves an input on its own device, and fetches it in every iteration.
                copy = _copy_on(self.devices[0], copy) if has_body(operation) else copy
                graph_edits.set_input(operation, index, copy)
        if unbounded:
            self._warn(
                f"The weights of {listed(sorted(unbounded))} are read inside a tf.function, a loop "
                "or a branch. They are streamed together, and stay until its backward pass."
            )


def _copy_on(device: str, weight: Any) -> Any:
    """Return a weight as a new tensor on a device. On the weight's own, they share their memory."""
    with tf.device(device):
        copy = tf.raw_ops.Identity(input=weight, name="stream")
    graph_edits.keep_as_it_is(copy.op)
    return copy


def _is_streamed(tensor: Any, user: Any) -> bool:
    """Tell whether an input carries weights, unlike a shape or the value of a regulariser."""
    if tensor.dtype == tf.resource:
        return has_body(user)
    return tensor.shape.rank != 0 and tensor.dtype not in (tf.int32, tf.int64)


def _needed(graph: PlacedGraph) -> set[Any]:
    """Return the operations that will run. Waiting for any other would make it run too."""
    needed = {tensor.op for tensor in graph.results}
    for operation in reversed(graph.operations):
        if operation in needed or graph_edits.is_stateful(operation):
            needed.update([operation], (tensor.op for tensor in operation.inputs))
    return needed
