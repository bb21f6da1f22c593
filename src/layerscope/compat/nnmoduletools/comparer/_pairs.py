"""Comparers for two ways of naming a target and its reference."""

import os
from pathlib import Path
from typing import Any

from layerscope._api.files import as_source
from layerscope._errors import UsageError
from layerscope.compat.nnmoduletools._gathered import Gathered, part_of
from layerscope.compat.nnmoduletools.comparer._comparer import NPZComparer


def err_comparer(fn: Any) -> NPZComparer:
    """Compare each ``NAME_actual`` in one file with its ``NAME_desired``."""
    source = as_source(fn)
    target, reference = (
        Gathered(
            f"*{suffix} in {source.description}",
            {n.removesuffix(suffix): part_of(source, n) for n in source if n.endswith(suffix)},
        )
        for suffix in ("_actual", "_desired")
    )
    return NPZComparer(target, reference)


def model_tpu_comparer(fn: str | os.PathLike[str]) -> NPZComparer:
    """Compare ``X_model_Y.npz`` with ``X_tpu_Y.npz``, given either."""
    path, words = Path(fn), ("_model_", "_tpu_")
    for word in words:
        before, found, after = path.name.rpartition(word)
        if found:
            target, reference = (path.with_name(before + side + after) for side in words)
            return NPZComparer(target, reference)
    raise UsageError(
        f"{path.name!r} has neither _model_ nor _tpu_ in its name. Give both files to NPZComparer."
    )
