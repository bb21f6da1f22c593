"""`Comparison`, the result of comparing tensors, runs or models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from layerscope._render.display import Displayable
from layerscope._render.document import Block, Document, Facts, Section, Styled, Table
from layerscope._util.settings import setting_text
from layerscope._util.text import counted, layer_name, listed, printable_lines

ArrayPair: TypeAlias = tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]
_MOST_LISTED = 10
_WIDEST_SETTING = 24


@dataclass(frozen=True)
class Divergence:
    """The first place at which the two sides of a comparison differ.

    Attributes:
        name: The tensor's name.
        layer: The layer that it belongs to, or that is to blame for it, if known.
        step: The training step, if two runs were compared.
        reason: What differs, in words.

    Examples:
        >>> layerscope.compare({}, {"head.bias": [1.0]}).first_divergence
        Divergence(name='head.bias', layer='head', step=None, reason='not in the target')
    """

    name: str
    layer: str | None
    step: int | None
    reason: str

    def __str__(self) -> str:
        if self.step is None:
            return _located(self.name, self.reason)
        return f"{layer_name(self.name)} at step {self.step}: {self.reason}"


def _located(name: str, reason: str) -> str:
    """Put a tensor's name before a reason, unless the reason begins with it."""
    return reason if reason.startswith(f"in {name!r} ") else f"{layer_name(name)}: {reason}"


class Comparison(Displayable):
    """The result of `compare` and `compare_models`. It is true if it passed.

    Attributes:
        table: A DataFrame with one row for each tensor, with its ``name``, ``status``, ``passed``
            and ``reason``, and then its measurements.
        first_divergence: The first failure, or None.
        settings: For two runs, each hyperparameter that differs, with its value in the target and
            in the reference. None stands for one that a run lacks. They never fail a comparison.
        notes: How the two sides were matched, and what was left out.
        target: A description of the side that was checked.
        reference: A description of the side that it should match.

    Examples:
        >>> result = layerscope.compare({"w": [1.0, 2.0]}, {"w": [1.0, 2.0]})
        >>> result
        PASSED: 1 tensor, all identical
        >>> result.table["status"].tolist()
        ['identical']
    """

    def __init__(
        self,
        table: pd.DataFrame,
        first_divergence: Divergence | None,
        notes: Sequence[str] = (),
        *,
        target: str = "target",
        reference: str = "reference",
        arrays: Callable[[str], ArrayPair | None] | None = None,
    ) -> None:
        self.table = table
        self.first_divergence = first_divergence
        self.settings: dict[str, tuple[Any, Any]] = {}
        self.notes = tuple(notes)
        self.target, self.reference = target, reference
        self._fetch = arrays

    @property
    def passed(self) -> bool:
        """Whether something was compared, and all of it passed."""
        return (
            not self._is_empty()
            and self.first_divergence is None
            and bool(self.table["passed"].all())
        )

    def __bool__(self) -> bool:
        return self.passed

    def __getstate__(self) -> dict[str, Any]:
        # The way back to both sides' tensors is a closure over open files or models.
        return vars(self) | {"_fetch": None}

    def __repr__(self) -> str:
        """Say the same as `_document` in lines that are never wrapped, for logs and assertions."""
        lines = [self._verdict()]
        if self.settings:
            pairs = ["{} {} against {}".format(*row) for row in self._setting_rows()]
            lines.append(f"Settings that differ: {listed(pairs, _MOST_LISTED, str)}")
        if self.first_divergence is not None:
            lines.append(f"First divergence: {self.first_divergence}")
        failures = [row for row in self.table.to_dict("records") if not row["passed"]]
        if len(failures) > 1:
            for row in failures[:_MOST_LISTED]:
                # Only in a run does one name stand for tensors of several kinds.
                kind = f"{row['kind']}: " if "step" in row and row["kind"] else ""
                lines.append(f"  {_located(row['name'], kind + row['reason'])}")
        if self.passed and "excess" in self.table and self.table["excess"].max() > 0:
            worst = self.table.iloc[int(self.table["excess"].argmax())]
            lines.append(f"Largest error: {_located(worst['name'], worst['reason'])}")
        if len(failures) > _MOST_LISTED:
            lines.append(f"  and {len(failures) - _MOST_LISTED:,} more; see .table")
        lines += [f"{label}: {text}" for label, text in self._facts()]
        lines += [f"Note: {note}" for note in self.notes]
        return printable_lines(lines)

    def _document(self) -> Document:
        facts = [("Target", self.target), ("Reference", self.reference)]
        facts.append(("First divergence", str(self.first_divergence or "")))
        facts += self._facts()
        blocks: list[Block] = self._setting_blocks()
        blocks.append(Facts(facts + [("Note", n) for n in self.notes[:_MOST_LISTED]]))
        failures = self.table[~self.table["passed"].astype(bool)]
        if len(failures) > 1:
            columns = [name for name in ("name", "kind", "status", "reason") if name in failures]
            shown = failures[columns].head(_MOST_LISTED).replace({"name": {"": layer_name("")}})
            blocks.append(Table(columns, shown.astype(str).to_numpy().tolist()))
        if len(failures) > _MOST_LISTED:
            blocks.append(Styled(f"and {len(failures) - _MOST_LISTED:,} more; see .table"))
        return Document(self._verdict(), blocks, "good" if self.passed else "error")

    def _facts(self) -> list[tuple[str, str]]:
        """Return labelled lines that a kind of comparison adds to every view."""
        return []

    def _setting_rows(self) -> list[list[str]]:
        return [[name, *map(setting_text, values)] for name, values in self.settings.items()]

    def _setting_blocks(self, show: Callable[[str], str] = str) -> list[Block]:
        """Return the settings that differ, which begin every view. ``show`` gets each text."""
        rows = [list(map(show, row)) for row in self._setting_rows()]
        if all(len(value) <= _WIDEST_SETTING for _, *values in rows for value in values):
            return [Table(["setting that differs", "target", "reference"], rows)] if rows else []
        # A terminal cannot fold the cells of a table.
        pairs = [(name, f"{ours} against {theirs}") for name, ours, theirs in rows]
        return [Section("Settings that differ, target against reference", [Facts(pairs)])]

    def _verdict(self) -> str:
        """Return the first line of every view, which counts the tensors by their status."""
        total = len(self.table)
        if self._is_empty():
            return "FAILED: nothing was compared"
        tensors = counted(total, "tensor")
        if self.passed:
            identical = int((self.table["status"] == "identical").sum())
            if identical == total:
                return f"PASSED: {tensors}, all identical"
            return f"PASSED: {tensors} ({total - identical:,} close, {identical:,} identical)"
        failures = self.table["status"][~self.table["passed"].astype(bool)]
        kinds = ", ".join(f"{n:,} {status}" for status, n in failures.value_counts().items())
        return f"FAILED: {len(failures):,} of {tensors}" + (f" ({kinds})" if kinds else "")

    def _is_empty(self) -> bool:
        """Tell whether there are no rows, or only tensors that agree in having no elements."""
        if "count" not in self.table or not self.table["passed"].all():
            return not len(self.table)
        return bool((self.table["count"].fillna(1) == 0).all())

    def _arrays(self, name: str) -> ArrayPair | None:
        """Return a row's target and reference, if both can be had in one shape."""
        return None if self._fetch is None else self._fetch(name)
