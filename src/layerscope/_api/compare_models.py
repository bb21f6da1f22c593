"""Compares two models by running them."""

import sys
from collections.abc import Callable
from typing import Any

from layerscope._compare.names import Rename
from layerscope._compare.result import Comparison
from layerscope._compare.tolerance import parse_tolerance
from layerscope._errors import UnsupportedError, UsageError


def compare_models(
    target: Any,
    reference: Any,
    inputs: Any,
    *,
    backward: bool = False,
    loss_fn: Callable[[Any], Any] | None = None,
    rename: Rename = None,
    tolerance: Any = None,
) -> Comparison:
    """Run both models, and name the first layer that adds error which rounding does not explain.

    ``inputs`` is a tensor, a tuple of positional arguments or a mapping of keywords. With
    ``backward``, gradients are compared too: of ``loss_fn(output)``, or else of a fixed random
    projection of the output. Both models are left as they were.
    """
    # A framework that is not loaded cannot have made the model.
    torch = sys.modules.get("torch")
    for side, model in (("target", target), ("reference", reference)):
        if not (torch and isinstance(model, torch.nn.Module)):
            raise UnsupportedError(
                f"The {side} must be a torch.nn.Module, not {type(model).__name__}. "
                "For tensors, files and runs, use compare."
            )
    if loss_fn is not None and not (backward and callable(loss_fn)):
        raise UsageError("loss_fn must be a function of the output, and needs backward=True.")
    from layerscope._frameworks.torch.compare import compare_modules

    return compare_modules(
        target,
        reference,
        inputs,
        backward=backward,
        loss_fn=loss_fn,
        rename=rename,
        tolerance=parse_tolerance(tolerance),
    )
