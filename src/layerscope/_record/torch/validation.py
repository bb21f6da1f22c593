"""Records the first batches of each validation pass, apart from the training's rows.

Here a *pass* is all the calls of the models between two steps that are not trained on, and its rows
belong to the step that it follows. They have series of their own, which the flusher writes to the
table ``validation``. They share no state with the training's, and a NaN in them is only counted.

Under torchember, a batch is *marked* if the tags have changed since the step. The user has then
asked for it, so no schedule applies.
"""

from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerscope._frameworks.torch.structure import Structure
from layerscope._frameworks.torch.trees import MOST_LEAVES, tensor_leaves
from layerscope._record.plan import StepPlan
from layerscope._record.series import TensorSeries
from layerscope._record.steps import OPEN
from layerscope._record.torch.layers import CallState, HookLevel, LayerProbe
from layerscope._record.torch.registry import HookRegistry
from layerscope._stats.rows import Series, withdrawal_of

# How many batches of a pass are recorded.
BATCHES = 4
_MARKED_BATCHES = 256
# Recorded passes are this many steps apart if they come at every step, as acting or sampling does,
# and in any case once this many have been recorded.
_SPACING = 16
_NO_VALUES = np.zeros(0, np.float32)


class _Schedule:
    """Chooses the passes to record, so that a loop that makes many of them pays for few."""

    def __init__(self) -> None:
        self._recorded = 0
        # The steps that the latest pass followed, and the latest recorded one.
        self.seen_at: int | None = None
        self._recorded_at: int | None = None

    def admit(self, step: int, stride: int) -> bool:
        """Note a pass that follows ``step``, and tell whether to record it."""
        is_frequent = self.seen_at == step - 1 or self._recorded >= _SPACING
        self.seen_at, spacing = step, max(stride, _SPACING if is_frequent else 1)
        if self._recorded_at is not None and step - self._recorded_at < spacing:
            return False
        self._recorded, self._recorded_at = self._recorded + 1, step
        return True


class ValidationRecorder:
    """Decides which calls are recorded as validation, and takes their tensors from the probes.

    The watcher offers it each outermost call that does not train. If `begin_call` accepts one, the
    probes call `take_inputs` and `take_outputs` during it, and `end_call` after it.
    """

    def __init__(
        self,
        shared: CallState,
        registry: HookRegistry,
        hook_level: Callable[[], HookLevel | None],
        marks: bool,
    ) -> None:
        self._state, self._registry, self._hook_level = shared, registry, hook_level
        self._observer = shared.observer
        self._session = session = shared.observer.session
        self._has_activations = "activation" in session.options.kinds
        # By `training`, so that sampling in train mode cannot crowd out the validation proper.
        self._schedules = {True: _Schedule(), False: _Schedule()}
        # The latest recorded pass: its step, its mode, and the number of its current batch.
        self._plan, self._in_train_mode, self._batch = StepPlan(-1), False, 0
        # The number of the first batch not to record, and the tags if the batch is marked.
        self._end, self._marks = 0, marks
        self._tags: dict[str, Any] | None = None
        # The layers that the user's code has called in that batch, and the tensors taken in it.
        self._entries: list[LayerProbe] = []
        self._taken: set[tuple[TensorSeries, int]] = set()
        # The pass's rows, each with its batch and whether gradients were on.
        self._rows: list[tuple[Series, int, bool]] = []
        self._has_gradients = False
        self._targets: dict[tuple[str, str], TensorSeries] = {}
        # The probes that have hooks only for the call in progress.
        self._hooked: list[LayerProbe] = []
        self._structure: Structure | None = None
        self._fused: set[int] = set()
        self.take_inputs = session.boundary.guard("validation", self._take_inputs)
        self.take_outputs = session.boundary.guard("validation", self._take_outputs)

    @property
    def fused_layers(self) -> set[int]:
        """The ids of the modules on which a hook would change the rounding of a validation.

        `TransformerEncoderLayer.forward` leaves its fused kernel if it finds any hook within it.
        """
        if self._structure is not (structure := self._registry.structure):
            self._structure = structure
            self._fused = {
                id(part)
                for layer in structure.layers.values()
                if isinstance(layer.module, nn.TransformerEncoderLayer)
                for part in layer.module.modules()
            }
        return self._fused

    def begin_call(self, probe: LayerProbe, is_evaluating: bool) -> None:
        """Have an outermost call recorded, if it is in one of a due pass's first batches."""
        session, steps = self._session, self._session.steps
        step, in_train_mode = steps.upcoming - 1, probe.layer.root.training
        if step < steps.first or (steps.state is OPEN and not steps.counts_calls):
            return
        schedule = self._schedules[in_train_mode]
        tags = session.journal.tags_since(step) if self._marks else None
        # A transform or a metric that the training calls without gradients begins no pass.
        may_begin = schedule.seen_at != step or (tags is not None and tags != self._tags)
        if may_begin and (is_evaluating or self._registry.is_trained(probe.layer.module)):
            if tags is None:
                self._begin_pass(schedule, step, in_train_mode)
            elif not session.paused:
                self._begin_marked(tags, step, in_train_mode)
        is_same_pass = (step, in_train_mode) == (self._plan.step, self._in_train_mode)
        if not is_same_pass or self._batch >= self._end or self._tags not in (None, tags):
            return
        if probe in self._entries and (probe is self._entries[0] or probe.takes_batch):
            self._batch, self._entries, self._taken = self._batch + 1, [], set()
        if probe not in self._entries:
            self._entries.append(probe)
        if self._batch < self._end and not session.paused:
            self._state.listener, self._has_gradients = self, torch.is_grad_enabled()
            self._add_hooks()

    def end_call(self) -> None:
        """Remove the hooks that only this call needed."""
        hooked, self._hooked = self._hooked, []
        if self._may_change_hooks():
            for probe in hooked:
                probe.set_hooks(self._hook_level() or HookLevel.ENTRIES)

    def withdraw(self, only_with_gradients: bool = False) -> None:
        """Remove the rows of the latest pass, unless the next step has already opened."""
        rows, self._rows, self._end = self._rows, [], 0
        if (step := self._plan.step) == self._session.steps.upcoming - 1:
            for series, batch, has_gradients in rows:
                if has_gradients or not only_with_gradients:
                    add = self._session.row_buffer.add_array
                    add(step, series, withdrawal_of(batch), _NO_VALUES)

    def _begin_pass(self, schedule: _Schedule, step: int, in_train_mode: bool) -> None:
        """Start on a pass if it is due. A step has room for one, and eval mode takes precedence."""
        session = self._session
        # The budget measures a step's cost, so under it each batch stands for a recorded step.
        stride = session.stride * (BATCHES if session.stride > session.options.every else 1)
        is_taken = step == self._plan.step and (in_train_mode or self._tags is not None)
        if session.paused or is_taken:
            schedule.seen_at = step
        elif schedule.admit(step, stride):
            self.withdraw()
            self._plan, self._in_train_mode = StepPlan(step, True), in_train_mode
            self._batch, self._entries, self._taken = 0, [], set()
            self._end, self._tags = BATCHES, None

    def _begin_marked(self, tags: dict[str, Any], step: int, in_train_mode: bool) -> None:
        """Start on the batches that have these tags, after any earlier ones of the same pass."""
        self._schedules[in_train_mode].seen_at = step
        if step == self._plan.step:
            self._batch += bool(self._entries)
        else:
            self._batch, self._rows = 0, []
        self._plan, self._in_train_mode = StepPlan(step, True), in_train_mode
        self._entries, self._taken = [], set()
        self._end, self._tags = self._batch + _MARKED_BATCHES, tags
        self._session.journal.event(step, "validation_tags", call=self._batch, tags=tags)

    def _may_change_hooks(self) -> bool:
        """Tell whether the inner layers have no hooks, and no compiled graph depends on that."""
        is_low = self._hook_level() in (HookLevel.ENTRIES, HookLevel.SIGNALS)
        return is_low and not self._state.is_compiled

    def _add_hooks(self) -> None:
        if self._has_activations and self._may_change_hooks():
            fused, layers = self.fused_layers, self._registry.layers
            self._hooked = [probe for key, probe in layers.items() if key not in fused]
            for probe in self._hooked:
                probe.set_hooks(HookLevel.OUTPUTS)

    def _take_inputs(
        self, probe: LayerProbe, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if probe.takes_batch:
            self._take(probe, "input", dict(enumerate(args)) | kwargs)

    def _take_outputs(self, probe: LayerProbe, output: Any) -> None:
        if probe.chosen and self._has_activations:
            self._take(probe, "activation", output)

    def _take(self, probe: LayerProbe, kind: str, value: Any) -> None:
        """Record a call's tensors, unless the layer has already run in this batch."""
        path = probe.layer.path
        for suffix, tensor in islice(tensor_leaves(value), MOST_LEAVES):
            key = kind, path + suffix
            target = self._targets.get(key) or self._new_target(probe, kind, suffix, tensor)
            if (target, probe.call_offset) not in self._taken:
                self._taken.add((target, probe.call_offset))
                self._observer.observe(self._plan, target, self._batch + probe.call_offset, tensor)
                self._rows.append((target.series, self._batch, self._has_gradients))

    def _new_target(
        self, probe: LayerProbe, kind: str, suffix: str, tensor: Tensor
    ) -> TensorSeries:
        path = probe.layer.path
        axis = probe.unit_axis_of(suffix, tensor) if kind == "activation" else None
        target = self._observer.validation_series(kind, path + suffix, path, axis)
        self._targets[kind, path + suffix] = target
        return target
