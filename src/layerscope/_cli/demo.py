"""The ``layerscope demo`` command, which diagnoses one healthy and two faulty trainings."""

import importlib.util
import linecache
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from layerscope._cli.output import console, print_stderr, print_view
from layerscope._cli.report import report
from layerscope._errors import RunExistsError, UsageError
from layerscope._util.output_files import local_path
from layerscope._util.text import printable

if TYPE_CHECKING:
    from layerscope._api.run import Run

_SNAPSHOTS = 3
# A fault of wiring shows from the start.
_MISWIRED_STEPS = 12


def demo(
    path: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Default: a new folder under layerscope-runs/."),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="How long to train.")] = 240,
) -> None:
    """Record a healthy training and two faulty ones, diagnose them, and write a report."""
    if importlib.util.find_spec("torch") is None:
        raise UsageError(
            "The demo needs PyTorch, which is not installed. Install the torch extra: "
            'pip install ".[torch]" in a clone of layerscope, or just pip install torch.'
        )
    folder = _choose_folder(path)
    healthy, faulty, miswired = (folder / name for name in ("healthy", "faulty", "miswired"))
    page = folder / "report.html"
    if taken := [place for place in (healthy, faulty, miswired, page) if place.exists()]:
        raise RunExistsError(f"{taken[0]} already exists. Give the demo another --path.")

    print_stderr(
        "Training a small transformer three times. The second has a hand-written float16 softmax, "
        "and the third has a softmax along the wrong axis."
    )
    runs = [_record(healthy, steps), _record(faulty, steps)]
    runs.append(_record(miswired, _MISWIRED_STEPS, probe=True))
    for run in runs:
        _print_diagnosis(run)
    report(str(faulty), str(page), against=str(healthy))
    print(
        f"\nOpen the report in a browser:\n  {page.resolve().as_uri()}\n"
        f"Explore the runs in the dashboard:\n  layerscope ui {_quoted(folder)}\n"
        f"See every layer in the terminal:\n  layerscope show {_quoted(faulty)}\n"
        "Check your own script's wiring:\n  layerscope preflight train.py\n"
        "Record your own training:\n  with layerscope.watch(model, optimizer) as rec: ..."
    )


def _choose_folder(path: str | None) -> Path:
    from layerscope._record.startup import default_path

    return Path(default_path()) if path is None else local_path(path, "The demo's --path")


def _record(path: Path, steps: int, *, probe: bool = False) -> "Run":
    from rich import progress

    from layerscope._api.run import open_run
    from layerscope._api.watch import watch
    from layerscope._cli.demo_model import SOFTMAXES, WARM_UP_STEPS, DemoTraining, positive_share

    training = DemoTraining(SOFTMAXES[path.name])
    bar = progress.Progress(
        progress.TextColumn(f"{path.name:8}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console(stderr=True),
        redirect_stdout=False,
    )
    options = {"snapshot_every": max(steps // _SNAPSHOTS, 1), "quiet": True, "probe": probe}
    with watch(training.model, training.optimizer, path=path, config=options) as rec, bar:
        rec.metric("grad")(positive_share)
        task = bar.add_task("", total=steps)
        for step in range(steps):
            rec.mark(phase="warm-up" if step < WARM_UP_STEPS else "main")
            loss = training.take_step(step)
            rec.log(loss=loss)
            bar.update(task, advance=1, description=f"loss {loss:.2f}")
    return open_run(rec.path)


def _print_diagnosis(run: "Run") -> None:
    from layerscope._api.diagnose import diagnose
    from layerscope._cli import demo_model
    from layerscope._views.findings import render

    print()
    print_view(render(run.path, run.meta["status"], findings := diagnose(run)))
    # A run holds no source code, only the name of a file and a line's number.
    for finding in findings:
        file, _, line = str(finding.evidence.get("source")).rpartition(":")
        if finding.severity != "info" and file.endswith("demo_model.py"):
            text = linecache.getline(demo_model.__file__, int(line)).strip()
            print(f"\n  {file}:{line}\n    {text}")


def _quoted(path: Path) -> str:
    return printable(shlex.quote(str(path)))
