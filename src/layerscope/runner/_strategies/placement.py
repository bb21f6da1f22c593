"""Puts each operation of a traced step on a device, by what the operation depends on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import tensorflow as tf

from layerscope.runner._built_model import BuiltModel
from layerscope.runner._strategies import graph_edits


class Placement(ABC):
    """An execution strategy's devices, and its rules for one instance of the model.

    Attributes:
        host: The device of the variables that belong to no stage.
        devices: The devices that run the layers.
    """

    def __init__(self, host: str, devices: Sequence[str], warn: Callable[[str], None]) -> None:
        graph_edits.GRAPH_EDITS.require()
        self.host, self.devices, self._warn = host, list(devices), warn

    @abstractmethod
    def create_variable(self, create: Callable[..., Any], **arguments: Any) -> Any:
        """Create one of the model's variables on its device, as a variable creator does."""

    @abstractmethod
    def device_for(self, operation: Any, graph: "PlacedGraph") -> str:
        """Return the device of an operation that depends on the batch."""

    @abstractmethod
    def describe(self, network: BuiltModel) -> str:
        """Return a line for the log that says what runs where."""

    @abstractmethod
    def updating(self, graph: "PlacedGraph") -> AbstractContextManager[None]:
        """Return the context in which the optimizer's update is traced."""

    @contextmanager
    def tracing(self, network: BuiltModel, batch: Any) -> Iterator["PlacedGraph"]:
        """Yield the graph in which the context traces the passes over a batch, and place them."""
        graph = PlacedGraph(self, network, batch)
        yield graph
        graph.place()

    def infer(self, network: BuiltModel, forward: Callable[[Any], Any], batch: Any) -> Any:
        """Trace the forward pass of an evaluation or a prediction, and return its results."""
        with self.tracing(network, batch) as graph:
            results = forward(batch)
            graph.results += tensors_in(results)
        return results


class PlacedGraph:
    """The graph that is being traced, with what is known of its operations so far.

    An operation that depends on the batch goes where the strategy says. One that depends only on
    weights, such as a cast or a regulariser, stays with those weights. Any other, such as a
    constant, goes to its first user. A device that the model or the recorder has chosen is kept.

    Attributes:
        operations: Those that have been placed, in the order in which they were traced.
        from_batch: Those that depend on the batch.
        from_weights: Those that depend on weights and not on the batch, with the weights' layers.
        results: The tensors that the step goes on to use.
    """

    def __init__(self, placement: Placement, network: BuiltModel, batch: Any) -> None:
        self._placement, self._graph = placement, tf.compat.v1.get_default_graph()
        self._variables = {id(v.handle): (name, v) for name, v in network.variables.items()}
        self._homes: dict[Any, str] = {}
        self.operations: list[Any] = []
        self.from_batch = {tensor.op for tensor in tensors_in(batch)}
        self.from_weights: dict[Any, frozenset[str]] = {}
        self.results: list[Any] = []

    def device_of(self, operation: Any) -> str:
        """Return an operation's device, or that of the variable whose handle it is, or ""."""
        return self._homes.get(operation, "")

    def gradients(self, loss: Any, variables: Sequence[Any]) -> list[Any]:
        """Trace the backward pass, on the devices of the forward pass."""
        self.place()
        with tf.device(loss.device or None):
            seed = tf.ones_like(loss)
        # With static shapes, nothing else would tie the first backward operations to the batch.
        self.from_batch.add(seed.op)
        gradients = graph_edits.pinned_gradients(loss, variables, seed)
        self.results += tensors_in([loss, gradients])
        return gradients

    def place(self) -> None:
        """Place the operations that have been traced since the last call."""
        for outer, inner in self._graph.captures:
            if id(outer) in self._variables:
                name, variable = self._variables[id(outer)]
                self.from_weights[inner.op] = frozenset([layer_of(name)])
                self._homes[inner.op] = short_name(variable.device)
        fresh = self._graph.get_operations()[len(self.operations) :]
        self.operations += fresh
        for operation in fresh:
            self._follow_inputs(operation)
        for operation in reversed(fresh):
            for tensor in operation.inputs:
                is_free = not (tensor.device or tensor.op in self._homes or _is_bound(tensor.op))
                if is_free and operation.device:
                    graph_edits.set_device(tensor.op, operation.device)

    def _follow_inputs(self, operation: Any) -> None:
        sources = [tensor.op for tensor in operation.inputs]
        weights = [source for source in sources if source in self.from_weights]
        if operation in self.from_batch or not self.from_batch.isdisjoint(sources):
            self.from_batch.add(operation)
            device = operation.device or self._placement.device_for(operation, self)
        elif weights:
            layers = (layer for source in weights for layer in self.from_weights[source])
            self.from_weights[operation] = frozenset(layers)
            device = self._homes[weights[0]]
        else:
            return
        if is_variable_access(operation):
            device = self._homes.get(sources[0], device)
        self._homes[operation] = short_name(device)
        # A read needs the device too, since its gradients are added up there.
        if not _is_bound(operation) or (weights and operation.type == "ReadVariableOp"):
            graph_edits.set_device(operation, device)


def layer_of(variable_name: str) -> str:
    """Return the path of a variable's layer. A variable outside any layer counts as one."""
    return variable_name.rpartition("/")[0] or variable_name


def short_name(device: str) -> str:
    """Return a device's name without its job and task, as ``/device:CPU:0``."""
    spec = tf.DeviceSpec.from_string(device)
    return str(spec.replace(job=None, replica=None, task=None).to_string())


def tensors_in(value: Any) -> list[Any]:
    """Return the plain tensors of a nested value, with the parts of sparse and ragged ones."""
    leaves = tf.nest.flatten(value, expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor) and tf.is_symbolic_tensor(leaf)]


def has_body(operation: Any) -> bool:
    """Tell whether an operation is a loop, a branch or the call of a function."""
    return any(attribute.type.endswith(("func", "func)")) for attribute in operation.op_def.attr)


def is_variable_access(operation: Any) -> bool:
    """Tell whether an operation reads or writes a resource, and so has to run where that is."""
    inputs = operation.inputs
    return bool(inputs) and inputs[0].dtype == tf.resource and not has_body(operation)


def _is_bound(operation: Any) -> bool:
    """Tell whether an operation's device is not ours to choose."""
    is_colocated = operation.colocation_groups() != [f"loc:@{operation.name}".encode()]
    is_own_kind = operation.type in ("Placeholder", "EagerPyFunc", "PyFunc", "PyFuncStateless")
    return is_colocated or is_own_kind or is_variable_access(operation)
