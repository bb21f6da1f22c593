"""Faults of a distributed job: replicas that drift apart, and a rank that holds up the rest."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from layerscope._diagnose.finding import Finding, Severity
from layerscope._diagnose.grid import Floats, Steps
from layerscope._diagnose.history import RunHistory, spread
from layerscope._diagnose.onsets import first_stretch
from layerscope._diagnose.replicas import (
    ReplicaDistances,
    Replicas,
    compare_replicas,
    distance,
    figures_by_rank,
    steps_of_all_ranks,
)
from layerscope._store.tables.missing_ranks import name_ranks

# Replicas are equal to the bit, but two machines may sum them in different orders.
_ROUNDING = 2e-5
_COMPARED_STEPS = 96
_CLOSER_STEPS = 2000
_TIMED_STEPS = 2000
_WARM_UP_STEPS = 2
_SLOWER = 1.3


class _StragglerThreshold(NamedTuple):
    """For how many steps, and by how many seconds, a rank must be slower to be reported."""

    steps: int
    extra_seconds: float


_WORTH_A_WARNING = _StragglerThreshold(steps=15, extra_seconds=0.02)
_WORTH_A_NOTE = _StragglerThreshold(steps=5, extra_seconds=0.002)


def replicas_diverged(history: RunHistory) -> Iterator[Finding]:
    """Find weights that should be equal on all ranks, and are not.

    Buffers are left alone, since each rank keeps batch-norm statistics of its own.
    """
    if not history.reader.merges_ranks or not len(history.usable_steps):
        return
    shared = steps_of_all_ranks(history.reader)
    steps = _sample(history.usable_steps, shared, _COMPARED_STEPS)
    found = compare_replicas(history.reader, "weight", steps)
    onsets = _onsets(found)
    rejoined = {name for name, onset in onsets.items() if _rejoins(found[name], onset)}
    matrices = [name for name in found if history.model.is_matrix(name)] or list(found)
    never_alike = {n for n, at in onsets.items() if not found[n].compared[:at].any()} - rejoined
    drifting = [name for name in onsets if name not in rejoined and name not in never_alike]
    earliest = partial(_earliest, onsets, steps)

    if never_alike and never_alike.issuperset(matrices):
        message = "The ranks' weights differ from the first recorded step on"
        advice = (
            "Unless each rank is meant to train a model of its own, wrap the model in "
            "DistributedDataParallel, and load any checkpoint on every rank."
        )
        yield _finding(history, "warning", *earliest(never_alike), message, advice)
        return
    # Where most weights rejoin, the rest have only begun to drift since the last exchange.
    if len(drifting) > len(rejoined) and not _ever_rejoins(
        history, min(drifting, key=onsets.__getitem__)
    ):
        names, step = _first_apart(history, *earliest(drifting), steps, shared)
        yield _drift(history, names, step, len(drifting))
    elif rejoined := rejoined or set(drifting):
        message = "Weights drift apart and are made equal again, as in local SGD"
        advice = "If the ranks are meant to agree at every step, check for no_sync()."
        yield _finding(history, "info", *earliest(rejoined), message, advice)
    if never_alike:
        message = "Some weights were never the same on all ranks, and so are taken to be local"
        advice = "If they are meant to be shared, make them before the model is wrapped."
        yield _finding(history, "info", *earliest(never_alike), message, advice)


def _sample(steps: Steps, shared: Steps, most: int) -> Steps:
    return np.union1d(spread(steps, most), spread(np.intersect1d(steps, shared), most))


def _onsets(found: Replicas, least: float = _ROUNDING) -> dict[str, int]:
    """Return, by name, the index of the step at which each tensor's copies ceased to be equal.

    Only tensors whose distance passes ``least`` at some step are included.
    """
    onsets = {}
    for name, (widest, _) in found.items():
        if (widest > least).any():
            onset = int((widest > least).argmax())
            if len(equal := np.flatnonzero(widest[:onset] == 0)):
                onset = int(equal[-1] + (widest[equal[-1] :] > 0).argmax())
            onsets[name] = onset
    return onsets


def _rejoins(gaps: ReplicaDistances, onset: int) -> bool:
    """Tell whether the copies become exactly equal again, as only exchanged weights do."""
    return bool(((gaps.widest == 0) & (gaps.compared >= gaps.compared[onset]))[onset:].any())


def _ever_rejoins(history: RunHistory, name: str) -> bool:
    """Check `_rejoins` for one weight at every step, since a sample can miss every exchange."""
    found = compare_replicas(history.reader, "weight", history.usable_steps, [name])
    return any(_rejoins(found[name], onset) for onset in _onsets(found).values())


def _first_apart(
    history: RunHistory, names: list[str], step: int, sampled: Steps, shared: Steps
) -> tuple[list[str], int]:
    """Return the weights that differ first and their step, looking between the sampled steps."""
    usable, previous = history.usable_steps, sampled[sampled < step].max()
    steps = _sample(usable[(usable > previous) & (usable <= step)], shared, _CLOSER_STEPS)
    onsets = _onsets(compare_replicas(history.reader, "weight", steps, names), least=0)
    return _earliest(onsets, steps, onsets) if onsets else (names, step)


def _earliest(
    onsets: dict[str, int], steps: Steps, names: Collection[str]
) -> tuple[list[str], int]:
    first = min(onsets[name] for name in names)
    return [name for name in names if onsets[name] == first], int(steps[first])


def _drift(history: RunHistory, names: list[str], step: int, affected: int) -> Finding:
    before = history.usable_steps[history.usable_steps < step][-1:]
    gradients = compare_replicas(history.reader, "grad", before, names)
    if _onsets(gradients):
        message = "Gradients that were not averaged over the ranks have driven the weights apart"
        advice = (
            "Call the DistributedDataParallel wrapper, not its module, and step outside no_sync(). "
            "Look for parameters that were added or unfrozen after wrapping."
        )
    else:
        message = "Weights that were the same on all ranks no longer are"
        advice = (
            "Look for what only some ranks do: a change to the weights, a skipped step, "
            "another learning rate, or optimizer state that was not loaded."
        )
    finding = _finding(history, "error", names, step, message, advice)
    finding.evidence["tensors_affected"] = affected
    return finding


def _finding(
    history: RunHistory, severity: Severity, names: list[str], step: int, message: str, advice: str
) -> Finding:
    model = history.model
    name = min(names, key=lambda name: (model.place(model.layer_of(name)), name))
    ranks = _differing_ranks(history, name, step)
    return Finding(
        kind="replicas_diverged",
        severity=severity,
        layer=model.layer_of(name),
        step=step,
        message=f"{message}: {name!r} differs on {name_ranks(ranks)}.",
        evidence={"tensor": name, "ranks": ranks, "tensors_affected": len(names)},
        advice=advice,
    )


def _differing_ranks(history: RunHistory, name: str, step: int) -> list[int]:
    """Return the ranks that differ from most of their replicas; in a tie, from the lowest."""
    gaps: dict[int, float] = {}
    for replicas in figures_by_rank(history.reader, name, step):
        usual, _ = Counter(map(tuple, replicas.values())).most_common(1)[0]
        gaps |= {rank: float(distance(own, np.array(usual))) for rank, own in replicas.items()}
    least = _ROUNDING if any(gap > _ROUNDING for gap in gaps.values()) else 0
    return sorted(rank for rank, gap in gaps.items() if gap > least)


def straggler(history: RunHistory) -> Iterator[Finding]:
    """Find a rank whose steps take so much longer than the others' that they wait for it."""
    timed = history.facts.get("compute_seconds")
    if not history.reader.merges_ranks or timed is None:
        return
    steps = spread(timed.steps[_WARM_UP_STEPS:], _TIMED_STEPS)
    seconds = _seconds_by_rank(history, steps)
    present = (~np.isnan(seconds)).sum(0)
    # The lower median, so that of two ranks the quicker is the measure.
    usual = np.take_along_axis(np.sort(seconds, 0), np.maximum(present - 1, 0)[None] // 2, 0)[0]
    known = ~np.isnan(seconds) & (present > 1)
    levels: dict[Severity, _StragglerThreshold] = {
        "warning": _WORTH_A_WARNING,
        "info": _WORTH_A_NOTE,
    }
    for severity, needed in levels.items():
        slow = (seconds > _SLOWER * usual) & (seconds > usual + needed.extra_seconds)
        # In a long run, noise alone makes short stretches.
        length = max(needed.steps, len(steps) // 10)
        starts = (first_stretch(*pair, length, 0.9) for pair in zip(slow, known, strict=True))
        onsets = {rank: start for rank, start in enumerate(starts) if start is not None}
        if not onsets:
            continue
        rank = max(onsets, key=lambda rank: (seconds[rank] - usual)[slow[rank]].sum())
        own, others = (float(np.median(side[slow[rank]])) for side in (seconds[rank], usual))
        yield Finding(
            kind="straggler",
            severity=severity,
            step=int(steps[onsets[rank]]),
            message=f"Rank {rank} works for {own:.3g} s a step, against {others:.3g} s on the "
            "other ranks, which wait for it.",
            evidence={"rank": rank, "ranks": list(onsets), "seconds": own, "usual_seconds": others}
            | {"steps_affected": int(slow[rank].sum()), "steps_checked": int(known[rank].sum())},
            advice="Check that rank's data loading, batch sizes and logging, and whether its "
            "device is throttled or shared.",
        )
        return


def _seconds_by_rank(history: RunHistory, steps: Steps) -> Floats:
    table = history.reader.read(
        "scalars",
        columns=["step", "rank", "value"],
        kinds=["recorder"],
        names=["compute_seconds"],
        steps=steps.tolist(),
        merged=False,
    )
    at, ranks, values = (column.to_numpy() for column in table.columns)
    seconds = np.full((ranks.max(initial=0) + 1, len(steps)), np.nan)
    seconds[ranks, np.searchsorted(steps, at)] = values
    return seconds
