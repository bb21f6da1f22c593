"""The replaced tools draw through pyplot, whereas layerscope's figures are unknown to it."""

import warnings
from typing import Any

from matplotlib import pyplot
from matplotlib.figure import Figure


def show(figure: Figure, *, keep: bool = False) -> None:
    """With ``keep`` it stays pyplot's current figure, for a ``savefig`` that follows."""
    # Pyplot manages only figures that it has asked a class for.
    adopt: Any = lambda *_, **__: figure  # noqa: E731
    pyplot.figure(FigureClass=adopt)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*non-interactive")
        pyplot.show()
    if not (keep or pyplot.isinteractive()):
        pyplot.close(figure)
