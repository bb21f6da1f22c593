"""`RunSummary`, a run's row in a list of runs.

A summary is read in three stages, each far slower than the one before: `identify`, `with_progress`
and `with_diagnosis`. A run that cannot be read is no error, but a row that says so.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from layerscope._diagnose.finding import Finding, verdict_on
from layerscope._errors import LayerscopeError
from layerscope._query.outline import RunFiles
from layerscope._store.filesystem.folder import Folder
from layerscope._store.reader import RunReader
from layerscope._store.search import RunSearch
from layerscope._util.arrow import label_runs, to_numpy
from layerscope._util.loss_names import loss_name, validation_loss_name

UNREADABLE = "unreadable"
# The built-in ones come from a damaged file that is still JSON, but has values of the wrong kind.
READ_FAILURES = (
    *(LayerscopeError, OSError, MemoryError),
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError),
)


@dataclass(frozen=True)
class RunSummary:
    """What a list shows of one run. None stands for what the run lacks, or was not read yet.

    Attributes:
        run: The run's name, which is its path within the folder that was searched.
        path: Its absolute path, or its URL.
        status: As in ``run.meta``, or "damaged" if the run cannot be read.
        attempts: How often it was started or resumed.
        created: When it began, in ISO 8601.
        hparams: Its hyperparameters.
        span: Its first and last step.
        loss: Its latest loss.
        val_loss: Its latest validation loss.
        best_val_loss: Its lowest finite validation loss.
        curves: The names under which it logged "loss" and "val_loss".
        finding: Its leading finding above info. One of the kind "unreadable" stands for a run that
            could not be read, or in whose readable part no fault was found.
        verdict: The diagnosis in a few words, or None if the run has not been diagnosed.
    """

    run: str
    path: str
    status: str = "damaged"
    attempts: int = 0
    created: str | None = None
    hparams: Mapping[str, Any] = field(default_factory=dict)
    span: tuple[int, int] | None = None
    loss: float | None = None
    val_loss: float | None = None
    best_val_loss: float | None = None
    curves: Mapping[str, str] = field(default_factory=dict)
    finding: Finding | None = None
    verdict: str | None = None


def summarise(search: RunSearch, run: str) -> RunSummary:
    """Return the whole summary of one of the runs that a search has found."""
    summary, reader = identify(search, run)
    if reader is None:
        return summary
    summary = with_progress(summary, reader)
    return summary if summary.verdict else with_diagnosis(summary, reader)


def identify(
    search: RunSearch, run: str, open_reader: Callable[[Folder], RunReader] = RunReader
) -> tuple[RunSummary, RunReader | None]:
    """Return a summary of what a run's JSON files say, and a reader if the run can be opened."""
    summary = RunSummary(search.name(run), search.location(run))
    try:
        reader = open_reader(search.folder(run))
        created = reader.manifest.get("created")
        created = created if isinstance(created, str) else None
        attempts, hparams = reader.attempts.describe(), reader.hparams
    except READ_FAILURES as error:
        return unreadable(summary, error), None
    summary = replace(summary, status=attempts[-1]["status"], attempts=len(attempts))
    return replace(summary, created=created, hparams=hparams), reader


def with_progress(summary: RunSummary, reader: RunReader) -> RunSummary:
    """Return a summary with the run's steps and losses."""
    try:
        span, logged = RunFiles.of(reader).span(), _logged(reader)
    except READ_FAILURES as error:
        return unreadable(summary, error)
    names = {"loss": loss_name(logged), "val_loss": validation_loss_name(logged)}
    curves = {role: name for role, name in names.items() if name is not None}
    found: dict[str, Any] = {role: logged[name].latest for role, name in curves.items()}
    if "val_loss" in curves and math.isfinite(lowest := logged[curves["val_loss"]].lowest):
        found["best_val_loss"] = lowest
    return replace(summary, span=span, curves=curves, **found)


def with_diagnosis(summary: RunSummary, reader: RunReader) -> RunSummary:
    """Return a summary with the run's leading finding and its verdict."""
    from layerscope._diagnose.engine import diagnose_run  # The dashboard's first list needs none.

    try:
        findings = diagnose_run(reader)
        reader.check_footers()
    except READ_FAILURES as error:
        return unreadable(summary, error)
    finally:
        reader.forget_footers()
    return with_findings(summary, findings, reader.damaged)


def with_findings(
    summary: RunSummary, findings: Sequence[Finding], damaged: Mapping[str, str]
) -> RunSummary:
    """Return a summary with the outcome of a diagnosis that could not read the damaged files."""
    leading = next((finding for finding in findings if finding.severity != "info"), None)
    if leading is None and damaged:
        name, reason = next(iter(damaged.items()))
        message = f"No fault was found in the rest, but {name} cannot be read: {reason}."
        finding = Finding(kind=UNREADABLE, severity="warning", message=message)
        return replace(summary, finding=finding, verdict="could be read only in part")
    return replace(summary, finding=leading, verdict=verdict_on(findings))


def unreadable(summary: RunSummary, error: Exception) -> RunSummary:
    is_worded = isinstance(error, LayerscopeError | OSError)
    message = str(error) if is_worded else f"Cannot read the run at {summary.path}: {error!r}."
    finding = Finding(kind=UNREADABLE, severity="error", message=message)
    return replace(summary, status="damaged", finding=finding, verdict="could not be read")


class _Logged(NamedTuple):
    """A logged value's last step, its value there, and its lowest finite value or else infinity."""

    step: int = -1
    latest: float = math.nan
    lowest: float = math.inf


def _logged(reader: RunReader) -> dict[str, _Logged]:
    """Return the end and the low of each value that the user logged, however rarely."""
    found: dict[str, _Logged] = {}
    for batch in reader.batches("scalars", columns=["name", "step", "value"], kinds=["user"]):
        steps, values = to_numpy(batch["step"]), to_numpy(batch["value"])
        labels, lengths = label_runs(batch, ["name"])
        for (name,), length, end in zip(labels, lengths, np.cumsum(lengths), strict=True):
            known, own = found.get(name, _Logged()), values[end - length : end]
            if steps[end - 1] >= known.step:
                known = known._replace(step=int(steps[end - 1]), latest=float(own[-1]))
            lowest = float(own[np.isfinite(own)].min(initial=known.lowest))
            found[name] = known._replace(lowest=lowest)
    return found
