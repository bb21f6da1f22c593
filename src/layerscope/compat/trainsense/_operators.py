"""A profile's operators, in the form of TrainSense's ``profiler_data``."""

import math
from collections.abc import Collection
from typing import Any

from layerscope._api.profile import Profile
from layerscope._profile.wording import Rows, as_text, milliseconds
from layerscope.compat.trainsense._results import Result, percent

_COLUMNS = {"count": "calls"} | {
    f"{own}{place}_time{total}": "cpu_ms" if place == "cpu" else "device_ms"
    for own in ("", "self_")
    for place in ("cpu", "cuda", "device")
    for total in ("", "_total")
}


def operator_keys(
    found: Profile, activities: Collection[Any] | None, sort_by: str, row_limit: int
) -> Result:
    """The figures are those of one step. The device's are None where it was not traced."""
    table = found.operators
    if activities and all(getattr(activity, "name", None) == "CPU" for activity in activities):
        table = table.assign(device_ms=math.nan)
    cpu_ms = float(table["cpu_ms"].sum())
    device_ms = float(table["device_ms"].sum()) if table["device_ms"].notna().any() else None
    if sort_by in _COLUMNS:
        table = table.sort_values(_COLUMNS[sort_by], ascending=False, kind="stable")
    rows: Rows = [("operator", "calls", "self CPU", "self device")]
    for row in (table if row_limit < 0 else table.head(row_limit)).to_dict("records"):
        on_device = "-" if device_ms is None else milliseconds(row["device_ms"])
        rows.append((row["operator"], f"{row['calls']:,}", milliseconds(row["cpu_ms"]), on_device))
    text = as_text("The operators of one step", [], rows)
    both = cpu_ms + (device_ms or 0)
    unsorted = f"The operators cannot be sorted by {sort_by!r}, so the slowest come first."
    return {
        "profiler_data": {
            "total_events_averaged": int(table["calls"].sum()),
            "avg_cpu_time_total_ms": cpu_ms,
            "avg_self_cpu_time_total_ms": cpu_ms,
            "avg_cpu_time_percent": percent(cpu_ms, both),
            "avg_cuda_time_total_ms": device_ms,
            "avg_self_cuda_time_total_ms": device_ms,
            "avg_gpu_time_percent": percent(device_ms, both),
            "profiler_top_ops_summary": text,
        },
        "profiler_top_ops_summary": text,
        "profiler_error": None if sort_by in _COLUMNS else unsorted,
    }
