"""Arguments that several commands share, and the way in which a usage line shows arguments."""

import os
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from layerscope._errors import UsageError

USUAL_FOLDER = "layerscope-runs"

RunsFolder = Annotated[
    str | None,
    typer.Argument(
        metavar="[DIR]",
        help=f"A run, or a folder or URL that holds runs. Default: {USUAL_FOLDER}, or else here.",
    ),
]
RunPath = Annotated[str, typer.Argument(metavar="RUN", help="The run's folder or URL.")]
ScriptCommand = Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...")]
IsModule = Annotated[bool, typer.Option("-m", help="SCRIPT is a module's name.")]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        metavar="NAME=VALUE",
        help="For a URL: endpoint, region... May be repeated. AWS_* variables work too.",
    ),
]
Attempt = Annotated[
    int | None,
    typer.Option("--attempt", metavar="N", help="The run as this attempt left it, from 0."),
]
Rank = Annotated[
    int | None,
    typer.Option("--rank", metavar="N", help="Only this rank's rows. Default: all, merged."),
]
Kind = Annotated[
    str | None,
    typer.Option("--kind", metavar="KIND", help="One kind of tensor: weight, grad, activation..."),
]
Name = Annotated[
    str | None,
    typer.Option("--name", metavar="GLOB", help="Only these names. * and ? are wildcards."),
]
Names = Annotated[
    list[str] | None,
    typer.Argument(metavar="[NAME]...", help="Only these tensors. * and ? are wildcards."),
]
Scheduler = Annotated[
    str | None,
    typer.Option("--scheduler", metavar="ADDRESS", help="Do the work on this Dask cluster."),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(
        "--exclude", metavar="NAME", help="Leave out this entry and all in it. May be repeated."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


class Command(TyperCommand):
    """A command whose usage line has each argument's ``metavar`` as it is written.

    Newer versions of Typer put brackets and dots of their own around it, as in ``[[NAME]...]...``.
    """

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        return ["[OPTIONS]", *(str(each.metavar) for each in arguments)]


def folder_or_usual(path: str | None) -> str:
    if path is None:
        return USUAL_FOLDER if os.path.isdir(USUAL_FOLDER) else "."
    return path


def parse_storage_options(pairs: list[str] | None) -> dict[str, str] | None:
    parts = [pair.partition("=") for pair in pairs or ()]
    if not all(name and equals for name, equals, _ in parts):
        raise UsageError("--storage-option takes NAME=VALUE, as in region=eu-west-1.")
    return {name: value for name, _, value in parts} or None
