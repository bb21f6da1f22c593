"""Reads the layers of ``torch.ao``, whose quantised weights are packed in opaque objects.

Such weights are neither parameters nor buffers. Each family of layers has its own way to unpack.
"""

from typing import Any

import torch
from torch import Tensor, nn

from layerscope._frameworks.identify import is_a

# The classes are looked up by name, since PyTorch means to remove this package.
_PACKAGE = "torch.ao.nn.quantized"
_RECURRENT = ("LSTM", "GRU", "RNNCell", "LSTMCell", "GRUCell")
_WITH_BIAS = ("Linear", *(f"Conv{kind}{rank}d" for kind in ("", "Transpose") for rank in "123"))
# A kernel keeps a float32 scale and a 32-bit zero point for each channel.
_CHANNEL_BYTES = 8


def is_packed(module: nn.Module) -> bool:
    """Tell whether a layer has packed weights. Its children then only hold them."""
    return _is_recurrent(module) or _is_one_of(module, *_WITH_BIAS, "Embedding")


def packed_weights(module: Any) -> dict[str, Tensor]:
    """Return copies of a layer's packed weights and biases, under the float layer's names."""
    found: dict[str, Tensor | None] = {}
    if _is_recurrent(module):
        found = module.get_weight() | module.get_bias()
    elif _is_one_of(module, *_WITH_BIAS):
        found = {"weight": module.weight(), "bias": module.bias()}
    elif _is_one_of(module, "Embedding"):
        found = {"weight": module.weight()}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def packed_bits(weight: Tensor) -> int:
    """Return the bits in which one value of a result of `packed_weights` is stored."""
    if weight.is_quantized:
        return 4 if weight.dtype is torch.quint4x2 else 8
    # A matrix that is packed as float16 unpacks as float32. A bias is not narrowed.
    return 16 if weight.ndim > 1 else 8 * weight.itemsize


def has_channel_scales(weight: Tensor) -> bool:
    """Tell whether a result of `packed_weights` has a scale for each channel."""
    whole = (torch.per_tensor_affine, torch.per_tensor_symmetric)
    return weight.is_quantized and weight.qscheme() not in whole


def packed_bytes(weight: Tensor) -> int:
    """Return the bytes that a layer holds for a result of `packed_weights`."""
    channels = weight.q_per_channel_scales().numel() if has_channel_scales(weight) else 0
    return weight.numel() * packed_bits(weight) // 8 + _CHANNEL_BYTES * channels


def _is_recurrent(module: nn.Module) -> bool:
    return any(is_a(module, f"{_PACKAGE}.dynamic", name) for name in _RECURRENT)


def _is_one_of(module: nn.Module, *names: str) -> bool:
    return any(is_a(module, _PACKAGE, name) for name in names)
