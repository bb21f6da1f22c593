"""Tests what an incident is owed to: some of its samples, the model's state, or neither.

Samples are taken out by putting copies of the batch's other samples in their places. Unlike a mask
in the loss, that also frees batch norm of them, and every shape and random draw stays as it was.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerscope._frameworks.torch.arrays import to_array
from layerscope._frameworks.torch.trees import tensor_leaves, tensors_in
from layerscope._record.boundary import QuietBoundary
from layerscope._record.spike_detector import GRADIENT
from layerscope._record.torch.incidents.finiteness import float_values
from layerscope._record.torch.incidents.loss_terms import contributions, follow
from layerscope._record.torch.incidents.replay import Call, Replayer
from layerscope._record.torch.incidents.verdict import (
    NOT_REPRODUCIBLE,
    SAMPLES,
    STATE,
    Samples,
    Verdict,
)
from layerscope._store.incidents import StoredIncident

_NONE: Samples = np.zeros((0, 2), np.int64)
_MOST_PRUNED = 8
_NO_OTHERS = "no few samples account for it, and no other batch could be tried"
_NO_WEIGHTS = "the weights of that step were not kept. Load a checkpoint from just before it"
_UNKNOWN_LOSS = "no few samples account for the gradient, and the loss is not one that replay knows"


class _Figures(NamedTuple):
    """A replayed step's known terms of the loss, and its gradient's norm if that was asked for."""

    loss: float
    norm: float


class BlameTest:
    """The experiments on one incident. ``ranked`` are its samples, worst first."""

    def __init__(self, incident: StoredIncident, replayer: Replayer, ranked: Samples) -> None:
        self._incident, self._replayer, self._ranked = incident, replayer, ranked
        self._calls = _with_usable_terms(incident.calls)
        self._earlier = list(map(_with_usable_terms, incident.description.get("earlier", [])))

    def of_non_finite(self) -> Verdict:
        """Return the verdict on a NaN or infinity that has been seen to come again."""

        def is_finite(without: Samples) -> bool:
            return all(map(math.isfinite, self._run(self._calls, without, True)))

        # The gradients that an unknown loss sent back are all that stands for it, NaNs included.
        if is_finite(_NONE) or not len(found := self._fewest(is_finite, 2)):
            return Verdict(None)
        return Verdict(SAMPLES, found)

    def of_spike(self) -> Verdict:
        """Return the verdict on a spike."""
        spike, calls = self._incident.description["spike"], self._calls
        height, allowed = spike["value"] - spike["usual"], (spike["limit"] - spike["usual"]) / 2
        earlier = [step for step in self._earlier if _has_terms(step)]
        # What the terms that cannot be computed again, if there are any, have added to the spike.
        unknown = _rest(calls) - (fmean(map(_rest, earlier)) if earlier else _rest(calls))
        by_norm = spike["of"] == GRADIENT
        if not _has_terms(calls) or (unknown > height / 2 and not by_norm):
            return self._by_saved_gradients()
        gain = 1.0 if by_norm else height / (height - unknown)

        def change(step: list[Call], without: Samples = _NONE) -> float:
            """Return how far above its recorded loss, or the usual norm, a step comes out."""
            loss, norm = self._run(step, without, by_norm)
            found = norm - spike["usual"] if by_norm else gain * (loss - _recorded(step))
            return found if math.isfinite(found) else math.inf

        def excess(without: Samples = _NONE) -> float:
            return change(calls, without) + (0 if by_norm else height)

        again, rise = excess(), fmean(map(change, earlier)) if earlier else 0.0
        is_own_state = self._incident.has_weights or abs(again - height) < 0.01 * height
        if not is_own_state:
            # On other weights, the step can be compared only with other batches.
            if not earlier or not again - rise > max(2 * allowed, rise):
                return Verdict(None, why=_NO_WEIGHTS)
            allowed += abs(rise) / 2
        elif again <= allowed:
            if by_norm and abs(_rest(calls)) > 0.01 * abs(_recorded(calls)):
                return self._by_saved_gradients()
            return Verdict(NOT_REPRODUCIBLE, figure=spike["usual"] + again)
        elif rise > max(allowed, 0.1 * again):
            return Verdict(STATE, figure=spike["usual"] + rise)
        floor = max(rise, 0.0) if is_own_state else rise
        # The saved inputs of a model that another one feeds do not show that other's state.
        is_conclusive = bool(earlier) and not any(c["losses"] and c["is_fed"] for c in calls)
        found = self._fewest(lambda out: excess(out) <= floor + allowed, 2 if is_conclusive else 4)
        if len(found):
            return Verdict(SAMPLES, found, spike["usual"] + excess(found))
        if rise > allowed and is_own_state:
            return Verdict(STATE, figure=spike["usual"] + rise)
        if not is_conclusive:
            return Verdict(None, why=_NO_OTHERS)
        return Verdict(SAMPLES, self._ranked, spike["usual"] + rise)

    def _by_saved_gradients(self) -> Verdict:
        """Return the verdict on a spike in a loss that cannot be computed again."""
        calls: list[Call] = [call | {"losses": []} for call in self._calls]
        whole = self._run(calls, _NONE, True).norm
        found = self._fewest(lambda out: self._run(calls, out, True).norm < whole / 3, 8)
        return Verdict(SAMPLES, found) if len(found) else Verdict(None, why=_UNKNOWN_LOSS)

    def _fewest(self, test: Callable[[Samples], bool], one_in: int) -> Samples:
        """Return the fewest of the worst samples whose removal suffices, if one in so many do."""
        most = max(len(self._ranked) // one_in, len(self._ranked) > 1)
        # A model may refuse a batch whose samples were replaced, as where they refer to each other.
        suffices = QuietBoundary().guard("the test", test)
        best = _NONE
        for order in self._orders():
            if most < 1:
                break
            if not suffices(order[:most]):
                continue
            low, high = 0, most
            while high - low > 1:
                # The answer is usually small, so the trials grow from one before they bisect.
                middle = min(max(2 * low, 1), (low + high) // 2)
                low, high = (low, middle) if suffices(order[:middle]) else (middle, high)
            best, most = order[:high], high - 1
        # A sample may rank above the one at fault, and have no part in it.
        for sample in best[:-1] if len(best) <= _MOST_PRUNED else ():
            if suffices(fewer := best[(best != sample).any(1)]):
                best = fewer
        return best

    def _orders(self) -> Iterator[Samples]:
        """Yield the samples by their loss, and then by the size of their inputs.

        Through batch norm, one wild input spoils the loss of all the others.
        """
        yield self._ranked
        sizes = np.zeros(len(self._ranked))
        for number in np.unique(self._ranked[:, 0]).tolist():
            call, own = self._calls[number], self._ranked[:, 0] == number
            for tensor in tensors_in(self._replayer.prepare(call)):
                is_batch = tensor.shape[:1] == (call["rows"],) and tensor.layout is torch.strided
                if is_batch and tensor.is_floating_point() and tensor.numel():
                    peaks = tensor.detach().reshape(len(tensor), -1).abs().amax(1).float()
                    found = to_array(peaks.nan_to_num(math.inf))[self._ranked[own, 1]]
                    sizes[own] = np.maximum(sizes[own], found)
        if sizes.any():
            yield self._ranked[np.argsort(-sizes, kind="stable")]

    def _run(self, calls: list[Call], without: Samples, with_norm: bool) -> _Figures:
        """Replay some calls without some samples."""
        loss, replayer, batches = 0.0, self._replayer, 0
        gradients: dict[int, Tensor] = {}
        for call in calls:
            keys = ("micro_batch", "rows")
            same = [n for n, other in enumerate(calls) if all(other[k] == call[k] for k in keys)]
            is_out = np.zeros(call["rows"], bool)
            is_out[without[np.isin(without[:, 0], same), 1]] = True
            if is_out.any() and is_out.all():
                continue
            batches += 1
            order = np.arange(call["rows"])
            order[is_out] = np.resize(order[~is_out], is_out.sum())
            edit = partial(_reordered, order if is_out.any() else None)
            with torch.set_grad_enabled(with_norm and call["grad_enabled"]):
                value, roots, sent = self._forward(call, edit)
            loss += value / call["loss_scale"]
            found = replayer.gradients(roots, sent) if with_norm else ()
            for index, gradient in enumerate(found[: replayer.trained]):
                if gradient is not None:
                    part = gradient.float() if gradient.itemsize < 4 else gradient
                    part = part / call["loss_scale"]
                    gradients[index] = gradients[index] + part if index in gradients else part
        parts = (float_values(each) for each in gradients.values())
        norm = math.hypot(*(float(torch.linalg.vector_norm(p)) for p in parts if p is not None))
        # The micro-batches that are left stand in for one that was taken out whole.
        share = batches / len(calls) or 1
        return _Figures(loss / share, norm / share)

    def _forward(
        self, call: Call, edit: Callable[..., Any]
    ) -> tuple[float, list[Tensor], list[Tensor]]:
        """Return a call's known loss, and the roots and gradients of its backward pass."""
        replayer = self._replayer
        outputs = dict(tensor_leaves(replayer.forward(call, *replayer.prepare(call, edit))))
        losses = []
        for term in call["losses"]:
            output = outputs[term["output"]]
            tensors = replayer.tensors_of(term, output.device)
            operand = follow(term["path"], output)
            for name, tensor in tensors.items():
                # Weights of classes have no axis of samples, whatever their length.
                if name in ("target", "factor") or tensor.shape == operand.shape:
                    tensors[name] = edit(tensor, is_flattened=True)
            added, _ = contributions(term["function"], term["settings"], tensors, operand)
            losses.append(added.sum())
        if losses:
            trained = [loss for loss in losses if loss.requires_grad]
            return sum(x.item() for x in losses), trained, list(map(torch.ones_like, trained))
        sent = replayer.saved_gradients(call, outputs)
        return 0.0, [outputs[suffix] for suffix in sent], list(map(edit, sent.values()))


def _reordered(order: Any, value: Any, is_flattened: bool = False) -> Any:
    """Return a batch with its samples in this order, and any other tensor or array as it is."""
    is_dense = getattr(value, "layout", torch.strided) is torch.strided
    if order is None or not (value.ndim and is_dense):
        return value
    rows = len(order)
    if len(value) == rows:
        return value[order]
    if is_flattened and len(value) % rows == 0:
        return value.reshape(rows, -1)[order].reshape(value.shape)
    return value


def _with_usable_terms(calls: list[Call]) -> list[Call]:
    """Return the calls without the terms whose targets cannot be told apart by sample."""
    return [
        call | {"losses": [term for term in call["losses"] if term.get("by_sample", True)]}
        for call in calls
    ]


def _has_terms(calls: list[Call]) -> bool:
    return any(call["losses"] for call in calls)


def _recorded(calls: list[Call]) -> float:
    """Return the part of a step's loss that can be computed again, as it was in training."""
    return float(sum(term["value"] for call in calls for term in call["losses"]))


def _rest(calls: list[Call]) -> float:
    """Return the other part of a step's loss."""
    totals = {call["micro_batch"]: call["loss"] for call in calls if call["loss"] is not None}
    return float(sum(totals.values())) - _recorded(calls)
