"""What ``layerscope compare`` prints: a table with the failures first, or JSON."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import pandas as pd

from layerscope._compare.result import Comparison
from layerscope._compare.tensors.engine import passing_tolerance
from layerscope._compare.tensors.metrics import WorstElement
from layerscope._compare.tensors.tolerance import describe_element
from layerscope._render.document import Block, Document, Facts, Styled, Table
from layerscope._util.text import counted, layer_name, number

if TYPE_CHECKING:
    from layerscope._render.terminal import TerminalView

Row: TypeAlias = Mapping[Hashable, Any]
# For each field of a row to show: its column's title, and the function that formats its values.
Columns: TypeAlias = dict[str, tuple[str, Callable[[float], str]]]

# The levels of detail, as ``layerscope compare -v`` numbers them.
VERDICT_ONLY, SHORT_TABLE, WHOLE_TABLE, FAILED_ELEMENTS, ALL_ELEMENTS = range(5)
_MOST_ROWS = 20
_LEAST_PASSED = 3


def _similarity(value: float) -> str:
    """Format a similarity rounded down, so that only a perfect match reads as 1."""
    return f"{math.floor(value * 1e6) / 1e6:.6f}" if value > -10 else number(value)


# A narrow terminal drops columns from the end.
FIGURE_COLUMNS: Columns = {
    "cosine": ("cosine", _similarity),
    "euclid": ("euclid", _similarity),
    "max_abs": ("max abs", number),
    "sqnr": ("SQNR dB", lambda value: f"{value:.1f}" if math.isfinite(value) else number(value)),
    "max_rel": ("max rel", number),
    "ulp": ("ULP", number),
}


def as_json(comparison: Comparison) -> dict[str, Any]:
    """Return a comparison as the dict that ``layerscope compare --json`` prints."""
    first = comparison.first_divergence
    return {
        "target": comparison.target,
        "reference": comparison.reference,
        "settings": {
            name: {"target": ours, "reference": theirs}
            for name, (ours, theirs) in comparison.settings.items()
        },
        "passed": comparison.passed,
        "first_divergence": first and dataclasses.asdict(first),
        "passing_tolerance": passing_tolerance(comparison.table),
        "notes": comparison.notes,
        "tensors": _rows(comparison),
    }


@dataclasses.dataclass
class ComparisonView:
    """A comparison in a form that Rich can print.

    Attributes:
        comparison: The comparison to show.
        level: How much to show, from ``VERDICT_ONLY`` to ``ALL_ELEMENTS``.
        info: Whether to add each tensor's shapes and dtypes.
        elements: Whether to list the worst elements of every tensor shown, at any level.
    """

    comparison: Comparison
    level: int = SHORT_TABLE
    info: bool = False
    elements: bool = False

    def __rich__(self) -> "TerminalView":
        from layerscope._render.terminal import TerminalView

        return TerminalView(Document("", list(self._blocks())))

    def _blocks(self) -> Iterator[Block]:
        """Yield the details first and the verdict last, where it stays on the screen."""
        comparison = self.comparison
        if self.level > VERDICT_ONLY:
            yield Facts([("target:", comparison.target), ("reference:", comparison.reference)])
            yield from comparison._setting_blocks()
            if len(comparison.table):
                yield from self._table()
            yield from (f"{label}: {text}" for label, text in comparison._facts())
            yield from (Styled(f"Note: {note}") for note in comparison.notes)
        if comparison.first_divergence is not None:
            yield f"First divergence: {comparison.first_divergence}"
            if passing := passing_tolerance(comparison.table):
                yield f"All would pass with --tolerance {passing}"
        yield Styled(comparison._verdict(), "good" if comparison.passed else "error")

    def _table(self) -> Iterator[Block]:
        """Yield the table, failures first. A short one adds only the worst of those that passed."""
        rows = _rows(self.comparison)
        failed = [row for row in rows if not row["passed"]]
        passed = [row for row in rows if row["passed"]]
        shown = failed + passed
        if self.level < WHOLE_TABLE and len(rows) > _MOST_ROWS:
            passed.sort(key=lambda row: (row["status"] == "identical", -(row.get("rel_l2") or 0)))
            shown = (
                failed[:_MOST_ROWS] + passed[: max(_LEAST_PASSED, _MOST_ROWS // 2 - len(failed))]
            )
        table = tensor_table(shown, FIGURE_COLUMNS)
        yield dataclasses.replace(table, details=[self._details(row) for row in shown])
        if hidden := len(rows) - len(shown):
            failures = max(0, len(failed) - _MOST_ROWS)
            more = f"{counted(hidden, 'more tensor')}, of which {failures or 'none'} failed"
            yield Styled(f"... {more}. -v 2 lists all.")

    def _details(self, row: Row) -> list[str]:
        """Return the lines below a tensor's row: why it failed, and whatever was asked for."""
        details = [] if row["passed"] else [row["reason"]]
        if self.info:
            sides = [
                f"{side} {row[f'{side}_dtype']} {row[f'{side}_shape']}"
                for side in ("target", "reference")
                if row.get(f"{side}_shape") is not None
            ]
            details += [", ".join(sides)] if sides else []
        if self.elements or self.level >= (ALL_ELEMENTS if row["passed"] else FAILED_ELEMENTS):
            details += [
                describe_element(WorstElement(*worst.values())) for worst in row.get("worst") or ()
            ]
        return details


def tensor_table(rows: list[Row], columns: Columns) -> Table:
    """Return a table of each tensor's name and status, and those columns that have any value."""
    fields = [field for field in columns if any(row.get(field) is not None for row in rows)]
    header = ["tensor", "status", *(columns[field][0] for field in fields)]
    cells: list[list[str | Styled]] = [
        [
            row_label(row),
            Styled(row["status"], "info" if row["passed"] else "error"),
            *("-" if row.get(field) is None else columns[field][1](row[field]) for field in fields),
        ]
        for row in rows
    ]
    return Table(header, cells, numeric=range(2, len(header)), droppable=len(fields))


def row_label(row: Row) -> str:
    """Return a row's tensor name, followed by its kind if two runs were compared."""
    kind = f" ({row['kind']})" if row.get("kind") else ""
    return f"{layer_name(row['name'])}{kind}"


def _rows(comparison: Comparison) -> list[Row]:
    """Return the table's rows, with None for what was not measured."""
    return [
        {column: None if pd.isna(value) is True else value for column, value in row.items()}
        for row in comparison.table.to_dict("records")
    ]
