"""Runs one step under torch.profiler, for its operators, its memory and a trace."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from pathlib import Path

import pandas as pd
import torch
from torch.profiler import ProfilerActivity

from layerscope._frameworks.torch.profiling.internals import host_allocations

COLUMNS = ["operator", "calls", "cpu_ms", "device_ms"]
# Begins the names under which the parts of a step show in a trace.
LABEL = "step: "
_LOG_LEVEL = "KINETO_LOG_LEVEL"


@contextmanager
def _unannounced() -> Iterator[None]:
    """The profiler would print each start and stop. On a GPU its messages are worth that."""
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
    """Return the operators, slowest first, and the most bytes that the step added on the CPU."""
    activities = [ProfilerActivity.CPU]
    on_device = getattr(ProfilerActivity, device.type.upper(), ProfilerActivity.CPU)
    if on_device not in activities and on_device in torch.profiler.supported_activities():
        activities.append(on_device)
    profiler = torch.profiler.profile(activities=activities, profile_memory=True, acc_events=True)
    with _unannounced() if device.type == "cpu" else nullcontext(), profiler:
        step()
    if path is not None:
        profiler.export_chrome_trace(str(path))
    rows = [
        (row.key, row.count, row.self_cpu_time_total / 1e3, row.self_device_time_total / 1e3)
        for row in profiler.key_averages()
        if not row.key.startswith((LABEL, "[memory]"))
    ]
    table = pd.DataFrame(rows, columns=COLUMNS)
    if len(activities) == 1:
        table["device_ms"] = float("nan")
    table = table.sort_values(["device_ms", "cpu_ms"], ascending=False, ignore_index=True)
    return table, max(accumulate(host_allocations(profiler), initial=0))
