"""Judges each PyTorch update before it is made, keeps a spike as an incident, and may skip it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerscope._errors import SkipLimitError
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._frameworks.torch.sharding import local_values
from layerscope._frameworks.torch.trees import tensor_leaves
from layerscope._record.metrics import as_number
from layerscope._record.spike_detector import GRADIENT, LOSS, Spike, SpikeDetector
from layerscope._record.torch.incidents.finiteness import float_values, non_finite
from layerscope._record.torch.incidents.nan_guard import NanGuard
from layerscope._record.torch.incidents.skipping import (
    BufferBackup,
    HeldOptimizer,
    clear_gradients,
    device_of,
    sum_over_ranks,
)
from layerscope._record.torch.layers import CallState
from layerscope._record.torch.optimizers import OptimizerProbe
from layerscope._record.torch.registry import HookRegistry
from layerscope._record.torch.signals.clipping import ClippingRecord

# Stands for the norm of finite gradients that is too large for their format.
_HUGE_NORM = 1e38
# So many elements of each gradient tell whether it has been zeroed.
_ELEMENTS_CHECKED = 1024


class _Update(NamedTuple):
    """What is known of an update on one rank, as numbers that can be summed over the ranks."""

    has_passes: float = 0.0
    has_loss: float = 0.0
    loss: float = 0.0
    has_norm: float = 0.0
    squared_norm: float = 0.0
    has_bad_gradient: float = 0.0
    samples: float = 0.0

    def figures(self) -> tuple[float, float, float]:
        """Return the arguments of `SpikeDetector.judge`."""
        loss = self.loss / self.has_loss if self.has_loss else math.nan
        norm = math.sqrt(self.squared_norm / self.has_norm) if self.has_norm else math.nan
        return loss, norm, self.samples

    @property
    def non_finite(self) -> str | None:
        """What is not finite in it, if anything is."""
        return LOSS if not math.isfinite(self.loss) else GRADIENT if self.has_bad_gradient else None


class SpikeGuard:
    """Looks for spikes in a PyTorch run, and leaves out the updates that the options ask it to.

    An update's loss is the sum of what ``backward`` was called on since the one before, so it does
    not matter when the user logs it, or whether. Unless updates may be skipped, nothing here waits
    for a device, and a spike on one is known only after its step.
    """

    def __init__(
        self,
        registry: HookRegistry,
        optimizers: Sequence[OptimizerProbe],
        shared: CallState,
        clipping: ClippingRecord,
        incidents: NanGuard,
    ) -> None:
        self._session = session = shared.observer.session
        self._registry, self._optimizers, self._state = registry, optimizers, shared
        self._clipping, self._incidents = clipping, incidents
        options, guard = session.options, session.boundary.guard
        self._skips, self._in_job = bool(options.skipping), session.writer.world_size > 1
        self._skips_spikes = options.on_spike == "skip"
        # By optimizer. A job's ranks each keep their own spikes, but skip by their common figures.
        self._own: dict[OptimizerProbe | None, SpikeDetector]
        self._own = defaultdict(partial(SpikeDetector, self._skips_spikes and not self._in_job))
        self._common: dict[OptimizerProbe, SpikeDetector] = defaultdict(
            partial(SpikeDetector, True)
        )
        # Since the latest update: each loss followed by its unscaling factor, and the samples.
        self._losses: list[float | Tensor] = []
        self._has_passes = self._in_backward = False
        self._samples = self._times_reached = self._norms_used = 0
        # The optimizer whose update has been judged and has not ended, and the hold on it.
        self._judged: OptimizerProbe | None = None
        self._held: HeldOptimizer | None = None
        # The step of the latest update, if that was skipped, and each optimizer's skips in a row.
        self._skipped_step: int | None = None
        self._in_a_row: dict[OptimizerProbe, int] = defaultdict(int)
        self._uncleared: set[OptimizerProbe] = set()
        self._backup = BufferBackup(registry.structure) if self._skips else None
        self._has_seen_call = False
        self._measure = guard("the check for spikes", self._measure_update)
        self._keep = guard("the incident", self._judge_own)
        self.on_call = guard("the check for spikes", self._on_call)
        self.end_update = guard("the check for spikes", self._end_update)

    def forget(self, optimizer: OptimizerProbe) -> None:
        """Drop all that is known of an optimizer that is no longer watched."""
        self._own.pop(optimizer, None)
        self._common.pop(optimizer, None)
        self._in_a_row.pop(optimizer, None)
        self._uncleared.discard(optimizer)

    def before_backward(self) -> None:
        """Prepare for a backward pass that adds to the gradients."""
        self._times_reached, self._in_backward = self._state.passes.times_reached, True
        if self._uncleared:
            # These did not step after a skip, and would add to the bad batch's gradients.
            clear_gradients(probe.optimizer for probe in self._uncleared)
            self._uncleared = set()
        if self._losses and not self._holds_gradients():
            self._losses = []  # The loop has thrown that batch away.

    def _holds_gradients(self) -> bool:
        """Tell whether the gradients are there and not zeroed, as far as a quick look shows."""
        if any(probe.hides_gradients for probe in self._optimizers):
            return True
        for gradient in self._gradients(self._optimizers):
            values = float_values(gradient)
            if values is None or (self._state.observer.device.holds(values) and not self._skips):
                return True
            with internals.unseen_by_modes():
                if values.flatten()[-_ELEMENTS_CHECKED:].any():
                    return True
        return False

    def after_backward(self, roots: Sequence[Any]) -> None:
        """Note the losses of a backward pass, unless it was that of some other model."""
        passes, device = self._state.passes, self._state.observer.device
        if passes.times_reached == self._times_reached and passes.times_reached:
            return
        if not self._in_backward:
            self.stop_skipping()
            return
        self._has_passes = True
        for root in roots:
            if not (isinstance(root, Tensor) and root.numel() == 1 and root.is_floating_point()):
                continue
            root = root if type(root) is Tensor else local_values(root)
            if device.holds(root):
                if not DeviceStream.of(root.device).is_capturing():
                    self._losses += device.copy_number(root), self._state.gradients.unscale
            elif not root.is_meta:
                self._losses += root.item(), self._state.gradients.unscale
        if not self._optimizers:
            self._judge_in_time(None)
            self._start_update()

    def stop_skipping(self) -> None:
        """Give up on skipping, because the updates are made before their gradients are known."""
        if self._skips:
            self._skips = self._skips_spikes = False
            message = "layerscope cannot skip updates that are made within the backward pass."
            self._session.boundary.warn("skipping", message)

    def release(self) -> None:
        """Give a held optimizer its gradients back, for the wrapper that goes on after it."""
        if self._held is not None:
            self._held.release()

    def before_update(self, optimizer: OptimizerProbe) -> None:
        """Judge an update whose gradients are final, and hold the optimizer still to skip it."""
        if optimizer is self._judged and optimizer.evaluations > 1:
            if self._held is not None:
                self._held.hide_gradients()
            return
        self._judged, self._held = optimizer, None
        if not self._skips:
            self._judge_in_time(optimizer)
        elif self._decide(optimizer):
            self._held = HeldOptimizer(optimizer.optimizer, optimizer.had_state)
            self._skip(optimizer)

    def _end_update(self, optimizer: OptimizerProbe) -> None:
        """Finish an update, or the skipping of it. This comes before its step is complete."""
        judged, held, self._judged, self._held = self._judged, self._held, None, None
        try:
            if held is not None:
                held.release()
            # A loss scaler that skips an update does not call the optimizer.
            if judged is not optimizer and not self._skips:
                self._judge_in_time(optimizer)
            elif judged is not optimizer and self._decide(optimizer) and optimizer.skipped:
                self._skip(optimizer)
            if self._skipped_step is not None and optimizer.skipped:
                clear_gradients([optimizer.optimizer])
                self._uncleared.discard(optimizer)
        finally:
            self._start_update()

    def complete_step(self) -> None:
        """Start on the next step."""
        self._norms_used = 0
        # The start of a compiled or scripted model's call cannot be seen in time.
        if self._skips and not self._has_seen_call:
            self._backup = BufferBackup(self._registry.structure)
        self._has_seen_call = False

    def check_progress(self, optimizer: OptimizerProbe) -> None:
        """Raise `SkipLimitError` if too many steps in a row have been skipped."""
        session = self._session
        if self._in_a_row.get(optimizer, 0) < session.options.max_skips:
            return
        # Whoever catches the error and goes on has accepted the loss's new level.
        count = self._in_a_row.pop(optimizer)
        self._own.clear()
        self._common.clear()
        session.steps.complete()
        session.boundary.guard("statistics", session.flusher.flush)()
        raise SkipLimitError(
            f"The {count} updates up to step {session.step} were all skipped, so the training "
            "makes no progress. Go back to an earlier checkpoint, or raise max_skips if that many "
            f"bad batches can follow each other. For the cause, run: layerscope diagnose "
            f"{session.writer.path}"
        )

    def _on_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Count a training call's samples, and copy the buffers before the step's first one."""
        self._has_passes, first = True, args[0] if args else None
        if type(first) is not Tensor:
            first = next((tensor for _, tensor in tensor_leaves((args, kwargs))), None)
        if first is not None and first.ndim and not first.is_nested:
            self._samples += first.shape[0]
        if self._skips and not self._has_seen_call:
            self._has_seen_call, self._backup = True, BufferBackup(self._registry.structure)

    def _start_update(self) -> None:
        self._losses, self._samples = [], 0
        self._has_passes = self._in_backward = False
        self._norms_used = len(self._clipping.norms)

    def _clipped_norms(self) -> list[Tensor]:
        return list(self._clipping.norms.values())[self._norms_used :]

    def _judge_in_time(self, optimizer: OptimizerProbe | None) -> None:
        """Have the update judged now if its figures are on the host, and else once they arrive."""
        if not (self._has_passes and self._incidents.wants_spikes):
            return
        # The norm is that of all ranks' batches, so it does not tell whose is to be kept.
        norms = self._clipped_norms() if self._clipping.norms and not self._in_job else []
        if any(DeviceStream.of(norm.device).is_capturing() or norm.is_meta for norm in norms):
            return
        values, count = [*self._losses, *norms], len(self._losses)
        detector, samples = self._own[optimizer], self._samples
        report = self._incidents.spike_listener(any(map(self._session.device_rows.holds, values)))

        def judge(*numbers: float) -> None:
            loss = _total(numbers[:count]) if count else math.nan
            norm = math.hypot(*numbers[count:]) if numbers[count:] else math.nan
            if spike := detector.judge(loss, norm, samples):
                report(spike, False)

        self._session.device_rows.when_known(judge, *values)

    def _decide(self, optimizer: OptimizerProbe) -> bool:
        """Tell whether to skip an update, alike on all ranks, and write the reason into the run."""
        session = self._session
        if DeviceStream.of(device_of(optimizer.optimizer)).is_capturing():
            return False
        # A rank on which the measuring fails must still take part.
        update = own = self._measure(optimizer) or _Update()
        if self._in_job:
            update = _Update(*sum_over_ranks(own, optimizer.optimizer))
        # The rest of a step goes with its first skip, as do optimizers that share a backward pass.
        is_same = self._skipped_step == session.step or not update.has_passes
        if self._skipped_step is not None and is_same:
            return True
        if not update.has_passes:
            return False
        spike = self._common[optimizer].judge(*update.figures()) if self._in_job else None
        spike = self._keep(optimizer, own, spike)
        reason: dict[str, Any] = {}
        if update.non_finite and session.options.on_non_finite == "skip":
            reason = {"reason": "non_finite", "of": update.non_finite}
            if own.non_finite:
                self._incidents.keep_non_finite(own.non_finite)
        elif spike and self._skips_spikes:
            reason = {"reason": "spike", **spike._asdict()}
        self._skipped_step = session.step if reason else None
        if reason:
            session.journal.event(session.step, "skip", **reason)
            self._in_a_row[optimizer] += 1
            self._uncleared = set(self._optimizers)
        elif not optimizer.skipped:
            self._in_a_row[optimizer] = 0
        return bool(reason)

    def _judge_own(
        self, optimizer: OptimizerProbe, own: _Update, common: Spike | None
    ) -> Spike | None:
        """Keep this rank's step if it spikes, and return the spike by which to skip."""
        loss, norm, samples = own.figures()
        spike = self._own[optimizer].judge(loss, math.nan if self._in_job else norm, samples)
        decisive = common if self._in_job else spike
        report = self._incidents.spike_listener(False)
        if spike is not None:
            report(spike, self._skips_spikes and decisive is not None)
        return decisive

    def _measure_update(self, optimizer: OptimizerProbe) -> _Update:
        """Return this rank's figures of an update, waiting for the device if need be."""
        if not self._has_passes and len(self._optimizers) > 1:
            return _Update()
        loss = _total([as_number(value) for value in self._losses])
        update = _Update(1.0, float(bool(self._losses)), loss, samples=self._samples)
        if optimizer.skipped:
            return update  # The loss scaler has found an overflow, which is no fault.
        # A loss scaler unscales and checks the gradients of each optimizer at its turn.
        probes = [optimizer] if self._incidents.is_scaled else self._optimizers
        with internals.unseen_by_modes():
            parts = [v for v in map(float_values, self._gradients(probes)) if v is not None]
            norm = as_number(torch.nn.utils.get_total_norm(parts))
            if not math.isfinite(norm):
                if non_finite(dict(enumerate(parts))):
                    return update._replace(has_bad_gradient=1.0)
                norm = _HUGE_NORM
        if (scale := getattr(optimizer.optimizer, "grad_scale", None)) is not None:
            norm /= as_number(scale)  # A fused optimizer receives gradients that are still scaled.
        if clipped := self._clipped_norms():
            norm = min(math.hypot(*map(as_number, clipped)), _HUGE_NORM)
        return update._replace(has_norm=1.0, squared_norm=norm * norm)

    def _skip(self, optimizer: OptimizerProbe) -> None:
        optimizer.skip()
        if self._backup is not None:
            self._backup.restore()

    @staticmethod
    def _gradients(probes: Sequence[OptimizerProbe]) -> Iterator[Tensor]:
        groups = (group for probe in probes for group in probe.optimizer.param_groups)
        return (p.grad for group in groups for p in group["params"] if p.grad is not None)


def _total(numbers: Sequence[float]) -> float:
    """Return the sum of some losses, each of which is followed by its unscaling factor."""
    return sum(numbers[at] * numbers[at + 1] for at in range(0, len(numbers), 2))
