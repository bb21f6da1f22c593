"""Follows a pass's operations, since a module does not say what it applies, as a layer does."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from layerscope._frameworks.flows import new_flow, note
from layerscope._frameworks.tensorflow import internals

# These move or convert values without changing what they mean.
_TRANSPARENT = {"Identity", "IdentityN", "Reshape", "Transpose", "Squeeze", "ExpandDims", "Cast"}
_AS_IN_TORCH = {"AddV2": "Add", "BiasAdd": "Add", "MatMul": "Mm", "RealDiv": "Div"}


class Trail:
    def __init__(self) -> None:
        # By identity: a tensor, the operation that made it, and the flows of the outputs it is.
        self._known: dict[int, tuple[Any, str, list[dict[str, Any]]]] = {}

    def see(self, operation: str, inputs: Any, _: Any, outputs: Iterable[Any]) -> None:
        operation = _AS_IN_TORCH.get(operation, operation)
        if operation in _TRANSPARENT:
            for source, output in zip(inputs, outputs, strict=False):
                if id(source) in self._known:
                    self._known[id(output)] = output, *self._known[id(source)][1:]
            return
        # The recorder's own operations are off the tape.
        if not internals.is_taped():
            return
        for source in inputs:
            for flow in self._known[id(source)][2] if id(source) in self._known else ():
                note(flow["ops"], operation)
        self._known.update({id(output): (output, operation, []) for output in outputs})

    def flow_of(self, output: Any) -> dict[str, Any] | None:
        """Return a ``dataflow`` record, which grows as the output is used."""
        if not isinstance(output, tf.Tensor) or id(output) not in self._known:
            return None
        _, operation, flows = self._known[id(output)]
        flows.append(new_flow(operation))
        return flows[-1]
