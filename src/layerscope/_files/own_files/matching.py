"""Finds out how a file holds a model, and shows both under the same names."""

from collections import Counter
from typing import Any

from layerscope._files.in_memory import InMemorySource, source_of_value
from layerscope._files.keras_files import Hdf5Source
from layerscope._files.own_files.peft import match_adapter
from layerscope._files.own_files.source import Match, RenamedSource
from layerscope._files.source import MappingSource, TensorSource
from layerscope._frameworks.identify import is_a
from layerscope._frameworks.name_matching import Rename, pair_names


def match_file(model: Any, file: TensorSource, rename: Rename) -> Match:
    """Return how a file holds a model. It has no names where the file's own are all there is.

    A ``rename`` speaks of the names that ``load`` shows, so with one, those stay.
    """
    if rename is not None:
        return Match(guessed=file.guessed if isinstance(file, Hdf5Source) else set())
    if is_a(model, "keras", "Layer"):
        from layerscope._files.own_files.keras import match_keras

        return match_keras(model, file)
    return match_adapter(model, file) if is_a(model, "torch.nn", "Module") else Match()


def file_as_named(file: TensorSource, match: Match) -> TensorSource:
    """Return a file's tensors under the model's names. Where two would share one, both stay."""
    if not match.names:
        return file
    uses = Counter(match.names.get(name, name) for name in file)
    names = {old: new if uses[new := match.names.get(old, old)] == 1 else old for old in file}
    if len(set(names.values())) < len(names):
        return file
    parts = {new: (file, old) for old, new in names.items() if old not in match.bookkeeping}
    # Another spelling of a renamed tensor could be the model's name for a different one.
    aliases = {
        names.get(alias, alias): names.get(name, name)
        for alias, name in file.aliases.items()
        if alias in names or (name in parts and name not in match.names and alias not in parts)
    }
    return RenamedSource(file, parts, aliases, match.bookkeeping)


def match_sides(
    values: tuple[Any, Any], sources: tuple[TensorSource, TensorSource], rename: Rename
) -> tuple[TensorSource, TensorSource, list[str]]:
    """Return both sides of a comparison, matched if one is a model and one its file, and notes."""
    for side in (0, 1):
        weights, file = sources[side], sources[1 - side]
        if (match := match_file(values[side], file, rename)).names:
            pair = _model_as_saved(weights, match), file_as_named(file, match)
            return pair[side], pair[1 - side], match.notes + match.comparison_notes
    target, reference = _in_parts(*sources, rename), _in_parts(sources[1], sources[0], rename)
    return _with_numbers(target, reference), _with_numbers(reference, target), []


def _in_parts(weights: TensorSource, file: TensorSource, rename: Rename) -> TensorSource:
    """Take quantised tensors in memory apart, if the file has only their codes and scales."""
    if isinstance(file, InMemorySource) or not isinstance(weights, InMemorySource):
        return weights
    if (parts := weights.in_parts()) is None:
        return weights
    return max(weights, parts, key=lambda view: len(pair_names(view, file, rename).pairs))


def _with_numbers(file: TensorSource, other: TensorSource) -> TensorSource:
    """Add those of a file's plain numbers that are tensors on the other side, as in a mapping."""
    numbers = MappingSource({name: v for name, v in file._numbers.items() if name in other})
    if not numbers:
        return file
    parts = {name: (source, name) for source in (file, numbers) for name in source}
    return RenamedSource(file, parts, file.aliases, {})


def _model_as_saved(weights: TensorSource, match: Match) -> TensorSource:
    more = source_of_value(match.values)
    parts = {name: (weights, name) for name in weights if name not in match.folded}
    parts |= {name: (more, name) for name in more}
    kept = parts.keys() - set(more)
    aliases = {alias: name for alias, name in weights.aliases.items() if {alias, name} <= kept}
    return RenamedSource(weights, parts, aliases, {})
