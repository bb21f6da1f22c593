"""The hooks on the optimizers of DeepSpeed and FSDP1, which update flat partitions.

They observe the stand-ins of `_frameworks.torch.partitions`, which have gradients and optimizer
state only while they are being updated.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from layerscope._frameworks.patches import Patches
from layerscope._frameworks.torch.partitions import deepspeed, fsdp
from layerscope._frameworks.torch.partitions.fragments import span_of
from layerscope._frameworks.torch.partitions.lookup import with_views
from layerscope._frameworks.torch.partitions.optimizer import PartitionedOptimizer
from layerscope._record.adapters import check_features
from layerscope._record.torch.optimizers import Arguments, OptimizerProbe

if TYPE_CHECKING:
    from layerscope._record.torch.watcher import TorchWatcher


class PartitionListeners(NamedTuple):
    """What a probe of partitions tells the watcher, besides what every probe does.

    Attributes:
        on_group_gradients: The gradients of a further group of parameters can be read.
        on_group_updated: A group was updated, and its gradients are about to go.
        on_scaled: The loss is about to be multiplied by this scale.
        on_clipped: The gradients of these weights were clipped, and had this norm before.
    """

    on_group_gradients: Callable[[OptimizerProbe], None]
    on_group_updated: Callable[[OptimizerProbe], None]
    on_scaled: Callable[[float], None]
    on_clipped: Callable[[list[Tensor], Tensor], None]


class PartitionProbe(OptimizerProbe):
    """What the probes of both libraries share."""

    optimizer: PartitionedOptimizer
    hides_gradients = True

    def __init__(self, listeners: PartitionListeners, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._listeners = listeners
        self.follow_weights()

    def follow_weights(self) -> None:
        self.optimizer.follow_weights()

    @contextmanager
    def states(self) -> Iterator[Any]:
        self.optimizer.show_state()
        try:
            yield self.optimizer.state
        finally:
            self.optimizer.hide()

    def layer_shares(self) -> dict[str, float]:
        own, even = Counter[str](), dict[str, float]()
        for probe in self.parameters:
            if probe.parameter.requires_grad and (span := span_of(probe.parameter)):
                own[probe.layer] += span.length
                even[probe.layer] = even.get(probe.layer, 0) + prod(span.shape) / span.parts
        return {layer: own[layer] / count for layer, count in even.items() if count}

    def abandon_step(self) -> None:
        super().abandon_step()
        self.optimizer.hide()

    def detach(self) -> None:
        self.optimizer.hide()
        super().detach()

    def _show(self, stepping: Optimizer) -> None:
        self.optimizer.show_gradients(stepping)
        self.optimizer.show_state(only_stepping=True)


class FsdpProbe(PartitionProbe):
    """The probe of an optimizer of ``FullyShardedDataParallel``, which steps as any other does."""

    def __init__(self, listeners: PartitionListeners, *arguments: Any) -> None:
        super().__init__(listeners, *arguments)
        check_features(self._session, fsdp.LAYOUT)

    def _begin(self, has_closure: bool = False) -> None:
        self.optimizer.follow_settings()
        super()._begin(has_closure)

    def _take_gradients(self) -> None:
        if self._gradients_due:
            self.follow_weights()
            self._show(self.optimizer.inner)
        super()._take_gradients()

    def _finish(self) -> None:
        try:
            self.optimizer.show_state()
            super()._finish()
        finally:
            self.optimizer.hide()


class DeepSpeedProbe(PartitionProbe):
    """The probe of one of DeepSpeed's optimizers.

    One update is one ``step`` of the wrapper. That steps the real optimizer for one group after
    another, or never if the gradients overflowed. Each group's gradient exists only for its turn.
    """

    optimizer: deepspeed.DeepSpeedPartitions

    def __init__(self, listeners: PartitionListeners, *arguments: Any) -> None:
        super().__init__(listeners, *arguments)
        view, guard = self.optimizer, self._session.boundary.guard
        check_features(self._session, deepspeed.LAYOUT)
        self._in_wrapper = self._is_under_scaler = False
        self._groups_seen, self._patches = 0, Patches()
        if (backup := view.backup) is not None:
            self._handles += [
                backup.register_step_pre_hook(guard("gradients", self._before)),
                backup.register_step_post_hook(guard("updates", self._after)),
            ]
        enter, leave = guard("gradients", self._enter), guard("updates", self._leave)

        def step(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            enter()
            try:
                result = original(*args, **kwargs)
            finally:
                self._in_wrapper = False
            leave()
            return result

        self._patches.wrap(view.wrapper, "step", step)
        self._listen(view.SCALING, guard("the loss scale", self._note_scale))
        self._listen(view.MOVING, guard("weights", view.release))

    def detach(self) -> None:
        self._patches.undo()
        super().detach()

    def before_scaler_step(self) -> None:
        self._is_under_scaler = True

    def after_scaler_step(self) -> None:
        """Do nothing, since a scaler steps each group. `_leave` sees whether it skipped them."""

    def _listen(self, names: tuple[str, ...], listener: Callable[[], object]) -> None:
        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            listener()
            return original(*args, **kwargs)

        for name in names:
            if hasattr(self.optimizer.wrapper, name):
                self._patches.wrap(self.optimizer.wrapper, name, call)

    def _note_scale(self) -> None:
        if (scale := self.optimizer.loss_scale) != 1:
            self._listeners.on_scaled(scale)

    def _enter(self) -> None:
        self._in_wrapper, self._is_under_scaler, self._groups_seen = True, False, 0
        # During its turns, the real optimizer has only one group at a time.
        self.optimizer.follow_settings()
        self.follow_weights()

    def _before(self, stepping: Optimizer, args: Any, kwargs: dict[str, Any]) -> Arguments:
        if not self._in_wrapper:
            return args, kwargs
        if self._groups_seen and self._depth > 1:
            self._depth += 1  # A subclass has called `super().step()`.
            return args, kwargs
        # DeepSpeed's Adam for the CPU is given the factor that unscales and clips.
        factor = kwargs.get("grad_scale")
        self.optimizer.grad_scale = 1 / factor if factor else None
        self._groups_seen += 1
        self._show(stepping)
        if self._groups_seen == 1:
            self._depth = 0
            super()._before(stepping, (stepping,), {})
        else:
            self._listeners.on_group_gradients(self)
            self._observe_gradients(self.parameters, self.call)
            self._batches.prepare_updates(self.parameters, self._session.plan, self.optimizer.state)
        self._depth = 2
        return args, kwargs

    def _after(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._in_wrapper and self._depth == 1:
            try:
                self.optimizer.show_state(only_stepping=True)
                self._listeners.on_group_updated(self)
            finally:
                self.optimizer.hide()

    def _leave(self) -> None:
        view, session, self._depth = self.optimizer, self._session, 0
        if not self._groups_seen:
            self._begin()
            if view.overflowed or self._is_under_scaler:
                self.skip()
                what, reason = "the gradients of skipped steps", "DeepSpeed drops them on overflow"
            else:
                what, reason = "gradients", "DeepSpeed updates the weights without the optimizer"
            session.journal.unobserved(session.step, what, reason)
        if not self.skipped and (norm := view.norm_before_clipping) is not None:
            weights = [probe.parameter for probe in self.parameters]
            self._listeners.on_clipped(weights, torch.as_tensor(norm))
        self._finish()


def follow_partitions(watcher: "TorchWatcher") -> None:
    """Update the stand-ins, and make them if the model was partitioned after ``watch``."""
    if watcher.steps.number == watcher.steps.first:
        unused = [probe for probe in watcher.optimizers if not probe.has_stepped]
        for probe, view in zip(unused, with_views(p.optimizer for p in unused), strict=True):
            if view is not probe.optimizer:
                watcher.replace_optimizer(probe, view)
    for probe in watcher.optimizers:
        probe.follow_weights()


def probe_partitions(
    listeners: PartitionListeners, optimizer: PartitionedOptimizer, *arguments: Any
) -> PartitionProbe:
    """Return a new probe for a view. The other arguments are those of `OptimizerProbe`."""
    is_deepspeed = isinstance(optimizer, deepspeed.DeepSpeedPartitions)
    return (DeepSpeedProbe if is_deepspeed else FsdpProbe)(listeners, optimizer, *arguments)
