"""``layerscope diagnose``"""

import dataclasses
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from layerscope._cli.options import (
    AsJson,
    Attempt,
    Kind,
    Name,
    RunPath,
    StorageOptions,
    parse_storage_options,
)
from layerscope._cli.output import FAULTS_FOUND, discard_output, print_json, print_view
from layerscope._errors import UsageError

if TYPE_CHECKING:
    import pandas as pd

    from layerscope._api.run import Run

Precision = Annotated[
    bool,
    typer.Option("--precision", help="Show what float16 and float8 would lose instead."),
]
Scale = Annotated[
    float | None,
    typer.Option("--scale", metavar="X", help="With --precision: multiply by this first."),
]


def diagnose(
    path: RunPath,
    as_json: AsJson = False,
    precision: Precision = False,
    kind: Kind = None,
    name: Name = None,
    scale: Scale = None,
    attempt: Attempt = None,
    storage: StorageOptions = None,
) -> None:
    """Say what went wrong in a run, where, and from which step.

    The exit status is 1 if there is a finding above info.
    """
    if not precision and (kind, name, scale) != (None, None, None):
        raise UsageError("--kind, --name and --scale only go with --precision.")
    from layerscope._api.run import open_run

    run = open_run(path, storage_options=parse_storage_options(storage), attempt=attempt)
    if precision:
        scale = 1.0 if scale is None else scale
        _print_precision(run.path, run.precision(kind, name, scale=scale), scale, as_json)
    elif _print_findings(run, as_json):
        raise typer.Exit(FAULTS_FOUND)


def _print_findings(run: "Run", as_json: bool) -> bool:
    """Tell whether there was a fault."""
    from layerscope._api.diagnose import diagnose
    from layerscope._view.findings import render

    findings, meta = diagnose(run), run.meta
    try:
        if as_json:
            found = [dataclasses.asdict(finding) for finding in findings]
            print_json({"path": run.path, "status": meta["status"], "findings": found})
        else:
            print_view(render(run.path, meta, findings))
        sys.stdout.flush()
    except BrokenPipeError:
        discard_output()  # The exit status must still tell of the faults.
    return any(finding.severity != "info" for finding in findings)


def _print_precision(path: str, report: "pd.DataFrame", scale: float, as_json: bool) -> None:
    from layerscope._view.precision import render

    if as_json:
        print_json({"path": path, "scale": scale, "precision": report.to_dict("records")})
    else:
        print_view(render(report, scale))
