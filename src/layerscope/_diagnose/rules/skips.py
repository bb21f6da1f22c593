"""Says why updates were left out, by layerscope's own options or by the optimizer."""

import dataclasses
from collections.abc import Iterator
from math import hypot, sqrt

import numpy as np

from layerscope._diagnose.finding import Finding
from layerscope._diagnose.grid import Steps
from layerscope._diagnose.history import RunHistory
from layerscope._diagnose.phrases import REPLAY, kept_samples
from layerscope._diagnose.rules.non_finite import explain_non_finite, explain_series
from layerscope._diagnose.withheld import LONG, Withheld, series_of
from layerscope._util.text import counted

_MOST_LISTED = 50
# From this share of the steps on, skips are more than a loss scaler or a guard is meant for.
_FREQUENT = 0.1


def skipped_updates(history: RunHistory) -> Iterator[Finding]:
    """Report the first skipped spike and the first skipped NaN, which the other rules pass over."""
    skips = history.catalog.skips
    for reason, explain in (("spike", _explain_spike), ("non_finite", _explain_non_finite)):
        if steps := sorted(step for step, skip in skips.items() if skip["reason"] == reason):
            found = explain(history, steps[0])
            more = f", as were {counted(len(steps) - 1, 'later one')} like it" if steps[1:] else ""
            yield dataclasses.replace(
                found,
                severity="warning",
                message=f"{found.message} The update was skipped{more}.",
                evidence={**found.evidence, "skipped": len(steps), "steps": steps[:_MOST_LISTED]},
            )


def withheld_updates(history: RunHistory) -> Iterator[Finding]:
    """Report what the optimizer's own guards have caught, short of what `non_finite` reports."""
    withheld = Withheld(history)
    is_scaled = "loss_scale" in history.facts
    # The series that leads up to spoiled weights is part of that finding.
    series = [each for each in series_of(withheld.unexplained) if each[-1] + 1 < history.end]
    if series and not len(withheld.long_series()):
        steps = np.concatenate(series)
        later = steps[len(series[0]) * withheld.may_be_first_search(series[0]) :]
        is_frequent = _is_frequent(later, withheld.last + 1)
        if is_frequent or not is_scaled:
            bad_losses = np.intersect1d(steps, withheld.bad_losses)
            shown = next((each for each in (bad_losses, later) if len(each)), steps)
            what = f"The optimizer skipped {counted(len(steps), 'update')} for such values."
            yield _caught(history, shown, steps, what, is_frequent or len(bad_losses) > 0)
    if len(steps := withheld.repaired):
        what = f"The optimizer replaced such values in {counted(len(steps), 'step')}."
        seen = np.union1d(history.recorded_steps, history.gradient_norm.steps)
        is_long = max(map(len, series_of(np.searchsorted(seen, steps)))) >= LONG
        is_fault = is_long or _is_frequent(steps, len(seen))
        is_fault |= bool(np.isin(steps, withheld.bad_losses).any())
        yield _caught(history, steps, steps, what, is_fault)
    yield from _refused(history, withheld)


def _is_frequent(steps: Steps, among: int) -> bool:
    return len(steps) >= max(LONG, _FREQUENT * among)


def _caught(history: RunHistory, shown: Steps, steps: Steps, what: str, is_fault: bool) -> Finding:
    found = explain_series(history, series_of(shown)[0])
    listed = {"skipped": len(steps), "steps": steps[:_MOST_LISTED].tolist()}
    return dataclasses.replace(
        found,
        severity="warning" if is_fault else "info",
        message=f"{found.message} {what}",
        evidence=found.evidence | listed,
    )


def _refused(history: RunHistory, withheld: Withheld) -> Iterator[Finding]:
    """Find a long series of skips in which nothing is seen to be NaN or infinite.

    A mask may hold a model back at first, or let through every so many updates, on purpose.
    """
    longest = 0
    for series in series_of(withheld.other):
        is_endless = series[-1] == withheld.last
        is_late = (history.recorded_steps < series[0]).any()
        is_long = len(series) >= max(LONG if is_endless else 5 * LONG, 2 * longest)
        longest = max(longest, len(series))
        if not (is_long and (is_endless or is_late)):
            continue
        name, layer, norm = _largest_gradient(history, series)
        message = f"The optimizer skipped {len(series):,} updates in a row"
        message += ", up to the last step." if is_endless else "."
        advice = "Record the gradients of every step, to see whether they are finite."
        if name:
            message += f" The gradients were finite, and that of {name!r} was the largest, with a "
            message += f"norm of {norm:.3g}."
            advice = (
                "Loosen the condition on which it skips, or clip the gradients instead. A skipped "
                "step leaves the weights as they were, so the next gradient is much the same."
            )
        yield Finding(
            kind="not_updated",
            severity="error" if is_endless else "warning",
            layer=layer,
            step=int(series[0]),
            message=message,
            evidence={"skipped_steps": len(series)},
            advice=advice,
        )
        return


def _largest_gradient(history: RunHistory, series: Steps) -> tuple[str, str | None, float]:
    """Return the name, layer and norm of the largest gradient in a series' first recorded step."""
    found = [
        (row["name"], row["layer"], hypot(row["mean"], row["std"]) * sqrt(row["count"]))
        for step in np.intersect1d(series, history.recorded_steps)[:1]
        for row in history.rows_at(int(step))
        if row["kind"] == "grad" and row["count"]
    ]
    return max(found, key=lambda each: each[2], default=("", None, 0.0))


def _explain_spike(history: RunHistory, step: int) -> Finding:
    skip = history.catalog.skips[step]
    what = "loss" if skip["of"] == "loss" else "gradient's norm"
    evidence = {f"{skip['of']}_before": skip["usual"], f"{skip['of']}_peak": skip["value"]}
    is_kept = step in history.kept_spikes
    return Finding(
        kind="loss_spike",
        severity="warning",
        step=step,
        message=f"The {what} jumps from {skip['usual']:.3g} to {skip['value']:.3g}, far beyond its "
        "usual noise.",
        evidence=evidence | ({"incident_step": step} if is_kept else {}),
        advice=kept_samples(step) if is_kept else "Find that step's batch, and mend it.",
    )


def _explain_non_finite(history: RunHistory, step: int) -> Finding:
    found = explain_non_finite(history, step)
    if found.evidence["phase"] != "unknown":
        return found
    message = f"The {history.catalog.skips[step]['of']} is not finite."
    return dataclasses.replace(found, message=message, advice=history.phrase(REPLAY))
