"""The ``layerscope diagnose`` command, which prints findings or a run's precision report."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from layerscope._cli.options import (
    AsJson,
    Attempt,
    Kind,
    Name,
    Rank,
    Scheduler,
    StorageOptions,
    parse_storage_options,
)
from layerscope._cli.output import FAULTS_FOUND, ignoring_closed_pipe, print_json, print_view
from layerscope._errors import FormatError, NotFoundError, NotRecordedError, UsageError
from layerscope._util.locations import options_for_each

if TYPE_CHECKING:
    from layerscope._api.run import Run
    from layerscope._store.reader import RunReader
    from layerscope._views.sweeps.summary import RunSummary
    from layerscope._views.verdicts import JudgedRun

Runs = Annotated[
    list[str], typer.Argument(metavar="RUN...", help="A run's folder or URL, or a folder of runs.")
]
FailOn = Annotated[
    list[str] | None,
    typer.Option(
        "--fail-on",
        metavar="WHAT",
        help="Exit with 1 only for this severity or these kinds, or an incomplete run.",
    ),
]
Ignore = Annotated[
    list[str] | None,
    typer.Option("--ignore", metavar="KINDS", help="Leave these kinds of finding out."),
]
Precision = Annotated[
    bool,
    typer.Option("--precision", help="Show what float16 and float8 would lose instead."),
]
Scale = Annotated[
    float | None,
    typer.Option("--scale", metavar="X", help="With --precision: multiply by this first."),
]


def diagnose(
    paths: Runs,
    as_json: AsJson = False,
    fail_on: FailOn = None,
    ignore: Ignore = None,
    precision: Precision = False,
    kind: Kind = None,
    name: Name = None,
    scale: Scale = None,
    attempt: Attempt = None,
    rank: Rank = None,
    storage: StorageOptions = None,
    scheduler: Scheduler = None,
) -> None:
    """Say what went wrong in a run, where, and from which step.

    The exit status is 1 if there is a finding above info, unless --fail-on says otherwise. Each
    run in a folder of runs gets one line.
    """
    if not precision and (kind, name, scale) != (None, None, None):
        raise UsageError("--kind, --name and --scale only go with --precision.")
    if precision and (len(paths) > 1 or scheduler or fail_on or ignore):
        raise UsageError("--precision takes one run, and no --scheduler, --fail-on or --ignore.")
    from layerscope._api.run import open_run, source_of
    from layerscope._diagnose.gate import Gate
    from layerscope._views import verdicts

    gate = Gate.parse(fail_on or "warning", ignore, ("--fail-on", "--ignore"))
    gate = dataclasses.replace(gate, needs_whole_run=bool(fail_on))
    tasks: list[Callable[[], JudgedRun]] = []
    has_folder = False
    options = options_for_each(paths, parse_storage_options(storage))
    for path, own in zip(paths, options, strict=True):
        try:
            run = open_run(path, storage_options=own, attempt=attempt, rank=rank)
        except (NotFoundError, FormatError):
            if not (found := _runs_under(path, own)):
                raise
            if precision or (attempt, rank) != (None, None):
                raise UsageError(
                    f"{path} is a folder of runs. --precision, --attempt and --rank take a run."
                ) from None
            tasks += [partial(verdicts.judge_found, gate, *each) for each in found]
            has_folder = True
            continue
        if precision:
            _print_precision(run, kind, name, 1.0 if scale is None else scale, as_json)
            return
        tasks.append(partial(verdicts.judge, gate, source_of(run).reader))
    if not _print_verdicts(tasks, scheduler, as_json, has_folder, bool(fail_on)):
        raise typer.Exit(FAULTS_FOUND)


def _runs_under(
    path: str, options: Mapping[str, Any] | None
) -> list[tuple["RunSummary", "RunReader | None"]]:
    """Open the runs below a folder. Readers can go to a cluster, since they leave keys behind."""
    from layerscope._store.search import ROOT_ID, RunSearch
    from layerscope._views.sweeps.summary import identify
    from layerscope._views.sweeps.table import natural_order

    search = RunSearch(path, options)
    runs = sorted(set(search.find()) - {ROOT_ID}, key=natural_order)
    return [identify(search, run) for run in runs]


def _print_verdicts(
    tasks: list[Callable[[], "JudgedRun"]],
    scheduler: str | None,
    as_json: bool,
    has_folder: bool,
    has_gate: bool,
) -> bool:
    """Judge the runs and print the results. Return whether all of them pass."""
    from layerscope._api.cluster import run_all
    from layerscope._views import findings, verdicts

    alone = len(tasks) == 1 and not has_folder
    # One run stays on this thread, where Ctrl-C can stop it.
    runs = [tasks[0]()] if alone and scheduler is None else run_all(tasks, scheduler)
    with ignoring_closed_pipe():
        if as_json:
            records = [verdicts.as_record(run) for run in runs]
            print_json(records[0] if alone else {"runs": records})
        elif has_folder:
            print_view(verdicts.render(runs))
        else:
            for run in runs:
                print_view(findings.render(run.path, run.status, run.verdict.findings))
                if has_gate:
                    print_view(verdicts.outcome(run))
    return not any(run.verdict.failures for run in runs)


def _print_precision(
    run: "Run", kind: str | None, name: str | None, scale: float, as_json: bool
) -> None:
    from layerscope._views.precision import render

    report = run.precision(kind, name, scale=scale)
    if report.empty and (kind, name) != (None, None):
        raise NotRecordedError(
            "No floating-point tensor with statistics fits that --kind or --name. "
            "Leave them out to see all."
        )
    if as_json:
        print_json({"path": run.path, "scale": scale, "precision": report.to_dict("records")})
    else:
        print_view(render(report, scale))
