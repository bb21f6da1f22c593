"""The state of one set of gradients, from their summaries and those of their weights."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

_FIGURES = ("count", "norm", "mean", "std", "min", "max", "abs_mean", "zeros", "nans", "infs")


def health(
    rows: Sequence[Mapping[str, Any]], unread: Mapping[str, str], source: str
) -> dict[str, Any]:
    """Only the global norm includes NaN and infinity. A weight of zeros has no ``ratio``."""
    weights = {row["name"]: row["norm"] for row in rows if row["kind"] == "weight"}
    parameters = [
        {
            "name": row["name"],
            **{figure: row[figure] for figure in _FIGURES},
            "weight_norm": weights[row["name"]],
            "ratio": row["norm"] / weights[row["name"]] if weights[row["name"]] else None,
        }
        for row in rows
        if row["kind"] == "grad"
    ]
    nans, infs = (sum(row[key] > 0 for row in parameters) for key in ("nans", "infs"))
    finite_norm = math.hypot(*(row["norm"] for row in parameters))
    return {
        "source": source,
        "global_norm": math.nan if nans else math.inf if infs else finite_norm,
        "with_nans": nans,
        "with_infs": infs,
        "all_zero": sum(row["zeros"] == row["count"] > 0 for row in parameters),
        "largest": max(parameters, key=lambda row: row["norm"])["name"] if parameters else None,
        "parameters": parameters,
        "unread": dict(unread),
    }
