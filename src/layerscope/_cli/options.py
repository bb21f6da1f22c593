"""Arguments that several commands share."""

from typing import Annotated

import typer

RunPath = Annotated[str, typer.Argument(metavar="RUN", help="The run's folder.")]
Kind = Annotated[
    str | None,
    typer.Option("--kind", metavar="KIND", help="One kind of tensor: weight, grad, activation..."),
]
Name = Annotated[
    str | None,
    typer.Option("--name", metavar="GLOB", help="Only these names. * and ? are wildcards."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
