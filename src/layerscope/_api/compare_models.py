"""``compare_models``, which compares two models by running them."""

from collections.abc import Callable
from typing import Any

from layerscope._compare.models import engine
from layerscope._compare.result import Comparison
from layerscope._compare.tensors.tolerance import parse_tolerance
from layerscope._errors import UsageError
from layerscope._frameworks.name_matching import Rename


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
    """Run two models, and name the first layer that adds error which rounding does not explain.

    Each layer of the target is given the reference's values, so layers that only carry an earlier
    error pass. Both models are left as they were, and open recorders see nothing.

    Padding that an ``attention_mask`` or ``padding_mask`` marks may differ. A quantised layer of
    the target is judged against the noise of its format.

    Args:
        target: The model to check: a PyTorch, Keras 3 or Flax NNX model, or a bound Linen module.
        reference: The model that it should match, of any of these frameworks.
        inputs: A tensor or array, a tuple of positional arguments, or a mapping of keywords.
        backward: Whether to compare gradients too.
        loss_fn: A function from the reference's output to one value, for ``backward``. The default
            is a fixed random projection.
        rename: Turns the target's layer names into the reference's: a dict of names or prefixes,
            or a function.
        tolerance: The least cosine and euclid similarity for each row, such as ``(0.99, 0.9)``, in
            place of the verdict by rounding noise.

    Returns:
        The comparison. Its table is in the order of execution, and has the further columns
        ``layer`` (whose code made the tensor), ``kind``, ``call``, ``excess`` (the error as a
        multiple of rounding noise) and ``masked`` (the values left out as padding). Its DataFrame
        ``ranking`` lists the layers by the error that they add, and ``end_to_end`` has each
        output's relative error and top-1 agreement when the target runs on its own.

    Examples:
        >>> import copy, torch
        >>> reference = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())
        >>> target = copy.deepcopy(reference)
        >>> target[1] = torch.nn.ReLU()
        >>> result = layerscope.compare_models(target, reference, torch.randn(8, 4))
        >>> result.passed, result.first_divergence.layer
        (False, '1')
    """
    if loss_fn is not None and not (backward and callable(loss_fn)):
        raise UsageError("loss_fn must be a function of the output, and needs backward=True.")
    limits = parse_tolerance(tolerance)
    return engine.compare_models(
        target,
        reference,
        inputs,
        backward=backward,
        loss_fn=loss_fn,
        rename=rename,
        tolerance=limits,
    )
