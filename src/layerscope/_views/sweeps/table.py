"""Lays the summaries of runs out as a table, with a column for each hyperparameter."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from layerscope._diagnose.finding import is_in_loss
from layerscope._errors import UsageError, did_you_mean
from layerscope._util.settings import names_in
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
    # No span means no steps only in a run that has been read to the end.
    is_read = summary.verdict is not None and summary.status != "damaged"
    derived = {
        "steps": summary.span[1] + 1 if summary.span else 0 if is_read else None,
        "finding": finding and finding.kind,
        "severity": finding and finding.severity,
        "layer": finding.layer if finding and not is_in_loss(finding) else None,
        "finding_step": finding and finding.step,
        "message": finding and finding.message,
    }
    return {name: derived[name] if name in derived else getattr(summary, name) for name in FIXED}


def as_records(summaries: Sequence[RunSummary]) -> list[dict[str, Any]]:
    """Return each run's row. All have the same keys, with None for what a run lacks."""
    hparams = names_in(summary.hparams for summary in summaries)
    return [
        fixed_cells(summary) | {column_of(name): summary.hparams.get(name) for name in hparams}
        for summary in summaries
    ]


def sorted_by(summaries: Sequence[RunSummary], column: str, descending: bool) -> list[RunSummary]:
    """Return the runs in the order of a column. Those with NaN or no value there come last."""
    columns = _columns(summaries)
    if summaries and column not in columns:
        raise UsageError(f"There is no column {column!r}.{did_you_mean(column, list(columns))}")
    pairs = list(zip(columns.get(column, ()), summaries, strict=True))
    known = [pair for pair in pairs if pair[0] is not None and pair[0] == pair[0]]
    known.sort(
        key=lambda pair: (1, natural_order(pair[0])) if isinstance(pair[0], str) else (0, pair[0]),
        reverse=descending,
    )
    rest = (summary for value, summary in pairs if value is None or value != value)
    return [*(summary for _, summary in known), *rest]


def natural_order(text: str) -> list[Any]:
    """Return a key that sorts "run-2" before "run-10", and "lr-3e-4" before "lr-0.001"."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)", text)
    return [(float(part), part) if i % 2 else part for i, part in enumerate(parts)]


def as_frame(summaries: Sequence[RunSummary]) -> "pd.DataFrame":
    """Return the table as a DataFrame."""
    import pandas as pd

    columns = _columns(summaries).items()
    return pd.DataFrame(
        {name: pd.Series(own, dtype=FIXED.get(name) or _type_of(own)) for name, own in columns}
    )


def as_arrow(summaries: Sequence[RunSummary]) -> pa.Table:
    """Return the table in Arrow. A column of mixed values becomes text."""

    def text(value: Any) -> str | None:
        # A folder's name need not be valid Unicode.
        return None if value is None else str(value).encode(errors="backslashreplace").decode()

    return pa.table(
        {
            text(name): pa.array(map(text, own), pa.string()) if _type_of(own) == "object" else own
            for name, own in _columns(summaries).items()
        }
    )


def _columns(summaries: Sequence[RunSummary]) -> dict[str, list[Any]]:
    records = as_records(summaries)
    return {name: [record[name] for record in records] for name in (records or [FIXED])[0]}


def _type_of(values: list[Any]) -> str:
    """Return the type that holds a column's values, so that no whole number is rounded."""
    kinds = {type(value) for value in values if value is not None}
    if any(type(value) is int and abs(value) > 2**53 for value in values):
        return "object"
    if kinds == {int}:
        return "Int64" if None in values else "int64"
    if kinds == {bool}:
        return "boolean" if None in values else "bool"
    return "float64" if kinds and kinds <= {int, float} else "object"
