"""Reads what the overhead budget keeps of the steps that it does not record in full."""

import json
from typing import Any

import numpy as np

from layerscope._diagnose.grid import Floats, Steps
from layerscope._stats.signals import CHECKED_TENSORS, GRAD_NORM, ORIGIN_EVENT
from layerscope._store.reader import RunReader
from layerscope._util.arrow import to_numpy


def total_norms(reader: RunReader) -> tuple[Steps, Floats]:
    """Return the steps that have the signal ``grad_norm``, and the whole norm in each."""
    steps, squares = np.zeros(0, np.int64), np.zeros(0)
    for batch in reader.batches("signals", columns=["step", "value"], kinds=[GRAD_NORM]):
        values = np.concatenate([squares, to_numpy(batch["value"]).astype(np.float64) ** 2])
        steps, places = np.unique(np.append(steps, to_numpy(batch["step"])), return_inverse=True)
        squares = np.bincount(places, values).astype(np.float64)
    return steps, np.sqrt(squares)


def norms_at(reader: RunReader, step: int) -> dict[str, float]:
    """Return each parameter's gradient norm in a step, as far as the signal has it."""
    rows = reader.read("signals", columns=["layer", "value"], kinds=[GRAD_NORM], steps=step)
    return {row["layer"]: row["value"] for row in rows.to_pylist()}


def origins_at(reader: RunReader, step: int) -> list[dict[str, Any]]:
    """Return each rank's record of where a step stopped being finite, if the step was checked."""
    checked = reader.read(
        "scalars", columns=["step"], kinds=["recorder"], names=[CHECKED_TENSORS], steps=step
    )
    latest: dict[int, dict[str, Any]] = {}
    if len(checked):
        events = reader.read("events", columns=["step", "type", "data"]).to_pylist()
        for event in sorted(events, key=lambda event: event["step"]):
            if event["type"] == ORIGIN_EVENT and event["step"] <= step:
                data = json.loads(event["data"])
                latest[data["rank"]] = data
    return [latest[rank] for rank in sorted(latest)]
