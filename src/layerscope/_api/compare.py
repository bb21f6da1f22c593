"""``compare``, which compares two tensor files, mappings or runs."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Integral
from typing import Any

from layerscope._api.cluster import run_all
from layerscope._api.files import as_source, is_open_run, open_path
from layerscope._compare.result import Comparison
from layerscope._compare.tensors.engine import compare_sources
from layerscope._compare.tensors.metrics import WORST
from layerscope._compare.tensors.tolerance import parse_tolerance
from layerscope._errors import UsageError
from layerscope._files.own_files.matching import match_sides
from layerscope._frameworks.name_matching import Rename
from layerscope._util.locations import is_run, options_for_each, split_step

_MOST_WORST = 1000


def compare(
    target: Any,
    reference: Any,
    *,
    tolerance: str | tuple[float, float] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    rename: Rename = None,
    names: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    worst: int = WORST,
    storage_options: Mapping[str, Any] | None = None,
    client: Any = None,
) -> Comparison:
    """Compare two tensor files, mappings or runs, tensor by tensor.

    By default a tensor passes if rounding in the coarser dtype explains the difference. Two runs
    are compared step by step, and in one dtype any difference between them counts. An entry that
    may hold a tensor but cannot be read fails, until it is excluded.

    Args:
        target: What is being checked: any path that `load` reads, a `Run`, a model, a train state,
            or a mapping of those and of tensors.
        reference: What it should match, in any of the same forms.
        tolerance: The least cosine and euclid similarity, as ``(0.99, 0.9)`` or ``"0.99,0.9"``.
        atol: With ``rtol``, bounds each element's error by ``atol + rtol * abs(reference)``.
        rtol: See ``atol``. If only one of the two is given, the other is 0.
        rename: Turns the target's names into the reference's: a dict of names or prefixes, or a
            function.
        names: Compare only these names, in which ``*`` and ``?`` are wildcards.
        exclude: Names or patterns to leave out on purpose, each with all that is inside it.
        worst: How many of the largest errors to list for each tensor, up to 1,000.
        storage_options: Settings and credentials for each side that is a URL.
        client: A Dask client or a scheduler's address, whose workers then measure the tensors.

    Returns:
        The comparison, with one row for each tensor. It is true if every tensor passed.

    Examples:
        >>> result = layerscope.compare({"w": [1.0, 2.5]}, {"w": [1.0, 2.0]})
        >>> result.passed, result.first_divergence.name
        (False, 'w')
        >>> layerscope.compare({"w": [1.0, 2.5]}, {"w": [1.0, 2.0]}, atol=0.5).passed
        True
    """
    limits, patterns = parse_tolerance(tolerance, atol, rtol), _patterns(names, "names")
    if patterns == []:
        raise UsageError("names is empty, so nothing would be compared. Leave it out for all.")
    chosen: dict[str, Any] = {"names": patterns, "exclude": _patterns(exclude, "exclude") or ()}
    if isinstance(worst, bool) or not isinstance(worst, Integral) or not 0 <= worst <= _MOST_WORST:
        raise UsageError(f"From 0 to {_MOST_WORST} worst elements can be listed; got {worst!r}.")
    sides = target, reference
    options = options_for_each(sides, storage_options)
    if _is_whole_run(target) and _is_whole_run(reference):
        if client is not None:
            raise UsageError(
                "Whole runs are compared in this process. For their snapshots on a cluster, name "
                "a step, as in runs/a@100."
            )
        # Comparing files needs none of the store's heavy imports.
        from layerscope._api.run import open_run, source_of
        from layerscope._compare.runs.engine import compare_runs

        runs = (
            source_of(side if is_open_run(side) else open_run(side, storage_options=own))
            for side, own in zip(sides, options, strict=True)
        )
        return compare_runs(*runs, tolerance=limits, rename=rename, **chosen)
    ours, theirs = (
        open_path(side, storage_options=own)
        if isinstance(side, str | os.PathLike)
        else as_source(side)
        for side, own in zip(sides, options, strict=True)
    )
    ours, theirs, notes = match_sides(sides, (ours, theirs), rename)
    elsewhere = None if client is None else partial(run_all, client=client)
    result = compare_sources(
        ours, theirs, limits, rename=rename, worst=int(worst), run_all=elsewhere, **chosen
    )
    result.notes = (*notes, *result.notes)
    return result


def _is_whole_run(side: Any) -> bool:
    """Tell whether a side is a run, rather than a file, a mapping or ``RUN@STEP``."""
    if isinstance(side, str | os.PathLike):
        location, step = split_step(os.fsdecode(side))
        return step is None and is_run(location)
    return is_open_run(side)


def _patterns(names: Any, argument: str) -> list[str] | None:
    """Check ``names`` or ``exclude``, and return it as a list."""
    if names is None:
        return None
    patterns = (
        list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise UsageError(
            f"{argument} takes a name or a pattern, or a list of them; got {names!r:.80}."
        )
    return patterns
