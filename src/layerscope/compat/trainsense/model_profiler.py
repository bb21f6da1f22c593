"""Where inference and training steps spend their time, from ``layerscope.profile``."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from layerscope._api.profile import Profile, check_counts, check_is_torch, profile
from layerscope._errors import LayerscopeWarning, UnsupportedError, UsageError
from layerscope._frameworks.torch.profiling.feeding import device_of, is_shape
from layerscope._frameworks.torch.profiling.restoring import restored
from layerscope._profile.wording import scaled
from layerscope.compat.trainsense._batches import Loss, TargetMaker, made_up_input, training_inputs
from layerscope.compat.trainsense._operators import operator_keys
from layerscope.compat.trainsense._results import FAILURES, MB, PARTS, Result, failure, in_units

__all__ = ["ModelProfiler"]


class ModelProfiler:
    """Moves the model to ``device``, if one is given. Profiling leaves everything as it was.

    A result has the key ``error`` only if the steps failed.
    """

    def __init__(self, model: nn.Module, device: str | torch.device | None = None) -> None:
        check_is_torch(model, "ModelProfiler")
        self.device = device_of(model) if device is None else _usable(device, device_of(model))
        self.model = model if device is None else model.to(self.device)
        # What the latest result was made from, unless that was a failure.
        self._latest: Profile | None = None

    def profile_model(
        self,
        input_shape: tuple[int, ...],
        iterations: int = 50,
        warmup: int = 10,
        use_torch_profiler: bool = True,
        profiler_activities: list[Any] | None = None,
        profiler_sort_by: str = "self_cpu_time_total",
        profiler_row_limit: int = 10,
        input_dtype: torch.dtype = torch.float32,
    ) -> Result:
        """Time inference on a made-up input, whose shape begins with the batch size."""
        if not is_shape(input_shape) or min(input_shape) < 1:
            raise UsageError(
                f"input_shape must be sizes such as (32, 64), not {input_shape!r:.60}."
            )
        result = self._begin("inference", iterations, warmup, use_torch_profiler, input_dtype)
        result["input_shape"] = tuple(input_shape)
        try:
            batch = made_up_input(self.model, input_shape, input_dtype).to(device_of(self.model))
            found = self._latest = profile(self.model, batch, steps=iterations, warmup=warmup)
        except FAILURES as error:
            return result | failure("Profiling inference", error)
        step_ms = 1000 / found.steps_per_second
        result |= _measured(found) | {
            "avg_total_time_ms": step_ms,
            "throughput_batches_per_sec": found.steps_per_second,
            "throughput_samples_per_sec": found.samples_per_second,
            "total_timed_duration_sec": found.steps * step_ms / 1000,
        }
        if use_torch_profiler:
            result |= operator_keys(
                found, profiler_activities, profiler_sort_by, profiler_row_limit
            )
        return result

    def profile_training_step(
        self,
        data_loader: Iterable[Any],
        criterion: Loss,
        optimizer: Optimizer,
        target_generator: TargetMaker | None = None,
        input_dtype: torch.dtype = torch.float32,
        iterations: int = 10,
        warmup: int = 3,
        use_torch_profiler: bool = True,
        profiler_activities: list[Any] | None = None,
        profiler_sort_by: str = "self_cpu_time_total",
        profiler_row_limit: int = 15,
    ) -> Result:
        """Time each part of a step. A short loader is read again.

        Where the batches have no targets, ``target_generator`` makes them from the output.
        """
        result = self._begin("training_step", iterations, warmup, use_torch_profiler, input_dtype)
        result["optimizer_type"] = type(optimizer).__name__
        result["criterion_type"] = getattr(criterion, "__name__", type(criterion).__name__)
        try:
            with restored(data_loader, eager=False):
                batches, loss = training_inputs(
                    self.model, data_loader, criterion, target_generator, input_dtype
                )
                found = self._latest = profile(
                    self.model,
                    batches,
                    loss,
                    optimizer,
                    steps=iterations,
                    warmup=warmup,
                    train=True,
                )
        except FAILURES as error:
            return result | failure("Profiling a training step", error)
        result |= _measured(found) | _breakdown(found) | {"warning": " ".join(found.notes) or None}
        if use_torch_profiler:
            result |= operator_keys(
                found, profiler_activities, profiler_sort_by, profiler_row_limit
            )
        return result

    def _begin(
        self, kind: str, iterations: int, warmup: int, use_profiler: bool, dtype: torch.dtype
    ) -> Result:
        check_counts(1, iterations=iterations)
        check_counts(0, warmup=warmup)
        if not isinstance(dtype, torch.dtype):
            raise UnsupportedError(f"input_dtype must be a torch.dtype, not {dtype!r:.60}.")
        self._latest = None
        return {
            "profiling_type": kind,
            "input_dtype": str(dtype),
            "device": str(self.device),
            "use_torch_profiler": use_profiler,
            "profiler_data": {},
            "profiler_error": None,
        }


def _usable(device: str | torch.device, present: torch.device) -> torch.device:
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device must be one such as 'cpu' or 'cuda', not {device!r}.") from error
    if chosen.type == "cuda" and not torch.cuda.is_available():
        message = f"CUDA is not available, so the model stays on {present}."
        warnings.warn(message, LayerscopeWarning, stacklevel=3)
        return present
    return chosen


def _measured(found: Profile) -> Result:
    peak, reserved = found.memory["peak"], found.memory["peak_reserved"]
    return {
        "input_dtype": found.input_dtype and f"torch.{found.input_dtype}",
        "device": found.device,
        "iterations": found.steps,
        "warmup": found.warmup,
        "max_memory_allocated_b": peak,
        "max_memory_allocated_mb": in_units(peak, MB),
        "max_memory_allocated_formatted": scaled(peak, "B"),
        "max_memory_reserved_b": reserved,
        "max_memory_reserved_formatted": scaled(reserved, "B"),
    }


def _breakdown(found: Profile) -> Result:
    means = dict(zip(found.timings["part"], map(float, found.timings["mean_ms"]), strict=True))
    parts = {name: means[part] for name, part in PARTS.items()}
    parts["data_total_load"] = means["fetch"] + means["transfer"]
    return {
        "total_profiled_duration_sec": found.steps * means["step"] / 1000,
        "avg_step_time_ms": means["step"],
        **{f"avg_{name}_time_ms": mean for name, mean in parts.items()},
        **{f"percent_time_{name}": 100 * mean / means["step"] for name, mean in parts.items()},
    }
