"""Gives the statistics kernel the address of a tensor's elements, in one block of host memory.

An ordinary CPU tensor is read where it is. Any other is first copied into such a block.
"""

from collections.abc import Sequence
from math import prod
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from layerscope._frameworks.torch import internals
from layerscope._stats.dtypes import CODES

# A tensor that owns the memory, then the elements' address, format code and count.
Elements = tuple[Tensor, int, int, int]

# By item size, an integer dtype through which any tensor's bits can be viewed.
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CODES = {getattr(torch, name): code for name, code in CODES.items() if hasattr(torch, name)}
_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in _CODES}
PLAIN = (Tensor, nn.Parameter)
# An address this high cannot be a mere offset, which saves asking for the offset.
_BEYOND_ANY_OFFSET = 1 << 40
_dtype_of, _is_on_cpu = attrgetter("dtype"), attrgetter("is_cpu")


class UnreadableError(Exception):
    """Raised for a tensor whose values cannot be read. The message says why."""


def locate_plain(tensor: Tensor, anywhere: bool = False) -> tuple[int, int, int, torch.Size] | None:
    """Return the address, dtype code, element count and shape of a contiguous CPU tensor.

    Any other tensor gives None. This runs for every recorded tensor, between two layers, where the
    processor's caches are cold and each call into PyTorch costs microseconds. So it makes as few
    calls as it can, and finds sparse, nested and wrapped tensors by the errors that they raise.
    With ``anywhere``, the tensor may be on any device.
    """
    if type(tensor) not in PLAIN or not (anywhere or tensor.is_cpu):
        return None
    try:
        code, address, shape = _CODES[tensor.dtype], tensor.data_ptr(), tensor.shape
    except (KeyError, RuntimeError):
        return None
    if address < _BEYOND_ANY_OFFSET and address <= 8 * tensor.storage_offset():
        return None  # Where the storage has been freed, the address is only the offset.
    count = prod(shape)
    # A lazily negated view skips elements, so it is contiguous only if it has just one.
    if not tensor.is_contiguous() or (count == 1 and tensor.is_neg()):
        return None
    return address, code, count, shape


def locate_all_plain(tensors: Sequence[Any]) -> list[tuple[int, int, int]] | None:
    """Return the address, dtype code and element count of each tensor, if all are plain.

    It is `locate_plain` for a list, with no Python call for each. None means that they have to be
    located one by one, as when one of them is None or is not a contiguous CPU tensor.
    """
    if not (tensors and set(map(type, tensors)).issubset(PLAIN) and all(map(_is_on_cpu, tensors))):
        return None
    try:
        addresses = list(map(Tensor.data_ptr, tensors))
        codes = list(map(_CODES.__getitem__, map(_dtype_of, tensors)))
        is_usual = all(map(Tensor.is_contiguous, tensors)) and not any(map(Tensor.is_neg, tensors))
    except (KeyError, RuntimeError):
        return None
    if min(addresses) < _BEYOND_ANY_OFFSET:
        offsets = map(Tensor.storage_offset, tensors)
        is_usual &= all(at > 8 * offset for at, offset in zip(addresses, offsets, strict=True))
    return (
        list(zip(addresses, codes, map(Tensor.numel, tensors), strict=True)) if is_usual else None
    )


def locate(tensor: Tensor) -> Elements:
    """Return where any tensor's elements lie, copying them to the host if need be.

    A sparse tensor's implied zeros are left out. The caller must hold the tensor in the result for
    as long as it uses the address.
    """
    if plain := locate_plain(tensor):
        return tensor, *plain[:3]
    dense = _packed_on_host(tensor)
    return dense, _address(dense), _CODES[dense.dtype], dense.numel()


def dtype_name(of: Tensor | torch.dtype) -> str:
    """Return the name of a dtype, or of a tensor's, such as "float32"."""
    dtype = of if isinstance(of, torch.dtype) else of.dtype
    return _NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def is_sparse(tensor: Tensor) -> bool:
    """Tell whether a tensor has any sparse layout. `Tensor.is_sparse` knows only COO."""
    return "sparse" in str(tensor.layout)


def is_dense(tensor: Tensor) -> bool:
    """Tell whether a tensor is strided, and neither nested nor quantised."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def check_readable(tensor: Tensor) -> None:
    """Raise `UnreadableError` for a tensor whose memory does not hold its values.

    That is a lazy or meta tensor, a subclass with its own dispatch, or the codes of a 4-bit weight.
    """
    if nn.parameter.is_lazy(tensor):
        raise UnreadableError("its lazy module has not run yet")
    if tensor.is_meta:
        raise UnreadableError("it is on the meta device, and has no values")
    if internals.has_own_dispatch(tensor) and not tensor.is_nested:
        raise UnreadableError(f"tensors of the type {type(tensor).__name__} are not supported")
    if getattr(tensor, "quant_state", None) is not None:
        raise UnreadableError("it holds the codes of a quantised weight")


def _address(tensor: Tensor) -> int:
    try:
        return tensor.data_ptr()
    except RuntimeError:
        raise UnreadableError("it has no memory of its own, as under torch.func") from None


def stored_elements(tensor: Tensor) -> Tensor:
    """Return the elements that a tensor stores, as a plain strided tensor on the same device."""
    check_readable(tensor)
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    elif tensor.is_sparse:
        tensor = tensor.coalesce().values()
    elif is_sparse(tensor):
        tensor = tensor.values()
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    tensor = tensor.as_subclass(Tensor)
    if tensor.numel() and _address(tensor) == tensor.storage_offset() * tensor.element_size():
        raise UnreadableError("its memory has been freed")
    return tensor


def _packed_on_host(tensor: Tensor) -> Tensor:
    """Return a tensor's stored elements in one block of host memory, complex ones as magnitudes."""
    tensor = stored_elements(tensor)
    if tensor.is_complex():
        tensor = tensor.to(torch.promote_types(tensor.dtype, torch.complex64)).abs()
    if tensor.dtype not in _CODES:
        raise UnreadableError(f"the dtype {dtype_name(tensor)} is not supported")
    tensor = tensor.resolve_neg().cpu()
    return tensor if is_packed(tensor) else tensor.contiguous()


def is_packed(tensor: Tensor) -> bool:
    """Tell whether the elements fill one block of memory, in whatever order."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True
