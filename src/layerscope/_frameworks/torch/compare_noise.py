"""The disturbances that show how much rounding can move a layer's result."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from layerscope._compare.attribution import Precision
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.compare_state import cast, is_dense
from layerscope._frameworks.torch.memory import dtype_name

# Narrow formats mostly add up in fp32. Wide ones add up in themselves, in any order.
_ROOM_FOR_SUMS = 4
# A prime, so that the pattern does not line up with any tensor's rows.
_PATTERN = 100_003
_NARROW_SUM_WEIGHT = 32
_MOST_NARROW_TERMS = 131_072
_LOWEST = -1e9
_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def precision_of(dtype: torch.dtype) -> Precision:
    limits = torch.finfo(dtype)
    unit = limits.eps / 2 * (_ROOM_FOR_SUMS if dtype.itemsize >= 4 else 1)
    name = dtype_name(torch.empty(0, dtype=dtype))
    return Precision(name, unit, limits.tiny * limits.eps, limits.max)


def longest_sum(module: nn.Module, output: Tensor | None, weight: bool, dtype: torch.dtype) -> int:
    """Estimate it for a layer's results, or for the gradient of one of its weights."""
    positions = 1
    if output is not None and output.ndim > 1 and output.numel():
        positions = output.numel() // output.shape[1 if output.ndim > 3 else -1]
    if dtype.itemsize < 4:
        # Only the gradients of weights are added up in the narrow format, with no room for sums.
        return min(positions * _NARROW_SUM_WEIGHT, _MOST_NARROW_TERMS) if weight else 1
    pools = isinstance(module, nn.GroupNorm) or (module.training and hasattr(module, "running_var"))
    if weight or pools:
        return positions
    matrices = [] if isinstance(module, nn.Embedding) else module.parameters(recurse=False)
    return max((w.numel() // len(w) for w in matrices if w.ndim > 1 and len(w)), default=1)


def rounder(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda tensor: cast(tensor, dtype).to(tensor.dtype)


class Disturbance:
    """Multiplies each value by one plus a random number the size of a rounding error."""

    def __init__(self, unit: float, seed: int) -> None:
        self._unit = unit
        self._generator = torch.Generator().manual_seed(seed)
        self._pattern = torch.randn(_PATTERN, generator=self._generator, device="cpu")

    def __call__(self, tensor: Tensor) -> Tensor:
        # Anything smaller would be rounded away again.
        size = max(self._unit / 2, torch.finfo(tensor.dtype).eps / 2)
        start = int(torch.randint(_PATTERN, (), generator=self._generator, device="cpu"))
        count = tensor.numel()
        factors = (1 + size * self._pattern.double().roll(start)[:count]).to(tensor)
        disturbed = factors.repeat(count // _PATTERN + 1)[:count].view(tensor.shape).mul_(tensor)
        # Masks are exact in every format.
        if count and (tensor.max() == 1 or tensor.min() <= _LOWEST):
            return torch.where((tensor == 1) | (tensor <= _LOWEST), tensor, disturbed)
        return disturbed


class EveryStepRounded(internals.DispatchMode):
    """Rounds the result of each operation, as running in a narrower format would."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view or internals.changes_arguments(func):
            return result
        return tuple(map(self._round, result)) if type(result) is tuple else self._round(result)

    def _round(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point() and is_dense(value):
            return value.to(self._dtype).to(value.dtype)
        return value


class SameDropout(TorchFunctionMode):
    """Draws dropout masks in one way, whatever the tensor's device, dtype and layout."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _DROPOUTS or not kwargs.get("training") or not is_dense(args[0]):
            return func(*args, **kwargs)
        (tensor,) = args
        ones = torch.ones(tensor.shape, dtype=torch.float32, device="cpu")
        mask = func(ones, **kwargs).to(tensor.device)
        dropped = (tensor * mask).to(tensor.dtype)
        return tensor.copy_(dropped) if kwargs.get("inplace") else dropped
