"""The structure of the recorded model, as the run's events describe it."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerscope._store.tables.catalog import Catalog

_RECURRENT = ("RNN", "GRU", "LSTM", "SimpleRNN", "Bidirectional", "ConvLSTM")


class RecordedModel:
    """Answers the rules' questions about layers, parameters and the flow of data between layers."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._places = catalog.execution_order()

    def layer_of(self, parameter: str) -> str:
        return str(self._catalog.tensors.get(("weight", parameter), {}).get("layer", ""))

    def type_of(self, layer: str) -> str:
        return str(self._catalog.layers.get(layer, {}).get("type", ""))

    def is_recurrent(self, layer: str) -> bool:
        return self.type_of(layer).startswith(_RECURRENT)

    def is_leaf(self, layer: str) -> bool:
        return bool(self._catalog.layers.get(layer, {}).get("leaf", True))

    def has_parameters(self, layer: str) -> bool:
        return bool(self._catalog.layers.get(layer, {}).get("parameters"))

    def is_root(self, layer: str) -> bool:
        """Tell whether a layer's output is a model's. Of a pipeline, only the last stage's is."""
        if stage := self._catalog.stages.get(layer):
            return bool(stage["index"] == stage["count"] - 1)
        return next(self.ancestors(layer), None) is None

    def takes_batch(self, layer: str) -> bool:
        """Tell whether a layer's input is a model's. Of a pipeline, only the first stage's is."""
        stage = self._catalog.stages.get(layer)
        return stage["index"] == 0 if stage else self.is_root(layer)

    def root_of(self, layer: str) -> str:
        """Return the watched model that a layer belongs to."""
        return [layer, *self.ancestors(layer)][-1]

    def has_run(self, layer: str) -> bool:
        return layer in self._places

    def place(self, layer: str) -> int:
        """Return a layer's position in the order of execution.

        A layer that was never called gets the position of the nearest layer that contains it.
        """
        around = (self._places.get(other) for other in (layer, *self.ancestors(layer)))
        return next((place for place in around if place is not None), len(self._places))

    def ancestors(self, layer: str) -> Iterator[str]:
        """Yield the layers that hold this one, from the nearest outwards."""
        while layer:
            layer = layer[: max(layer.rfind("."), layer.rfind("/"), 0)]
            if layer in self._catalog.layers:
                yield layer

    def holds(self, outer: str, inner: str) -> bool:
        """Tell whether ``outer`` is the layer ``inner``, or contains it."""
        return outer == inner or outer in self.ancestors(inner)

    def common_owner(self, layers: Iterable[str]) -> str:
        """Return the innermost layer that ran and holds all of these."""
        first, *rest = layers
        for outer in (first, *self.ancestors(first)):
            if self.has_run(outer) and all(self.holds(outer, other) for other in rest):
                return outer
        return ""

    def flow(self, activation: str, key: str) -> list[str]:
        """Return one list from an activation's dataflow record, or an empty list.

        ``key`` is "ops" for the operations applied to it, "into" for the layers that receive it
        unchanged, or "feeds" for the layers that it reaches next.
        """
        return list(self._catalog.dataflow.get(activation, {}).get(key, ()))

    def functional_uses(self, activation: str) -> list[str]:
        """Return the lower-case names of the functions applied to an output, such as "relu".

        The list is empty if the output goes unchanged into a leaf layer.
        """
        handed_on = any(map(self.is_leaf, self.flow(activation, "into")))
        return [] if handed_on else [op.lower() for op in self.flow(activation, "ops")]

    def feeder(self, layer: str) -> str:
        """Return the name of the activation that a layer receives unchanged, or else ""."""
        return self._feeders.get(layer, "")

    @cached_property
    def _feeders(self) -> dict[str, str]:
        flows = self._catalog.dataflow
        return {layer: name for name in flows for layer in self.flow(name, "into")}

    def entries(self, layers: Iterable[str]) -> set[str]:
        """Return those of these layers that begin a branch: they feed a layer, but are not fed."""
        fed = {layer for name in self._catalog.dataflow for layer in self.flow(name, "feeds")}
        return {layer for layer in layers if layer not in fed and self.flow(layer, "feeds")}

    def made_by(self, activation: str, layer: str) -> str:
        """Return, in lower case, the last operation behind an output, or else its layer's type."""
        return str(
            self._catalog.dataflow.get(activation, {}).get("op") or self.type_of(layer)
        ).lower()

    def is_matrix(self, parameter: str) -> bool:
        """Tell whether a parameter is a weight matrix or kernel, rather than a bias or a gain.

        Only a matrix has a size against which its update can be judged. Integers are the codes
        of a quantised weight, whose size says nothing.
        """
        tensor = self._catalog.tensors.get(("weight", parameter), {})
        shape = () if "int" in str(tensor.get("dtype")) else tensor.get("shape") or ()
        named_so = "weight" in parameter or parameter.endswith("kernel")
        return sum(side > 1 for side in shape) > 1 or (len(shape) == 2 and named_so)

    def matrix_rows(self, parameters: Iterable[str]) -> list[int]:
        """Return the places of the matrices among some parameters."""
        return [row for row, name in enumerate(parameters) if self.is_matrix(name)]

    def state(self, parameter: str, step: int) -> dict[str, Any]:
        """Return whether a parameter was frozen at a step, and its optimizer and group."""
        changes = self._catalog.parameter_states.get(parameter, [])
        return next((state for since, state in reversed(changes) if since <= step), {})

    def has_optimizer(self, parameter: str, step: int) -> bool:
        """Tell whether a watched optimizer held a parameter at a step."""
        return self.state(parameter, step).get("optimizer") is not None

    def frozen(self, parameter: str, steps: NDArray[np.int64]) -> NDArray[np.bool_]:
        frozen = np.zeros(len(steps), np.bool_)
        for since, state in self._catalog.parameter_states.get(parameter, []):
            frozen[steps >= since] = state["frozen"]
        return frozen

    def in_eval(self, layer: str, steps: NDArray[np.int64]) -> NDArray[np.bool_]:
        flags = np.zeros(len(steps), np.bool_)
        for since, training in self._catalog.training.get(layer, []):
            flags[steps >= since] = not training
        return flags

    def deliberate_changes(self) -> set[int]:
        """Return the steps at which the user changed the model, or what is trained."""
        catalog = self._catalog
        states = {step for changes in catalog.parameter_states.values() for step, _ in changes}
        return states | catalog.replaced_steps
