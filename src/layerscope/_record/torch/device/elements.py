"""Gives access to a tensor's elements on its own device, without making a large copy.

Elements are taken in the same order as in the CPU kernel, so that both paths draw the same sample.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.device_streams import DeviceStream, widest_real
from layerscope._frameworks.torch.memory import (
    BITS,
    UnreadableError,
    dtype_name,
    is_packed,
    locate_plain,
    stored_elements,
)
from layerscope._stats.dtypes import CODES, FLOAT32
from layerscope._stats.sampling import unit_probes, unit_starts
from layerscope._stats.strides import is_inflated, pieces


class UnitLayout(NamedTuple):
    """The number of a tensor's units (features or channels), and the stride between them."""

    number: int = 0
    stride: int = 0


def elements_of(tensor: Tensor, unit_axis: int | None = None) -> tuple[Tensor, UnitLayout]:
    """Return a view of a tensor's stored elements in memory order, and where its units lie in it.

    The implied zeros of a sparse tensor are left out.
    """
    if plain := locate_plain(tensor, anywhere=True):
        if unit_axis is None or len(shape := plain[3]) < 2 or not plain[2]:
            return tensor.detach(), UnitLayout()
        axis = unit_axis % len(shape)
        return tensor.detach(), UnitLayout(shape[axis], prod(shape[axis + 1 :]))
    has_units = tensor.layout is torch.strided and not tensor.is_nested
    values = stored_elements(_without_repeats(tensor) if tensor.is_sparse else tensor)
    if not (values.is_complex() or dtype_name(values) in CODES):
        raise UnreadableError(f"the dtype {dtype_name(values)} is not supported")
    values = values.resolve_neg()
    order = list(range(values.ndim))
    if not values.is_contiguous() and is_packed(values):
        order.sort(key=values.stride, reverse=True)
        values = values.permute(order)
    if unit_axis is None or values.ndim < 2 or not (has_units and values.numel()):
        return values, UnitLayout()
    axis = order.index(unit_axis % values.ndim)
    return values, UnitLayout(values.size(axis), prod(values.shape[axis + 1 :]))


def format_of(values: Tensor) -> str:
    """Return the dtype name for the tensor's row. Complex numbers are summarised by magnitude."""
    if values.is_complex():
        return "float64" if values.dtype is torch.complex128 else "float32"
    return dtype_name(values)


def widened(values: Tensor) -> Tensor:
    """Return the values in the precision in which they are summed, which is at least float32."""
    if values.is_complex():
        return values.to(torch.promote_types(values.dtype, torch.complex64))
    narrow = CODES[dtype_name(values)] <= FLOAT32
    return values.to(torch.float32 if narrow else widest_real(values.device))


def reals(values: Tensor) -> Tensor:
    """Return the widened values, with complex numbers replaced by their magnitudes."""
    values = widened(values)
    return values.abs() if values.is_complex() else values


def floats(values: Tensor) -> Tensor:
    """Return the `reals`, but leave float16 and bfloat16 as they are."""
    return values if values.dtype in (torch.float16, torch.bfloat16) else reals(values)


def chunks(values: Tensor, most: int) -> Iterator[Tensor]:
    """Yield views of at most ``most`` elements, which together cover the tensor."""
    if values.is_contiguous():
        yield from values.view(-1).split(most)
    elif (each := values.numel() // len(values)) <= most:
        yield from values.split(most // each)
    else:
        for row in values.unbind():
            yield from chunks(row, most)


def distinct(stream: DeviceStream, values: Tensor) -> Iterator[tuple[Tensor, int]]:
    """Yield parts of a tensor's memory, each with the number of times that the tensor repeats it.

    This keeps an expanded tensor from being written out in full.
    """
    if not is_inflated(values.shape, values.stride()):
        yield values, 1
        return
    for shape, strides, columns, times in pieces(values.shape, values.stride()):
        memory = values.as_strided(shape, strides)
        if columns is not None:
            memory = _as_bits(memory).index_select(-1, stream.upload(columns)).view(values.dtype)
        yield memory, times


def take(values: Tensor, places: Tensor) -> Tensor:
    """Return the elements at these flat indices, for any dtype. MPS has no `torch.take`."""
    if values.is_contiguous():
        return _as_bits(values).view(-1)[places].view(values.dtype)
    indices = []
    for size in values.shape[:0:-1]:
        indices.append(places % size)
        places = places // size
    return _as_bits(values)[places, *indices[::-1]].view(values.dtype)


def stack(rows: Sequence[Tensor]) -> Tensor:
    """Stack tensors of one shape and any dtype into the rows of a new tensor."""
    if len(rows) == 1:
        return rows[0][None]
    return torch.stack([_as_bits(row) for row in rows]).view(rows[0].dtype)


@lru_cache(maxsize=256)
def positions(stream: DeviceStream, choose: Callable[..., NDArray[Any]], *sizes: int) -> Tensor:
    """Return the array ``choose(*sizes)`` on the device, to which it is uploaded only once."""
    return stream.upload(choose(*sizes))


def unit_positions(stream: DeviceStream, count: int, units: UnitLayout) -> Tensor:
    """Return the flat indices that are checked for activity, with one row for each watched unit."""
    return positions(stream, unit_starts, *units) + positions(stream, unit_probes, count, *units)


def _as_bits(values: Tensor) -> Tensor:
    """View the values as integers, since float8 and wide unsigned types lack most operations."""
    return values if values.is_complex() else values.view(BITS[values.itemsize])


def _without_repeats(tensor: Tensor) -> Tensor:
    """Return a sparse tensor's values with those of equal index added up, padded with zeros.

    ``coalesce`` would wait for the device to learn the size of its result.
    """
    indices, values = internals.sparse_parts(tensor.detach())
    if tensor.is_coalesced() or not len(values):
        return values
    keys = indices.new_zeros(len(values))
    for index, size in zip(indices, tensor.shape, strict=False):
        keys = keys * size + index
    keys, order = keys.sort()
    ranks = (keys.diff(prepend=keys[:1]) != 0).cumsum(0)
    slots = torch.empty_like(ranks).scatter_(0, order, ranks)
    most = min(len(values), prod(tensor.shape[: len(indices)]))
    return values.new_zeros(most, *values.shape[1:]).index_add_(0, slots, values)
