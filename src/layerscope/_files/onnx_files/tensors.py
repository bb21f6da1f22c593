"""Decodes ONNX's ``TensorProto`` and ``SparseTensorProto``."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from layerscope._files.checks import check_confined, check_expansion, checked_info, damaged
from layerscope._files.onnx_files.parsing import OWN_FILE, onnx_library
from layerscope._files.source import Array, is_numeric
from layerscope._files.streamed import PIECE_ELEMENTS, Streamed, file_pieces

# The bits in an element of each type that is packed, by how its NumPy name begins.
_PACKED = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4": 4, "float6": 6}
_TYPED_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")


class TensorDecoder:
    """Turns one model's tensors into `Streamed` ones. ``files`` are those in which they lie."""

    def __init__(self, path: Path) -> None:
        self._path, self._onnx = path, onnx_library()
        self.files = {path: None}

    def dense(self, proto: Any, name: str) -> Streamed | str:
        """Return a tensor, or the reason why it cannot be read."""
        try:
            dtype = np.dtype(self._onnx.helper.tensor_dtype_to_np_dtype(proto.data_type))
        except KeyError:
            return f"its type {proto.data_type} is unknown to the installed onnx"
        if not is_numeric(dtype) or proto.HasField("segment"):
            return "it is not a whole tensor of numbers"
        info = checked_info(list(proto.dims), dtype, name, self._path)
        bits = _PACKED.get(dtype.name.partition("_")[0], 8 * dtype.itemsize)
        nbytes = -(-info.size * bits // 8)
        if proto.data_location != proto.EXTERNAL:
            if proto.HasField("raw_data"):
                fits = len(proto.raw_data) == nbytes
            else:
                held = sum(len(getattr(proto, field)) for field in _TYPED_FIELDS)
                fits = held in (nbytes if bits < 8 else -1, info.size * (1 + (dtype.kind == "c")))
            if not fits:
                raise damaged(self._path, f"{name!r:.80} does not hold {info.size:,} elements")
            return Streamed.computed(info, lambda: self._onnx.numpy_helper.to_array(proto))
        file, offset = self._locate(proto, name, nbytes)
        if bits >= 8:
            return Streamed(info, file_pieces(file, offset, nbytes, dtype))
        packed = file_pieces(file, offset, nbytes, np.dtype("u1"), PIECE_ELEMENTS * bits // 8)

        def pieces() -> Iterator[Array]:
            for start, piece in zip(range(0, info.size, PIECE_ELEMENTS), packed(), strict=True):
                part = self._onnx.TensorProto(data_type=proto.data_type, raw_data=piece.tobytes())
                part.dims.append(min(PIECE_ELEMENTS, info.size - start))
                yield self._onnx.numpy_helper.to_array(part)

        return Streamed(info, pieces)

    def sparse(self, proto: Any, name: str) -> Streamed | str:
        """Return a sparse tensor's dense values, or the reason why they cannot be read."""
        values, indices = self.dense(proto.values, name), self.dense(proto.indices, name)
        if isinstance(values, str) or isinstance(indices, str):
            return values if isinstance(values, str) else indices
        info = checked_info(list(proto.dims), values.info.dtype, name, self._path)
        check_expansion(sum(file.stat().st_size for file in self.files), info.nbytes, self._path)

        def compute() -> Array:
            places = indices.whole().astype(np.int64)
            if places.ndim == 2:
                places = np.ravel_multi_index(tuple(places.T), info.shape)
            if len(np.unique(places)) != values.info.size or (places < 0).any():
                raise ValueError(f"the indices of {name!r:.80} do not fit its values")
            dense = np.zeros(math.prod(info.shape), info.dtype)
            dense[places] = values.whole()
            return dense

        return Streamed.computed(info, compute)

    def _locate(self, proto: Any, name: str, nbytes: int) -> tuple[Path, int]:
        """Return the file that holds a tensor's bytes, and their offset."""
        place = {entry.key: entry.value for entry in proto.external_data}
        if "location" not in place:
            raise damaged(self._path, f"{name!r:.80} does not say where its values are")
        file = (
            self._path if place["location"] == OWN_FILE else self._path.parent / place["location"]
        )
        if file not in self.files:
            check_confined(file, self._path.parent, self._path)
            self.files[file] = None
        offset, length = int(place.get("offset", 0)), int(place.get("length", nbytes))
        if length != nbytes:
            raise damaged(self._path, f"{name!r:.80} claims {nbytes:,} bytes in {length:,}")
        size = file.stat().st_size
        if not 0 <= offset <= size - nbytes:
            raise damaged(
                file, f"it has {size:,} bytes, and {name!r:.80} claims {offset + nbytes:,}"
            )
        return file, offset
