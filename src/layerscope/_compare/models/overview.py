"""What a comparison of models says beyond its rows: the worst layers, and the whole's error."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from layerscope._compare.models.alignment import Alignment
from layerscope._compare.models.padding import Padding
from layerscope._compare.models.passes import OUTPUT
from layerscope._compare.models.quantisation import relative_error
from layerscope._compare.result import Comparison
from layerscope._compare.tensors.engine import Row
from layerscope._files.source import Array
from layerscope._util.text import layer_name, number

_MOST_SHOWN = 3


class ModelComparison(Comparison):
    """A comparison of two models, with the tables ``ranking`` and ``end_to_end``."""

    ranking: pd.DataFrame
    end_to_end: pd.DataFrame

    def _facts(self) -> list[tuple[str, str]]:
        worst = self.ranking[self.ranking["error"] > 0].head(_MOST_SHOWN).to_dict("records")
        layers = ", ".join(f"{layer_name(row['layer'])} {number(row['error'])}" for row in worst)
        facts = [("Most error added", layers)] if worst else []
        outputs = self.end_to_end[self.end_to_end["error"] > 0].head(_MOST_SHOWN)
        for name, error, top1 in outputs.itertuples(index=False):
            text = f"output{name} has a relative error of {number(error)}"
            text += "" if math.isnan(top1) else f", and top-1 agreement of {top1:.1%}"
            facts.append(("End to end", text))
        return facts


def ranking(rows: list[Row], formats: Mapping[str, str]) -> pd.DataFrame:
    """List the layers by the largest relative error that each adds in the forward pass."""
    layers: dict[str, dict[str, Any]] = {}
    for row in rows:
        if row["kind"] in ("input", "activation"):
            path = row["layer"]
            empty = {"layer": path, "error": 0.0, "passed": True, "format": formats.get(path, "")}
            entry = layers.setdefault(path, empty)
            error: float = row.get("rel_l2", math.nan)
            is_lost: bool = pd.isna(error) or row["status"] == "non-finite"
            entry["error"] = max(entry["error"], math.inf if is_lost else error)
            entry["passed"] &= bool(row["passed"])
    ranked = sorted(layers.values(), key=lambda entry: -entry["error"])
    return pd.DataFrame(ranked, columns=["layer", "error", "passed", "format"])


def end_to_end(alignment: Alignment, padding: Padding) -> pd.DataFrame:
    """Run the target on its own, and measure each of its float outputs on the real tokens."""
    edge, rows = alignment.target.trial.forward().edges.get(OUTPUT), []
    for leaf, ours in edge.values.items() if edge else ():
        link = alignment.links.get(OUTPUT._replace(leaf=leaf))
        if not link or not link.layout or ours.shape != link.layout.target:
            continue
        ours, theirs = link.layout.to_reference(ours), alignment.reference.record.value(link.key)
        if ours.dtype.kind == theirs.dtype.kind == "f":
            padded = padding.at(link.key)
            real = np.ones(theirs.shape, bool) if padded is None else ~padded
            first = alignment.reference.trial.runner.outputs_first and theirs.ndim == 4
            axis = 1 if first and not padding else -1
            rows.append(
                (leaf, relative_error(ours[real], theirs[real]), _top1(ours, theirs, real, axis))
            )
    return pd.DataFrame(rows, columns=["output", "error", "top1"])


def _top1(ours: Array, theirs: Array, real: Array, axis: int) -> float:
    """Return the share of the real positions at which the same class scores highest."""
    if theirs.ndim == 0 or theirs.shape[axis] < 2 or not (whole := real.all(axis)).any():
        return math.nan
    return float(np.asarray(ours.argmax(axis) == theirs.argmax(axis))[whole].mean())
