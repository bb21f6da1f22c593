"""``layerscope demo``"""

import importlib.util
import shlex
from typing import Annotated

import typer

from layerscope._cli.output import console, tell
from layerscope._cli.show import show
from layerscope._errors import UsageError
from layerscope._view.text import printable


def demo(
    path: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Default: a new folder under layerscope-runs/."),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="How long to train.")] = 300,
) -> None:
    """Record a small transformer's training, and show it."""
    if importlib.util.find_spec("torch") is None:
        raise UsageError(
            "The demo needs PyTorch, which is not installed. Install the torch extra: "
            'pip install ".[torch]" in a clone of layerscope, or just pip install torch.'
        )
    path = _train(path, steps)
    show(path)
    run = printable(shlex.quote(path))
    print(
        "\nTry next:\n"
        f"  layerscope show {run} --kind grad\n"
        f"  layerscope export {run} -o stats.csv\n"
        "In your own training loop:\n"
        "  with layerscope.watch(model, optimizer) as rec: ..."
    )


def _train(path: str | None, steps: int) -> str:
    from rich import progress

    from layerscope._api.watch import watch
    from layerscope._frameworks.torch.demo import build, train

    model, optimizer = build()
    screen = console(stderr=True)
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=screen,
        redirect_stdout=False,
    )
    with watch(model, optimizer, path=path) as rec:
        tell("Training a small transformer on Python's help text, recording every layer.")
        with bar:
            task = bar.add_task("", total=steps)
            for loss in train(model, optimizer, steps):
                rec.log(loss=loss)
                bar.update(task, advance=1, description=f"loss {loss:.2f}")
    tell("")
    return str(rec.path)
