"""What all Matplotlib figures share: their class, their colour maps and safe labels."""

import io
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from numpy.typing import NDArray

from layerscope._render import palette
from layerscope._util.text import layer_name, printable

# Keywords for any text of the user's. Matplotlib would read one with dollar signs as a formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
SEQUENTIAL_MAP = LinearSegmentedColormap.from_list("sequential", palette.SEQUENTIAL)
DIVERGING_MAP = LinearSegmentedColormap.from_list("diverging", palette.DIVERGING)


class NotebookFigure(Figure):
    """A figure that displays itself in a notebook.

    Pyplot does not know of it, so it needs no backend, and a notebook shows it only once.
    """

    def _repr_png_(self) -> bytes:
        sink = io.BytesIO()
        self.savefig(sink, format="png")
        return sink.getvalue()


def report_png(draw: Callable[[], Figure], dpi: int = 110) -> bytes:
    """Return the figure that ``draw`` makes as a PNG, unaffected by the user's own style."""
    sink = io.BytesIO()
    with style.context("default"):
        draw().savefig(sink, format="png", dpi=dpi, metadata={"Software": None})
    return sink.getvalue()


def shorten(text: str, most: int) -> str:
    """Return a label of at most ``most`` characters.

    Both ends of a name tell tensors apart, and so do its numbers. So a path first loses the inner
    parts that have no number, and what is still too long is cut in the middle.
    """
    text = printable(layer_name(text))
    parts = [] if " " in text else re.split(r"(?<=[./])", text)
    inner = [at for at in range(1, len(parts) - 2) if not re.search(r"\d", parts[at])]
    if len(parts) > 2 and not re.search(r"\d", parts[0]):
        inner.append(0)
    for at in inner:
        if len(text) > most:
            parts[at] = "…"
            text = re.sub(r"([./]?…)+", "…", "".join(parts))
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-(most // 2) :]}"


def floats(values: Sequence[float | None]) -> NDArray[np.float64]:
    """Return values as an array to plot, with NaN for None."""
    return np.array(values, np.float64)
