"""The `TensorOps` of PyTorch. That protocol says what each function does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerscope._files.source import Array
from layerscope._frameworks.torch import internals, memory
from layerscope._frameworks.torch.arrays import to_array
from layerscope._frameworks.torch.packed_layers import has_channel_scales
from layerscope._frameworks.torch.trees import map_tensors, tensor_leaves

dtype_name = memory.dtype_name


def is_plain(tensor: Tensor) -> bool:
    """Tell whether a tensor holds its own values densely. Any other is left out of a comparison."""
    return memory.is_dense(tensor) and not (tensor.is_meta or internals.has_own_dispatch(tensor))


def leaves(value: Any) -> Iterator[tuple[str, Tensor]]:
    return ((suffix, tensor) for suffix, tensor in tensor_leaves(value) if _is_compared(tensor))


def _is_compared(tensor: Tensor) -> bool:
    return is_plain(tensor) or (tensor.is_quantized and not has_channel_scales(tensor))


def replace(value: Any, new: Mapping[int, Any]) -> Any:
    return map_tensors(value, lambda tensor: new.get(id(tensor), tensor))


def read(tensor: Tensor) -> Array | None:
    with internals.unseen_by_modes():
        # PyTorch widens a narrow float far faster than NumPy does.
        narrow = tensor.is_floating_point() and tensor.itemsize < 4
        return to_array(tensor.detach().float() if narrow else tensor)


def make(array: Array) -> Tensor:
    with internals.unseen_by_modes():
        return torch.from_numpy(np.array(array, order="C"))


class _Like(torch.autograd.Function):
    """Copies a tensor into the form of another. Unlike ``copy_``, it accepts a sparse gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, model: Tensor) -> Tensor:
        ctx.device = tensor.device
        # This keeps the strides, on which a later `view` may rely.
        return torch.empty_like(model).copy_(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to_dense().to(ctx.device), None


def like(tensor: Tensor, model: Tensor) -> Any:
    if model.is_quantized:
        scale, zero = model.q_scale(), model.q_zero_point()
        return torch.quantize_per_tensor(tensor.float().to(model.device), scale, zero, model.dtype)
    return _Like.apply(tensor, model.detach())  # type: ignore[no-untyped-call]


class _Seed(torch.autograd.Function):
    """Hands a tensor a fixed gradient.

    A product would do the same, but would save a tensor. Inside a checkpoint that is an error,
    since the recomputation runs without our hooks and saves one fewer.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradient: Array) -> Tensor:
        ctx.gradient = make(gradient).to(tensor)
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient, None


def seed(tensor: Tensor, gradient: Array) -> Any:
    return _Seed.apply(tensor, gradient)  # type: ignore[no-untyped-call]


def gradients(function: Callable[[list[Any]], Any], arrays: Sequence[Array]) -> list[Array]:
    with torch.inference_mode(False), torch.enable_grad():
        variables = [make(array).requires_grad_() for array in arrays]
        if not (total := function(variables)).requires_grad:
            return [np.zeros_like(array) for array in arrays]
        found = torch.autograd.grad(total, variables, materialize_grads=True)
    return [to_array(gradient) for gradient in found]
