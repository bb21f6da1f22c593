"""The part of `compare` that takes two whole runs."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from layerscope._api.files import is_run, split_step
from layerscope._compare.names import Rename
from layerscope._compare.result import Comparison
from layerscope._compare.tolerance import Tolerance


def is_whole_run(side: Any) -> bool:
    """``RUN@STEP`` is not: it is one snapshot."""
    if isinstance(side, str | os.PathLike):
        location, step = split_step(os.fsdecode(side))
        return step is None and is_run(location)
    module = sys.modules.get("layerscope._api.run")
    return module is not None and isinstance(side, module.Run)


def compare_whole_runs(
    sides: tuple[Any, Any],
    storage_options: Sequence[Mapping[str, Any] | None],
    tolerance: Tolerance,
    rename: Rename,
    names: Sequence[str] | None,
) -> Comparison:
    # Comparing files needs none of the store's heavy imports.
    from layerscope._api.run import Run, open_run
    from layerscope._compare.runs import compare_runs
    from layerscope._store.tensors.reader import SnapshotReader

    target, reference = (
        side if isinstance(side, Run) else open_run(side, storage_options=options)
        for side, options in zip(sides, storage_options, strict=True)
    )
    return compare_runs(
        target._reader,
        reference._reader,
        tolerance=tolerance,
        rename=rename,
        names=names,
        target_snapshots=SnapshotReader(target._reader, target._version),
        reference_snapshots=SnapshotReader(reference._reader, reference._version),
    )
