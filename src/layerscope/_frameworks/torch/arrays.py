"""Converts between PyTorch tensors and NumPy arrays, keeping every bit and sharing memory."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerscope._frameworks.torch.memory import (
    BITS,
    UnreadableError,
    check_readable,
    dtype_name,
    stored_elements,
)
from layerscope._frameworks.torch.quantised import real_values
from layerscope._stats.dtypes import CODES, numpy_dtype


def prepare_formats(tensors: Iterable[Tensor | None]) -> None:
    """Load the NumPy dtypes of these tensors now, so that the first snapshot need not."""
    for name in CODES.keys() & {dtype_name(tensor) for tensor in tensors if tensor is not None}:
        numpy_dtype(name)


def to_array(tensor: Tensor) -> NDArray[Any]:
    """Return a tensor as a NumPy array: a view of its memory where possible, and else a copy.

    Raises `UnreadableError` for a tensor that has no values to read.
    """
    return host_array(as_dense(tensor).cpu())


def to_tensor(array: NDArray[Any]) -> Tensor:
    """Return a tensor that shares an array's memory, also for bfloat16 and float8.

    `torch.from_numpy` does not know those dtypes, so they pass through integers of the same size.
    """
    if not array.dtype.name.startswith(("bfloat", "float8")):
        return torch.from_numpy(array)
    bits = torch.from_numpy(array.view(np.int16 if array.itemsize == 2 else np.uint8))
    return bits.view(getattr(torch, array.dtype.name))


def as_dense(tensor: Tensor) -> Tensor:
    """Return the same values as a detached, strided tensor, or raise `UnreadableError`."""
    tensor = real_values(tensor)
    check_readable(tensor)
    if tensor.is_nested:
        raise UnreadableError("a nested tensor has no single shape")
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.numel() and not tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize:
        stored_elements(tensor)  # Says why there is nothing to read.
    if not (tensor.is_complex() or dtype_name(tensor) in CODES):
        raise UnreadableError(f"the dtype {dtype_name(tensor)} is not supported")
    return tensor.as_subclass(Tensor).resolve_conj().resolve_neg()


def host_array(tensor: Tensor) -> NDArray[Any]:
    """Return a NumPy view of a CPU tensor that `as_dense` gave."""
    # Unlike DLPack, `Tensor.numpy` would forbid the tensor's storage ever to be resized.
    if tensor.is_complex():
        return np.from_dlpack(tensor.to(torch.promote_types(tensor.dtype, torch.complex64)))
    return np.from_dlpack(tensor.view(BITS[tensor.itemsize])).view(numpy_dtype(dtype_name(tensor)))
