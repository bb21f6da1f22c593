"""Raises on the host where a GPU's kernel would fail an assertion.

Once a training has blown up, some functions refuse their arguments. On the CPU that is an
exception. On CUDA it is an assertion inside the kernel, after which the process can no longer use
the device, so the model's weights could not be put back.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from layerscope._frameworks.torch import internals


def _are_probabilities(input: Tensor, *_: Any, **__: Any) -> Any:
    return ((input >= 0) & (input <= 1)).all()


def _can_be_drawn(input: Tensor, p: Any = None, **_: Any) -> Any:
    return _are_probabilities(input if p is None else torch.as_tensor(p))


def _are_weights(input: Tensor, *_: Any, **__: Any) -> Any:
    return (input.isfinite() & (input >= 0)).all() & (input.sum(-1) > 0).all()


def _are_rates(input: Tensor, *_: Any, **__: Any) -> Any:
    return (input >= 0).all()


def _are_places(input: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Any:
    return not input.ndim or ((index >= 0) & (index < input.size(dim))).all()


def _are_rows(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Any:
    return _are_places(weight, 0, input)


# Each check has the parameters of its function, and tells whether the kernel accepts them.
_CHECKS: dict[Any, Callable[..., Any]] = {
    functional.binary_cross_entropy: _are_probabilities,
    functional.embedding: _are_rows,
    **dict.fromkeys((torch.bernoulli, Tensor.bernoulli), _can_be_drawn),
    **dict.fromkeys((torch.multinomial, Tensor.multinomial), _are_weights),
    torch.poisson: _are_rates,
    **dict.fromkeys(
        (torch.gather, Tensor.gather, torch.index_select, Tensor.index_select), _are_places
    ),
}


class CheckedArguments(TorchFunctionMode):
    """A mode in which a function raises `ValueError` for values that its kernel would assert on."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if check := _CHECKS.get(func):
            with (
                internals.unseen_by_modes(),
                internals.without_function_modes(),
                # Values cannot be read under `vmap`, and a wrong call is the function's to refuse.
                suppress(RuntimeError, TypeError, IndexError),
            ):
                if not check(*args, **kwargs):
                    raise ValueError(f"{func.__name__} was given a value outside its range.")
        return func(*args, **kwargs)
