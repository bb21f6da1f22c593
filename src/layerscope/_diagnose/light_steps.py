"""Reads what the overhead budget keeps of the steps that it does not record in full."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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
    records = _origins(reader) if len(checked) else []
    latest = {record["rank"]: record for since, record in records if since <= step}
    return [latest[rank] for rank in sorted(latest)]


def first_failed_check(reader: RunReader) -> tuple[int, str, str] | None:
    """Return the step, kind and layer of the first tensor that a light step found not finite."""
    for step, record in _origins(reader):
        if found := record["forward"]:
            return step, "activation" if found["of"] == "output" else "input", found["layer"]
        if (found := record["backward"]) and found["giver"] is not None:
            return step, "activation_grad", found["giver"]
        if found:
            return step, "input_grad", next(iter(found["takers"]), "")
    return None


def _origins(reader: RunReader) -> list[tuple[int, dict[str, Any]]]:
    events = reader.read("events", columns=["step", "type", "data"])
    own = events.filter(pc.equal(events["type"].cast(pa.string()), ORIGIN_EVENT)).to_pylist()
    return [(e["step"], json.loads(e["data"])) for e in sorted(own, key=lambda e: e["step"])]
