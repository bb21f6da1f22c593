"""Measures each layer's ``adam_rms``: the root mean square of gradient / sqrt(second moment).

It is about 1 while Adam's estimate is up to date. Far above 1, the estimate has fallen behind, and
the update is larger than the learning rate means it to be.
"""

from array import array
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.distributed_internals import sharded_inner
from layerscope._frameworks.torch.memory import is_dense
from layerscope._frameworks.torch.quantised import is_paged, quantised
from layerscope._frameworks.torch.sharding import local_values
from layerscope._record.signal_buffer import SignalBuffer
from layerscope._record.torch.observer import Observer
from layerscope._record.torch.optimizers import OptimizerProbe
from layerscope._stats.kernel import adam as kernel
from layerscope._stats.signals import ADAM_RMS

# A parameter that is not plain memory on the host is sampled at this many places, or fewer.
_PLACES = 2048
_SMALLEST = float(np.finfo(np.float32).tiny)
# Quantising rounds a small moment to zero, which would look like an estimate that is far behind.
_NOT_MEASURED = "adam_rms of some parameters", "their second moment is quantised or paged"


# A parameter's layer, Adam's count of its updates, beta2, eps, and its size.
_Moment = tuple[str, Any, float, float, int]


def record_adam(probe: OptimizerProbe, observer: Observer) -> None:
    """Record ``adam_rms`` just after an update, if the optimizer keeps Adam's second moment."""
    optimizer = sharded_inner(probe.optimizer) or probe.optimizer
    groups = [group for group in optimizer.param_groups if _is_adam(group)]
    if not groups:
        return
    layers = {id(each.parameter): each.layer for each in probe.parameters}
    # Hashing a tensor is a call of Python.
    states = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True))
    found: list[tuple[Tensor, Tensor, str, Any, float, float]] = []
    for group in groups:
        beta, eps, shared_count = float(group["betas"][1]), group["eps"], group.get("step")
        for parameter in group["params"]:
            layer, state = layers.get(key := id(parameter)), states.get(key)
            if layer is None or not state or (gradient := parameter.grad) is None:
                continue
            squares, updates = state.get("exp_avg_sq"), state.get("step", shared_count)
            if squares is None and getattr(optimizer, "optimizer_name", None) == "adam":
                squares = state.get("state2")  # Its name in bitsandbytes.
            if squares is None or updates is None:
                continue
            if squares.dtype is torch.uint8 or is_paged(squares) or quantised(squares):
                observer.session.journal.unobserved(observer.session.step, *_NOT_MEASURED)
            else:
                found.append((gradient, squares, layer, updates, beta, eps))
    jobs: list[int] = []
    plain: list[_Moment] = []
    others: dict[torch.device, list[tuple[_Moment, Tensor, Tensor]]] = {}
    places = (observer.locate_each([each[at] for each in found]) for at in (0, 1))
    for (gradient, squares, layer, updates, beta, eps), one, other in zip(
        found, *places, strict=True
    ):
        if one and other and 0 < one[2] == other[2] and one[1] <= kernel.WIDEST_CODE >= other[1]:
            jobs += one[0], one[1], other[0], other[1], one[2]
            plain.append((layer, updates, beta, eps, one[2]))
        elif pair := _readable(gradient, squares):
            moment = layer, updates, beta, eps, pair[0].numel()
            others.setdefault(gradient.device, []).append((moment, *pair))
    signals, step = observer.session.journal.signals, observer.session.step
    # Ranks are joined by their root mean square, in which each must weigh as much as it holds.
    shares = probe.layer_shares()
    for layer in {each[2] for each in found} if shares else ():
        if shares.get(layer) == 0:
            signals.add(step, ADAM_RMS, layer, 0.0)
    # PyTorch's fused optimizers unscale the gradients in place, and DeepSpeed's do not.
    if probe.hides_gradients and isinstance(scale := getattr(optimizer, "grad_scale", 0), float):
        shares = {layer: share / scale**2 for layer, share in shares.items()}
    write = partial(_write, signals, step, shares)
    if plain:
        _measure_plain(plain, jobs, write)
    for entries in others.values():
        _measure_sampled(entries, observer, write)


def _is_adam(group: dict[str, Any]) -> bool:
    betas = group.get("betas")
    return (
        isinstance(betas, tuple | list) and len(betas) == 2 and isinstance(group.get("eps"), float)
    )


def _readable(gradient: Tensor, squares: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return this rank's values of both, unless one is sparse or factored."""
    gradient, squares = local_values(gradient), local_values(squares)
    is_plain = all(
        is_dense(each) and each.is_floating_point() and not internals.has_own_dispatch(each)
        for each in (gradient, squares)
    )
    is_alike = is_plain and gradient.shape == squares.shape and gradient.device == squares.device
    return (gradient, squares) if is_alike and gradient.numel() else None


def _corrections(
    moments: Sequence[_Moment], updates: Sequence[float]
) -> tuple[list[float], list[float]]:
    """Return the factors by which Adam's young means are too small, and eps² times those."""
    factors = [1 - moment[2] ** count for moment, count in zip(moments, updates, strict=True)]
    pairs = zip(moments, factors, strict=True)
    return factors, [moment[3] ** 2 * factor + _SMALLEST for moment, factor in pairs]


def _measure_plain(moments: list[_Moment], jobs: list[int], write: Any) -> None:
    factors, floors = _corrections(moments, [float(moment[1]) for moment in moments])
    fields, lowest, means = array("q", jobs), array("d", floors), array("d", floors)
    addresses = (each.buffer_info()[0] for each in (fields, lowest, means))
    kernel.mean_ratios(*addresses, len(moments))
    write(moments, means, factors)


def _measure_sampled(
    entries: list[tuple[_Moment, Tensor, Tensor]], observer: Observer, write: Any
) -> None:
    """Bring one sample of each gradient and moment to the host, all in one tensor."""
    moments = [entry[0] for entry in entries]
    with torch.no_grad(), internals.unseen_by_modes():
        samples = [_sample(entry[1]) for entry in entries], [_sample(entry[2]) for entry in entries]
        counts = [moment[1] for moment in moments]
        is_late = all(isinstance(c, Tensor) and c.device == samples[0][0].device for c in counts)
        late = [local_values(count).reshape(1) for count in counts] if is_late else []
        values = torch.cat([*samples[0], *samples[1], *late]).float()
    lengths = np.array([len(sample) for sample in samples[0]])
    known = [] if is_late else [float(count) for count in counts]

    def finish(arrived: NDArray[Any]) -> None:
        gradients, squares, updates = np.split(
            arrived.astype(float), lengths.sum() * np.arange(1, 3)
        )
        factors, floors = _corrections(moments, known or updates.tolist())
        with np.errstate(all="ignore"):
            ratios = gradients**2 / np.maximum(squares, np.repeat(floors, lengths))
            means = np.add.reduceat(ratios, lengths.cumsum() - lengths) / lengths
        write(moments, means.tolist(), factors)

    observer.device.when_arrived(finish, values)


def _sample(tensor: Tensor) -> Tensor:
    # An odd stride does not keep meeting the same column.
    return tensor.detach().reshape(-1)[:: -(-tensor.numel() // _PLACES) | 1]


def _write(
    signals: SignalBuffer,
    step: int,
    shares: Mapping[str, float],
    moments: Sequence[_Moment],
    means: Sequence[float],
    factors: Sequence[float],
) -> None:
    totals: dict[str, tuple[float, int]] = {}
    for (layer, _, _, _, size), mean, factor in zip(moments, means, factors, strict=True):
        total, count = totals.get(layer, (0.0, 0))
        totals[layer] = total + mean * factor * size, count + size
    for layer, (total, count) in totals.items():
        signals.add(step, ADAM_RMS, layer, (total / count * shares.get(layer, 1)) ** 0.5, count)
