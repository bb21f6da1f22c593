"""Words what a comparison did not see: entries that it could not read, and changes that pass."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from layerscope._compare.tensors.chunks import coarser
from layerscope._compare.tensors.tolerance import Tolerance, passing_change
from layerscope._files.source import TensorSource, dtype_named
from layerscope._util.text import counted, listed


def unread_rows(target: TensorSource, reference: TensorSource) -> list[dict[str, Any]]:
    """Return a failing row for each entry that either side could not read."""
    sides = {"target": target.unread, "reference": reference.unread}
    return [
        unread_row(name, {side: unread[name] for side, unread in sides.items() if name in unread})
        for name in dict.fromkeys([*reference.unread, *target.unread])
    ]


def unread_row(name: str, reasons: Mapping[str, str]) -> dict[str, Any]:
    """Return the row of one unread entry, given the reason on each side that has one."""
    where = f"in the {next(iter(reasons))}" if len(reasons) == 1 else "on either side"
    reason = f"not read {where}: {'; '.join(dict.fromkeys(reasons.values()))}"
    return {"name": name, "status": "unread", "passed": False, "reason": reason}


def how_to_exclude(name: str) -> str:
    """Return the note that tells how to leave an unread entry out on purpose."""
    return f"to leave an unread entry out on purpose, pass exclude={name!r} or --exclude {name!r}"


def exclusion_note(names: Sequence[str]) -> str:
    """Return the note that tells what ``exclude`` left out."""
    return f"excluded {listed(list(dict.fromkeys(names))) or 'nothing, since no name matches'}"


def limits_of_verdict(rows: Sequence[Mapping[str, Any]], tolerance: Tolerance) -> Iterator[str]:
    """Yield notes on what the verdict on these rows does not show."""
    if unread := [row["name"] for row in rows if row["status"] == "unread"]:
        yield how_to_exclude(unread[0])
    if not all(row["passed"] for row in rows):
        return
    if empty := [row["name"] for row in rows if not row["count"]]:
        yield f"there are no elements in {listed(empty, 3)}"
    if blank := [row["name"] for row in rows if 0 < row["count"] == row["reference_nans"]]:
        yield f"both sides have nothing but NaN in {listed(blank, 3)}"
    # Without a tolerance, tensors that are all identical were given no allowance.
    judged = [row for row in rows if row["count"] and (tolerance or row["different"])]
    if judged:
        row = max(judged, key=lambda row: _change(row, tolerance) / (row["reference_rms"] or 1e300))
        yield (
            f"{_passes(_change(row, tolerance))} in one element of {row['name']!r}, whose values "
            f"are about {row['reference_rms']:.2g} in size"
        )
    # As a tensor of one element, each is asked whether all its elements could change that much.
    loose = [
        row["name"]
        for row in judged
        if tolerance and 0 < row["reference_rms"] <= _change({**row, "count": 1}, tolerance)
    ]
    if loose:
        count = counted(len(loose), "tensor")
        yield f"the tolerance is larger than the typical values of {count}: {listed(loose, 3)}"


def slack_of_any_tensor(tolerance: Tolerance) -> str:
    """Return the note on what a tolerance lets pass, where the tensors' sizes are not known."""
    change = passing_change(tolerance, coarser("float64", "float64"), 1.0, 1)
    return f"{_passes(change)} in every element of a tensor whose values are about 1 in size"


def _change(row: Mapping[str, Any], tolerance: Tolerance) -> float:
    resolution = coarser(*(dtype_named(row[f"{side}_dtype"]) for side in ("target", "reference")))
    return passing_change(tolerance, resolution, row["reference_rms"], row["count"])


def _passes(change: float) -> str:
    amount = f"of up to about {change:.2g}" if math.isfinite(change) else "of any size"
    return f"this pass could have missed a change {amount}"
