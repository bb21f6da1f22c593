"""How tensors lie in Zarr arrays: a slot on the first axis each, cut into chunks."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from layerscope._errors import UnsupportedError
from layerscope._store.tensors import codecs
from layerscope._store.tensors.settings import Compression
from layerscope._summary.formats import NAMES

Shape = tuple[int, ...]

_ZARR_TYPES = {
    name: {"bfloat16": "uint16"}.get(name, "uint8" if name.startswith("float8") else name)
    for name in (*NAMES, "complex64", "complex128")
}
GROUP_METADATA = json.dumps({"zarr_format": 3, "node_type": "group", "attributes": {}}).encode()


class Stored(NamedTuple):
    """One tensor's values in the store. Any number of index rows can share them."""

    array: str
    slot: int
    dtype: str
    shape: Shape
    chunk_shape: Shape
    compression: str
    hash: str
    stored_bytes: int

    def chunk_keys(self, store: str) -> Iterator[str]:
        for position in chunk_grid(self.shape, self.chunk_shape):
            yield chunk_key(self.array, self.slot, position, store)


class Place(NamedTuple):
    """A tensor is ``parts`` blocks joined along the first axis. This is a box in one of them."""

    offset: Shape
    # The block's shape, or -1 on every axis if nobody knows where the box lies.
    full_shape: Shape
    part: int = 0
    parts: int = 1

    @classmethod
    def whole(cls, shape: Shape) -> "Place":
        return cls((0,) * len(shape), shape)


def zarr_dtype(name: str) -> np.dtype[Any]:
    """Return the type in which Zarr holds these values; for bfloat16 and float8, their bits."""
    if name not in _ZARR_TYPES:
        raise UnsupportedError(
            f"A tensor of type {name} cannot be stored. The types are {', '.join(_ZARR_TYPES)}."
        )
    return np.dtype(_ZARR_TYPES[name]).newbyteorder("<")


def array_label(number: int, name: str) -> str:
    """The number keeps arrays apart, so the rest only has to be safe and recognisable."""
    return f"{number:04d}-{re.sub(r'[^A-Za-z0-9_.]+', '_', name[-80:])}".rstrip(".-")


def choose_chunk_shape(shape: Shape, item_bytes: int, chunk_bytes: int) -> Shape:
    """Return chunks that follow each other in C order, each of at most ``chunk_bytes``."""
    room = max(chunk_bytes // item_bytes, 1)
    sides = []
    for length in reversed(shape):
        length = max(length, 1)
        # Even parts, since Zarr pads the last one to the full size.
        parts = math.ceil(length / room)
        sides.append(math.ceil(length / parts))
        room = max(room // length, 1)
    return tuple(reversed(sides))


def chunk_grid(shape: Shape, chunk_shape: Shape) -> Iterator[Shape]:
    counts = (math.ceil(length / side) for length, side in zip(shape, chunk_shape, strict=True))
    return itertools.product(*map(range, counts))


def chunk_key(array: str, slot: int, position: Sequence[int], store: str) -> str:
    return f"{array}/" + _separator(store).join(map(str, ("c", slot, *position)))


def array_metadata(
    stored: Stored, slots: int, compression: Compression, attributes: dict[str, Any], store: str
) -> bytes:
    dtype = zarr_dtype(stored.dtype)
    # xarray wants one length for each dimension's name in a group.
    number = stored.array.rpartition("/")[2].partition("-")[0]
    axes = ["slot", *(f"dim_{axis}" for axis in range(len(stored.shape)))]
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [slots, *stored.shape],
        "data_type": dtype.name,
        "chunk_grid": {
            "name": "regular",
            "configuration": {"chunk_shape": [1, *stored.chunk_shape]},
        },
        "chunk_key_encoding": {
            "name": "default",
            "configuration": {"separator": _separator(store)},
        },
        "fill_value": {"b": False, "f": "NaN", "c": ["NaN", "NaN"]}.get(dtype.kind, 0),
        "codecs": codecs.describe(compression, dtype.itemsize),
        "dimension_names": [f"{axis}_{number}" for axis in axes],
        "attributes": attributes | {"tensor_dtype": stored.dtype},
    }
    return json.dumps(metadata, separators=(",", ":")).encode()


def _separator(store: str) -> str:
    # Icechunk takes only slashes. In plain files, they would cost a folder or two for each chunk.
    return "." if store == "zarr" else "/"
