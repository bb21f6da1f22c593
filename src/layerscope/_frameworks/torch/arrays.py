"""Shows a tensor to NumPy, bit for bit."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerscope._frameworks.torch.memory import UnreadableError, check_readable, dtype_name, locate
from layerscope._summary.formats import CODES, numpy_dtype

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def prepare_formats(tensors: Iterable[Tensor | None]) -> None:
    """Load what NumPy needs for these dtypes now, rather than in the first snapshot."""
    for name in CODES.keys() & {dtype_name(tensor) for tensor in tensors if tensor is not None}:
        numpy_dtype(name)


def to_array(tensor: Tensor) -> NDArray[Any]:
    """Return a view of the tensor's own memory where that is possible, and else a copy."""
    check_readable(tensor)
    if tensor.is_nested:
        raise UnreadableError("a nested tensor has no single shape")
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.numel() and not tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize:
        locate(tensor)  # Says why there is nothing to read.
    tensor = tensor.as_subclass(Tensor).resolve_conj().resolve_neg().cpu()
    # Unlike DLPack, `Tensor.numpy` would forbid the tensor's storage ever to be resized.
    if tensor.is_complex():
        return np.from_dlpack(tensor.to(torch.promote_types(tensor.dtype, torch.complex64)))
    if dtype_name(tensor) not in CODES:
        raise UnreadableError(f"the dtype {dtype_name(tensor)} is not supported")
    return np.from_dlpack(tensor.view(_BITS[tensor.itemsize])).view(numpy_dtype(dtype_name(tensor)))
