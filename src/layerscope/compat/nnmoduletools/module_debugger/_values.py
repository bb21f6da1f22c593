"""Nested values, under the keys of a dump and in the words of the log."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerscope._frameworks.torch.ranks.shards import local_values

_DEEPEST = 32


def flatten(value: Any, pick: Callable[[Any], Any] = lambda tensor: tensor) -> dict[str, Any]:
    """Name each tensor like ``arg1_mask``, and a lone one ``""``. ``pick`` may replace it."""
    picked = ((key, pick(tensor)) for key, tensor in _leaves(value, ()))
    return {key: _for_numpy(tensor) for key, tensor in picked if tensor is not None}


def describe(value: Any, depth: int = 0) -> str:
    if isinstance(value, Tensor):
        unknown = value.is_nested or torch.nn.parameter.is_lazy(value)
        dtype = str(value.dtype).removeprefix("torch.")
        return f"<tensor={'?' if unknown else list(value.shape)}, dtype={dtype}>"
    if isinstance(value, Mapping) and depth < _DEEPEST:
        return "{" + ", ".join(f"{k}={describe(v, depth + 1)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        return "(" + ", ".join(describe(item, depth + 1) for item in value) + ")"
    plain = isinstance(value, int | float | str | torch.dtype | torch.device | None)
    return str(value) if plain else f"<{type(value).__name__}>"


def _leaves(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | np.ndarray):
        yield "_".join(filter(None, keys)), value
    elif isinstance(value, Mapping) and len(keys) < _DEEPEST:
        for key, item in value.items():
            yield from _leaves(item, (*keys, str(key)))
    elif isinstance(value, list | tuple) and len(keys) < _DEEPEST:
        for place, item in enumerate(value):
            yield from _leaves(item, (*keys, f"arg{place}"))


def _for_numpy(tensor: Any) -> Any:
    """``numpy.load`` knows neither bfloat16 nor float8, and float32 holds them exactly."""
    if not isinstance(tensor, Tensor):
        return tensor
    tensor = local_values(tensor.detach())
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
