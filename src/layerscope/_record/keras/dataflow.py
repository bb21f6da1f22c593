"""Notes, while a Keras step is traced, which operation made each layer's output and where it goes.

Diagnosis uses this to tell, for example, that an output feeds a ReLU. Operations get their PyTorch
names, which are the ones that its rules know.
"""

from collections.abc import Iterable
from typing import Any

from layerscope._frameworks.keras import internals
from layerscope._frameworks.keras.structure import LayerEntry, is_loop
from layerscope._record.dataflow import add_once, new_flow


class Dataflow:
    """The dataflow records of one pass. ``outputs`` has one for each layer output, by name."""

    def __init__(self) -> None:
        self.outputs: dict[str, dict[str, Any]] = {}
        # By id: a tensor, and its names as an output. Holding it prevents reuse of its id.
        self._known: dict[int, tuple[Any, list[str]]] = {}
        # By id: the result of an activation function, and that function's name.
        self._made_by: dict[int, tuple[Any, str]] = {}
        # The names of the latest layer output.
        self._latest: list[str] = []

    def names_of(self, tensor: Any) -> list[str]:
        """Return the names under which this tensor was recorded as the output of a layer."""
        return self._known.get(id(tensor), (None, []))[1]

    def add_batch(self, tensors: Iterable[Any]) -> None:
        """Mark tensors as the model's inputs, so that they are not attributed to any layer."""
        for tensor in tensors:
            self._known.setdefault(id(tensor), (tensor, []))

    def add_arguments(self, entry: LayerEntry, tensors: Iterable[Any]) -> None:
        """Note that a layer was called with these tensors."""
        is_leaf = not internals.children(entry.layer) or is_loop(entry.layer)
        for tensor in tensors:
            known = self._known.get(id(tensor))
            # An unknown tensor was usually computed from the output of the layer that ran last.
            for name in self._latest if known is None else known[1]:
                flow = self.outputs[name]
                if known is not None:
                    add_once(flow["into"], entry.path)
                if is_leaf:
                    add_once(flow["feeds"], entry.path)
                if known is not None and is_leaf:
                    add_once(flow["ops"], _operation(entry.layer, fused=False))

    def add_function(self, function: str, argument: Any, result: Any) -> None:
        """Note that a function of ``keras.ops`` turned ``argument`` into ``result``."""
        self._made_by[id(result)] = result, _torch_name(function)
        for name in self.names_of(argument):
            add_once(self.outputs[name]["ops"], _torch_name(function))

    def add_alias(self, tensor: Any, passed_on: Any) -> None:
        """Note that ``passed_on`` has taken the place of a tensor, with the same values."""
        if known := self._known.get(id(tensor)):
            self._known[id(passed_on)] = passed_on, known[1]
        if made := self._made_by.get(id(tensor)):
            self._made_by[id(passed_on)] = passed_on, made[1]

    def add_output(self, entry: LayerEntry, name: str, tensor: Any, passed_on: Any) -> None:
        """Note a layer's output. ``passed_on`` is the tensor that later layers get in its place."""
        names = [*self.names_of(tensor), name]
        is_childs = len(names) > 1 and internals.children(entry.layer)
        operation = self.outputs[names[-2]]["op"] if is_childs else _operation(entry.layer)
        if not (is_childs or _is_builtin_leaf(entry.layer)):
            operation = self._made_by.get(id(tensor), (None, operation))[1]
        uses = list(dict.fromkeys(map(_torch_name, internals.functional_uses(entry.layer))))
        self.outputs.setdefault(name, new_flow(operation) | {"ops": uses})
        self._latest = names if is_childs else [name]
        self._known[id(passed_on)] = passed_on, self._latest


def _operation(layer: Any, fused: bool = True) -> str:
    """Return the name of a layer's last operation, or of its first if ``fused`` is false.

    They differ for a layer with a built-in activation function, such as
    ``Dense(activation="relu")``.
    """
    if _is_builtin_leaf(layer) and (fused or internals.is_keras(layer, "layers.Activation")):
        function = getattr(vars(layer).get("activation"), "__name__", "linear")
        if function != "linear":
            return _torch_name(function)
    return _torch_name(type(layer).__name__)


def _is_builtin_leaf(layer: Any) -> bool:
    """Return whether this is one of Keras's own layers, with no layers inside it."""
    is_own = type(layer).call.__module__.startswith(internals.OWN_MODULES)
    return is_own and not internals.children(layer)


def _torch_name(name: str) -> str:
    """Return PyTorch's name for a Keras operation, such as "Relu" for "relu"."""
    name = "".join(word[:1].upper() + word[1:] for word in name.split("_"))
    return {"Multiply": "Mul", "ReLU": "Relu", "Divide": "Div"}.get(name, name)
