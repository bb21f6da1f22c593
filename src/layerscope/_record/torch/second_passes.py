"""Notices a second backward pass for one update, made at displaced weights, as SAM's is.

Its loss is not the step's, and the gradient that was cleared before it was not lost.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from layerscope._frameworks.torch import internals
from layerscope._record.session import Session
from layerscope._record.torch.global_hooks import listen
from layerscope._record.torch.optimizers import OptimizerProbe
from layerscope._record.torch.weight_marks import WeightMarks

# A loop that has not displaced the weights within this many updates is taken never to do so.
_TRIAL_UPDATES = 2


class SecondPasses:
    """Compares the weights between an update's backward passes, and calls ``on_displaced``.

    It stops listening once the first updates have shown no such pass.
    """

    def __init__(
        self,
        session: Session,
        optimizers: Sequence[OptimizerProbe],
        on_displaced: Callable[[], object],
        undo: ExitStack,
    ) -> None:
        self._optimizers, self._on_displaced = optimizers, on_displaced
        self._is_alone = session.writer.world_size == 1
        # By the probe's id, its weights at the first pass since any optimizer's latest update.
        self._marks: dict[int, WeightMarks] = {}
        self._marked_after = -1
        self._has_found_any = False
        self._listening = undo.enter_context(ExitStack())
        on_pass = session.boundary.guard_weakly("the loss", self._on_pass)
        listen(torch.autograd, "backward", on_pass, self._listening)

    def _on_pass(self, *_: Any) -> None:
        if internals.in_backward_pass():
            return
        counts = [probe.updates for probe in self._optimizers]
        if sum(counts) != self._marked_after:
            self._marks, self._marked_after = {}, sum(counts)
        if not self._has_found_any and max(counts, default=_TRIAL_UPDATES) >= _TRIAL_UPDATES:
            self._marks = {}
            self._listening.close()
            return
        for probe in filter(self._may_displace, self._optimizers):
            if (marks := self._marks.get(id(probe))) is None:
                self._marks[id(probe)] = WeightMarks(probe.parameters)
            # A loop that keeps the first gradient too, as adversarial training does, uses both.
            elif (probe.is_wrapped or marks.have_no_gradients()) and marks.have_moved():
                probe.is_displaced = self._has_found_any = True
                self._on_displaced()

    def _may_displace(self, probe: OptimizerProbe) -> bool:
        if probe.is_evaluating_again or probe.taken_early:
            return False
        # A job's own machinery may swap the weights for their shards between the passes.
        is_plain = self._is_alone and type(probe) is OptimizerProbe and len(self._optimizers) == 1
        return probe.is_wrapped or is_plain
