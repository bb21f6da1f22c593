"""Compares two collections of named tensors."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import pandas as pd

from layerscope._compare.left_out import exclusion_note, limits_of_verdict, unread_rows
from layerscope._compare.result import ArrayPair, Comparison, Divergence
from layerscope._compare.tensors.metrics import BLOCK, WORST, measure_blocks
from layerscope._compare.tensors.pairs import (
    TensorPair,
    as_listed,
    pair_numbers,
    pair_tensors,
    select,
)
from layerscope._compare.tensors.tolerance import (
    Tolerance,
    judge,
    passing_limit,
    passing_similarity,
)
from layerscope._compare.tensors.twins import TwinFinder
from layerscope._files.exports import best_views
from layerscope._files.selection import excluder, may_hold
from layerscope._files.source import MappingSource, TensorSource
from layerscope._frameworks.name_matching import Rename

Row: TypeAlias = dict[str, Any]
RunAll: TypeAlias = Callable[[Sequence[Callable[[], list[Row]]]], list[list[Row]]]

# Each task opens both sides anew, which a much smaller share would not be worth.
_TASK_BYTES = 1 << 28
_FIGURES = ("cosine", "euclid", "sqnr", "max_abs", "max_rel", "rel_l2", "ulp")
_COUNTS = (
    *("count", "different", "non_finite_mismatches"),
    *("target_nans", "target_infs", "reference_nans", "reference_infs"),
)
_DETAILS = (
    *("passing_tolerance", "passing_atol", "worst", "twin", "target_name"),
    *("target_shape", "reference_shape", "target_dtype", "reference_dtype"),
)
# The names in nnmoduletools' dumps, and the endings that mark a name as a variable's.
_DUMPED = re.compile(r"(?:forward|backward)_(?:input|output)_model(?:\.(.*?))?(?:_arg\d+)*")
_VARIABLE = re.compile(
    r"(?:^|[./])(?:\w*(?:weight|bias|kernel)\w*|gamma|beta|scale|embeddings?"
    r"|(?:running|moving)_\w+|num_batches_tracked)(?::0|/\.ATTRIBUTES/VARIABLE_VALUE)?$"
)


def compare_sources(
    target: TensorSource,
    reference: TensorSource,
    tolerance: Tolerance,
    *,
    rename: Rename = None,
    names: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    worst: int = WORST,
    run_all: RunAll | None = None,
) -> Comparison:
    """Compare two collections of tensors by name, with one row for each.

    Rows follow the reference's order, and tensors that only the target has come last. ``run_all``
    runs a list of tasks in other processes, which then do the measuring.
    """
    target, reference, view_notes = best_views(target, reference, rename)
    entries, notes = pair_tensors(target, reference, rename)
    notes += view_notes
    # A config holds hundreds of plain numbers, so only those that differ get a row.
    equal, unequal = pair_numbers(target, reference, rename)
    entries += unequal
    unread = unread_rows(target, reference)
    if names is not None:
        entries = select(
            entries, as_listed(names, target, reference), [row["name"] for row in unread]
        )
        unread = [row for row in unread if any(may_hold(row["name"], name) for name in names)]
    # An unread entry's row also stands for its partner, which would otherwise seem to have none.
    replaced = {row["name"] for row in unread}
    entries = [entry for entry in entries if None not in entry or entry.name not in replaced]
    if exclude:
        every_name = [entry.name for entry in entries] + [row["name"] for row in unread]
        is_excluded = excluder(as_listed(exclude, target, reference))
        entries = [e for e in entries if not any(is_excluded(n) for n in e if n is not None)]
        unread = [row for row in unread if not is_excluded(row["name"])]
        kept = {entry.name for entry in entries} | {row["name"] for row in unread}
        notes.append(exclusion_note([name for name in every_name if name not in kept]))
    differing = set(unequal)
    numbers = [entry for entry in entries if entry in differing]
    entries = [entry for entry in entries if entry not in differing]
    if run_all is None:
        rows = _rows(entries, lambda: target, lambda: reference, tolerance, worst)
    else:
        tasks = []
        for share in _shares(entries, reference):
            ours = _opener(target, [entry.target for entry in share])
            theirs = _opener(reference, [entry.reference for entry in share])
            tasks.append(partial(_rows, share, ours, theirs, tolerance, worst))
        rows = [row for some in run_all(tasks) for row in some]
    _point_out_twins(entries, rows, target, reference, tolerance)
    plain = (partial(MappingSource, source._numbers) for source in (target, reference))
    rows += _rows(numbers, next(plain), next(plain), tolerance, worst)
    for side, source in (("target", target), ("reference", reference)):
        compared = {getattr(pair, side) for pair in (*equal, *unequal)}
        if left := [name for name in source.skipped if name not in compared]:
            count, example = len(left), left[0]
            notes.append(f"left out what is not a tensor in the {side}: {count:,}, as {example!r}")
    rows += unread
    notes += limits_of_verdict(rows, tolerance)
    table = _table(rows)
    failed = next((row for row in rows if not row["passed"]), None)
    first = failed and Divergence(failed["name"], _layer(failed["name"]), None, failed["reason"])
    paired = {entry.name: entry for entry in reversed(entries)}

    def arrays(name: str) -> ArrayPair | None:
        _, t, r = paired.get(name, (name, None, None))
        if t is None or r is None or target.info(t).shape != reference.info(r).shape:
            return None
        return target[t], reference[r]

    sides = {"target": target.description, "reference": reference.description}
    return Comparison(table, first or None, notes, arrays=arrays, **sides)


def passing_tolerance(table: pd.DataFrame) -> str | None:
    """Return the tolerance under which every row would pass, if there is one."""
    if "passing_tolerance" not in table or table.empty or table["passing_tolerance"].isna().any():
        return None
    return passing_similarity(float(table["cosine"].min()), float(table["euclid"].min()))


def _shares(entries: list[TensorPair], reference: TensorSource) -> Iterator[list[TensorPair]]:
    """Split the pairs into tasks for a cluster, each of about `_TASK_BYTES`."""
    start = size = 0
    for stop, entry in enumerate(entries, 1):
        size += 0 if entry.reference is None else reference.info(entry.reference).nbytes
        if size >= _TASK_BYTES or stop == len(entries):
            yield entries[start:stop]
            start, size = stop, 0


def _opener(source: TensorSource, names: list[str | None]) -> Callable[[], TensorSource]:
    """Return a function that opens these tensors in another process.

    Tensors that are only in this process's memory have to travel with the task.
    """
    if source._reopen is not None:
        return source._reopen
    return partial(MappingSource, {name: source[name] for name in names if name is not None})


def _rows(
    entries: list[TensorPair],
    open_target: Callable[[], TensorSource],
    open_reference: Callable[[], TensorSource],
    tolerance: Tolerance,
    worst: int,
) -> list[Row]:
    target, reference = open_target(), open_reference()
    return [_row(entry, target, reference, tolerance, worst) for entry in entries]


def _row(
    entry: TensorPair,
    target: TensorSource,
    reference: TensorSource,
    tolerance: Tolerance,
    worst: int,
) -> Row:
    """Measure and judge one pair of tensors."""
    name, t, r = entry
    row: Row = {"name": name, "passed": False, "target_name": t, "worst": []}
    for side, source, own in (("target", target, t), ("reference", reference, r)):
        if own is not None:
            info = source.info(own)
            row |= {f"{side}_shape": info.shape, f"{side}_dtype": info.dtype.name}
    if t is None:
        return row | {"status": "missing", "reason": "not in the target"}
    if r is None:
        return row | {"status": "extra", "reason": "not in the reference"}
    (t_shape, t_dtype), (shape, dtype) = target.info(t), reference.info(r)
    if t_shape != shape:
        return row | {"status": "misshapen", "reason": f"shape {t_shape}, not {shape}"}

    blocks = zip(target._blocks(t, BLOCK), reference._blocks(r, BLOCK), strict=True)
    metrics = measure_blocks(blocks, shape, rtol=tolerance.rtol, worst=worst)
    row["passed"], row["reason"] = judge(metrics, t_dtype, dtype, tolerance)
    row["status"] = "close" if metrics.different else "identical"
    if not row["passed"]:
        row["status"] = "non-finite" if metrics.non_finite_mismatches else "different"
    row |= {field: getattr(metrics, field) for field in (*_FIGURES, *_COUNTS, "reference_rms")}
    row["worst"] = [
        {"index": index, "target": ours, "reference": theirs, "error": error}
        for index, ours, theirs, error in metrics.worst
    ]
    if not metrics.non_finite_mismatches:
        row["passing_tolerance"] = passing_similarity(metrics.cosine, metrics.euclid)
        row["passing_atol"] = passing_limit(metrics.needed_atol)
    return row


def _point_out_twins(
    entries: list[TensorPair],
    rows: list[Row],
    target: TensorSource,
    reference: TensorSource,
    tolerance: Tolerance,
) -> None:
    """Add to each failed row where its values were found on the other side, if anywhere."""
    suspects = [
        (entry, row)
        for entry, row in zip(entries, rows, strict=True)
        if not row["passed"] and row.get("rel_l2", math.inf) > 0.01
    ]
    candidates = {entry.reference: row for entry, row in suspects if entry.reference is not None}
    finder = TwinFinder(target, reference, list(candidates), tolerance)
    for (_, t, r), row in suspects:
        twin = None if t is None else finder.find(t)
        if twin is None:
            if t is not None and r is not None:
                ours, theirs = target.info(t), reference.info(r)
                if ours.shape != theirs.shape and ours.size == theirs.size and finder.agree(t, r):
                    row["reason"] += "; matches when reshaped"
            continue
        row["twin"] = twin.reference
        if twin.reference == r:
            row["reason"] += f"; matches when{twin.how()}"
            continue
        row["reason"] += f"; matches the reference's {twin.reference!r}{twin.how()}"
        other = candidates[twin.reference]
        if other["status"] == "missing" and "twin" not in other:
            other["twin"] = t
            other["reason"] += f"; matches the target's {t!r}{twin.how()}"


def _table(rows: list[Row]) -> pd.DataFrame:
    dtypes: dict[str, Any] = {
        "name": object,
        "status": object,
        "passed": bool,
        "reason": object,
        **dict.fromkeys(_FIGURES, float),
        **dict.fromkeys(_COUNTS, "Int64"),
        **dict.fromkeys(_DETAILS, object),
        "passing_atol": float,
    }
    return pd.DataFrame(
        {
            column: pd.Series([row.get(column) for row in rows], dtype=dtype)
            for column, dtype in dtypes.items()
        }
    )


def _layer(name: str) -> str:
    """Guess a tensor's layer from its name: a variable's holder, or else the name itself."""
    if dumped := _DUMPED.fullmatch(name):
        return dumped[1] or ""
    return _VARIABLE.sub("", name)
