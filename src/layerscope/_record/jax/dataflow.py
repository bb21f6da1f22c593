"""Notes, while a JAX program is traced, which operation made each layer's output and where it goes.

This reveals the functions between layers, such as ``nn.relu``, which diagnosis needs to know about.
Operations get their PyTorch names, which are the ones that its rules know.
"""

import re
import weakref
from typing import Any

from layerscope._record.dataflow import add_once, new_flow
from layerscope._record.jax import features, internals

_MOST_VISITS = 20_000
# Operations that only move or convert values, and so are skipped in the dataflow.
_TRANSPARENT = re.compile(
    r"Reshape|Transpose|Squeeze|ExpandDims|BroadcastInDim|ConvertElementType|Copy|Pvary"
    r"|ShardingConstraint|Layerscope.*"
)
# PyTorch's names for the operations that JAX names differently.
_RENAMED = {"logistic": "sigmoid", "multiply": "mul", "swish": "silu", "hard_silu": "hard_swish"}


class Dataflow:
    """The dataflow records of a program. ``outputs`` has one for each layer output, by name.

    Outputs must be added in the order in which they are computed. No tracer is kept alive.
    """

    def __init__(self) -> None:
        self.outputs: dict[str, dict[str, Any]] = {}
        self._names: dict[int, list[str]] = {}

    def add(self, name: str, layer: str, tensor: Any) -> bool:
        """Note one output of a layer. Return False if it is in no program being compiled."""
        if not features.DATAFLOW.works:
            return True
        tracer = internals.staged(tensor)
        if tracer is None:
            return False
        producer, operation = self._producer(tracer)
        self.outputs.setdefault(name, new_flow(operation))
        if id(producer) not in self._names:
            self._trace_back(producer, layer)
            weakref.finalize(producer, self._names.pop, id(producer), None)
        self._names.setdefault(id(producer), []).append(name)
        return True

    def add_argument(self, layer: str, tensor: Any) -> None:
        """Note that a layer was called with this tensor, if that is another's unchanged output."""
        if features.DATAFLOW.works and (tracer := internals.staged(tensor)) is not None:
            for name in self._names.get(id(self._producer(tracer)[0]), ()):
                add_once(self.outputs[name]["into"], layer)

    def _producer(self, tracer: Any) -> tuple[Any, str]:
        """Return the tracer behind layerscope's own primitives, and the operation that made it."""
        equation, operands = internals.origin(tracer)
        if equation and equation.primitive.name.startswith("layerscope"):
            return self._producer(operands[0])
        return tracer, _operation(equation, operands) if equation else ""

    def _trace_back(self, start: Any, layer: str) -> None:
        """Walk back from an output to the nearest earlier ones, and note what used each."""
        pending: list[tuple[Any, str | None]] = [(start, None)]
        seen = {id(start)}
        while pending and len(seen) < _MOST_VISITS:
            tracer, consumer = pending.pop()
            equation, operands = internals.origin(tracer)
            if equation and not _TRANSPARENT.fullmatch(name := _operation(equation, operands)):
                consumer = name
            for operand in operands:
                if id(operand) in self._names:
                    for output in self._names[id(operand)]:
                        add_once(self.outputs[output]["ops"], consumer)
                        add_once(self.outputs[output]["feeds"], layer)
                elif id(operand) not in seen:
                    seen.add(id(operand))
                    pending.append((operand, consumer))


def _operation(equation: Any, operands: Any) -> str:
    """Return PyTorch's name for the operation of a jaxpr equation."""
    name = internals.operation_name(equation)
    if name in ("max", "maximum") and any(operand.ndim == 0 for operand in operands):
        name = "clamp_min"
    return "".join(word.capitalize() for word in _RENAMED.get(name, name).split("_"))
