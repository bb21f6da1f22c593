"""Reads a run's samples of the CPU, memory, disk and GPUs. Ranks are never merged."""

from typing import TYPE_CHECKING

from layerscope._store.reader import RunReader

if TYPE_CHECKING:
    import pandas as pd

SOURCE = "system"
# The process's memory at a step's end, less the snapshots' queue. It is no part of a sample.
STEP_MEMORY = "step_memory_bytes"
_FIRST = ("time", "cpu_percent", "machine_cpu_percent", "memory_bytes")


def resource_frame(reader: RunReader) -> "pd.DataFrame":
    """Return one row for each sample."""
    from layerscope._store.frames import to_frame

    keys = ["attempt", "step", "rank"]
    table = reader.read("scalars", columns=[*keys, "name", "value"], kinds=[SOURCE], merged=False)
    rows = to_frame(table, keys)
    rows = rows[rows["name"] != STEP_MEMORY]
    # Every sample has every name, so a step's nth values belong together.
    rows = rows.assign(turn=rows.groupby([*keys, "name"]).cumcount())
    wide = rows.pivot(index=[*keys, "turn"], columns="name", values="value")
    others = sorted(set(wide.columns) - {*_FIRST}, key=lambda name: ("/" in name, name))
    wide = wide.rename_axis(columns=None).reset_index()
    wide = wide.reindex(columns=["step", *_FIRST, *others, "attempt", "rank"])
    return wide.dropna(subset="time").reset_index(drop=True)
