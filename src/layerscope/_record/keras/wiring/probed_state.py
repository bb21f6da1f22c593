"""Runs the probes on a Keras model, with a copy of its variables in place of its own.

Cloning the layers would draw seeds and number new layers. A stateless call does neither, and what
it assigns to a variable is thrown away.
"""

import copy
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np

from layerscope._frameworks.keras import keras_2
from layerscope._frameworks.keras.structure import LayerEntry
from layerscope._frameworks.patches import Function, Patches
from layerscope._record.boundary import QuietBoundary
from layerscope._record.keras.context import KerasContext
from layerscope._record.keras.wiring.layer_graph import (
    dtype_of,
    is_atomic,
    keys_of,
    operation_name,
    shape_of,
    tensors_in,
)
from layerscope._record.wiring.operations import Operation, next_traced
from layerscope._record.wiring.probes import Inputs, run_probes, thinned
from layerscope._record.wiring.samples import Array, Figures, rounded

_MOST_EXAMPLES = 8
_SECOND_PROBE = 32


class _Batch:
    """The first examples of the latest training batch. Compiled programs hold it."""

    def __init__(self) -> None:
        self.form: Any = None
        self.arrays: list[Array] = []

    def keep(self, form: Any, *arrays: Array) -> None:
        self.form, self.arrays = form, list(map(np.array, arrays))


class Probes:
    """Keeps a real batch, and runs the probes after the first step and then ever more rarely."""

    def __init__(self, context: KerasContext) -> None:
        self._context, self._batch = context, _Batch()
        self._next = 0

    @property
    def _is_due(self) -> bool:
        steps = self._context.session.steps
        return steps.number - steps.first >= self._next

    def sample(self, x: Any, is_eager: bool) -> None:
        context, leaves = self._context, keras.tree.flatten(x)
        is_dense = all(context.backend.can_sample(leaf) and shape_of(leaf) for leaf in leaves)
        is_numeric = is_dense and not any(dtype_of(leaf) == "string" for leaf in leaves)
        if is_numeric and (self._is_due or not is_eager):
            keep = partial(self._batch.keep, keras.tree.map_structure(lambda _: 0, x))
            context.channel.show(keep, *(leaf[:_MOST_EXAMPLES] for leaf in leaves))

    def run(self, model: Any, state: Any) -> None:
        """Probe a model if that is due. On JAX, ``state`` has the values of its variables."""
        context = self._context
        if not self._is_due or context.session.paused:
            return
        steps = context.session.steps
        self._next = max(next_traced(steps.number - steps.first), _SECOND_PROBE)
        results: list[Figures] = []
        reason = self._obstacle()
        if reason is None:
            boundary = QuietBoundary()
            with _undisturbed(context), np.errstate(all="ignore"):
                subject = partial(ProbedState, context, model, self._batch, state)
                boundary.guard("outputs", lambda: results.extend(run_probes(subject())))()
            reason = boundary.reason and f"the copy raised {boundary.reason}"
        results += [{"probe": "all", "skipped": reason}] if reason else []
        path = context.layers[id(model)].path
        context.session.journal.event(steps.number, "probes", model=path, results=rounded(results))

    def _obstacle(self) -> str | None:
        layers = [entry.layer for entry in self._context.layers.values()]
        if any(map(keras_2.is_layer, layers)):
            return "Keras 2 cannot call a model on a copy of its variables"
        if not self._batch.arrays:
            return "the model's inputs are not all dense and numeric"
        if any(layer.compute_dtype not in ("float32", "float64") for layer in layers):
            return "the model computes in 16 bits, whose rounding would look like a leak"
        if any(isinstance(layer, keras.layers.TorchModuleWrapper) for layer in layers):
            return "a PyTorch module inside the model keeps its state outside Keras's variables"
        return None


@contextmanager
def _undisturbed(context: KerasContext) -> Iterator[None]:
    """Record nothing in a block, and then put back the random state and the layers' attributes."""
    seeds = random.getstate(), np.random.get_state()
    attributes = [
        (own, dict(own), [(v, copy.copy(v)) for v in own.values() if type(v) in (list, dict)])
        for own in (vars(entry.layer) for entry in context.layers.values())
    ]
    context.thread_state.suppressed = True
    try:
        yield
    finally:
        context.thread_state.suppressed = False
        # Elsewhere a thread that prefetches batches may have drawn numbers meanwhile.
        if keras.backend.backend() == "torch":
            random.setstate(seeds[0])
            np.random.set_state(seeds[1])
        for own, before, containers in attributes:
            for container, items in [(own, before), *containers]:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(items)


class ProbedState:
    """The `ProbedModel` for Keras."""

    def __init__(self, context: KerasContext, model: Any, batch: _Batch, state: Any) -> None:
        self._context, self._model, self._form = context, model, batch.form
        path = context.layers[id(model)].path
        names = [f"{path}[{key}]" for key in keys_of([batch.form])]
        self.inputs: Inputs = dict(zip(names, batch.arrays, strict=True))
        groups = model.trainable_variables, model.non_trainable_variables
        self._state = state[:2] if state else [list(map(_copied, group)) for group in groups]
        self._seeds = ["seed_generator" in variable.path for variable in groups[1]]
        self._mode = "eval"
        self._functions: dict[str, Callable[..., Any]] = {}
        self._operations: dict[str, list[Operation]] = {}

    def outputs(self, inputs: Inputs, mode: str = "eval") -> list[Array]:
        return [self._array(tensor, inputs) for tensor in self._call(inputs, mode)[0]]

    def trace(self, inputs: Inputs, mode: str = "eval") -> list[tuple[Operation, Array | None]]:
        results = [self._array(tensor, inputs) for tensor in self._call(inputs, mode)[1]]
        return list(zip(self._operations[_kind(mode)], results, strict=True))

    def _array(self, tensor: Any, inputs: Inputs) -> Array:
        return np.array(thinned(self._context.backend.to_array(tensor), inputs))

    def _call(self, inputs: Inputs, mode: str) -> Any:
        kind, (weights, others), self._mode = _kind(mode), self._state, mode
        if kind not in self._functions:
            self._functions[kind] = self._context.backend.run_aside(partial(self._forward, kind))
        if mode == "again":
            pairs = zip(others, self._seeds, strict=True)
            others = [_advanced(value) if is_seed else value for value, is_seed in pairs]
        given = [keras.ops.convert_to_tensor(array) for array in inputs.values()]
        return self._functions[kind](list(weights), list(others), given)

    def _forward(self, kind: str, weights: Any, others: Any, given: Sequence[Any]) -> Any:
        """Return the model's floating-point outputs, and those of each of its layers."""
        if self._mode == "again" and keras.backend.backend() == "torch":
            sys.modules["torch"].rand(1)  # Its dropout may draw from PyTorch's own generator.
        operations = self._operations[kind] = [{"op": "input", "in": []} for _ in given]
        results, places = list(given), {id(tensor): place for place, tensor in enumerate(given)}
        inside: list[LayerEntry] = []

        def around(entry: LayerEntry, call: Function, /, *args: Any, **kwargs: Any) -> Any:
            layer, op = entry.layer, operation_name(entry.layer)
            if kind == "batch statistics" and op == "batch_norm":
                kwargs["training"] = True
            if inside:
                return call(*args, **kwargs)
            inside.extend([entry] * is_atomic(layer))
            try:
                outputs = call(*args, **kwargs)
            finally:
                inside.clear()
            latest = len(results) - 1
            sources = [places.get(id(tensor), latest) for tensor in tensors_in((args, kwargs))]
            for tensor in tensors_in(outputs):
                is_new = is_atomic(layer) or id(tensor) not in places
                if is_new and "float" in dtype_of(tensor):
                    own = sources if is_atomic(layer) else [*sources, latest]
                    places[id(tensor)] = len(results)
                    results.append(tensor)
                    operations.append({"op": op, "in": own, "layer": entry.path})
            return outputs

        patches = Patches()
        try:
            for entry in self._context.layers.values():
                patches.wrap(entry.layer, "call", partial(around, entry))
            x = keras.tree.pack_sequence_as(self._form, given)
            outputs = self._model.stateless_call(weights, others, x, training=kind == "train")[0]
        finally:
            patches.undo()
        return [tensor for tensor in tensors_in(outputs) if "float" in dtype_of(tensor)], results


def _kind(mode: str) -> str:
    return "eval" if mode == "again" else mode


def _copied(variable: Any) -> Any:
    return keras.ops.stop_gradient(keras.ops.copy(variable.value))


def _advanced(seed: Any) -> Any:
    return keras.ops.convert_to_tensor(keras.ops.convert_to_numpy(seed) + 1, dtype_of(seed))
