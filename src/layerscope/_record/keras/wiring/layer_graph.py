"""The calls of a Keras step's layers, as operations with PyTorch's names."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras

from layerscope._frameworks.keras import internals
from layerscope._frameworks.keras.structure import LayerEntry, is_loop
from layerscope._record.wiring.nodes import Node, Shape
from layerscope._record.wiring.operations import Operation

# By the name of a layer's class, or of one of its bases.
_NAMES = {
    **dict.fromkeys(("Dense", "EinsumDense"), "linear"),
    **dict.fromkeys(
        ("MultiHeadAttention", "GroupedQueryAttention", "Attention"), "attention_layer"
    ),
    **dict.fromkeys(("Activation", "Identity"), "to"),
    **dict.fromkeys(("BaseConv", "Conv"), "conv"),
    "BatchNormalization": "batch_norm",
    "Concatenate": "cat",
    "Dropout": "dropout",
    "LayerNormalization": "layer_norm",
    "SimpleRNN": "rnn_tanh",
    "UnitNormalization": "normalize",
}
_ATOMIC = ("attention_layer", "lstm", "gru", "rnn_tanh")


def dtype_of(tensor: Any) -> str:
    dtype = tensor.dtype
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def shape_of(tensor: Any) -> Shape:
    """Return a tensor's sides, or none if not even its rank is known."""
    return () if getattr(tensor.shape, "rank", 0) is None else tuple(tensor.shape)


def tensors_in(value: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(value) if keras.ops.is_tensor(leaf)]


def _worker(layer: Any) -> Any:
    """Return the layer that does a wrapper's work, or else the layer itself."""
    if internals.is_keras(layer, "layers.Bidirectional"):
        return layer.forward_layer
    return layer.layer if internals.is_keras(layer, "layers.TimeDistributed") else layer


def operation_name(layer: Any) -> str:
    kind = type(_worker(layer))
    own = kind.__name__.lower() if kind.__module__.startswith(internals.OWN_MODULES) else "layer"
    if not kind.call.__module__.startswith(internals.OWN_MODULES):
        return "layer"
    return next((_NAMES[base.__name__] for base in kind.__mro__ if base.__name__ in _NAMES), own)


def is_atomic(layer: Any) -> bool:
    """Tell whether a layer counts as one operation, whatever layers it has inside."""
    return not internals.children(layer) or is_loop(layer) or operation_name(layer) in _ATOMIC


class LayerGraph:
    """The nodes of one ``train_step``. It holds the step's tensors, and so must not outlive it.

    Attributes:
        operations: The records of the nodes, once the step has been traced.
        ends: A "backward" node for each loss.
        follows_layers: False in an eager step of which only the data is wanted.
    """

    def __init__(self, follows_layers: bool) -> None:
        self.operations: list[Operation] = []
        self.ends: list[Node] = []
        self.follows_layers = follows_layers
        self.in_loss = False
        self._known: dict[int, tuple[Any, Node]] = {}
        self._latest: list[Node] = []
        self._layer: str | None = None

    def add(self, tensor: Any, node: Node) -> Node:
        self._known[id(tensor)], self._latest = (tensor, node), [node]
        return node

    def add_alias(self, tensor: Any, passed_on: Any) -> None:
        """Note that ``passed_on`` has taken the place of a tensor, with the same values."""
        if id(tensor) in self._known:
            self._known[id(passed_on)] = passed_on, self._known[id(tensor)][1]

    def node_of(self, tensor: Any) -> Node:
        """Return a tensor's node. One that no layer made is taken to come from the latest."""
        if id(tensor) in self._known:
            return self._known[id(tensor)][1]
        form, layer = (shape_of(tensor), dtype_of(tensor)), self._layer
        for given in self._latest:
            # A model casts its input to the dtype that its `Input` has.
            if given.op == "input" and given.shape == form[0] and given.dtype != form[1]:
                return given
        return Node("unknown", [*self._latest, _unseen_weight()], *form, layer=layer)

    def add_call(
        self, entry: LayerEntry, arguments: Any, outputs: Any, passed_on: Any, is_outermost: bool
    ) -> None:
        """Add a call of a layer. Later layers get ``passed_on`` in place of its ``outputs``."""
        if not self.follows_layers:
            return
        layer, path = entry.layer, entry.path
        self._layer = path
        first = layer.trainable_weights[:1] if is_atomic(layer) else ()
        weights = [
            Node("parameter", [], (), "float32", name=f"{path}/{name}", owner=path)
            for name in map(internals.variable_name, first)
        ]
        sources = list(map(self.node_of, tensors_in(arguments)))
        for tensor, later in zip(tensors_in(outputs), tensors_in(passed_on), strict=True):
            if is_atomic(layer):
                node = _operation(entry, [*sources, *weights], tensor, arguments[1])
            else:
                node = self.node_of(tensor)
            self.add(later, node.then("output", model=path) if is_outermost else node)
        self._layer = None if is_outermost else path


def _unseen_weight() -> Node:
    """Return a node for whatever weights the user's own code may have brought in."""
    return Node("constant", [], (), "float32", grad=True)


def _operation(entry: LayerEntry, inputs: list[Node], output: Any, keywords: Any) -> Node:
    layer, shape = _worker(entry.layer), shape_of(output)
    op, settings = operation_name(layer), dict[str, Any](layer=entry.path)
    if op == "dropout" and isinstance(layer.rate, float):
        settings |= {"p": layer.rate, "training": keywords.get("training") is True}
    elif op == "batch_norm" and layer.trainable:
        # Keras's momentum is the weight of the old statistics, and PyTorch's that of the new.
        settings["decay"] = float(layer.momentum)
    elif op == "rescaling" and isinstance(layer.scale, int | float):
        settings["scale"] = layer.scale
    elif op in ("lstm", "gru", "rnn_tanh"):
        is_forwards = layer is entry.layer and not layer.go_backwards
        is_masked = keywords.get("mask") is not None
        settings["last_state"] = is_forwards and not (layer.return_sequences or is_masked)
    elif op in ("softmax", "normalize") and isinstance(layer.axis, int) and shape:
        settings["axis"] = layer.axis % len(shape)
    elif op == "reshape" and None in (*shape[1:], *inputs[0].shape[1:]):
        op = "flatten"
    elif op == "relu" and (layer.negative_slope or layer.threshold):
        op = "leaky_relu"
    unseen = [_unseen_weight()] if op == "layer" else []
    node = Node(op, [*inputs, *unseen], shape, dtype_of(output), **settings)
    function = vars(layer).get("activation") if op not in (*_ATOMIC, "layer") else None
    name = getattr(function, "__name__", "linear")
    if name == "linear":
        return node
    home = str(getattr(function, "__module__", ""))
    if not home.startswith((*internals.OWN_MODULES, "tensorflow.", "jax.")):
        return node.then("activation", layer=entry.path)
    name = name.removesuffix("_v2")
    return node.then(name, layer=entry.path, axis=len(shape) - 1 if "softmax" in name else None)


def keys_of(value: Any) -> Iterator[str]:
    """Yield each leaf's keys, joined as in ``0][tokens``, in the order of
    ``keras.tree.flatten``.
    """
    items: Iterable[tuple[Any, Any]]
    if isinstance(value, Mapping):
        keys = value if isinstance(value, OrderedDict) else sorted(value)
        items = [(key, value[key]) for key in keys]
    else:
        items = enumerate(value if isinstance(value, Sequence) else keras.tree.flatten(value))
    for key, item in items:
        if keras.tree.is_nested(item):
            yield from (f"{key}][{inner}" for inner in keys_of(item))
        else:
            yield str(key)
