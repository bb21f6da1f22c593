"""Pairs a Keras model's variables with the tensors of a Keras or TensorFlow file.

Places count only if the file has the model's whole structure, and every name that it records
agrees. Otherwise names decide, as they do for any other file.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from layerscope._files.keras_files import Hdf5Source
from layerscope._files.keras_names import snake_case
from layerscope._files.own_files.keras_layouts import (
    Layout,
    checkpoint_layouts,
    is_lora_factor,
    legacy_layout,
    own_values,
    weights_layout,
)
from layerscope._files.own_files.source import Match
from layerscope._files.source import TensorSource
from layerscope._files.tensorflow_files import CheckpointSource
from layerscope._frameworks.keras.structure import ModelStructure
from layerscope._frameworks.name_matching import split_number
from layerscope._util.text import listed


def match_keras(model: Any, file: TensorSource) -> Match:
    """Return how a file holds a Keras model."""
    if isinstance(file, Hdf5Source):
        layouts = [legacy_layout(model) if file.is_legacy else weights_layout(model)]
    elif isinstance(file, CheckpointSource):
        places = {record.place for record in file.records.values()}
        layouts = list(checkpoint_layouts(model, file.objects, places))
    else:
        return Match()
    structure = ModelStructure({"": model})
    found = [m for layout in layouts if (m := _by_place(structure, layout, file))]
    # A checkpoint may hold two such models, as of a student and its teacher.
    if found and all(_weights(m, structure) == _weights(found[0], structure) for m in found):
        match = max(found, key=lambda one: len(one.names))
        if (
            isinstance(file, CheckpointSource)
            and "save_counter" in file.keys() - match.names.keys()
        ):
            match.bookkeeping["save_counter"] = "the checkpoint's count of its saves"
        return match
    if isinstance(file, Hdf5Source) and not file.is_legacy:
        return _by_layer_name(structure, file)
    return Match()


def default_named(structure: ModelStructure) -> frozenset[str]:
    """Return the paths of the layers whose names Keras made up."""
    entries = (entry for entry in structure.layers.values() if _has_default_name(entry.layer))
    return frozenset(path for entry in entries for path in entry.paths)


def _has_default_name(layer: Any) -> bool:
    """Tell whether Keras named a layer, from its class and a count of the process's layers."""
    stem = split_number(layer.name)[0].removeprefix("forward_").removeprefix("backward_")
    return stem == snake_case(type(layer).__name__)


def _weights(match: Match, structure: ModelStructure) -> dict[str, str]:
    own = {name for entry in structure.variables.values() for name in entry.names}
    return {old: new for old, new in match.names.items() if new in own}


def _by_place(
    structure: ModelStructure, layout: Layout, file: Hdf5Source | CheckpointSource
) -> Match | None:
    """Pair each tensor with what the model saves in its place, or None if that may be wrong."""
    layers = {path: entry.layer for entry in structure.layers.values() for path in entry.paths}
    match, covered, taken = Match(), set[int](), set[str]()
    renumbered: dict[tuple[str, str], set[tuple[int, int]]] = defaultdict(set)
    for old, record in file.records.items():
        if (saved := layout.get(record.place)) is None:
            # Another layer in the file could have moved those after it.
            if record.place.startswith(("optimizer/", "metrics/")) or record.place.isdigit():
                continue
            return None
        if (entry := structure.variables.get(id(saved.variable))) is None:
            match.names[old], match.values[old] = old, saved.value
            continue
        if record.variable not in (None, entry.variable.name):
            return None
        # A shared variable has several names, and a file may hold it under more than one.
        for name in sorted(entry.names, key=taken.__contains__):
            if (paths := _paths_of(record.layers, name, layers)) is not None:
                break
        else:
            return None
        for path, recorded in paths.items():
            stem, number = split_number(recorded)
            numbers = number, split_number(layers[path].name)[1]
            renumbered[path.rpartition("/")[0], stem].add(numbers)
        name = name if id(entry.variable) in covered else entry.names[0]
        name = old if name in taken else name
        covered.add(id(entry.variable))
        taken.add(name)
        match.names[old] = name
        if saved.value is not entry.variable or name != entry.names[0]:
            match.values[name] = saved.value
    for key, entry in structure.variables.items():
        # TensorFlow does not see into all of Keras's lists, so its checkpoints can lack variables.
        if key in covered or isinstance(file, CheckpointSource):
            continue
        if file.is_legacy or not is_lora_factor(entry.owners[0].layer, entry.variable):
            return None
        match.folded += entry.names
    if not covered or not all(map(_keeps_order, renumbered.values())):
        return None
    if moved := [old for old, new in match.names.items() if old != new]:
        example = f"{moved[0]!r} is {match.names[moved[0]]!r}"
        match.notes.append(f"named the file's tensors by their places in the model: {example}")
    if match.folded:
        match.notes.append(f"Keras saves LoRA merged into the kernel: {listed(match.folded, 1)}")
    return match


def _paths_of(
    recorded: tuple[str, ...], name: str, layers: Mapping[str, Any]
) -> dict[str, str] | None:
    """Find the recorded layers among those around a variable, in order. Return them by path."""
    parts = name.split("/")[:-1]
    around = ("/".join(parts[:depth]) for depth in range(len(parts), -1, -1))
    found = {}
    for wanted in reversed(recorded):
        path = next((path for path in around if _may_be(layers.get(path), wanted)), None)
        if path is None:
            return None
        found[path] = wanted
    return found


def _may_be(layer: Any, recorded: str) -> bool:
    if layer is None or layer.name == recorded:
        return layer is not None
    return _has_default_name(layer) and split_number(layer.name)[0] == split_number(recorded)[0]


def _keeps_order(numbers: set[tuple[int, int]]) -> bool:
    """Tell whether the layers of one class were created in the same order both times."""
    ours = [number for _, number in sorted(numbers)]
    return ours == sorted(ours)


def _by_layer_name(structure: ModelStructure, file: Hdf5Source) -> Match:
    """Name the variables that a file only numbers, after those of the layer of the same name."""
    held: dict[str, dict[str, str]] = defaultdict(dict)
    for name, record in file.records.items():
        if name not in file.guessed and "/vars/" in f"/{record.place}":
            held[name.rpartition("/")[0]][record.place.rpartition("/")[2]] = name
    match = Match(guessed=file.guessed)
    for entry in structure.layers.values():
        for path in held.keys() & entry.paths:
            own = own_values(entry.layer)
            if own.keys() != held[path].keys():
                continue
            for key, old in held[path].items():
                known = structure.variables.get(id(own[key].variable))
                if known and file.records[old].variable is None:
                    inside = (name for name in known.names if name.rpartition("/")[0] == path)
                    match.names[old] = next(inside, old)
    return match
