"""Finds the first step, and in it the first tensor, at which two runs differ."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from layerscope._compare.left_out import (
    exclusion_note,
    how_to_exclude,
    slack_of_any_tensor,
    unread_row,
)
from layerscope._compare.result import ArrayPair, Comparison, Divergence
from layerscope._compare.runs.rows import LOSS, ComparedRun, Label
from layerscope._compare.runs.snapshots import (
    ComparedSnapshots,
    SnapshotVerdict,
    array_pair,
    compare_step,
)
from layerscope._compare.runs.statistics import StatisticsComparison, TensorOutcome
from layerscope._compare.tensors.tolerance import BY_DTYPE, Tolerance
from layerscope._errors import UsageError, did_you_mean
from layerscope._files.selection import excluder
from layerscope._frameworks.name_matching import Rename, pair_names
from layerscope._query.source import RunSource
from layerscope._store.snapshots.reader import SnapshotReader
from layerscope._store.tables.catalog import role_of
from layerscope._util.patterns import matcher
from layerscope._util.settings import differing
from layerscope._util.text import counted, listed

# The parts of a step, in the order in which each can affect the next.
_PHASES = (
    ("weight", "buffer"),
    ("optimizer_state",),
    ("input", "activation", "custom"),
    (LOSS,),
    ("activation_grad", "input_grad"),
    ("grad",),
    ("update",),
)
_PHASE_OF = {kind: phase for phase, kinds in enumerate(_PHASES) for kind in kinds}
_COLUMNS = [
    *("name", "kind", "layer", "status", "passed", "reason"),
    *("step", "call", "rel_l2", "steps", "snapshots"),
]


def compare_runs(
    target: RunSource,
    reference: RunSource,
    *,
    tolerance: Tolerance = BY_DTYPE,
    rename: Rename = None,
    names: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
) -> Comparison:
    """Compare two runs as far as their first differing step, with a row for each tensor and
    kind.
    """
    numbers: dict[Label, int] = {}
    sides = (
        ComparedRun("target", target.reader, numbers),
        ComparedRun("reference", reference.reader, numbers),
    )
    stored = [
        ComparedSnapshots(side, SnapshotReader(run.reader, run.version))
        for side, run in zip(sides, (target, reference), strict=True)
    ]
    notes, excluded = _match_names(stored, rename, names, exclude)

    statistics = StatisticsComparison(*sides, numbers, tolerance)
    verdicts, failed_step = _compare_snapshots(stored, statistics, tolerance)
    if failed_step != statistics.failed_step and failed_step is not None:
        # The table tells of nothing past the first divergence.
        statistics = StatisticsComparison(*sides, numbers, tolerance, failed_step + 1)
    for verdict in verdicts.values():
        _add_snapshot_verdict(*verdict, statistics.outcomes)

    layers = {label: _layer(label, sides) for label in statistics.outcomes}
    labels = sorted(
        statistics.outcomes, key=_execution_order(sides[1], layers, statistics.outcomes)
    )
    rows = [
        {
            "name": label[1],
            "kind": label[0],
            "layer": layers[label],
            **asdict(statistics.outcomes[label]),
        }
        for label in labels
    ]
    is_excluded = excluder(exclude)
    unread = _unread_rows(stored, statistics.outcomes)
    if exclude:
        excluded += [row["name"] for row in unread if is_excluded(row["name"])]
        unread = [row for row in unread if not is_excluded(row["name"])]
        notes.append(exclusion_note(excluded))
    rows += [{"kind": "", "steps": 0, "snapshots": 0, **row} for row in unread]
    table = pd.DataFrame(rows, columns=_COLUMNS).astype({"step": "Int64", "passed": bool})
    failures = [label for label in labels if not statistics.outcomes[label].passed]
    first = None
    if failures:
        (kind, name), outcome = failures[0], statistics.outcomes[failures[0]]
        first = Divergence(name, layers[kind, name], outcome.step, f"{kind}: {outcome.reason}")
    apart = not statistics.shared_steps and not verdicts and any(side.files for side in sides)
    # Equal starting weights say nothing of a training that never took place.
    stepless = [side.role for side in sides if not side.has_stepped]
    if len(stepless) == 1:
        notes.append(f"the {stepless[0]} completed no step; to compare a snapshot, choose its step")
    if (apart or len(stepless) == 1) and not first:
        table = table.iloc[:0]
    elif unread and not first:
        first = Divergence(unread[0]["name"], None, None, unread[0]["reason"])
    notes += _notes(sides, statistics, bool(verdicts), tolerance, failed_step)
    if unread:
        notes.append(how_to_exclude(unread[0]["name"]))
    elif tolerance and len(table) and not first:
        notes.append(slack_of_any_tensor(tolerance))

    def arrays(name: str) -> ArrayPair | None:
        label = next((label for label in failures + labels if label[1] == name), None)
        if label is None or (step := statistics.outcomes[label].step) is None:
            return None
        return array_pair(stored, label, step, statistics.outcomes[label].call)

    ours, theirs = target.reader.hparams, reference.reader.hparams
    if bool(ours) != bool(theirs):
        notes.append(f"the {'reference' if ours else 'target'} has no settings to compare")
    result = Comparison(
        table, first, notes, target=target.path, reference=reference.path, arrays=arrays
    )
    result.settings = {key: (ours.get(key), theirs.get(key)) for key in differing([ours, theirs])}
    return result


def _match_names(
    stored: list[ComparedSnapshots],
    rename: Rename,
    patterns: Sequence[str] | None,
    exclude: Sequence[str],
) -> tuple[list[str], list[str]]:
    """Tell both runs how to spell their names alike, and which are wanted.

    Return the notes, and the names that were excluded.
    """
    target, reference = (snapshots.side for snapshots in stored)
    known = [list(dict.fromkeys(each.side.names() + each.names)) for each in stored]
    matching = pair_names(known[0], known[1], rename)
    target.spellings = dict(matching.pairs)
    # A name that was left over must not fall on one that another was renamed to.
    taken = set(target.spellings.values())
    target.spellings |= {name: f"{name} (target)" for name in matching.only_target if name in taken}
    if not (patterns or exclude):
        return list(matching.notes), []
    spellings = [(name, target.spellings.get(name, name)) for name in known[0]]
    spellings += [(name, name) for name in (*known[1], *target.losses, *reference.losses)]
    spellings += [
        (alias, name)
        for role, name in reference.catalog.tensors
        for alias in reference.catalog.aliases(role, name)
    ]
    for side in (target, reference):
        spellings += [(name, name) for _, name in side.catalog.unobserved_state()]
    wanted: set[str] = set()
    for pattern in patterns or ():
        fits = matcher([pattern])
        if not (found := {shared for name, shared in spellings if fits(name)}):
            hint = did_you_mean(pattern, dict(spellings))
            raise UsageError(f"Neither run has a tensor named {pattern!r}.{hint}")
        wanted |= found
    is_excluded = excluder(exclude)
    excluded = {shared for name, shared in spellings if is_excluded(name)}
    target.wanted = reference.wanted = lambda name: (
        name not in excluded and (not patterns or name in wanted)
    )
    return list(matching.notes), sorted(excluded)


def _unread_rows(
    stored: list[ComparedSnapshots], compared: Container[Label]
) -> list[dict[str, Any]]:
    """Return a row for each part of a run that should have been compared, but cannot be read."""
    reasons: dict[str, dict[str, str]] = defaultdict(dict)
    for own, other in (stored, stored[::-1]):
        side, role = own.side, own.side.role
        if side.reader.damaged:
            reasons["(damaged files)"][role] = "`layerscope show` lists them"
        if side.missing:
            reasons["(missing ranks)"][role] = "it lacks some ranks, and tensors with parts there"
        shared = other.steps | {item.step for item in other.incomplete}
        for item in (item for item in own.incomplete if item.step in shared):
            if label := side.label(item.kind, item.name):
                name = "(unfinished snapshots)" if item.missing else label[1]
                reasons[name].setdefault(role, f"at step {item.step}, {item.reason}")
        for key, reason in side.catalog.unobserved_state().items():
            if (label := side.label(*key)) and label not in compared:
                reasons[label[1]][role] = reason
    return [unread_row(name, sides) for name, sides in reasons.items()]


def _compare_snapshots(
    stored: list[ComparedSnapshots], statistics: StatisticsComparison, tolerance: Tolerance
) -> tuple[dict[Label, tuple[SnapshotVerdict, int]], int | None]:
    """Compare the snapshots that both runs have, up to the first step that fails.

    Return each tensor's worst verdict with its number of snapshots, and the step that failed.
    """
    worst: dict[Label, tuple[SnapshotVerdict, int]] = {}
    for step in sorted(stored[0].steps & stored[1].steps):
        if statistics.failed_step is not None and step > statistics.failed_step:
            break
        verdicts = list(compare_step(stored, step, tolerance, statistics.rounding))
        for verdict in sorted(verdicts, key=lambda verdict: verdict.call):
            known, count = worst.get(verdict.label, (verdict, 0))
            worse = known.passed and (not verdict.passed or verdict.rel_l2 >= known.rel_l2)
            worst[verdict.label] = verdict if worse else known, count + (verdict.call == 0)
        if not all(verdict.passed for verdict in verdicts):
            return worst, step
    return worst, statistics.failed_step


def _add_snapshot_verdict(
    verdict: SnapshotVerdict, count: int, outcomes: dict[Label, TensorOutcome]
) -> None:
    """Merge the verdict on a tensor's snapshots into the outcome from its statistics."""
    outcome = outcomes.setdefault(verdict.label, TensorOutcome())
    outcome.snapshots = count
    if verdict.status in ("close", "different"):
        outcome.differ(verdict.rel_l2)
    if not verdict.passed:
        outcome.fail(verdict.status, verdict.reason, verdict.step, verdict.call)
    elif outcome.passed:
        outcome.step, outcome.call = verdict.step, verdict.call
        if outcome.status == "identical":
            outcome.reason = f"equal {'statistics and ' if outcome.steps else ''}snapshots"


def _layer(label: Label, sides: tuple[ComparedRun, ComparedRun]) -> str | None:
    kind, name = label
    for side in reversed(sides):
        if label in side.layers:
            return side.layers[label]
        if tensor := side.catalog.tensors.get((role_of(kind), name)):
            layer: str | None = tensor.get("layer")
            return layer
    return None


def _execution_order(
    reference: ComparedRun, layers: dict[Label, str | None], outcomes: dict[Label, TensorOutcome]
) -> Callable[[Label], tuple[float, ...]]:
    """Return a sort key that puts tensors in the order in which a step makes them."""
    ran = reference.catalog.execution_order()
    announced = {key: place for place, key in enumerate(reference.catalog.tensors)}

    def key(label: Label) -> tuple[float, ...]:
        kind, name = label
        direction = -1 if kind.endswith("grad") else 1
        seen = direction * announced.get((role_of(kind), name), len(announced))
        # Parameters are observed all at once, so their order is that of their layers.
        parameter = role_of(kind) in ("weight", "buffer")
        layer = direction * ran.get(layers[label] or "", math.inf) if parameter else 0
        return _PHASE_OF.get(kind, len(_PHASES)), layer, outcomes[label].order, seen

    return key


def _notes(
    sides: tuple[ComparedRun, ComparedRun],
    statistics: StatisticsComparison,
    has_snapshots: bool,
    tolerance: Tolerance,
    failed_step: int | None,
) -> Iterator[str]:
    """Tell the user what was compared, and what could not be."""
    target, reference = sides
    spans = [f"steps {s.steps[0]} to {s.steps[-1]}" if s.steps else "no steps" for s in sides]
    lengths = f"the target has {spans[0]}, and the reference {spans[1]}"
    if not statistics.shared_steps:
        yield f"no step has statistics in both runs: {lengths}"
    else:
        stop = "" if failed_step is None else f", and stopped at step {failed_step}"
        yield f"compared the statistics of {counted(statistics.shared_steps, 'step')}{stop}"
        if target.steps != reference.steps:
            yield f"{lengths}; they are compared only where they overlap"
    if statistics.lone_steps:
        count = statistics.lone_steps
        yield f"steps left out because only one run has statistics for them: {count:,}"
    if not has_snapshots:
        yield "no snapshots were compared, so reordered elements and tiny changes can go unseen"
    if statistics.rounding.noise and not tolerance:
        yield f"the runs' dtypes differ, so {statistics.rounding.name} rounding is allowed for"
    for side, other in (sides, sides[::-1]):
        if lone := sorted(filter(side.wanted, side.losses - other.losses)):
            yield f"only the {side.role} logged {listed(lone, show=str)}"
        if side.catalog.gaps:
            yield f"the {side.role} has gaps; `layerscope show` lists them"
