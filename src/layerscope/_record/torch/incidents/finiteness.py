"""Finds the tensors that hold a NaN or an infinity, waiting only once for each device and dtype."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._frameworks.torch.memory import UnreadableError, check_readable, is_sparse
from layerscope._frameworks.torch.quantised import quantised
from layerscope._frameworks.torch.sharding import local_values
from layerscope._record.torch.device.elements import distinct
from layerscope._stats.strides import is_inflated

Key = TypeVar("Key")


def non_finite(tensors: Mapping[Key, Tensor]) -> list[Key]:
    """Return the keys of the tensors that hold a NaN or an infinity."""
    # Summing is quick, but a sum of finite values can overflow, so the suspects are checked fully.
    suspects = _suspects(tensors)
    return [key for key, values in suspects.items() if not values.isfinite().all()]


def non_finite_except_masks(tensors: Mapping[Key, Tensor]) -> list[Key]:
    """Return the keys of the tensors that hold a NaN or +inf. Masks hold -inf on purpose."""
    suspects = _suspects(tensors)
    return [key for key, values in suspects.items() if not values.max() < torch.inf]


def float_values(tensor: Tensor) -> Tensor | None:
    """Return a tensor's stored numbers as a dense real tensor, or None if none can be non-finite.

    It is also None for a tensor that cannot be read. A quantised tensor gives only its least and
    greatest value, which show any NaN, so that no caller keeps it decoded.
    """
    tensor = local_values(tensor)
    try:
        if found := quantised(tensor):
            tensor = found.values()
            tensor = torch.stack(tensor.aminmax()) if tensor.numel() else tensor
        check_readable(tensor)
    except UnreadableError:
        return None
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    values = tensor.detach()
    if values.is_nested:
        values = torch.cat([part.flatten() for part in values.unbind()])
    elif values.is_mkldnn:
        values = values.to_dense()
    elif values.layout is not torch.strided and is_sparse(values):
        values = internals.sparse_parts(values)[1] if values.is_sparse else values.values()
    elif is_inflated(values.shape, values.stride()):
        parts = [part for part, _ in distinct(DeviceStream.of(values.device), values)]
        values = parts[0] if len(parts) == 1 else torch.cat([part.flatten() for part in parts])
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return (values.float() if values.itemsize == 1 else values) if values.numel() else None


def _suspects(tensors: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """Return the values of the tensors whose sum is not finite, in their original order."""
    groups: dict[object, dict[Key, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if (values := float_values(tensor)) is not None:
            groups[values.device, values.dtype][key] = values
    found: dict[Key, Tensor] = {}
    for group in groups.values():
        finite = torch.stack([values.sum() for values in group.values()]).isfinite().tolist()
        found |= {key: group[key] for key, good in zip(group, finite, strict=True) if not good}
    return {key: found[key] for key in tensors if key in found}
