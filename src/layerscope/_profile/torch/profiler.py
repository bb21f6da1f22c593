"""Profiles a PyTorch model.

Plain steps are timed first, so that no instrument slows them. Further passes over the largest batch
then measure the operators and memory (with ``torch.profiler``), the FLOPs, and the layers' times.
"""

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.optim import Optimizer
from torch.profiler import ProfilerActivity

from layerscope._errors import UsageError
from layerscope._frameworks.torch.memory import dtype_name
from layerscope._frameworks.torch.structure import Layer, Structure
from layerscope._frameworks.torch.trees import tensors_in
from layerscope._profile.step_profile import PARTS, WARMUP_STEPS, Profile, timing_table
from layerscope._profile.torch import batch_adapter
from layerscope._profile.torch.internals import host_allocations, is_compiled, profiler_is_running
from layerscope._profile.torch.layer_timer import time_layers
from layerscope._profile.torch.op_counter import OpCounter, size_of, weight_bytes
from layerscope._record.torch.trial_runs import copied_if_lazy, off_the_record, restored

_OPERATOR_COLUMNS = ["operator", "calls", "cpu_ms", "device_ms"]
# The prefix of the names under which the parts of a step show in a trace.
_LABEL = "step: "
_LOG_LEVEL = "KINETO_LOG_LEVEL"


@contextmanager
def _quiet_profiler() -> Iterator[None]:
    """Keep Kineto, the library under ``torch.profiler``, from printing each start and stop.

    This is used only on the CPU. On a GPU its messages can explain a missing trace.
    """
    chosen = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    try:
        yield
    finally:
        if not chosen:
            del os.environ[_LOG_LEVEL]


def trace_step(
    step: Callable[[], object], device: torch.device, path: Path | None
) -> tuple[pd.DataFrame, int]:
    """Run one step under ``torch.profiler``, and write a Chrome trace if there is a ``path``.

    Return the operators, slowest first, and the most bytes that the step added on the CPU.
    """
    activities = [ProfilerActivity.CPU]
    on_device = getattr(ProfilerActivity, device.type.upper(), ProfilerActivity.CPU)
    if on_device not in activities and on_device in torch.profiler.supported_activities():
        activities.append(on_device)
    profiler = torch.profiler.profile(activities=activities, profile_memory=True, acc_events=True)
    with _quiet_profiler() if device.type == "cpu" else nullcontext(), profiler:
        step()
    if path is not None:
        profiler.export_chrome_trace(str(path))
    rows = [
        (row.key, row.count, row.self_cpu_time_total / 1e3, row.self_device_time_total / 1e3)
        for row in profiler.key_averages()
        if not row.key.startswith((_LABEL, "[memory]"))
    ]
    table = pd.DataFrame(rows, columns=_OPERATOR_COLUMNS)
    if len(activities) == 1:
        table["device_ms"] = float("nan")
    table = table.sort_values(["device_ms", "cpu_ms"], ascending=False, ignore_index=True)
    return table, max(accumulate(host_allocations(profiler), initial=0))


# How many passes the layers' times are the median of.
_FEWEST_PASSES, _MOST_PASSES = 3, 5


@dataclass
class _StepRunner:
    """Runs a training or inference step, in parts that can be timed one by one."""

    task: batch_adapter.ModelWithLoss
    optimizer: Optimizer | None
    training: bool
    device: torch.device

    def parts(self, batch: Any) -> Iterator[None]:
        """Take one step as a generator that yields after each part, so that the caller can time it.

        The parts are the transfer to the device, forward, loss, backward and optimizer.
        """
        batch = batch_adapter.moved(batch, self.device)
        yield
        output, target = self.task.forward(batch)
        yield
        loss = self.task.loss(output, target) if self.training else None
        del output
        yield
        if loss is not None:
            batch_adapter.backward(loss)
        del loss
        yield
        if self.optimizer is not None:
            self.optimizer.step()
            torch.clear_autocast_cache()
        self.clear_gradients()
        yield

    def clear_gradients(self) -> None:
        if self.training:
            for owner in (self.optimizer, self.task.model, self.task.loss_fn):
                if isinstance(owner, Optimizer | nn.Module):
                    owner.zero_grad()

    def labelled_step(self, batch: Any) -> None:
        """Take a step with each part named for the profiler's trace."""
        parts = self.parts(batch)
        for name in list(PARTS)[1:]:
            with torch.profiler.record_function(_LABEL + name):
                next(parts)
        batch_adapter.synchronize(self.device)


def measure(
    model: nn.Module,
    batches: Any,
    loss_fn: Callable[..., Any] | None,
    optimizer: Any,
    *,
    steps: int,
    training: bool,
    warmup: int = WARMUP_STEPS,
    trace: Path | None = None,
) -> Profile:
    """Time a model's steps, measure its operators and layers, and return the ``Profile``.

    This does the work of ``layerscope.profile``, and undoes every change to the model.
    """
    batch_adapter.check_optimizer(optimizer, model)
    if profiler_is_running():
        raise UsageError("torch.profiler is running already. Call profile outside it.")
    given = model, optimizer, loss_fn
    model, (optimizer, loss_fn) = copied_if_lazy(model, given[1:])
    made_up = batch_adapter.is_shape(batches)
    task = batch_adapter.ModelWithLoss(model, loss_fn, any_loss=made_up)
    runner = _StepRunner(
        task, optimizer if training else None, training, batch_adapter.device_of(model)
    )
    feed = batch_adapter.RepeatedBatches(
        batch_adapter.made_up_batch(model, batches) if made_up else batches, replay=False
    )
    with (
        restored(*(given if model is given[0] else ()), batches, eager=False),
        torch.set_grad_enabled(training),
    ):
        # A model that is training may keep some layers in evaluation mode on purpose.
        if not (training and model.training):
            model.train(training)
        seconds, sizes, batch = _time_steps(runner, feed, warmup + steps)
        skipped = min(warmup, len(seconds) - 1)
        seconds, samples = seconds[skipped:], sum(sizes[skipped:])
        operators, memory = _operators_and_memory(runner, batch, trace)
        layers, flops = _measure_layers(
            runner, batch_adapter.moved(batch, runner.device), len(seconds)
        )
    notes = _notes(runner, feed, made_up, len(seconds), steps)
    first = batch_adapter.first_tensor(batch_adapter.as_tensors(batch))
    return Profile(
        training=training,
        device=str(runner.device),
        steps=len(seconds),
        warmup=skipped,
        input_shape=None if first is None else tuple(first.shape),
        input_dtype=None if first is None else dtype_name(first),
        optimizer=None if runner.optimizer is None else type(optimizer).__name__,
        loss=getattr(loss_fn, "__name__", type(loss_fn).__name__) if loss_fn is not None else None,
        timings=timing_table(seconds),
        samples_per_second=samples / float(np.sum(seconds)) or None,
        layers=layers,
        operators=operators,
        flops=flops,
        memory=memory,
        notes=tuple(notes),
    )


@contextmanager
def _frozen_garbage_collector() -> Iterator[None]:
    """Keep the garbage collector away from the objects that exist already.

    A full collection is rare in training, but one such pause would skew a profile of a few steps.
    """
    if gc.get_freeze_count():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@_frozen_garbage_collector()
def _time_steps(
    runner: _StepRunner, feed: batch_adapter.RepeatedBatches, count: int
) -> tuple[list[list[float]], list[int], Any]:
    """Take up to ``count`` steps. Return their parts' seconds, their sizes and the largest
    batch.
    """
    seconds, sizes = [], []
    largest, most = None, -1
    batch_adapter.synchronize(runner.device)
    marks = [time.perf_counter()]
    for _, batch in zip(range(count), feed, strict=False):
        marks.append(time.perf_counter())
        for _ in runner.parts(batch):
            batch_adapter.synchronize(runner.device)
            marks.append(time.perf_counter())
        parts = [end - start for start, end in pairwise(marks)]
        # A part that does not apply gets 0, and its bookkeeping counts to the part before it.
        if not runner.training:
            parts[2:] = sum(parts[2:]), 0.0, 0.0, 0.0
        elif runner.optimizer is None:
            parts[4:] = sum(parts[4:]), 0.0
        seconds.append(parts)
        tensors = batch_adapter.as_tensors(batch)
        sizes.append(batch_adapter.batch_size(tensors) or 0)
        if (size := size_of(tensors_in(tensors))) > most:
            largest, most = batch, size
        marks = [time.perf_counter()]
    return seconds, sizes, largest


def _operators_and_memory(
    runner: _StepRunner, batch: Any, trace: Path | None
) -> tuple[pd.DataFrame, dict[str, int | None]]:
    """Trace one step, and return ``Profile.operators`` and ``Profile.memory``."""
    model, device = runner.task.model, runner.device
    allocator: Any = getattr(torch, device.type, None)
    has_counters = hasattr(allocator, "max_memory_allocated")
    if has_counters:
        allocator.reset_peak_memory_stats(device)
    operators, added = trace_step(lambda: runner.labelled_step(batch), device, trace)
    states = () if runner.optimizer is None else runner.optimizer.state.values()
    resident = {
        "weights": weight_bytes(model),
        "optimizer_state": size_of(tensors_in(list(states))),
        "inputs": size_of(tensors_in(batch_adapter.as_tensors(batch))),
    }
    memory: dict[str, int | None] = {**resident, "peak": None, "peak_reserved": None}
    if has_counters:
        memory["peak"] = allocator.max_memory_allocated(device)
        memory["peak_reserved"] = allocator.max_memory_reserved(device)
    elif device.type == "cpu":
        memory["peak"] = sum(resident.values()) + added
    return operators, memory


def _measure_layers(runner: _StepRunner, batch: Any, steps: int) -> tuple[pd.DataFrame, int]:
    """Return the table ``Profile.layers``, and the FLOPs of one step."""
    task, training = runner.task, runner.training
    layers = list(Structure({"": task.model}).layers.values())
    with off_the_record(), torch.set_grad_enabled(training):
        with OpCounter(layers) as counter, counter.by_layer():
            loss = task(batch) if training else task.forward(batch)
            rows = counter.rows()
            if isinstance(loss, torch.Tensor):
                batch_adapter.backward(loss)
            del loss
        passes = []
        for _ in range(min(max(steps, _FEWEST_PASSES), _MOST_PASSES)):
            runner.clear_gradients()
            passes.append(time_layers(task, batch, layers, runner.device, training))
    own = 1000 * np.median(passes, axis=0)
    totals = _with_children(layers, own)
    columns = {
        "layer": [layer.path for layer in layers],
        "type": [layer.type for layer in layers],
        "forward_ms": own[:, 0],
        "backward_ms": own[:, 1],
        "forward_total_ms": totals[:, 0],
        "backward_total_ms": totals[:, 1],
    }
    return pd.concat([pd.DataFrame(columns), pd.DataFrame(rows)], axis=1), counter.flops


def _with_children(layers: list[Layer], own: Any) -> Any:
    """Return each layer's times with those of all the layers inside it added."""
    places = {layer.path: place for place, layer in enumerate(layers)}
    totals = own.copy()
    for place, layer in reversed(list(enumerate(layers))):
        if layer.path:
            totals[places.get(layer.path.rpartition(".")[0], 0)] += totals[place]
    return totals


def _notes(
    runner: _StepRunner, feed: batch_adapter.RepeatedBatches, made_up: bool, timed: int, wanted: int
) -> Iterator[str]:
    """Yield a sentence for each thing that was made up, repeated or left out."""
    if made_up:
        yield "The input was made up from its shape, so no loader was timed."
    elif timed < wanted:
        yield f"The batches ran out, so {timed} of the {wanted} steps were timed."
    elif feed.length is not None and feed.length > 1:
        yield f"The {feed.length} batches were read more than once. Restarts count as data time."
    if runner.task.made_up_loss:
        yield "The output's mean stood in for a loss."
    if runner.training and runner.optimizer is None:
        yield "No optimizer was given, so its time and memory are left out."
    if any(map(is_compiled, runner.task.model.modules())):
        yield "The phases are those of the compiled model. Layers were timed without compiling."
    if any(isinstance(module, torch.jit.ScriptModule) for module in runner.task.model.modules()):
        yield "The layers inside a TorchScript module count as that module."
