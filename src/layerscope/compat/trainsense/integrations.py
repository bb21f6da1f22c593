"""Timings and gradient summaries from inside a training loop."""

import logging
from collections.abc import Iterable
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor, nn

from layerscope._api.profile import check_is_torch
from layerscope._frameworks.torch.profiling.passes import PassTimer
from layerscope.compat.trainsense._results import Result, log, percent

if TYPE_CHECKING:
    from layerscope.compat.trainsense._callback import TrainSenseTRLCallback

__all__ = ["TrainSenseTRLCallback", "TrainStepMonitorHook"]


class TrainStepMonitorHook:
    """Times a model's passes inside a ``with`` block, and counts the batches that it is told of."""

    def __init__(self, model: nn.Module, log_level: int = logging.INFO) -> None:
        check_is_torch(model, "TrainStepMonitorHook")
        self.model, self.log_level = model, log_level
        self._timer = PassTimer(model)
        self.reset_stats()

    def attach_hooks(self, modules_to_hook: Iterable[nn.Module] | None = None) -> None:
        """With ``modules_to_hook``, each call of one of them counts as a forward pass."""
        self._timer.attach([self.model] if modules_to_hook is None else modules_to_hook)

    def detach_hooks(self) -> None:
        self._timer.detach()

    def reset_stats(self) -> None:
        self._timer.forward.clear()
        self._timer.backward.clear()
        self._batches = self._errors = 0
        self._loss: Tensor | float | None = None

    def record_batch_start(self) -> None:
        self._batches += 1

    def record_batch_error(self) -> None:
        self._errors += 1

    def record_loss(self, loss_tensor: Tensor | float) -> None:
        """Call it before ``backward``, so that the loss's own part of that pass counts."""
        self._timer.follow(loss_tensor)
        self._loss = loss_tensor.detach().mean() if isinstance(loss_tensor, Tensor) else loss_tensor

    def get_summary(self) -> Result:
        """The error rate is a percentage. What was not measured is None."""
        forward, backward = self._timer.forward, self._timer.backward
        return {
            "total_batches_processed": self._batches,
            "batch_error_count": self._errors,
            "batch_error_rate": percent(self._errors, self._batches),
            "avg_forward_time_ms": 1000 * fmean(forward) if forward else None,
            "avg_backward_time_ms": 1000 * fmean(backward) if backward else None,
            "last_recorded_loss": None if self._loss is None else float(self._loss),
            "num_forward_timings": len(forward),
            "num_backward_timings": len(backward),
        }

    def __enter__(self) -> Self:
        self.attach_hooks()
        return self

    def __exit__(self, *_: object) -> None:
        self.detach_hooks()
        log.log(self.log_level, "Steps so far: %s", self.get_summary())


def __getattr__(name: str) -> Any:
    """The callback is loaded on first use, since it loads Transformers."""
    if name != "TrainSenseTRLCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from layerscope.compat.trainsense._callback import TrainSenseTRLCallback

    return TrainSenseTRLCallback
