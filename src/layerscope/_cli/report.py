"""``layerscope report``"""

from pathlib import Path
from typing import Annotated

import typer

from layerscope._cli.options import Attempt, Rank, RunPath, StorageOptions, parse_storage_options
from layerscope._cli.output import tell
from layerscope._errors import LayerscopeError, StorageError, UsageError

Output = Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")]
Against = Annotated[
    str | None,
    typer.Option("--against", metavar="OTHER", help="A second run, to overlay and compare with."),
]


def report(
    path: RunPath,
    output: Output = "report.html",
    against: Against = None,
    attempt: Attempt = None,
    rank: Rank = None,
    storage: StorageOptions = None,
) -> None:
    """Write the dashboard's views of a run as one HTML file that opens offline."""
    from layerscope._store.reader import RunReader
    from layerscope._view.report import build_report
    from layerscope._view.table_files import replacing

    options = parse_storage_options(storage)
    # One of the two runs may be local, and a local run takes no options.
    remote = ["://" in place for place in (path, against or "")]
    reader = RunReader(path, options if remote[0] or not remote[1] else None, attempt, rank=rank)
    other = None if against is None else RunReader(against, options if remote[1] else None)
    target = _check_target(output, [each.path for each in (reader, other) if each])
    try:
        # Opened first, so that a bad path is refused before the slow part.
        with replacing(target) as sink:
            page, left_out = build_report(reader, other)
            sink.write(page)
    except OSError as error:
        if isinstance(error, LayerscopeError | BrokenPipeError):
            raise
        raise StorageError(f"Cannot write {target}: {error.strerror or error}.") from error
    note = " Some detail was left out for size; `layerscope ui` shows it all." if left_out else ""
    tell(f"Wrote {target} ({len(page) / 1e6:.1f} MB).{note}")


def _check_target(output: str, runs: list[str]) -> Path:
    target = Path(output).expanduser()
    if "://" in output or output.endswith("/") or output == "-" or target.is_dir():
        raise UsageError(f"-o takes the name of a local file, such as report.html, not {output!r}.")
    place = target.resolve()
    for run in (Path(run).resolve() for run in runs):
        if place.is_relative_to(run) and not (place.parent == run and place.suffix == ".html"):
            raise UsageError(f"{target} is among the run's own files. Write the report elsewhere.")
    return target
