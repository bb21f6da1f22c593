"""Samples a PyTorch step's inputs, and the targets that its loss has saved in the autograd graph.

Reading the graph costs little and works around compiled models too, so it is done in every step.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._frameworks.torch.memory import dtype_name, is_dense, locate_plain
from layerscope._frameworks.torch.quantised import quantised
from layerscope._record.wiring.data import Pending, Target
from layerscope._record.wiring.operations import Operation
from layerscope._record.wiring.samples import Array, Sample, sample_index

_MOST_NODES = 32
_MOST_LOSSES = 3
_MOST_PREDICTIONS = 256
# By autograd's name for it, each loss function that saves its operands, and what it predicts.
_LOSSES = {
    "NllLossBackward0": ("nll_loss", "classes"),
    "NllLoss2DBackward0": ("nll_loss", "classes"),
    "BinaryCrossEntropyBackward0": ("binary_cross_entropy", "binary"),
    "BinaryCrossEntropyWithLogitsBackward0": ("binary_cross_entropy_with_logits", "logits"),
    "MseLossBackward0": ("mse_loss", "values"),
    "SmoothL1LossBackward0": ("smooth_l1_loss", "values"),
    "HuberLossBackward0": ("huber_loss", "values"),
}
_KEPT_TYPES = (torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool)
_WHOLE_TYPES = (*_KEPT_TYPES[1:], torch.int16, torch.int8)


def is_plain(tensor: Tensor) -> bool:
    """Tell whether a tensor has real values of its own, which can be sliced and copied."""
    if (plain := locate_plain(tensor)) and not DeviceStream.of(tensor.device).is_capturing():
        return plain[2] > 0 and (tensor.is_floating_point() or tensor.dtype in _WHOLE_TYPES)
    return (
        not (nn.parameter.is_lazy(tensor) or internals.has_own_dispatch(tensor))
        and not quantised(tensor)
        and is_dense(tensor)
        and not (tensor.is_meta or tensor.is_complex())
        and tensor.numel() > 0
        and (tensor.is_floating_point() or tensor.dtype in _WHOLE_TYPES)
        and not DeviceStream.of(tensor.device).is_capturing()
        and tensor.untyped_storage().size() > 0
    )


def copy_part(tensor: Tensor, index: tuple[slice, ...]) -> Array | Callable[[], Array]:
    """Return a part of a plain tensor, or for one on a device a function that waits for it."""
    with internals.unseen_by_modes():
        part = tensor.detach().as_subclass(Tensor)[index]
        if part.dtype not in _KEPT_TYPES:
            part = part.float() if part.is_floating_point() else part.long()
        if part.is_cpu:
            # Unlike `Tensor.numpy`, this leaves the storage resizable.
            return np.from_dlpack(part.resolve_neg()).copy()
        host, wait = DeviceStream.of(part.device).download(part)

    def arrived() -> Array:
        wait()
        return np.from_dlpack(host)

    return arrived


def sample_of(tensor: Tensor) -> Pending:
    """Return the data record's sample of a plain tensor that has an axis."""
    shape, dtype = tuple(tensor.shape), dtype_name(tensor)
    part = copy_part(tensor, sample_index(shape, not tensor.is_floating_point()))
    return (lambda: Sample(part(), shape, dtype)) if callable(part) else Sample(part, shape, dtype)


def loss_nodes(losses: list[Tensor]) -> list[Any]:
    """Return the autograd nodes of the standard loss functions that lie just below some losses."""
    pending = deque(loss.grad_fn for loss in losses if loss.grad_fn is not None)
    seen, found = set(pending), list[Any]()
    while pending and len(seen) < _MOST_NODES and len(found) < _MOST_LOSSES:
        node = pending.popleft()
        if type(node).__name__ in _LOSSES:
            found.append(node)
            continue
        for below, _ in node.next_functions:
            if below is not None and below not in seen:
                seen.add(below)
                pending.append(below)
    return found


def read_targets(nodes: list[Any], rows: int, with_predictions: bool) -> Iterator[Target]:
    """Yield what each loss node was given. ``rows`` is the length of the step's first input."""
    for node in nodes:
        function, kind = _LOSSES[type(node).__name__]
        target, guess = (internals.saved_tensor(node, name) for name in ("target", "self"))
        if kind == "values" and node.next_functions[0][0] is None:
            target, guess = guess, target  # These losses are symmetric, so either may come first.
        if target is None or guess is None or not (target.ndim and is_plain(target)):
            continue
        target, ignored, prediction = target.detach(), None, None
        if kind == "classes":
            ignored = internals.saved_setting(node, "ignore_index")
            if with_predictions and is_plain(guess):
                prediction = sample_of(_of_right_class(guess.detach(), target, ignored))
            # A language model's targets are flattened for the loss, or given a spare axis.
            if target.ndim == 3 and target.shape[1] == 1:
                target = target[:, 0]
            elif target.ndim == 1 and len(target) > rows > 0 and len(target) % rows == 0:
                target = target.reshape(rows, -1)
        elif with_predictions and is_plain(guess) and guess.shape == target.shape:
            prediction = sample_of(guess)
        yield Target(function, kind, sample_of(target), prediction, ignored)


def _of_right_class(log_probabilities: Tensor, target: Tensor, ignored: int) -> Tensor:
    """Return the log-probability of the right class at some places, and NaN where it is ignored."""
    stride = -(-len(target) // _MOST_PREDICTIONS)
    labels = target[::stride].unsqueeze(1).long()
    picked = log_probabilities[::stride].gather(1, labels.clamp(0, log_probabilities.shape[1] - 1))
    return picked.float().masked_fill(labels == ignored, torch.nan)


def operations_of(nodes: list[Any], line: str | None) -> list[Operation]:
    """Return the little that the autograd graph tells of a loss, where a step cannot be traced."""
    operations: list[Operation] = []
    for node in nodes:
        target, guess = (internals.saved_tensor(node, name) for name in ("target", "self"))
        if target is None or guess is None:
            continue
        function, maker = _LOSSES[type(node).__name__][0], node.next_functions[0][0]
        if function == "nll_loss" and type(maker).__name__ == "LogSoftmaxBackward0":
            function, maker = "cross_entropy", maker.next_functions[0][0]
        made_by = type(maker).__name__.removesuffix("Backward0").lower()
        made_by = made_by if made_by in ("softmax", "sigmoid", "relu") else "constant"
        first = len(operations)
        operations += [
            {"op": made_by, "in": [], "shape": _unexpanded(guess), "grad": True},
            {"op": "constant", "in": [], "shape": _unexpanded(target), "dtype": dtype_name(target)},
            {"op": function, "in": [first, first + 1], "shape": [], "grad": True},
            {"op": "backward", "in": [first + 2], "at": line},
        ]
    return operations


def _unexpanded(tensor: Tensor) -> list[int]:
    """Return the shape that a tensor had before it was broadcast."""
    sides = [side if step else 1 for side, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return sides[1:] if tensor.ndim > 1 and not tensor.stride(0) else sides
