"""Presents PyTorch's quantised, packed and wrapped tensors in memory, as their files do."""

import sys
from typing import Any

import numpy as np

from layerscope._errors import UnsupportedError
from layerscope._files.float4 import float4_info, unpack_float4
from layerscope._files.pytorch.decoding import torchao_layout
from layerscope._files.source import Array, TensorInfo, dtype_named


def torch_parts(tensor: Any) -> Any:
    """Return a packed tensor's `Decoded`, a wrapper's parts, and any other tensor as it is."""
    if _is_wrapper(tensor):
        return _wrapped_parts(tensor)
    return Decoded(tensor) if _is_float4(tensor) else tensor


def as_saved(tensor: Any) -> Any:
    """Return a wrapper as a file gives it: as its inner tensors, unless files decode its layout."""
    kind, base = type(tensor), sys.modules["torch"].Tensor
    if not _is_wrapper(tensor) or torchao_layout(
        f"{kind.__module__}.{kind.__name__}", vars(tensor)
    ):
        return tensor
    return {name: as_saved(part) for name, part in vars(tensor).items() if isinstance(part, base)}


def _is_wrapper(tensor: Any) -> bool:
    """Tell whether a tensor only wraps other tensors, which hold all its values."""
    # Each rank has only a part of a DTensor, and a fake tensor has no values.
    is_partial = type(tensor).__module__.startswith(("torch.distributed.", "torch._subclasses."))
    return hasattr(tensor, "__tensor_flatten__") and not (is_partial or tensor.is_nested)


def _wrapped_parts(tensor: Any) -> list[tuple[str | None, Any]]:
    """Return a wrapper's values if they can be decoded, and its inner tensors that they omit."""
    from layerscope._frameworks.torch.memory import UnreadableError
    from layerscope._frameworks.torch.quantised import quantised

    inner = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    try:
        # Only decoding tells whether it works. The values are not kept, since a model is large.
        values = found.values() if (found := quantised(tensor)) else None
    except UnreadableError:
        values = None
    if values is None or (dtype := dtype_named(str(values.dtype).removeprefix("torch."))) is None:
        return list(inner.items())
    # torchao keeps the scales for a layer's input with its weight.
    omitted = [(name, part) for name, part in inner.items() if name.startswith("act_")]
    return [(None, Decoded(tensor, TensorInfo(tuple(values.shape), dtype))), *omitted]


def _is_float4(tensor: Any) -> bool:
    """Tell whether a tensor holds two float4 values in each byte."""
    return str(tensor.dtype) == "torch.float4_e2m1fn_x2" and not tensor.is_meta


class Decoded:
    """The values that a quantised or packed tensor stands for, decoded each time they are read."""

    def __init__(self, tensor: Any, info: TensorInfo | None = None) -> None:
        self.tensor, self.info = tensor, info or float4_info(tuple(tensor.shape))

    def read(self) -> Array:
        """Return the values on the host."""
        from layerscope._frameworks.torch.memory import UnreadableError
        from layerscope._frameworks.torch.quantised import real_values

        byte = sys.modules["torch"].uint8
        if _is_float4(self.tensor):
            return unpack_float4(np.from_dlpack(self.tensor.detach().view(byte).cpu()))
        try:
            values = real_values(self.tensor).cpu().contiguous().reshape(-1).view(byte)
        except UnreadableError as error:
            raise UnsupportedError(f"A tensor can no longer be read: {error}.") from None
        return np.from_dlpack(values).view(self.info.dtype).reshape(self.info.shape)
