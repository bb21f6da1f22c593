"""Lays the summaries of runs out as a table, with a column for each hyperparameter."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from layerscope._views.sweeps.summary import RunSummary

if TYPE_CHECKING:
    import pandas as pd

# The columns that every table has, with their types in pandas.
FIXED = {
    **dict.fromkeys(("run", "path", "status"), "object"),
    "steps": "Int64",
    **dict.fromkeys(("loss", "val_loss", "best_val_loss"), "float64"),
    **dict.fromkeys(("finding", "severity", "layer"), "object"),
    "finding_step": "Int64",
    **dict.fromkeys(("message", "verdict", "created"), "object"),
}
_PREFIX = "hparams."


def column_of(hparam: str) -> str:
    """Return a hyperparameter's column: its name, with a prefix if that could be another's."""
    return _PREFIX + hparam if hparam in FIXED or hparam.startswith(_PREFIX) else hparam


def fixed_cells(summary: RunSummary) -> dict[str, Any]:
    """Return a run's value in each of the ``FIXED`` columns."""
    finding = summary.finding
    steps = summary.span[1] + 1 if summary.span else 0
    derived = {
        "steps": steps if steps or summary.status != "damaged" else None,
        "finding": finding and finding.kind,
        "severity": finding and finding.severity,
        "layer": finding and finding.layer,
        "finding_step": finding and finding.step,
        "message": finding and finding.message,
    }
    return {name: derived[name] if name in derived else getattr(summary, name) for name in FIXED}


def hparam_names(summaries: Iterable[RunSummary]) -> list[str]:
    """Return the name of each hyperparameter that any of the runs has."""
    return list(dict.fromkeys(name for summary in summaries for name in summary.hparams))


def record_of(summary: RunSummary, hparams: Iterable[str]) -> dict[str, Any]:
    """Return a run's row, with the fixed columns and those of some hyperparameters."""
    return fixed_cells(summary) | {column_of(name): summary.hparams.get(name) for name in hparams}


def natural_order(text: str) -> list[Any]:
    """Return a key that sorts "run-2" before "run-10"."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d{1,18})", text))]


def as_frame(summaries: Sequence[RunSummary]) -> "pd.DataFrame":
    """Return the table as a DataFrame."""
    import pandas as pd

    hparams = hparam_names(summaries)
    records = [record_of(summary, hparams) for summary in summaries]
    columns = {}
    for name in (*FIXED, *map(column_of, hparams)):
        values = [record[name] for record in records]
        columns[name] = pd.Series(values, dtype=FIXED.get(name) or _type_of(values))
    return pd.DataFrame(columns)


def _type_of(values: list[Any]) -> str:
    """Return the type that holds a hyperparameter's values, so that no whole number is rounded."""
    kinds = {type(value) for value in values if value is not None}
    if any(type(value) is int and abs(value) > 2**53 for value in values):
        return "object"
    if kinds == {int}:
        return "Int64" if None in values else "int64"
    if kinds == {bool}:
        return "boolean" if None in values else "bool"
    return "float64" if kinds and kinds <= {int, float} else "object"
