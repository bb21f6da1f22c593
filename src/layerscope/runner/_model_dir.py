"""Reports an experiment's progress and result, in ``model_dir``, the terminal and a `Result`."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from layerscope._errors import FormatError, LayerscopeWarning
from layerscope._util import strict_json
from layerscope._util.output_files import replacing
from layerscope._util.text import printable
from layerscope.runner._params_writer import write_params
from layerscope.runner._settings import (
    ExperimentSettings,
    flat_params,
    plain_params,
    read_params,
    typed_params,
)

_PARAMS = "params.yaml"


@dataclass(frozen=True, kw_only=True)
class Result:
    """What an experiment made. A field that does not apply to its mode is None or empty.

    Attributes:
        model_dir: The folder that holds all the results.
        step: The number of steps that the checkpoint was trained for, if it stores that.
        checkpoint: The path of the checkpoint that was written or read last.
        run: The path of the recorded run, for ``layerscope.open_run``.
        loss: The loss of the last training step.
        metrics: The metrics of the last evaluation, by name.
        evaluations: The metrics of every evaluation, by step.
        predictions: The paths of the npz files with the predictions.

    Examples:
        >>> from layerscope.runner import Result
        >>> result = Result(model_dir="model_dir", step=100, metrics={"accuracy": 0.97})
        >>> result.metrics["accuracy"], result.predictions
        (0.97, [])
    """

    model_dir: str
    step: int | None = None
    checkpoint: str | None = None
    run: str | None = None
    loss: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    evaluations: dict[int, dict[str, float]] = field(default_factory=dict)
    predictions: list[str] = field(default_factory=list)


def _as_text(value: Any) -> str:
    """Return a param as text to compare. Older folders have a list for each tuple."""
    return repr(list(map(_as_text, value)) if isinstance(value, list | tuple) else value)


class ModelDir:
    """The writer of an experiment's log, saved params and metrics.

    It writes no file before `open`, so that a refused experiment leaves no trace. Only the chief
    worker writes at all.
    """

    def __init__(self, settings: ExperimentSettings, is_chief: bool) -> None:
        self.path = Path(settings.config.model_dir)
        self._settings, self._is_chief = settings, is_chief
        # A copy, since the user's code may change the params.
        self._params = plain_params(settings.params)
        self._unwritten: list[str] = []
        self._is_open = False

    def open(self) -> None:
        """Create the folder, save the params, and write the log lines that have been waiting."""
        if self._is_chief and not self._is_open:
            write_params(self._params, self._params_file(self._settings.config.trains))
            self._is_open = True
            self.log(f"Mode {self._settings.config.mode}, in process {os.getpid()}.")

    def trained_with(self) -> dict[str, Any]:
        """Return the params of the latest training in this folder, by ``section.key``."""
        file = self._params_file(training=True)
        file = file if file.is_file() else self.path / _PARAMS
        try:
            return flat_params(typed_params(read_params(file))) if file.is_file() else {}
        except FormatError:
            return {}

    def warn_of_changes(self) -> None:
        """Warn if the params of the model, input or seed differ from the earlier training's."""
        before, now = self.trained_with(), flat_params(self._params)
        changes = [
            f"{key} from {before.get(key)!r:.60} to {now.get(key)!r:.60}"
            for key in {**before, **now}
            if not key.startswith(("runconfig.", "recording.")) or key.endswith("random_seed")
            if _as_text(before.get(key)) != _as_text(now.get(key))
        ]
        if before and changes:
            self.warn(f"The training goes on with changed params: {'; '.join(changes)}.")

    def log(self, message: str) -> None:
        """Add a line to ``run.log``."""
        self._unwritten.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n")
        if self._is_open:
            with (self.path / "run.log").open("a", encoding="utf-8", errors="replace") as log:
                log.writelines(self._unwritten)
            self._unwritten.clear()

    def info(self, message: str) -> None:
        """Add a line to ``run.log``, and print it."""
        if self._is_chief:
            self.log(message)
            print(printable(message), file=sys.stderr)

    def warn(self, message: str) -> None:
        """Add a line to ``run.log``, and issue it as a warning."""
        if self._is_chief:
            self.log(f"warning: {message}")
            warnings.warn(message, LayerscopeWarning, stacklevel=2)

    def write_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Print an evaluation's metrics, and save them as ``eval/metrics-STEP.json``."""
        values = ", ".join(f"{name} {value:.6g}" for name, value in metrics.items())
        self.info(f"Evaluated step {step}: {values}")
        with replacing(self.path / "eval" / f"metrics-{step}.json", make_folder=True) as file:
            file.write(strict_json.dumps(metrics, indent=2).encode())

    @contextmanager
    def progress_bar(self, start: int, total: int) -> Iterator[Callable[[int, float], None]]:
        """Show a progress bar, and yield a function that updates it with a step and its loss."""
        columns = (
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
        )
        console = Console(stderr=True, quiet=not self._is_chief)
        shown = progress.Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty())
        with shown:
            task = shown.add_task("", completed=start, total=total)
            yield lambda n, loss: shown.update(task, completed=n, description=f"loss {loss:.4g}")

    def _params_file(self, training: bool) -> Path:
        """Return the path under which to save the params. It is never the user's own file."""
        source, usual = self._settings.file, self.path / _PARAMS
        is_source = source is not None and usual.exists() and usual.samefile(source)
        if training and not is_source:
            return usual
        return self.path / f"params_{'train' if training else self._settings.config.mode}.yaml"
