"""The ``layerscope`` program, with one file for each command.

To add a command, write its function in a file of its name, and register it below. Commands import
what they need only when they run, so that ``--help`` is quick. The other files are:

- `options`: the arguments that several commands share.
- `output`: printing, exit statuses, and errors as one line.
- `script`: runs a user's script, for ``run`` and ``preflight``.
- `demo_model`: the transformer that ``demo`` trains.
"""

import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

import layerscope
from layerscope._cli.compare import CompareCommand, compare
from layerscope._cli.convert import convert
from layerscope._cli.demo import demo
from layerscope._cli.diagnose import diagnose
from layerscope._cli.export import export
from layerscope._cli.float import SETTINGS, show_float
from layerscope._cli.list import list_runs
from layerscope._cli.mcp import mcp
from layerscope._cli.options import Command
from layerscope._cli.output import reporting_errors
from layerscope._cli.preflight.command import preflight
from layerscope._cli.report import report
from layerscope._cli.run import RUN_SETTINGS, run
from layerscope._cli.script import Launch
from layerscope._cli.send import send
from layerscope._cli.show import show
from layerscope._cli.system import system
from layerscope._cli.train import train
from layerscope._cli.ui import ui

app = typer.Typer(
    help="A flight recorder for neural-network training.\n\nNew here? Try: layerscope demo",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _add(
    command: Callable[..., None], name: str | None = None, cls: type[Command] = Command, **more: Any
) -> None:
    """Register a command. The help lists it with its whole first line, which Typer would cut."""
    summary = (command.__doc__ or "").partition("\n")[0]
    app.command(name, cls=cls, short_help=summary, **more)(reporting_errors(command))


_add(demo)
_add(run, context_settings=RUN_SETTINGS)
_add(preflight, context_settings=RUN_SETTINGS)
_add(diagnose)
_add(show)
_add(list_runs, "list")
_add(ui)
_add(report)
_add(export)
_add(compare, cls=CompareCommand)
_add(convert)
_add(train)
_add(send)
_add(mcp)
_add(system)
_add(show_float, "float", context_settings=SETTINGS)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"layerscope {layerscope.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Holds the options that come before a command."""


def main() -> None:
    usual_hook = sys.excepthook
    try:
        app(prog_name="layerscope", windows_expand_args=False)
    except Launch as request:
        launch = request
    else:
        return
    sys.excepthook = usual_hook
    launch.run()
