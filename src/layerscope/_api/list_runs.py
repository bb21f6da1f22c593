"""`list_runs`, which gives a row for each run under a folder."""

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from layerscope._api.cluster import run_all
from layerscope._store.search import RunSearch
from layerscope._views.sweeps.summary import RunSummary, summarise
from layerscope._views.sweeps.table import as_frame, natural_order

if TYPE_CHECKING:
    import pandas as pd


def list_runs(
    folder: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> "pd.DataFrame":
    """List and diagnose the runs under a folder, such as those of a sweep.

    Every run gets a row, whether it is finished, live, killed or damaged. A run that cannot be
    read has the status ``"damaged"`` and the finding ``"unreadable"``.

    Args:
        folder: A folder or a URL. Runs are found down to six levels below it.
        storage_options: The settings and credentials for a URL's storage.

    Returns:
        A table in the order of the runs' names. ``run`` is the name, and ``path`` is what
            `open_run` takes. ``status``, ``steps``, ``loss``, ``val_loss`` and ``best_val_loss``
            tell how far the run got. ``finding`` is the kind of the leading finding above info, or
            missing, and ``severity``, ``layer``, ``finding_step`` and ``message`` are that
            finding's. ``verdict`` also tells whether everything could be checked. After ``created``
            comes a column for each hyperparameter. One that is named like a column above gets a
            prefix, as in ``hparams.steps``.

    Examples:
        >>> runs = layerscope.list_runs(example_run)
        >>> runs[["status", "steps"]].to_dict("records")
        [{'status': 'finished', 'steps': 40}]
    """
    return as_frame(summarise_folder(folder, storage_options))


def summarise_folder(
    folder: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> list[RunSummary]:
    """Return the summary of each run under a folder, in the order of their names."""
    search = RunSearch(folder, storage_options)
    search.check()
    runs = sorted(search.find(), key=natural_order)
    return run_all([partial(summarise, search, run) for run in runs], None)
