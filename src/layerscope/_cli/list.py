"""``layerscope list``: prints a line for each run under a folder."""

import sys
from typing import Annotated

import typer

from layerscope._cli.options import (
    AsJson,
    RunsFolder,
    StorageOptions,
    folder_or_usual,
    parse_storage_options,
)
from layerscope._cli.output import console, print_json, print_stderr, print_view
from layerscope._errors import UsageError

Sort = Annotated[
    str,
    typer.Option("--sort", metavar="COLUMN", help="Such as best_val_loss, finding or a setting."),
]
Descending = Annotated[bool, typer.Option("--descending", help="Put the largest first.")]
AllSettings = Annotated[
    bool, typer.Option("--all-settings", help="Also show the settings that all runs share.")
]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print the result as CSV.")]


def list_runs(
    path: RunsFolder = None,
    sort: Sort = "run",
    descending: Descending = False,
    all_settings: AllSettings = False,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
    storage: StorageOptions = None,
) -> None:
    """List a folder's runs: which are broken, and how they differ.

    JSON and CSV have every column and every setting.
    """
    if as_json and as_csv:
        raise UsageError("Give --json or --csv, not both.")
    from layerscope._api.list_runs import summarise_folder
    from layerscope._util.settings import differing, names_in
    from layerscope._views.exports import formats
    from layerscope._views.sweeps import table, terminal

    folder = folder_or_usual(path)
    summaries = summarise_folder(folder, parse_storage_options(storage))
    summaries = table.sorted_by(summaries, sort, descending)
    if as_json:
        print_json({"runs": table.as_records(summaries)})
    elif as_csv:
        formats.write([table.as_arrow(summaries)], sys.stdout.buffer, "csv")
    elif summaries:
        hparams = (names_in if all_settings else differing)([s.hparams for s in summaries])
        print_view(terminal.render(summaries, hparams, console().options.max_width))
    else:
        print_stderr(f"{folder} holds no runs. Record one with watch(), or `layerscope demo`.")
