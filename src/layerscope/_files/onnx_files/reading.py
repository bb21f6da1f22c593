"""Opens an ONNX model, and finds the tensors in its graphs, functions and attributes."""

from pathlib import Path
from typing import Any

import numpy as np

from layerscope._files.checks import reporting_damage
from layerscope._files.onnx_files.parsing import parse_model
from layerscope._files.onnx_files.quantised import dequantised
from layerscope._files.onnx_files.tensors import TensorDecoder
from layerscope._files.onnx_files.torch_names import original_tensors
from layerscope._files.source import TensorSource
from layerscope._files.streamed import Streamed, StreamedSource


def read_onnx(path: Path) -> TensorSource:
    """Open an ONNX model. Quantised weights come with their scales applied."""
    model = parse_model(path)
    found = _Contents(path)
    with reporting_damage(path, TypeError):
        size = model.ByteSize()
        model.DiscardUnknownFields()
        if unknown := size - model.ByteSize():
            found.unread["(unknown fields)"] = f"the installed onnx does not know {unknown:,} bytes"
        found.add_model(model)
        tensors = dequantised(found.tensors, found.nodes)
        original, aliases = original_tensors(tensors, found.nodes)
    files = found.decoder.files
    source = StreamedSource(path, files, tensors, None, found.skipped, found.unread)
    if original.keys() != tensors.keys():
        source._original = StreamedSource(path, files, original, aliases)
    return source


class _Contents:
    """Everything in a model. ``nodes`` are those of the main graph and of the graphs within it."""

    def __init__(self, path: Path) -> None:
        self.decoder = TensorDecoder(path)
        self.tensors: dict[str, Streamed] = {}
        self.skipped: dict[str, str] = {}
        self.unread: dict[str, str] = {}
        self.nodes: list[Any] = []

    def add_model(self, model: Any) -> None:
        self._add_graph(model.graph, "")
        main = list(self.nodes)
        for function in model.functions:
            scope = ".".join(filter(None, (function.domain, function.name, function.overload)))
            for attribute in function.attribute_proto:
                self._add_attribute(attribute, f"{scope}/{attribute.name}", is_data=True)
            self._add_nodes(function.node, f"{scope}/")
        for number, training in enumerate(model.training_info):
            self._add_graph(training.initialization, f"training.{number}.initialization/")
            self._add_graph(training.algorithm, f"training.{number}.algorithm/")
        self.nodes = main

    def _add_graph(self, graph: Any, scope: str) -> None:
        for proto in graph.initializer:
            self._add_tensor(scope + proto.name, proto)
        for proto in graph.sparse_initializer:
            self._add_tensor(scope + proto.values.name, proto)
        self._add_nodes(graph.node, scope)

    def _add_nodes(self, nodes: Any, scope: str) -> None:
        for node in nodes:
            self.nodes.append(node)
            name = scope + next(filter(None, node.output), node.name)
            is_constant = node.op_type == "Constant"
            # Trees and linear models keep what they learned in attributes.
            is_data = is_constant or node.domain == "ai.onnx.ml"
            for attribute in node.attribute:
                own = name if is_constant else f"{name}.{attribute.name}"
                self._add_attribute(attribute, own, is_data)

    def _add_attribute(self, attribute: Any, name: str, is_data: bool) -> None:
        """Add an attribute's tensors. Unless it ``is_data``, a number or a list of integers is a
        setting, such as an axis.
        """
        for field, value in attribute.ListFields():
            if field.name in ("t", "sparse_tensor"):
                self._add_tensor(name, value)
            elif field.name in ("tensors", "sparse_tensors"):
                for number, proto in enumerate(value):
                    self._add_tensor(f"{name}.{number}", proto)
            elif field.name == "g":
                self._add_graph(value, f"{name}/")
            elif field.name == "graphs":
                for number, graph in enumerate(value):
                    self._add_graph(graph, f"{name}.{number}/")
            elif field.name == "floats" or (is_data and field.name in ("f", "i", "ints")):
                dtype = np.float32 if field.name[0] == "f" else np.int64
                self._add(name, Streamed.of(np.array(value, dtype)))
            elif field.name == "s" and not _is_text(value):
                # Compiled models for accelerators are embedded in this way.
                self._add(name, f"it is {len(value):,} bytes of an unknown kind")
            elif is_data and field.name in ("s", "strings"):
                self.skipped[name] = "text"

    def _add_tensor(self, name: str, proto: Any) -> None:
        if hasattr(proto, "indices"):
            self._add(name, self.decoder.sparse(proto, name))
        elif proto.data_type == proto.STRING:
            self.skipped[name] = "text"
        else:
            self._add(name, self.decoder.dense(proto, name))

    def _add(self, name: str, tensor: Streamed | str) -> None:
        if name in self.tensors:
            self.unread[f"{name}#2"] = "another tensor has the same name"
        elif isinstance(tensor, str):
            self.unread[name] = tensor
        else:
            self.tensors[name] = tensor


def _is_text(value: bytes) -> bool:
    return b"\0" not in value and value.decode(errors="ignore").encode() == value
