"""Unpacks values of under a byte, as PyTorch and safetensors store them: the lowest bits first."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from layerscope._files.source import Array, TensorInfo, TensorSource


def unpack_bits(packed: Array, bits: int) -> Array:
    """Return the codes in an array of bytes, flat and each in a byte of its own."""
    codes: Array = packed.reshape(-1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
    codes &= (1 << bits) - 1
    return codes.reshape(-1)


def float4_dtype() -> np.dtype[Any]:
    """Return the dtype of float4 values, each in a byte of its own."""
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.float4_e2m1fn)
    return dtype


def float4_info(packed: tuple[int, ...]) -> TensorInfo:
    """Return the form of the float4 values in bytes of this shape. The last axis doubles."""
    *leading, last = packed or (1,)
    return TensorInfo((*leading, 2 * last), float4_dtype())


def unpack_float4(packed: Array) -> Array:
    """Return the float4 values in an array of bytes."""
    shape, dtype = float4_info(packed.shape)
    return unpack_bits(packed, 4).view(dtype).reshape(shape)


class Float4Source(TensorSource):
    """Another source, in which the tensors that ``packed`` describes are bytes of float4 values."""

    def __init__(self, source: TensorSource, packed: Mapping[str, TensorInfo]) -> None:
        infos = {name: packed.get(name, source.info(name)) for name in source}
        super().__init__(source.description, infos, source.aliases, source.skipped, source.unread)
        self._source, self._packed, self._files = source, packed, source._files

    def _read(self, name: str) -> Array:
        values = self._source[name]
        if name in self._packed:
            return unpack_float4(values).reshape(self.info(name).shape)
        return values

    def _read_blocks(self, name: str, elements: int) -> Iterator[Array]:
        for block in self._source._blocks(name, elements):
            if name not in self._packed:
                yield block
                continue
            values = unpack_float4(block)
            yield from (values[at : at + elements] for at in range(0, values.size, elements))
