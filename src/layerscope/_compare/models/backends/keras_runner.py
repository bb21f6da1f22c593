"""Runs a Keras model, on any backend, for a comparison."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import keras

from layerscope._compare.models.formats import Format, QuantisedWeight, integers
from layerscope._compare.models.runner import (
    Arguments,
    LayerListener,
    ModelLayer,
    ModelWeight,
    Runner,
    epsilon_setting,
    is_float,
    parameter_names,
)
from layerscope._errors import UnsupportedError, UsageError
from layerscope._frameworks.keras import internals
from layerscope._frameworks.keras.structure import ModelStructure
from layerscope._frameworks.patches import Patches

# These calls end with the layer's activation function.
_FUSING = {
    getattr(keras.layers, name).call
    for name in (
        "Dense",
        "EinsumDense",
        "Conv2D",
        "Conv2DTranspose",
        "DepthwiseConv2D",
        "SeparableConv2D",
    )
}


class KerasRunner(Runner):
    """Runs a Keras model for inference, with each layer's ``call`` wrapped for one pass.

    A layer's built-in activation function is reported as a layer of its own, since other frameworks
    keep it apart.
    """

    def __init__(self, model: Any, side: str) -> None:
        backend = keras.backend.backend()
        if backend not in ("tensorflow", "jax", "torch"):
            raise UnsupportedError(f"Keras's {backend} backend is not supported. Choose another.")
        if not model.built:
            raise UsageError(f"The {side} has no weights yet. Build it, or call it once, first.")
        super().__init__(model)
        self._structure = ModelStructure({"": model})
        self.tensors = import_module(f"layerscope._compare.models.backends.{backend}_tensors")
        self.shape_errors = (ValueError, TypeError, RuntimeError)
        if backend == "tensorflow":
            self.shape_errors += (sys.modules[backend].errors.OpError,)
        slots = [
            slot for slot in self._structure.variables.values() if is_float(slot.variable.dtype)
        ]
        self._variables = {slot.names[0]: slot.variable for slot in slots}
        self.weights = {
            slot.names[0]: ModelWeight(
                tuple({owner.path: None for owner in slot.owners}),
                slot.variable.name,
                slot.variable.value,
                trainable=slot.kind == "weight",
            )
            for slot in slots
        }
        layers = self._structure.layers.values()
        self.quantised = [_quantised(e.path, e.layer) for e in layers if _is_quantised(e.layer)]

    def argument_names(self) -> list[str]:
        inputs = getattr(self.model, "inputs", None)
        return [one.name for one in inputs] if inputs else parameter_names(self.model.call)

    def run(self, arguments: Arguments, weights: Mapping[str, Any], listener: LayerListener) -> Any:
        with ExitStack() as stack:
            patches = Patches()
            stack.callback(patches.undo)
            for entry in list(self._structure.layers.values())[1:]:
                layer = entry.layer
                called = ModelLayer(entry.path, type(layer).__name__, epsilon_setting(layer))
                fused = layer.activation if type(layer).call in _FUSING else None
                if fused is keras.activations.linear:
                    fused = None
                if fused is not None:
                    stack.enter_context(_without_activation(layer))
                method = "quantized_call" if getattr(layer, "quantization_mode", None) else "call"
                patches.wrap(layer, method, partial(self._call, listener, called, fused))
            # Updates of statistics and seeds stay in the scope.
            swapped = [(self._variables[name], tensor) for name, tensor in weights.items()]
            stack.enter_context(keras.StatelessScope(swapped))
            args, kwargs = self._packed(*arguments)
            return self.model(*args, **kwargs)

    def _call(
        self,
        listener: LayerListener,
        layer: ModelLayer,
        fused: Any,
        call: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Call a layer, and then its ``fused`` activation function, and report each."""
        args, kwargs = self._with_masks((args, kwargs), listener.enter(layer, (args, kwargs)))
        output = call(*args, **kwargs)
        output = self._with_masks(output, listener.leave(layer, output))
        if fused is None:
            return output
        return self._call(listener, layer._replace(fused=True), None, fused, output)

    def _with_masks(self, old: Any, new: Any) -> Any:
        """Give replaced tensors the Keras masks of those that they replace."""
        before = dict(self.tensors.leaves(old))
        for leaf, tensor in self.tensors.leaves(new):
            internals.copy_mask(before[leaf], tensor)
        return new

    def _packed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Pack several inputs into the one list or dict that most Keras models take."""
        names = parameter_names(self.model.call)
        if set(names[1:]) - {"training", "mask", "kwargs"} or names == ["args", "kwargs"]:
            return args, kwargs
        if len(args) > 1:
            return (list(args),), kwargs
        return (args, kwargs) if args or names[0] in kwargs else ((kwargs,), {})


def _is_quantised(layer: Any) -> bool:
    # A parent shares its children's policy, but has no scale of its own.
    scales = ("kernel_scale", "embeddings_scale")
    return bool(getattr(layer, "quantization_mode", None)) and any(
        hasattr(layer, s) for s in scales
    )


def _quantised(path: str, layer: Any) -> QuantisedWeight:
    """Describe the kernel or the table of a quantised layer."""
    name = "kernel" if hasattr(layer, "kernel_scale") else "embeddings"
    if (view := internals.quantised_weight(layer)) is None:
        return QuantisedWeight(path, name, Format(layer.quantization_mode, 0, 0), (), None)
    lowest, highest = view.scheme.code_range
    found = integers(math.ceil(math.log2(highest - lowest + 1)))
    if getattr(layer, "inputs_quantizer", None):
        # An einsum's inputs may share their scale over several axes.
        found = found._replace(input_step=integers(8).step, per_token=len(view.shape) == 2)
    block: tuple[int, ...] = ()
    is_matrix = len(view.shape) == 2 and view.permutation is None and view.axis is not None
    if is_matrix and layer.quantization_mode in ("int8", "int4"):
        length = view.scheme.group_size or 0
        block = (1, length) if view.axis % 2 else (length, 1)
    return QuantisedWeight(
        path, name, found, block, lambda: keras.ops.convert_to_numpy(view.dequantize("float32"))
    )


@contextmanager
def _without_activation(layer: Any) -> Iterator[None]:
    """Switch a layer's activation function off, unseen by Keras's tracking of attributes."""
    attributes = vars(layer)
    before = attributes.get("activation")
    attributes["activation"] = keras.activations.linear
    try:
        yield
    finally:
        del attributes["activation"]
        if before is not None:
            attributes["activation"] = before
