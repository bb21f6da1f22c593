"""Chooses between an exported file's own names and those of the model that it was made from.

ONNX's exporters and llama.cpp rename weights and reorder their values. `load` shows such a file as
it is, and its reader sets `TensorSource._original` to the same tensors with those changes undone.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

from layerscope._files.source import TensorSource
from layerscope._frameworks.name_matching import Rename, pair_names


def best_views(
    target: TensorSource, reference: TensorSource, rename: Rename
) -> tuple[TensorSource, TensorSource, list[str]]:
    """Return the views of two sources that pair the most names, and notes."""
    if (target._original is None and reference._original is None) or {*target} == {*reference}:
        return target, reference, []
    options = product(_views(target), _views(reference))
    ours, theirs = max(options, key=lambda pair: len(pair_names(pair[0], pair[1], rename).pairs))
    notes = [
        f"gave the {side}'s weights the names and layouts that they had before the export"
        for side, view, source in (("target", ours, target), ("reference", theirs, reference))
        if view is not source
    ]
    return ours, theirs, notes


def view_for(names: Sequence[str], source: TensorSource, rename: Rename) -> TensorSource:
    """Return the view of a source that pairs with the most of a model's names."""
    if source._original is None:
        return source
    return max(_views(source), key=lambda view: len(pair_names(names, view, rename).pairs))


def _views(source: TensorSource) -> list[TensorSource]:
    if source._original is None:
        return [source]
    source._original.skipped, source._original.unread = source.skipped, source.unread
    if source._reopen is not None:
        source._original._reopen = partial(_reopen_original, source._reopen)
    return [source, source._original]


def _reopen_original(reopen: Callable[[], TensorSource]) -> TensorSource:
    return _views(reopen())[-1]
