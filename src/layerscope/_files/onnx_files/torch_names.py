"""Finds the names and layouts that an ONNX model's weights had in PyTorch.

Both exporters store a ``Linear``'s weight transposed under a made-up name, and store equal tensors
once. Only the graph is consulted, never the values, so a changed weight keeps its name.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from layerscope._files.streamed import Streamed

_MADE_UP = re.compile(r"onnx::\w+|val_\d+|\d+|/.*")
# What ONNX Runtime's quantisers append to a weight's name.
_QUANTISED = re.compile(r"_(quantized|Q\d)$")
# Operators that hand their first input on, as far as its name and layout go.
_CARRIERS = ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear")
# For each matrix product, which of its inputs is the weight.
_PRODUCTS = {
    **dict.fromkeys(("MatMul", "Gemm", "MatMulInteger", "MatMulNBits", "DynamicQuantizeMatMul"), 1),
    "QLinearMatMul": 3,
}
_CALL = re.compile(r"target=torch\.ops\.aten\.(\w+)[^\]]*\]\(args = \((.*)\), kwargs")


def original_tensors(
    tensors: Mapping[str, Streamed], nodes: Sequence[Any]
) -> tuple[dict[str, Streamed], dict[str, str]]:
    """Return every tensor under its name in PyTorch, or else its own, and the aliases.

    A second copy of a weight, as a tied one has, is named ``weight#2`` and tied to the first.
    """
    graph = _Graph(tensors, nodes)
    names: dict[str, dict[str, bool]] = {stored: {} for stored in tensors}
    for stored in tensors:
        if not _MADE_UP.fullmatch(plain := _QUANTISED.sub("", stored)):
            names[stored][plain] = False
    for node in nodes:
        for stored, name, transposed in graph.weights_of(node):
            # The older exporter numbers a layer's later calls, as in "fc_1".
            if re.sub(r"_\d+(?=\.)", "", name) not in names[stored] or "/" not in node.name:
                names[stored].setdefault(name, transposed)
    original: dict[str, Streamed] = {}
    aliases = {}
    for stored, tensor in tensors.items():
        for name, transposed in (names[stored] or {stored: False}).items():
            unique, copies = name, 1
            while unique in original:
                unique = f"{name}#{(copies := copies + 1)}"
                aliases[unique] = name
            original[unique] = tensor.transposed() if transposed else tensor
    return original, {copy: name for copy, name in aliases.items() if copy not in tensors}


class _Graph:
    """A model's nodes, with the stored tensor behind each value that merely carries one."""

    def __init__(self, tensors: Mapping[str, Streamed], nodes: Sequence[Any]) -> None:
        self._tensors = tensors
        self._stored = {name: name for name in tensors}
        self._users: dict[str, list[Any]] = defaultdict(list)
        for node in nodes:
            for value in node.input:
                self._users[value].append(node)
            if node.op_type in _CARRIERS and node.input and node.input[0] in self._stored:
                self._stored |= dict.fromkeys(node.output, self._stored[node.input[0]])

    def weights_of(self, node: Any) -> Iterator[tuple[str, str, bool]]:
        """Yield each stored tensor that a node names, that name, and whether it is transposed."""
        notes = {entry.key: entry.value for entry in node.metadata_props}
        call = _CALL.search(notes.get("pkg.torch.onnx.fx_node", ""))
        scopes = re.findall(r"'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))
        weight = self._folded_weight(node)
        transposed = not any(a.name == "transB" and a.i for a in node.attribute)
        if call and len(scopes) > 1:
            arguments = [_parameter(text, scopes[:-1]) for text in call[2].split(", ")]
            if weight and call[1] == "linear" and len(arguments) > 1 and arguments[1]:
                yield weight, arguments[1], transposed
            # A batch norm that was folded into a convolution has no tensors left.
            if "batch_norm" not in call[1] or node.op_type == "BatchNormalization":
                yield from self._shared(node, list(filter(None, arguments)))
        elif weight:
            if name := self._traced_name(node):
                yield weight, name, transposed
        elif node.op_type == "Identity":
            for value in node.output:
                if value in self._stored and "." in value and not _MADE_UP.fullmatch(value):
                    yield self._stored[value], value, False

    def _folded_weight(self, node: Any) -> str | None:
        """Return a matrix product's stored weight, if the exporter made its name up."""
        place = _PRODUCTS.get(node.op_type, len(node.input))
        stored = self._stored.get(node.input[place]) if place < len(node.input) else None
        if stored is None or len(self._tensors[stored].info.shape) != 2 or stored.startswith("/"):
            return None
        return stored if _MADE_UP.fullmatch(_QUANTISED.sub("", stored)) else None

    def _shared(self, node: Any, parameters: list[str]) -> Iterator[tuple[str, str, bool]]:
        """Name the inputs for which the newer exporter took another layer's equal tensor."""
        for stored in filter(None, map(self._stored.get, node.input)):
            same = [name for name in parameters if name.split(".")[-1] == stored.split(".")[-1]]
            if len(same) == 1:
                yield stored, same[0], False

    def _traced_name(self, node: Any) -> str | None:
        """Name a product's weight after the bias beside it, or after the node's scope."""
        bias = self._bias(node)
        scopes = node.name.split("/")[1:-1] if node.name.startswith("/") else None
        if bias:
            # A tied bias has another layer's name.
            layer = bias.rpartition(".")[0]
            if not scopes or f".{layer}".endswith("." + re.sub(r"_\d+$", "", scopes[-1])):
                return bias.removesuffix("bias") + "weight"
        if scopes is None:
            return None
        # A numbered layer's scope repeats its container's name, as in "mlp/mlp.0".
        own = [a for a, b in zip(scopes, [*scopes[1:], ""], strict=False) if not _numbers(a, b)]
        return ".".join([*own, "weight"])

    def _bias(self, node: Any) -> str | None:
        """Return the name of the bias that is added to a product, also after its rescaling."""
        for _ in range(4):
            if node.op_type in ("Add", "Gemm"):
                known = (value for value in node.input if value in self._stored)
                return next((value for value in known if value.endswith("bias")), None)
            users = self._users[node.output[0]] if node.output else []
            if len(users) != 1 or users[0].op_type not in ("Add", "Mul", *_CARRIERS):
                break
            node = users[0]
        return None


def _numbers(container: str, layer: str) -> bool:
    return re.fullmatch(rf"{re.escape(container)}(\.\d+)+(_\d+)?", layer) is not None


def _parameter(argument: str, scopes: list[str]) -> str | None:
    """Turn an argument such as ``%p_fc_0_weight`` into ``fc.0.weight``, given the call's layers."""
    for scope in reversed(scopes):
        flat = re.sub(r"\W", "_", f"{scope}.".lstrip(".")).lower()
        if found := re.fullmatch(rf"%[pb]_{flat}(\w+),?", argument, re.IGNORECASE):
            return f"{scope}.{found[1]}".lstrip(".")
    return None
