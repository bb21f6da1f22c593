"""Takes a step's loss from the calls of ``backward``, where the user's code logs none."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerscope._frameworks.patches import call_before
from layerscope._frameworks.torch import internals
from layerscope._record.torch.layers import CallState
from layerscope._record.torch.optimizers import OptimizerProbe


class BackwardLoss:
    """Logs as a step's loss the sum of the numbers that ``backward`` was called on.

    It is for loops in which nobody calls ``rec.log(loss=...)``. With several optimizers it also
    writes each one's part of that sum, as ``loss/0``, ``loss/1`` and so on.
    """

    def __init__(self, call_state: CallState, optimizers: Sequence[OptimizerProbe]) -> None:
        self._call_state, self._optimizers = call_state, optimizers
        self._session = call_state.observer.session
        self.has_seen_backward = False
        # Each loss waits here, with its unscaling factor, until an optimizer uses its gradients.
        # The list names the optimizers whose gradients its backward pass has changed.
        self.unused: list[tuple[Tensor, float | Tensor, list[OptimizerProbe]]] = []
        self._used: list[float | Tensor] = []
        self._parts: dict[int, list[float | Tensor]] = {}
        # The latest pass's list, and each optimizer's gradients as that pass began.
        self._reached: list[OptimizerProbe] = []
        self._before: dict[OptimizerProbe, list[tuple[int, int] | None]] = {}
        on_backward = self._session.boundary.guard_weakly("the loss", self.note_backward)

        def listen(tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> None:
            if not torch.compiler.is_compiling():
                on_backward(tensors, grad_tensors)

        self.detach = call_before(torch.autograd, "backward", listen)

    def note_backward(self, tensors: Any, gradients: Any) -> None:
        """Keep the losses of one call of ``backward``, given its first two arguments."""
        # A reentrant checkpoint calls `backward` too: see `CheckpointFunction.backward` in
        # torch/utils/checkpoint.py.
        if internals.in_backward_pass():
            return
        self.has_seen_backward = True
        if any(optimizer.is_evaluating_again for optimizer in self._optimizers):
            return
        losses = tensors if isinstance(tensors, list | tuple) else [tensors]
        if gradients is None and all(isinstance(x, Tensor) and x.numel() == 1 for x in losses):
            unscale = self._call_state.gradients.unscale
            if len(self._optimizers) > 1:
                self._note_reached()
                self._reached, self._before = [], {x: _gradients_of(x) for x in self._optimizers}
            # Copied, since a loop may go on to change its loss in place.
            self.unused += [(loss.detach().clone(), unscale, self._reached) for loss in losses]
        else:
            reason = "backward was given a gradient, not a single number"
            self._session.journal.unobserved(self._session.step, "the loss", reason)

    def use(self, optimizer: OptimizerProbe | None = None) -> None:
        """Count the waiting losses towards the current step, whose update uses their gradients."""
        unused, self.unused = self.unused, []
        device = self._call_state.observer.device
        if self._before:
            self._note_reached()
        for loss, unscale, reached in unused:
            value = device.copy_number(loss) if device.holds(loss) else loss.item()
            self._used.append(value * unscale)
            if len(self._optimizers) > 1:
                # All the backward passes may come before all the updates.
                owner = optimizer if optimizer in reached or not reached else reached[0]
                if owner in self._optimizers:
                    self._parts.setdefault(self._optimizers.index(owner), []).append(self._used[-1])
        if not math.isfinite(sum(loss for loss in self._used if not isinstance(loss, Tensor))):
            self._session.steps.note_bad_loss()

    def log(self) -> None:
        """Write the sum of the losses that were counted towards the current step."""
        losses, self._used = self._used, []
        if losses:
            self._session.log(self._session.steps.number, "loss", *losses)
        if self._parts:
            parts, self._parts = self._parts, {}
            is_shared = len(parts) == 1 and all(probe.has_begun for probe in self._optimizers)
            for number, terms in () if is_shared else sorted(parts.items()):
                self._session.log(self._session.steps.number, f"loss/{number}", *terms)

    def _note_reached(self) -> None:
        """List the optimizers that have got a new gradient since the latest backward pass began."""
        earlier, self._before = self._before, {}
        for optimizer, before in earlier.items():
            pairs = zip(_gradients_of(optimizer), before, strict=False)
            if any(now not in (None, then) for now, then in pairs):
                self._reached.append(optimizer)


def _gradients_of(optimizer: OptimizerProbe) -> list[tuple[int, int] | None]:
    """Return the identity and version of an optimizer's first and last few gradients."""
    probes = optimizer.parameters[:2] + optimizer.parameters[-2:]
    gradients = (probe.parameter.grad for probe in probes)
    return [None if x is None else (id(x), internals.version(x)) for x in gradients]
