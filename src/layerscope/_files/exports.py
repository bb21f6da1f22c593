"""Chooses between an exported file's own names and those of the model that it was made from.

ONNX's exporters and llama.cpp rename weights and reorder their values. `load` shows such a file as
it is, and its reader sets `TensorSource._original` to the same tensors with those changes undone.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

from layerscope._files.source import TensorSource
from layerscope._frameworks.name_matching import Rename, pair_names


def best_views(
    target: TensorSource, reference: TensorSource, rename: Rename
) -> tuple[TensorSource, TensorSource, list[str]]:
    """Return the views of two sources that leave the fewest names unpaired, and notes."""
    if target._original is None and reference._original is None:
        return target, reference, []

    def unpaired(views: tuple[TensorSource, TensorSource]) -> int:
        found = pair_names(*views, rename)
        return len(found.only_target) + len(found.only_reference)

    ours, theirs = min(product(_views(target), _views(reference)), key=unpaired)
    notes = [
        f"gave the {side}'s weights the names and layouts that they had before the export"
        for side, view, source in (("target", ours, target), ("reference", theirs, reference))
        if view is not source
    ]
    return ours, theirs, notes


def _views(source: TensorSource) -> list[TensorSource]:
    if source._original is None:
        return [source]
    if source._reopen is not None:
        source._original._reopen = partial(_reopen_original, source._reopen)
    return [source, source._original]


def _reopen_original(reopen: Callable[[], TensorSource]) -> TensorSource:
    return _views(reopen())[-1]
