"""Describes quantised weights and tensors, in the same terms for every framework."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from layerscope._files.source import Array


class Format(NamedTuple):
    """How a layer is quantised.

    Attributes:
        name: Its name, such as ``"int8"``.
        bits: The bits of one weight.
        step: The gap between two codes, as a share of the largest value that has the same scale.
        input_step: The same for the layer's inputs, if it quantises them as it runs.
        per_token: Whether each of the inputs' tokens has its own scale.
        computes_in: The narrowest float format that its kernel may use.
    """

    name: str
    bits: float
    step: float
    input_step: float = 0.0
    per_token: bool = True
    computes_in: str = "float32"

    def disturbed(self, inputs: Array, generator: np.random.Generator) -> Array:
        """Add to a layer's inputs as much noise as quantising them would."""
        if not (self.input_step and inputs.ndim and inputs.size):
            return inputs
        peaks = np.abs(inputs).max(axis=-1 if self.per_token else None, keepdims=True)
        shifts = peaks * self.input_step * generator.uniform(-0.5, 0.5, inputs.shape)
        return np.asarray(inputs + shifts, inputs.dtype)


def integers(bits: int) -> Format:
    """Return the format of evenly spaced codes with this many bits."""
    return Format(f"int{bits}", bits, 1 / max(2 ** (bits - 1) - 1, 1))


class QuantisedWeight(NamedTuple):
    """One quantised weight of a compared model.

    Attributes:
        layer: The path of the layer that holds it.
        own_name: The name that it has in a float layer.
        format: How it is quantised.
        block: The shape of the values that share a scale, where 0 stands for a whole axis. One
            length is that of a run of the flattened weight. No length stands for all of it.
        decode: Returns its values. It is None if they cannot be had.
    """

    layer: str
    own_name: str
    format: Format
    block: tuple[int, ...]
    decode: Callable[[], Array] | None

    def peaks(self, values: Array) -> Array:
        """Return, for each value, the largest size among those that share its scale."""
        peaks: Array = np.abs(values.ravel() if len(self.block) == 1 else values)
        if len(self.block) != peaks.ndim:
            return np.broadcast_to(peaks.max(), values.shape)
        for axis, (block, length) in enumerate(zip(self.block, peaks.shape, strict=True)):
            size = block or length
            largest = np.maximum.reduceat(peaks, np.arange(0, length, size), axis)
            peaks = largest.take(np.arange(length) // size, axis)
        return peaks.reshape(values.shape)


class Grid(NamedTuple):
    """The values that a tensor with a fixed scale can hold, as in static quantisation."""

    step: float
    lowest: float
    highest: float

    def clipped(self, array: Array) -> Array:
        """Bring values into the range."""
        return np.asarray(np.clip(array, self.lowest, self.highest))

    def snapped(self, array: Array) -> Array:
        """Return the nearest values that the tensor can hold."""
        step = np.float32(self.step)
        return np.asarray(np.rint(self.clipped(array) * (1 / step)) * step, array.dtype)
