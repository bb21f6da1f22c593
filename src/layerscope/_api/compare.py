"""`compare`"""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from layerscope._api.cluster import run_all
from layerscope._api.compare_runs import compare_whole_runs, is_whole_run
from layerscope._api.files import as_source, load
from layerscope._compare.metrics import WORST
from layerscope._compare.names import Rename
from layerscope._compare.result import Comparison
from layerscope._compare.tensors import compare_sources
from layerscope._compare.tolerance import parse_tolerance
from layerscope._errors import UsageError


def compare(
    target: Any,
    reference: Any,
    *,
    tolerance: str | tuple[float, float] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    rename: Rename = None,
    names: str | Iterable[str] | None = None,
    worst: int = WORST,
    storage_options: Mapping[str, Any] | None = None,
    client: Any = None,
) -> Comparison:
    """Compare two tensor files, mappings or runs, tensor by tensor.

    By default a tensor passes if rounding in the coarser dtype explains the difference. Instead,
    ``tolerance`` gives the least cosine and euclid similarity, and ``atol`` and ``rtol`` bound each
    element's error by ``atol + rtol * abs(reference)``.

    Two runs are compared step by step, and in one dtype any difference between them counts.

    ``rename`` turns the target's names into the reference's: a dict of names or prefixes, or a
    function. ``names`` keeps only these names or patterns. ``worst`` is how many of the largest
    errors to list for each tensor.

    ``client`` is a Dask client or a scheduler's address, whose workers then measure the tensors.
    """
    limits = parse_tolerance(tolerance, atol, rtol)
    if is_whole_run(target) and is_whole_run(reference):
        if client is not None:
            raise UsageError(
                "Whole runs are compared in this process. For their snapshots on a cluster, name "
                "a step, as in runs/a@100."
            )
        return compare_whole_runs((target, reference), limits, rename, names, storage_options)
    ours, theirs = (
        load(side, storage_options=storage_options)
        if isinstance(side, str | os.PathLike)
        else as_source(side)
        for side in (target, reference)
    )
    elsewhere = None if client is None else partial(run_all, client=client)
    return compare_sources(
        ours, theirs, limits, rename=rename, names=names, worst=worst, run_all=elsewhere
    )
