"""The card that a notebook shows for a ``Run``.

It reads no tensor statistics, so it is quick on a run of any size.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from layerscope._query.signals import signal_names
from layerscope._query.source import RunSource
from layerscope._render.document import Block, Document, Facts, Styled, Table
from layerscope._util.loss_names import loss_first
from layerscope._util.text import counted, number

_MOST_SCALARS = 8
# The keys of a run's meta that list missing data, and what one entry of each is called.
_MISSING_DATA = {
    "gaps": "gap",
    "missing_ranks": "missing-rank range",
    "unobserved": "unobserved part",
    "thinned": "thinned range",
    "damaged": "damaged file",
}


def run_card(source: RunSource, span: str, meta: Mapping[str, Any], scalars: pd.DataFrame) -> str:
    """Return HTML with a run's status, its size, what it lacks, and a table of its scalars.

    ``span`` is the run's range of steps in words, such as "steps 0-39".
    """
    from layerscope._render.html import as_card

    catalog, signals = source.catalog(), ", ".join(signal_names(source.reader))
    lacks = ", ".join(
        counted(len(meta[key]), noun) for key, noun in _MISSING_DATA.items() if meta[key]
    )
    facts = [
        ("Status", f"{meta['status']}, {span}"),
        (
            "Model",
            f"{counted(len(catalog.layers), 'layer')}, {counted(len(catalog.tensors), 'tensor')}",
        ),
        ("Signals", signals and f"{signals}; see run.plot.signal(name)"),
        ("Lacks", lacks and f"{lacks}; see run.meta"),
    ]
    parts: list[Block] = [Facts(facts)]
    names = loss_first(scalars["name"].unique())
    if names:
        header = ("scalar", "first", "latest", "lowest", "highest", "NaN or Inf")
        shown = (
            _scalar_row(name, scalars[scalars["name"] == name]) for name in names[:_MOST_SCALARS]
        )
        parts.append(Table(header, list(shown), numeric=range(1, 5)))
    if (more := len(names) - _MOST_SCALARS) > 0:
        parts.append(Styled(f"and {counted(more, 'more scalar')}; see run.scalars()"))
    parts.append(Styled("Next: layerscope.diagnose(run), run.plot.heatmap(), run.stats()"))
    return as_card(Document(f"Run {source.path}", parts))


def _scalar_row(name: str, rows: pd.DataFrame) -> list[str]:
    """Return a scalar's first, latest, lowest and highest value, and its first NaN or Inf."""
    values = rows["value"].to_numpy()
    finite = np.isfinite(values)
    extremes = [number(f(values[finite])) if finite.any() else "-" for f in (np.min, np.max)]
    non_finite = "never" if finite.all() else f"first at step {rows['step'].to_numpy()[~finite][0]}"
    return [name, number(values[0]), number(values[-1]), *extremes, non_finite]
