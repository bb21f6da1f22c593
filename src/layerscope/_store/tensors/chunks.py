"""Cuts a tensor into chunks, with scratch memory for one at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from layerscope._store.tensors.layout import Shape, choose_chunk_shape, chunk_grid, zarr_dtype

_HASH_BLOCK_BYTES = 4 << 20


def flat_blocks(array: NDArray[Any], chunk_shape: Shape) -> Iterator[tuple[Shape, NDArray[Any]]]:
    """Yield each chunk's position, and its values in Zarr's type, without padding."""
    dtype = zarr_dtype(array.dtype.name)
    if dtype.name != array.dtype.name:
        array = array.view(dtype.name)
    for position in chunk_grid(array.shape, chunk_shape):
        sides = zip(position, chunk_shape, strict=True)
        index: Any = (*(slice(at * side, (at + 1) * side) for at, side in sides), ...)
        block = array[index]
        yield position, np.ascontiguousarray(block, dtype).reshape(-1)


def content_hash(array: NDArray[Any]) -> str:
    """Hash the type, the shape and the values in C order, whatever the strides."""
    digest = xxhash.xxh3_128(f"{array.dtype.name}{array.shape}".encode())
    chunk_shape = choose_chunk_shape(array.shape, array.itemsize, _HASH_BLOCK_BYTES)
    for _, block in flat_blocks(array, chunk_shape):
        digest.update(block.view(np.uint8).data)
    return digest.hexdigest()
