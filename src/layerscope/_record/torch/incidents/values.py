"""Copies of a call's tensors and arrays, and weak references to those that are too large to copy.

A copy takes only as much memory as the original, even if that is expanded or sparse.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from torch import Tensor

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.arrays import to_array, to_tensor
from layerscope._frameworks.torch.memory import UnreadableError, check_readable, is_sparse
from layerscope._frameworks.torch.quantised import quantised
from layerscope._stats.dtypes import NAMES, numpy_dtype
from layerscope._stats.sampling import scattered
from layerscope._stats.strides import span, strides_of
from layerscope._store.incidents import Sparse

_SAMPLED_ELEMENTS = 1024
_COMPRESSED = ("sparse_csr", "sparse_csc")

Value = Tensor | NDArray[Any]


class RawCopy(NamedTuple):
    """The bytes of a small plain tensor, which are quicker to take than a clone."""

    data: bytes
    code: int
    shape: tuple[int, ...]


def is_storable(tensor: Tensor) -> bool:
    """Return whether a tensor's values can be read and saved in an incident."""
    if type(tensor) is not Tensor or tensor.is_meta:
        try:
            check_readable(tensor)
        except UnreadableError:
            return False
    return not (tensor.is_nested or tensor.is_quantized or quantised(tensor))


def bytes_of(value: Value) -> int:
    """Return how many bytes `copy_of` would allocate for this value."""
    if isinstance(value, Tensor) and is_sparse(value):
        return sum(map(bytes_of, _sparse_parts(value)))
    if isinstance(value, Tensor) and value.layout is not torch.strided:
        return value.numel() * value.itemsize
    shape, strides = _distinct_form(value)
    return min(prod(shape), span(shape, strides)) * value.itemsize


def copy_of(value: Value, device: str | None = None) -> Any:
    """Return a copy that is expanded wherever the original is, and shares no memory with it."""
    if isinstance(value, Tensor) and value.layout is not torch.strided:
        return value.clone().to(device)
    shape, strides = _distinct_form(value)
    length = span(shape, strides)
    overlaps = prod(shape) > length
    if isinstance(value, Tensor):
        if overlaps:
            memory = _clone(value.as_strided([length], [1]), device)
            return memory.as_strided(value.shape, strides)
        return _clone(value.as_strided(shape, strides), device).expand(value.shape)
    if overlaps and min(strides) >= 0:
        flat = as_strided(value, [length], [value.itemsize]).copy()
        return np.ndarray(value.shape, value.dtype, flat.view(np.uint8), 0, value.strides)
    distinct: Any = (*map(slice, shape), ...)
    return np.broadcast_to(value[distinct].copy(), value.shape)


def _clone(tensor: Tensor, device: str | None) -> Tensor:
    if type(tensor) is Tensor and tensor.is_cpu and device in (None, "cpu"):
        # PyTorch would copy with OpenMP, which hangs in a process that was forked after using it.
        with suppress(UnreadableError):
            if tensor.dtype is not torch.complex32:  # NumPy would widen it.
                return to_tensor(to_array(tensor).copy(order="K"))
    return tensor.to(device, copy=True)


def to_stored(value: Value | RawCopy) -> NDArray[Any] | Sparse:
    """Return a value as the NumPy array, or the sparse parts, that an incident file holds."""
    if isinstance(value, RawCopy):
        return np.frombuffer(value.data, numpy_dtype(NAMES[value.code])).reshape(value.shape)
    if not isinstance(value, Tensor):
        return value
    value = value.detach()
    if is_sparse(value):
        indices, values = internals.sparse_parts(value.to_sparse_coo())
        layout = str(value.layout).removeprefix("torch.")
        return Sparse(to_array(indices), to_array(values), tuple(value.shape), layout)
    # A plain move to the host would write an expanded view out in full.
    return to_array(
        copy_of(value, "cpu") if bytes_of(value) < value.numel() * value.itemsize else value
    )


def from_stored(stored: NDArray[Any] | Sparse, device: torch.device | str) -> Tensor:
    """Return a value from an incident file as a tensor on this device."""
    if not isinstance(stored, Sparse):
        tensor = to_tensor(stored)
        return tensor if torch.device(device).type == "cpu" else copy_of(tensor, str(device))
    parts = to_tensor(stored.indices), to_tensor(stored.values)
    tensor = torch.sparse_coo_tensor(*parts, stored.shape, check_invariants=True).coalesce()
    if stored.layout in _COMPRESSED:
        tensor = tensor.to_sparse(layout=getattr(torch, stored.layout))
    return tensor.to(device)


class WeakInput:
    """A weak reference to an input that was too large to copy, which can tell if it has changed.

    ``find()`` returns the input for as long as something else holds its memory, and then None.
    """

    def __init__(self, value: Value) -> None:
        self.find = _finder(value)
        self._counter: Tensor | None = None
        if isinstance(value, Tensor) and value.layout is torch.strided and not value.is_inference():
            # A detached tensor shares the version counter, and keeps it when its data is replaced.
            self._counter = value.detach()
            self._counter.data = value.new_empty(0)
        self._state = self._read_state(value)

    def has_changed(self, value: Value) -> bool:
        """Return whether the input has been written to since this reference was made."""
        return self._read_state(value) != self._state

    def _read_state(self, value: Value) -> tuple[int, bytes]:
        """Return the input's version counter, and on the CPU a sample of its bytes."""
        version = 0 if self._counter is None else internals.version(self._counter)
        if isinstance(value, Tensor) and not (value.is_cpu and value.layout is torch.strided):
            return version, b""
        # A write through NumPy, or by another process, does not change the version counter.
        array = to_array(value) if isinstance(value, Tensor) else value
        return version, array.flat[
            scattered(min(_SAMPLED_ELEMENTS, array.size), array.size)
        ].tobytes()


def _finder(value: Value) -> Callable[[], Value | None]:
    """Return a function that gives the value while its memory exists, and None afterwards."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_conj():
        return weakref.ref(value)
    # The tensor object is often freed while its storage lives on, in the graph or a larger batch.
    memory, dtype = weakref.ref(value.untyped_storage()), value.dtype
    form = value.storage_offset(), value.shape, value.stride()
    size = value.untyped_storage().nbytes()

    def find() -> Tensor | None:
        storage = memory()
        if storage is None or storage.nbytes() < size:
            return None
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *form)

    return find


def _distinct_form(value: Value) -> tuple[list[int], list[int]]:
    """Return the shape with each broadcast axis reduced to one element, and the strides."""
    strides = list(value.stride()) if isinstance(value, Tensor) else strides_of(value)
    sizes = zip(value.shape, strides, strict=True)
    return [size if stride else min(size, 1) for size, stride in sizes], strides


def _sparse_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    tensor = tensor.detach()
    if tensor.is_sparse:
        return internals.sparse_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
