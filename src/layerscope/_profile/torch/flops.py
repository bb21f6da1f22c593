"""The floating-point operations of one operator call, from its tensors' shapes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from layerscope._frameworks.torch.packed_layers import packed_weights
from layerscope._frameworks.torch.trees import tensors_in
from layerscope._profile.torch.internals import operator_family

# flop_registry (torch/utils/flop_counter.py) has no formula for these CPU operators, so they use
# that of the same operator on a GPU.
_GPU_EQUIVALENTS = {
    "_scaled_dot_product_flash_attention_for_cpu": "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": (
        "_scaled_dot_product_flash_attention_backward"
    ),
}
# It has none for fused recurrent layers either. These are their matrix products for each weight:
# one in the forward pass, and two in the backward pass.
_RECURRENT = {
    "mkldnn_rnn_layer": 1,
    "mkldnn_rnn_layer_backward": 2,
    "_cudnn_rnn": 1,
    "_cudnn_rnn_backward": 2,
    "miopen_rnn": 1,
    "miopen_rnn_backward": 2,
}
# Quantised matrix products, in PyTorch and bitsandbytes. The first argument is the layer's input.
_QUANTISED_PRODUCTS = {
    *("_int_mm", "_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"),
    *("_dyn_quant_matmul_4bit", "gemm_4bit", "gemv_4bit"),
    *("int8_linear_matmul", "int8_scaled_mm", "int8_mixed_scaled_mm"),
}


def count_flops(
    operation: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    out: Any,
    layer: nn.Module | None,
) -> int:
    """Return one operator call's floating-point operations, with two for each multiply-add.

    As in PyTorch's own counter, only matrix products, convolutions and attention count. A quantised
    product counts as the float one that it stands for. ``layer`` is the one that made the call.
    """
    family = operator_family(operation)
    name = getattr(family, "__name__", "")
    is_packed = getattr(operation, "namespace", "") == "quantized"
    if name in _RECURRENT:
        weights = args[1:3] if isinstance(args[1], Tensor) else args[1]
        return _RECURRENT[name] * _recurrent(args[0], weights)
    if name.startswith(("quantized_lstm", "quantized_gru", "quantized_rnn")) and layer is not None:
        return _recurrent(args[0], list(packed_weights(layer).values()))
    if name in _QUANTISED_PRODUCTS or (is_packed and name.startswith(("linear", "matmul"))):
        return 0 if "pack" in name and is_packed else _product(args[0], tensors_in(out)[0])
    if is_packed and name.startswith("conv") and "pack" not in name:
        packed: Any = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
        return _convolution(args[0] if "transpose" in name else out, packed.unpack()[0])
    if name == "convolution_backward":
        # PyTorch's formula for the weight's gradient ignores groups (pytorch/pytorch#119806).
        gradient, inputs, weight, transposed, wanted = *args[:3], args[7], args[10]
        return sum(map(bool, wanted[:2])) * _convolution(inputs if transposed else gradient, weight)
    if name == "_trilinear":
        return _trilinear(args[:3], args[3:6])
    if name in _GPU_EQUIVALENTS:
        family = getattr(torch.ops.aten, _GPU_EQUIVALENTS[name])
    formula = flop_registry.get(family)
    return 0 if formula is None else int(formula(*args, **kwargs, out_val=out))


def _product(inputs: Tensor, outputs: Tensor) -> int:
    return 2 * outputs.numel() * inputs.shape[-1]


def _recurrent(inputs: Tensor, weights: Sequence[Tensor]) -> int:
    return 2 * math.prod(inputs.shape[:-1]) * sum(w.numel() for w in weights if w.ndim == 2)


def _convolution(maps: Tensor, weight: Tensor) -> int:
    """Count each weight once for each position of the outputs, or of a transposed one's inputs."""
    return 2 * weight.numel() * maps.shape[0] * math.prod(maps.shape[2:])


def _trilinear(tensors: Sequence[Tensor], new_axes: Sequence[Sequence[int]]) -> int:
    """Count a bilinear layer, or one of its gradients: a multiply-add for each weight and example.

    The operator gives each tensor new axes, and sums over the product of all three.
    """
    shapes = [list(tensor.shape) for tensor in tensors]
    for shape, axes in zip(shapes, new_axes, strict=True):
        for axis in sorted(axes):
            shape.insert(axis, 1)
    return 2 * math.prod(map(max, *shapes))
