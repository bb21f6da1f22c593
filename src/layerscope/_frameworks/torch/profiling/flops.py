"""Counts an operator's floating-point operations as PyTorch does: two for each multiply-add."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from layerscope._frameworks.torch.profiling.internals import operator_family

# PyTorch's counter has no formula for these, though it has one for their twins on a GPU.
_TWINS = {
    "_scaled_dot_product_flash_attention_for_cpu": "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": (
        "_scaled_dot_product_flash_attention_backward"
    ),
}
# Nor for fused recurrent layers. A backward pass makes two products for each of the forward's.
_RECURRENT = {
    "mkldnn_rnn_layer": 1,
    "mkldnn_rnn_layer_backward": 2,
    "_cudnn_rnn": 1,
    "_cudnn_rnn_backward": 2,
    "miopen_rnn": 1,
    "miopen_rnn_backward": 2,
}


def count_flops(operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any) -> int:
    family = operator_family(operation)
    name = getattr(family, "__name__", "")
    if name in _RECURRENT:
        weights = args[1:3] if isinstance(args[1], Tensor) else args[1]
        matrices = sum(weight.numel() for weight in weights if weight.ndim == 2)
        return int(_RECURRENT[name] * 2 * math.prod(args[0].shape[:-1]) * matrices)
    if name in _TWINS:
        family = getattr(torch.ops.aten, _TWINS[name])
    formula = flop_registry.get(family)
    return 0 if formula is None else int(formula(*args, **kwargs, out_val=out))
