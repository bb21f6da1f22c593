"""Chooses the few curves of a run that are forwarded to a tracker, and their points."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from layerscope._query.statistics import single_values_of
from layerscope._util.arrow import values_of

PREFIX = "layerscope"
MOST_PER_KIND = 12
# By kind: the statistic to read, and the title of its curves. An update is divided by its weight.
_CURVES = {
    "activation": ("rms", "activation_rms"),
    "grad": ("norm", "grad_norm"),
    "update": ("norm", "update_ratio"),
}
_LABELS = ["step", "kind", "name", "layer", "count", "order"]
# Beside the latest step of each write, a step is sent once the run is longer by this share.
_GROWTH = 0.1
# MLflow has the strictest rules for names: see mlflow/utils/validation.py.
_ILLEGAL = re.compile(r"[^\w.\-]+", re.ASCII)
_LONGEST_NAME = 150


class Point(NamedTuple):
    """The forwarded curves' values at one step, by key."""

    step: int
    values: dict[str, float]


class CurveSampler:
    """Turns the rows that are written into the points of a bounded set of curves.

    Of each kind, it follows the largest tensor of some layers that are spread over the model.
    """

    def __init__(self) -> None:
        self._keys: dict[str, dict[str, str]] = {kind: {} for kind in _CURVES}
        self._weight_norms: dict[str, float] = {}
        self._first: int | None = None
        self._latest = -1

    def points(self, stats: pa.Table) -> list[Point]:
        """Return the points to send for the rows of one write."""
        steps = values_of(stats, "step")
        # A shard's norm is not its tensor's.
        is_whole = (values_of(stats, "call") == 0) & (values_of(stats, "parts") == 1)
        chosen = stats.filter(is_whole & np.isin(steps, self._choose_steps(steps)))
        rows: list[dict[str, Any]] = []
        for batch in chosen.to_batches():
            figures = (single_values_of(batch, stat).tolist() for stat in ("rms", "norm"))
            for row, rms, norm in zip(batch.select(_LABELS).to_pylist(), *figures, strict=True):
                rows.append(row | {"rms": rms, "norm": norm})
        rows.sort(key=lambda row: (row["step"], row["kind"] != "weight", row["order"]))
        for kind in _CURVES:
            self._choose_tensors(kind, [row for row in rows if row["kind"] == kind])
        points: dict[int, dict[str, float]] = {}
        for row in rows:
            kind, name = row["kind"], row["name"]
            if kind == "weight":
                self._weight_norms[name] = row["norm"]
            elif key := self._keys.get(kind, {}).get(name):
                scale = self._weight_norms.get(name) if kind == "update" else 1.0
                if scale:
                    points.setdefault(row["step"], {})[key] = row[_CURVES[kind][0]] / scale
        return [Point(*item) for item in points.items()]

    def _choose_steps(self, steps: Any) -> list[int]:
        distinct: list[int] = np.unique(steps).tolist()
        chosen = []
        for step in distinct:
            self._first = step if self._first is None else self._first
            is_due = step - self._latest >= _GROWTH * (step - self._first)
            # A step's rows may come in two writes.
            if is_due or step in (self._latest, distinct[-1]):
                chosen.append(step)
                self._latest = step
        return chosen

    def _choose_tensors(self, kind: str, rows: list[dict[str, Any]]) -> None:
        """Fill the places that a kind has left. Layers may join later, as they are unfrozen."""
        keys, largest = self._keys[kind], dict[str, dict[str, Any]]()
        for row in rows:
            if row["count"] > largest.setdefault(row["layer"], row)["count"]:
                largest[row["layer"]] = row
        names = [row["name"] for row in largest.values() if row["name"] not in keys]
        count = min(MOST_PER_KIND - len(keys), len(names))
        for place in np.linspace(0, len(names) - 1, count).round().astype(int):
            plain = _ILLEGAL.sub("_", names[place])[-_LONGEST_NAME:].strip(".") or "model"
            key = f"{PREFIX}/{_CURVES[kind][1]}/{plain}"
            keys[names[place]] = f"{key}_{len(keys)}" if key in keys.values() else key
