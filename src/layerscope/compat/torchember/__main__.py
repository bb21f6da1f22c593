"""``python -m layerscope.compat.torchember``: serves the dashboard in place of torchember's UI."""

import typer

from layerscope._cli.options import USUAL_FOLDER
from layerscope._cli.output import reporting_errors
from layerscope._cli.ui import Port, serve

__all__: list[str] = []


def _show(port: Port = 8080) -> None:
    """Serve the dashboard on 127.0.0.1, over the runs that torchEmber records in this folder."""
    from layerscope.compat._bridge import RunIndex

    # Users start it before the training, so a folder without runs is not an error.
    serve(RunIndex(USUAL_FOLDER), "127.0.0.1", port)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(context_settings={"help_option_names": ["-h", "--help"]})(reporting_errors(_show))
    app()
