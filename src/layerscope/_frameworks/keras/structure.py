"""Lists the layers and variables of Keras models, under the names that they have in a run.

A name is a path from the model, such as ``block/dense/kernel``. Keras's own paths are not used,
because they can repeat within a model.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

from layerscope._frameworks.keras import internals, keras_2
from layerscope._frameworks.layer_filter import LayerNames


@dataclass(eq=False)
class LayerEntry:
    """One layer of a model, with the paths under which it is found."""

    layer: Any
    # Several if the layer is shared.
    paths: list[str]
    is_root: bool
    # From `internals.part_counts`. A change means that the layer has been built since.
    part_counts: tuple[int, int, int]

    @property
    def path(self) -> str:
        """The first of the layer's paths, which is the one that its rows carry."""
        return self.paths[0]

    def candidate(self) -> LayerNames:
        """Return the paths and class names that `LayerFilter` matches patterns against."""
        return LayerNames(self.paths, [base.__name__ for base in type(self.layer).__mro__])

    def describe(self) -> dict[str, Any]:
        """Return this layer's record for the run's list of layers."""
        layer = self.layer
        return {
            "layer": self.path,
            "type": type(layer).__name__,
            "aliases": self.paths[1:],
            "parameters": sum(prod(weight.shape) for weight in internals.own_weights(layer)),
            "leaf": not internals.children(layer) or is_loop(layer),
            "mode_matters": mode_matters(layer),
        }


@dataclass(eq=False)
class VariableEntry:
    """One variable of a model, with its names and the layers that hold it."""

    variable: Any
    # "weight" or "buffer".
    kind: str
    # The path of its first owner, which its rows carry as their layer.
    layer: str
    names: list[str] = field(default_factory=list)
    owners: list[LayerEntry] = field(default_factory=list)
    # For each of its names, the layers of Keras 2 on that path.
    holders: list[list[Any]] = field(default_factory=list)

    @property
    def trainable(self) -> bool:
        """Whether it is trained at present. Keras 2 freezes layers, and not their variables."""
        is_reached = any(all(layer.trainable for layer in path) for path in self.holders)
        return is_reached and bool(self.variable.trainable)


class ModelStructure:
    """The layers and variables of some Keras models, as they are at this moment.

    ``models`` maps a prefix for the paths to each model. ``layers`` and ``variables`` are keyed by
    the ``id`` of the object, so a shared one has a single entry with several names.
    """

    def __init__(self, models: Mapping[str, Any]) -> None:
        internals.PARTS.require()
        self.layers: dict[int, LayerEntry] = {}
        self.variables: dict[int, VariableEntry] = {}
        for prefix, model in models.items():
            self._visit(model, prefix, ())

    def _visit(self, layer: Any, path: str, around: tuple[int, ...]) -> None:
        """Add a layer and all that it holds. ``around`` has its ancestors' ids, to stop at a
        cycle.
        """
        if id(layer) in around:
            return
        fresh = LayerEntry(layer, [], not around, internals.part_counts(layer))
        entry = self.layers.setdefault(id(layer), fresh)
        entry.paths.append(path)
        held = {"weight": internals.own_weights(layer), "buffer": internals.own_buffers(layer)}
        taken: set[str] = set()
        on_path = (self.layers[identity].layer for identity in (*around, id(layer)))
        holders = list(filter(keras_2.is_layer, on_path))
        for kind, variables in held.items():
            for variable in variables:
                known = self.variables.setdefault(
                    id(variable), VariableEntry(variable, kind, entry.path)
                )
                known.names.append(_join(path, internals.variable_name(variable), taken))
                known.holders.append(holders)
                known.owners.append(entry)
        taken = set()
        for child in {id(child): child for child in internals.children(layer)}.values():
            self._visit(child, _join(path, child.name, taken), (*around, id(layer)))


def _join(path: str, name: str, taken: set[str]) -> str:
    """Return ``path/name``, with a numeric suffix if a sibling has already taken the name."""
    unique, repeats = name, 0
    while unique in taken:
        repeats += 1
        unique = f"{name}_{repeats}"
    taken.add(unique)
    return f"{path}/{unique}" if path else unique


def is_loop(layer: Any) -> bool:
    """Return whether the layer calls its children once for each time step, as an RNN does."""
    return internals.is_keras(layer, "layers.RNN", "layers.TimeDistributed")


def mode_matters(layer: Any) -> bool:
    """Return whether the layer's result depends on ``training=True``, as that of dropout does."""
    if internals.is_keras(layer, "layers.BatchNormalization"):
        return bool(layer.trainable)
    return internals.is_keras(layer, "layers.Dropout") and bool(layer.rate > 0)


def optimizers_in(structure: ModelStructure) -> list[Any]:
    """Return the optimizers that the models hold, from ``compile`` or in their own attributes."""
    found, kinds = {}, internals.classes("optimizers.Optimizer")
    for entry in structure.layers.values():
        for value in vars(entry.layer).values() if internals.is_keras(entry.layer, "Model") else ():
            members = value.values() if isinstance(value, dict) else value
            for member in members if isinstance(value, dict | list | tuple) else [value]:
                if isinstance(member, kinds):
                    found[id(member)] = member
    return list(found.values())
