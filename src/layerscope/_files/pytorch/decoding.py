"""Decodes the parts of sparse and quantised tensors in NumPy.

Each decoder rounds where its library does, so that a file is identical to the tensor in memory.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from layerscope._files.source import Array, TensorInfo

_Decoder = Callable[[TensorInfo, Mapping[str, Any]], Array]


def affine(codes: Array, scale: Array, zero: Array, axis: int | None) -> Array:
    """Decode a tensor of ``torch.quantize_per_tensor``, or with an axis, of ``_per_channel``."""
    if axis is None:
        shifted = (codes.astype(np.int64) - int(zero.item())).astype(np.float32)
        return np.asarray(shifted * np.float32(scale.item()))
    shape = [-1 if other == axis else 1 for other in range(codes.ndim)]
    shifted = codes.astype(np.float32) - zero.astype(np.float32).reshape(shape)
    return np.asarray(shifted * scale.reshape(shape), np.float32)


def dense(layout: str, info: TensorInfo, *parts: Array) -> Array:
    """Decode a sparse tensor of any layout, from its indices and then its values."""
    if any(indices.size and indices.min() < 0 for indices in parts[:-1]):
        raise ValueError("a sparse tensor has a negative index")
    whole = np.zeros(info.shape, info.dtype)
    if layout == "torch.sparse_coo":
        indices, values = parts
        # The extra axis serves a tensor with no sparse one. Repeated indices add up.
        np.add.at(whole[None], (np.zeros(len(values), int), *indices), values)
        return whole
    starts, others, values = parts
    batch = starts.shape[:-1]
    is_blocked, by_column = layout.endswith(("bsr", "bsc")), layout.endswith("c")
    for at in np.ndindex(batch):
        counts, matrix = np.diff(starts[at]), whole[at]
        if counts.sum() != others.shape[-1] or (counts > others.shape[-1]).any():
            raise ValueError("a sparse tensor's indices do not fit its values")
        if is_blocked:
            (rows, columns, *rest), (high, wide) = matrix.shape, values[at].shape[1:3]
            matrix = matrix.reshape(rows // high, high, columns // wide, wide, *rest).swapaxes(1, 2)
        places = np.repeat(np.arange(len(counts)), counts), others[at]
        np.add.at(matrix, places[::-1] if by_column else places, values[at])
    return whole


def _blocks(info: TensorInfo, codes: Array, block: Any) -> tuple[Array, list[int]]:
    """Give each axis of the codes one for the blocks and one within them, and the scales' shape."""
    counts = [length // size for length, size in zip(info.shape, block, strict=True)]
    split = [length for pair in zip(counts, block, strict=True) for length in pair]
    return codes.reshape(split), [length for count in counts for length in (count, 1)]


def _integers(info: TensorInfo, parts: Mapping[str, Any]) -> Array:
    codes, shape = _blocks(info, parts["qdata"], parts["block_size"])
    values = codes.astype(info.dtype)
    if (zero := parts.get("zero_point")) is not None:
        values -= zero.reshape(shape).astype(info.dtype)
    scaled = values.astype(np.float32) * parts["scale"].reshape(shape).astype(np.float32)
    return np.asarray(scaled, info.dtype).reshape(info.shape)


def _float8(info: TensorInfo, parts: Mapping[str, Any]) -> Array:
    scale = parts["scale"].astype(np.float32)
    counts = (1,) * (len(info.shape) - scale.ndim) + scale.shape
    block = [length // count for length, count in zip(info.shape, counts, strict=True)]
    codes, shape = _blocks(info, parts["qdata"], block)
    return np.asarray(codes.astype(np.float32) * scale.reshape(shape), info.dtype).reshape(
        info.shape
    )


def _nf4(info: TensorInfo, parts: Mapping[str, Any]) -> Array:
    factors, packed = parts["quantization_factor"], parts["quantized_data"]
    scales = parts["quantized_scalers"].reshape(len(factors), -1).astype(factors.dtype)
    scales = (scales / factors[:, None]).astype(info.dtype).reshape(-1, 1) + parts["scaler_mean"]
    values = parts["nf4"][np.stack([packed >> 4, packed & 15], -1)].reshape(len(scales), -1)
    return np.asarray(values * scales, info.dtype).reshape(info.shape)


# For each of torchao's classes, its decoder and the attributes that are the decoder's tensors.
_TORCHAO: dict[str, tuple[_Decoder, tuple[str, ...]]] = {
    "Int8Tensor": (_integers, ("qdata", "scale", "zero_point")),
    "IntxUnpackedToInt8Tensor": (_integers, ("qdata", "scale", "zero_point")),
    "Float8Tensor": (_float8, ("qdata", "scale")),
    "NF4Tensor": (
        _nf4,
        ("quantized_data", "quantized_scalers", "quantization_factor", "scaler_mean", "nf4"),
    ),
}


def torchao_layout(
    kind: str, members: Mapping[str, Any]
) -> tuple[_Decoder, tuple[str, ...]] | None:
    """Return how to decode an instance of a class with these attributes, if that is known."""
    layout = _TORCHAO.get(kind.rpartition(".")[2]) if kind.startswith("torchao.") else None
    # Earlier versions have classes of the same names with other attributes.
    return layout if layout and {*layout[1]} - {"zero_point"} <= members.keys() else None
